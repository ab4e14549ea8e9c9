"""The op types that draw random numbers, by their distributions."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import stats

import opyard
from support.models import assert_matches, load, model, normal

COUNT = 20_000
UNLIKELY = 1e-7
"""A test of right numbers fails this often."""
NOISE = "(float[n] x) => (y) { noise = RandomNormalLike%s(x) y = Add(x, noise) }"
ZEROS = np.zeros(COUNT, np.float32)


@pytest.mark.parametrize(
    ("node", "distribution", "dtype"),
    [
        (f"RandomNormal<shape = [{COUNT}], mean = 3.0, scale = 2.0>()", stats.norm(3, 2), "f4"),
        ("RandomNormalLike<dtype = 11>(x)", stats.norm(), "f8"),
        (f"RandomUniform<shape = [{COUNT}], low = -1.0, high = 3.0>()", stats.uniform(-1, 4), "f4"),
        ("RandomUniformLike(x)", stats.uniform(), "f4"),
    ],
)
def test_each_call_draws_afresh(yard, node, distribution, dtype):
    op = load(yard, model(f"(float[n] x) => (y) {{ y = {node} }}"))
    first, second = op(ZEROS), op(ZEROS)
    assert (first.shape, first.dtype) == (ZEROS.shape, dtype)
    assert stats.kstest(first, distribution.cdf).pvalue > UNLIKELY
    assert stats.pearsonr(first, second).pvalue > UNLIKELY


def test_no_two_draws_share_their_numbers(yard):
    text = "(float[n] x) => (a, b) { a = RandomNormalLike(x) b = RandomNormalLike(x) }"
    op = load(yard, model(text))
    outer = yard.register_op("random.outer", lambda x: (*op(x), *op(x)))
    thrice = yard.jit(lambda x: (*op(x), *outer(x)))
    draws = np.array([*thrice(ZEROS), *thrice(ZEROS)])
    assert abs(np.corrcoef(draws) - np.eye(len(draws))).max() < 6 / COUNT**0.5


def test_calls_that_wait_together_draw_their_own_numbers(yard):
    op = load(yard, model(NOISE % ""))
    with ThreadPoolExecutor(8) as threads:
        assert len({each.tobytes() for each in threads.map(op, [ZEROS] * 64)}) == 64
    assert yard.explain(op.schema.name, ZEROS).batching.max_size == 1


def test_a_seed_gives_the_same_numbers_at_each_call(yard):
    one, other = (load(yard, model(NOISE % f"<seed = {seed}>")) for seed in (1.5, 2.5))
    np.testing.assert_array_equal(one(ZEROS), one(ZEROS))
    assert stats.pearsonr(one(ZEROS), other(ZEROS)).pvalue > UNLIKELY


def test_a_random_length_keeps_its_distribution_though_it_needs_several_plans(yard):
    """A count of 0 or 1 fails the guards of the plan for more, and the call starts again."""
    text = "(float[3] p) => (y, coins) { coins = Bernoulli(p) y = NonZero(coins) }"
    op, counts = load(yard, model(text)), []
    for _ in range(600):
        places, coins = op(np.float32([0.5] * 3))
        np.testing.assert_array_equal(places, np.nonzero(coins))
        counts.append(places.size)
    assert stats.chisquare(np.bincount(counts), np.array([1, 3, 3, 1]) * 75).pvalue > UNLIKELY


def test_multinomial(yard):
    op = load(
        yard, model(f"(float[b, c] x) => (y) {{ y = Multinomial<sample_size = {COUNT}>(x) }}")
    )
    shares = np.array([[1, 4, 0, 5], [7, 2, 1, 0]]) / 10
    drawn = op(np.log(shares, where=shares > 0, out=np.full((2, 4), -np.inf)).astype("f4") + 900)
    assert drawn.dtype == np.int32
    for row, share in zip(drawn, shares, strict=True):
        counts = np.bincount(row, minlength=4)[share > 0]
        assert stats.chisquare(counts, share[share > 0] * COUNT).pvalue > UNLIKELY


def test_dropout_cannot_drop_everything(yard):
    text = "(float[3] x) => (y) <float all = {1}, bool on = {1}> { y = Dropout(x, all, on) }"
    with pytest.raises(opyard.InvalidCall, match="The ratio is from 0 up to 1"):
        load(yard, model(text))


def test_dropout_drops_only_in_training(yard):
    text = "(float[n] x, float ratio, bool trains) => (y, m) { y, m = Dropout(x, ratio, trains) }"
    op, x, ratio = load(yard, proto := model(text)), normal(COUNT), np.float32(0.25)
    assert_matches(op, proto, x, ratio, np.False_)
    y, is_kept = op(x, ratio, np.True_)
    np.testing.assert_allclose(y, x * is_kept / 0.75, rtol=1e-6, strict=True)
    assert stats.binomtest(int(is_kept.sum()), COUNT, 0.75).pvalue > UNLIKELY
