"""Reductions and updates of `x[mask]`, which need no gather and no measure, against NumPy."""

import warnings

import numpy as np
import pytest

import opyard
from support.devices import LOOPS
from support.ops_values import assert_close, assert_same, ordinary, wide

heavy = pytest.mark.heavy
REDUCTIONS = {
    "mean": np.mean,
    "max": np.max,
    "std": lambda x: x.std(ddof=1, keepdims=True),
    "sum": lambda x: x.sum(0),
    "prod": lambda x: np.prod(x),
    "min": np.min,
    "var": np.var,
    "any": np.any,
    "all": np.all,
    "norm": np.linalg.vector_norm,
}
CASES = [
    pytest.param(name, dtype, marks=[heavy] * (dtype != "float32" or at > 2))
    for at, name in enumerate(REDUCTIONS)
    for dtype in ("float32", "float16", "int8", "uint64", "bool")
]


def profiled(yard, function, *args):
    with yard.profile() as steps:
        return yard.jit(function, out="numpy")(*args), steps


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_a_selection_is_reduced_in_one_step(yard, name, dtype):
    def function(x, y):
        return REDUCTIONS[name](x[y > 0.8])

    rng = np.random.default_rng(0)
    x, y = ordinary(rng, (9, 11), np.dtype(dtype)), rng.random((9, 11))
    if x.dtype.kind == "f":
        x[y <= 0.8] = rng.choice([np.nan, np.inf, -np.inf], np.sum(y <= 0.8))
    found, steps = profiled(yard, function, x, y)
    assert [step.kernel for step in steps if "view" not in step.kernel] == [LOOPS]
    dtype = function(x, y).dtype
    assert_close(found, function(wide(x), y), dtype, ulps=8, scale=name in ("sum", "mean"))

    if name in ("max", "min"):
        with pytest.raises(opyard.InvalidCall, match="length zero") as caught:
            profiled(yard, function, x, 0 * y)
        assert isinstance(caught.value, ValueError)
    else:
        with warnings.catch_warnings(action="ignore"):
            assert_same(profiled(yard, function, x, 0 * y)[0], function(x, 0 * y))


OTHERS = {
    "rows": lambda x: x[x[:, 0] > 0].sum(0),
    "also a result": lambda x: np.append(s := x[x > 0], s.max()),
    "no axes": lambda x: x[x > 0].sum(()),
    "a shorter mask": lambda x: x[0][np.nonzero(x[1, :3] > -9)[0]].sum(),
    "numbers for a mask": lambda x: x[0][np.nonzero(x[1])[0]].sum(),
    "complex": lambda x: (z := x * 1j)[x > 0].max() + z[x > 0].sum() + (z[x == 2].var()),
    "transposed": lambda x: x.T[x.T > 0].sum(),
    "flattened apart": lambda x: x.T.ravel()[(x > 0).ravel()].sum(),
}


@heavy
@pytest.mark.parametrize("name", OTHERS)
def test_other_uses_of_a_selection(yard, name):
    x = ordinary(np.random.default_rng(0), (9, 11), np.dtype(int)).astype(float)
    assert_same(yard.jit(OTHERS[name])(x), OTHERS[name](x))


def test_a_write_between_the_selection_and_its_reduction_is_not_seen(yard):
    x = yard.put(np.arange(-3.0, 7))

    @yard.jit
    def function():
        selected = x[x > 0]
        x[...] = 100
        return selected.sum()

    assert float(function()) == 21


@heavy
@pytest.mark.parametrize("name", ["mean", "max", "std"])
def test_gradients_reach_only_what_was_selected(yard, name):
    def loss(x):
        return REDUCTIONS[name](x[x > 0]).sum()

    x = np.random.default_rng(0).standard_normal(20)
    expected = [(loss(x + step) - loss(x - step)) / 2e-6 for step in 1e-6 * np.eye(20)]
    np.testing.assert_allclose(yard.jit(opyard.grad(loss))(x), expected, atol=1e-7)


def test_a_number_is_written_under_a_mask_in_one_step(yard):
    def function(x):
        y = x * 2
        y[y < 0] = 7
        return y

    x = ordinary(np.random.default_rng(0), (9, 11), np.dtype("float32"))
    found, steps = profiled(yard, function, x)
    assert [step.kernel for step in steps] == [LOOPS]
    assert_same(found, function(x))


def squared(x, y):
    z, inside = x + 1j * y, y > 0
    z[inside] = z[inside] ** 2 + x[inside]
    return z


def inverted(x, y):
    x = x.copy()
    x[x > 0] = np.clip(y[0, 0] / np.sqrt(x[x > 0]), -3, 3)
    return x


def added(x, y):
    counts = np.zeros_like(x, np.int32)
    counts[y > x] += 3
    return counts


def averaged(x, y):
    return np.mean(abs(x[x < y] - y[x < y]))


@pytest.mark.parametrize(
    "function", [squared, *(pytest.param(x, marks=heavy) for x in (inverted, added, averaged))]
)
def test_elementwise_ops_under_a_mask_gather_nothing(yard, function):
    x, y = np.random.default_rng(0).standard_normal((2, 9, 11))
    found, steps = profiled(yard, function, x, y)
    assert [step.kernel for step in steps if "view" not in step.kernel] == [LOOPS]
    np.testing.assert_allclose(found, function(x, y), 1e-14, strict=True)


def under_another_mask(x):
    x[x > 2] = x[x < -2] * 2


def with_a_vector(x):
    x[x > 2] = x[x > 2] + np.arange(3)


def in_turn(x):
    x[x > 2] = np.cumsum(x[x > 2] + 1)


def with_exponents_left_out(x):
    x[x > 2] = 2 ** x[x > 2]


def after_a_write(x):
    old = x[x > 2] + 1
    x -= 1
    x[x < -3] = old


@heavy
@pytest.mark.parametrize(
    "update", [under_another_mask, with_a_vector, in_turn, with_exponents_left_out, after_a_write]
)
def test_updates_that_must_gather(yard, update):
    expected = np.arange(-5, 6)
    yard.jit(update)(x := yard.put(expected))
    update(expected)
    assert_same(x.numpy(), expected)


@heavy
def test_a_gradient_takes_no_slope_from_outside_the_mask(yard):
    def loss(x):
        return np.sqrt(x[x > 0]).sum()

    x = np.array([-1.0, 4, 0, 16])
    assert_same(yard.jit(opyard.grad(loss))(x), np.array([0, 0.25, 0, 0.125]))


def test_masks_that_are_computed_alike_are_measured_once(yard):
    def function(x):
        return np.sort(x[x > 0]) + np.cumsum(x[x > 0])

    x = np.arange(-3.0, 7)
    found, steps = profiled(yard.using(fuse=False), function, x)
    assert_same(found, function(x))
    assert [step.op for step in steps].count("nonzero") == 1
