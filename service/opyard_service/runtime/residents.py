"""Resident tensors, by id, and the leases that keep them."""

import itertools
import math
import secrets
import threading
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from opyard._errors import ArrayLost, LimitExceeded
from opyard_service.devices.storage import Tensor

MAX_TENSORS = 1_000_000


@dataclass(eq=False)
class _Lease:
    seconds: float
    expires: float = math.inf
    ids: set[str] = field(default_factory=set)

    def renew(self) -> None:
        self.expires = time.monotonic() + self.seconds


class Residents:
    """Using a tensor renews its lease. One that comes with no lease gets its own."""

    def __init__(self, lease_seconds: float) -> None:
        self.lease_seconds = lease_seconds
        self.boot_id = secrets.token_hex(4)
        self._tensors: dict[str, tuple[Tensor, _Lease]] = {}
        self._leases: dict[str | int, _Lease] = {}
        self._unnamed = itertools.count()
        self._lock = threading.Lock()

    def add(self, tensors: Sequence[Tensor], lease_id: str | None, ttl: float | None) -> list[str]:
        ids = [f"{self.boot_id}-{secrets.token_hex(8)}" for _ in tensors]
        with self._lock:
            if len(self._tensors) + len(ids) > MAX_TENSORS:
                raise LimitExceeded(f"At most {MAX_TENSORS:,} tensors may be resident.")
            for id, tensor in zip(ids, tensors, strict=True):
                fresh = _Lease(self.lease_seconds if lease_id else ttl or self.lease_seconds)
                lease = self._leases.setdefault(lease_id or next(self._unnamed), fresh)
                lease.renew()
                lease.ids.add(id)
                self._tensors[id] = (tensor, lease)
        return ids

    def get(self, id: str) -> Tensor:
        tensor, lease = self._entry(id)
        lease.renew()
        return tensor

    def ttl(self, id: str) -> float:
        return _seconds_left(self._entry(id)[1])

    def listing(self) -> list[tuple[str, Tensor, float]]:
        with self._lock:
            return [(id, t, _seconds_left(lease)) for id, (t, lease) in self._tensors.items()]

    def free(self, ids: Iterable[str]) -> None:
        """An id that is already gone is no error, since a client may report it twice."""
        with self._lock:
            for id in ids:
                if entry := self._tensors.pop(id, None):
                    entry[1].ids.discard(id)

    def renew(self, lease_id: str) -> None:
        if lease := self._leases.get(lease_id):
            lease.renew()

    def end(self, lease_id: str) -> None:
        with self._lock:
            self._end(lease_id)

    def expire(self) -> None:
        now = time.monotonic()
        with self._lock:
            over = [key for key, each in self._leases.items() if each.expires < now or not each.ids]
            for key in over:
                self._end(key)

    def _end(self, key: str | int) -> None:
        if lease := self._leases.pop(key, None):
            for id in lease.ids:
                del self._tensors[id]

    def _entry(self, id: str) -> tuple[Tensor, _Lease]:
        entry = self._tensors.get(id)
        if entry is None:
            why = (
                "it was freed, or its lease ended"
                if id.startswith(self.boot_id)
                else "it was made before this server restarted, or on another server"
            )
            raise ArrayLost(f"The array {id[:40]!r} is lost: {why}. Put it again.", array=id[:40])
        return entry


def _seconds_left(lease: _Lease) -> float:
    return round(max(lease.expires - time.monotonic(), 0), 3)
