"""Reaching Dask: a scheduler of our own with workers on loopback, or someone else's."""

import asyncio
import concurrent.futures
import contextlib
import logging
import os
import re
import tempfile
from collections.abc import Awaitable, Callable
from multiprocessing import resource_tracker
from typing import NamedTuple, TypeVar

import dask
import distributed

from opyard._errors import InvalidValue, Unavailable
from opyard_service.devices.cpu import machine
from opyard_service.devices.queue import LOOK_SECONDS

T = TypeVar("T")

_LOCAL = re.compile(r"local:(?P<count>[1-9][0-9]{0,2})")
_CONNECT_SECONDS = 20
_SETTINGS = {
    "distributed.scheduler.worker-ttl": "30s",
    "distributed.scheduler.work-stealing": False,
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "500ms",  # at 20 ms, each idle process keeps a core awake
    "distributed.admin.system-monitor.interval": "5s",
    "distributed.admin.low-level-log-length": 0,
    "distributed.diagnostics.computations.max-history": 0,
}


class Local(NamedTuple):
    """For the workers that the server starts."""

    threads: int
    """For them all."""
    memory_limit: int | None


def local_count(address: str) -> int:
    """How many workers the server starts itself."""
    match = _LOCAL.fullmatch(address)
    return int(match["count"]) if match else 0


class Scheduler:
    def __init__(self, address: str, local: Local) -> None:
        self._resources = contextlib.ExitStack()
        self.local_workers = local_count(address)
        if self.local_workers:
            address = self._start(local)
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

    def _start(self, local: Local) -> str:
        count = self.local_workers
        _start_quiet_tracker()
        dask.config.set(_SETTINGS)
        folder = self._resources.enter_context(tempfile.TemporaryDirectory(prefix="opyard-"))
        dask.config.set({"temporary-directory": folder})
        cluster = distributed.LocalCluster(
            n_workers=count,
            threads_per_worker=max(local.threads // count, 1),
            memory_limit=local.memory_limit or machine.usable_memory() * 3 // 4 // count,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            silence_logs=logging.CRITICAL,
        )
        address: str = self._resources.enter_context(cluster).scheduler_address
        return address


def _start_quiet_tracker() -> None:
    """Python's tracker removes the workers' semaphores after a server that was killed. That is its
    job, but it would call them leaked, in a line of the log that is not JSON."""
    before = os.environ.get("PYTHONWARNINGS")
    os.environ["PYTHONWARNINGS"] = "ignore:resource_tracker"
    try:
        resource_tracker.ensure_running()
    finally:
        if before is None:
            del os.environ["PYTHONWARNINGS"]
        else:
            os.environ["PYTHONWARNINGS"] = before
