"""Steps made ready to run on the CPU: their kernels loaded, and native ones joined into tables."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from opyard._core.errors import LimitExceeded, within
from opyard_service.compiler.plan import Place, Plan, Step
from opyard_service.devices.cpu.memory import HostPool
from opyard_service.devices.cpu.table import NativeCall, Table
from opyard_service.devices.cpu.thread_pool import ThreadPool
from opyard_service.devices.memory.pool import Reservation
from opyard_service.devices.memory.storage import Tensor
from opyard_service.devices.meters import KernelMeters
from opyard_service.devices.queue.call_context import CallContext
from opyard_service.devices.steps import (
    Pointer,
    Seconds,
    Slots,
    Stage,
    pointer,
    python_stage,
    run_stages,
)
from opyard_service.registry.launch import ConstantBuffer, Native

_WAKING_NANOSECONDS = 40_000  # what threads must save a plan, to be worth waking
_LINGER_NANOSECONDS = 1_000_000  # as in launcher.c
_SOCKET_BYTES_PER_NANOSECOND = 16
_PARALLEL_STEP = 8_000  # nanoseconds of work


class Tail(NamedTuple):
    """The last native calls of a plan, which can run behind its reply."""

    calls: int
    nanoseconds: float


class _Kept(NamedTuple):
    """A constant buffer that stays with a resident input's storage."""

    source: Place
    buffer: ConstantBuffer
    build: Stage


class Stages:
    """Consecutive steps of a plan."""

    def __init__(
        self,
        plan: Plan,
        indices: Sequence[int],
        pool: HostPool,
        thread_pool: ThreadPool | None,
        meters: KernelMeters,
        context: CallContext,
    ) -> None:
        self._plan = plan
        self._pool, self._meters = pool, meters
        natives = [native for index in indices for native in _natives(plan.steps[index])]
        saved = sum(each.work - each.work / max(each.threads, 1) for each in natives)
        # Helpers that linger afterwards take cores from the socket, for as long as it copies.
        copying = (plan.bytes_in + plan.bytes_out) / _SOCKET_BYTES_PER_NANOSECOND
        self._parallel = saved >= _WAKING_NANOSECONDS + min(copying, _LINGER_NANOSECONDS)
        self._thread_pool = thread_pool
        # All at once, so that they compile side by side.
        sources = (s for each in natives for s in (each.source, each.epilogue) if s)
        self._libraries = thread_pool.toolchain.load(sources, context) if thread_pool else {}
        self._kept: list[_Kept] = []
        self._stages: list[Stage] = []
        runs = {index: plan.steps[index].launch.run for index in indices}
        for _, group in itertools.groupby(runs.items(), lambda each: callable(each[1])):
            calls = []
            for index, run in group:
                if isinstance(run, Native):
                    calls += self._native_calls(index, run)
                elif callable(run):
                    self._stages.append(self._python_stage(index, run))
            if calls:
                self._stages.append(self._table(calls))

    def run(self, slots: Slots, seconds: Seconds, context: CallContext) -> None:
        for kept in self._kept:
            slots.append(self._constant_buffer(kept, slots, seconds, context))
        run_stages(self._stages, slots, seconds, context)

    def tail(self, first_step: int, most_nanoseconds: float) -> Tail:
        """The longest within these bounds."""
        tail = Tail(0, 0)
        last = self._stages[-1] if self._stages else None
        for call in reversed(last.calls if isinstance(last, Table) else ()):
            longer = Tail(tail.calls + 1, tail.nanoseconds + call.native.work / call.threads)
            if call.step < first_step or longer.nanoseconds > most_nanoseconds:
                break
            tail = longer
        return tail

    def start(
        self, slots: Slots, tail: Tail, context: CallContext, readers: CallContext
    ) -> Callable[[], None]:
        """Like `run`, but leaves the tail running. The result ends it, and must be called."""
        *first, last = self._stages
        for kept in self._kept:
            slots.append(self._constant_buffer(kept, slots, None, context))
        run_stages(first, slots, None, context)
        assert isinstance(last, Table)
        return last.start(slots, tail.calls, context, readers)

    def _constant_buffer(
        self, kept: _Kept, slots: Slots, seconds: Seconds, context: CallContext
    ) -> Tensor:
        source = slots[kept.source.slot]
        assert source.storage is not None

        def build() -> Tensor:
            built = Tensor(self._pool.empty((kept.buffer.nbytes,), np.dtype(np.uint8)))
            run_stages([kept.build], [source, built], seconds, context)
            return built

        return source.storage.constant(
            (source.offset + kept.source.offset, kept.buffer.layout), build
        )

    def _python_stage(self, index: int, kernel: Callable[..., None]) -> Stage:
        stage = python_stage(self._plan, index, kernel, self._meters)
        step, pool = self._plan.steps[index], self._pool
        if not (workspace := step.launch.workspace):
            return stage

        def with_workspace(slots: Slots, seconds: Seconds, context: CallContext) -> None:
            with Reservation(pool) as reservation:
                try:
                    reservation.grow(workspace)
                except LimitExceeded as error:
                    raise within(f"The working memory of {step.node.call}", error) from None
                stage(slots, seconds, context)

        return with_workspace

    def _native_calls(self, index: int, native: Native) -> list[NativeCall]:
        step = self._plan.steps[index]
        pointers = [pointer(place) for place in (*step.inputs, *step.outputs, step.scratch)]
        if (buffer := step.launch.constant) is None:
            return [self._call(index, native, pointers)]
        source = step.inputs[buffer.input]
        assert source is not None
        if step.constant is not None:
            build = self._call(index, buffer.build, [pointer(source), pointer(step.constant)])
            return [build, self._call(index, native, [*pointers, pointer(step.constant)])]
        slot = self._plan.first_buffer + len(self._plan.buffers) + len(self._kept)
        build = self._call(index, buffer.build, [(0, source.offset), (1, 0)])
        self._kept.append(_Kept(source, buffer, self._table([build])))
        return [self._call(index, native, [*pointers, (slot, 0)])]

    def _call(self, index: int, native: Native, pointers: list[Pointer]) -> NativeCall:
        is_shared = self._parallel and native.work >= _PARALLEL_STEP
        step, threads = self._plan.steps[index], max(native.threads, 1) if is_shared else 1
        meter = self._meters.of_step(step, "" if native is step.launch.run else ":constant")
        return NativeCall(index, native, pointers, threads, meter)

    def _table(self, calls: list[NativeCall]) -> Table:
        assert self._thread_pool is not None
        return Table(self._plan, calls, self._thread_pool, self._libraries)


def _natives(step: Step) -> list[Native]:
    run, buffer = step.launch.run, step.launch.constant
    return [run, *([buffer.build] if buffer else [])] if isinstance(run, Native) else []
