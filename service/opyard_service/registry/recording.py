"""A view of a snapshot that records each lookup, so that a plan knows what it depends on."""

import threading
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from opyard_service.registry.snapshot import Snapshot

K = TypeVar("K")
V = TypeVar("V")

_TABLES = ("ops", "kernels", "functions", "expanders", "adaptations", "patterns")


class RecordingSnapshot(Snapshot):
    """All that was ever read through it agrees with one snapshot, which is the only one that it
    keeps alive. It goes on recording for as long as it lives, as when a merged plan is made."""

    _lock: threading.Lock
    _tables: dict[str, "_RecordingTable[Any, Any]"]

    def __init__(self, snapshot: Snapshot) -> None:
        self._lock = lock = threading.Lock()
        self._tables = {name: _RecordingTable(getattr(snapshot, name), lock) for name in _TABLES}
        fields: dict[str, Any] = self._tables
        super().__init__(**fields)

    def advance(self, snapshot: Snapshot) -> bool:
        """Become a view of `snapshot`, if every lookup so far would find the same there."""
        pairs = [(table, getattr(snapshot, name)) for name, table in self._tables.items()]
        with self._lock:
            if not all(table.agrees_with(entries) for table, entries in pairs):
                return False
            for table, entries in pairs:
                table.entries = entries
        return True


class _RecordingTable(Mapping[K, V]):
    """A key that is absent counts as read too. Iterating, or asking the length, reads them all."""

    __slots__ = ("_is_all_read", "_lock", "_read", "entries")

    def __init__(self, entries: Mapping[K, V], lock: threading.Lock) -> None:
        self.entries, self._lock = entries, lock
        self._read: dict[K, None] = {}
        self._is_all_read = False

    def agrees_with(self, other: Mapping[K, V]) -> bool:
        if self._is_all_read:
            return list(self.entries.items()) == list(other.items())
        return list(map(self.entries.get, self._read)) == list(map(other.get, self._read))

    def get(self, key: K, default: Any = None) -> Any:
        if key not in self._read:
            self._record(key)
        return self.entries.get(key, default)

    def __getitem__(self, key: K) -> V:
        if key not in self._read:
            self._record(key)
        return self.entries[key]

    def __contains__(self, key: Any) -> bool:
        return self.get(key) is not None

    def __iter__(self) -> Iterator[K]:
        return iter(self._all())

    def __len__(self) -> int:
        return len(self._all())

    def _record(self, key: K) -> None:
        """Before the entry is read, so that `advance` either sees the key or has already ended."""
        with self._lock:
            self._read[key] = None

    def _all(self) -> Mapping[K, V]:
        with self._lock:
            self._is_all_read = True
        return self.entries
