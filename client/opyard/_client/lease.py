"""The client's side of a lease: keep it alive, and report the arrays that were collected."""

import collections
import secrets
import threading
import time
import weakref
from collections.abc import Callable

from opyard._core.errors import Error

_TICK_SECONDS = 0.2
_RENEWALS_PER_LEASE = 4
_MOST_FREES = 10_000  # in one request


class Lease:
    def __init__(self, seconds: float, renew: Callable[[list[str]], None]) -> None:
        self.id = secrets.token_hex(12)
        # Finalisers append to this at any point in any thread, so it takes no lock.
        self.collected: collections.deque[str] = collections.deque()
        self.seconds = seconds
        self.ended = threading.Event()
        # A weak reference lets a client that nobody uses be collected, and its lease run out.
        self._renew = weakref.WeakMethod(renew)
        self._keeper = threading.Thread(target=self._keep, name="opyard-lease", daemon=True)
        self._starting = threading.Lock()
        self.in_use = False

    def use(self) -> None:
        """Start renewing. A client that never holds an array needs no thread."""
        if self.in_use:
            return
        with self._starting:
            if not self.in_use:
                self._keeper.start()
                self.in_use = True

    def take_collected(self) -> list[str]:
        ids: list[str] = []
        try:
            while self.collected and len(ids) < _MOST_FREES:
                ids.append(self.collected.popleft())
        except IndexError:
            pass  # another thread took the last
        return ids

    def _keep(self) -> None:
        renewed = time.monotonic()
        while not self.ended.wait(min(_TICK_SECONDS, self.seconds / _RENEWALS_PER_LEASE)):
            if (renew := self._renew()) is None:
                return
            if self.collected or time.monotonic() - renewed > self.seconds / _RENEWALS_PER_LEASE:
                try:
                    renew(self.take_collected())
                    renewed = time.monotonic()
                except Error as error:
                    # The next tick tries again, and the user's next call reports what is wrong.
                    self.ended.wait(min(error.retry_after or 0, self.seconds / _RENEWALS_PER_LEASE))
            del renew
