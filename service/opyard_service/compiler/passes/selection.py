"""What `select` gives `allocate`: the steps in order, and which values share memory."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from opyard._core.lengths import divides, same
from opyard_service.compiler.plan import Argument
from opyard_service.ir.program import Node
from opyard_service.ir.strides import Strides, contiguous_strides
from opyard_service.ir.value import Value
from opyard_service.registry.launch import VECTOR_BYTES, Launch
from opyard_service.registry.selection import Choice


class Layout(NamedTuple):
    """A value, as elements of the value that owns its memory."""

    owner: Value
    offset: int
    strides: Strides


class Selected(NamedTuple):
    node: Node
    choice: Choice
    launch: Launch


@dataclass
class Selection:
    arguments: dict[Value, Argument]
    keep: bool
    steps: list[Selected] = field(default_factory=list)
    layouts: dict[Value, Layout] = field(default_factory=dict)
    outputs: list[Value] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    homes: dict[Value, Value] = field(default_factory=dict)
    """Results of regions that are computed straight into the memory of their node's outputs."""
    held_until: dict[Value, int] = field(default_factory=dict)
    """Owners that must last until a step, although none may read them so late."""
    invariant_during: dict[int, tuple[int, int]] = field(default_factory=dict)
    """By step: the loop through which the source of its constant buffer stays the same."""
    _made_at: dict[Value, int] = field(default_factory=dict)

    def append(self, step: Selected) -> int:
        """Gives its position."""
        for value in step.node.outputs:
            self._made_at.setdefault(value, len(self.steps))
        self.steps.append(step)
        return len(self.steps) - 1

    def layout(self, value: Value) -> Layout:
        if value not in self.layouts:
            argument = self.arguments.get(value)
            strides = argument.strides if argument else contiguous_strides(value.spec)
            self.layouts[value] = Layout(value, 0, strides)
        return self.layouts[value]

    def is_contiguous(self, value: Value) -> bool:
        return same(self.layout(value).strides, contiguous_strides(value.spec))

    def alignment(self, value: Value) -> int:
        owner, offset, _ = self.layout(value)
        alignment = self.arguments[owner].alignment if owner in self.arguments else VECTOR_BYTES
        if type(nbytes := offset * value.spec.dtype.itemsize) is int:
            return math.gcd(alignment, nbytes)
        while not divides(alignment, nbytes):
            alignment //= 2
        return alignment

    def is_whole(self, value: Value) -> bool:
        """Whether a value is all of its owner's memory, in order."""
        owner = self.layout(value).owner
        return self.is_contiguous(value) and same(value.spec.size, owner.spec.size)

    def is_all(self, owner: Value, value: Value) -> bool:
        return self.layout(value).owner is owner and self.is_whole(value)

    def proposals(self, step: Selected) -> Iterator[tuple[int, Value]]:
        """Each output that may take the memory of an input's owner, if nothing reads that later."""
        owners = [v and self.layout(v).owner for v in step.node.inputs if step.launch.in_place]
        for output, source in step.launch.in_place:
            value, owner = step.node.inputs[source], owners[source]
            if not (value and owner and self.is_whole(value) and owners.count(owner) == 1):
                continue
            if same(owner.spec.nbytes, step.node.outputs[output].spec.nbytes):
                yield output, owner

    def hold(self, values: Iterable[Value]) -> None:
        """Until the steps so far have all run."""
        self.held_until |= {self.layout(value).owner: len(self.steps) for value in values}

    def hold_through_loop(self, start: int, changing: Sequence[Value]) -> None:
        """For the loop that has just ended. Each turn of it reads again what came before it."""
        self.hold(changing)
        changes = {self.layout(value).owner for value in changing}
        for at, (node, _, launch) in enumerate(self.steps[start + 1 :], start + 1):
            owners = [value and self.layout(value).owner for value in node.inputs]
            earlier = [x for x in owners if x and self._made_at.get(x, -1) < start]
            self.hold(earlier)
            # On a GPU, the host's steps are prepared apart from the loop around them.
            buffer = None if node.on_host else launch.constant
            if buffer and owners[buffer.input] in set(earlier) - changes:
                self.invariant_during[at] = start, len(self.steps)

    def computed_elsewhere(
        self, moves: Sequence[tuple[Value, Value]], start: int
    ) -> list[tuple[Value, Value]]:
        """Of the pairs (target, result) of the region from `start` on, those that need a copy. Any
        other result is computed in its target's memory, once the old value there has been read."""
        steps = enumerate(self.steps[start:], start)
        last_read = {self.layout(x).owner: at for at, step in steps for x in step.node.reads}
        copies = []
        for target, result in moves:
            owner = self.layout(result).owner
            made_at, read_at = self._made_at.get(owner, -1), last_read.get(target, -1)
            is_free = made_at >= start and owner not in self.homes and self.is_whole(result)
            if is_free and (read_at < made_at or self._overwrites(made_at, read_at, owner, target)):
                self.homes[owner] = target
                self.hold([owner])
            else:
                copies.append((target, result))
        self.hold(result for _, result in copies)
        return copies

    def _overwrites(self, made_at: int, read_at: int, value: Value, target: Value) -> bool:
        step = self.steps[made_at]
        taken = ((step.node.outputs[at], owner) for at, owner in self.proposals(step))
        return made_at == read_at and (value, target) in taken
