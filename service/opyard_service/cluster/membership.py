"""The workers that there are. Each has a small id, which its replacement takes over."""

import contextlib
import itertools
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import distributed

from opyard._core.errors import LimitExceeded, Unavailable
from opyard_service.cluster.scheduler import Scheduler
from opyard_service.cluster.worker import Hello, greet

_LOOK_SECONDS = 0.2
_START_SECONDS = 120

_log = logging.getLogger("opyard")


@dataclass(eq=False)
class Worker:
    id: int
    address: str
    greeting: distributed.Future
    """Dask forgets it, or computes it again, if the worker is started again at the same address."""
    hello: Hello | None = None
    is_gone: bool = False

    @property
    def has_gpu(self) -> bool:
        return self.hello is not None and self.hello.kind != "cpu"

    def require(self, nbytes: int, *, in_transit: bool = False) -> None:
        """Dask would end a worker that ran out of memory, and all its shards would be lost."""
        assert self.hello is not None
        limit = self.hello.description["memory_limit"]
        if nbytes > (limit := min(limit, self.hello.host_limit) if in_transit else limit):
            raise LimitExceeded(
                f"Worker {self.id} would need {nbytes:,} bytes at once, and its limit is "
                f"{limit:,}. Split the array among more workers."
            )


class Membership:
    def __init__(
        self,
        scheduler: Scheduler,
        build: bytes,
        fingerprint: str,
        on_change: Callable[[set[str]], None],
    ) -> None:
        """`on_change` is given the kinds of the workers' devices."""
        self._scheduler, self.build, self._fingerprint = scheduler, build, fingerprint
        self._on_change = on_change
        self.ready: dict[int, Worker] = {}
        """Replaced as a whole when it changes."""
        self.seen: set[int] = set()
        self.refused: dict[str, str] = {}
        self._known: dict[str, Worker] = {}
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._await_first()
        threading.Thread(target=self._follow, name="opyard-membership", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def refresh(self) -> None:
        with self._lock:
            present = self._present()
            for address, worker in list(self._known.items()):
                is_lost = worker.hello and worker.greeting.status != "finished"
                if address not in present or is_lost or worker.greeting.cancelled():
                    self._known.pop(address).is_gone = True
            self.refused = {at: why for at, why in self.refused.items() if at in present}
            for address in (
                at for at in present if at not in self._known and at not in self.refused
            ):
                self._greet(address)
            for worker in list(self._known.values()):
                if not worker.hello and worker.greeting.done():
                    self._admit(worker)
            workers = sorted(self._known.values(), key=lambda each: each.id)
            ready = {worker.id: worker for worker in workers if worker.hello}
            if ready != self.ready:
                self.ready = ready
                self.seen.update(ready)
                self._on_change({each.hello.kind for each in workers if each.hello})

    def _present(self) -> list[str]:
        client = self._scheduler.client
        with contextlib.suppress(OSError, RuntimeError, TimeoutError):
            if client.status == "running":
                found = client.sync(client.scheduler.identity, n_workers=-1, callback_timeout=10)
                return sorted(found["workers"], key=lambda at: str(found["workers"][at]["name"]))
        return []

    def _greet(self, address: str) -> None:
        taken = {worker.id for worker in self._known.values()}
        id = next(each for each in itertools.count() if each not in taken)
        client = self._scheduler.client
        greeting = client.submit(greet, self.build, id, workers=[address], pure=False)
        self._known[address] = Worker(id, address, greeting)

    def _admit(self, worker: Worker) -> None:
        try:
            hello = worker.greeting.result(timeout=_LOOK_SECONDS * 10)
            if hello.fingerprint != self._fingerprint:
                raise Unavailable("Its version of opyard, or its plugins, are not the server's.")
            worker.hello = hello
        except TimeoutError:
            pass
        except Exception as error:  # whatever a worker's broken install raises
            self.refused[worker.address] = why = f"{type(error).__name__}: {error}"
            del self._known[worker.address]
            _log.warning("The worker at %s is not used. %s", worker.address, why)

    def _await_first(self) -> None:
        """Those that the scheduler has at the start, so that the first array is split among all."""
        deadline = time.monotonic() + _START_SECONDS
        self.refresh()
        while len(self.ready) < len(self._known) and time.monotonic() < deadline:
            time.sleep(_LOOK_SECONDS / 10)
            self.refresh()
        if len(self.ready) < self._scheduler.local_workers:
            raise Unavailable(f"The local workers did not start. {' '.join(self.refused.values())}")

    def _follow(self) -> None:
        while not self._closed.wait(_LOOK_SECONDS):
            try:
                self.refresh()
                if self._scheduler.client.status == "closed" and not self._closed.is_set():
                    self._scheduler.reconnect()
            except Exception as error:  # were this thread to end, no loss would be noticed
                _log.warning("%s", error)
