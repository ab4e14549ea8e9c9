"""Sharing a reference kernel's work among threads. NumPy lets go of Python's lock as it works."""

import contextvars
import functools
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

from opyard._core.yielding import yielding

T = TypeVar("T")

THREADS = contextvars.ContextVar("THREADS", default=1)
"""How many the running kernel may use. Its device says so."""


@functools.cache
def _helpers(count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, "reference")


def for_each(function: Callable[[T], object], items: Iterable[T], most: int | None = None) -> None:
    """In any order, and `most` at a time. Nothing is still running when it returns or raises."""
    threads, left = THREADS.get(), list(items)
    sharers, untaken = min(most or threads, threads, len(left)), iter(left)

    def work() -> None:
        THREADS.set(threads // max(sharers, 1))
        try:
            for item in yielding(untaken):
                function(item)
        finally:
            left.clear()

    helped = [
        _helpers(threads - 1).submit(contextvars.copy_context().run, work)
        for _ in range(1, sharers)
    ]
    try:
        contextvars.copy_context().run(work)
    finally:
        wait(started := [each for each in helped if not each.cancel()])
    for each in started:
        each.result()
