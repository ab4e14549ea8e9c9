"""Cut a graph where an op's length depends on data, so that each plan's shapes are static.

A segment ends in the measure of such a length. It also gives the values that later nodes read, and
later segments take those as arguments, so they see the very data that was measured.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace

from opyard._core.errors import LimitExceeded
from opyard._core.graph import Graph
from opyard._core.spec import Spec
from opyard_service.compiler.passes.specialise import Progress, sources, specialise
from opyard_service.compiler.transforms.gradient import differentiate
from opyard_service.ir.builder import Builder
from opyard_service.ir.program import Fragment, Program
from opyard_service.ir.value import Value
from opyard_service.ir.verify import verified
from opyard_service.registry.op import Op
from opyard_service.registry.selection import Selector

MAX_MEASURES = 256


def segment(
    graph: Graph,
    specs: Sequence[Spec],
    lengths: Sequence[int],
    selector: Selector,
    builder: Builder,
) -> Program:
    """The segment after those that measured `lengths`. Most graphs are one segment.

    `specs` are of the graph's inputs and variables, and then of what those segments carried.
    """
    cuts = _Cuts(graph, specs, lengths)
    try:
        program, _ = specialise(
            graph, cuts.inputs, selector, builder, cuts.length_of, cuts.progress
        )
    except _End as end:
        note = (
            f"The shape of {end.op.name} depends on data, so this plan ends where it is measured. "
            "The rest is planned during the call."
        )
        program = Program(cuts.inputs, *end.made, [note], measures=True)
    weights = builder.weights.values()
    verified(program, "specialise", weights)
    if not lengths:
        return verified(differentiate(program, builder), "gradient", weights)
    # A gradient goes back through earlier segments, so their nodes stay until it has been taken.
    count = len(program.outputs)
    program = differentiate(replace(program, outputs=[*program.outputs, *cuts.carried]), builder)
    given = [Value(each.name, each.spec) for each in cuts.carried]
    replacements = dict(zip(program.outputs[count:], given, strict=True))
    inputs, program = [*program.inputs, *given], program.substituted(replacements)
    return replace(program, inputs=inputs, outputs=program.outputs[:count])


class _End(Exception):
    def __init__(self, op: Op, made: Fragment) -> None:
        self.op, self.made = op, made


class _Cuts:
    def __init__(self, graph: Graph, specs: Sequence[Spec], lengths: Sequence[int]) -> None:
        self._graph, self._lengths = graph, lengths
        self._passed = 0
        self.inputs = sources(graph, specs)
        self.progress = Progress()
        self.carried: dict[Value, None] = {}

    def length_of(self, op: Op, measure: Fragment, reads: Sequence[Value]) -> int:
        if self._passed == MAX_MEASURES:
            raise LimitExceeded(f"A graph has at most {MAX_MEASURES} shapes that depend on data.")
        made = self.progress.values.items()
        live = (values for name, values in made if self._is_read_later(name))
        new = dict.fromkeys(
            value
            for values in (reads, *live)
            for value in values
            if value.constant is None and value not in self.carried and value not in self.inputs
        )
        if self._passed == len(self._lengths):
            nodes = [*self.progress.nodes, *measure.nodes]
            raise _End(op, Fragment(nodes, [*measure.outputs, *new]))
        self.carried |= new
        self._passed += 1
        return self._lengths[self._passed - 1]

    def _is_read_later(self, name: str) -> bool:
        return self._last_readers.get(name, -1) >= len(self.progress.values)

    @functools.cached_property
    def _last_readers(self) -> dict[str, int]:
        readers = enumerate([*self._graph.calls, *self._graph.outputs])
        return {ref.node: at for at, node in readers for ref in node.refs()}
