"""Consecutive native steps, as the table that `launcher.c` runs in one call."""

import array
from collections.abc import Callable, Sequence
from typing import Any

from opyard._core.lengths import Length
from opyard_service.compiler.plan import Plan
from opyard_service.devices.cpu.calls import NativeCall
from opyard_service.devices.cpu.thread_pool import ThreadPool
from opyard_service.devices.cpu.words import Linker, Words
from opyard_service.devices.memory.storage import address_of, addresses_of
from opyard_service.devices.queue.call_context import CallContext
from opyard_service.devices.steps import Seconds, Slots
from opyard_service.ir.binding import Binder

_NO_LENGTHS = array.array("q")


class Table:
    def __init__(
        self, plan: Plan, calls: Sequence[NativeCall], thread_pool: ThreadPool, linker: Linker
    ) -> None:
        self.plan, self.calls, self.thread_pool = plan, calls, thread_pool
        self.slots = list({slot for call in calls for slot, _ in call.pointers})
        position = {slot: at for at, slot in enumerate(self.slots, 1)}
        table: list[Any] = [0] * len(calls)
        for at, call in enumerate(calls):
            pointers = (word for slot, offset in call.pointers for word in (position[slot], offset))
            words = [len(call.pointers), *pointers, *call.words]
            lengths = [place for place, word in enumerate(words) if type(word) is Length]
            table[at] = len(table)
            table += (len(words), len(lengths), *lengths, *words)
        self._words = Words(table, linker)
        self.address = address_of(self._words.unbound)

    def bind(self, binder: Binder, _: CallContext) -> "BoundTable":
        lengths = self._words.linker.values(binder) if self._words.open.size else _NO_LENGTHS
        return BoundTable(self, lengths, binder)


class BoundTable:
    def __init__(self, table: Table, lengths: "array.array[int]", binder: Binder) -> None:
        self.table, self._lengths, self._binder = table, lengths, binder
        self._address, self._count = table.address, len(table.calls)
        self._first_slot = lengths.buffer_info()[0]
        self._used, self._thread_pool = table.slots, table.thread_pool

    def __call__(self, slots: Slots, seconds: Seconds, context: CallContext) -> None:
        addresses = self._addresses(slots)
        if seconds is None:
            self._launch(addresses, context, 0, self._count)
            return
        times = array.array("d", bytes(8 * self._count))
        self._launch(addresses, context, 0, self._count, times.buffer_info()[0])
        for call, took in zip(self.table.calls, times, strict=True):
            seconds[call.step] += took

    def start(
        self, slots: Slots, behind: int, context: CallContext, readers: CallContext
    ) -> Callable[[], None]:
        """Leave the last `behind` calls running, for `readers`. The result ends them, and must be
        called."""
        addresses, held = self._addresses(slots), [slots]
        pool, end = self._thread_pool, self._count
        if first := end - behind:
            self._launch(addresses, context, 0, first)
        tail = pool.leave_behind(self._address, first, end, addresses.buffer_info()[0])

        def finish() -> None:
            try:
                if status := pool.finish(tail):
                    self._launch(addresses, readers, self._resumed(status, readers), end)
            finally:
                held.clear()

        return finish

    def _addresses(self, slots: Slots) -> "array.array[int]":
        tensors = map(slots.__getitem__, self._used)
        return array.array("q", [self._first_slot, *addresses_of(tensors)])

    def _launch(
        self,
        addresses: "array.array[int]",
        context: CallContext,
        first: int,
        end: int,
        times: int = 0,
    ) -> None:
        places, launch = addresses.buffer_info()[0], self._thread_pool.launch
        while status := launch(self._address, first, end, places, times):
            first = self._resumed(status, context)

    def _resumed(self, status: int, context: CallContext) -> int:
        """The call with which to go on, if a launch has only paused."""
        table, (after, fault) = self.table, divmod(status, 2**32)
        if fault:
            faults = table.plan.steps[table.calls[after - 1].step].launch.faults
            raise self._binder(faults[fault - 1]).raised()
        context.look()
        return after - 1
