"""The CPU as a device."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import threadpoolctl

from opyard._core.dtypes import NDArray
from opyard._core.errors import KernelFailed
from opyard_service.compiler.plan import Plan
from opyard_service.devices.compiling.cache import DiskCache
from opyard_service.devices.cpu.kernels.declarations import cpu_kernels
from opyard_service.devices.cpu.machine import Cores, Registers
from opyard_service.devices.cpu.memory import HostPool
from opyard_service.devices.cpu.stages import Stages
from opyard_service.devices.cpu.thread_pool import ThreadPool
from opyard_service.devices.cpu.toolchain import Toolchain
from opyard_service.devices.device import CompilerReport
from opyard_service.devices.memory.storage import Quota, Storage, Tensor
from opyard_service.devices.meters import KernelMeters
from opyard_service.devices.queue.call_context import CallContext
from opyard_service.devices.queue.device_queue import DeviceQueue
from opyard_service.devices.steps import (
    Seconds,
    Slots,
    constants_of,
    kept_results,
    promised,
    reader,
    readers_of,
    steps_before_reply,
)
from opyard_service.registry.declarations import Declaration, Library

_LEAST_TAIL_NANOSECONDS = 60_000
"""Shorter steps gain less behind a reply than it costs to hand them over."""
_BRIEF_NANOSECONDS = 500_000
"""About a round trip, after which a client's next call comes to end them."""


class CpuDevice:
    name = kind = "cpu"

    def __init__(
        self,
        *,
        compiler: str,
        cache: DiskCache,
        threads: int,
        memory_limit: int,
        resident_quota: int,
        shares_memory: bool,
        queued_calls: int,
        compiles: int,
        loaded_kernels: int,
    ) -> None:
        """The last three are bounds, which hold for each GPU too."""
        self.threads, self.cache = threads, cache
        self.jobs, self.loaded_kernels = min(threads, compiles), loaded_kernels
        self.queue = DeviceQueue(queued_calls)
        self.meters = KernelMeters()
        self.quota = Quota(resident_quota, self.name, self.queue.settle)
        self.pool = HostPool(
            memory_limit,
            reclaim=self.quota.reclaim,
            shared=shares_memory,
            unpooled=lambda: self.quota.small,
        )
        self.toolchain: Toolchain | None = None
        self._thread_pool: ThreadPool | None = None
        self.no_compiler: str | None = None
        try:
            toolchain = Toolchain(compiler, cache, jobs=self.jobs, most_loaded=loaded_kernels)
            self._thread_pool = ThreadPool(toolchain, threads)
            self.toolchain = toolchain
        except KernelFailed as error:
            self.no_compiler = str(error).strip()
        # Two pools spin against each other, so BLAS has threads only where the pool has no work.
        threadpoolctl.threadpool_limits(1 if self.toolchain else threads, user_api="blas")

    def kernels(self, declarations: Iterable[Declaration]) -> Library:
        cores = Cores(self.threads, self.toolchain.registers if self.toolchain else Registers())
        return cpu_kernels(declarations, cores, no_compiler=self.no_compiler)

    def compiler(self) -> CompilerReport:
        if self.toolchain is None:
            return CompilerReport("c", False, str(self.no_compiler))
        failure, compiles = self.toolchain.health.failure, self.toolchain.compiles
        return CompilerReport("c", not failure, failure or self.toolchain.description, compiles)

    def describe(self) -> dict[str, Any]:
        return {"threads": self.threads, "waiting": self.queue.waiting}

    def load(self, plan: Plan, context: CallContext) -> "CpuExecutable":
        self.pool.require(plan.peak_bytes)
        return CpuExecutable(plan, self, context)

    def stages(self, plan: Plan, indices: Sequence[int], context: CallContext) -> Stages:
        # A broadcast takes no memory, until a NumPy routine makes a copy of it to work on.
        for step in (plan.steps[at] for at in indices if callable(plan.steps[at].launch.run)):
            self.pool.require(max((place.spec.nbytes for place in step.inputs if place), default=0))
        return Stages(plan, indices, self.pool, self._thread_pool, self.meters, context)

    def upload(self, array: NDArray) -> Tensor:
        return Tensor(array, Storage(array, self.quota))

    def download(self, tensor: Tensor) -> NDArray:
        return tensor.array


class CpuExecutable:
    def __init__(self, plan: Plan, device: CpuDevice, context: CallContext) -> None:
        self._plan = plan
        self._device = device
        self._constants = constants_of(plan)
        self._buffers = [(spec.shape, spec.dtype) for spec in plan.buffers]
        self._stages = device.stages(plan, range(len(plan.steps)), context)
        self._outputs = reader(plan, plan.outputs)
        # A write's caller gains no more than a round trip, since its next call reads what it wrote.
        longest = _BRIEF_NANOSECONDS if plan.writes else math.inf
        self._tail = self._stages.tail(steps_before_reply(plan), longest)
        self._replies_early = self._tail.nanoseconds >= _LEAST_TAIL_NANOSECONDS

    def run(
        self, inputs: Sequence[Tensor], context: CallContext, seconds: Seconds
    ) -> Sequence[Any]:
        if self._replies_early and context.wants_early_reply and not context.has_turn:
            return self._start(inputs, context)
        device, stages = self._device, self._stages

        def job() -> Slots:
            slots = self._slots(inputs)
            stages.run(slots, seconds, context)
            return slots

        slots = device.queue.run(job, context)
        arrays = self._outputs(slots)
        return kept_results(self._plan, slots, arrays, device.quota) if self._plan.keep else arrays

    def _slots(self, inputs: Sequence[Tensor]) -> Slots:
        buffers = itertools.starmap(self._device.pool.empty, self._buffers)
        return [*inputs, *self._constants, *map(Tensor, buffers)]

    def _start(self, inputs: Sequence[Tensor], context: CallContext) -> list[Tensor]:
        plan, device, stages, tail = self._plan, self._device, self._stages, self._tail

        def prepare() -> tuple[list[Tensor], Callable[[], None]]:
            slots = self._slots(inputs)
            arrays = self._outputs(slots)
            results = kept_results(plan, slots, arrays, device.quota)
            return results, stages.start(slots, tail, context, readers_of(results))

        is_brief = tail.nanoseconds <= _BRIEF_NANOSECONDS
        return promised(plan, *device.queue.start(prepare, context, is_brief=is_brief))
