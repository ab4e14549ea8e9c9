"""A graph after binding: each node is a call of one op, and each value has a spec."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from opyard._core.dtypes import NDArray
from opyard_service.ir.value import Value
from opyard_service.registry.op import Call


@dataclass(eq=False, slots=True)
class Node:
    """Nodes and values are never changed, so passes share the ones that they leave alone."""

    origin: str | None
    """The node of the caller's graph that this one comes from, for errors to name."""
    call: Call
    inputs: Sequence[Value | None]
    outputs: Sequence[Value]
    on_host: bool = False
    """In a plan for a GPU: it runs on the CPU."""
    label: str | None = None
    """The node of a model that this one comes from, if `origin` calls one."""
    tick: int | None = None
    """The micro-batch that it runs for, if it runs for just one."""

    @property
    def reads(self) -> Iterator[Value]:
        return filter(None, self.inputs)

    @property
    def constants(self) -> list[NDArray | None]:
        """Each input's values, if they are known."""
        return [value.constant if value else None for value in self.inputs]

    def rewired(self, replacements: Mapping[Value, Value]) -> "Node":
        if replacements.keys().isdisjoint(self.inputs):
            return self
        inputs = [value and replacements.get(value, value) for value in self.inputs]
        return Node(
            self.origin, self.call, inputs, self.outputs, self.on_host, self.label, self.tick
        )


@dataclass(frozen=True)
class Program:
    inputs: Sequence[Value]
    nodes: Sequence[Node]
    outputs: Sequence[Value]
    notes: Sequence[str] = field(default=())
    """What the passes decided, for `explain`."""
    writes: Sequence[int] = ()
    """The positions of the inputs whose new values are the last outputs."""
    measures: bool = False
    """It is a segment: its first output is a length, and the others are for later segments."""

    @property
    def results(self) -> Sequence[Value]:
        """The outputs that the caller gets."""
        return self.outputs[: len(self.outputs) - len(self.writes)]

    def rebuilt(
        self, nodes: Sequence[Node], replacements: Mapping[Value, Value], notes: Sequence[str] = ()
    ) -> "Program":
        outputs = [replacements.get(value, value) for value in self.outputs]
        return replace(self, nodes=nodes, outputs=outputs, notes=(*self.notes, *notes))
