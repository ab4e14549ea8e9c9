"""A program as text. Values are numbered in order, so equal programs print alike."""

from collections.abc import Iterable
from typing import Any

from opyard._core.dtypes import HALVES, kind_of, name_of
from opyard_service.ir.program import Node, Program
from opyard_service.ir.value import Value


def printed(program: Program) -> str:
    made = (value for node in program.nodes for value in node.outputs)
    names = {value: f"v{at}" for at, value in enumerate(made)}
    names |= {value: f"x{at}" for at, value in enumerate(program.inputs)}

    def named(value: Value | None) -> str:
        return names.get(value) or shown(value) if value else "None"

    def listed(values: Iterable[Value | None]) -> str:
        return ", ".join(map(named, values))

    lines = [f"program({', '.join(f'{named(x)}: {x.spec}' for x in program.inputs)}):"]
    for node in program.nodes:
        arguments = ", ".join([*map(named, node.inputs), *_attributes(node)])
        specs = ", ".join(str(value.spec) for value in node.outputs)
        lines.append(f"  {listed(node.outputs)} = {_op(node)}({arguments}): {specs}{_where(node)}")
    written = zip(program.writes, program.outputs[len(program.results) :], strict=True)
    lines += (f"  {named(program.inputs[at])}[...] = {named(new)}" for at, new in written)
    return "\n".join([*lines, f"  return {listed(program.results)}".rstrip()])


def shown(value: Value) -> str:
    """By itself. A constant's name has NumPy's digits, which suit a float32 0.1, but make the
    float16 32768 read as 3.277e+04, and the float32 2**27 as 1.3421773e+08."""
    if value.constant is None:
        return f"{value.name}: {value.spec}"
    if kind_of(value.spec.dtype) == "f" and not value.spec.shape:
        number = float(value.constant)
        if name_of(value.spec.dtype) in HALVES or (number.is_integer() and abs(number) < 2**53):
            return repr(number)
    return value.name


def ops_of(node: Node) -> list[str]:
    """Its own, or those that are fused into it."""
    group = node.call.epilogue or node.call.attrs.get("group")
    return [each.call.op.name for each in (group.computing if group else [node])]


def _op(node: Node) -> str:
    ops = ops_of(node)
    return node.call.op.key + f"[{', '.join(ops)}]" * (len(ops) > 1)


def _attributes(node: Node) -> Iterable[str]:
    """But for those that have their defaults."""
    defaults: dict[str, Any] = {x.name: x.default for x in node.call.op.signature.attributes}
    for name, value in node.call.attrs.items():
        if name != "group" and repr(value) != repr(defaults.get(name)):
            yield f"{name}={getattr(value, 'name', value)}"


def _where(node: Node) -> str:
    return " on the host" * node.on_host + f" in piece {node.tick}" * (node.tick is not None)
