"""Steps made ready to run on the CPU: their kernels loaded, and native ones joined into tables."""

import collections
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from opyard._core.lengths import deferred, depends_on_data, is_symbolic
from opyard_service.compiler.plan import Plan, Step
from opyard_service.devices.control import stage_makers
from opyard_service.devices.cpu.calls import Calls, Kept, NativeCall
from opyard_service.devices.cpu.memory import HostPool
from opyard_service.devices.cpu.python_steps import Cpu, cpu_stage
from opyard_service.devices.cpu.routine_source import suit_a_routine
from opyard_service.devices.cpu.routines import native_loop
from opyard_service.devices.cpu.table import BoundTable, Table
from opyard_service.devices.cpu.words import Linker
from opyard_service.devices.memory.storage import Tensor
from opyard_service.devices.queue.call_context import CallContext
from opyard_service.devices.steps import (
    Seconds,
    Slots,
    Stage,
    StageMaker,
    bound_step,
    run_stages,
)
from opyard_service.ir.binding import Binder
from opyard_service.registry.launch import Control, Native, outermost

_WAKING_NANOSECONDS = 40_000  # what threads must save a plan, to be worth waking
_LINGER_NANOSECONDS = 1_000_000  # as in launcher.c
_SOCKET_BYTES_PER_NANOSECOND = 16


class Tail(NamedTuple):
    """The last native calls of a plan, which can run behind its reply."""

    calls: int
    nanoseconds: float


class Stages:
    """Consecutive steps of a plan."""

    def __init__(self, plan: Plan, indices: range, cpu: Cpu, context: CallContext) -> None:
        self._plan, self._cpu = plan, cpu
        steps = [plan.steps[index] for index in indices]
        natives = [native for step in steps for native in _natives(step)]
        self._linker = Linker()
        with plan.guards.recording():
            self._calls = Calls(plan, cpu.meters, _is_parallel(plan, steps, natives))
            hooks = (self._straight, self._is_native_loop, self._before)
            self._makers = stage_makers(plan, indices, cpu, *hooks)
        kept = [(each, self._table([build])) for each, build in self._calls.kept]
        self._is_open = is_symbolic(kept)
        self._kept = kept if self._is_open else _keyed(kept)
        if cpu.thread_pool:
            self._linker.link(cpu.thread_pool.toolchain, context)

    def __call__(self, binder: Binder, context: CallContext) -> "BoundStages":
        kept = _keyed(binder(self._kept)) if self._is_open else self._kept
        stages = [make(binder, context) for make in self._makers]
        return BoundStages(self._plan, stages, kept, self._cpu.pool, binder)

    def _is_native_loop(self, span: range) -> bool:
        steps = self._plan.steps[span.start : span.stop]
        is_loop = isinstance(run := steps[0].launch.run, Control) and run.is_loop
        return is_loop and self._cpu.thread_pool is not None and suit_a_routine(steps)

    def _straight(self, indices: Sequence[int]) -> list[StageMaker]:
        """Of consecutive steps, among which each loop is whole."""
        plan, steps = self._plan, self._plan.steps
        spans = outermost(steps, range(indices[0], indices[-1] + 1)) if indices else ()
        makers: list[StageMaker] = []
        for in_table, group in itertools.groupby(spans, lambda x: _is_for_table(steps[x.start])):
            if not in_table:
                makers += (
                    native_loop(plan, span, self._calls, self._linker, self._cpu)
                    if len(span) > 1
                    else functools.partial(_python_stage, plan, span.start, self._cpu)
                    for span in group
                )
                continue
            natives = (x.start for x in group if isinstance(steps[x.start].launch.run, Native))
            if calls := [call for index in natives for call in self._calls.of(index)]:
                makers.append(self._table(calls).bind)
        return makers

    def _before(self, index: int) -> list[StageMaker]:
        return [self._table(builds).bind] if (builds := self._calls.before(index)) else []

    def _table(self, calls: Sequence[NativeCall]) -> Table:
        assert self._cpu.thread_pool is not None
        return Table(self._plan, calls, self._cpu.thread_pool, self._linker)


class BoundStages:
    def __init__(
        self,
        plan: Plan,
        stages: list[Stage],
        kept: Sequence[tuple[Kept, Table]],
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
            if call.step < first_step:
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
        del slots[self._slot_count :]  # those of an earlier section
        for (slot, offset, nbytes, layout), table in self._kept:
            source = slots[slot]
            storage, key = source.storage, (source.offset + offset, layout)
            if not (buffer := storage and storage.constants.get(key)):
                buffer = Tensor(self._pool.empty((nbytes,), np.dtype(np.uint8)))
                run_stages([table.bind(self._binder, context)], [source, buffer], seconds, context)
                # The inputs of a recipe have no storage if they are temporaries.
                buffer = storage.keep_constant(key, buffer) if storage else buffer
            slots.append(buffer)


def _python_stage(plan: Plan, index: int, cpu: Cpu, binder: Binder, _: CallContext) -> Stage:
    """As a method it would make a cycle, which would keep a dropped plan's kernels loaded."""
    return cpu_stage(bound_step(plan.steps[index], binder), index, cpu)


def _keyed(kept: Iterable[tuple[Kept, Table]]) -> list[tuple[Kept, Table]]:
    return [(each._replace(layout=_key(each.layout)), table) for each, table in kept]


@functools.lru_cache(maxsize=1024)
def _key(layout: Hashable) -> Hashable:
    """Each call looks up every weight. Alike layouts share a key, which remembers its hash."""
    return frozenset([layout])


def _is_for_table(step: Step) -> bool:
    return not (step.launch.is_python or isinstance(step.launch.run, Control))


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
