"""The conversions and the elementary functions that generated kernels carry inline."""

import numpy as np
import pytest
from scipy import special

from support.devices import KIND, LOOPS, REFERENCE
from support.ops_values import HALVES, assert_close, assert_same, edges, rounded, wide

FLOAT32 = np.dtype("float32")
EXP_ULPS = {"cpu": 1, "cuda": 2}[KIND]  # a GPU has CUDA's expf, with the bound that NVIDIA gives


@pytest.fixture(scope="module")
def loops(yard):
    return yard.using(kernel=LOOPS).ops


def every_value(dtype):
    return np.arange(2**16, dtype=np.uint16).view(dtype)


def rounded_in_registers(yard, x, dtype):
    """Fused, so the 16-bit value is never stored."""
    return yard.jit(lambda x: x.astype(dtype).astype(FLOAT32))(x)


def floats_in_steps(step, start=0, stop=2**32):
    return np.arange(start, stop, step, dtype=np.int64).astype(np.uint32).view(FLOAT32)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_16_bit_float_widens_exactly_and_comes_back(loops, dtype):
    x = every_value(dtype)
    widened = loops.astype(x, FLOAT32)
    assert_same(widened, rounded(wide(x), FLOAT32))
    assert_same(loops.astype(widened, dtype), x)


@pytest.mark.parametrize("kernel", [REFERENCE, LOOPS])
@pytest.mark.parametrize("source", ["float32", "float64"])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_tie_and_its_neighbours_round_to_the_nearest_even(yard, dtype, source, kernel):
    values = wide(every_value(dtype)[: 2**15])
    values = values[: np.argmax(np.isinf(values)) + 1]
    bounds = np.append(values[:-1], 2 * values[-2] - values[-3])
    ties = ((bounds[:-1] + bounds[1:]) / 2).astype(source)
    below, above = values[:-1], values[1:]
    x = np.stack([np.nextafter(ties, -np.inf), ties, np.nextafter(ties, np.inf)])
    nearest = np.stack([below, np.where(np.arange(len(ties)) % 2, above, below), above])
    actual = yard.using(kernel=kernel).ops.astype(np.stack([x, -x]), dtype)
    assert_same(actual, np.stack([nearest, -nearest]).astype(dtype))
    if kernel == LOOPS:
        assert_same(rounded_in_registers(yard, x, dtype), nearest.astype(FLOAT32))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_floats_of_every_size_and_every_nan_narrow_as_in_numpy(yard, loops, dtype):
    nans = [floats_in_steps(1, start, start + 99) for start in (0x7F800000, 2**31 - 99, 2**32 - 99)]
    x = np.concat([floats_in_steps(16_411), *nans])
    with np.errstate(all="ignore"):
        assert_same(loops.astype(x, dtype), x.astype(dtype))
        assert_same(rounded_in_registers(yard, x, dtype), x.astype(dtype).astype(FLOAT32))


@pytest.mark.parametrize("step", [8191, pytest.param(509, marks=pytest.mark.heavy)])
@pytest.mark.parametrize(
    ("name", "exact", "ulps"), [("exp", np.exp, EXP_ULPS), ("erf", special.erf, 6)]
)
def test_an_inline_function_is_accurate_over_all_floats(loops, name, exact, ulps, step):
    dense = [np.linspace(-end, end, 100_001, dtype=FLOAT32) for end in (5, 110)]
    x = np.concat([floats_in_steps(step), *dense, edges(FLOAT32)])
    with np.errstate(all="ignore"):
        assert_close(loops[name](x), exact(wide(x)), FLOAT32, ulps=ulps, signed_zeros=True)


def test_erf_is_odd_and_never_leaves_its_range(loops):
    x = np.linspace(0, 6, 100_001, dtype=FLOAT32)
    assert_same(loops.erf(-x), -loops.erf(x))
    assert loops.erf(x).max() == 1


def test_exp_overflows_at_the_same_float_as_the_true_function(loops):
    last = np.float32(88.72283)
    assert np.isinf(loops.exp(np.array([last, np.nextafter(last, 100)]))).tolist() == [False, True]
