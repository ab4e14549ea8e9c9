"""Every open connection of each transport: how many there may be, and how long each may dawdle."""

import abc
import collections
import itertools
import logging
import secrets
import threading
from typing import ClassVar, Literal

from opyard._core.errors import Unavailable
from opyard._core.wire.channel import Channel, Wait
from opyard_service.runtime.bounds import Bounds

LEAST_PROGRESS = 64 * 1024
"""A message that moves fewer bytes than this in `stall_seconds`, and does not end, has stalled."""
SPARE_CONNECTIONS = 128
"""Past the bound, so many are kept long enough to be refused, or for a probe or a renewal."""

TransportName = Literal["http", "stream", "grpc"]

_log = logging.getLogger("opyard")


class Connection(abc.ABC):
    """Its transport keeps plain counters, so that a call reads no clock and no lock."""

    transport_name: ClassVar[TransportName]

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

    def hang_up(self) -> None:
        """Even on a message that comes just now."""
        self.drop()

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


class SocketConnection(Connection):
    """One that a thread of its own serves, over a channel."""

    def __init__(self, id: str, address: str, channel: Channel) -> None:
        super().__init__(id, address)
        self.channel = channel
        self.is_answering = False

    def traffic(self) -> tuple[int, int]:
        return self.channel.received, self.channel.sent

    def waiting(self) -> Wait | None:
        return self.channel.waiting

    def finish(self) -> bool:
        return self.is_answering

    def drop(self) -> None:
        if self.channel.waiting == "idle":
            self.channel.stop_receiving()  # a message that comes just now still gets its reply
        else:
            self.channel.hang_up()

    def hang_up(self) -> None:
        self.channel.hang_up()

    def has_left(self) -> bool:
        return self.channel.peer_left()


class Connections:
    def __init__(self, bounds: Bounds) -> None:
        self.bounds = bounds
        self.tick = min(1.0, bounds.stall_seconds / 4, bounds.idle_seconds / 4)
        self.is_draining = False
        """From then on, new work is refused."""
        self.is_closed = False
        """From then on, a new message gets no answer, and its sender tries another connection."""
        self.timeouts = collections.Counter[tuple[TransportName, Wait]]()
        self.refusals = collections.Counter[str]()
        self._lock = threading.Lock()
        self._admitted: set[Connection] = set()
        self._spare: dict[Connection, None] = {}  # oldest first
        self._past_traffic = collections.Counter[tuple[TransportName, str]]()
        self._prefix, self._numbers = secrets.token_hex(4), itertools.count(1)

    def new_id(self) -> str:
        return f"{self._prefix}-{next(self._numbers)}"

    def add(self, connection: Connection) -> None:
        with self._lock:
            self._spare[connection] = None
            if self._admit(connection) or len(self._spare) <= SPARE_CONNECTIONS:
                return
            # The oldest goes, so that silent peers cannot keep a health probe out.
            del self._spare[oldest := next(iter(self._spare))]
            self._past_traffic.update(_traffic_of(oldest))
        oldest.turn_away(self._refusal("full"))

    def has_room_for(self, connection: Connection) -> bool:
        """Whether it is within the bound. One that came too early takes a place that has freed."""
        if self.is_draining or connection in self._admitted:
            return not self.is_draining
        with self._lock:
            return self._admit(connection)

    def require_room_for(self, connection: Connection) -> None:
        if not self.has_room_for(connection):
            raise self._refusal("stopping" if self.is_draining else "full")

    def replace(self, connection: SocketConnection, upgraded: SocketConnection) -> None:
        """They share a channel, whose counts start again."""
        with self._lock:
            self._past_traffic.update(_traffic_of(connection))
            connection.channel.received = connection.channel.sent = 0
            self._admitted.remove(connection)
            self._admitted.add(upgraded)

    def remove(self, connection: Connection) -> None:
        with self._lock:
            if connection in self._admitted or connection in self._spare:
                self._past_traffic.update(_traffic_of(connection))
            self._admitted.discard(connection)
            self._spare.pop(connection, None)

    def all(self) -> list[Connection]:
        with self._lock:
            return [*self._admitted, *self._spare]

    def traffic(self) -> collections.Counter[tuple[TransportName, str]]:
        """Bytes since the start, by transport and direction."""
        with self._lock:
            total = self._past_traffic.copy()
            for connection in (*self._admitted, *self._spare):
                total.update(_traffic_of(connection))
        return total

    def drop_overdue(self) -> None:
        """To be called once in each `tick`."""
        stall_seconds, idle_seconds = self.bounds.stall_seconds, self.bounds.idle_seconds
        # Clients keep the connections of a burst, which would shut others out of an idle server.
        if len(self._admitted) >= self.bounds.connections:
            idle_seconds = min(idle_seconds, stall_seconds)
        for connection in self.all():
            if (wait := connection.waiting()) is None:
                continue
            limit = idle_seconds if wait == "idle" else stall_seconds
            if connection.waited(wait, self.tick) >= limit:
                self.timeouts[connection.transport_name, wait] += 1
                fields = {
                    "connection": connection.id,
                    "door": connection.transport_name,
                    "peer": connection.address,
                }
                level = logging.DEBUG if wait == "idle" else logging.INFO
                _log.log(level, "A peer timed out.", extra={"fields": {**fields, "state": wait}})
                connection.drop()

    def _admit(self, connection: Connection) -> bool:
        if connection not in self._spare or len(self._admitted) >= self.bounds.connections:
            return False
        del self._spare[connection]
        self._admitted.add(connection)
        return True

    def _refusal(self, reason: Literal["full", "stopping"]) -> Unavailable:
        with self._lock:
            self.refusals[reason] += 1
        if reason == "stopping":
            return Unavailable("The server is stopping, and takes no new work.")
        count = self.bounds.connections
        return Unavailable(f"The server already has {count} connections, its --max-connections.")


def _traffic_of(connection: Connection) -> dict[tuple[TransportName, str], int]:
    received, sent = connection.traffic()
    return {
        (connection.transport_name, "received"): received,
        (connection.transport_name, "sent"): sent,
    }
