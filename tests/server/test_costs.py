"""A call costs what its job needs, and what it leaves behind gives way or goes."""

import msgpack
import numpy as np
import pytest

import opyard
from server.doors import JSON, MSGPACK, Http, memory, open_door, refused
from support.servers import ServerProcess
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


def test_a_broadcast_is_not_copied_past_the_limit(small):
    with pytest.raises(opyard.LimitExceeded):
        np.broadcast_to(small.put(np.ones(1, np.float32)), (2**28,)).argmax()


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
