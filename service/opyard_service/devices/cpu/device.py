"""The CPU as a device."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from opyard._core.dtypes import DType, NDArray
from opyard._core.errors import KernelFailed
from opyard._core.lengths import is_symbolic
from opyard._core.spec import Shape
from opyard_service.compiler.plan import Plan
from opyard_service.devices.compiling.cache import DiskCache
from opyard_service.devices.cpu.blas_threads import limit_blas
from opyard_service.devices.cpu.kernels.declarations import cpu_kernels
from opyard_service.devices.cpu.machine import Cores, Registers
from opyard_service.devices.cpu.memory import HostPool
from opyard_service.devices.cpu.stages import BoundStages, Stages
from opyard_service.devices.cpu.thread_pool import ThreadPool
from opyard_service.devices.cpu.toolchain import Toolchain
from opyard_service.devices.device import CompilerReport
from opyard_service.devices.memory.storage import Quota, Storage, Tensor
from opyard_service.devices.meters import KernelMeters
from opyard_service.devices.queue.call_context import CallContext
from opyard_service.devices.queue.device_queue import DeviceQueue, NoRoom
from opyard_service.devices.sections import Section, Sections
from opyard_service.devices.steps import (
    Seconds,
    promised,
    readers_of,
    steps_before_reply,
)
from opyard_service.ir.binding import Binder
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
        running_calls: int,
        compiles: int,
        loaded_kernels: int,
    ) -> None:
        """The last four are bounds. All but `running_calls` hold for each GPU too."""
        self.threads, self.cache = threads, cache
        self.jobs, self.loaded_kernels = min(threads, compiles), loaded_kernels
        self.queue = DeviceQueue(
            queued_calls, cores=threads, most_running=running_calls, on_change=self._note_running
        )
        self.meters = KernelMeters()
        self.quota = Quota(resident_quota, self.name, self.queue.settle)
        self.pool = HostPool(
            memory_limit,
            reclaim=self.quota.reclaim,
            shared=shares_memory,
            unpooled=lambda: self.quota.small,
        )
        self.toolchain: Toolchain | None = None
        self.thread_pool: ThreadPool | None = None
        self.no_compiler: str | None = None
        try:
            toolchain = Toolchain(compiler, cache, jobs=self.jobs, most_loaded=loaded_kernels)
            self.thread_pool = ThreadPool(toolchain, threads, running_calls)
            self.toolchain = toolchain
        except KernelFailed as error:
            self.no_compiler = str(error).strip()
        # Two pools spin against each other, so BLAS has threads only where the pool has no work.
        limit_blas(1 if self.toolchain else threads)

    def _note_running(self, calls: int) -> None:
        if self.thread_pool:
            self.thread_pool.set_callers(calls)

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

    def load(self, plan: Plan, context: CallContext) -> "CpuPlan":
        if not is_symbolic(plan.peak_bytes):  # before any time is spent compiling
            self.require(plan.peak_bytes)
        return CpuPlan(Sections(plan, self, context), self)

    def stages(self, plan: Plan, indices: range, context: CallContext) -> Stages:
        return Stages(plan, indices, self, context)

    def require(self, nbytes: int) -> None:
        self.pool.require(nbytes)

    def allocate(self, shape: Shape, dtype: DType, on_host: bool, varies: bool) -> Tensor:
        return Tensor(self.pool.empty(shape, dtype, varies))

    def constant(self, array: NDArray, *, on_host: bool) -> Tensor:
        return Tensor(np.ascontiguousarray(array).reshape(array.shape))

    def assign(self, targets: Sequence[NDArray], sources: Sequence[NDArray]) -> None:
        for target, source in zip(targets, sources, strict=True):
            target[...] = source

    def beside_turn(self, job: Callable[[], None]) -> None:
        job()

    def fetch(self, array: NDArray) -> NDArray:
        return array

    def upload(self, array: NDArray) -> Tensor:
        return Tensor(array, Storage(array, self.quota))

    def download(self, tensor: Tensor) -> NDArray:
        return tensor.lent(tensor.array)


class CpuPlan:
    def __init__(self, sections: Sections, device: CpuDevice) -> None:
        self.sections, self.device = sections, device
        self.steps_before_reply = steps_before_reply(sections.plan)

    def bind(self, binder: Binder, context: CallContext) -> "CpuExecutable":
        return CpuExecutable(self, Section(self.sections, binder, context))


class CpuExecutable:
    def __init__(self, of: CpuPlan, first: Section) -> None:
        self._plan, self._device, self._first = of.sections.plan, of.device, first
        self._slots = of.sections.slots
        assert isinstance(first.stage, BoundStages)
        self._stages = first.stage
        # A write's caller gains no more than a round trip, since its next call reads what it wrote.
        longest = _BRIEF_NANOSECONDS if self._plan.writes else math.inf
        self._tail = self._stages.tail(of.steps_before_reply, longest)
        self._replies_early = self._tail.nanoseconds >= _LEAST_TAIL_NANOSECONDS

    def run(
        self, inputs: Sequence[Tensor], context: CallContext, seconds: Seconds
    ) -> Sequence[Any]:
        """A call that finds the memory taken while others run starts again once they have ended."""
        try:
            return self._run(inputs, context, seconds)
        except NoRoom:
            if context.has_turn or context.runs_alone or not context.has_shared:
                raise
        if self._plan.overwrites:
            context.undo_writes()
        if seconds:
            seconds[:] = [0.0] * len(seconds)
        context.runs_alone = True
        return self._run(inputs, context, seconds)

    def _run(
        self, inputs: Sequence[Tensor], context: CallContext, seconds: Seconds
    ) -> Sequence[Any]:
        if self._replies_early and context.wants_early_reply and not context.has_turn:
            return self._start(inputs, context)
        device, slots = self._device, self._slots(inputs)
        last = device.queue.run(lambda: self._first.run(slots, seconds, context), context)
        return last.kept(slots, device.quota) if self._plan.keep else last.sent(slots)

    def _start(self, inputs: Sequence[Tensor], context: CallContext) -> list[Tensor]:
        device, tail = self._device, self._tail

        def prepare() -> tuple[list[Tensor], Callable[[], None]]:
            self._first.fill(slots := self._slots(inputs))
            results = self._first.kept(slots, device.quota)
            return results, self._stages.start(slots, tail, context, readers_of(results))

        is_brief = tail.nanoseconds <= _BRIEF_NANOSECONDS
        reads = [each.storage for each in inputs]
        return promised(self._plan, *device.queue.start(prepare, context, reads, is_brief=is_brief))
