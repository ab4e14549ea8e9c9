"""Lengths that depend on data, where they meet loops, branches and writes."""

import numpy as np
import pytest

from control.graphs import Uploaded, graph, in_numpy, region, second, written
from server.doors import array_of

X = np.arange(1, 6, dtype=np.float32)
TOTAL = region(lambda g, x, k: g.sum(x))


def upto(g, x, k):
    return g.slice(x, [[None, k, None]])


def largest(g, x, k):
    return g.max(upto(g, x, k))


def guarded(flag, branch):
    return lambda g, x, k: next(g.cond([flag(g, k), x, k], region(branch), TOTAL))


def while_positive(g, x, k):
    body = region(
        lambda g, total, left, x, k: [g.add(total, largest(g, x, k)), g.subtract(left, 1)]
    )
    condition = region(lambda g, total, left, x, k: g.greater(left, 0))
    return next(g.while_loop([g.sum(x), k, x, k], condition, body, 2))


GUARDED = {
    "reduction": guarded(lambda g, k: g.greater(k, 0), largest),
    "index": guarded(lambda g, k: g.less(g.abs(k), 5), lambda g, x, k: g.slice(x, [k])),
    "shape": guarded(lambda g, k: g.greater(k, -1), lambda g, x, k: g.sum(g.ones([k], "float32"))),
    "inner branch": guarded(
        lambda g, k: g.less(k, 7), guarded(lambda g, k: g.greater(k, 0), largest)
    ),
    "while_loop": while_positive,
    "empty result": lambda g, x, k: g.reshape(g.negative(upto(g, x, 0)), [0, g.abs(k)]),
}


@pytest.mark.parametrize("name", GUARDED)
@pytest.mark.parametrize("order", [1, -1])
def test_a_region_that_does_not_run_does_not_fail_on_a_length(door, name, order):
    document = graph(GUARDED[name], f"order{order}.")
    run = Uploaded(door, document)
    for k in map(np.asarray, [2, 0, 7, 3, -9][::order]):
        (found,), (expected,) = run(X, k, fuse=False), in_numpy(document, X, k)
        np.testing.assert_array_equal(found, expected, f"{k=}", strict=True)


def test_the_same_region_fails_once_it_runs(door):
    run = Uploaded(door, graph(guarded(lambda g, k: g.less(k, 3), largest)))
    assert run(X, np.asarray(2), fuse=False) == [2]
    with pytest.raises(ValueError, match="no largest"):
        run(X, np.asarray(0), fuse=False)


def prefix_sums(g, x):
    body = region(lambda g, i, x: [g.add(i, 1), g.sum(upto(g, x, i))])
    return second(g.scan([0, x], body, 1, length=5))


def test_a_loop_reads_the_value_that_a_variable_had_before_a_later_write(door):
    def function(g, w):
        return [g.negative(prefix_sums(g, w)), g.assign(w, g.multiply(w, 10))]

    w = {"id": door("POST /v1/tensors", **written(X))["id"]}
    assert Uploaded(door, graph(function))(w, fuse=False)[0].tolist() == [0, -1, -3, -6, -10]
    assert array_of(door(f"GET /v1/tensors/{w['id']}")).tolist() == (10 * X).tolist()


def test_a_write_is_made_once_although_its_call_starts_again_with_another_plan(door):
    def function(g, w, k):
        return g.sum(upto(g, g.assign(w, g.add(w, 1)), k))

    w, run = {"id": door("POST /v1/tensors", **written(X))["id"]}, Uploaded(door, graph(function))
    for calls, k in enumerate([3, 0, 1, 9, -2], 1):
        assert run(w, np.asarray(k), fuse=False) == [(X + calls)[:k].sum()]
