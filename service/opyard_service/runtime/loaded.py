"""A plan that has a device, one that is ready there, and one that is bound to a call's lengths."""

import dataclasses
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from opyard._core.cache import Cache
from opyard._core.lengths import LengthSymbol, depends_on_data, is_symbolic
from opyard._core.wire.frames import Template
from opyard_service.compiler.plan import Plan, Step
from opyard_service.compiler.transforms.merging import Batching
from opyard_service.devices.device import Device, Executable, Prepared
from opyard_service.devices.estimates import Estimate
from opyard_service.devices.memory.storage import Tensor
from opyard_service.devices.meters import CallMeter, PlanMeter
from opyard_service.devices.queue.call_context import CallContext
from opyard_service.devices.steps import Seconds
from opyard_service.ir.binding import Binder
from opyard_service.runtime.mergings import Mergings

_RECENT_BINDINGS = 16


class Placed(NamedTuple):
    plan: Plan
    device: str
    runnable: bool = True
    """False for a plan that supposes a GPU which this server lacks."""

    def device_of(self, step: Step) -> str:
        return "cpu" if step.node.on_host else self.device


@dataclass(eq=False, slots=True)
class Replies:
    """To calls whose results go back to the caller, and have the same specs."""

    template: Template | None = None
    """Once there has been one."""


@dataclass(eq=False, slots=True, weakref_slot=True)
class Loaded:
    placed: Placed
    executable: Executable
    device: Device
    weights: list[Tensor]
    meter: PlanMeter
    devices: list[str]
    """Where its steps run."""
    binder: Binder
    key: Hashable
    """Of its variant, in the cache."""
    mergings: Mergings
    """Its variant's."""
    result_bytes: int
    """As far as they are known before it runs."""
    batching: Batching | None = None
    """It is found when a call first has to wait."""
    merged: dict[int, "Loaded | None"] = field(default_factory=dict)
    """By number of calls. None is a plan that is being made, or that could not be."""
    batch_size: int = 1
    """How many calls one run answers."""
    replies: Replies = field(default_factory=Replies, init=False)

    def run(self, inputs: list[Tensor], context: CallContext, profile: bool) -> "Result":
        seconds = [0.0] * len(self.placed.plan.steps) if profile else None
        return self.executable.run(inputs + self.weights, context, seconds), self, seconds

    def for_one_reply(self) -> "Loaded":
        """The shapes of results that depend on data differ from one reply to the next."""
        return dataclasses.replace(self)


Result: TypeAlias = tuple[Sequence[Any], Loaded, Seconds]
"""The outputs are arrays, or resident tensors if the target keeps them."""


@dataclass(eq=False)
class Variant:
    """What the cache holds: a plan for all the calls of a graph that pass its guards."""

    placed: Placed
    prepared: Prepared
    device: Device
    weights: list[Tensor]
    meter: CallMeter
    key: Hashable
    symbols: Sequence[LengthSymbol | None]
    """For each length of the arguments that may vary."""
    kin: object
    """What finds it for a call, which lasts as long as any of its variants does."""
    only: Loaded | None = None
    """If it has no symbols."""

    def __post_init__(self) -> None:
        used = set(map(self.placed.device_of, self.plan.steps))
        self._devices = sorted(used) or [self.device.name]
        sizes = (self.plan.bytes_in, self.plan.bytes_out, self.plan.result_bytes)
        self._sizes = tuple(0 if depends_on_data(each) else each for each in sizes)
        results = [place.spec.shape for place in self.plan.outputs]
        self._replies = None if is_symbolic(results) else Replies()
        self._estimate = Estimate(self.plan)
        self.mergings = Mergings(self.plan, self.device)
        self.recent: Cache[tuple[int, ...], Loaded] = Cache(_RECENT_BINDINGS)

    @property
    def plan(self) -> Plan:
        return self.placed.plan

    def bound(self, binder: Binder, context: CallContext) -> Loaded:
        sent, received, kept = binder(self._sizes)
        loaded = Loaded(
            self.placed,
            self.prepared.bind(binder, context),
            self.device,
            self.weights,
            PlanMeter(self.meter, sent, received, partial(self._estimate.seconds, binder)),
            self._devices,
            binder,
            self.key,
            self.mergings,
            kept,
        )
        loaded.replies = self._replies or loaded.replies
        return loaded
