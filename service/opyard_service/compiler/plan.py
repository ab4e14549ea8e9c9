"""What compiling gives: steps, and the places in memory that they read and write."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from opyard._core.dtypes import NDArray
from opyard._core.sbp import Sharding
from opyard._core.spec import Spec
from opyard_service.compiler.passes.precompute import Weight
from opyard_service.ir.polling import go_on
from opyard_service.ir.program import Node, Program
from opyard_service.registry.launch import VECTOR_BYTES, Launch, Strides
from opyard_service.registry.selection import Choice, Selector


class Argument(NamedTuple):
    """What planning knows of a tensor that a call brings."""

    spec: Spec
    strides: Strides
    device: str | None = None
    """Where it is resident. None is a tensor that came with the request."""
    alignment: int = VECTOR_BYTES
    sharding: Sharding | None = None


class Lowered(NamedTuple):
    """What the passes from `place` on start from."""

    program: Program
    selector: Selector
    fuse: bool

    def afresh(self) -> "Lowered":
        """With a selector that holds no choices and no callers, which a plan must not keep."""
        return self._replace(selector=replace(self.selector, poll=go_on))


class Place(NamedTuple):
    """A tensor inside one of the plan's slots. `offset` is in bytes."""

    slot: int
    offset: int
    spec: Spec
    strides: Strides


@dataclass(frozen=True)
class Step:
    node: Node
    choice: Choice
    launch: Launch
    inputs: Sequence[Place | None]
    outputs: Sequence[Place]
    scratch: Place | None
    constant: Place | None
    """Where the launch's constant buffer is built for each call. With a resident input it is kept
    with that input's storage instead, and this is None."""


@dataclass(frozen=True)
class Plan:
    """Its slots are the arguments, then `constants`, then `buffers`. It holds no caller's data."""

    arguments: Sequence[Argument]
    constants: Sequence[NDArray]
    buffers: Sequence[Spec]
    """Allocated for each call: each computed result, and an arena in each memory for all else."""
    host_slots: frozenset[int]
    """In a plan for a GPU, those in the CPU's memory. Any other argument that came with the request
    is uploaded before the first step, and any other result that is not kept is downloaded."""
    steps: Sequence[Step]
    outputs: Sequence[Place]
    keep: bool
    """The results stay resident."""
    result_bytes: int
    notes: Sequence[str]
    lowered: Lowered
    """From this, the plan for several calls at once is made."""
    weights: Sequence[Weight] = ()
    """Its last arguments."""
    writes: Sequence[int] = ()
    """The arguments whose new values are the last outputs. Such a plan keeps all its outputs."""
    sent: int = 0
    """How many of its first outputs go with the reply, although it keeps them as it writes."""
    measures: bool = False
    """It is a segment, whose first output is a length. If there are others, it keeps them all."""

    @functools.cached_property
    def read_slots(self) -> set[int]:
        """They leave out an argument that is header-only, or that nothing uses."""
        places = [*self.outputs, *(place for step in self.steps for place in step.inputs)]
        return {place.slot for place in places if place}

    @property
    def bytes_in(self) -> int:
        """Of the arguments that come with a request, and are read."""
        read = (self.arguments[at] for at in self.read_slots if at < len(self.arguments))
        return sum(each.spec.nbytes for each in read if not each.device)

    @property
    def bytes_out(self) -> int:
        """Of the results that go with the reply."""
        sent = self.outputs[: self.sent] if self.keep else self.outputs
        return sum(each.spec.nbytes for each in sent)

    @property
    def first_buffer(self) -> int:
        return len(self.arguments) + len(self.constants)

    @property
    def peak_bytes(self) -> int:
        return sum(spec.nbytes for spec in self.buffers)

    def after(self, earlier: Sequence["Plan"]) -> "Plan":
        """For a report of the last segment: with the steps of the earlier ones before its own."""
        return replace(self, steps=[step for plan in (*earlier, self) for step in plan.steps])
