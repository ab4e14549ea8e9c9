"""A bounded cache that tokens share, in which one token's misses cannot flush the others."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

LEAST_ENTRIES = 4
"""So many entries fit, however heavy they are: none counts for more than its share."""
IDLE_SECONDS = 3600
"""An owner that has not used the cache for this long gives way first. Otherwise the leftovers of
many past tokens would squeeze each active one down to their own size."""


@dataclass(eq=False, slots=True)
class _Entry(Generic[K, V]):
    key: K
    value: V
    weight: int
    owners: set[Hashable] = field(default_factory=set)


@dataclass(eq=False, slots=True)
class _Holding(Generic[K, V]):
    """The entries that one owner has used, least recent first."""

    entries: OrderedDict[_Entry[K, V], None] = field(default_factory=OrderedDict)
    weight: int = 0
    last_used: float = 0.0


class FairCache(Generic[K, V]):
    """Each owner that uses an entry holds it. To make room, the owner that holds the most lets go
    of its least recently used, and an entry is evicted once nobody holds it."""

    def __init__(self, capacity: int) -> None:
        self._room = capacity
        self._heaviest = max(capacity // LEAST_ENTRIES, 1)
        self._entries: dict[K, _Entry[K, V]] = {}
        self._holdings: dict[Hashable, _Holding[K, V]] = {}
        self._lock = threading.RLock()
        self.hits = self.misses = 0

    def get(self, key: K, owner: Hashable) -> V | None:
        with self._lock:
            entry = self._entries.get(key)
            if entry is None:
                self.misses += 1
                return None
            self.hits += 1
            try:
                holding = self._holdings[owner]
                holding.entries.move_to_end(entry)
                holding.last_used = time.monotonic()
            except KeyError:
                self._hold(entry, owner)
            return entry.value

    def peek(self, key: K) -> V | None:
        entry = self._entries.get(key)
        return entry.value if entry else None

    def put(self, key: K, value: V, owner: Hashable, *, weight: int) -> None:
        """If the key is there already, it takes the new value, and keeps its weight and holders."""
        with self._lock:
            if (entry := self._entries.get(key)) is None:
                entry = _Entry(key, value, min(weight, self._heaviest))
                while self._room < entry.weight and self._holdings:
                    yielding = self._yielding_to(owner, entry.weight)
                    self._release(next(iter(self._holdings[yielding].entries)), yielding)
                self._entries[key] = entry
                self._room -= entry.weight
            entry.value = value
            self._hold(entry, owner)

    def callers_values(self) -> list[V]:
        """Without those that only the server itself has used, whose owner is None."""
        with self._lock:
            return [each.value for each in self._entries.values() if each.owners != {None}]

    def discard_if(self, is_unwanted: Callable[[V], bool]) -> None:
        with self._lock:
            for entry in [each for each in self._entries.values() if is_unwanted(each.value)]:
                for owner in list(entry.owners):
                    self._release(entry, owner)

    def __contains__(self, key: K) -> bool:
        return key in self._entries

    def __len__(self) -> int:
        return len(self._entries)

    def _yielding_to(self, newcomer: Hashable, weight: int) -> Hashable:
        idle_since = time.monotonic() - IDLE_SECONDS

        def excess(owner: Hashable) -> tuple[bool, int]:
            holding = self._holdings[owner]
            if owner == newcomer:
                return False, holding.weight + weight
            return holding.last_used < idle_since, holding.weight

        return max(self._holdings, key=excess)

    def _hold(self, entry: _Entry[K, V], owner: Hashable) -> None:
        holding = self._holdings.setdefault(owner, _Holding())
        if owner not in entry.owners:
            entry.owners.add(owner)
            holding.entries[entry] = None
            holding.weight += entry.weight
        holding.entries.move_to_end(entry)
        holding.last_used = time.monotonic()

    def _release(self, entry: _Entry[K, V], owner: Hashable) -> None:
        holding = self._holdings[owner]
        del holding.entries[entry]
        holding.weight -= entry.weight
        if not holding.entries:
            del self._holdings[owner]
        entry.owners.remove(owner)
        if not entry.owners:
            del self._entries[entry.key]
            self._room += entry.weight
