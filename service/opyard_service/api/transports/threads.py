"""The threads that answer HTTP requests."""

import asyncio
import functools
import itertools
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")

SPARE_SECONDS = 10.0


class Threads:
    """A pool whose threads end when it is found idle. Python's own would keep a burst's for good.

    Only the event loop uses it.
    """

    def __init__(self, most: int) -> None:
        self._new_pool = functools.partial(ThreadPoolExecutor, most, "opyard-http")
        self._pool: ThreadPoolExecutor | None = None
        self._running = 0

    async def run(self, work: Callable[[], Result]) -> Result:
        loop = asyncio.get_running_loop()
        if self._pool is None:
            self._pool = self._new_pool()
            loop.call_later(SPARE_SECONDS, self._end_if_idle, self._pool)
        self._running += 1
        try:
            return await loop.run_in_executor(self._pool, work)
        finally:
            self._running -= 1

    async def each(self, items: Iterator[Result]) -> AsyncIterator[Result]:
        while taken := await self.run(lambda: list(itertools.islice(items, 1))):
            yield taken[0]

    def _end_if_idle(self, pool: ThreadPoolExecutor) -> None:
        if self._running:
            asyncio.get_running_loop().call_later(SPARE_SECONDS, self._end_if_idle, pool)
        else:
            self._pool = None
            pool.shutdown(wait=False)
