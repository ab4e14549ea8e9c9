"""The tiled attention kernel, against float64 NumPy."""

import numpy as np
import pytest

from support.ops_values import FLOATS, assert_close
from support.oracles import ORACLES
from support.sweeps import slow

pytestmark = pytest.mark.cpu

INF, NAN = np.inf, np.nan


def expected_of(q, k, v, mask=None, **attributes):
    wide = [x.astype(np.float64) for x in (q, k, v)]
    with np.errstate(all="ignore"):
        return ORACLES["attention"].compute(*wide, mask, **attributes)


def check(yard, q, k, v, mask=None, **attributes):
    actual = yard.using(kernel="tiled").ops.attention(q, k, v, mask, **attributes)
    expected = expected_of(q, k, v, mask, **attributes)
    assert_close(actual, expected, q.dtype, ulps=32 if q.itemsize > 2 else 2, scale=1)


def normal(rng, *shape, dtype="float32"):
    return rng.standard_normal(shape).astype(dtype)


@pytest.mark.parametrize("dtype", [*FLOATS[2:], *slow(FLOATS[:2])], ids=str)
def test_random_shapes_masks_and_broadcasts(yard, dtype):
    rng = np.random.default_rng(0)
    for _ in range(80):
        queries = rng.choice([1, rng.integers(1, 4), *rng.integers(4, 70, 2)])
        keys = rng.choice([1, 2, 7, 33, 128, 129, 300])
        width, value_width = rng.choice([*rng.integers(1, 40, 4), 16, 80], 2)
        q = normal(rng, 2, 3, queries, width, dtype=dtype)
        k = normal(rng, *[(2, 3), (3,), (2, 1), ()][rng.integers(4)], keys, width, dtype=dtype)
        v = normal(rng, *[(2, 3), (1, 1)][rng.integers(2)], keys, value_width, dtype=dtype)
        shape = [(), (keys,), (queries, 1), (queries, keys), (2, 1, 1, keys), (3, queries, keys)]
        floats = normal(rng, *shape[rng.integers(6)])
        mask = [None, floats > -0.5, floats, np.where(floats > 0, 0, -INF)][rng.integers(4)]
        check(yard, q, k, v, mask, causal=bool(rng.integers(2)))


def test_it_reads_resident_views_where_they_lie(yard):
    rng = np.random.default_rng(0)
    whole, keeps = normal(rng, 3, 150, 2, 150), normal(rng, 150, 300) > 0

    def attend(attention, whole, keeps):
        q, k, v = whole[0].transpose(1, 0, 2), whole[1].transpose(1, 2, 0), whole[2, ::-1, 0, ::3]
        return attention(q, k, v, keeps[:, ::2].T)

    ours = yard.jit(lambda *arrays: attend(yard.ops.attention, *arrays), out="numpy")
    resident = yard.put(whole), yard.put(keeps)
    assert [(step.op, step.kernel) for step in ours.explain(*resident).steps] == [
        ("attention", "tiled")
    ]
    assert_close(ours(*resident), attend(expected_of, whole, keeps), "float32", ulps=32, scale=1)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("spoilt", range(4), ids=["q", "k", "v", "mask"])
def test_nan_and_infinity_reach_what_they_do_in_numpy(yard, causal, spoilt):
    rng = np.random.default_rng(0)
    for odd in (NAN, INF, -INF):
        for row in (0, 140, 299):
            arrays = [*normal(rng, 3, 300, 5), normal(rng, 300, 300)]
            arrays[spoilt][row, -1] = odd
            check(yard, *arrays, causal=causal)
            check(yard, *arrays[:3], causal=causal)
            check(yard, *arrays[:3], arrays[3] > -1, causal=causal)
            check(yard, arrays[0][:3], *arrays[1:3], arrays[3][:3], causal=causal)


@pytest.mark.parametrize(("heads", "queries"), [(6, 1), (6, 2), (6, 9), (40, 1)])
def test_grouped_heads_share_their_keys_and_values(yard, heads, queries):
    rng = np.random.default_rng(0)
    q, (k, v) = normal(rng, 3, heads, queries, 16), normal(rng, 2, 3, 2, 70, 16)
    repeated = [np.repeat(x, heads // 2, axis=1) for x in (k, v)]
    for shape in ((70,), (3, 1, queries, 70), (heads, 1, 70)):
        mask = normal(rng, *shape) > -1
        actual = yard.using(kernel="tiled").ops.attention(q, k, v, mask, grouped=True)
        assert_close(actual, expected_of(q, *repeated, mask), q.dtype, ulps=32, scale=1)
    with pytest.raises(ValueError, match="divides the 5 of q"):
        yard.ops.attention(q[:, :5], k, v, grouped=True)


@pytest.mark.parametrize("queries", [1, 64])
def test_a_million_keys_neither_drift_nor_need_room_for_their_scores(yard, queries):
    q, k = np.ones((queries, 2), np.float32), np.ones((2**20, 2), np.float32)
    tiled, v = yard.using(kernel="tiled"), k * np.float32(0.1)
    np.testing.assert_allclose(tiled.ops.attention(q, k, v), v[:queries], rtol=2e-5)
    assert tiled.explain("attention", q, k, v).peak_bytes < k.nbytes


def test_huge_values_overflow_no_sooner_than_their_mean_does(yard):
    q, v = np.zeros((1000, 4), np.float32), np.full((1000, 4), 3e38, np.float32)
    for count in (1, 1000):
        actual = yard.using(kernel="tiled").ops.attention(q[:count], q, v)
        np.testing.assert_allclose(actual, v[:count], rtol=1e-5)


@pytest.mark.heavy
def test_the_expansion_takes_very_many_queries_in_blocks(yard):
    rng = np.random.default_rng(0)
    q, k, v = rng.standard_normal((3, 16_401, 8), np.float32)
    mask = rng.random((16_401, 1)) < 0.9
    whole = yard.using(kernel="tiled").ops.attention(q, k, v, mask, causal=True)
    in_blocks = yard.using(kernel="expansion").ops.attention(q, k, v, mask, causal=True)
    assert_close(in_blocks, whole, q.dtype, ulps=32, scale=1)
