"""Resident tensors, by id, and the leases that keep them."""

import collections
import itertools
import math
import os
import re
import secrets
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn

from opyard._core.errors import AlreadyExists, ArrayLost, LimitExceeded, Unauthorized
from opyard._core.wire.ids import CHOSEN_ID
from opyard_service.devices.memory.storage import Storage, Tensor
from opyard_service.runtime.bounds import Bounds
from opyard_service.runtime.read_limit import ReadLimit

_ID_BYTES, _IDS_DRAWN = 8, 128


class Owner(NamedTuple):
    id: str
    name: str
    reads: ReadLimit | None = None
    """None is every namespace."""

    def may_read(self, name: str) -> bool:
        return self.reads is None or self.reads.allows(name)


@dataclass(eq=False)
class _Lease:
    owner: Owner
    seconds: float
    expires: float = math.inf
    ids: set[str] = field(default_factory=set)

    def renew(self) -> None:
        self.expires = time.monotonic() + self.seconds


class _Holdings:
    """What one owner's tensors keep alive. Views of one storage count it once, and whole."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._views: dict[Storage, int] = {}

    def add(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if storage := tensor.storage:
                views = self._views[storage] = self._views.get(storage, 0) + 1
                if views == 1:
                    self.nbytes += storage.nbytes

    def remove(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if storage := tensor.storage:
                if views := self._views.pop(storage) - 1:
                    self._views[storage] = views
                else:
                    self.nbytes -= storage.nbytes

    def __len__(self) -> int:
        return len(self._views)


class _Table(dict[str, tuple[Tensor, _Lease]]):
    def __init__(self, boot_id: str) -> None:
        self._boot_id = boot_id

    def __missing__(self, id: str) -> NoReturn:
        if id.startswith(f"{self._boot_id}-"):
            why = "it was freed, or its lease ended"
        elif re.match(CHOSEN_ID, id):
            why = "it was freed, its call never ran, its lease ended, or this server has restarted"
        else:
            why = "it was made before this server restarted, or on another server"
        raise ArrayLost(f"The array {id[:40]!r} is lost: {why}. Put it again.", array=id[:40])


class Residents:
    """Using a tensor renews its lease. One that comes with no lease gets its own.

    Only its owner may use a tensor. Where a method takes None for the owner, that is an admin.
    """

    def __init__(self, lease_seconds: float, bounds: Bounds) -> None:
        self.lease_seconds, self._bounds = lease_seconds, bounds
        self._holdings = collections.defaultdict[Owner, _Holdings](_Holdings)
        self.boot_id = secrets.token_hex(4)
        self._tensors = _Table(self.boot_id)
        self._leases: dict[tuple[Owner, str | int], _Lease] = {}
        self._drawn = iter(list[str]())
        self._unnamed = itertools.count()
        self._lock = threading.Lock()
        self.swaps = 0
        """Goes up before each call's writes, and again after them."""

    def __len__(self) -> int:
        return len(self._tensors)

    def require_room(self, owner: Owner, nbytes: int) -> None:
        """Before work is spent on tensors that `add` would refuse."""
        holdings = self._holdings.get(owner)
        self._require_bytes(owner, 0 if holdings is None else holdings.nbytes, nbytes)

    def require_unused(self, ids: Sequence[str]) -> None:
        if not self._tensors.keys().isdisjoint(ids) or (len(ids) > 1 and len(set(ids)) < len(ids)):
            raise AlreadyExists("Each result needs an id that no other tensor has.")

    def add(
        self,
        tensors: Sequence[Tensor],
        owner: Owner,
        lease_id: str | None,
        ttl: float | None,
        *,
        had_room: bool = False,
        ids: list[str] | None = None,
    ) -> list[str]:
        """`had_room` is for those that `swap` has found room for, which must not be refused."""
        ids = ids or [f"{self.boot_id}-{self._random_digits()}" for _ in tensors]
        with self._lock:
            self.require_unused(ids)
            if had_room:
                self._holdings[owner].add(tensors)
            else:
                self._require_ids(len(ids))
                self._exchange(owner, (), tensors)
            for id, tensor in zip(ids, tensors, strict=True):
                key = (owner, lease_id or next(self._unnamed))
                if (lease := self._leases.get(key)) is None:
                    seconds = self.lease_seconds if lease_id else ttl or self.lease_seconds
                    lease = self._leases[key] = _Lease(owner, seconds)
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

    def swap(self, tensors: Mapping[str, Tensor], coming: Sequence[Tensor] = ()) -> None:
        """Give these ids of one owner new tensors, all or none, if there is also room for those
        that are `coming`. Calls in flight go on with the old ones."""
        with self._lock:
            old = [self._tensors[id] for id in tensors]
            entries = {id: (new, at[1]) for (id, new), at in zip(tensors.items(), old, strict=True)}
            owner = old[0][1].owner
            self._require_ids(len(coming))
            self._exchange(owner, [tensor for tensor, _ in old], [*tensors.values(), *coming])
            self._holdings[owner].remove(coming)
            for id, tensor in tensors.items():
                tensor.name = id
            self.swaps += 1
            self._tensors.update(entries)
            self.swaps += 1

    def replace(self, id: str, twin: Tensor) -> None:
        """Give an id another tensor of the same storage, unless it has been freed."""
        with self._lock:
            if entry := self._tensors.get(id):
                self._tensors[id] = twin, entry[1]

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
                    self._holdings[entry[1].owner].remove(entry[:1])

    def most_held(self) -> int:
        """The bytes of the owner who has the most."""
        with self._lock:
            return max((each.nbytes for each in self._holdings.values()), default=0)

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
            for owner in [owner for owner, holdings in self._holdings.items() if not holdings]:
                del self._holdings[owner]

    def _end(self, key: tuple[Owner, str | int]) -> None:
        if lease := self._leases.pop(key, None):
            self._holdings[lease.owner].remove(self._tensors.pop(id)[0] for id in lease.ids)

    def _exchange(self, owner: Owner, old: Sequence[Tensor], new: Sequence[Tensor]) -> None:
        holdings = self._holdings[owner]
        before = holdings.nbytes
        holdings.add(new)
        holdings.remove(old)
        try:
            self._require_bytes(owner, before, holdings.nbytes - before)
        except LimitExceeded:
            holdings.add(old)
            holdings.remove(new)
            raise

    def _random_digits(self) -> str:
        """They are drawn many at a time, since the system call costs as much as a small op."""
        while not (digits := next(self._drawn, None)):
            self._drawn = iter(os.urandom(_ID_BYTES * _IDS_DRAWN).hex(" ", _ID_BYTES).split())
        return digits

    def _require_ids(self, count: int) -> None:
        if count and len(self._tensors) + count > (most := self._bounds.resident_arrays):
            raise LimitExceeded(
                f"At most {most:,} tensors may be resident. "
                "Free some, or raise the server's --max-resident-arrays.",
                status=429 if count <= most else None,
            )

    def _require_bytes(self, owner: Owner, held: int, more: int) -> None:
        if more > 0 and held + more > (most := self._bounds.token_resident_bytes):
            raise LimitExceeded(
                f"Keeping {more:,} more bytes would pass the bound for one token: {owner.name} "
                f"holds {held:,} of {most:,}. "
                "Free some, or raise the server's --max-token-resident-bytes.",
                status=429 if more <= most else None,
            )


def _seconds_left(lease: _Lease) -> float:
    return round(max(lease.expires - time.monotonic(), 0), 3)
