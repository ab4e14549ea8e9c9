"""Small inputs that array systems tend to get wrong, by every way of running them."""

import numpy as np
import pytest

import opyard
from support.devices import LOOPS, REFERENCE
from support.ops_values import BFLOAT16, HALVES, assert_close, assert_same, rounded, wide
from support.ops_ways import run_function

INF, NAN = np.inf, np.nan


@pytest.fixture(params=[REFERENCE, LOOPS, "fused", "unfused"])
def compute(request, yard):
    return lambda function, *args: run_function(yard, request.param, function, *args)


@pytest.fixture(params=["fused", "unfused"])
def plan(request, yard):
    """For functions with a step that a pinned `loops` would decline."""
    return lambda function, *args: run_function(yard, request.param, function, *args)


def f32(*values):
    return np.array(values, np.float32)


def test_softmax_gives_a_masked_score_no_weight_and_never_overflows(yard, compute):
    scores = f32([-INF, 0], [900, 900], [-900, 900])
    assert_same(compute(yard.ops.softmax, scores), f32([0, 1], [0.5, 0.5], [0, 1]))
    logarithms = compute(yard.ops.log_softmax, scores)
    assert_close(logarithms, [[-INF, 0], [-np.log(2)] * 2, [-1800, 0]], "float32", ulps=4)


def test_a_query_that_sees_no_key_gives_zeros_with_or_without_a_mask(yard, plan):
    q, k, v = f32([1], [-INF]), f32([1], [2]), f32([5], [5])
    assert_close(plan(yard.ops.attention, q, k, v), [[5], [0]], "float32", ulps=2)
    masked = plan(yard.ops.attention, k, k, v, np.array([[True, False], [False, False]]))
    assert_same(masked, f32([5], [0]))


def test_attention_over_no_keys_gives_zeros(yard, plan):
    q, k, v = (np.ones(shape, np.float32) for shape in ((2, 4), (0, 4), (0, 3)))
    assert_same(plan(yard.ops.attention, q, k, v), np.zeros((2, 3), np.float32))


def test_16_bit_floats_accumulate_in_float32(yard, compute):
    x = np.array([40000, 40000, -40000], np.float16)
    assert_same(compute(np.sum, x), np.float16(40000))
    assert_same(compute(np.mean, abs(x)), np.float16(40000))
    assert_same(compute(yard.ops.rms_norm, x), np.array([1, 1, -1], np.float16))
    assert_same(compute(np.sum, np.ones(1000, BFLOAT16)), np.array(1000, BFLOAT16))


def test_norms_and_variances_survive_a_large_mean(yard, compute):
    x = f32(40000, 40002)
    exact = np.array([-1, 1]) / np.sqrt(1 + 1e-5)
    assert_close(compute(yard.ops.layer_norm, x), exact, "float32", ulps=2)
    assert_same(compute(np.var, x), np.float32(1))


@pytest.mark.parametrize("shape", [(4_000_000, 2), (2, 4_000_000)], ids=str)
def test_a_long_sum_is_accurate_along_every_axis(plan, shape):
    x, axis = np.full(shape, 0.1, np.float32), shape.index(4_000_000)
    total, mean, everything = plan(lambda x: (x.sum(axis), x.mean(axis), x.sum()), x)
    tenth = float(np.float32(0.1))
    assert_close(total, [4e6 * tenth] * 2, "float32", ulps=1)
    assert_close(mean, [tenth] * 2, "float32", ulps=2)
    assert_close(everything, 8e6 * tenth, "float32", ulps=1)


@pytest.mark.parametrize("way", [REFERENCE, "fused"])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_long_float64_sum_is_accurate_along_every_axis(yard, way, axis):
    x = np.ascontiguousarray(np.moveaxis(np.full((2**20, 2), 0.1), 0, axis))
    total = run_function(yard, way, lambda x: x.sum(axis), x)
    # Adding in one run is off by about 100,000 ulps. Blocks keep it to a few hundred.
    assert_close(total, [0.1 * 2**20] * 2, "float64", ulps=512)


def test_integer_division_floors_and_never_traps(compute):
    low = np.iinfo(np.int32).min
    a, b = np.array([[-7, 7, -7, 7, 0, low], [2, -2, -2, 0, 0, -1]], np.int32)
    quotient, rest = compute(lambda a, b: (a // b, a % b), a, b)
    assert_same(quotient, np.array([-4, -4, 3, 0, 0, low], np.int32))
    assert_same(rest, np.array([1, -1, -1, 0, 0, 0], np.int32))


def test_each_fused_node_rounds_or_wraps_to_its_own_dtype(compute):
    assert_same(compute(lambda x: (x + 1) - x, np.full(3, 2048, np.float16)), np.zeros(3, "f2"))
    assert_same(compute(lambda x: (x + x) > x, np.array([100, 1], np.int8)), [False, True])


def test_a_product_is_rounded_before_it_is_subtracted(compute):
    a = np.random.default_rng(0).standard_normal(1000).astype(np.float32)
    assert_same(compute(lambda a, b: np.sqrt(a * a - b * b), a, a.copy()), np.zeros_like(a))


def test_a_cast_to_bfloat16_rounds_to_the_nearest(compute):
    cast = compute(lambda x: x.astype(BFLOAT16), f32(1.005859375, 1.00390625, 1.01171875))
    assert cast.tolist() == [1.0078125, 1.0, 1.015625]


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_a_cast_from_float64_to_16_bits_rounds_once(compute, dtype):
    step = 2.0 ** (-7 if dtype == BFLOAT16 else -10)
    x = np.array([1 + step / 2 + 2.0**-40, 1 + 1.5 * step - 2.0**-40, 1e300, -1e-300, NAN])
    expected = rounded(np.array([1 + step, 1 + step, INF, -0.0, NAN]), dtype)
    assert_same(compute(lambda x: x.astype(dtype), x), expected)


@pytest.mark.parametrize(("dtype", "bits"), [("int32", 30), ("int64", 62), ("uint64", 63)])
def test_a_cast_from_an_integer_to_bfloat16_rounds_once(compute, dtype, bits):
    halfway = 2**bits + 2 ** (bits - 8)
    x = np.array([halfway - 1, halfway, halfway + 1, 0, 3], dtype)
    expected = [2.0**bits, 2.0**bits, 2.0**bits + 2.0 ** (bits - 7), 0, 3]
    assert wide(compute(lambda x: x.astype(BFLOAT16), x)).tolist() == expected
    if dtype != "uint64":
        assert (-wide(compute(lambda x: x.astype(BFLOAT16), -x))).tolist() == expected


def test_a_power_of_one_half_is_a_square_root_as_in_numpy(compute):
    x, roots = f32(-INF, -0.0, -1, 0, INF, 1), f32(NAN, -0.0, NAN, 0, INF, 1)
    assert_same(compute(lambda x: x**0.5, x), roots)
    assert_same(compute(lambda x, half: x**half, x, np.array(0.5, np.float32)), roots)


def test_a_negative_integer_power_is_a_value_error(compute):
    with pytest.raises(opyard.InvalidCall, match="negative integer powers") as caught:
        compute(lambda a, b: a**b + 1, np.array([2, 2]), np.array([1, -1]))
    assert isinstance(caught.value, ValueError)


def test_nan_wins_in_an_extreme_wherever_it_stands(compute):
    x = np.where(np.eye(70, dtype=bool), NAN, np.arange(70)).astype(np.float32)
    x[-1, -1] = 69
    largest, smallest = compute(lambda x: (x.max(-1), x.min(-1)), x)
    assert_same(largest, f32(*[NAN] * 69, 69))
    assert_same(smallest, f32(*[NAN] * 69, 0))


@pytest.mark.parametrize("shape", [(3000,), (2, 3000)], ids=str)
def test_nans_of_either_sign_sort_last_and_the_first_is_the_extreme(yard, shape):
    x = np.random.default_rng(0).integers(-2, 3, shape).astype(np.float32)
    x[..., 1::7], x[..., 701::600], x[..., 1000] = -0.0, -NAN, NAN
    order = np.argsort(x, stable=True)
    assert_same(yard.ops.argsort(x), order)
    assert_close(yard.ops.sort(x), np.sort(x), "float32")
    assert_same(yard.ops.topk(x, 3, largest=False)[1], order[..., :3])
    assert_same(yard.ops.topk(x, 3)[1], np.broadcast_to([701, 1000, 1301], (*shape[:-1], 3)))
    for name in ("argmax", "argmin"):
        assert_same(yard.ops[name](x, -1), np.full(shape[:-1], 701))


def test_the_last_of_many_writes_to_one_place_wins(yard):
    indices, values = np.arange(3000) % 6 - 3, np.arange(3000, dtype=np.float32)
    assert_same(yard.ops.update_at(f32(0, 0, 0), indices, values), values[-3:])


@pytest.mark.parametrize(
    "name", ["divide", "reciprocal", "sign", "maximum", "less", "greater_equal", "pow", "expm1"]
)
def test_complex_zeros_infinities_and_nans_give_what_they_do_in_numpy(yard, name):
    values = [0, 1e-20j, 2, -1j, complex(INF, 1), complex(1, -INF), complex(1, NAN)]
    x = np.array(values[:4] if name in ("pow", "expm1") else values)
    args = [x[:, None], x if name != "pow" else np.arange(-2, 4) + 0j][: getattr(np, name).nin]
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(*args)
    actual = yard.ops[name](*args)
    for part in (np.real, np.imag):
        assert_close(part(actual), part(expected), part(expected).dtype, ulps=4)


@pytest.mark.parametrize("op", ["take", "take_along_axis"])
def test_an_index_counts_from_the_end_and_stays_in_bounds(yard, compute, op):
    def gather(indices):
        return compute(lambda x, at: yard.ops[op](x, at) + 1, f32(10, 20, 30), indices)

    assert_same(gather(np.array([-1, -3])), f32(31, 11))
    late = np.zeros(100_000, np.int64)
    late[-1] = 3
    bad = [np.array([0, each]) for each in (3, -4, 2**63 - 1, -(2**63), 2**32)]
    for indices in (*bad, late, np.array([0, 2**64 - 1], np.uint64)):
        with pytest.raises(opyard.InvalidCall, match="out of bounds") as caught:
            gather(indices)
        assert isinstance(caught.value, IndexError)
    assert_same(gather(np.array([2, 0])), f32(31, 11))


def test_a_narrow_index_wraps_around_a_long_axis(compute):
    taken = compute(np.take, np.arange(300, dtype=np.float32), np.array([-1, -128], np.int8))
    assert_same(taken, f32(299, 172))


def test_an_empty_axis_reduces_to_the_identity_or_is_refused(yard, plan):
    x = np.zeros((0, 3), np.float32)
    for name, identity in (("sum", 0), ("prod", 1), ("mean", NAN), ("var", NAN)):
        assert_same(plan(yard.ops[name], x, 0), f32(*[identity] * 3))
    assert_same(plan(yard.ops.any, x, 0), [False] * 3)
    assert_same(plan(yard.ops.all, x, 0), [True] * 3)
    for name in ("max", "min", "argmax", "argmin"):
        with pytest.raises(opyard.InvalidCall, match="length zero"):
            plan(yard.ops[name], x, 0)
    with pytest.raises(IndexError, match="out of bounds"):
        plan(yard.ops.take, x, np.array([0]), 0)


def test_rows_of_no_indices_into_an_empty_array_cost_nothing(yard):
    x, rows = np.zeros((0, 3), np.float32), np.zeros((2**50, 0), np.int64)
    assert yard.ops.gather_nd(x, rows).shape == (2**50, 0, 3)
    assert_same(yard.ops.scatter_nd(x, rows, np.float32(1)), x)


@pytest.mark.parametrize("shape", [(3001,), (1, 3001), (3, 1500)])
def test_a_scatter_of_many_broadcast_values_keeps_their_order(yard, shape):
    rng = np.random.default_rng(0)
    x, rows = rng.integers(9, size=(5, 1000)), rng.integers(5, size=shape)
    values = rng.integers(10**6, size=(*shape, 1))
    written, summed = x.copy(), x.copy()
    written[rows] = values
    np.add.at(summed, rows, values)
    assert_same(yard.ops.scatter_nd(x, rows[..., None], values), written)
    assert_same(yard.ops.scatter_nd(x, rows[..., None], values, "add"), summed)


def test_a_fused_value_may_also_be_an_output(compute):
    def steps(x):
        doubled = x * 2
        total = doubled.sum(-1, keepdims=True)
        return doubled, total, doubled - total

    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    for actual, expected in zip(compute(steps, x), steps(x), strict=True):
        assert_same(actual, expected)


def test_a_view_gives_what_its_copy_does_and_is_left_unchanged(compute):
    def steps(x):
        return (x.T * 2).sum(-1), x[::-2, 1::3] + 1, (x[:, ::2] - x[0, ::-2]).max()

    x = np.arange(48, dtype=np.float32).reshape(6, 8)
    for actual, expected in zip(compute(steps, x), steps(x), strict=True):
        assert_same(actual, expected)
    assert_same(x, np.arange(48, dtype=np.float32).reshape(6, 8))


def test_the_same_call_on_several_threads_gives_the_same_bits(yard):
    x = yard.put(np.random.default_rng(0).standard_normal((700, 700)).astype(np.float32))
    function = yard.jit(lambda x: (yard.ops.softmax(x @ x), x.sum(), x.sum(0)), out="numpy")
    assert len({b"".join(each.tobytes() for each in function(x)) for _ in range(5)}) == 1
