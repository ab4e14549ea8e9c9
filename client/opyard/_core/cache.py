"""A bounded cache that threads may share."""

import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Cache(Generic[K, V]):
    """Drops the least recently used entries once their weights pass `capacity`."""

    def __init__(self, capacity: int) -> None:
        self._room = capacity
        self._entries: OrderedDict[K, tuple[V, int]] = OrderedDict()
        self._lock = threading.RLock()
        _CACHES.add(self)

    def get(self, key: K) -> V | None:
        with self._lock:
            entry = self._entries.get(key)
            if entry is None:
                return None
            self._entries.move_to_end(key)
            return entry[0]

    def put(self, key: K, value: V, *, weight: int = 1) -> V:
        """The newest entry always stays, however heavy it is."""
        with self._lock:
            if key in self._entries:
                self.discard(key)
            self._room -= weight
            while self._room < 0 and self._entries:
                self._room += self._entries.popitem(last=False)[1][1]
            self._entries[key] = (value, weight)
        return value

    def discard(self, key: K) -> None:
        with self._lock:
            if key in self._entries:
                self._room += self._entries.pop(key)[1]

    def values(self) -> list[V]:
        """The least recently used first."""
        with self._lock:
            return [value for value, _ in self._entries.values()]

    def clear(self) -> None:
        with self._lock:
            self._room += sum(weight for _, weight in self._entries.values())
            self._entries.clear()

    def setdefault(self, key: K, value: V) -> V:
        with self._lock:
            return self.get(key) or self.put(key, value)

    def __contains__(self, key: K) -> bool:
        return key in self._entries

    def __len__(self) -> int:
        return len(self._entries)


_CACHES: weakref.WeakSet[Cache[Any, Any]] = weakref.WeakSet()


def _after_fork() -> None:
    """A child would wait for ever on a lock that a parent's thread held."""
    for cache in _CACHES:
        cache._lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
