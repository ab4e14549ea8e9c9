"""Sorts, searches, selections and scatters that are large enough for their fast paths and for
threads, against NumPy."""

import threading
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opyard
from opyard_service.ops.parallel import THREADS, for_each

N = 140_000
heavy = pytest.mark.heavy


def hard(shape, dtype):
    """With ties, neighbours that differ in their last bit, and the extremes."""
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    if dtype.kind == "f":
        close = 1 + np.arange(500) * np.finfo(dtype).eps
        special = [0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, np.finfo(dtype).smallest_subnormal]
        pool = np.concatenate([rng.standard_normal(5000), close, -close, special * 40])
    else:
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
        spread = rng.integers(least, most, 5000, dtype)
        pool = np.concatenate([spread, np.array([least, most, *range(100)], dtype)])
    return rng.choice(pool.astype(dtype), shape)


def descending_order(x, axis):
    ranks = np.unique(x, return_inverse=True)[1]
    return np.argsort(-ranks, axis, stable=True)


@pytest.mark.parametrize(
    "dtype",
    ["float32", "float64", "int64", *(pytest.param(x, marks=heavy) for x in ("u8", "i4", "f2"))],
)
@pytest.mark.parametrize(("shape", "axis"), [((N,), 0), ((301, 333), 0), ((3, 11, 2001), 2)])
def test_sorts_keep_ties_in_order_and_nans_last(yard, shape, axis, dtype):
    x = hard(shape, dtype)
    resident = yard.put(x)
    assert_array_equal(np.sort(resident, axis).numpy(), np.sort(x, axis), strict=True)
    assert_array_equal(np.argsort(resident, axis).numpy(), np.argsort(x, axis, stable=True))
    backwards = yard.ops.argsort(resident, axis, descending=True)
    assert_array_equal(backwards.numpy(), descending_order(x, axis))


@pytest.mark.parametrize(("kth", "axis"), [(7, 0), (-3, 1), (np.int64(40_000), None), ([2, 90], 1)])
def test_partitions(yard, kth, axis):
    x = hard((301, 333), "float32")
    resident, ordered = yard.put(x), np.sort(x, axis)
    order = np.argpartition(resident, kth, axis).numpy()
    for found in (np.partition(resident, kth, axis).numpy(), np.take_along_axis(x, order, axis)):
        for at in np.atleast_1d(kth):
            assert_array_equal(found.take(at, axis), ordered.take(at, axis))
            sides = [np.sort(each, axis) for each in np.split(found, [at], axis or 0)]
            assert_array_equal(np.concatenate(sides, axis), ordered)
    with pytest.raises(ValueError, match="kth=333 is out of bounds"):
        np.partition(resident, 333)


def test_the_gradient_of_a_partition_follows_each_element(yard):
    x = np.random.default_rng(0).permutation(3000).astype(float)
    gradient = yard.jit(opyard.grad(lambda x: (np.partition(x, 1500) ** 2).sum()), out="numpy")
    assert_array_equal(gradient(x), 2 * x)


@pytest.mark.parametrize(
    "dtype", ["float32", *(pytest.param(x, marks=heavy) for x in ("f8", "i4", "i8"))]
)
@pytest.mark.parametrize("largest", [True, False])
def test_topk_with_and_without_ties(yard, largest, dtype):
    rising = np.arange(70_070, dtype=dtype).reshape(70, -1)
    lowest = np.full_like(rising, hard(N, dtype).min(where=~np.isnan(hard(N, dtype)), initial=0))
    for x in (rising, np.random.default_rng(0).permuted(rising), hard((70, 1001), dtype), lowest):
        order = descending_order(x, 1) if largest else np.argsort(x, stable=True)
        for k in (1, 31, 200):
            values, indices = yard.ops.topk(x, k, largest=largest)
            assert_array_equal(indices, order[:, :k])
            assert_array_equal(values, np.take_along_axis(x, indices, 1), strict=True)
        in_columns = x.reshape(2, 35, -1).mT.copy()
        indices = yard.ops.topk(in_columns, 7, axis=1, largest=largest)[1]
        assert_array_equal(indices.mT.reshape(70, 7), order[:, :7])


@pytest.mark.parametrize("share", [0, 0.001, 0.5, 1])
@pytest.mark.parametrize("shape", [(N + 7,), (3, 211, 333)], ids=str)
def test_the_positions_of_a_large_mask(yard, shape, share):
    mask = np.random.default_rng(0).random(shape) < share
    resident = yard.put(mask)
    for ours, theirs in ((resident, mask), (resident.T[::-1], mask.T[::-1])):
        assert_array_equal([each.numpy() for each in np.nonzero(ours)], np.nonzero(theirs))
    with pytest.raises(ValueError, match="were expected"):
        yard.ops.nonzero(mask, size=5)


UFUNCS = {"add": np.add, "multiply": np.multiply, "max": np.maximum, "min": np.minimum}


def scattered(x, key, values, reduce):
    """Floats are combined in doubles."""
    wide = x.astype(float if x.dtype.kind == "f" else x.dtype)
    with np.errstate(all="ignore"):
        UFUNCS[reduce].at(wide, key, values) if reduce else wide.__setitem__(key, values)
        return wide.astype(x.dtype)


@pytest.mark.parametrize("dtype", ["float32", pytest.param("int64", marks=heavy)])
@pytest.mark.parametrize("reduce", [None, *UFUNCS])
def test_large_scatters_take_their_values_in_order(yard, reduce, dtype):
    rng, ops = np.random.default_rng(0), yard.ops
    x, values = hard((300, 260), dtype), hard((400, 260), dtype)
    rows = rng.integers(-300, 300, (400, 1), np.int32)
    found = ops.scatter_nd(x, rows, values, reduce)
    assert_array_equal(found, scattered(x, rows[:, 0], values, reduce), strict=True)
    pairs = rng.integers(-260, 260, (400, 260, 2))
    found = ops.scatter_nd(x, pairs, values[0], reduce)
    assert_array_equal(found, scattered(x, (pairs[..., 0], pairs[..., 1]), values[0], reduce))
    expected = scattered(x, (pairs[..., 0], np.arange(260)), values, reduce)
    assert_array_equal(ops.scatter_along_axis(x, pairs[..., 0], values, 0, reduce), expected)
    assert_array_equal(ops.scatter_along_axis(x.T, pairs.T[0], values.T, 1, reduce), expected.T)
    pairs[-1, -1, 1] = 260
    with pytest.raises(IndexError, match="length 260"):
        ops.scatter_nd(x, pairs, values, reduce)


def test_a_large_write_with_a_bad_index_leaves_its_array_as_it_was(yard):
    x = yard.put(np.zeros(10 * N, np.float32))
    with pytest.raises(IndexError):
        x[yard.put(np.append(np.arange(N // 2), 10 * N))] = 1
    assert not x.numpy().any()


@heavy
def test_the_kernels_serve_any_length_and_run_inside_a_loop(yard):
    def step(ops, x, edges):
        places = np.searchsorted(edges, x)
        totals = ops.scatter_along_axis(x * 0, places, x, 1, "add")
        return (x + totals + ops.topk(x, 2)[0][:, 1:]) % 17

    class ByNumpy:
        def scatter_along_axis(x, places, values, axis, reduce):
            return scattered(x, (np.arange(len(x))[:, None], places), values, reduce)

        def topk(x, k):
            return [np.sort(x)[:, ::-1][:, :k]]

    @yard.jit(out="numpy")
    def looped(x, edges):
        def body(state):
            return state[0] + 1, step(yard.ops, state[1], edges)

        return opyard.while_loop(lambda state: state[0] < 3, body, (0, x))[1]

    for rows, length, count in ((3, 70, 5), (4, 90, 6), (1, 64, 1), (7, 333, 17)):
        x = expected = np.random.default_rng(0).integers(0, 17, (rows, length))
        for _ in range(3):
            expected = step(ByNumpy, expected, np.arange(count))
        assert_array_equal(looped(x, np.arange(count)), expected)


COUNTED = {
    "bincount": lambda k, x: np.bincount(k),
    "bincount with weights": lambda k, x: np.bincount(k, x, minlength=5),
    "bincount of a selection": lambda k, x: np.bincount(k[k > 1], x[k > 1]),
    "repeat": lambda k, x: np.repeat(x, k),
    "repeat of a selection": lambda k, x: np.repeat(x[k > 1], k[k > 1]),
    "repeat by one count": lambda k, x: np.repeat(x[:, None], k.sum(), axis=1),
}


@pytest.mark.slow
@pytest.mark.parametrize("function", COUNTED.values(), ids=COUNTED)
def test_traced_counts_size_a_result(yard, function):
    jitted = yard.jit(function)
    for counts in ([2, 0, 3], [7, 7, 1], [0, 0, 0], [1, 2, 2, 4], [9], []):
        k, x = np.array(counts, int), np.arange(len(counts)) / 2
        assert_array_equal(jitted(k, x), function(k, x))


@pytest.mark.parametrize("name", ["bincount", "repeat"])
def test_a_negative_traced_count_is_refused(yard, name):
    jitted, x = yard.jit(COUNTED[name]), np.ones(3)
    jitted(np.array([4, 1, 2]), x)
    with pytest.raises(ValueError, match="negative"):
        jitted(np.array([4, -1, 2]), x)


def test_bincount_and_histogram(yard):
    x = np.random.default_rng(0).standard_normal(N).round(1)
    resident, labels = yard.put(x), (abs(x) * 10).astype(int)
    assert_array_equal(np.bincount(yard.put(labels)).numpy(), np.bincount(labels), strict=True)
    assert_array_equal(np.bincount(yard.put(labels), resident).numpy(), np.bincount(labels, x))
    for options in (
        {},
        {"bins": 20, "range": (-1, 1), "weights": labels},
        {"bins": [-np.inf, 0, 0, 0.5]},
        {"bins": [-2, 0.1, 3], "density": True},
    ):
        for ours, theirs in zip(*(np.histogram(a, **options) for a in (resident, x)), strict=True):
            assert_array_equal(np.asarray(ours), theirs, strict=True)
    traced = yard.jit(lambda x: np.histogram(x, 7, (0, 2))[0], out="numpy")
    assert_array_equal(traced(x[:99]), np.histogram(x[:99], 7, (0, 2))[0])


@pytest.mark.parametrize("dtype", ["float32", pytest.param("int64", marks=heavy)])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("count", [13, *(pytest.param(n, marks=heavy) for n in (1, 2, 64, 5001))])
def test_many_searches(yard, count, side, dtype):
    x = hard((2, N // 4), dtype)
    edges = np.sort(np.concatenate([x[0, : count - 1], np.sort(x[0])[-1:]]))
    assert_array_equal(yard.ops.searchsorted(edges, x, side), edges.searchsorted(x, side))


@pytest.mark.parametrize("equal_nan", [True, False])
def test_unique_finds_no_positions_unless_they_are_wanted(yard, equal_nan):
    x = hard((2, N // 2), "float64")
    resident = yard.put(x)
    with yard.profile() as steps:
        found = np.unique(resident, return_counts=True, equal_nan=equal_nan)
    assert not {step.op for step in steps} & {"unique_all", "argsort"}
    found += np.unique(resident, True, True, equal_nan=equal_nan)[1:]
    expected = np.unique(x, True, True, True, equal_nan=equal_nan)
    for ours, at in zip(found, (0, 3, 1, 2), strict=True):
        assert_array_equal(ours.numpy(), expected[at], strict=True)


def test_gather_nd_checks_each_index_against_its_own_axis(yard):
    x = np.arange(30 * 40 * 2).reshape(30, 40, 2)
    indices = np.random.default_rng(0).integers((-30, -40), (30, 40), (N // 2, 2))
    assert_array_equal(yard.ops.gather_nd(x, indices), x[tuple(indices.T)])
    indices[-1] = 0, 40
    with pytest.raises(IndexError, match="length 40"):
        yard.ops.gather_nd(x, indices)


def test_a_stack_is_factored_in_pieces_and_any_of_them_may_fail(yard):
    x = np.random.default_rng(0).random((5001, 4, 4)) + 4 * np.eye(4)
    np.testing.assert_allclose(yard.ops.inv(x), np.linalg.inv(x), atol=1e-14)
    x[-1] = 0
    with pytest.raises(opyard.Error, match="Singular"):
        yard.ops.inv(x)


def test_threads_work_together_and_none_outlives_a_failure():
    together, ended = threading.Barrier(2, timeout=60), []

    def work(item):
        together.wait()
        if threading.current_thread() is caller:
            raise ValueError(item)
        time.sleep(0.01)
        ended.append(item)

    caller, token = threading.current_thread(), THREADS.set(2)
    with pytest.raises(ValueError, match=r"[01]"):
        for_each(work, range(2))
    THREADS.reset(token)
    assert len(ended) == 1


@pytest.mark.heavy
@pytest.mark.parametrize("place", [0, 500, 1002])
def test_of_chained_lookups_the_first_with_a_bad_index_is_reported(yard, place):
    chained = yard.jit(lambda outer, inner, at: outer[inner[at]])
    outer, inner, at = np.arange(70.0), np.append(np.arange(69, 0, -1), 70), np.arange(1003) % 69
    inner = np.pad(inner, (0, 10))
    np.testing.assert_array_equal(chained(outer, inner, at), outer[inner[at]])
    for index, length in ((69, 70), (80, 80)):
        at[place], at[700] = index, 69
        with pytest.raises(IndexError, match=f"of length {length}"):
            chained(outer, inner, at)
