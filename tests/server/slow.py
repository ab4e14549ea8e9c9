"""A server whose plans take long, step by step, and tell a test how far they have come."""

import contextlib
import ctypes
import time

import opyard
from opyard_service.registry.declarations import planner
from opyard_service.registry.launch import Launch, Native
from server.doors import open_door, ref
from server.gate import Gated
from support.servers import server_thread
from support.waiting import eventually

_NAP = """
#include <stdint.h>
#include <unistd.h>
int kernel(char *const *data, const int64_t *params, void *crew) {
  ++*(volatile int *)params[0];
  usleep(*(volatile int *)params[1]);
  *(int64_t *)data[1] = *(int64_t *)data[0] + 1;
  return 0;
}
"""


class Slow(Gated):
    """Its ops `test.python` and `test.native` count a step, sleep, and add 1 to one int64."""

    def __init__(self):
        super().__init__()
        self.steps, self.microseconds = ctypes.c_int(), ctypes.c_int()

        def same(x: opyard.Spec) -> opyard.Spec:
            return opyard.Spec.of(x)

        self.library.op("test.native")(same)

        @self.library.op("test.python")(same).reference
        def nap(xp, x, *, out):
            self.steps.value += 1
            time.sleep(self.microseconds.value / 1e6)
            out[...] = x + 1

        @planner(self.library, "test.native", device="cpu")
        def native(site):
            params = (ctypes.addressof(self.steps), ctypes.addressof(self.microseconds))
            return Launch(Native(_NAP, "kernel", params, work=1e7, threads=1))

    def pace(self, seconds):
        """Of each step from now on, which are counted from 0."""
        self.steps.value, self.microseconds.value = 0, round(seconds * 1e6)

    def chain(self, kind, length):
        """The route that runs so many steps, with its plan made."""
        nodes = [{"name": "n0", "op": "input"}]
        for at in range(length):
            nodes.append({"name": f"n{at + 1}", "op": f"test.{kind}", "args": [ref(f"n{at}")]})
        nodes.append({"name": "result", "op": "output", "args": [ref(f"n{length}")]})
        self.pace(0)
        with self.door() as door:
            route = f"POST /v1/graphs/{door('POST /v1/graphs', nodes=nodes)['id']}/run"
            assert door(route, args=[[0]])["outputs"][0]["data"] == [length]
        return route

    def door(self, way="json"):
        return open_door(way, self.url)

    def client(self, **options):
        return opyard.connect(self.url, **options)

    def token(self, name):
        """The headers of a new one."""
        with self.door() as door:
            token = door("POST /v1/tokens", name=name, scopes=["run"])["token"]
        return {"Authorization": f"Bearer {token}"}

    def wait_until_idle(self):
        eventually(lambda: not self.engine.hardware.cpu.queue.is_busy)


@contextlib.contextmanager
def slow_server(data_dir, **settings):
    slow = Slow()
    with server_thread(data_dir, slow.library, **settings) as (slow.url, slow.engine):
        yield slow
