"""The specs of a graph's values, with any length that depends on data left open."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opyard._core.errors import Error, InvalidValue
from opyard._core.graph import Graph
from opyard._core.spec import OpenSpec, Spec
from opyard_service.compiler.passes.specialise import Progress, sources, specialise
from opyard_service.ir.builder import Builder
from opyard_service.ir.program import Program
from opyard_service.registry.selection import Selector

_LONG = 720_720 * 512
"""A length that every number up to 16 divides, and whose square a shape can still hold."""
_MOST_SHORT = 64


class Inferred(NamedTuple):
    program: Program
    """If a length depends on data, this is for one that it might have."""
    results: list[Spec]
    nodes: dict[str, dict[str, Spec]]


def infer(graph: Graph, specs: Sequence[Spec], selector: Selector) -> Inferred:
    """A length is open if it differs between a long selection and the shortest that fit."""
    is_open = False

    def supposing(length: int) -> Inferred:
        def length_of(*_: object) -> int:
            nonlocal is_open
            is_open = True
            return length

        inputs, builder = sources(graph, specs), Builder(selector.snapshot, poll=selector.poll)
        program, values = specialise(graph, inputs, selector, builder, length_of, Progress())
        nodes = {node: {name: v.spec for name, v in made.items()} for node, made in values.items()}
        return Inferred(program, [each.spec for each in program.results], nodes)

    def short_ones() -> Iterator[Inferred]:
        for length in range(_MOST_SHORT):
            with contextlib.suppress(Error):
                yield supposing(length)

    try:
        long = supposing(_LONG)
    except Error as error:
        if is_open:
            error.detail += f" (A length that depends on data was supposed to be {_LONG}.)"
        raise
    if not is_open:
        return long
    cases = [long, *itertools.islice(short_ones(), 2)]
    selector.poll()
    if len(cases) == 1:
        raise InvalidValue("The graph's shapes depend on data, in a way that cannot be inferred.")
    nodes = {
        node: {name: _common(*(case.nodes[node].get(name) for case in cases)) for name in made}
        for node, made in long.nodes.items()
    }
    return Inferred(long.program, list(map(_common, *(case.results for case in cases))), nodes)


def _common(first: Spec | None, *others: Spec | None) -> Spec:
    shapes = [each.shape for each in (first, *others) if each is not None]
    if first is None or len(shapes) <= len(others) or len(set(map(len, shapes))) > 1:
        raise InvalidValue("The graph's number of axes or of outputs depends on data.")
    if len(set(shapes)) == 1:
        return first
    lengths = [axis[0] if len(set(axis)) == 1 else None for axis in zip(*shapes, strict=True)]
    return OpenSpec(lengths, first.dtype)
