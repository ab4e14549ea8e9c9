"""Partials that are far larger than their total give what one device gives."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opyard
from support.clusters import boxings, normal

pytestmark = pytest.mark.heavy

TWO = (0, 1)
FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]


def split(yard, x, placement=TWO):
    return yard.put(x, sbp="S(0)", placement=placement)


def test_a_total_is_taken_before_it_is_scaled_up_or_divided_by_an_array(yard):
    x, y, m = (split(yard, np.float32(each)) for each in ([1e30, -1e30], [3, -1], [0, 0]))
    for way in (lambda function: function, yard.jit):
        assert float(way(lambda x: x.sum() * 1e9)(x)) == 0
        assert float(way(lambda y, m: y.sum() / m.sum())(y, m)) == np.inf
        assert float(way(lambda y: y.sum() * np.inf)(y)) == np.inf


@pytest.mark.parametrize("dtype", [*FLOATS[:3], np.complex64])
@pytest.mark.parametrize("shape", [(4,), (4, 3), (4, 40_000)], ids=str)
def test_a_shard_may_overflow_where_the_whole_sum_does_not(yard, dtype, shape):
    most = float(ml_dtypes.finfo(dtype).max)
    x = np.broadcast_to(np.array([most, most, -most, -most / 2], dtype), shape[::-1]).T.copy()
    total = split(yard, x).sum(axis=0)
    assert (total.sbp, total.dtype) == ("P", dtype)
    assert_array_equal(total.numpy(), np.full(shape[1:], most / 2, dtype))
    assert_array_equal((total + total).numpy(), np.full(shape[1:], most, dtype))


def test_a_shards_sum_is_not_rounded_before_the_whole(yard):
    assert float(split(yard, np.float32([1e8, 1, -1e8, 0])).sum()) == 1


def test_two_products_near_overflow_add_up(yard):
    x, ones = split(yard, np.float32([3e38, -3e38])), split(yard, np.float32([1, 1]))
    product = x @ ones
    assert ((product + product).sbp, float(product + product)) == ("P", 0)


def test_a_float16_total_that_overflows_stays_infinite(yard):
    assert float(split(yard, np.float16([40000, 40000])).sum() / 2) == np.inf


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_means_and_sums_of_sums_stay_partial(yard, dtype):
    def combined(x):
        return np.concat([x.mean(axis=0) * 0.5 - x.sum(axis=0), (x.T @ x).sum(axis=0)[::-1]])

    x = normal(6, 4).astype(dtype)
    a, jitted = split(yard, x), yard.jit(combined)
    assert (jitted(a).sbp, jitted.explain(a).bytes_moved) == ("P", 0)
    assert_allclose(jitted(a).numpy(), combined(x), rtol=1e-5)


def test_a_products_partials_travel_in_float32_and_a_sums_copies_no_shard(yard):
    a = split(yard, x := normal(4096, 64).astype(np.float32))
    gram = yard.jit(lambda x: (x.T @ x).to_sbp("B")).explain(a)
    assert boxings(gram) == [("all-reduce", 2 * 64 * 64 * 4)]
    sums = yard.jit(lambda x: x.sum(axis=0)).explain(a)
    assert [step.kernel for step in sums.steps] == ["loops"]
    assert sums.peak_bytes < x.nbytes / 2


def test_integer_partials_wrap_as_their_total_does(yard):
    def scaled(x, w):
        total = x.sum(axis=0, dtype=np.int8)
        return -(total * w[0]) @ w, total // 3, total.astype(np.int32) * 1000

    x, w = np.int8([[100, -7], [90, 127], [-128, 55], [3, 101]]), np.int8([[7, -90], [11, 3]])
    found = yard.jit(scaled)(split(yard, x), w)
    assert found[0].sbp == "P"
    for ours, numpys in zip(found, scaled(x, w), strict=True):
        assert_array_equal(ours.numpy(), numpys, strict=True)


def with_totals(x, by):
    total, square = x.sum(axis=0), np.diag(by)
    weighed = opyard.grad(lambda w: (x * w).sum())(np.ones_like(by))
    return [
        *(total * by, by * total, total / by, total @ square, square @ total),
        *(total * 1024, total * 0, total / 0, total * np.inf, total * -0.5, total / 2**-20),
        *(1 / -total, 1 / (total * 0.5), total + total, total - total[::-1], x.mean(axis=0)),
        *(np.einsum("i,i->i", total, by), np.where(by > 0, total, total * by)),
        *(total.astype(np.float16), total.astype(np.float64) * by, weighed * by),
    ]


@pytest.mark.parametrize("dtype", FLOATS)
def test_what_follows_a_sum_of_extreme_values_is_as_on_one_device(yard, dtype):
    """Each column is a few multiples of one power of two, so its sum is exact in any order."""
    rng, limits = np.random.default_rng(15), ml_dtypes.finfo(dtype)
    # float64 has nothing wider to accumulate in, on one device either.
    largest = limits.maxexp - (8 if dtype == np.float64 else 3)
    factors = [0, -0.0, np.inf, -np.inf, np.nan, 1, -2, 2.0**largest, float(limits.tiny)]
    jitted = yard.jit(with_totals, out="numpy")
    for trial in range(6):
        multiples = rng.integers(-7, 8, (6, 16))
        multiples[3:] = -rng.permuted(multiples[:3], axis=0)
        multiples[rng.integers(6), ::2] //= 2
        x = (multiples * 2.0 ** (largest, 0, limits.minexp + 8)[trial % 3]).astype(dtype)
        by = rng.choice(factors, 16).astype(dtype)
        found = jitted(split(yard, x, TWO), by)
        for at, pair in enumerate(zip(found, jitted(x, by), strict=True)):
            ours, alone = (each.astype(np.float64) for each in pair)
            assert_allclose(ours, alone, 8 * float(limits.eps), err_msg=f"{trial=}, {at=}")
