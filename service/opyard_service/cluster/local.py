"""A scheduler inside the server, and workers that it starts. None of them opens a port."""

import contextlib
import fcntl
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from multiprocessing import resource_tracker
from pathlib import Path
from typing import NamedTuple

import dask
import distributed

from opyard_service.cluster.sockets import SCHEME
from opyard_service.devices.cpu import machine

_LOCAL = re.compile(r"local:(?P<count>[1-9][0-9]{0,2})")
_FOLDER_PREFIX = "opyard-spill-"
SETTINGS = {
    "distributed.scheduler.worker-ttl": "30s",
    "distributed.scheduler.work-stealing": False,
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.multiprocessing-method": "spawn",  # so workers are the server's children
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "500ms",  # at 20 ms, each idle process keeps a core awake
    "distributed.admin.system-monitor.interval": "5s",
    "distributed.admin.low-level-log-length": 0,
    "distributed.diagnostics.nvml": False,  # it fails a start if a visible card is not NVML's too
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


class _WithoutHttp:
    """Dask has no setting for this."""

    def start_http_server(self, *_: object, **__: object) -> None:
        pass


class _Scheduler(_WithoutHttp, distributed.Scheduler):  # type: ignore[misc]
    pass


class _Worker(_WithoutHttp, distributed.Worker):  # type: ignore[misc]
    pass


@contextlib.contextmanager
def local_cluster(count: int, local: Local) -> Iterator[str]:
    """Gives the scheduler's address."""
    _start_quiet_tracker()
    dask.config.set(SETTINGS)
    place = {"protocol": SCHEME, "host": str(os.getpid())}
    worker = {
        "worker_class": _Worker,
        "nthreads": max(local.threads // count, 1),
        "memory_limit": local.memory_limit or machine.usable_memory() * 3 // 4 // count,
        "silence_logs": logging.CRITICAL,
    }
    with _spill_folder() as folder:
        dask.config.set({"temporary-directory": folder})
        with distributed.SpecCluster(
            scheduler={"cls": _Scheduler, "options": place},
            workers={
                at: {"cls": distributed.Nanny, "options": place | worker} for at in range(count)
            },
            silence_logs=logging.CRITICAL,
        ) as cluster:
            yield cluster.scheduler_address


@contextlib.contextmanager
def _spill_folder() -> Iterator[str]:
    """Only this user can enter it. Those that killed servers have left are removed first."""
    for other in Path(tempfile.gettempdir()).glob(f"{_FOLDER_PREFIX}*"):
        with contextlib.suppress(OSError), _locked(other):
            # An empty one may be new, and about to be locked.
            if other.lstat().st_uid == os.geteuid() and any(other.iterdir()):
                shutil.rmtree(other)
    with tempfile.TemporaryDirectory(prefix=_FOLDER_PREFIX) as folder, _locked(folder, wait=True):
        yield folder


@contextlib.contextmanager
def _locked(folder: str | Path, *, wait: bool = False) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)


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
