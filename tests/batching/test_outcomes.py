"""Each call of a batch has its own outcome: its error, its deadline, and its resident results."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opyard
from server.doors import array_of, open_door, refused, run, tensor
from support.waiting import PATIENCE

X = np.arange(32, dtype=np.float32).reshape(8, 1, 4)
NEGATIVE = "POST /v1/ops/negative/run"


@pytest.mark.parametrize(("count", "batches"), [(1, [1]), (7, [4, 2, 1]), (35, [32, 2, 1])])
def test_a_turn_takes_the_most_calls_that_have_a_plan(queue, count, batches):
    xs = np.arange(count * 3).reshape(count, 1, 3)
    values, sizes = queue.together(queue.yard.ops.square, zip(xs))
    assert sorted(sizes, reverse=True) == [size for size in batches for _ in range(size)]
    assert_array_equal(values, xs**2)
    assert queue.device()["waiting"] == 0


def test_calls_through_every_door_merge(queue):
    def call(way, x):
        with open_door(way, queue.yard.url) as door:
            options = {"profile": way != "frames"}
            return door(NEGATIVE, args=[tensor("float32", x.tolist())], options=options)

    with queue.held() as threads:
        replies = threads.map(call, ["json", "msgpack", "stream", "frames"], X)
        queue.wait_for(4)
    *profiled, plain = replies = list(replies)
    assert_array_equal([array_of(reply["outputs"][0]) for reply in replies], -X[:4])
    assert [[step["batch_size"] for step in reply["steps"]] for reply in profiled] == [[4]] * 3
    assert "steps" not in plain


def test_a_call_may_opt_out(queue):
    def negative(x, batch):
        return queue.yard.using(batch=batch).ops.negative(x)

    values, sizes = queue.together(negative, zip(X, [True, False, False, True], strict=False))
    assert sizes == [2, 1, 1, 2]
    assert_array_equal(values, -X[:4])


@pytest.mark.parametrize("fuse", [False, True])
def test_a_bad_index_fails_only_its_own_call(queue, fuse):
    table = np.arange(20, dtype=np.float32).reshape(5, 4)
    lookup = queue.yard.using(fuse=fuse).jit(lambda ids: queue.yard.ops.take(table, ids, 0) + 1)
    ids = np.array([[[0, 1]], [[2, 3]], [[4, -1]], [[-5, 0]]])
    lookup(ids[0])
    assert queue.together(lookup, zip(ids))[1] == [4] * 4
    ids[2, 0, 0] = 5
    for each, future in zip(ids, queue.futures(lookup, zip(ids)), strict=True):
        if each.max() == 5:
            assert isinstance(future.exception(), IndexError)
        else:
            assert_array_equal(future.result().value, table[each] + 1)


def test_a_number_that_does_not_fit_fails_only_its_own_call(queue):
    def add(number):
        with open_door("json", queue.yard.url) as door:
            return run(door, "add", tensor("int8", [1]), [number])["data"]

    fits, overflows = queue.futures(add, [(100,), (300,)])
    assert fits.result().value == [101]
    assert isinstance(overflows.exception(), opyard.InvalidCall)


@pytest.mark.parametrize("way", ["json", "stream"])
def test_those_that_leave_or_are_late_give_up_their_places(queue, way):
    def wait_with(x):
        return threads.submit(queue.profiled, queue.yard.ops.negative, x)

    args = [tensor("float32", X[7].tolist())]
    with queue.held() as threads, open_door(way, queue.yard.url) as door:
        with door.abandoning(NEGATIVE, args=args):  # which heads the line
            queue.wait_for(1)
            calls = [wait_with(X[0])]
            with refused(504, "timeout passed", opyard.Timeout):
                door(NEGATIVE, args=args, options={"timeout": 0.05})
            queue.wait_for(2)
        queue.wait_for(1)
        calls.append(wait_with(X[1]))
        queue.wait_for(2)
    for x, call in zip(X, calls, strict=False):
        value, size = call.result(PATIENCE)
        assert (value.tolist(), size) == ((-x).tolist(), 2)


def test_a_kept_result_has_memory_of_its_own(queue):
    function = queue.yard.using(fuse=False).jit(lambda x: x.T, out="resident")
    function(X[0]).free()
    queue.yard.ops.negative(0)  # which carries the pending frees
    before = queue.device()["memory"]["resident"]
    values, sizes = queue.together(function, zip(X))
    assert sizes == [8] * 8
    assert {each.device for each in values} == {queue.device()["name"]}
    for each in values[1:]:
        each.free()
    assert_array_equal((-values[0]).numpy(), -X[0].T)
    queue.yard.ops.negative(0)
    assert queue.device()["memory"]["resident"] == before + X[0].nbytes


def test_the_quota_refuses_only_the_results_that_pass_it(queue):
    function = queue.yard.using(fuse=False).jit(np.negative, out="resident")
    queue.yard.ops.negative(0)  # which carries the pending frees
    xs, memory = np.ones((4, 1, 2**15), np.float32), queue.device()["memory"]
    room = memory["resident_quota"] - memory["resident"]
    filling = queue.yard.put(np.zeros(room - xs.nbytes * 5 // 8, np.uint8))
    futures = queue.futures(function, zip(xs))
    filling.free()
    kept = [each.result() for each in futures if not each.exception()]
    assert [(each.value.numpy().max(), each.batch_size) for each in kept] == [(-1, 4)] * 2
    assert sum(isinstance(each.exception(), opyard.LimitExceeded) for each in futures) == 2


def test_a_requirement_fails_only_its_own_call(queue):
    def root(x):
        queue.yard.ops.require(x >= 0, "A number is negative.")
        return np.sqrt(x)

    jitted, xs = queue.yard.jit(root), np.array([[[4.0]], [[9.0]], [[16.0]], [[25.0]]])
    jitted(xs[0])
    assert queue.together(jitted, zip(xs))[1] == [4] * 4
    xs[0] = -1
    bad, *others = queue.futures(jitted, zip(xs))
    assert "A number is negative." in str(bad.exception())
    assert_array_equal([each.result().value for each in others], np.sqrt(xs[1:]))
