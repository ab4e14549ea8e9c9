"""The threads that answer RPCs."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any, TypeAlias

SPARE_SECONDS = 10.0

_Task: TypeAlias = tuple[Future[Any], Callable[..., Any], tuple[Any, ...]]


class Threads(Executor):
    """One for each task, which never waits. A thread ends once it has been idle for a while, where
    Python's own pool would keep a burst's for good."""

    def __init__(self) -> None:
        self._idle: list[queue.SimpleQueue[_Task]] = []
        self._lock = threading.Lock()

    def submit(self, work: Callable[..., Any], /, *args: Any, **_: Any) -> Future[Any]:
        with self._lock:
            tasks = self._idle.pop() if self._idle else None
        if tasks is None:
            tasks = queue.SimpleQueue()
            threading.Thread(
                target=self._work, args=[tasks], name="opyard-grpc", daemon=True
            ).start()
        tasks.put((future := Future[Any](), work, args))
        return future

    def _work(self, tasks: queue.SimpleQueue[_Task]) -> None:
        while task := self._next(tasks):
            future, work, args = task
            try:
                future.set_result(work(*args))
            except Exception as error:
                future.set_exception(error)
            del task, future, work, args  # they hold the call's messages
            with self._lock:
                self._idle.append(tasks)

    def _next(self, tasks: queue.SimpleQueue[_Task]) -> _Task | None:
        while True:
            try:
                return tasks.get(timeout=SPARE_SECONDS)
            except queue.Empty:
                with self._lock:
                    if tasks in self._idle:  # or else it has just been given a task
                        self._idle.remove(tasks)
                        return None
