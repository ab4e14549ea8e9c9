"""The CPU as a device."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import threadpoolctl

from opyard._dtypes import NDArray
from opyard._errors import KernelFailed
from opyard_service.compiler.plan import Plan
from opyard_service.devices.cache import DiskCache
from opyard_service.devices.cpu.kernels import cpu_kernels
from opyard_service.devices.cpu.memory import HostPool
from opyard_service.devices.cpu.stages import LAUNCHER, Stages
from opyard_service.devices.cpu.toolchain import Toolchain
from opyard_service.devices.device import CompilerReport
from opyard_service.devices.environment import SPIN_COUNT
from opyard_service.devices.queue import DeviceQueue, Waiter
from opyard_service.devices.steps import (
    Seconds,
    Slots,
    can_reply_early,
    constants_of,
    kept_results,
    promised,
    reader,
)
from opyard_service.devices.storage import Quota, Storage, Tensor
from opyard_service.registry.declarations import Declaration, Library

_LONG_NANOSECONDS = 500_000
"""A shorter plan gains less from an early reply than it pays for the threads' wake-ups."""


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
    ) -> None:
        self.threads, self.cache = threads, cache
        self.queue = DeviceQueue()
        self.quota = Quota(resident_quota, self.name, self.queue.settle)
        self.pool = HostPool(memory_limit, reclaim=self.quota.reclaim, shared=shares_memory)
        self.toolchain: Toolchain | None = None
        self.no_compiler: str | None = None
        os.environ.setdefault("GOMP_SPINCOUNT", SPIN_COUNT)
        try:
            toolchain = Toolchain(compiler, cache, jobs=threads)
            toolchain.load([LAUNCHER])
            self.toolchain = toolchain
        except KernelFailed as error:
            self.no_compiler = str(error).strip()
        # Two pools spin against each other, so BLAS has threads only where OpenMP has no work.
        threadpoolctl.threadpool_limits(1 if self.toolchain else threads, user_api="blas")

    def kernels(self, declarations: Iterable[Declaration]) -> Library:
        return cpu_kernels(
            declarations,
            threads=self.threads,
            vector_bytes=self.toolchain.vector_bytes if self.toolchain else 16,
            no_compiler=self.no_compiler,
        )

    def compiler(self) -> CompilerReport:
        if self.toolchain is None:
            return CompilerReport("c", False, str(self.no_compiler))
        return CompilerReport("c", True, self.toolchain.description, self.toolchain.compiles)

    def describe(self) -> dict[str, Any]:
        return {"threads": self.threads, "waiting": self.queue.waiting}

    def load(self, plan: Plan) -> "CpuExecutable":
        self.pool.require(plan.peak_bytes)
        return CpuExecutable(plan, self)

    def stages(self, plan: Plan, indices: Sequence[int]) -> Stages:
        # A broadcast takes no memory, until a NumPy routine makes a copy of it to work on.
        for step in (plan.steps[at] for at in indices if callable(plan.steps[at].launch.run)):
            self.pool.require(max((place.spec.nbytes for place in step.inputs if place), default=0))
        return Stages(plan, indices, self.pool, self.toolchain)

    def upload(self, array: NDArray) -> Tensor:
        return Tensor(array, Storage(array, self.quota))

    def download(self, tensor: Tensor) -> NDArray:
        return tensor.array


class CpuExecutable:
    def __init__(self, plan: Plan, device: CpuDevice) -> None:
        self._plan = plan
        self._device = device
        self._constants = constants_of(plan)
        self._buffers = [(spec.shape, spec.dtype) for spec in plan.buffers]
        self._stages = device.stages(plan, range(len(plan.steps)))
        self._outputs = [reader(plan, place) for place in plan.outputs]
        self._replies_early = self._stages.nanoseconds >= _LONG_NANOSECONDS and can_reply_early(
            plan
        )

    def run(self, inputs: Sequence[Tensor], waiter: Waiter, seconds: Seconds) -> Sequence[Any]:
        if self._replies_early and waiter.wants_early_reply and not waiter.has_turn:
            return self._start(inputs, waiter)
        device, stages = self._device, self._stages

        def job() -> Slots:
            slots = self._slots(inputs)
            stages.run(slots, seconds)
            return slots

        slots = device.queue.run(job, waiter, parallel=stages.parallel)
        arrays = [read(slots) for read in self._outputs]
        return kept_results(self._plan, slots, arrays, device.quota) if self._plan.keep else arrays

    def _slots(self, inputs: Sequence[Tensor]) -> Slots:
        empty = self._device.pool.empty
        return [*inputs, *self._constants, *[Tensor(empty(*each)) for each in self._buffers]]

    def _start(self, inputs: Sequence[Tensor], waiter: Waiter) -> list[Tensor]:
        device, stages = self._device, self._stages

        def prepare() -> tuple[list[Tensor], Callable[[], None]]:
            slots = self._slots(inputs)
            arrays = [read(slots) for read in self._outputs]
            results = kept_results(self._plan, slots, arrays, device.quota)
            stages.add_constant_buffers(slots, None)
            return results, lambda: stages.compute(slots, None)

        return promised(*device.queue.start(prepare, waiter, parallel=stages.has_constant_buffers))
