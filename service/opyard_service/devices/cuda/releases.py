"""Giving memory and code back to the driver, at a time when that does no harm.

A release waits for the GPU to be idle, and may hold the driver's lock meanwhile. That would spoil
a graph that is being recorded, and behind a kernel that hangs it would block whoever watches it.
"""

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator


class Releases:
    def __init__(self) -> None:
        self._pending: collections.deque[Callable[[], None]] = collections.deque()
        self._postponers = 0
        self._is_abandoned = False
        self._changed = threading.Condition()  # re-entrant, since finalisers run at any point

    def submit(self, release: Callable[[], None]) -> None:
        """It runs now, or else when the last `postponed` block ends."""
        self._pending.append(release)
        self._drain()

    @contextlib.contextmanager
    def postponed(self) -> Iterator[None]:
        with self._changed:
            # Blocks on several GPUs could otherwise overlap for ever, and nothing would be freed.
            self._changed.wait_for(lambda: self._is_abandoned or not self._pending)
            self._postponers += 1
        try:
            yield
        finally:
            with self._changed:
                self._postponers -= 1
            self._drain()

    def abandon(self) -> None:
        """A kernel will never end, so only the end of the process frees anything."""
        with self._changed:
            self._is_abandoned = True
            self._changed.notify_all()

    def _drain(self) -> None:
        with self._changed:
            while self._pending and not (self._postponers or self._is_abandoned):
                self._pending.popleft()()
            self._changed.notify_all()


RELEASES = Releases()
"""One for the process, since pinned memory belongs to every GPU."""
