"""Each bound, by its flag, just past its edge."""

import contextlib
import itertools
import os
import pathlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opyard
from server.doors import graph_of, open_door, ref, refused, run, tensor
from support.metrics import Scrape, growth
from support.native import DOUBLE, SMALL, c_kernel, new_op
from support.servers import ServerProcess
from support.waiting import eventually

pytestmark = pytest.mark.heavy

BOUNDS = {
    "compiles": 1,
    "compiling_calls": 2,
    "loaded_kernels": 2,
    "disk_cache_bytes": 60_000,
    "resident_arrays": 12,
    "token_resident_bytes": 1000,
    "remembered_answers": 8,
}
COMPILER = """#!/bin/sh
touch "$0.began.$$"
while [ -e "$0.shut" ]; do sleep 0.02; done
exec cc "$@"
"""
X = np.arange(2**16, dtype=np.float32)

_numbers = itertools.count(1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("bounds")


@pytest.fixture(scope="module")
def tight(folder):
    (folder / "cc").write_text(COMPILER)
    (folder / "cc").chmod(0o700)
    flags = [f"--max-{name.replace('_', '-')}={value}" for name, value in BOUNDS.items()]
    flags += ["--threads=2", "--allow-native-kernels", "--no-auth"]
    with ServerProcess(folder, *flags, env={"CC": str(folder / "cc")}) as server:
        yield server


@pytest.fixture
def client(tight):
    with opyard.connect(tight.url, retry_seconds=0) as client:
        yield client


@pytest.fixture
def door(tight, way):
    with open_door(way, tight.url) as door:
        yield door
        for each in door("GET /v1/tensors")["tensors"]:
            door(f"DELETE /v1/tensors/{each['id']}")


@contextlib.contextmanager
def compiler_held(folder):
    """Gives threads, and a way to count the compiles that have begun."""
    for mark in folder.glob("cc.began.*"):
        mark.unlink()
    (folder / "cc.shut").touch()
    with ThreadPoolExecutor() as threads:
        try:
            yield threads, lambda: len(list(folder.glob("cc.began.*")))
        finally:
            (folder / "cc.shut").unlink()


def new_kernel():
    """A function that no kernel so far computes."""
    length = next(_numbers)

    def function(x):
        for _ in range(length):
            x = abs(x - 3)
        return x

    return function


def put(door, nbytes, **body):
    return door("POST /v1/tensors", **tensor("int8", [0] * nbytes), **body)


def test_the_server_lists_them(door):
    assert BOUNDS.items() <= door("GET /v1/server")["limits"].items()


def test_compiles_wait_their_turn_and_too_many_calls_are_refused(tight, client, folder):
    functions = [new_kernel() for _ in range(2)]
    assert client.ops.add(1, 2) == 3
    with compiler_held(folder) as (threads, begun):
        calls = [threads.submit(client.jit(each), X) for each in functions]
        eventually(lambda: begun() and Scrape(tight.url)("compiling_calls") == 2)
        with refused(429, "--max-compiling-calls", opyard.LimitExceeded):
            client.jit(lambda x: x * x + 1)(X)
        assert client.ops.add(1, 2) == 3
        assert (begun(), Scrape(tight.url)("running_compiles")) == (1, 1)
    for function, call in zip(functions, calls, strict=True):
        assert_array_equal(call.result(), function(X))


def test_a_call_may_give_up_on_a_compile_which_the_next_one_shares(tight, client, folder):
    function, grown = new_kernel(), growth(tight.url)
    with compiler_held(folder) as (threads, begun):
        with pytest.raises(opyard.Timeout):
            client.using(timeout=0.5).jit(function)(X)
        eventually(lambda: Scrape(tight.url)("compiling_calls") == 0)
        again = threads.submit(client.jit(function), X)
        eventually(lambda: begun() and Scrape(tight.url)("compiling_calls") == 1)
    assert_array_equal(again.result(), function(X))
    assert grown("compiles_total") == 1


def test_kernels_that_wait_to_be_verified_are_bounded(client, folder):
    def register(name):
        return client.register_kernel(op, name, c_kernel(DOUBLE), when=f"{SMALL} and ndim == 1")

    op = new_op(client)
    with compiler_held(folder) as (threads, begun):
        first = threads.submit(register, "first")
        eventually(begun)
        others = [threads.submit(register, name) for name in "abc"]
        eventually(lambda: any(each.done() for each in others))
    errors = [error for each in (first, *others) if (error := each.exception())]
    assert [(error.status, "verification" in str(error)) for error in errors] == [(429, True)]


def test_old_kernels_leave_memory_and_disk_and_come_back(tight, client, folder):
    def mapped():
        lines = pathlib.Path(f"/proc/{tight.process.pid}/maps").read_text().splitlines()
        return {line.split()[5] for line in lines if f"{folder}/kernels/" in line}

    functions = [new_kernel() for _ in range(5)]
    for function in functions:
        assert_array_equal(client.jit(function)(X), function(X))
        sizes = [each.stat().st_size for each in os.scandir(folder / "kernels")]
        assert 0 < sum(sizes) <= BOUNDS["disk_cache_bytes"]
    assert Scrape(tight.url)("loaded_kernels") == 2
    assert len(mapped()) == 3  # with the launcher
    grown = growth(tight.url)
    assert_array_equal(client.jit(functions[2])(X), functions[2](X))
    assert (grown("compiles_total"), grown("cache_hits_total", cache="disk")) == (0, 1)
    assert_array_equal(client.jit(functions[0])(X), functions[0](X))
    assert grown("compiles_total") == 1


def test_a_token_stops_at_its_edge_and_leaves_room_for_others(tight, door, way):
    large, _ = put(door, 999), put(door, 1)
    for keep in (
        lambda: put(door, 1),
        lambda: run(door, "negative", {"id": large["id"]}, options={"keep": True}),
    ):
        with refused(429, "--max-token-resident-bytes", opyard.LimitExceeded):
            keep()
    with refused(413, "--max-token-resident-bytes", opyard.LimitExceeded):
        put(door, 1001)
    with open_door("json", tight.url) as plain:
        response = plain.client.post("/v1/tensors", json=tensor("int8", [0]))
    assert (response.status_code, response.headers["Retry-After"]) == (429, "1")

    token = door("POST /v1/tokens", name=f"ann-{way}", scopes=["run"])["token"]
    with open_door(way, tight.url, {"Authorization": f"Bearer {token}"}) as ann:
        put(ann, 1000)
    door(f"DELETE /v1/tensors/{large['id']}")
    put(door, 999)


def test_a_view_counts_once_and_a_write_needs_no_room_of_its_token(tight, client):
    def increment(w):
        w += 1

    w = client.put(np.zeros(1000, np.int8))
    view = client.ops.reshape(w, (10, 100))
    assert (view.id != w.id, Scrape(tight.url)("token_resident_bytes")) == (True, 1000)
    view.free()
    client.jit(increment)(w)
    assert w.tolist() == [1] * 1000


def test_a_write_whose_results_have_no_room_is_not_made(client):
    w = client.put(np.zeros(600, np.int8))
    with refused(429, "--max-token-resident-bytes", opyard.LimitExceeded):
        client.jit(lambda w: w.__iadd__(1) * 2)(w)
    assert not w.numpy().any()


def test_the_number_of_arrays_stops_at_its_edge(door):
    for _ in range(BOUNDS["resident_arrays"]):
        put(door, 1)
    with refused(429, "--max-resident-arrays", opyard.LimitExceeded):
        put(door, 1)


@pytest.mark.parametrize("id_of", [int, str])
def test_a_forgotten_write_is_refused_and_no_client_forgets_for_another(door, way, id_of):
    def increment(lease, number):
        lease = f"{lease} {way} {id_of}"
        return door(route, args=[w], lease=lease, request_id=id_of(number))["outputs"][0]["data"]

    nodes = graph_of("add", ref("x"), 1)
    nodes.append({"name": "write", "op": "assign", "args": [ref("x"), ref("call")]})
    route = f"POST /v1/graphs/{door('POST /v1/graphs', nodes=nodes)['id']}/run"
    w = {"id": put(door, 1)["id"]}
    assert list(increment("quiet", 0)) == [1]
    for number in range(20):
        increment("busy", number)
    assert (list(increment("quiet", 0)), list(increment("busy", 19))) == ([1], [21])
    with refused(409, "has had its effect", opyard.AlreadyExists):
        increment("busy", 0)
    assert list(door(f"GET /v1/tensors/{w['id']}")["data"]) == [21]
