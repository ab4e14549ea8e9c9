"""Complex numbers as scalars of a nest, against NumPy."""

import itertools

import numpy as np
import pytest

import opyard
from compiler.checks import generated
from support.devices import LOOPS
from support.ops_values import assert_close, assert_same, edges, ordinary

heavy = pytest.mark.heavy
COMPLEXES = ["complex64", pytest.param("complex128", marks=heavy)]


def whole_numbers(shape, dtype):
    """Their sums and products are exact."""
    real, imag = np.random.default_rng(len(shape)).integers(-5, 6, (2, *shape))
    return (real + 1j * imag).astype(dtype)


@pytest.mark.parametrize("dtype", COMPLEXES)
def test_complex_arithmetic_is_one_pass(yard, dtype):
    def function(z):
        return np.abs(z * z + z) + (np.exp(-z) / (z.conj() - 3)).imag

    z = ordinary(np.random.default_rng(0), (37, 101), np.dtype(dtype))
    found, steps = generated(yard, function, z)
    assert len(steps) == 1
    assert_close(found, function(z.astype("complex128")), z.real.dtype, ulps=16, scale=10)


MOVES = {
    "transposed": lambda z, at: z.T * z[::-1, 0] - 2j,
    "gathered": lambda z, at: np.where(z[at] == z[0], 1, z[at]),
    "joined": lambda z, at: np.concatenate([z.real, z**2 - z**3, z[:, ::-2]], axis=1),
    "centred": lambda z, at: z - z.sum(1, keepdims=True),
    "columns": lambda z, at: (z * z).sum(0),
    "total": lambda z, at: (z + 1).sum(),
    "running": lambda z, at: np.cumsum(z, 0) + np.cumsum(z, 1),
}


@pytest.mark.parametrize("shape", [(41, 67), pytest.param((3, 70_001), marks=heavy)], ids=str)
@pytest.mark.parametrize("dtype", COMPLEXES)
@pytest.mark.parametrize("name", [pytest.param(x, marks=[heavy] * (x != "centred")) for x in MOVES])
def test_complex_numbers_are_moved_and_summed(yard, name, dtype, shape):
    z, at = whole_numbers(shape, dtype), np.array([2, -1, 0, 2])
    assert_same(generated(yard, MOVES[name], z, at)[0], MOVES[name](z, at))


@heavy
@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
@pytest.mark.parametrize("name", ["abs", "exp", "divide", "equal", "isnan", "isinf", "isfinite"])
def test_complex_edge_values_give_what_they_do_in_numpy(yard, name, dtype):
    real = np.finfo(dtype).dtype
    values = [*edges(real), np.log(np.finfo(real).max) + 0.2]
    z = np.array(list(itertools.product(values, repeat=2)), real).view(dtype)
    args = [z, z.T][: getattr(np, name).nin]
    found = yard.using(kernel=LOOPS).ops[name](*args)
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(*args)
    for part in (np.real, np.imag):
        assert_close(part(found), part(expected), part(expected).dtype, ulps=6)


@heavy
@pytest.mark.parametrize("shape", [(), (7, 9)], ids=str)
def test_a_loop_carries_complex_numbers_and_counts_positions(yard, shape):
    def step(z, c):
        positions = z.__array_namespace__().arange(1, 100)
        return (z * 1j + c).conj() + (z.real * positions).sum() % 3

    def function(c):
        return opyard.scan(lambda z, x: (step(z, c) + x, None), c, np.arange(20))[0]

    c = expected = np.asarray(whole_numbers(shape, complex)).reshape(*shape, 1)
    for x in range(20):
        expected = step(expected, c) + x
    assert_same(yard.jit(function)(c), expected)
