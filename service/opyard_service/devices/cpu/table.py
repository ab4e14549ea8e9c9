"""Consecutive native steps, as the table that `launcher.c` runs in one call."""

import _ctypes
import array
import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from opyard_service.compiler.plan import Plan
from opyard_service.devices.cpu.thread_pool import ThreadPool
from opyard_service.devices.memory.storage import addresses_of
from opyard_service.devices.queue.call_context import CallContext
from opyard_service.devices.steps import Pointer, Seconds, Slots
from opyard_service.registry.launch import Native


class NativeCall(NamedTuple):
    step: int
    native: Native
    pointers: list[Pointer]
    threads: int
    meter: "array.array[float]"


class Table:
    def __init__(
        self,
        plan: Plan,
        calls: Sequence[NativeCall],
        thread_pool: ThreadPool,
        libraries: Mapping[str, ctypes.CDLL],
    ) -> None:
        """It keeps `libraries`, which has each call's sources, loaded."""
        self._plan, self._thread_pool, self.calls, self._libraries = (
            plan,
            thread_pool,
            calls,
            libraries,
        )
        self._used = list({slot for call in calls for slot, _ in call.pointers})
        numbers = {slot: at for at, slot in enumerate(self._used)}
        self._words = words = array.array("q")
        offsets = []
        for _, native, pointers, threads, meter in calls:
            offsets.append(len(words) * words.itemsize)
            address, params = self._address(native.source, native.entry), native.params
            if native.epilogue:
                params = (self._address(native.epilogue, "epilogue"), *params[1:])
            words.extend((address, meter.buffer_info()[0], threads, len(pointers), len(params)))
            words.extend(word for slot, offset in pointers for word in (numbers[slot], offset))
            words.extend(params)
        self._starts = [words.buffer_info()[0] + offset for offset in offsets]

    def __call__(self, slots: Slots, seconds: Seconds, context: CallContext) -> None:
        addresses = self._addresses(slots)
        if seconds is None:
            self._launch(addresses, context)
            return
        times = array.array("d", bytes(8 * len(self.calls)))
        self._launch(addresses, context, times=times.buffer_info()[0])
        for call, took in zip(self.calls, times, strict=True):
            seconds[call.step] += took

    def start(
        self, slots: Slots, behind: int, context: CallContext, readers: CallContext
    ) -> Callable[[], None]:
        """Leave the last `behind` calls running, for `readers`. The result ends them, and must be
        called."""
        addresses = self._addresses(slots)
        first, held = self._launch(addresses, context, behind=behind), [slots]

        def finish() -> None:
            try:
                if status := self._thread_pool.finish():
                    self._launch(addresses, readers, first=self._resumed(first, status, readers))
            finally:
                held.clear()

        return finish

    def _addresses(self, slots: Slots) -> "array.array[int]":
        return array.array("q", addresses_of(map(slots.__getitem__, self._used)))

    def _launch(
        self,
        addresses: "array.array[int]",
        context: CallContext,
        first: int = 0,
        behind: int = 0,
        times: int = 0,
    ) -> int:
        """Gives the call at which it last went on."""
        places, count = addresses.buffer_info()[0], len(self.calls)
        while status := self._thread_pool.launch(
            self._starts[first], count - first, behind, places, times and times + 8 * first
        ):
            first = self._resumed(first, status, context)
        return first

    def _resumed(self, first: int, status: int, context: CallContext) -> int:
        """The call with which to go on, if a launch from `first` has only paused."""
        done, fault = divmod(status, 2**32)
        if fault:
            raise self._plan.steps[self.calls[first + done].step].launch.faults[fault - 1].raised()
        context.look()
        return first + done

    def _address(self, source: str, name: str) -> int:
        # A ctypes function refers to itself, and would keep its library loaded until a collection.
        address: int = _ctypes.dlsym(self._libraries[source]._handle, name)
        return address
