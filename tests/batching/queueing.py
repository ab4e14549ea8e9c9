"""Making calls queue, with no timing: another call holds the device until they all wait."""

import contextlib
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import httpx

from support.gpu_servers import holding
from support.waiting import PATIENCE, eventually


class Outcome(NamedTuple):
    value: Any
    batch_size: int


class Queue:
    def __init__(self, yard, folder):
        self.yard, self._folder = yard, folder
        self._rest = httpx.Client(base_url=yard.url, trust_env=False, timeout=PATIENCE)

    def device(self):
        server = self._rest.get("/v1/server").json()
        return next(each for each in server["devices"] if each["name"] == server["default_device"])

    def wait_for(self, contexts):
        eventually(lambda: self.device()["waiting"] == contexts)

    @contextlib.contextmanager
    def held(self):
        """Gives threads for the calls that are to wait. The block's end waits for them too."""
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        with ThreadPoolExecutor(64) as threads, holding(self.yard, folder):
            yield threads

    def profiled(self, function, *args):
        with self.yard.profile() as steps:
            value = function(*args)
        (size,) = {step.batch_size for step in steps} or {1}
        return Outcome(value, size)

    def futures(self, function, calls):
        """Each of `calls` has the arguments of one. All are in the queue before any runs."""
        calls = list(calls)
        with self.held() as threads:
            futures = [threads.submit(self.profiled, function, *args) for args in calls]
            eventually(
                lambda: (
                    self.device()["waiting"] + sum(each.done() for each in futures) == len(calls)
                )
            )
        return futures

    def together(self, function, calls):
        """Their values, and the size of the batch that each ran in."""
        values, sizes = zip(*(each.result() for each in self.futures(function, calls)), strict=True)
        return list(values), list(sizes)
