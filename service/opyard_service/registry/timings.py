"""How long a published kernel takes beside what would otherwise run, by class of call."""

import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from opyard_service.ir.binding import at_hints, guarded
from opyard_service.registry.call_classes import CallClass, class_of, size_of
from opyard_service.registry.op import Call

MOST_TIMINGS = 1024
"""For each kernel. Further classes follow the nearest of those."""
FAR_SLOWER = 4

_CLEARLY = 0.9
_NEAR = 8
_LONG_SECONDS = 500e-6  # beside which the cost of a kernel's process is small

_timing = threading.RLock()
"""Timings would disturb each other. One may need another, for a kernel in its rival's plan."""


class Timing(NamedTuple):
    call: str
    size: int
    """These two are of the call that was timed."""
    seconds: float
    rival: str | None
    """The steps that run without the kernel, if any can."""
    rival_seconds: float

    @property
    def is_win(self) -> bool:
        return self.rival is None or self.seconds < _CLEARLY * self.rival_seconds

    def holds_for(self, size: int) -> bool:
        """Whether the same step of a plan would have the same winner at another size. It is the
        cost of the kernel's process that turns a win into a loss."""
        is_near = max(size, self.size) <= _NEAR * min(size, self.size)
        is_long = self.seconds * min(size / max(self.size, 1), 1) >= _LONG_SECONDS
        return is_near and (is_long or self.is_win == (size >= self.size))

    def __str__(self) -> str:
        if self.rival is None:
            return f"nothing else can run {self.call}"
        times = f"{self.seconds * 1e3:.3f} ms, beside {self.rival_seconds * 1e3:.3f} ms"
        return f"it took {times} for {self.rival}, on {self.call}"


class Key(NamedTuple):
    call_class: CallClass
    is_alone: bool
    """Otherwise the call is among other ops, with which its rival may fuse."""
    is_band: bool = False
    """It stands for all last lengths up to these, since they vary from call to call."""

    @property
    def band(self) -> "Key":
        return Key(self.call_class.band, self.is_alone, is_band=True)


Table: TypeAlias = Mapping[Key, Timing | None]
"""None is a class that could not be timed, and that has none near it."""
Timer: TypeAlias = Callable[[Call, bool], Timing | None]
"""Takes `is_alone`. Gives None for a call that is too large to time."""


class Timings:
    """Once it has an answer for a class, that never changes, so a call keeps its kernel."""

    def __init__(
        self, table: Table, timer: Timer | None = None, keep: Callable[[Table], None] | None = None
    ) -> None:
        """`keep` gets the table whenever that has grown."""
        self.table, self._timer, self._keep = table, timer, keep
        self._hopeless, self._growing = _hopeless(table), threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker follows its server's timings, and makes none."""
        return Timings, (self.table,)

    def of(self, call: Call, *, is_alone: bool) -> Timing | None:
        """For a plan, whose guards then hold it to the classes that have the same winner. A class
        with no answer yet is timed now, and the plan's other lengths follow it where they can."""
        example, timer = at_hints(call), self._timer
        varies = any(type(n) is not int for spec in call.given for n in spec.shape[-1:])
        if timer and not self._found(example, is_alone)[0]:
            with _timing:
                self._add(example, is_alone, varies, lambda: timer(example, is_alone))
        planned = self._found(example, is_alone)[1]

        def is_faster(bound: Call) -> bool | None:
            is_known, timing = self._found(bound, is_alone)
            if not is_known and planned and planned.holds_for(size_of(bound)):
                self._add(bound, is_alone, varies, lambda: planned)
                is_known, timing = self._found(bound, is_alone)
            return bool(timing and timing.is_win) if is_known else None

        guarded(is_faster, call)
        return planned

    def saving(self, call: Call, *, is_alone: bool) -> float:
        """An estimate of the seconds that the kernel saves on one such call."""
        key = Key(class_of(call), is_alone)
        timing = self.table.get(key) or self.table.get(key.band) or self._nearest(key, call)
        if timing is None or timing.rival is None:
            return 0.0
        return (timing.rival_seconds - timing.seconds) * size_of(call) / max(timing.size, 1)

    @property
    def is_hopeless(self) -> bool:
        return bool(self._hopeless)

    def _found(self, call: Call, is_alone: bool) -> tuple[bool, Timing | None]:
        """Whether its class has an answer, and that."""
        table, key = self.table, Key(class_of(call), is_alone)
        for each in (key, key.band):
            if each in table:
                return True, table[each]
        if loss := self._hopeless.get(key.call_class.dtypes):
            return True, loss
        if self._timer is None or len(table) >= MOST_TIMINGS:
            return True, self._nearest(key, call)
        return False, None

    def _add(
        self, call: Call, is_alone: bool, as_band: bool, find: Callable[[], Timing | None]
    ) -> None:
        """Unless another thread has given its class an answer first."""
        if self._found(call, is_alone)[0]:
            return
        key = Key(class_of(call), is_alone)
        timing = find() or self._nearest(key, call)
        with self._growing:
            if not self._found(call, is_alone)[0]:
                self.table = {**self.table, key.band if as_band else key: timing}
                self._hopeless = _hopeless(self.table)
                if self._keep:
                    self._keep(self.table)

    def _nearest(self, key: Key, call: Call) -> Timing | None:
        ours, bits = key.call_class, size_of(call).bit_length()

        def distance(entry: tuple[Key, Timing]) -> tuple[bool, bool, int]:
            (theirs, is_alone, _), timing = entry
            doublings = abs(timing.size.bit_length() - bits)
            return is_alone != key.is_alone, theirs.attrs != ours.attrs, doublings

        alike = [(k, x) for k, x in self.table.items() if x and k.call_class.dtypes == ours.dtypes]
        return min(alike, key=distance)[1] if alike else None


def _hopeless(table: Table) -> dict[tuple[str | None, ...], Timing]:
    """The longest timing of each set of dtypes on which the kernel has never won, if it is far
    slower there. No caller then waits while more such calls are timed."""
    timed = [(key.call_class.dtypes, timing) for key, timing in table.items() if timing]
    longest = dict(sorted(timed, key=lambda each: each[1].rival_seconds))
    winning = {dtypes for dtypes, timing in timed if timing.is_win}
    return {
        dtypes: timing
        for dtypes, timing in longest.items()
        if dtypes not in winning
        if timing.seconds >= max(FAR_SLOWER * timing.rival_seconds, _LONG_SECONDS)
    }
