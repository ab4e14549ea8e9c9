"""A program as text. Values are numbered in order, so equal programs print alike."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from opyard._core.dtypes import HALVES, kind_of, name_of
from opyard_service.ir.program import Node, Program
from opyard_service.ir.recipes import Recipe
from opyard_service.ir.value import Value


def printed(program: Program) -> str:
    return "\n".join(_lines("program", program, itertools.count(), itertools.count()))


def _lines(
    title: str, program: Program, inputs: Iterator[int], outputs: Iterator[int]
) -> Iterator[str]:
    """`inputs` and `outputs` give numbers to values, so that none repeats in a region."""
    names = {value: f"x{next(inputs)}" for value in program.inputs}

    def listed(values: Iterable[Value | None]) -> list[str]:
        return [names.get(value) or shown(value) if value else "None" for value in values]

    yield f"{title}({', '.join(f'{names[x]}: {x.spec}' for x in program.inputs)}):"
    for node in program.nodes:
        call = f"{node.call.op.key}({', '.join([*listed(node.inputs), *_attributes(node)])})"
        names |= {value: f"v{next(outputs)}" for value in node.outputs}
        specs = ", ".join(str(value.spec) for value in node.outputs)
        yield f"  {', '.join(listed(node.outputs))} = {call}: {specs}{_where(node)}"
        for name, region in node.regions.items():
            yield from (f"    {line}" for line in _lines(name, region, inputs, outputs))
    for at, new in zip(program.writes, program.outputs[len(program.results) :], strict=True):
        yield "  {}[...] = {}".format(*listed([program.inputs[at], new]))
    yield f"  return {', '.join(listed(program.results))}".rstrip()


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
    """Those that compute in it: its own, unless it only holds others, and those of its regions."""
    regions = () if node.call.op.region_rule else node.regions.values()  # those have steps
    inner = [each for region in regions for each in region.nodes if each.call.loop]
    own = [] if inner and not node.call.epilogue else [node]
    return [each.call.op.name for each in (*own, *inner)]


def _attributes(node: Node) -> Iterable[str]:
    """But for regions, and those that have their defaults."""
    defaults: dict[str, Any] = {x.name: x.default for x in node.call.op.signature.attributes}
    for name, value in node.call.attrs.items():
        if not isinstance(value, Program | Recipe) and repr(value) != repr(defaults.get(name)):
            yield f"{name}={getattr(value, 'name', value)}"


def _where(node: Node) -> str:
    return " on the host" * node.on_host + f" in piece {node.tick}" * (node.tick is not None)
