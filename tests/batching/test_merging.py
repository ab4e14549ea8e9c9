"""Which calls merge, and that each gets the values that NumPy gives it alone."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from compiler.random_graphs import random_graph, sent
from opyard import Spec

RNG = np.random.default_rng(0)
W, TABLE = RNG.integers(-3, 4, (4, 6)).astype("f"), RNG.integers(-9, 9, (10, 4)).astype("f")


def rows(*shape, count=4, seed=0):
    """A different array of whole numbers for each call."""
    return list(np.random.default_rng(seed).integers(-9, 10, (count, *shape)).astype("f"))


def heads(x):
    batch, length, width = x.shape
    split = x.reshape(batch, length, 2, -1).transpose(0, 2, 1, 3).reshape(batch * 2, length, -1)
    mixed = (split @ split.mT @ split).reshape(batch, 2, length, -1)
    return mixed.transpose(0, 2, 1, 3).reshape(batch, length, width)


def into_zeros(x):
    y = np.zeros_like(x)
    y[:, 1:] = x[:, :-1]
    return y


def with_a_first_token(x):
    return np.concatenate([np.broadcast_to(TABLE[0], (len(x), 1, 4)), x], axis=1)


MERGING = {
    "a layer": lambda x: np.maximum(x @ W, 0) - x.max(axis=-1, keepdims=True),
    "heads folded into the batch": heads,
    "rows flattened and restored": lambda x: (x.reshape(-1, 4) @ W).reshape(len(x), 3, 6),
    "the batch moved": lambda x: [x.transpose(1, 0, 2), x.T * 2, np.stack([x, -x])],
    "positions as long as the batch": lambda x: x + TABLE[: len(x), None],
    "a first token": with_a_first_token,
    "written into zeros": into_zeros,
    "a mask broadcast": lambda x: np.broadcast_to(x[:, None, :1], (len(x), 2, 3, 4)),
    "a result for all": lambda x: [x[:, 0], np.ones_like(x).sum(), x],
    "squeezed": lambda x: np.squeeze(x[:, :1]),
    "time-major rows flattened": lambda x: x.transpose(1, 2, 0).reshape(-1) * 2,
    "lookups": lambda x: np.take_along_axis(x, np.argsort(x, axis=1, stable=True), axis=1),
}
MIXING = {
    "sum": lambda x: x - x.mean(axis=0),
    "max": lambda x: x / x.max(),
    "cumulative_sum": lambda x: np.cumsum(x, axis=0),
    "sort": lambda x: np.sort(x, axis=0),
    "concat": lambda x: np.concatenate([x, -x]),
    "slice": lambda x: x[0] + x[:1] + x[::-1],
    "matmul": lambda x: x[:, 0] @ x[:, 1].T,
    "reshape": lambda x: (
        x.transpose(1, 0, 2).reshape(4, 6) if len(x) > 1 else x[:, 0, 0].reshape(())
    ),
    "take": lambda x: np.take(x, np.array([0]), axis=0),
}


def assert_equal_trees(actual, expected, context=""):
    pairs = zip(*(x if isinstance(x, list) else [x] for x in (actual, expected)), strict=True)
    for found, wanted in pairs:
        assert_array_equal(np.asarray(found), wanted, context, strict=True)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("name", MERGING)
def test_calls_whose_rows_stay_apart_merge(queue, name, batch):
    function, xs = queue.yard.using(fuse=False).jit(MERGING[name]), rows(batch, 3, 4)
    plan = function.explain(xs[0])
    assert (plan.batching.max_size, plan.batching.node) == (32, None), plan
    values, sizes = queue.together(function, zip(xs))
    assert sizes == [4] * 4
    for x, value in zip(xs, values, strict=True):
        assert_equal_trees(value, MERGING[name](x))


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("op", MIXING)
def test_calls_that_mix_rows_never_merge_and_explain_names_the_node(queue, op, batch):
    function, xs = queue.yard.using(fuse=False).jit(MIXING[op]), rows(batch, 3, 4, count=2)
    plan = function.explain(xs[0])
    assert plan.batching.max_size == 1
    assert f"The node {plan.batching.node!r}, {op}(" in str(plan)
    values, sizes = queue.together(function, zip(xs))
    assert sizes == [1, 1]
    for x, value in zip(xs, values, strict=True):
        assert_allclose(value, MIXING[op](x), rtol=1e-6)


@pytest.mark.parametrize("shape", [(1, 5), (3, 5)])
@pytest.mark.parametrize(("axis", "size"), [(0, 1), (1, 2)])
def test_a_softmax_merges_unless_it_is_over_the_batch(queue, shape, axis, size):
    xs = rows(*shape, count=2)
    values, sizes = queue.together(queue.yard.ops.softmax, [(x, axis) for x in xs])
    assert sizes == [size] * 2
    for x, value in zip(xs, values, strict=True):
        assert_allclose(value, np.exp(x) / np.exp(x).sum(axis, keepdims=True), rtol=1e-5)


def test_a_registered_op_merges_with_its_weights(queue):
    def body(x):
        return np.maximum(x.reshape(-1, 4) @ W, 0).sum(axis=-1)

    queue.yard.register_op("batching.layer", body)
    xs = rows(1, 4)
    values, sizes = queue.together(queue.yard.ops["batching.layer"], zip(xs))
    assert sizes == [4] * 4
    assert_array_equal(values, list(map(body, xs)))


def test_only_calls_that_agree_in_what_has_no_rows_merge(queue):
    def layer(bias, x, w, scale):
        return (bias + x @ w) * scale

    function, bias = queue.yard.using(fuse=False).jit(layer), np.arange(6, dtype="f")
    others = [(bias, W, 2.0)] * 2 + [(bias, -W, 2.0)] * 2 + [(bias, W, 3.0), (-bias, W, 2.0)]
    calls = [(b, x, w.copy(), s) for x, (b, w, s) in zip(rows(1, 4, count=6), others, strict=True)]
    assert "if they agree in" in function.explain(*calls[0]).batching.note
    values, sizes = queue.together(function, calls)
    assert sizes == [2, 2, 2, 2, 1, 1]
    assert_array_equal(values, [layer(*args) for args in calls])


def test_only_calls_with_the_same_resident_arrays_merge(queue):
    weights = [W, W, -W, -W, 2 * W]
    residents = {w.tobytes(): queue.yard.put(w) for w in weights}
    xs = rows(1, 4, count=5)
    calls = [(x, residents[w.tobytes()]) for x, w in zip(xs, weights, strict=True)]
    values, sizes = queue.together(queue.yard.ops.matmul, calls)
    assert sizes == [2, 2, 2, 2, 1]
    assert_array_equal([each.numpy() for each in values], list(map(np.matmul, xs, weights)))


def test_calls_of_other_specs_stay_apart(queue):
    xs = [*rows(1, 4, count=2), *rows(2, 4, count=2), rows(1, 4)[0].astype("d")]
    values, sizes = queue.together(queue.yard.ops.negative, zip(xs))
    assert sizes == [2, 2, 2, 2, 1]
    assert_equal_trees(values, [-x for x in xs])


def test_large_calls_merge_if_they_share_far_more(queue):
    w, xs = rows(4 * 2**10, 384, count=1)[0], rows(80, 4 * 2**10, count=2)
    product = queue.yard.using(fuse=False).jit(np.matmul, out="numpy")
    assert "too large" in product.explain(xs[0], queue.yard.put(w[:, :8])).batching.note
    resident = queue.yard.put(w)
    values, sizes = queue.together(product, [(x, resident) for x in xs])
    resident.free()
    assert sizes == [2, 2]
    assert_array_equal(values, [x @ w for x in xs])


def test_explain_says_what_else_keeps_calls_apart(queue):
    yard, x = queue.yard, rows(1, 4)[0]
    viewing = yard.jit(lambda x, w: (-x, w.T))
    for plan, why in (
        (yard.using(batch=False).explain("negative", x), "batch is false"),
        (yard.explain("negative", Spec((1024, 1024), "float32")), "too large"),
        (yard.explain("negative", yard.put(x)), "No result has the rows"),
        (yard.explain("negative", np.empty((0, 2**50), "f")), "No result has the rows"),
        (yard.explain("t.hoard", x, 4, 1), "has no axis rule"),
        (viewing.explain(x, yard.put(W)), "view of a resident array"),
    ):
        assert plan.batching.max_size == 1
        assert why in plan.batching.note


def check_random_graph(queue, seed, *, fuse):
    """Gives the largest batch. Every other seed's calls differ in all that they send."""
    graph, rng = random_graph(seed, steps=2 + seed % 5), np.random.default_rng(seed)
    yard, placed = queue.yard.using(fuse=fuse), graph.placed(queue.yard)
    varied = [at for at, x in enumerate(placed) if graph.homes[at] is sent and np.ndim(x)]

    def another(at, x):
        is_varied = at in varied[: None if seed % 2 else 1]
        return (
            rng.integers(0, 2 if x.dtype == bool else 5, x.shape).astype(x.dtype)
            if is_varied
            else x
        )

    function = yard.jit(graph.function, out="numpy" if seed % 3 else "resident")
    if function.explain(*placed).batching.max_size == 1:
        return 1
    calls = [placed, *([another(*each) for each in enumerate(placed)] for _ in range(3))]
    alone = [[np.asarray(each) for each in function(*args)] for args in calls]
    values, sizes = queue.together(function, calls)
    assert_equal_trees(values[0], graph.expected, str(graph))
    for value, expected in zip(values, alone, strict=True):
        assert_equal_trees(value, expected, str(graph))
    return max(sizes)


def test_merged_random_graphs_give_each_call_its_own_result(queue):
    sizes = [check_random_graph(queue, seed, fuse=False) for seed in range(120)]
    assert sizes.count(4) >= 15


@pytest.mark.heavy
def test_merged_random_graphs_do_so_when_fused(queue):
    sizes = [check_random_graph(queue, seed, fuse=True) for seed in range(200, 260)]
    assert sizes.count(4) >= 8


def test_a_caller_gets_the_same_random_numbers_in_a_batch_as_alone(queue):
    yard = queue.yard.using(fuse=False)
    noisy = yard.jit(lambda x, seed: x + yard.ops.random_uniform(seed, x.shape, x.dtype))
    calls = list(zip(rows(3, 4), np.array([7, 7, 8, 8]), strict=True))
    values, sizes = queue.together(noisy, calls)
    assert sizes == [2] * 4
    assert_equal_trees(values, [noisy(*args) for args in calls])
