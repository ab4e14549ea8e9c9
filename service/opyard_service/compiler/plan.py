"""What compiling gives: steps, and the places in memory that they read and write.

Wherever it has an integer, a plan for symbolic lengths may have one of those.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from opyard._core.lengths import Binding, Guards, LengthSymbol
from opyard._core.sbp import Sharding
from opyard._core.spec import Spec
from opyard_service.compiler.passes.precompute import Weight
from opyard_service.ir.polling import go_on
from opyard_service.ir.program import Node, Program
from opyard_service.ir.strides import Strides
from opyard_service.ir.value import Value
from opyard_service.registry.launch import VECTOR_BYTES, Control, Launch, Measure
from opyard_service.registry.op import Call
from opyard_service.registry.selection import Choice, Selector


class Argument(NamedTuple):
    """What planning knows of a tensor that a call brings."""

    spec: Spec
    strides: Strides
    device: str | None = None
    """Where it is resident. None is a tensor that came with the request."""
    alignment: int = VECTOR_BYTES
    sharding: Sharding | None = None
    keeps_constants: bool = True
    """If it is resident, a kernel's constant buffer for it stays with its storage."""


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
    is_whole: bool = False
    """It is the very array that the slot holds."""


class Overwritten(NamedTuple):
    """What a step replaces in a resident argument."""

    target: Place
    indices: Place | None
    """If it replaces only some of the target, which then has one axis."""


class Step(NamedTuple):
    node: Node
    choice: Choice
    launch: Launch
    inputs: Sequence[Place | None]
    outputs: Sequence[Place]
    scratch: Place | None
    constant: Place | None
    """Where the launch's constant buffer is built for each call. With a resident input it is kept
    with that input's storage instead, and this is None."""
    built_before: int
    """The step before which that is built: this one, or a loop that leaves its input unchanged."""

    @property
    def places(self) -> Iterator[Place]:
        return filter(None, (*self.inputs, *self.outputs, self.scratch, self.constant))

    @property
    def inner_steps(self) -> int:
        """How many of the steps that follow are those of its regions."""
        run = self.launch.run
        return run.first + run.second if isinstance(run, Control) else 0


@dataclass(frozen=True)
class Plan:
    """Its slots are the arguments, then `constants`, then `buffers`. It holds no caller's data."""

    arguments: Sequence[Argument]
    constants: Sequence[Value]
    buffers: Sequence[Spec]
    """Allocated for each call: each computed result, and a few arenas for all else."""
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
    overwrites: Mapping[int, Overwritten] = field(default_factory=dict)
    """By step, for those of the writes that are made in the argument's own memory."""
    sent: int = 0
    """How many of its first outputs go with the reply, although it keeps them as it writes."""
    measures: Sequence[str] = ()
    """If it is only the part of a graph that computes some lengths: their names."""
    guards: Guards = field(default_factory=Guards)
    data_symbols: Mapping[str, LengthSymbol] = field(default_factory=dict)
    """Those that depend on data, by name."""
    expanded: Sequence[Call] = ()
    """The calls of composite ops that it was made from, which a later kernel is timed on."""
    published: Mapping[int, Set[str]] = field(default_factory=dict)
    """The revisions of the clients' kernels that it runs, each with the registered ops that its
    graph reaches the kernel through."""

    @functools.cached_property
    def measured(self) -> frozenset[LengthSymbol]:
        """The symbols that its own steps bind. A call must bring the values of all others."""
        runs = (step.launch.run for step in self.steps) if self.data_symbols else ()
        return frozenset(each for run in runs if isinstance(run, Measure) for each in run.symbols)

    @functools.cached_property
    def updated_in_place(self) -> frozenset[int]:
        """The arguments that nothing else may read while it runs."""
        return frozenset(each.target.slot for each in self.overwrites.values())

    @functools.cached_property
    def takes_seed(self) -> bool:
        return any(each.is_seed for each in self.weights)

    def admits(self, values: Binding, measured: Mapping[str, int]) -> bool:
        """Whether it may suit a call that has these `values` of the symbols that are not its own,
        and that is known to have the `measured` lengths."""
        if self.measures and self.measures[0] in measured:
            return False
        if not self.data_symbols:
            return self.guards.admit(values)
        known = {x: measured[name] for name, x in self.data_symbols.items() if name in measured}
        if any(x not in known and x not in self.measured for x in self.data_symbols.values()):
            return False
        return self.guards.admit(Binding(values | known) if known else values)

    @functools.cached_property
    def read_slots(self) -> set[int]:
        """They leave out an argument that is header-only, or that nothing uses."""
        places = [*self.outputs, *(place for step in self.steps for place in step.inputs)]
        return {place.slot for place in places if place}

    @functools.cached_property
    def bytes_in(self) -> int:
        """Of the arguments that come with a request, and are read."""
        read = (self.arguments[at] for at in self.read_slots if at < len(self.arguments))
        return sum(each.spec.nbytes for each in read if not each.device)

    @functools.cached_property
    def bytes_out(self) -> int:
        """Of the results that go with the reply."""
        sent = self.outputs[: self.sent] if self.keep else self.outputs
        return sum(each.spec.nbytes for each in sent)

    @property
    def first_buffer(self) -> int:
        return len(self.arguments) + len(self.constants)

    @property
    def slot_count(self) -> int:
        return self.first_buffer + len(self.buffers)

    @functools.cached_property
    def peak_bytes(self) -> int:
        return sum(spec.nbytes for spec in self.buffers)

    def regions_of(self, index: int) -> tuple[range, range]:
        """The steps of a loop's or a branch's two regions."""
        run = self.steps[index].launch.run
        assert isinstance(run, Control)
        return run.regions(index)
