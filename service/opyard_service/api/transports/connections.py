"""Every open connection of both doors: how many there may be, and how long each may dawdle."""

import abc
import asyncio
import collections
import itertools
import logging
import secrets
import threading
from typing import ClassVar, Literal

from opyard._core.errors import Unavailable
from opyard._core.wire.channel import Wait
from opyard_service.runtime.bounds import Bounds

LEAST_PROGRESS = 64 * 1024
"""A message that moves fewer bytes than this in `stall_seconds`, and does not end, has stalled."""
SPARE_CONNECTIONS = 128
"""Past the bound, so many are kept long enough to be refused, or for a probe or a renewal."""

DoorName = Literal["http", "stream"]

_log = logging.getLogger("opyard")


class Peer(abc.ABC):
    """One connection. Its door keeps plain counters, so that a call reads no clock and no lock."""

    door: ClassVar[DoorName]

    def __init__(self, id: str, address: str) -> None:
        self.id, self.address = id, address
        self.requests = 0
        self._mark: tuple[Wait | None, int] = (None, 0)
        self._moved = 0
        self._waited = 0.0

    @property
    def request_id(self) -> str:
        """Of its latest request."""
        return f"{self.id}-{self.requests}"

    @abc.abstractmethod
    def traffic(self) -> tuple[int, int]:
        """The bytes received and sent so far."""

    @abc.abstractmethod
    def waiting(self) -> Wait | None:
        """What the server waits for from it. None, while the next move is the server's."""

    @abc.abstractmethod
    def finish(self) -> bool:
        """The server is stopping. If this has a call under way, say so, and close after it."""

    @abc.abstractmethod
    def drop(self) -> None:
        """Hang up, which lets go of whatever half a message holds."""

    def turn_away(self, error: Unavailable) -> None:
        """Hang up, after telling it why if that is possible."""
        self.drop()

    def has_left(self) -> bool:
        """Whether it has hung up on a call that still runs."""
        return False

    def waited(self, wait: Wait, tick: float) -> float:
        """For how long it has now been seen to make no progress."""
        moved = sum(self.traffic())
        if self._mark != (wait, self.requests) or moved - self._moved >= LEAST_PROGRESS:
            self._mark, self._moved, self._waited = (wait, self.requests), moved, 0.0
        else:
            # Ticks, and not the clock: time in which the server stood still is not the peer's.
            self._waited += tick
        return self._waited


class Connections:
    def __init__(self, bounds: Bounds) -> None:
        self.bounds = bounds
        self.tick = min(1.0, bounds.stall_seconds / 4, bounds.idle_seconds / 4)
        self.is_draining = False
        """From then on, new work is refused."""
        self.is_closed = False
        """From then on, a new message gets no answer, and its sender tries another connection."""
        self.timeouts = collections.Counter[tuple[DoorName, Wait]]()
        self.refusals = collections.Counter[str]()
        self._lock = threading.Lock()
        self._admitted: set[Peer] = set()
        self._spare: dict[Peer, None] = {}  # oldest first
        self._past_traffic = collections.Counter[tuple[DoorName, str]]()
        self._prefix, self._numbers = secrets.token_hex(4), itertools.count(1)

    def new_id(self) -> str:
        return f"{self._prefix}-{next(self._numbers)}"

    def add(self, peer: Peer) -> None:
        with self._lock:
            self._spare[peer] = None
            if self._admit(peer) or len(self._spare) <= SPARE_CONNECTIONS:
                return
            # The oldest goes, so that silent peers cannot keep a health probe out.
            del self._spare[oldest := next(iter(self._spare))]
        oldest.turn_away(self._refusal("full"))

    def has_room_for(self, peer: Peer) -> bool:
        """Whether it is within the bound. One that came too early takes a place that has freed."""
        with self._lock:
            return not self.is_draining and (peer in self._admitted or self._admit(peer))

    def require_room_for(self, peer: Peer) -> None:
        if not self.has_room_for(peer):
            raise self._refusal("stopping" if self.is_draining else "full")

    def replace(self, peer: Peer, upgraded: Peer) -> None:
        with self._lock:
            self._admitted.remove(peer)
            self._admitted.add(upgraded)

    def remove(self, peer: Peer) -> None:
        with self._lock:
            self._admitted.discard(peer)
            self._spare.pop(peer, None)
            self._past_traffic.update(_traffic_of(peer))

    def peers(self) -> list[Peer]:
        with self._lock:
            return [*self._admitted, *self._spare]

    def traffic(self) -> collections.Counter[tuple[DoorName, str]]:
        """Bytes since the start, by door and direction."""
        with self._lock:
            total = self._past_traffic.copy()
            for peer in (*self._admitted, *self._spare):
                total.update(_traffic_of(peer))
        return total

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(self.tick)
            self._drop_overdue()

    def _drop_overdue(self) -> None:
        stall_seconds, idle_seconds = self.bounds.stall_seconds, self.bounds.idle_seconds
        # Clients keep the connections of a burst, which would shut others out of an idle server.
        if len(self._admitted) >= self.bounds.connections:
            idle_seconds = min(idle_seconds, stall_seconds)
        for peer in self.peers():
            if (wait := peer.waiting()) is None:
                continue
            limit = idle_seconds if wait == "idle" else stall_seconds
            if peer.waited(wait, self.tick) >= limit:
                self.timeouts[peer.door, wait] += 1
                fields = {"connection": peer.id, "door": peer.door, "peer": peer.address}
                level = logging.DEBUG if wait == "idle" else logging.INFO
                _log.log(level, "A peer timed out.", extra={"fields": {**fields, "state": wait}})
                peer.drop()

    def _admit(self, peer: Peer) -> bool:
        if peer not in self._spare or len(self._admitted) >= self.bounds.connections:
            return False
        del self._spare[peer]
        self._admitted.add(peer)
        return True

    def _refusal(self, reason: Literal["full", "stopping"]) -> Unavailable:
        with self._lock:
            self.refusals[reason] += 1
        if reason == "stopping":
            return Unavailable("The server is stopping, and takes no new work.")
        count = self.bounds.connections
        return Unavailable(f"The server already has {count} connections, its --max-connections.")


def _traffic_of(peer: Peer) -> dict[tuple[DoorName, str], int]:
    received, sent = peer.traffic()
    return {(peer.door, "received"): received, (peer.door, "sent"): sent}
