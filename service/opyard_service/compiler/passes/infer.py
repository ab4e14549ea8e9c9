"""The specs of a graph's values. A length that depends on data is supposed."""

from collections.abc import Sequence
from typing import NamedTuple

from opyard._array.symbol import value_of
from opyard._core.graph import Graph
from opyard._core.lengths import Guards
from opyard._core.spec import Spec
from opyard_service.compiler.passes.specialise import specialise
from opyard_service.ir.builder import Builder
from opyard_service.ir.program import Program
from opyard_service.ir.value import Value
from opyard_service.registry.selection import Selector


class Inferred(NamedTuple):
    """Its symbolic lengths can be read only while its guards are being recorded."""

    program: Program
    """It must not be run."""
    results: list[Spec]
    nodes: dict[str, dict[str, Spec]]
    guards: Guards


def infer(
    graph: Graph, given: Sequence[Spec | int], selector: Selector, guards: Guards | None = None
) -> Inferred:
    """`given` has the spec of each input and variable, or else its value, which is an integer.
    `guards` has the hints of their symbols."""
    with (guards or Guards()).recording() as guards:
        builder = Builder(selector.snapshot, poll=selector.poll)
        inputs = [
            Value(f"{node.name}/out", x) if isinstance(x, Spec) else value_of(builder.array(x))
            for node, x in zip([*graph.inputs, *graph.variables], given, strict=True)
        ]
        program, values = specialise(graph, inputs, selector, builder)
    nodes = {node: {name: x.spec for name, x in made.items()} for node, made in values.items()}
    return Inferred(program, [each.spec for each in program.results], nodes, guards)
