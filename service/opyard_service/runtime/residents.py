"""Resident tensors, by id, and the leases that keep them."""

import itertools
import math
import secrets
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn

from opyard._errors import ArrayLost, LimitExceeded, Unauthorized
from opyard_service.devices.storage import Tensor

MAX_TENSORS = 1_000_000


class Owner(NamedTuple):
    id: str
    name: str


@dataclass(eq=False)
class _Lease:
    owner: Owner
    seconds: float
    expires: float = math.inf
    ids: set[str] = field(default_factory=set)

    def renew(self) -> None:
        self.expires = time.monotonic() + self.seconds


class _Table(dict[str, tuple[Tensor, _Lease]]):
    def __init__(self, boot_id: str) -> None:
        self._boot_id = boot_id

    def __missing__(self, id: str) -> NoReturn:
        why = (
            "it was freed, or its lease ended"
            if id.startswith(self._boot_id)
            else "it was made before this server restarted, or on another server"
        )
        raise ArrayLost(f"The array {id[:40]!r} is lost: {why}. Put it again.", array=id[:40])


class Residents:
    """Using a tensor renews its lease. One that comes with no lease gets its own.

    Only its owner may use a tensor. Where a method takes None for the owner, that is an admin.
    """

    def __init__(self, lease_seconds: float) -> None:
        self.lease_seconds = lease_seconds
        self.boot_id = secrets.token_hex(4)
        self._tensors = _Table(self.boot_id)
        self._leases: dict[tuple[Owner, str | int], _Lease] = {}
        self._unnamed = itertools.count()
        self._lock = threading.Lock()
        self.swaps = 0
        """Goes up before each call's writes, and again after them."""

    def add(
        self, tensors: Sequence[Tensor], owner: Owner, lease_id: str | None, ttl: float | None
    ) -> list[str]:
        ids = [f"{self.boot_id}-{secrets.token_hex(8)}" for _ in tensors]
        with self._lock:
            if len(self._tensors) + len(ids) > MAX_TENSORS:
                raise LimitExceeded(f"At most {MAX_TENSORS:,} tensors may be resident.")
            for id, tensor in zip(ids, tensors, strict=True):
                fresh = _Lease(owner, self.lease_seconds if lease_id else ttl or self.lease_seconds)
                lease = self._leases.setdefault((owner, lease_id or next(self._unnamed)), fresh)
                lease.renew()
                lease.ids.add(id)
                self._tensors[id], tensor.name = (tensor, lease), id
        return ids

    def get(self, id: str, owner: Owner | None) -> Tensor:
        return self.get_all([id], owner)[0]

    def get_all(self, ids: Sequence[str], owner: Owner | None) -> list[Tensor]:
        tensors, renewed = [], None
        for id in ids:
            tensor, lease = self._tensors[id]
            if lease is not renewed:
                if owner and owner != lease.owner:
                    detail = f"The array {id[:40]!r} belongs to another token."
                    raise Unauthorized(detail, status=403)
                (renewed := lease).renew()
            tensors.append(tensor)
        return tensors

    def swap(self, tensors: Mapping[str, Tensor]) -> None:
        """Give these ids new tensors, all or none. Calls in flight go on with the old ones."""
        with self._lock:
            entries = {id: (tensor, self._tensors[id][1]) for id, tensor in tensors.items()}
            for id, tensor in tensors.items():
                tensor.name = id
            self.swaps += 1
            self._tensors.update(entries)
            self.swaps += 1

    def ttl(self, id: str) -> float:
        return _seconds_left(self._tensors[id][1])

    def listing(self, owner: Owner | None) -> list[tuple[str, Tensor, float, Owner]]:
        with self._lock:
            return [
                (id, tensor, _seconds_left(lease), lease.owner)
                for id, (tensor, lease) in self._tensors.items()
                if owner in (None, lease.owner)
            ]

    def free(self, ids: Iterable[str], owner: Owner | None) -> None:
        """An id that is already gone is no error, since a client may report it twice."""
        with self._lock:
            for id in ids:
                if (entry := self._tensors.get(id)) and owner in (None, entry[1].owner):
                    self._tensors.pop(id)[1].ids.discard(id)

    def renew(self, owner: Owner, lease_id: str) -> None:
        if lease := self._leases.get((owner, lease_id)):
            lease.renew()

    def end(self, owner: Owner, lease_id: str) -> None:
        with self._lock:
            self._end((owner, lease_id))

    def expire(self) -> None:
        now = time.monotonic()
        with self._lock:
            over = [key for key, each in self._leases.items() if each.expires < now or not each.ids]
            for key in over:
                self._end(key)

    def _end(self, key: tuple[Owner, str | int]) -> None:
        if lease := self._leases.pop(key, None):
            for id in lease.ids:
                del self._tensors[id]


def _seconds_left(lease: _Lease) -> float:
    return round(max(lease.expires - time.monotonic(), 0), 3)
