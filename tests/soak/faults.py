"""What goes wrong on purpose. Each fault ends once the server works again."""

import collections
import contextlib
import functools
import secrets
import signal
import time

import numpy as np
import psutil

import opyard
from soak import disk
from soak.ledger import Step
from soak.roles import KERNEL, TWICE, same
from soak.verdict import Window
from support.native import DOUBLE, F32, c_kernel, workers_of

_RECOVERY_SECONDS = 120
_FULL_SECONDS = 3
_X = np.arange(2**14, dtype=np.float32)


class Faults:
    def __init__(self, server, folder, ledger):
        self._server, self._folder, self._ledger = server, folder, ledger
        self.counts = collections.Counter()
        self.windows = []
        self._fresh_kernels = 0
        with self._client() as yard:
            yard.register_op(TWICE, lambda x: x + x)
            yard.register_kernel(TWICE, KERNEL, c_kernel(DOUBLE), when=F32, priority="optimized")

    def kill_server(self):
        self._restart("the server killed", signal.SIGKILL, -signal.SIGKILL)

    def stop_server(self):
        self._restart("the server stopped by SIGTERM", signal.SIGTERM, 0)

    def kill_server_on_a_full_disk(self):
        with self._full_disk():
            self.kill_server()

    def kill_kernel(self):
        self._await_kernel()
        with self._window("the kernel process killed", "KernelFailed", "NoKernel"):
            workers = workers_of(self._server)
            assert workers, "the kernel has no process"
            for worker in workers:
                with contextlib.suppress(psutil.NoSuchProcess):
                    worker.kill()
            # One that died in a call was disabled, perhaps just after it was enabled here.
            for _ in range(2):
                self._await_kernel()
                time.sleep(0.5)

    def fill_disk(self):
        with self._full_disk(), self._client() as yard:
            end = time.monotonic() + _FULL_SECONDS
            self._require_refused_write(yard)
            self._require_fresh_kernel(yard)
            while time.monotonic() < end:
                disk.fill(self._folder)  # of the room that a removal has made
                time.sleep(0.1)

    def _require_refused_write(self, yard):
        name = f"soak.n{secrets.token_hex(8)}"
        with contextlib.suppress(opyard.Unavailable):
            yard.put(np.ones(disk.BYTES // 16, np.uint8), name=name)
            self._complain("a write that the full disk cannot hold was accepted")

    def _require_fresh_kernel(self, yard):
        """One that no cache holds, and that the cache now has no room for."""
        self._fresh_kernels += 1

        def chain(x):
            return functools.reduce(lambda y, _: abs(y - x * 2), range(self._fresh_kernels), x)

        same(yard.jit(chain)(_X), chain(_X))

    def _restart(self, name, how, expected):
        with self._window(name, "Unavailable", "ArrayLost", "NoKernel"):
            if (status := self._server.stop(how)) != expected:
                self._complain(f"{name} ended with {status}")
            self._server.start()
            self._await_kernel()

    def _await_kernel(self):
        deadline = time.monotonic() + _RECOVERY_SECONDS
        with self._client() as yard:
            while True:
                try:
                    return same(yard.using(kernel=KERNEL).ops[TWICE](_X), _X + _X)
                except (opyard.NoKernel, opyard.KernelFailed):
                    if time.monotonic() > deadline:
                        raise
                yard.enable_kernel(TWICE, KERNEL)
                time.sleep(0.1)

    @contextlib.contextmanager
    def _full_disk(self):
        with self._window("the disk filled", "Unavailable", roles=("registrations",)):
            disk.fill(self._folder)
            yield
            disk.empty(self._folder)

    @contextlib.contextmanager
    def _window(self, name, *errors, roles=None):
        start = time.monotonic()
        yield
        self.counts[name] += 1
        self.windows.append(Window(start, time.monotonic(), errors, roles))

    def _client(self):
        return opyard.connect(self._server.url, timeout=_RECOVERY_SECONDS, retry_seconds=0)

    def _complain(self, what):
        self._ledger.add(Step("faults", what, time.monotonic(), time.monotonic()))
