"""Resident memory: leases, the quota, shared storage and repeated requests."""

import gc
import queue
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opyard
from opyard_service.devices.queue.call_context import CallContext
from opyard_service.devices.queue.device_queue import DeviceQueue
from opyard_service.registry.declarations import Library
from opyard_service.runtime.bounds import Bounds
from opyard_service.runtime.idempotency import IdempotencyCache
from opyard_service.runtime.residents import Residents
from opyard_service.runtime.writes import Writes
from server.doors import array_of, memory, open_door, refused, run
from support.servers import server_thread
from support.waiting import eventually

MIB = 2**20
QUOTA = 4 * MIB
KEEP = {"keep": True}
WEIGHTS = np.arange(512 * 512, dtype="float32").reshape(512, 512) % 7  # one MiB
ROWS = np.ones((64, 512), "float32")

EXTRA = Library()


@EXTRA.op("test.broken", reference_kernel=lambda xp, x, *, out: 1 / 0)
def broken(x: opyard.Spec) -> opyard.Spec:
    return x


@EXTRA.op("test.picky")
def picky(x: opyard.Spec) -> opyard.Spec:
    return x


@picky.reference
def refuse(xp, x, *, out):
    raise opyard.InvalidCall("A value is wrong.")


@pytest.fixture(scope="module")
def served(data_dir):
    with server_thread(data_dir, EXTRA, resident_quota=QUOTA) as (url, _):
        yield url


@pytest.fixture
def stream(served):
    """An idle server collects no cycles, so memory must come back without that."""
    gc.disable()
    with open_door("stream", served) as door:
        try:
            yield door
            for each in door("GET /v1/tensors")["tensors"]:
                free(door, each)
            eventually(lambda: (memory(door)["resident"], memory(door)["used"]) == (0, 0))
        finally:
            gc.enable()
            gc.collect()


def put(door, array, **body):
    return door("POST /v1/tensors", data=array, **body)


def free(door, tensor):
    door(f"DELETE /v1/tensors/{tensor['id']}")


def ids(door):
    return {each["id"] for each in door("GET /v1/tensors")["tensors"]}


def resident(door):
    return memory(door)["resident"]


@pytest.mark.slow
def test_a_killed_clients_memory_returns_and_a_live_ones_stays(data_dir):
    script = "import sys, numpy, opyard; x = opyard.connect(sys.argv[1]).put(numpy.ones(2**17))"
    with (
        server_thread(data_dir, lease_seconds=2) as (url, engine),
        opyard.connect(url) as yard,
    ):
        mine = yard.put(np.ones(1))
        command = [sys.executable, "-c", f"{script}; print(flush=True); input()", url]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
            child.stdout.readline()
            held = engine.hardware.cpu.quota.used
            child.kill()
        assert held == MIB + 8
        eventually(
            lambda: (engine.hardware.cpu.quota.used, engine.hardware.cpu.pool.used) == (8, 0)
        )
        assert mine.numpy() == 1


def test_a_tensor_goes_when_its_ttl_passes(stream):
    lasting, brief = put(stream, [1]), put(stream, WEIGHTS, ttl=0.01)
    eventually(lambda: ids(stream) == {lasting["id"]})
    with refused(404, "lease ended", opyard.ArrayLost):
        run(stream, "negative", brief)


def test_ending_a_lease_frees_only_its_tensors(stream):
    put(stream, [1], lease="mine")
    run(stream, "add", 1, 2, options=KEEP, lease="mine")
    theirs = put(stream, [1], lease="theirs")
    stream("DELETE /v1/leases/mine")
    assert ids(stream) == {theirs["id"]}


def test_the_quota_stops_at_its_edge(stream):
    big = put(stream, np.zeros(QUOTA - 1, "int8"))
    put(stream, np.zeros(1, "int8"))
    with refused(429, "quota", opyard.LimitExceeded):
        put(stream, np.zeros(1, "int8"))
    with refused(429, "quota", opyard.LimitExceeded):
        run(stream, "negative", big, options=KEEP)
    assert run(stream, "negative", big)["shape"] == [QUOTA - 1]
    put(stream, WEIGHTS, free=[big["id"]])
    assert resident(stream) == MIB + 1


def test_views_share_their_storage_and_keep_it_alive(stream):
    whole = put(stream, np.tile(WEIGHTS, (4, 1)))  # all of the quota
    turned = run(stream, "permute_dims", whole, [1, 0], options=KEEP)
    halves = stream("POST /v1/ops/split/run", args=[turned, 2], options=KEEP)["outputs"]
    for each in (whole, turned, halves[0]):
        free(stream, each)
        assert resident(stream) == QUOTA
    last = stream(f"GET /v1/tensors/{halves[1]['id']}")
    assert_array_equal(array_of(last), np.tile(WEIGHTS, (4, 1)).T[256:])
    free(stream, halves[1])
    assert resident(stream) == 0


def multiply(door, weights, rows=ROWS):
    product = run(door, "matmul", rows, weights, options={"kernel": "packed"})
    assert_array_equal(array_of(product), rows @ WEIGHTS)


def test_packed_weights_count_once_and_go_with_their_array(stream):
    weights = put(stream, WEIGHTS)
    for rows in (ROWS, ROWS[:32]):
        multiply(stream, weights, rows)
        assert resident(stream) == 2 * MIB
    free(stream, weights)
    assert resident(stream) == 0


def test_packed_weights_give_way_to_arrays(stream):
    weights = put(stream, WEIGHTS)
    multiply(stream, weights)
    filler = put(stream, np.zeros(3 * MIB, "int8"))
    multiply(stream, weights)
    assert resident(stream) == QUOTA
    free(stream, filler)
    multiply(stream, weights)
    assert resident(stream) == 2 * MIB


@pytest.mark.parametrize(
    ("op", "others", "options"),
    [
        ("add", [[1, 2]], {}),
        ("take", [[2**30], 0], {}),
        ("take", [[2**30], 0], {"kernel": "reference"}),
        ("test.broken", [], {}),
        ("test.picky", [], {}),
        ("negative", [], {"device": "cuda"}),
        ("concat", [], KEEP),
    ],
)
def test_a_failed_call_holds_no_memory(served, stream, way, op, others, options):
    weights = put(stream, WEIGHTS)
    first = [weights] * 5 if op == "concat" else weights
    with open_door(way, served) as door, pytest.raises(opyard.Error):
        run(door, op, first, *others, options=options)
    free(stream, weights)
    eventually(lambda: resident(stream) == 0)


def test_a_repeated_request_has_one_effect_through_either_door(served, stream):
    with open_door("json", served) as other:
        for send in (
            lambda door, **key: put(door, [1], **key),
            lambda door, **key: run(door, "add", 1, 2, options=KEEP, **key),
        ):
            before = len(ids(stream))
            first = send(stream, lease="a", request_id=1)
            assert send(stream, lease="a", request_id=1) == first
            assert send(other, lease="a", request_id=1) == first
            assert len(ids(stream)) == before + 1
            send(stream, lease="a", request_id=2)
            send(stream, lease="b", request_id=1)
            assert len(ids(stream)) == before + 3


def test_a_failed_request_may_be_repeated(stream):
    filler = put(stream, np.zeros(QUOTA, "int8"))
    with refused(429, "quota"):
        put(stream, [1], request_id="again")
    free(stream, filler)
    assert {put(stream, [1], request_id="again")["id"]} == ids(stream)


def test_a_writer_of_two_arrays_is_not_passed_by_later_writers_of_one():
    writes, admission = (
        Writes(Residents(60, Bounds()), IdempotencyCache(8)),
        DeviceQueue(8).admission,
    )
    order, waiting = [], queue.SimpleQueue()

    def write(ids):
        with writes.turn(ids, CallContext(has_left=lambda: waiting.put(ids)), admission):
            order.append(ids)

    with ThreadPoolExecutor(2) as threads, writes.turn(["a"], CallContext(), admission):
        for ids in (["a", "b"], ["b"]):
            threads.submit(write, ids)
            assert ids in (waiting.get(timeout=10) for _ in range(20))
    assert order == [["a", "b"], ["b"]]
