"""Which calls run on a device now, and which of those that wait starts next."""

import math
import threading
import time
from collections.abc import Callable, Collection

from opyard_service.devices.queue.call_context import LOOK_SECONDS, SLICE_SECONDS, Turn
from opyard_service.devices.queue.fairness import Shares

_LONG_SECONDS = 0.003
"""No call starts beside one that has run for less, unless a core is free."""
_PATIENCE = 4
"""Nor beside one that has run for less than so many times its own expected time."""


class Turns:
    """A call starts if a core is free. If none is, it **overtakes** once all the running calls have
    proved far longer than it, and the system then shares the cores among them."""

    def __init__(self, cores: int, most: int, on_change: Callable[[int], None]) -> None:
        """No more than `most` run at once. `on_change` gets their count, if it was or is over 1."""
        self.cores, self.most, self._on_change = min(cores, most), most, on_change
        self.running: list[Turn] = []
        """In the order of their starts."""
        self.line: dict[Turn, threading.Lock] = {}
        """Each waits for its lock to be released."""
        self._shares: Shares | None = None
        self._lock = threading.Lock()
        self._next_overtaking = math.inf
        self._is_watched, self._sooner = False, threading.Condition(self._lock)

    def may_start(self, turn: Turn) -> bool:
        """At once, with no place in line."""
        if self.line:
            return False
        return self._has_core_for(turn) or self._overtaking_times([turn])[0] <= time.monotonic()

    def try_start(self, turn: Turn) -> bool:
        with self._lock:
            if is_free := not self.running or self.may_start(turn):
                self._start(turn)
            return is_free

    def join_line(self, turn: Turn) -> threading.Lock:
        """The lock is released once the turn has started."""
        called = threading.Lock()
        called.acquire()
        with self._lock:
            self.line[turn] = called
            self._call_next()
        return called

    def withdraw(self, turn: Turn) -> None:
        """From the line, or from a start that it has not used."""
        with self._lock:
            if self.line.pop(turn, None) is None:
                self.running.remove(turn)
            self._call_next()
            self._on_change(len(self.running))

    def end(self, turn: Turn, until: float | None = None) -> None:
        seconds = (until or time.monotonic()) - turn.since
        with self._lock:
            if turn not in self.running:  # it was stopped while it was paused
                return
            self.running.remove(turn)
            turn.meter.note_turn(seconds)
            if not self.line:
                self._shares = None
            else:
                self._shares = self._shares or Shares()
                self._shares.charge(turn.context, seconds, self.line)
                self._call_next()
            if self.running:
                self._on_change(len(self.running))

    def _start(self, turn: Turn) -> None:
        self.running.append(turn)
        turn.patience = 0.0
        turn.since = time.monotonic()
        turn.context.next_look = turn.since + SLICE_SECONDS
        if len(self.running) > 1:
            self.running[0].context.has_shared = turn.context.has_shared = True
            self._on_change(len(self.running))

    def _call_next(self) -> None:
        while self.line and (turn := self._next()):
            self._start(turn)
            self.line.pop(turn).release()

    def _next(self) -> Turn | None:
        shares = self._shares or Shares()
        # While the one that is owed a turn waits for an idle device, the others can only overtake.
        if len(self.running) < self.cores and self._has_core_for(owed := shares.choose(self.line)):
            return owed
        times, now = self._overtaking_times(self.line), time.monotonic()
        if (soonest := min(times)) <= now:
            return shares.choose(x for x, at in zip(self.line, times, strict=True) if at <= now)
        self._look_again(soonest)
        return None

    def _has_core_for(self, turn: Turn) -> bool:
        if not (running := self.running[: self.cores]):
            return True
        is_barred = turn.context.runs_alone or running[0].context.runs_alone
        return len(running) < self.cores and not is_barred

    def _overtaking_times(self, turns: Collection[Turn]) -> list[float]:
        """If nothing changes. A call is taken to be as long as a running one of its own plan."""
        running = self.running.copy()
        if not 0 < len(running) < self.most:
            return [math.inf] * len(turns)
        since, plans = running[-1].since, {each.meter for each in running}
        return [
            math.inf if x.meter in plans else since + (x.patience or _patience(x)) for x in turns
        ]

    def _look_again(self, at: float) -> None:
        """Calls earn the right to overtake by time alone, with no event to wake them."""
        if at < self._next_overtaking:
            self._sooner.notify()
        self._next_overtaking = at
        if at < math.inf and not self._is_watched:
            threading.Thread(target=self._watch, name="opyard-turns", daemon=True).start()
            self._is_watched = True

    def _watch(self) -> None:
        with self._lock:
            while self.line:
                self._sooner.wait(min(self._next_overtaking - time.monotonic(), LOOK_SECONDS))
                self._call_next()
            self._is_watched = False


def _patience(turn: Turn) -> float:
    """How long all the running calls must have run, for this one to overtake them."""
    seconds = math.inf if turn.context.runs_alone else turn.meter.expected_seconds
    turn.patience = max(_LONG_SECONDS, _PATIENCE * seconds)
    return turn.patience
