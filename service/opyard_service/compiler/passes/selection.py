"""What `select` gives `allocate`: the steps in order, and which values share memory."""

import math
from collections.abc import Sequence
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
    moves: dict[int, int] = field(default_factory=dict)
    """The copies, which may be left out, each with the number of loops around it."""
    invariant_during: dict[int, tuple[int, int]] = field(default_factory=dict)
    """By step: the loop through which the source of its constant buffer stays the same."""
    _made_at: dict[Value, int] = field(default_factory=dict)

    def append(self, step: Selected) -> int:
        """Gives its position."""
        for value in step.node.outputs:
            self._made_at.setdefault(value, len(self.steps))
        self.steps.append(step)
        return len(self.steps) - 1

    def made_at(self, owner: Value) -> int:
        return self._made_at.get(owner, -1)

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

    def proposals(self, at: int) -> list[tuple[Value, Value]]:
        """The owners of each output and input that may be one, if the input is then dead."""
        node, _, launch = self.steps[at]
        if not (pairs := [(0, 0)] if at in self.moves else launch.in_place):
            return []
        owners = [value and self.layout(value).owner for value in node.inputs]
        found = []
        for output, source in pairs:
            new, old, owner = node.outputs[output], node.inputs[source], owners[source]
            is_alone = old and owners.count(owner) == 1 and self.is_whole(old)
            if is_alone and owner and same(owner.spec.nbytes, new.spec.nbytes):
                found.append((self.layout(new).owner, owner))
        return found

    def note_invariants(self, start: int, state: Sequence[Value]) -> None:
        """For the loop that has just ended."""
        for at, (node, _, launch) in enumerate(self.steps[start + 1 :], start + 1):
            # On a GPU, the host's steps are prepared apart from the loop around them.
            buffer = None if node.on_host else launch.constant
            if buffer and (source := node.inputs[buffer.input]):
                owner = self.layout(source).owner
                if self.made_at(owner) < start and owner not in state:
                    self.invariant_during[at] = start, len(self.steps) - 1
