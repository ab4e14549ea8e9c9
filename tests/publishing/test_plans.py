"""A registry write drops the plans that read what it changed, and no others."""

import contextlib
import gc
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opyard
from opyard_service.devices.queue.call_context import CallContext
from opyard_service.registry.declarations import Kernel
from opyard_service.registry.launch import Launch
from opyard_service.runtime.bounds import Bounds
from server.doors import array_of, graph_of, memory, open_door, ref
from support.metrics import growth
from support.native import DOUBLE, F32, each, new_op, publish
from support.servers import server_thread
from support.waiting import eventually

X = np.arange(8, dtype=np.float32)
VECTOR = f"{F32} and x.shape == (8,)"
NEGATE = each("y[i] = -x[i]")


@pytest.fixture(scope="module")
def served(data_dir):
    bounds = Bounds(running_calls=1)  # so that a test can make calls queue
    with server_thread(data_dir, allow_native_kernels=True, no_auth=True, bounds=bounds) as served:
        yield served


@pytest.fixture(scope="module")
def client(served):
    with opyard.connect(served[0]) as client:
        yield client


@pytest.fixture(scope="module")
def door(served):
    with open_door("stream", served[0]) as door:
        yield door


def path_of(door, op):
    """Of a graph that calls the op by this name, whatever that comes to mean."""
    return f"POST /v1/graphs/{door('POST /v1/graphs', nodes=graph_of(op, ref('x')))['id']}"


def kernels_in(reply):
    return [(step["kernel"], step.get("kernel_version")) for step in reply["steps"]]


def run(door, path, x=X, **options):
    """The result, and the kernels that gave it."""
    reply = door(f"{path}/run", args=[x], options={"profile": True, **options})
    return array_of(reply["outputs"][0]), kernels_in(reply)


def test_unrelated_writes_drop_no_plan(client, door):
    callee, other = new_op(client), new_op(client)
    caller = new_op(client, lambda x: client.ops[callee](x) - 1)
    paths = {"negative": -X, f"{callee}@1": 2 * X, caller: 2 * X - 1}
    paths = {path_of(door, op): expected for op, expected in paths.items()}
    for path in paths:
        run(door, path)
    for write in (
        lambda: new_op(client),
        lambda: client.register_op(other, lambda x: x * 3, replace=True),
        lambda: client.rollback(other),
        lambda: publish(client, other, DOUBLE, VECTOR),
        lambda: client.disable_kernel(other, "mine"),
        lambda: client.remove_op(other),
        lambda: client.register_op(callee, lambda x: x * 5, replace=True),
        lambda: door("POST /v1/tokens", name="ann", scopes=["run"]),
        lambda: client.put(X, name="test.stored"),
        lambda: client.delete("test.stored"),
    ):
        write()
        grown = growth(client.url)
        for path, expected in paths.items():
            assert_array_equal(run(door, path)[0], expected)
        assert grown("plannings_total") == 0


def test_a_new_version_leaves_the_plans_of_an_old_one_that_has_a_kernel(client, door):
    publish(client, op := new_op(client), DOUBLE, VECTOR)
    assert run(door, path := path_of(door, f"{op}@1"))[1] == [("mine", 1)]
    with pytest.warns(UserWarning, match="not carried over"):
        client.register_op(op, lambda x: x * 5, replace=True)
    grown = growth(client.url)
    assert run(door, path)[1] == [("mine", 1)]
    assert grown("plannings_total") == 0


def test_the_first_kernel_of_an_op_inside_an_expansion_is_seen(client, door):
    inner = new_op(client)
    middle = new_op(client, lambda x: client.ops[inner](x))
    path = path_of(door, new_op(client, lambda x: client.ops[middle](x)))
    without = run(door, path)[1]
    publish(client, inner, DOUBLE, VECTOR)
    assert run(door, path)[1] == [("mine", 1)] != without
    client.remove_kernel(inner, "mine")
    assert run(door, path)[1] == without


def test_a_removed_op_gives_back_its_weights_and_old_snapshots_go(client, door, served):
    weights, registry = np.ones(2**16, np.float32), served[1].registry
    with opyard.connect(client.url) as author:  # whose own copy of the weights goes with it
        op = new_op(author, lambda x: (x[0] + weights).max())
    run(door, kept := path_of(door, "abs"))
    run(door, path_of(door, op))
    old = [weakref.ref(registry.snapshot), weakref.ref(registry.snapshot.ops[op])]
    resident, grown = memory(door)["resident"], growth(client.url)
    client.remove_op(op)
    assert memory(door)["resident"] <= resident - weights.nbytes
    gc.collect()
    assert [each() for each in old] == [None, None]
    run(door, kept)
    assert grown("plannings_total") == 0


def test_a_kernel_for_an_op_that_a_pattern_could_give_is_seen(client, served):
    def ran():
        with client.profile() as steps:
            assert_allclose(spelled_out(q, q, q), q)
        return [step.kernel for step in steps]

    def build(site):
        return Launch(lambda q, k, v, mask, out: out.fill(1))

    q, registry = np.ones((2, 4), np.float32), served[1].registry
    spelled_out = client.jit(lambda q, k, v: client.ops.softmax(q @ k.mT) @ v)
    without = ran()
    kernel = Kernel(op="attention", origin="", name="ones", device="cpu", build=build, priority=50)
    registry.exchange([], [kernel])
    assert "ones" in ran() and "ones" not in without
    registry.exchange([kernel], [])
    assert ran() == without


def test_a_kernel_that_only_a_merged_plan_can_use_is_seen(client, door, served):
    def merged(count):
        with ThreadPoolExecutor(count) as threads, queue.turn(CallContext()):
            replies = threads.map(call, range(count))
            eventually(lambda: queue.waiting == count)
        return {(s["kernel"], s["batch_size"]) for reply in replies for s in reply["steps"]}

    def call(_):
        with open_door("stream", client.url) as own:
            return own(f"{path}/run", args=[X], options={"profile": True})

    op, queue = new_op(client), served[1].hardware.cpu.queue
    publish(client, "negative", NEGATE, f"{F32} and x.shape == (32,)")
    client.disable_kernel("negative", "mine")
    path = path_of(door, "negative")
    assert merged(2) == {("numpy", 2)}
    client.remove_op(op)
    assert merged(4) == {("numpy", 4)}
    client.enable_kernel("negative", "mine")
    assert merged(4) == {("mine", 4)}
    client.remove_kernel("negative", "mine")
    assert merged(4) == {("numpy", 4)}


class Model:
    """What some ops should compute after each write, and graphs that call them."""

    def __init__(self, client, door, seed):
        self.client, self.door, self.rng = client, door, random.Random(seed)
        self.names = [f"test.random{seed}_{at}" for at in range(3)]
        self.factors = {}
        """Each op multiplies by one. They are by name and version, and None is the current one."""
        self.paths = {name: path_of(door, name) for name in self.names}

    def write(self):
        name, client = self.rng.choice(self.names), self.client
        versions = [version for known, version in self.factors if known == name and version]
        with contextlib.suppress(opyard.Rejected, opyard.NotFound):  # such as an op that is in use
            match self.rng.choice(["register"] * 3 + ["rollback", "remove", "kernel", "kernel"]):
                case "register":
                    self._register(name)
                case "rollback" if versions:
                    client.rollback(name, to=(version := self.rng.choice(versions)))
                    self.factors[name, None] = self.factors[name, version]
                case "remove":
                    client.remove_op(name)
                    self.factors = {k: v for k, v in self.factors.items() if k[0] != name}
                case "kernel":
                    switch = self.rng.choice([client.enable_kernel, client.disable_kernel])
                    switch(self.rng.choice(["negative", "test.twice"]), "mine")

    def _register(self, name):
        callees = {"negative": -1, "test.twice": 2, "positive": 1}
        callees |= {n: f for (n, version), f in self.factors.items() if not version and n < name}
        callee, factor = self.rng.choice(sorted(callees)), self.rng.randint(2, 9)
        op = self.client.ops[callee]
        self.client.register_op(name, lambda x: op(x) * factor, replace=True)
        version = self.door(f"GET /v1/ops/{name}")["version"]
        self.factors[name, None] = self.factors[name, version] = callees[callee] * factor
        self.paths.setdefault(f"{name}@{version}", path_of(self.door, f"{name}@{version}"))

    def check(self, spelled):
        name, _, version = spelled.partition("@")
        path, factor = self.paths[spelled], self.factors.get((name, int(version or 0) or None))
        if factor is None:
            with pytest.raises(opyard.NotFound):
                run(self.door, path)
            return []
        result, kernels = run(self.door, path)
        assert_array_equal(result, X * factor)
        assert kernels == kernels_in(self.door(f"{path}/explain", args=[X]))  # which has no cache
        return kernels


@pytest.fixture(scope="module")
def switches(client):
    client.register_op("test.twice", lambda x: x + x)
    publish(client, "test.twice", DOUBLE, VECTOR)
    publish(client, "negative", NEGATE, VECTOR)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_after_random_writes_a_call_runs_as_a_cold_planner_would(client, door, switches, seed):
    model, kernels, grown = Model(client, door, seed), set(), growth(client.url)
    for _ in range(40):
        model.write()
        for spelled in model.rng.sample(sorted(model.paths), min(len(model.paths), 8)):
            kernels.update(model.check(spelled))
    assert "mine" in dict(kernels)
    assert grown("cache_hits_total", cache="plans") > grown("plannings_total", outcome="made") > 10


@pytest.mark.slow
def test_no_call_gets_an_older_version_than_was_there_when_it_began(client, door):
    def call_until_done(seed):
        rng = random.Random(seed)
        with open_door("stream", client.url) as own:
            while (least := written[-1]) < last:
                x = np.zeros(rng.randint(1, 4), np.float32)
                assert run(own, path, x, fuse=False)[0][0] >= least

    def adding(number):
        return lambda x: x + number

    written, last = [0], 60
    path = path_of(door, op := new_op(client, adding(0)))
    with ThreadPoolExecutor(4) as threads:
        calls = threads.map(call_until_done, range(4))
        try:
            for number in range(1, last):
                client.register_op(op, adding(number), replace=True)
                written.append(number)
        finally:
            written.append(last)
    list(calls)
