"""What holds of every program, whichever pass made it. Tests check it after each pass."""

import logging
import os
from collections.abc import Iterable, Iterator

from opyard._core.lengths import hint
from opyard._core.spec import Spec
from opyard_service.ir.printer import printed
from opyard_service.ir.program import Node, Program
from opyard_service.ir.value import Value

_SWITCH = "OPYARD_VERIFY_PASSES"


def verified(program: Program, after: str, weights: Iterable[Value] = ()) -> Program:
    """`after` names the pass that made it. It may read `weights`, which are not yet inputs."""
    if os.environ.get(_SWITCH) and (found := list(faults(program, weights))):
        report_fault("\n".join([f"After the pass {after}:", *found, printed(program)]))
    return program


def report_fault(report: str) -> None:
    """One of the compiler's own. Only while passes are verified does it fail the call."""
    if os.environ.get(_SWITCH):
        logging.getLogger("opyard").error("%s", report)  # since a server logs no error's message
        raise AssertionError(report)


def faults(program: Program, weights: Iterable[Value] = ()) -> Iterator[str]:
    defined = set(weights) - set(program.inputs)  # a recipe has its weights among its inputs

    def define(values: Iterable[Value]) -> Iterator[str]:
        for value in values:
            if value in defined:
                yield f"{value.name} is defined twice."
            defined.add(value)

    def undefined(values: Iterable[Value]) -> Iterator[str]:
        missing = (each for each in values if each.constant is None and each not in defined)
        return (f"{value.name} is read before it is defined." for value in missing)

    yield from define(program.inputs)
    for node in program.nodes:
        yield from undefined(node.reads)
        yield from _mismatches(node)
        for name, region in node.regions.items():
            yield from (f"In the {name} of {node.call}: {fault}" for fault in faults(region))
        yield from define(node.outputs)
    yield from undefined(program.outputs)
    for at, new in zip(program.writes, program.outputs[len(program.results) :], strict=True):
        if not _alike(new.spec, (old := program.inputs[at]).spec):
            yield f"{new.spec} is written to {old.name}, which is {old.spec}."


def _mismatches(node: Node) -> Iterator[str]:
    call, epilogue = node.call, node.call.epilogue
    inputs, outputs = call.inputs, call.outputs
    if epilogue:
        result, *others = (value.spec for value in epilogue.inputs)
        if (hint(result.size), result.dtype) != (hint(call.out.size), call.out.dtype):
            yield f"{call} gives {call.out}, and its epilogue takes {result}."
        inputs, outputs = [*inputs, *others], tuple(value.spec for value in epilogue.outputs)
    for side, values, specs in (
        ("inputs", node.inputs, inputs),
        ("outputs", node.outputs, outputs),
    ):
        if len(values) != len(specs):
            yield f"{call} has {len(specs)} {side}, and its node {len(values)}."
        for at, (value, spec) in enumerate(zip(values, specs, strict=False)):
            is_header = value is None and at in call.op.headers
            if not (is_header or _alike(found := value.spec if value else None, spec)):
                yield f"{call} has {spec} among its {side}, and its node {found}."


def _alike(a: Spec | None, b: Spec | None) -> bool:
    """By the hints, since checking must not add guards."""
    return (a and (hint(a.shape), a.dtype)) == (b and (hint(b.shape), b.dtype))
