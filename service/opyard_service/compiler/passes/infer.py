"""The specs of a graph's values. A length that depends on data is supposed, and left open."""

from collections.abc import Sequence
from typing import NamedTuple

from opyard._core.graph import Graph
from opyard._core.lengths import Guards, is_supposed
from opyard._core.spec import OpenSpec, Spec
from opyard_service.compiler.passes.specialise import sources, specialise
from opyard_service.ir.builder import Builder
from opyard_service.ir.program import Program
from opyard_service.registry.selection import Selector


class Inferred(NamedTuple):
    program: Program
    """It must not be run."""
    results: list[Spec]
    nodes: dict[str, dict[str, Spec]]


def infer(graph: Graph, specs: Sequence[Spec], selector: Selector) -> Inferred:
    with Guards().recording():
        builder = Builder(selector.snapshot, poll=selector.poll)
        program, values = specialise(graph, sources(graph, specs), selector, builder)
        nodes = {
            node: {name: _opened(value.spec) for name, value in made.items()}
            for node, made in values.items()
        }
        return Inferred(program, [_opened(each.spec) for each in program.results], nodes)


def _opened(spec: Spec) -> Spec:
    if not is_supposed(spec.shape):
        return spec
    return OpenSpec([None if is_supposed(length) else length for length in spec.shape], spec.dtype)
