"""Calls that reply before their kernel ends. The test decides when that is, and how."""

import contextlib
import ctypes
import functools
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

import opyard
from opyard_service.registry.declarations import Library, planner
from opyard_service.registry.launch import Launch, Native
from server.doors import open_door, ref, refused, run
from support.servers import server_thread
from support.waiting import eventually

HELD = """
#include <stdint.h>
#include <string.h>
#include <unistd.h>
int kernel(char *const *data, const int64_t *params, void *crew) {
  volatile int *gate = (volatile int *)params[0];
  while (!*gate) usleep(1000);
  memcpy(data[1], data[0], params[1]);
  return *gate - 1;
}
"""
SHUT, OPEN, BROKEN = range(3)
WORK = {"test.held": 1e9, "test.brief": 2e5}
QUOTA = 2**20
X = np.arange(QUOTA // 8 * 2 // 5, dtype=np.float64)
"""Two fit the quota, and three do not."""


class Held:
    """A server whose op `test.held` is a long native copy, which ends once the gate is open.

    So is `test.brief`, but it claims to be short enough for a write not to wait for it.
    """

    def __init__(self):
        self.gate, self.library = ctypes.c_int(OPEN), Library()

        def held(x: opyard.Spec) -> opyard.Spec:
            return opyard.Spec.of(x)

        def copy(site):
            call = site.node.call
            params = (ctypes.addressof(self.gate), call.out.nbytes)
            return Launch(Native(HELD, "kernel", params, work=WORK[call.op.name], threads=1))

        for name in WORK:
            self.library.op(name)(held)
            planner(self.library, name, device="cpu")(copy)

    @contextlib.contextmanager
    def shut(self, then=OPEN):
        """Gives a way to make calls that will wait."""
        self.gate.value = SHUT
        with ThreadPoolExecutor() as pool:
            try:
                yield pool.submit
            finally:
                self.gate.value = then


@pytest.fixture(scope="module")
def held(data_dir):
    held = Held()
    with server_thread(data_dir, held.library, threads=2, resident_quota=QUOTA) as (
        held.url,
        held.engine,
    ):
        yield held


@pytest.fixture
def client(held):
    with opyard.connect(held.url, retry_seconds=0) as client:
        yield client.using(fuse=False)
    held.engine.hardware.cpu.queue.settle()
    held.gate.value = OPEN


def test_the_reply_comes_first_and_each_use_waits(held, client):
    x = client.put(X[:9])
    with held.shut() as later:
        y = client.ops["test.held"](x)
        assert (y.shape, client.infer("add", y, 1).shape) == ((9,), (9,))
        uses = [y.numpy, lambda: (y + 0).numpy(), lambda: client.put(y).numpy()]
        waiting = [*map(later, uses), later(lambda: y.wait().numpy())]
        with pytest.raises(opyard.Timeout):
            client.using(timeout=0.05).ops.add(y, 1)
        assert not any(each.done() for each in waiting)
    for each in waiting:
        np.testing.assert_array_equal(each.result(), X[:9])


def test_a_late_failure_is_raised_by_each_use_and_harms_nothing_else(held, client):
    x = client.put(X[:9])
    with held.shut(then=BROKEN):
        y = client.ops["test.held"](x)
    for use in (y.wait, y.numpy, lambda: y + 1, lambda: x.__iadd__(y), y.wait):
        with pytest.raises(opyard.KernelFailed, match="failed after its reply"):
            use()
    y.free()
    assert (x + 1).tolist() == (X[:9] + 1).tolist()


@pytest.mark.parametrize(
    "options",
    [{}, {"wait": True}, {"wait": False, "timeout": 60.0}, {"wait": False, "profile": True}],
    ids=str,
)
def test_a_call_waits_unless_it_opts_out_and_asks_for_no_times(held, options):
    queue = held.engine.hardware.cpu.queue
    with open_door("json", held.url) as door:
        with held.shut() as later:
            call = later(run, door, "test.held", [1.0], options={"keep": True, **options})
            eventually(lambda: queue.is_busy)
        assert "pending" not in call.result()


def test_rest_marks_a_pending_result_and_a_waiter_may_leave(held):
    with open_door("json", held.url) as door:
        with held.shut():
            result = run(door, "test.held", [1.0], options={"keep": True, "wait": False})
            assert result["pending"]
            with door.abandoning(f"POST /v1/tensors/{result['id']}/wait"):
                pass
        assert door(f"POST /v1/tensors/{result['id']}/wait") == {}
        found = door(f"GET /v1/tensors/{result['id']}")
        assert (found["data"], "pending" in found) == ([1.0], False)


def test_what_could_fail_on_data_or_writes_is_the_calls_own_error(held, client):
    client = client.using(fuse=True)  # so that the gather is generated code
    x, op = client.put(X[:9]), client.ops["test.held"]
    with pytest.raises(IndexError):
        client.jit(lambda x, at: op(x)[at])(x, np.array([9]))
    held.gate.value = BROKEN
    with pytest.raises(opyard.Error, match="The server failed"):
        client.jit(lambda x: x.__iadd__(op(x)))(x)
    assert x.tolist() == X[:9].tolist()


def test_a_write_that_ends_behind_its_reply_is_seen_by_the_next_call(held, client):
    nodes = [
        {"name": "w", "op": "input"},
        {"name": "more", "op": "add", "args": [ref("w"), 1]},
        {"name": "slowly", "op": "test.brief", "args": [ref("more")]},
        {"name": "write", "op": "assign", "args": [ref("w"), ref("slowly")]},
    ]
    w = client.put(X[:9])
    with open_door("stream", held.url) as door:
        route = f"POST /v1/graphs/{door('POST /v1/graphs', nodes=nodes)['id']}/run"
        grow = functools.partial(door, route, args=[{"id": w.id}], options={"wait": False})
        with held.shut() as later:
            grow()
            read = later(lambda: (w * 2).tolist())
            assert not wait([read], timeout=0.05).done
        assert read.result() == ((X[:9] + 1) * 2).tolist()
        for _ in range(20):
            grow()
    assert w.tolist() == (X[:9] + 21).tolist()


def test_no_more_calls_of_a_plan_run_unattended_than_there_are_cores(held, client):
    x, queue = client.put(X[:9]), held.engine.hardware.cpu.queue
    with held.shut() as later:
        results = [client.ops["test.held"](x) for _ in range(2)]
        third = later(client.ops["test.held"], x)
        eventually(lambda: queue.waiting == 1)
        assert not third.done()
    for each in (*results, third.result()):
        assert each.tolist() == X[:9].tolist()


def test_a_write_waits_only_for_the_unattended_calls_that_read_its_array(held, client):
    read, other = client.put(X[:20_000]), client.put(X[:20_000])
    with held.shut() as later:
        y = client.ops["test.held"](read)
        other[5] = -1
        assert other[4:7].tolist() == [4, -1, 6]
        write = later(lambda: read.__setitem__(5, -1) or read.wait())
        assert not wait([write], timeout=0.05).done
    write.result()
    assert (y.tolist(), read[4:7].tolist()) == (X[:20_000].tolist(), [4, -1, 6])


def test_the_quota_counts_a_pending_result_and_waits_for_a_freed_input(held, client):
    x, quota = client.put(X), held.engine.hardware.cpu.quota
    before = quota.used
    with held.shut() as later:
        y = client.ops["test.held"](x)
        assert quota.used == before + X.nbytes
        x.free()
        another = later(client.put, X)
    np.testing.assert_array_equal(y.numpy(), X)
    with refused(429, "quota"):
        client.ops["test.held"](another.result())


def test_a_pending_result_may_be_freed_and_its_lease_may_end(held):
    device = held.engine.hardware.cpu
    before = device.quota.used, device.pool.used
    for ending in ("free", "close"):
        with opyard.connect(held.url) as client, held.shut():
            y = client.ops["test.held"](client.put(X))
            y.free() if ending == "free" else client.close()
        device.queue.settle()
    eventually(lambda: device.quota.used <= before[0] and device.pool.used <= before[1])


def test_a_call_on_the_result_of_a_long_product_reads_it_whole(yard):
    a = np.random.default_rng(0).integers(-3, 4, (2048, 1024)).astype(np.float32)
    left, right = yard.put(a), yard.put(a.T)
    chained = (left @ right)[:5] + 1
    np.testing.assert_array_equal(chained.numpy(), a[:5] @ a.T + 1)
