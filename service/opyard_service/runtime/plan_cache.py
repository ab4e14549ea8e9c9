"""Plans by key. Each is made once, and kept until a declaration that it read changes."""

import collections
import functools
import queue
import threading
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Executor

from opyard_service.devices.queue.call_context import CallContext
from opyard_service.registry.recording import RecordingSnapshot
from opyard_service.registry.registry import Registry
from opyard_service.runtime.fair_cache import FairCache
from opyard_service.runtime.loaded import Variant
from opyard_service.runtime.planning import Make, Outcome, Planning, own_copy, wait

OUTCOMES = ("made", "failed", "abandoned")


class PlanCache:
    """Every plan in `kept`, and every planning that a call may join, agrees with `_snapshot`."""

    def __init__(self, registry: Registry, capacity: int, threads: Executor) -> None:
        self._registry, self._threads = registry, threads
        self._snapshot = registry.snapshot
        self.kept: FairCache[Hashable, tuple[Variant, RecordingSnapshot]] = FairCache(capacity)
        self._plannings: dict[Hashable, Planning] = {}
        self.outcomes = collections.Counter[str]()
        """How many plannings have ended, by each of `OUTCOMES`."""
        self._lock = threading.Lock()

    def get(self, key: Hashable, context: CallContext) -> Variant | None:
        if self._snapshot is not self._registry.snapshot:
            self.follow_registry()
        found = self.kept.get(key, context.owner) if key in self.kept else None
        return found and found[0]

    def peek(self, keys: Iterable[Hashable]) -> list[Variant]:
        """Those that are there. It counts as no use of them."""
        return [found[0] for found in map(self.kept.peek, keys) if found]

    def plan(self, key: Hashable, make: Make, context: CallContext) -> Variant:
        """After a miss: wait for the planning of `key`, which starts unless it is under way."""
        with self._lock:
            if key in self.kept and (found := self.kept.get(key, context.owner)):
                return found[0]
            self.kept.misses += 1
            if (planning := self._plannings.get(key)) is None:
                planning = Planning(self._snapshot, context)
                self._threads.submit(self._run, key, planning, make)
                self._plannings[key] = planning
            outcomes = planning.callers[context] = queue.SimpleQueue[Outcome]()
        try:
            outcome = wait(outcomes, context)
        finally:
            with self._lock:
                del planning.callers[context]
        if isinstance(outcome, Variant):
            return outcome
        raise own_copy(outcome) from outcome

    def follow_registry(self) -> None:
        """Drop what the registry's writes have outdated. A planning that is dropped still serves
        the calls that it has, since they came before the write."""
        with self._lock:
            if (snapshot := self._registry.snapshot) is self._snapshot:
                return
            self.kept.discard_if(lambda entry: not entry[1].advance(snapshot))
            plannings = self._plannings.items()
            self._plannings = {key: p for key, p in plannings if p.snapshot.advance(snapshot)}
            self._snapshot = snapshot  # last, since `get` takes no lock once it matches

    def discard_if(self, is_unwanted: Callable[[Variant], bool]) -> None:
        self.kept.discard_if(lambda entry: is_unwanted(entry[0]))

    def clear(self) -> None:
        with self._lock:
            self._plannings.clear()
            self.kept.discard_if(lambda _: True)

    def _run(self, key: Hashable, planning: Planning, make: Make) -> None:
        has_left = functools.partial(self._abandons, key, planning)
        try:
            context = CallContext(has_left=has_left, owner=planning.owner)
            context.check()
            self._end(key, planning, *make(planning.snapshot, context))
        except Exception as error:  # whatever it is, the callers raise it
            self._end(key, planning, error)

    def _abandons(self, key: Hashable, planning: Planning) -> bool:
        """Whether all its callers have gone. Until it has noticed that, a new call may join it."""
        if not planning.callers:
            with self._lock:
                if not planning.callers:
                    planning.is_abandoned = True
                    self._remove(key, planning)
        return planning.is_abandoned

    def _end(self, key: Hashable, planning: Planning, outcome: Outcome, weight: int = 0) -> None:
        with self._lock:
            is_current = self._remove(key, planning)
            if is_current and isinstance(outcome, Variant):
                for owner in {each.owner for each in planning.callers} or {planning.owner}:
                    self.kept.put(key, (outcome, planning.snapshot), owner, weight=weight)
            ending = "made" if isinstance(outcome, Variant) else "failed"
            self.outcomes["abandoned" if planning.is_abandoned else ending] += 1
            for outcomes in planning.callers.values():
                outcomes.put(outcome)

    def _remove(self, key: Hashable, planning: Planning) -> bool:
        """Gives whether it was still the one that calls join."""
        if is_current := self._plannings.get(key) is planning:
            del self._plannings[key]
        return is_current
