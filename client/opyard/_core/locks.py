"""Locks that are held across a round trip, when another thread is likely to fork."""

import os
import threading
from typing import Protocol


class Lock(Protocol):
    """A reentrant one."""

    def acquire(self, blocking: bool = ..., timeout: float = ...) -> bool: ...
    def release(self) -> None: ...
    def __enter__(self) -> bool: ...
    def __exit__(self, kind: object, error: object, traceback: object, /) -> None: ...


class Locks(dict[int, Lock]):
    """A lock for each process. A child would wait for ever on one that a parent's thread held."""

    __slots__ = ()

    @property
    def own(self) -> Lock:
        return self.get(_forks) or self.setdefault(_forks, self._new())

    def _new(self) -> Lock:
        return threading.RLock()  # type: ignore[return-value]


_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_count_fork)
