"""Every way of laying a nest on a device, against NumPy. The data are small integers, so that sums
are exact in any order, and ties are common."""

import numpy as np
import pytest

from support.devices import LOOPS

SHAPES = [
    (3, 70_001),
    (70_001, 3),
    (9_000, 33),
    (300, 1_100),
    (37, 5, 41),
    (2, 40_000, 2),
    (210_000,),
]
"""Long and short rows and columns, some of which threads share."""
LAYOUTS = {
    "plain": lambda x: x,
    "transposed": lambda x: x.T,
    "reversed": lambda x: x[::-1, ..., None][..., 0],
}


def data(shape, dtype="float32"):
    return np.random.default_rng(len(shape)).integers(-9, 10, shape).astype(dtype)


def axes_of(x):
    return [None, *range(x.ndim), *[(0, -1)] * (x.ndim > 2)]


def check(yard, function, *arrays, layout=LAYOUTS["plain"]):
    jitted, resident = yard.jit(function, out="numpy"), [layout(yard.put(x)) for x in arrays]
    with yard.profile() as steps:
        found = jitted(*resident)
    assert {step.kernel for step in steps if "view" not in step.kernel} == {LOOPS}
    for ours, theirs in zip(found, function(*map(layout, arrays)), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    return steps


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_folds_along_any_axes(yard, shape, layout):
    def function(x):
        return [each for axis in axes_of(x) for each in (x.sum(axis), (x + 1).max(axis))]

    check(yard, function, data(shape), layout=LAYOUTS[layout])


@pytest.mark.parametrize("layout", ["plain", "transposed"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_first_extreme_wins_and_so_does_the_first_nan(yard, shape, layout):
    def function(x):
        return [x.argmax(axis) for axis in axes_of(x) if not isinstance(axis, tuple)]

    x = data(shape)
    with_nans = np.where(np.random.default_rng(1).random(shape) < 3 / x.size, np.nan, x)
    for each in (x, with_nans, np.full_like(x, -np.inf)):
        check(yard, function, each, layout=LAYOUTS[layout])


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_scans_fuse_with_their_neighbours(yard, shape):
    def function(x):
        return [np.cumsum(np.cumsum(x * 2, axis) - x, axis) + 1 for axis in range(x.ndim)]

    x = data(shape, "int64")
    assert len(check(yard, function, x)) == x.ndim


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_later_sweeps_see_the_whole_rows_folds(yard, shape):
    def function(x):
        def standardised(axis):
            centred = x - x.max(axis, keepdims=True)
            return centred / ((centred * centred).sum(axis, keepdims=True) + 1)

        return [standardised(axis) for axis in axes_of(x)]

    x = data(shape, "float64")
    assert len(check(yard, function, x)) == len(axes_of(x))


@pytest.mark.parametrize("shape", SHAPES[:-1], ids=str)
def test_short_last_axes_and_transposes(yard, shape):
    def function(x, y):
        return [x * x[0] + y.T, x + y.T[..., :1]]

    check(yard, function, data(shape), data(shape[::-1]))


@pytest.mark.parametrize("dtype", ["float32", "int64", "int8"])
def test_rows_whose_operands_lie_in_two_ways(yard, dtype):
    def function(x, y):
        return [x.T - x.T.max(1, keepdims=True), (x * y.T).max(1), np.cumsum(y.T, 0, dtype)]

    check(yard, function, data((150, 77), dtype), data((77, 150), dtype))


def test_the_parts_of_a_join_are_computed_in_their_places(yard):
    def function(x, y):
        return [np.concatenate([x + 1, np.abs(y)[:, ::-1] * y, x.sum(1, keepdims=True)], axis=1)]

    steps = check(yard, function, data((300, 70)), data((300, 41)))
    assert [step.ops[-1] for step in steps].count("update_slice") == 3
    assert not {"copy", "concat"} & {op for step in steps for op in step.ops}


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric", "wrap"])
def test_borders(yard, mode):
    def function(x):
        return [np.pad(x + 1, ((2, 0), (0, 0), (3, 4)), mode)]

    check(yard, function, data((6, 3, 5)))


def test_updates_of_a_temporary_copy_none_of_it(yard):
    def function(x):
        y = x + 1
        y[1:-1, 1:-1] = y[:-2, 1:-1] + y[2:, 1:-1] - y[1:-1, :-2]
        y[0] = y[-1]
        y[:, 3] = 2 * y[:, 3]
        return [y]

    steps = check(yard, function, data((50, 60)))
    copies = [step.outputs[0] for step in steps if step.op == "copy"]
    assert [each.partition(": ")[2] for each in copies] == ["float32[60]"]


@pytest.mark.parametrize("shape", [(50, 60), (70_001, 3)])
def test_an_update_from_its_own_elements_is_one_pass(yard, shape):
    def function(x):
        y = x + 1
        y[1:-1] += x[2:] * y[1:-1]
        y[::-2, 1] -= 3
        return [y]

    steps = check(yard, function, data(shape))
    assert len([step for step in steps if step.kernel == LOOPS]) == 3


def test_an_update_from_its_own_part_in_another_order_reads_it_first(yard):
    def function(x):
        y = x + 1
        y[1:-1, 1:-1] = (2 * y[1:-1, 1:-1]).T
        y[1:] += y[:-1]
        y[2:] -= y[2:].max(axis=1, keepdims=True)
        y[3] += y[3].sum()
        return [y]

    check(yard, function, data((50, 50)))


@pytest.mark.cpu
@pytest.mark.slow
def test_nests_that_are_too_large_for_the_caches(yard):
    """Lines start anywhere in a cache line, and so do those of two results of one nest."""

    def function(x, rows):
        inner = x[1:-1, 1:-1] + x[2:, :-2]
        return inner, inner.astype("float64"), x[rows], x.max(0), (x + 1).ravel()

    x = data((2_910, 2_909))
    check(yard, function, x, np.random.default_rng(0).permutation(len(x)))
    with pytest.raises(IndexError):
        yard.jit(lambda x, rows: x[rows] + 1, out="numpy")(x, np.arange(1, len(x) + 1))


@pytest.mark.cpu
def test_large_nests_whose_lanes_skip_elements(yard):
    def function(blocks, z):
        return blocks.sum((1, 3)), z.sum(0)

    check(yard, function, data((300, 2, 1_101, 2)), data((1_100, 1_001)) * np.complex64(1 + 2j))
