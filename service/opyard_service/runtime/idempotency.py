"""Remembered answers, so that a request that is sent twice has its effect once."""

import collections
import math
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

import numpy as np

from opyard._core.errors import AlreadyExists
from opyard_service.devices.queue.call_context import LOOK_SECONDS, CallContext

Key: TypeAlias = tuple[Hashable, ...]
"""The owner, the lease and the request's id, and then what tells its kind of request."""

MAX_FORGOTTEN = 2**17


class IdempotencyCache:
    """The client with the most answers loses its oldest first, so none can push out another's.
    A forgotten answer leaves its key's hash behind, and its repeat is refused."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._weight = capacity, 0
        self._answers: dict[Key, collections.OrderedDict[Key, tuple[Any, int]]] = {}
        """By owner and lease, with their weights."""
        self._weights = collections.Counter[Key]()
        self._running: dict[Key, threading.Lock] = {}
        self._forgotten, self._count = np.full(MAX_FORGOTTEN, -1, np.int64), 0
        self._highest: dict[Key, float] = {}
        """Of the numbers that each client with answers may have used as ids."""
        self._lock = threading.Lock()
        self.repeats = 0

    def once(
        self, key: Key, effect: Callable[[], Any], weigh: Callable[[Any], int], context: CallContext
    ) -> Any:
        """A repeat waits for the first attempt. If that failed, it had no effect to repeat."""
        with (attempt := threading.Lock()):
            while True:
                with self._lock:
                    if (first := self._running.get(key)) is None:
                        if remembered := self._recall(key):
                            return remembered[0]
                        self._running[key] = attempt
                        break
                if first.acquire(timeout=LOOK_SECONDS):
                    first.release()
                context.check()
            try:
                answer = effect()
                self._remember(key, answer, weigh(answer) or 1)
                return answer
            finally:
                del self._running[key]

    def forget(self, owner: Hashable, lease: str) -> None:
        """Its client has said that it is done."""
        with self._lock:
            while (owner, lease) in self._answers:
                self._forget_oldest((owner, lease))

    def _recall(self, key: Key) -> tuple[Any, int] | None:
        client, id = key[:2], key[2]
        if remembered := self._answers.get(client, _NO_ANSWERS).get(key):
            self.repeats += 1
            return remembered
        # A client that counts its ids up is spared the search.
        is_new = isinstance(id, int) and id > self._highest.get(client, id)
        if not is_new and self._has_forgotten(key):
            raise AlreadyExists(
                f"The request {id!r} has had its effect, and the server has since forgotten its "
                "answer. Raise the server's --max-remembered-answers."
            )
        return None

    def _remember(self, key: Key, answer: Any, weight: int) -> None:
        client, id = key[:2], key[2]
        with self._lock:
            if self._weight + weight > self._capacity:
                # An answer that is heavier than this is the first to go, when the next one comes.
                spare = self._capacity // 8
                self._make_room(self._capacity - spare - min(weight, spare + 1))
            if client not in self._answers:
                self._highest[client] = math.inf if self._has_forgotten(client) else -math.inf
                self._answers[client] = collections.OrderedDict()
            self._answers[client][key] = (answer, weight)
            self._weights[client] += weight
            self._weight += weight
            if isinstance(id, int):
                self._highest[client] = max(id, self._highest[client])

    def _make_room(self, goal: int) -> None:
        while self._answers and self._weight > goal:
            most = max(self._weights.values())
            for client in [each for each, weight in self._weights.items() if weight == most]:
                if self._weight > goal:
                    self._forget_oldest(client)

    def _forget_oldest(self, client: Key) -> None:
        key, (_, weight) = self._answers[client].popitem(last=False)
        self._note_forgotten(key)
        self._weight -= weight
        self._weights[client] -= weight
        if not self._answers[client]:
            del self._answers[client], self._weights[client], self._highest[client]
            self._note_forgotten(client)

    def _note_forgotten(self, key: Key) -> None:
        self._forgotten[self._count % MAX_FORGOTTEN] = hash(key)
        self._count += 1

    def _has_forgotten(self, key: Key) -> bool:
        return hash(key) in self._forgotten[: self._count]


_NO_ANSWERS = collections.OrderedDict[Key, tuple[Any, int]]()
