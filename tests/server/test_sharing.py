"""Calls run on the CPU at the same time, and each gets what it would have alone."""

import contextlib
import ctypes
import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import opyard
from opyard_service.codegen.scalars import headers
from opyard_service.devices.cpu.blas_threads import blas_threads, is_serial
from opyard_service.devices.queue.call_context import CallContext
from opyard_service.registry.declarations import Library, planner
from opyard_service.registry.launch import Launch, Native, Site
from opyard_service.registry.op import Call
from support.metrics import Scrape
from support.ops_ways import OPS
from support.servers import ServerProcess, server_thread
from support.waiting import PATIENCE, eventually

pytestmark = pytest.mark.cpu

CORES, MIB = 2, 2**20
LIMIT = 64 * MIB
X = np.arange(8.0)
DEFAULTS = {"svd": {"full_matrices": False}, "qr": {"mode": "reduced"}}
HELD = """
#include <unistd.h>
static int hold(char *const *data, const int64_t *params, int64_t task, int thread) {
  __atomic_fetch_add((int *)params[0], 1, __ATOMIC_SEQ_CST);
  while (!*(volatile int *)params[1]) usleep(1000);
  ((double *)data[1])[task] = ((double *)data[0])[task];
  return 0;
}
int kernel(char *const *data, const int64_t *params, Scheduler *scheduler) {
  return scheduler->share(scheduler, hold, data, params, 8);
}
"""


def blas_count():
    found = threadpoolctl.ThreadpoolController().select(user_api="blas").info()
    return max(each["num_threads"] for each in found)


class Held:
    """Its ops copy their input once the test lets them. `test.native` does so in eight tasks, and
    `test.lapack` claims to be a long factoring."""

    def __init__(self):
        self.inside, self.is_open, self.library = ctypes.c_int(), ctypes.c_int(), Library()
        self.counts, self.open, self._counting = [], threading.Event(), threading.Lock()

        def same(x: opyard.Spec) -> opyard.Spec:
            return opyard.Spec.of(x)

        def hold(xp, x, *, out):
            with self._counting:
                self.inside.value += 1
            assert self.open.wait(PATIENCE)
            out[...] = x

        def noting(xp, x, *, out):
            self.counts.append(blas_count())
            hold(xp, x, out=out)

        self.library.op("test.python")(same).reference(hold)
        self.library.op("test.blas")(same).reference(noting)
        self.library.op("test.lapack", blas_work=lambda _: 2**30)(same).reference(noting)
        self.library.op("test.native")(same)

        @planner(self.library, "test.native", device="cpu")
        def native(site: Site) -> Launch:
            params = (ctypes.addressof(self.inside), ctypes.addressof(self.is_open))
            source = headers("cpu.h", "scheduler.h") + HELD
            return Launch(Native(source, "kernel", params, work=10**9, threads=CORES))

    @contextlib.contextmanager
    def shut(self):
        """Gives a way to make calls that will be held."""
        self.inside.value = self.is_open.value = 0
        self.open.clear()
        self.counts.clear()
        with ThreadPoolExecutor(8) as threads:
            try:
                yield threads.submit
            finally:
                self.is_open.value = 1
                self.open.set()

    def wait_for(self, threads):
        eventually(lambda: self.inside.value >= threads)


@pytest.fixture(scope="module")
def held(data_dir):
    held = Held()
    with server_thread(data_dir, held.library, threads=CORES, memory_limit=LIMIT) as served:
        held.url, held.queue = served[0], served[1].hardware.cpu.queue
        yield held


@pytest.fixture(scope="module")
def client(held):
    with opyard.connect(held.url, retry_seconds=0) as client:
        yield client.using(fuse=False, batch=False)


@pytest.mark.parametrize("op", ["test.native", "test.python"])
def test_short_calls_go_by_while_every_core_has_a_long_one(held, client, op):
    table = client.put(np.zeros((9, 8)))
    with held.shut() as later:
        long = [later(client.ops[op], X + at) for at in range(CORES + 1)]
        eventually(lambda: (held.queue.running, held.queue.waiting) == (CORES, 1))
        held.wait_for(CORES)
        assert Scrape(held.url)("running_calls", device="cpu") == CORES
        assert_array_equal(client.using(batch=True).ops.add(X, X), X + X)
        table[3] = X
        assert_array_equal(table.numpy()[3], X)
        assert not any(each.done() for each in long)
    assert_array_equal([each.result() for each in long], X + np.arange(CORES + 1)[:, None])


def test_a_core_that_one_call_frees_joins_the_kernel_of_another(held, client):
    with held.shut() as later:
        first = later(client.ops["test.python"], X)
        held.wait_for(1)
        second = later(client.ops["test.native"], X)
        held.wait_for(2)
        assert held.inside.value == 2
        held.open.set()
        first.result()
        held.wait_for(3)
    assert_array_equal(second.result(), X)


def test_a_call_that_finds_the_memory_taken_waits_for_it_and_writes_once(held, client):
    def hoard(x):
        return client.ops["test.python"](np.broadcast_to(x[:1], (LIMIT * 3 // 80,)) + 1).max()

    def count(table, x):
        table[0] += 1
        return np.argsort(np.broadcast_to(x[:1], (LIMIT * 3 // 200,)) + table[0, 0])[-1]

    table, counting = client.put(np.zeros((9, 8))), client.jit(count, out="numpy")
    alone = counting(table, X)
    with held.shut() as later:
        first = later(client.jit(hoard), X)
        held.wait_for(1)
        second = later(counting, table, X)
        eventually(lambda: held.queue.waiting or second.done())
        assert not second.done()
        assert_array_equal(client.ops.add(X, X), X + X)
    assert (first.result(), second.result()) == (1, alone)
    assert_array_equal(table.numpy()[:2], [[2] * 8, [0] * 8])


def test_a_step_never_sees_the_blas_threads_of_another(held, client):
    matrix, small = np.eye(200), np.eye(8) * 2
    with held.shut() as later:
        calls = [later(client.ops["test.lapack"], matrix)]
        held.wait_for(1)
        with pytest.raises(opyard.Timeout):
            client.using(timeout=0.05).ops.inv(matrix)
        calls.append(later(client.ops["test.blas"], matrix))
        assert_array_equal(client.ops.inv(small), small / 4)
        assert_array_equal(client.ops.matmul(np.eye(64), np.eye(64)), np.eye(64))
        assert held.counts == [CORES]
    assert_array_equal([each.result() for each in calls], [matrix] * 2)
    assert (held.counts, blas_count()) == ([CORES, 1], 1)


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex128"])
def test_blas_gives_the_same_bits_at_any_count_in_the_steps_that_do_not_wait(dtype):
    square, tall, rng = (22, 22), (128, 4), np.random.default_rng(0)
    calls = [(name, square) for name in ("inv", "det", "eigh", "eig", "svd", "qr")]
    calls += [("svd", tall), ("qr", tall), ("solve", square, square), ("matmul", square, square)]
    if dtype != "complex128":
        calls += [("matmul", (64, 64), (64, 64)), ("matmul", (8192,), (8192,))]
        calls += [("matmul", (512, 512), (512,)), ("matmul", (8192,), (8192, 32))]
    for name, *shapes in calls:
        arrays = [rng.standard_normal(shape).astype(dtype) for shape in shapes]
        assert is_serial(Call(OPS[name], list(map(opyard.Spec.of, arrays)), DEFAULTS.get(name, {})))
        alone = (function := getattr(np.linalg, name))(*arrays)
        with blas_threads(CORES, CallContext()):
            assert_equal(function(*arrays), alone)


def layer(x, w):
    h = np.tanh(x @ w)
    return h / np.exp(h).sum(axis=-1, keepdims=True), h.sum(axis=0)


def triangular(x, w):
    y = x[0, :40] * 0
    for i in range(40):
        y[i] = x[0, i] - w[i, :i] @ y[:i]
    return (y,)


def positives(x, w):
    return (np.sort(x[x > 0]),)


def solved(x, w):
    return (
        np.linalg.solve(w[: 4 * len(x), : 4 * len(x)] + 9 * np.eye(4 * len(x)), w[0, : 4 * len(x)]),
    )


@pytest.mark.heavy
def test_many_calls_at_once_give_the_bits_of_lone_ones(data_dir):
    """They share plans and weights, reply early or not, and write to arrays of their own and to one
    of them all. The largest system gets BLAS's threads, and the others must not."""
    rng, callers, rounds = np.random.default_rng(0), 12, 25
    w = rng.standard_normal((512, 512)) / 32
    xs = [rng.standard_normal((rows, 512)) for rows in (3, 40, 41, 128)]
    with (
        ServerProcess(data_dir, "--threads", CORES) as server,
        opyard.connect(server.url) as yard,
    ):
        yard = yard.using(batch=False)
        functions = {f: yard.jit(f) for f in (layer, triangular, positives, solved)}
        weights, totals = yard.put(w), yard.put(np.zeros((2, 64)))

        @yard.jit
        def step(cache, totals, at, x):
            cache[at] = np.tanh(x[0] @ weights)
            totals[0] += 1
            totals[1] -= 1

        def call(function, at, weights=weights):
            return [each.numpy() for each in functions[function](yard.put(xs[at]), weights)]

        cases = [(function, at) for function in functions for at in range(len(xs))]
        lone = {case: call(*case) for case in cases}
        for (function, at), results in lone.items():
            for found, wanted in zip(results, function(xs[at], w), strict=True):
                assert_allclose(found, wanted, atol=1e-10)

        def decode(meanwhile):
            cache = yard.put(np.zeros((rounds, 512)))
            for at in range(rounds):
                step(cache, totals, at, xs[1][at : at + 1])
                meanwhile()
            return cache.numpy()

        def check(rng, weights):
            case = cases[rng.integers(len(cases))]
            for found, wanted in zip(call(*case, weights), lone[case], strict=True):
                assert_array_equal(found, wanted)
            assert not totals.numpy().sum()

        decoded, unpacked = decode(lambda: None), yard.put(w)
        assert_allclose(decoded, np.tanh(xs[1][:rounds] @ w), atol=1e-10)
        checks = [functools.partial(check, each, unpacked) for each in rng.spawn(callers)]
        with ThreadPoolExecutor(callers) as pool:
            assert_array_equal(list(pool.map(decode, checks)), [decoded] * callers)
        assert_array_equal(totals.numpy()[0], (callers + 1) * rounds)
