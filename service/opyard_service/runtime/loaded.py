"""A plan that has a device, and one that is ready to run there."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from opyard._core.wire.frames import Template
from opyard_service.compiler.plan import Plan, Step
from opyard_service.compiler.transforms.merging import Batching
from opyard_service.devices.device import Device, Executable
from opyard_service.devices.memory.storage import Tensor
from opyard_service.devices.meters import PlanMeter
from opyard_service.devices.queue.call_context import CallContext
from opyard_service.devices.steps import Seconds


class Placed(NamedTuple):
    plan: Plan
    device: str
    runnable: bool = True
    """False for a plan that supposes a GPU which this server lacks."""

    def device_of(self, step: Step) -> str:
        return "cpu" if step.node.on_host else self.device


@dataclass(eq=False, slots=True)
class Loaded:
    placed: Placed
    executable: Executable
    device: Device
    weights: list[Tensor]
    meter: PlanMeter
    batch_size: int = 1
    """How many calls one run answers."""
    batching: Batching | None = None
    """Found when a call first has to wait."""
    merged: dict[int, "Loaded | None"] = field(default_factory=dict)
    """By number of calls. None is a plan that is being made, or that could not be. In the cache,
    the plans of one large graph would push each other out."""
    devices: list[str] = field(init=False)
    """Where its steps run."""
    reply: Template | None = field(default=None, init=False)
    """For results that go back to the caller, once some have."""

    def __post_init__(self) -> None:
        used = set(map(self.placed.device_of, self.placed.plan.steps))
        self.devices = sorted(used) or [self.device.name]

    def run(self, inputs: list[Tensor], context: CallContext, profile: bool) -> "Result":
        seconds = [0.0] * len(self.placed.plan.steps) if profile else None
        return self.executable.run(inputs + self.weights, context, seconds), self, seconds


Result: TypeAlias = tuple[Sequence[Any], Loaded, Seconds]
"""The outputs are arrays, or resident tensors if the target keeps them."""
