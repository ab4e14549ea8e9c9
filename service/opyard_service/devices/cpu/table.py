"""Consecutive native steps, as the table that `launcher.c` runs in one call."""

import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from opyard_service.compiler.plan import Plan
from opyard_service.devices.cpu.team import Team
from opyard_service.devices.steps import Pointer, Seconds, Slots
from opyard_service.registry.launch import Native


class NativeCall(NamedTuple):
    step: int
    native: Native
    pointers: list[Pointer]
    threads: int


class Table:
    def __init__(self, plan: Plan, calls: Sequence[NativeCall], team: Team) -> None:
        self._plan, self._team, self.calls = plan, team, calls
        self._used = list({slot for call in calls for slot, _ in call.pointers})
        numbers = {slot: at for at, slot in enumerate(self._used)}
        self._words = words = array.array("q")
        for _, native, pointers, threads in calls:
            address, params = team.function(native.source, native.entry), native.params
            if native.epilogue:
                params = (team.function(native.epilogue, "epilogue"), *params[1:])
            words.extend((address, threads, len(pointers), len(params)))
            words.extend(word for slot, offset in pointers for word in (numbers[slot], offset))
            words.extend(params)

    def __call__(self, slots: Slots, seconds: Seconds) -> None:
        if seconds is None:
            self._launch(slots, 0, 0)
            return
        times = array.array("d", bytes(8 * len(self.calls)))
        self._launch(slots, 0, times.buffer_info()[0])
        for call, took in zip(self.calls, times, strict=True):
            seconds[call.step] += took

    def start(self, slots: Slots, behind: int) -> Callable[[], None]:
        """Leave the last `behind` calls running. The result ends them, and must be called."""
        held = [slots, self._launch(slots, behind, 0)]

        def finish() -> None:
            status = self._team.finish()
            held.clear()
            if status:
                raise self._fault(status)

        return finish

    def _launch(self, slots: Slots, behind: int, times: int) -> "array.array[Any]":
        addresses = array.array("q", [slots[slot].address for slot in self._used])
        words, places = self._words.buffer_info()[0], addresses.buffer_info()[0]
        if status := self._team.launch(words, len(self.calls), behind, places, times):
            raise self._fault(status)
        return addresses

    def _fault(self, status: int) -> Exception:
        index, fault = divmod(status, 2**32)
        return self._plan.steps[self.calls[index].step].launch.faults[fault - 1].raised()
