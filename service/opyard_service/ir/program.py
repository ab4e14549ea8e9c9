"""A graph after binding: each node is a call of one op, and each value has a spec."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from opyard._core.dtypes import NDArray
from opyard_service.ir.value import Region, Value
from opyard_service.registry.op import Call

MAX_DEPTH = 32
"""Of expansions within expansions."""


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

    @property
    def regions(self) -> dict[str, "Program"]:
        """The programs that its call holds. Each reads only its own inputs, and constants."""
        held = {**self.call.attrs, "epilogue": self.call.epilogue}
        return {name: each for name, each in held.items() if isinstance(each, Program)}

    @property
    def has_effect(self) -> bool:
        """It must run even if nothing reads it, as must a loop or a branch that holds one."""
        inner = (node for region in self.regions.values() for node in region.nodes)
        recipe = self.call.attrs.get("recipe") if self.call.op.internal else None
        is_own = self.call.op.has_effect or (recipe is not None and recipe.has_effect)
        return is_own or any(node.has_effect for node in inner)

    @property
    def is_measure(self) -> bool:
        return self.call.op.name == "measure"

    def rewired(self, replacements: Mapping[Value, Value]) -> "Node":
        if replacements.keys().isdisjoint(self.inputs):
            return self
        inputs = [value and replacements.get(value, value) for value in self.inputs]
        return Node(
            self.origin, self.call, inputs, self.outputs, self.on_host, self.label, self.tick
        )


class Fragment(NamedTuple):
    """Some nodes, and the values that they were made for. Those need not be their own outputs."""

    nodes: Sequence[Node]
    outputs: Sequence[Value]

    @property
    def last(self) -> Node | None:
        """The last node, if the values are just its outputs."""
        return self.nodes[-1] if self.nodes and self.nodes[-1].outputs == self.outputs else None

    def mismatch(self, node: Node) -> str | None:
        """Why the values cannot stand for the outputs of `node`, if they cannot."""
        sides = (self.outputs, node.outputs)
        found, wanted = ([(v.spec.shape, v.spec.dtype) for v in side] for side in sides)
        if found == wanted:
            return None
        given, declared = (", ".join(str(v.spec) for v in side) for side in sides)
        return f"it would give {given}, and the op gives {declared}."

    def named_as(self, node: Node) -> "Fragment":
        """With the outputs of `node`, and so their names, in place of its last node's."""
        if (last := self.last) is None:
            return self
        return Fragment([*self.nodes[:-1], replace(last, outputs=node.outputs)], node.outputs)


@dataclass(frozen=True, eq=False, repr=False)
class Program(Region):
    inputs: Sequence[Value]
    nodes: Sequence[Node]
    outputs: Sequence[Value]
    notes: Sequence[str] = field(default=())
    """What the passes decided, for `explain`."""
    writes: Sequence[int] = ()
    """The positions of the inputs whose new values are the last outputs."""
    measures: Sequence[str] = ()
    """If it is only the part of a graph that computes some lengths: their names. They are the
    elements of its one output."""

    @property
    def results(self) -> Sequence[Value]:
        """The outputs that the caller gets."""
        return self.outputs[: len(self.outputs) - len(self.writes)]

    def all_nodes(self) -> Iterator[Node]:
        """With those in the regions of its loops and branches."""
        for node in self.nodes:
            yield node
            for region in node.regions.values() if node.call.op.region_rule else ():
                yield from region.all_nodes()

    def pruned(self) -> "Program":
        """Without the nodes that no output needs."""
        return replace(self, nodes=needed_for(self.outputs, self.nodes))

    def substituted(self, replacements: Mapping[Value, Value]) -> "Program":
        """With other values in the place of these, wherever they are inputs or are read."""
        inputs = [replacements.get(value, value) for value in self.inputs]
        nodes = [node.rewired(replacements) for node in self.nodes]
        return replace(self.rebuilt(nodes, replacements), inputs=inputs)

    def on(self, inputs: Sequence[Value]) -> Fragment:
        """A copy of its nodes, which read these values."""
        ours = dict(zip(self.inputs, inputs, strict=True))
        nodes = []
        for node in self.nodes:
            outputs = [Value(each.name, each.spec, None, each.on_host) for each in node.outputs]
            nodes.append(replace(node.rewired(ours), outputs=outputs))
            ours.update(zip(node.outputs, outputs, strict=True))
        return Fragment(nodes, [ours.get(value, value) for value in self.outputs])

    def rebuilt(
        self, nodes: Sequence[Node], replacements: Mapping[Value, Value], notes: Sequence[str] = ()
    ) -> "Program":
        outputs = [replacements.get(value, value) for value in self.outputs]
        return replace(self, nodes=nodes, outputs=outputs, notes=(*self.notes, *notes))


def updated_input(node: Node) -> int | None:
    """The input that its first output is, but for the parts that it replaces."""
    if node.call.op.updates:
        return 0
    body = node.call.attrs.get("body") if not node.call.op.region_rule else None
    if isinstance(body, Program) and (last := body.nodes[-1]).call.op.updates:
        return body.inputs.index(next(last.reads))
    return None


def needed_for(
    values: Iterable[Value],
    nodes: Sequence[Node],
    is_kept: Callable[[Node], bool] = lambda node: node.has_effect,
) -> list[Node]:
    """Those of `nodes` from which the values and the kept nodes are computed, in order."""
    needed: set[Value | None] = set(values)
    kept: list[Node] = []
    # Nodes are in dependency order, so a backward walk meets each reader before its producer.
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs) or is_kept(node):
            needed.update(node.inputs)
            kept.append(node)
    return kept[::-1]
