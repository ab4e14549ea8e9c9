"""A kernel that takes as long as a test wants."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import opyard
from opyard_service.registry.declarations import Library
from server.doors import open_door, run
from support.waiting import PATIENCE, eventually


class Gated:
    """A server whose op `test.gate` notes its argument, and returns once the gate is open."""

    def __init__(self, headers=None):
        self.headers = headers
        self.ran, self.open, self.library = [], threading.Event(), Library()

        @self.library.op("test.gate")
        def gate(x: opyard.Spec) -> opyard.Spec:
            return opyard.Spec.of(x)

        @gate.reference
        def wait(xp, x, *, out):
            self.ran.append(x.item())
            assert self.open.wait(PATIENCE)
            out[...] = x

    def call(self, way, number, **body):
        with open_door(way, self.url, self.headers) as door:
            return run(door, "test.gate", [number], **body)

    def wait_for(self, contexts):
        eventually(lambda: self.engine.hardware.cpu.queue.waiting == contexts)

    def one_call_at_a_time(self):
        return mock.patch.multiple(self.engine.hardware.cpu.queue.turns, cores=1, most=1)

    @contextlib.contextmanager
    def busy(self, way, **body):
        """Holds the device with a call of 0, and has it run one call at a time. Gives a way to make
        more calls meanwhile."""
        self.ran.clear()
        self.open.clear()
        with self.one_call_at_a_time(), ThreadPoolExecutor(8) as pool:
            self.first = pool.submit(self.call, way, 0, **body)
            try:
                eventually(lambda: self.ran == [0])
                yield lambda number, **body: pool.submit(self.call, way, number, **body)
            finally:
                self.open.set()
        self.first.result()
