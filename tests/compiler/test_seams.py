"""The readers of joins and slices, which are computed piece by piece, against NumPy."""

import numpy as np
import pytest

import opyard
from support.ops_values import assert_same

heavy = pytest.mark.heavy
SHAPE = (260, 270)
MODES = ["constant", "edge", "reflect", "symmetric", "wrap"]


def data(shape=SHAPE, seed=0):
    return np.random.default_rng(seed).integers(-9, 10, shape).astype("float32")


def checked(yard, function, *arrays):
    """The steps that compute."""
    with yard.profile() as steps:
        assert_same(yard.jit(function, out="numpy")(*arrays), function(*arrays))
    return [step for step in steps if "view" not in step.kernel and step.op != "blank"]


def periodic(u):
    return np.roll(u, 1, 0) + np.roll(u, -1, 0) + np.roll(u, 1, 1) + np.roll(u, -1, 1) - 4 * u


def assert_fills_one_array(steps, cells):
    """Each step does the whole of the arithmetic for its own part of the result."""
    assert len(steps) == cells
    assert all({"subtract", "add", "update_slice"} <= set(step.ops) for step in steps)


def test_a_periodic_stencil_is_one_pass(yard):
    assert_fills_one_array(checked(yard, periodic, data()), 9)


@heavy
def test_seams_move_with_the_lengths(yard):
    jitted = yard.jit(periodic)
    for shape in [(300, 280), (290, 301), (2, 40_000), (3, 5)]:
        assert_same(jitted(data(shape)), periodic(data(shape)))


@heavy
@pytest.mark.parametrize("mode", MODES)
def test_a_stencil_over_a_border_is_one_pass(yard, mode):
    def function(u):
        p = np.pad(u, 1, mode)
        return p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * u

    assert_fills_one_array(checked(yard, function, data()), 9)


def test_only_the_slice_of_an_elementwise_result_is_computed(yard):
    (step,) = checked(yard, lambda a, b: (a * b + b[0])[1::2, None, -3] - 1, data(), data(seed=1))
    assert step.outputs[0].endswith("float32[130,1]")


def test_a_fault_is_found_in_what_a_slice_drops(yard):
    with pytest.raises(opyard.InvalidCall, match="negative integer powers"):
        yard.jit(lambda a: (2**a)[1:] + 1)(np.arange(-1, 5))


def random_expression(rng, x, shape, depth):
    """An array of that shape, made from parts of `x`."""

    def operand(shape):
        return random_expression(rng, x, tuple(map(int, shape)), depth - 1)

    axis, kind = int(rng.integers(2)), rng.integers(6) if depth else None
    unit, width = np.eye(2, dtype=int)[axis], int(rng.integers(1, 4))
    if kind == 0:
        return np.roll(operand(shape), int(rng.integers(-3, 4)), axis)
    if kind == 1 and shape[axis] > width:
        parts = [operand(shape - width * unit), operand(np.where(unit, width, shape))]
        return np.concatenate(parts[:: rng.choice([-1, 1])], axis)
    if kind == 2 and min(shape) > 8:
        return np.pad(operand(np.subtract(shape, width + 1)), (width, 1), str(rng.choice(MODES)))
    if kind == 3 and shape[axis] < 400:
        step = int(rng.choice([1, -1, 2, -2]))
        longer = operand(np.where(unit, shape[axis] * abs(step) + width, shape))
        key = (slice(None),) * axis
        return longer[(*key, slice(None, None, step))][(*key, slice(-shape[axis], None))]
    if kind == 4:
        return operand(shape) - operand(np.where(unit, 1, shape))
    if depth:
        return operand(shape) + 2 * operand(shape)
    return x[width : width + shape[0], : shape[1]]


@pytest.mark.parametrize("seed", [pytest.param(x, marks=[heavy] * (x > 0)) for x in range(24)])
def test_random_expressions_of_joins_and_slices(yard, seed):
    def function(x):
        return random_expression(np.random.default_rng(seed), x, SHAPE, 3) + 1

    checked(yard, function, data((810, 810)))
