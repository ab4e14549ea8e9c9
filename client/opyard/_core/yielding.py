"""Letting other threads run during a long loop.

A thread that waits for Python's lock demands it only after 5 ms in which it was never let go. A
loop of short NumPy calls lets go far more often, and takes it back before the other has woken.
"""

import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

_TURN_SECONDS = 0.005
_WAKING_SECONDS = 0.000_05


def yielding(items: Iterable[T]) -> Iterator[T]:
    """The items, with a pause between them now and then."""
    start = time.monotonic()
    for item in items:
        if time.monotonic() > start + _TURN_SECONDS:
            time.sleep(_WAKING_SECONDS)
            start = time.monotonic()
        yield item
