"""A call costs what its job needs, and what it leaves behind gives way or goes."""

import msgpack
import numpy as np
import pytest

import opyard
from server.doors import JSON, MSGPACK, Http, memory, open_door, refused
from support.servers import ONE_ARENA, ServerProcess, cap_memory
from support.waiting import PATIENCE

VAST = 2**50


@pytest.fixture(scope="module")
def small(data_dir):
    with (
        ServerProcess(data_dir, "--memory-limit", "100MB", "--threads", 64) as server,
        opyard.connect(server.url, timeout=PATIENCE) as yard,
    ):
        yield yard


def test_the_vast_axes_of_an_empty_tensor_are_not_walked(small):
    wide, stacked = np.empty((0, VAST), np.float32), np.empty((VAST, 0, 1), np.float32)
    assert small.ops.matmul(wide, wide.T).shape == (0, 0)
    assert small.ops.matmul(stacked, np.ones((1, 1), np.float32)).shape == (VAST, 0, 1)
    assert small.ops.take_along_axis(wide.T, np.empty((1, 0), int)).shape == (VAST, 0)
    folded = small.jit(lambda: (small.ops.zeros(wide.shape) @ small.ops.zeros(wide.T.shape)) + 1)
    assert folded().shape == (0, 0)


def test_an_index_is_checked_even_when_the_result_is_empty(small):
    with pytest.raises(IndexError):
        small.ops.take(np.empty((3, 0)), np.array([3]), axis=0)


@pytest.mark.parametrize(
    ("reduce", "dtype", "values", "expected"),
    [
        (None, "float32", [[5], [7]], [7, 7]),
        ("max", "float32", [[3], [0]], [3, 4]),
        ("add", "int64", [[5], [7]], [1 + 12 * (VAST + 1), 4 + 12 * (VAST + 1)]),
        ("add", "bool", [[0], [0]], [True, True]),
        ("multiply", "float64", [[-1], [1]], [-1, -4]),
        ("multiply", "uint8", [[3], [5]], [n * pow(15, VAST + 1, 256) % 256 for n in (1, 4)]),
    ],
)
def test_rows_that_name_no_axis_are_not_walked(small, reduce, dtype, values, expected):
    x, indices = np.array([1, 4], dtype), np.empty((VAST + 1, 2, 0), np.int64)
    result = small.ops.scatter_nd(x, indices, np.array(values, dtype), reduce)
    np.testing.assert_array_equal(result, np.array(expected, dtype), strict=True)
    assert small.ops.scatter_nd(x[:0], indices, 1, reduce).shape == (0,)
    assert small.ops.gather_nd(x[:0], indices).shape == (VAST + 1, 2, 0)


@pytest.mark.slow
@pytest.mark.parametrize("reduce", [None, "add"])
def test_a_scatter_does_not_hold_all_the_places_that_its_operands_broadcast_to(data_dir, reduce):
    x, indices = np.zeros((500, 3, 40)), np.arange(2000).reshape(1, -1, 1) % 3  # 320 MB of places
    values = np.arange(2000.0)[:, None]
    expected = [(np.sum if reduce else np.max)(values[at::3]) for at in range(3)]
    with ServerProcess(data_dir, env=ONE_ARENA) as server, opyard.connect(server.url) as yard:
        yard.ops.scatter_along_axis(x[:1], indices, values, 1, reduce)
        cap_memory(server, 150_000_000)
        result = yard.ops.scatter_along_axis(x, indices, values, 1, reduce)
    np.testing.assert_array_equal(result, x + np.c_[expected])


def test_a_broadcast_is_not_copied_past_the_limit(small):
    repeated = np.broadcast_to(small.put(np.ones(1, np.float32)), (2**28,))
    with pytest.raises(opyard.LimitExceeded):
        small.using(kernel="numpy").ops.argmax(repeated)
    assert small.ops.argmax(repeated) == 0


def test_a_step_that_would_take_minutes_is_refused(small):
    with pytest.raises(opyard.LimitExceeded, match="nothing can stop it"):
        small.jit(lambda x: small.xp.ones(2**40).sum() + x)(np.ones(1))


def test_a_long_range_is_made_in_pieces(small):
    np.testing.assert_array_equal(small.ops.arange(5, 600_000, 3), np.arange(5, 600_000, 3))


def test_row_scratch_is_for_the_rows_and_not_for_every_thread(small):
    assert np.all(small.ops.softmax(np.zeros((2, 2**21), np.float32)) == 2.0**-21)


def test_packed_weights_give_way_to_a_result(small):
    w = small.put(np.ones((2500, 3000), np.float32))
    (np.ones((1, 2500), np.float32) @ w).free()
    with open_door("json", small.url) as door:
        packed = memory(door)["resident"]
        assert not small.ops.zeros(50_000_000, "uint8").any()
        assert memory(door)["resident"] <= packed - w.nbytes
    w.free()


@pytest.mark.slow
def test_a_small_graph_cannot_ask_for_endless_values(by_json):
    splits = [{"name": f"s{n}", "op": "split", "args": [[], 65_536]} for n in range(8)]
    with refused(413, "values"):
        by_json("POST /v1/infer", graph={"nodes": splits})


@pytest.mark.parametrize(
    ("media_type", "body"),
    [
        (JSON, lambda: b'{"args": [' + b"[]," * 2**21 + b"[]]}"),
        (MSGPACK, lambda: msgpack.packb({"args": [[[]] * 2**20]})),
    ],
)
def test_a_body_of_countless_lists_is_refused(server, media_type, body):
    with refused(413, "lists"):
        Http(server.url, media_type).raw(body())
