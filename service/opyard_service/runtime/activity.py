"""What runs now, and what has run in the last minute, by caller."""

import collections
import threading
import time
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from opyard_service.devices.queue.call_context import CallContext
from opyard_service.runtime.work import Work

KEPT_SECONDS = 60


@dataclass(slots=True)
class Tally:
    calls: int = 0
    """Those that ended, well or not."""
    failures: int = 0
    seconds: float = 0.0

    def add(self, other: "Tally") -> None:
        self.calls += other.calls
        self.failures += other.failures
        self.seconds += other.seconds


Tallies: TypeAlias = dict[tuple[Hashable, str, str], Tally]
"""By owner, op and device. A call that failed before it had a plan has no device."""


class Running(NamedTuple):
    context: CallContext
    op: str
    device: str
    """Empty until it has a plan."""
    seconds: float


class Activity:
    """A warm call takes no lock here, and nothing is kept for longer than `KEPT_SECONDS`."""

    def __init__(self) -> None:
        self.calls: dict[CallContext, tuple[Work, float]] = {}
        """Each call adds itself with the time of its start, and `end` takes it out."""
        self._seconds = collections.deque[tuple[int, Tallies]](maxlen=KEPT_SECONDS + 1)
        self._latest: Tallies = {}
        self._latest_until = 0
        self._lock = threading.Lock()

    def end(self, context: CallContext, now: float) -> Tally:
        """Counts the call, in the tally that it gives."""
        work, start = self.calls.pop(context)
        if now >= self._latest_until:
            self._begin_second(int(now))
        key = (context.owner, work.label, work.planned_for)
        tally = self._latest.get(key) or self._latest.setdefault(key, Tally())
        tally.calls += 1
        tally.seconds += now - start
        return tally

    def _begin_second(self, second: int) -> None:
        with self._lock:
            if second >= self._latest_until:
                self._latest = {}
                self._seconds.append((second, self._latest))
                self._latest_until = second + 1

    def running(self) -> list[Running]:
        """The oldest first."""
        calls, now = self.calls.copy(), time.monotonic()
        return [
            Running(context, work.label, work.planned_for, now - start)
            for context, (work, start) in calls.items()
        ]

    def history(self) -> list[Tallies]:
        """For each of the last whole seconds, the oldest first."""
        with self._lock:
            kept, now = dict(self._seconds), int(time.monotonic())
        return [kept.get(second, {}).copy() for second in range(now - KEPT_SECONDS, now)]
