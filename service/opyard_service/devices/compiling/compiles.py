"""A device's generated kernels: how many are compiled at once, and how many stay loaded."""

import threading
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

from opyard._core.cache import Cache
from opyard_service.devices.queue.call_context import LOOK_SECONDS, CallContext

Kernel = TypeVar("Kernel")

MAX_LOADED_KERNELS = 4096


class Compiles(Generic[Kernel]):
    """A kernel unloads itself once neither `recent` nor any plan holds it."""

    def __init__(
        self,
        recall: Callable[[str], Kernel | None],
        build: Callable[[str], Kernel],
        *,
        jobs: int,
        most_loaded: int,
    ) -> None:
        """`recall` loads what is on disk. `build` compiles, on a thread of its own."""
        self._recall, self._build = recall, build
        self.jobs, self.most_loaded = jobs, most_loaded
        self.recent: Cache[str, Kernel] = Cache(most_loaded)
        self.loaded = weakref.WeakValueDictionary[str, Kernel]()
        self.running: dict[str, Future[Kernel]] = {}
        self._changed = threading.Condition()

    def load(self, sources: Iterable[str], context: CallContext) -> dict[str, Kernel]:
        """Those that no cache holds are compiled side by side, once for all who want them. If the
        caller gives up, the compiles that have begun are finished and kept."""
        wanted = sorted(set(sources), key=len, reverse=True)
        kernels = {source: found for source in wanted if (found := self._found(source))}
        builds = {
            source: self._begin(source, context) for source in wanted if source not in kernels
        }
        with self._changed:
            while any(self.running.get(source) is build for source, build in builds.items()):
                self._changed.wait(LOOK_SECONDS)
                context.check()
        return kernels | {source: build.result() for source, build in builds.items()}

    def load_apart(self, source: str) -> Kernel:
        """For the device's own use, outside the bound."""
        return self._recall(source) or self._build(source)

    def _found(self, source: str) -> Kernel | None:
        if kernel := self.recent.get(source):
            return kernel
        kernel = self.loaded.get(source) or self._recall(source)
        return self._kept(source, kernel) if kernel else None

    def _kept(self, source: str, kernel: Kernel) -> Kernel:
        with self._changed:
            return self.recent.put(source, self.loaded.setdefault(source, kernel))

    def _begin(self, source: str, context: CallContext) -> Future[Kernel]:
        with self._changed:
            while source not in self.running and len(self.running) >= self.jobs:
                self._changed.wait(LOOK_SECONDS)
                context.check()
            if source not in self.running:
                thread = ThreadPoolExecutor(1, thread_name_prefix="opyard-compile")
                self.running[source] = thread.submit(self._compile, source)
                thread.shutdown(wait=False)  # it ends with this compile
            return self.running[source]

    def _compile(self, source: str) -> Kernel:
        try:
            return self._kept(source, self.loaded.get(source) or self._build(source))
        finally:
            with self._changed:
                del self.running[source]
                self._changed.notify_all()
