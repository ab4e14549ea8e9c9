"""Steps made ready to run on the CPU: their kernels loaded, and native ones joined into tables."""

import collections
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from opyard._core.errors import LimitExceeded, within
from opyard._core.lengths import deferred, depends_on_data, is_symbolic
from opyard_service.compiler.plan import Plan, Step
from opyard_service.devices.control import stage_makers
from opyard_service.devices.cpu.memory import HostPool
from opyard_service.devices.cpu.table import BoundTable, Jump, Lengths, NativeCall, Table
from opyard_service.devices.cpu.thread_pool import ThreadPool
from opyard_service.devices.memory.pool import Reservation
from opyard_service.devices.memory.storage import Tensor
from opyard_service.devices.meters import KernelMeters
from opyard_service.devices.queue.call_context import CallContext
from opyard_service.devices.sections import Machine
from opyard_service.devices.steps import (
    Pointer,
    Seconds,
    Slots,
    Stage,
    StageMaker,
    bound_step,
    pointer,
    python_stage,
    run_stages,
)
from opyard_service.ir.binding import Binder
from opyard_service.registry.launch import Control, Native, View

_WAKING_NANOSECONDS = 40_000  # what threads must save a plan, to be worth waking
_LINGER_NANOSECONDS = 1_000_000  # as in launcher.c
_SOCKET_BYTES_PER_NANOSECOND = 16
_PARALLEL_STEP = 8_000  # nanoseconds of work


class Cpu(Machine, Protocol):
    meters: KernelMeters
    thread_pool: ThreadPool | None

    @property
    def pool(self) -> HostPool: ...


class Tail(NamedTuple):
    """The last native calls of a plan, which can run behind its reply."""

    calls: int
    nanoseconds: float


class _Kept(NamedTuple):
    """A constant buffer that stays with a resident input's storage."""

    slot: int
    offset: int
    nbytes: int
    layout: Hashable
    build: Table


class Stages:
    """Consecutive steps of a plan."""

    def __init__(self, plan: Plan, indices: range, cpu: Cpu, context: CallContext) -> None:
        self._plan, self._cpu = plan, cpu
        steps = [plan.steps[index] for index in indices]
        natives = [native for step in steps for native in _natives(step)]
        # All at once, so that they compile side by side.
        sources = (s for each in natives for s in (each.source, each.epilogue) if s)
        self._libraries = (
            cpu.thread_pool.toolchain.load(sources, context) if cpu.thread_pool else {}
        )
        self._kept: list[_Kept] = []
        self._lengths = Lengths()
        with plan.guards.recording():
            self._is_parallel = _is_parallel(plan, steps, natives)
            hooks = (self._straight, self._is_native, self._before)
            self._makers = stage_makers(plan, indices, cpu, *hooks)
        self._is_open = is_symbolic(self._kept)

    def __call__(self, binder: Binder, context: CallContext) -> "BoundStages":
        kept = binder(self._kept) if self._is_open else self._kept
        stages = [make(binder, context) for make in self._makers]
        return BoundStages(self._plan, stages, kept, self._cpu.pool, binder)

    def _is_native(self, span: range) -> bool:
        runs = (self._plan.steps[at].launch.run for at in span)
        return self._cpu.thread_pool is not None and all(
            isinstance(x, Native | View | Control) for x in runs
        )

    def _straight(self, indices: Sequence[int]) -> list[StageMaker]:
        makers: list[StageMaker] = []
        steps = self._plan.steps
        for is_python, group in itertools.groupby(indices, lambda at: steps[at].launch.is_python):
            if is_python:
                makers += (functools.partial(self._python_stage, index) for index in group)
            elif calls := self._entries(list(group)):
                makers.append(self._table(calls).bind)
        return makers

    def _before(self, index: int) -> list[StageMaker]:
        return [self._table(builds).bind] if (builds := self._hoisted(index)) else []

    def _python_stage(self, index: int, binder: Binder, _: CallContext) -> Stage:
        step, pool = bound_step(self._plan.steps[index], binder), self._cpu.pool
        assert callable(step.launch.run)
        # A broadcast takes no memory, until a NumPy routine makes a copy of it to work on.
        pool.require(max((place.spec.nbytes for place in step.inputs if place), default=0))
        stage = python_stage(step, index, step.launch.run, self._cpu.meters)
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

    def _entries(self, indices: Sequence[int]) -> list[NativeCall | Jump]:
        """Of consecutive steps, among which each loop or branch is whole."""
        entries: list[NativeCall | Jump] = []
        at = 0
        while at < len(indices):
            step = self._plan.steps[index := indices[at]]
            if isinstance(run := step.launch.run, Native):
                entries += self._native_calls(index, run)
            elif isinstance(run, Control):
                entries += self._control(index, run)
            at += 1 + step.inner_steps
        return entries

    def _control(self, index: int, run: Control) -> list[NativeCall | Jump]:
        first, second = map(self._entries, self._plan.regions_of(index))
        flag = [pointer(self._plan.steps[index].inputs[0])]
        if not run.is_loop:
            return [
                Jump(index, flag, len(first) + 1),
                *first,
                Jump(index, [], len(second)),
                *second,
            ]
        loop = [*first, Jump(index, flag, len(second) + 1), *second]
        return [*self._hoisted(index), *loop, Jump(index, [], -len(loop) - 1)]

    def _hoisted(self, loop: int) -> list[NativeCall]:
        steps = self._plan.steps
        inner = range(loop + 1, loop + 1 + steps[loop].inner_steps)
        return [self._build(at) for at in inner if steps[at].built_before == loop]

    def _build(self, index: int) -> NativeCall:
        step = self._plan.steps[index]
        assert step.launch.constant is not None
        source = step.inputs[step.launch.constant.input]
        return self._call(
            index, step.launch.constant.build, [pointer(source), pointer(step.constant)]
        )

    def _native_calls(self, index: int, native: Native) -> list[NativeCall]:
        step = self._plan.steps[index]
        pointers = [pointer(place) for place in (*step.inputs, *step.outputs, step.scratch)]
        if (buffer := step.launch.constant) is None:
            return [self._call(index, native, pointers)]
        if step.constant is not None:
            builds = [self._build(index)] if step.built_before == index else []
            return [*builds, self._call(index, native, [*pointers, pointer(step.constant)])]
        slot, offset = pointer(step.inputs[buffer.input])
        kept = (self._plan.slot_count + len(self._kept), 0)
        build = self._table([self._call(index, buffer.build, [(0, offset), (1, 0)])])
        self._kept.append(_Kept(slot, offset, buffer.nbytes, buffer.layout, build))
        return [self._call(index, native, [*pointers, kept])]

    def _call(self, index: int, native: Native, pointers: list[Pointer]) -> NativeCall:
        step, threads = (
            self._plan.steps[index],
            _threads(native.work, native.threads, self._is_parallel),
        )
        meter = self._cpu.meters.of_step(step, "" if native is step.launch.run else ":constant")
        return NativeCall(index, native, pointers, threads, meter)

    def _table(self, calls: Sequence[NativeCall | Jump]) -> Table:
        assert self._cpu.thread_pool is not None
        return Table(
            self._plan,
            calls,
            self._cpu.thread_pool,
            self._cpu.queue,
            self._libraries,
            self._lengths,
        )


class BoundStages:
    def __init__(
        self,
        plan: Plan,
        stages: list[Stage],
        kept: Sequence[_Kept],
        pool: HostPool,
        binder: Binder,
    ) -> None:
        self._stages, self._kept, self._pool, self._binder = stages, kept, pool, binder
        self._slot_count = plan.slot_count

    def __call__(self, slots: Slots, seconds: Seconds, context: CallContext) -> None:
        if self._kept:
            self._add_kept(slots, seconds, context)
        run_stages(self._stages, slots, seconds, context)

    def tail(self, first_step: int, most_nanoseconds: float) -> Tail:
        """The longest within these bounds."""
        tail = Tail(0, 0)
        last = self._stages[-1] if self._stages else None
        for call in reversed(last.table.calls if isinstance(last, BoundTable) else ()):
            if call.step < first_step or isinstance(call, Jump):
                break
            work, threads = self._binder((call.native.work, call.threads))
            if tail.nanoseconds + work / threads > most_nanoseconds:
                break
            tail = Tail(tail.calls + 1, tail.nanoseconds + work / threads)
        return tail

    def start(
        self, slots: Slots, tail: Tail, context: CallContext, readers: CallContext
    ) -> Callable[[], None]:
        """Like a call, but leaves the tail running. The result ends it, and must be called."""
        *first, last = self._stages
        self._add_kept(slots, None, context)
        run_stages(first, slots, None, context)
        assert isinstance(last, BoundTable)
        return last.start(slots, tail.calls, context, readers)

    def _add_kept(self, slots: Slots, seconds: Seconds, context: CallContext) -> None:
        def built(source: Tensor, nbytes: int, table: Table) -> Tensor:
            buffer = Tensor(self._pool.empty((nbytes,), np.dtype(np.uint8)))
            run_stages([table.bind(self._binder, context)], [source, buffer], seconds, context)
            return buffer

        del slots[self._slot_count :]  # those of an earlier section
        for slot, offset, nbytes, layout, table in self._kept:
            build = functools.partial(built, source := slots[slot], nbytes, table)
            # The inputs of a recipe have no storage if they are temporaries.
            key = (source.offset + offset, layout)
            slots.append(source.storage.constant(key, build) if source.storage else build())


def _natives(step: Step) -> list[Native]:
    run, buffer = step.launch.run, step.launch.constant
    return [run, *([buffer.build] if buffer else [])] if isinstance(run, Native) else []


def _is_parallel(plan: Plan, steps: Iterable[Step], natives: Sequence[Native]) -> int:
    """Whether threads are worth waking. A loop is taken to be long."""
    if any(isinstance(step.launch.run, Control) for step in steps):
        return True
    counts = collections.Counter(map(id, natives))
    distinct = {id(each): each for each in natives}
    saved = sum(_saved(each.work, each.threads) * counts[key] for key, each in distinct.items())
    sent = (each for each in (plan.bytes_in, plan.bytes_out) if not depends_on_data(each))
    return _repays(saved, sum(sent))


@deferred()
def _saved(work: int, threads: int) -> int:
    return work - work // max(threads, 1)


@deferred()
def _repays(saved: int, sent_bytes: int) -> int:
    # Helpers that linger afterwards take cores from the socket, for as long as it copies.
    copying = min(sent_bytes / _SOCKET_BYTES_PER_NANOSECOND, _LINGER_NANOSECONDS)
    return int(saved >= _WAKING_NANOSECONDS + copying)


@deferred()
def _threads(work: int, most: int, is_parallel: int) -> int:
    return max(most, 1) if is_parallel and work >= _PARALLEL_STEP else 1
