"""Reaching Dask: a scheduler of our own with local workers, or someone else's."""

import asyncio
import concurrent.futures
import contextlib
from collections.abc import Awaitable, Callable
from typing import TypeVar

import distributed

from opyard._core.errors import InvalidValue, Unavailable
from opyard_service.cluster.local import Local, local_cluster, local_count
from opyard_service.devices.queue.call_context import LOOK_SECONDS

T = TypeVar("T")

_CONNECT_SECONDS = 20


class Scheduler:
    def __init__(self, address: str, local: Local) -> None:
        self._resources = contextlib.ExitStack()
        self.local_workers = local_count(address)
        if self.local_workers:
            address = self._resources.enter_context(local_cluster(self.local_workers, local))
        elif not address.startswith(("tcp://", "tls://")):
            raise InvalidValue(
                f"--cluster is local:N, tcp://HOST:PORT or tls://…, not {address!r}."
            )
        self.address = address
        self.client = self._connected()

    def reconnect(self) -> None:
        self.client = self._connected()

    def close(self) -> None:
        with self._resources:
            self.client.close()

    def outcome(self, start: Callable[[], Awaitable[T]], check: Callable[[], None]) -> T:
        """Dask waits without end for data on a worker that is gone, so `check` may give up."""
        client = self.client

        async def awaited() -> T:
            with client.as_current():
                return await start()

        check()
        running = asyncio.run_coroutine_threadsafe(awaited(), client.loop.asyncio_loop)
        try:
            while not concurrent.futures.wait([running], LOOK_SECONDS).done:
                check()
            return running.result()
        finally:
            running.cancel()

    def _connected(self) -> distributed.Client:
        try:
            return distributed.Client(
                self.address, timeout=_CONNECT_SECONDS, set_as_default=False, direct_to_workers=True
            )
        except (OSError, TypeError, ValueError) as error:
            raise Unavailable(
                f"Cannot join the Dask scheduler at {self.address}: {error}"
            ) from None
