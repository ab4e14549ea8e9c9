"""Random numbers depend on the seed, the stream and the position, and on nothing else."""

import numpy as np
import pytest
from scipy import stats

import opyard
from support import random_oracles as oracle
from support.ops_values import FLOATS
from support.traces import Traces

KNOWN_ANSWERS = [
    (0, 0, 0x6B200159_99BA4EFE),
    (2**64 - 1, 2**64 - 1, 0x1CB996FC_BB002BE7),
    (0x13198A2E_03707344, 0x243F6A88_85A308D3, 0xC4923A9C_483DF7A0),
]
"""The keys, counters and results that Threefry's authors published with it."""


def test_the_generator_gives_the_published_answers(yard):
    keys, counters, expected = np.array(KNOWN_ANSWERS, np.uint64).T
    np.testing.assert_array_equal(yard.ops.threefry(keys, counters), expected)
    np.testing.assert_array_equal(oracle.threefry(keys, counters), expected)


def test_a_number_depends_on_its_position_and_not_on_the_shape(unfused):
    long = unfused.ops.random_uniform(7, 3000)
    np.testing.assert_array_equal(long, oracle.random_uniform(7, 3000))
    np.testing.assert_array_equal(unfused.ops.random_uniform(7, (4, 1, 5, 6)).ravel(), long[:120])


@pytest.mark.parametrize("seed", [-1, 2**64 - 1, np.int8(-1), np.uint64(2**64 - 1)])
def test_a_seed_is_any_integer_of_64_bits(yard, seed):
    np.testing.assert_array_equal(yard.ops.random_uniform(seed, 4), oracle.random_uniform(-1, 4))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_uniform_numbers_of_any_dtype_stay_below_one(unfused, dtype):
    drawn = unfused.ops.random_uniform(1, (100, 100), dtype)
    np.testing.assert_array_equal(drawn, oracle.random_uniform(1, (100, 100), dtype), strict=True)
    assert 0 <= drawn.min() < drawn.max() < 1


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        (5, 6, "uint8"),
        (-128, 128, "int8"),
        (0, 2**32, "uint32"),
        (-1, 2**32, "int64"),
        (1, 3 * 2**62, "uint64"),
        (-(2**63), 2**63, "int64"),
    ],
)
def test_integers_cover_any_range(unfused, low, high, dtype):
    arguments = (3, 500, low, high, dtype)
    expected = oracle.random_integers(*arguments)
    np.testing.assert_array_equal(unfused.ops.random_integers(*arguments), expected, strict=True)


def test_draws_follow_their_distributions_and_are_independent(unfused):
    ops, shape = unfused.ops, (200, 200)
    uniform = ops.random_uniform(0, shape).ravel()
    assert stats.kstest(uniform, "uniform").pvalue > 0.001
    assert stats.kstest(ops.random_normal(0, shape).ravel(), "norm").pvalue > 0.001
    assert stats.chisquare(np.bincount(ops.random_integers(0, shape, 0, 37).ravel())).pvalue > 0.001
    neighbours = ops.random_uniform(1, shape), ops.random_uniform(0, shape, stream=1)
    for other in (*neighbours, np.roll(uniform, 1)):
        pairs, _, _ = np.histogram2d(uniform, other.ravel(), 10, [(0, 1)] * 2)
        assert stats.chisquare(pairs.ravel()).pvalue > 0.001


def test_dropout_is_fused_and_its_gradient_has_the_same_mask(yard):
    def loss(x, seed):
        return (x * (yard.ops.random_uniform(seed, x.shape, x.dtype) >= 0.25)).sum()

    x, gradient = np.ones((40, 64), np.float32), yard.jit(opyard.grad(loss))
    kept = oracle.random_uniform(5, x.shape, x.dtype) >= 0.25
    np.testing.assert_array_equal(gradient(x, np.int64(5)), kept)
    large, twice = opyard.Spec((1000, 1000), "float32"), yard.jit(lambda x: loss(x, 1) + loss(x, 2))
    assert twice.explain(large).peak_bytes < large.nbytes // 10


def test_a_new_seed_costs_no_new_trace(unfused):
    traces, counter = Traces(), unfused.put(np.zeros((), np.int64))

    @unfused.jit(out="numpy")
    def draw(seed):
        traces.note()
        counter[...] += 1
        return unfused.ops.random_uniform(seed, 3), unfused.ops.random_uniform(counter, 3, stream=1)

    for step in range(1, 4):
        given, counted = draw(np.int64(10 * step))
        np.testing.assert_array_equal(given, oracle.random_uniform(10 * step, 3))
        np.testing.assert_array_equal(counted, oracle.random_uniform(step, 3, stream=1))
    assert len(traces) == 1


@pytest.mark.parametrize(
    ("op", "args", "kwargs", "message"),
    [
        ("random_uniform", (np.arange(2), 3), {}, "A seed is one integer"),
        ("random_uniform", (0.5, 3), {}, "does not take float64"),
        ("random_uniform", (0, 3), {"stream": -1}, "A stream is from 0"),
        ("random_normal", (0, 3, "int32"), {}, "floats, not int32"),
        ("random_integers", (0, 3, 0, 2, "float32"), {}, "integers, not float32"),
        ("random_integers", (0, 3, 2, 2), {}, "no range of int64"),
        ("random_integers", (0, 3, 0, 257, "uint8"), {}, "no range of uint8"),
    ],
)
def test_a_bad_draw_is_refused(yard, op, args, kwargs, message):
    with pytest.raises(opyard.InvalidCall, match=message):
        yard.ops[op](*args, **kwargs)
