"""What the Engine asks of every kind of device."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from opyard._core.dtypes import NDArray
from opyard_service.compiler.plan import Plan
from opyard_service.devices.memory.pool import Pool
from opyard_service.devices.memory.storage import Quota, Tensor
from opyard_service.devices.queue.call_context import CallContext
from opyard_service.devices.queue.device_queue import DeviceQueue
from opyard_service.devices.steps import Seconds
from opyard_service.ir.binding import Binder


class Executable(Protocol):
    def run(
        self, inputs: Sequence[Tensor], context: CallContext, seconds: Seconds
    ) -> Sequence[Any]:
        """Wait for a turn, and give the results: resident tensors if kept, or else NumPy arrays."""


class Prepared(Protocol):
    """A plan whose kernels are loaded, as far as they do not depend on its symbolic lengths."""

    def bind(self, binder: Binder, context: CallContext) -> Executable: ...


class Device(Protocol):
    name: str
    kind: str
    quota: Quota
    queue: DeviceQueue

    @property
    def pool(self) -> Pool[Any]: ...

    def describe(self) -> dict[str, Any]:
        """What `/v1/server` says of it, besides its name and memory."""

    def load(self, plan: Plan, context: CallContext) -> Prepared:
        """It waits for compiles only for as long as `context` is wanted."""

    def upload(self, array: NDArray) -> Tensor:
        """Make a contiguous array resident. The caller gives it up."""

    def download(self, tensor: Tensor) -> NDArray:
        """A contiguous resident tensor in the CPU's memory, which the caller must not write to."""


class CompilerReport(NamedTuple):
    language: str
    available: bool
    detail: str
    compiles: int = 0
