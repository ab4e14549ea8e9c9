"""Consecutive native steps, as the table that `launcher.c` runs in one call."""

import _ctypes
import array
import ctypes
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opyard._core.dtypes import NDArray
from opyard._core.lengths import Formulas, Length, formulas
from opyard_service.compiler.plan import Plan
from opyard_service.devices.cpu.thread_pool import ThreadPool
from opyard_service.devices.memory.storage import addresses_of
from opyard_service.devices.queue.call_context import CallContext
from opyard_service.devices.queue.device_queue import DeviceQueue
from opyard_service.devices.steps import Pointer, Seconds, Slots
from opyard_service.ir.binding import Binder
from opyard_service.registry.launch import Native


class NativeCall(NamedTuple):
    step: int
    native: Native
    pointers: list[Pointer]
    threads: int
    meter: "array.array[float]"


class Jump(NamedTuple):
    """Skip `distance` entries, or go back, unless the bool at the pointer is true."""

    step: int
    pointers: list[Pointer]
    distance: int


class Lengths:
    """The symbolic words of several tables. They have much in common, and so are evaluated
    together, once for each binding."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, tuple[int, Any]] = {}

    def number(self, length: Length) -> int:
        """Its place among the values. All are numbered before any is bound."""
        return self._numbers.setdefault(length.polynomial, (len(self._numbers), length))[0]

    @functools.cached_property
    def _formulas(self) -> Formulas:
        return formulas(length for _, length in self._numbers.values())

    def values(self, binder: Binder) -> NDArray:
        return np.array(self._formulas(binder.values), np.int64)


class Table:
    """Its words, of which those that are symbolic are filled in for each binding."""

    def __init__(
        self,
        plan: Plan,
        calls: Sequence[NativeCall | Jump],
        thread_pool: ThreadPool,
        queue: DeviceQueue,
        libraries: Mapping[str, ctypes.CDLL],
        lengths: Lengths,
    ) -> None:
        """It keeps `libraries`, which has each call's sources, loaded."""
        self.plan, self.calls, self.thread_pool, self.queue = plan, calls, thread_pool, queue
        self._libraries = libraries
        self.has_jumps = any(isinstance(each, Jump) for each in calls)
        self.slots = list({slot for call in calls for slot, _ in call.pointers})
        position = {slot: at for at, slot in enumerate(self.slots)}
        words: list[Any] = [0] * len(calls)
        for at, call in enumerate(calls):
            words[at] = len(words)
            if isinstance(call, Jump):
                head, params = (0, 0, 0), (at + 1 + call.distance,)
            else:
                head, params = self._kernel_words(call)  # type: ignore[assignment]
            words += (*head, len(call.pointers))
            words += (word for slot, offset in call.pointers for word in (position[slot], offset))
            words += params
        symbolic: dict[int, Any] = {at: x for at, x in enumerate(words) if type(x) is Length}
        self._words = np.array([0 if at in symbolic else x for at, x in enumerate(words)], np.int64)
        self._lengths, self._places = lengths, np.array(list(symbolic), np.intp)
        self._choices = np.array(list(map(lengths.number, symbolic.values())), np.intp)

    def _kernel_words(self, call: NativeCall) -> tuple[tuple[int, ...], tuple[int, ...]]:
        native, params = call.native, call.native.params
        if native.epilogue:
            params = (self._address(native.epilogue, "epilogue"), *params[1:])
        address = self._address(native.source, native.entry)
        return (address, call.meter.buffer_info()[0], call.threads), params

    def _address(self, source: str, name: str) -> int:
        # A ctypes function refers to itself, and would keep its library loaded until a collection.
        address: int = _ctypes.dlsym(self._libraries[source]._handle, name)
        return address

    def bind(self, binder: Binder, _: CallContext) -> "BoundTable":
        words = self._words
        if self._places.size:
            words = words.copy()
            words[self._places] = binder.once(self._lengths, Lengths.values, binder)[self._choices]
        return BoundTable(self, words, binder)


class BoundTable:
    def __init__(self, table: Table, words: Any, binder: Binder) -> None:
        self.table, self._words, self._binder = table, words, binder
        self._address, self._count = words.ctypes.data, len(table.calls)
        self._used, self._thread_pool = table.slots, table.thread_pool

    def __call__(self, slots: Slots, seconds: Seconds, context: CallContext) -> None:
        addresses = self._addresses(slots)
        if seconds is None:
            self._launch(addresses, context)
            return
        times = array.array("d", bytes(8 * self._count))
        self._launch(addresses, context, times=times.buffer_info()[0])
        for call, took in zip(self.table.calls, times, strict=True):
            seconds[call.step] += took

    def start(
        self, slots: Slots, behind: int, context: CallContext, readers: CallContext
    ) -> Callable[[], None]:
        """Leave the last `behind` calls running, for `readers`. The result ends them, and must be
        called."""
        addresses, held = self._addresses(slots), [slots]
        self._launch(addresses, context, behind=behind)

        def finish() -> None:
            try:
                if status := self._thread_pool.finish():
                    self._launch(addresses, readers, first=self._resumed(status, readers))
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
    ) -> None:
        places, launch = addresses.buffer_info()[0], self._thread_pool.launch
        while status := launch(self._address, first, self._count, behind, places, times):
            first = self._resumed(status, context)

    def _resumed(self, status: int, context: CallContext) -> int:
        """The call with which to go on, if a launch has only paused."""
        table, (after, fault) = self.table, divmod(status, 2**32)
        if fault:
            faults = table.plan.steps[table.calls[after - 1].step].launch.faults
            raise self._binder(faults[fault - 1]).raised()
        if table.has_jumps:
            table.queue.let_others_through(context)
        context.look()
        return after - 1
