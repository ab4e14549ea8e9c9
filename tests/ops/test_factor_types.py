"""The tile on factors that are narrower than its sums. `make test-tiles` runs each CPU's way."""

from functools import partial

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import opyard
from support import convolution_oracles, model_oracles
from support.geometries import BATCHES, IMAGE_LAYOUTS, MATRIX_LAYOUTS, convolutions
from support.ops_values import BFLOAT16, HALVES, assert_same

pytestmark = pytest.mark.cpu

# Each pair costs a compile. The second has both operands move by 128 on their way to VNNI.
BYTES = [("uint8", "int8"), pytest.param("int8", "uint8", marks=pytest.mark.heavy)]


@pytest.fixture(scope="module")
def tuned(yard):
    return yard.using(kernel="packed")


def levels(rng, dtype, *shape):
    limits = np.iinfo(dtype)
    return np.asarray(rng.integers(limits.min, limits.max, shape, dtype, endpoint=True))


def zero_points(rng, x, weight, count):
    """Each is absent or one number, and the weight's may be `count` of them."""
    of_x = [None, levels(rng, x)][rng.integers(2)]
    return of_x, [None, levels(rng, weight), levels(rng, weight, count)][rng.integers(3)]


@pytest.mark.parametrize(("x", "weight"), BYTES)
def test_products_of_bytes_are_exact_around_a_word_a_tile_and_a_pass(tuned, x, weight):
    rng = np.random.default_rng(0)
    sizes = [(m, 8, 17) for m in (1, 5, 7, 97)] + [(7, 8, n) for n in (1, 16, 64, 65, 385)]
    sizes += [(7, k, 17) for k in (1, 2, 3, 5, 1536, 1537, 1540, 3075, 4096, 50_001)]
    for m, k, n in sizes:
        args = levels(rng, x, m, k), levels(rng, weight, k, n), *zero_points(rng, x, weight, n)
        assert_same(tuned.ops.quantized_matmul(*args), model_oracles.quantized_matmul(*args))


@pytest.mark.parametrize(("x", "weight"), BYTES)
def test_the_largest_bytes_do_not_saturate_and_a_longer_sum_wraps(yard, tuned, x, weight):
    of_x, of_weight = np.iinfo(x), np.iinfo(weight)
    for k in (64, 70_000):
        a = np.array([[of_x.max], [of_x.min]], x).repeat(k, 1)
        b = np.array([[of_weight.max, of_weight.min]], weight).repeat(k, 0)
        for zeros in ((), (of_x.min, of_weight.max)):
            for client in (tuned, yard):
                actual = client.ops.quantized_matmul(a, b, *zeros)
                assert_same(actual, model_oracles.quantized_matmul(a, b, *zeros))


@pytest.mark.heavy
@settings(max_examples=80)
@given(
    sizes=st.tuples(*map(st.sampled_from, ([7, 1, 12], [8, 5, 1540], [17, 4, 70]))),
    batches=st.sampled_from(BATCHES),
    layouts=st.tuples(*[st.sampled_from(list(MATRIX_LAYOUTS))] * 2),
    seed=st.integers(0, 99),
)
def test_bytes_of_any_layouts_and_batches_are_exact(tuned, sizes, batches, layouts, seed):
    (m, k, n), rng = sizes, np.random.default_rng(seed)
    (store_a, view_a), (store_b, view_b) = (MATRIX_LAYOUTS[name] for name in layouts)
    a = levels(rng, "uint8", *store_a(batches[0], m, k))
    b = levels(rng, "int8", *store_b(batches[1], k, n))
    arrays = a, b, levels(rng, "uint8"), levels(rng, "int8", 2 * n)

    def views(a, b, of_a, of_b):
        return view_a(a, (*batches[0], m, k)), view_b(b, (*batches[1], k, n)), of_a, of_b[::-2]

    function = tuned.jit(lambda *xs: tuned.ops.quantized_matmul(*views(*xs)), out="numpy")
    assert_same(function(*map(tuned.put, arrays)), model_oracles.quantized_matmul(*views(*arrays)))


@pytest.mark.heavy
@pytest.mark.parametrize(("x", "weight"), BYTES)
@settings(max_examples=60)
@given(convolutions(most_channels=9), st.sampled_from(list(IMAGE_LAYOUTS)), st.integers(0, 99))
def test_convolutions_of_bytes_are_exact(tuned, x, weight, convolution, layout, seed):
    (shapes, options), rng = convolution, np.random.default_rng(seed)
    store, view = IMAGE_LAYOUTS[layout]
    arrays = levels(rng, x, *store(shapes[0])), levels(rng, weight, *store(shapes[1]))
    zeros = zero_points(rng, x, weight, shapes[1][0])

    def convolved(op, *arrays):
        return op(*map(view, arrays, shapes), *zeros, **options)

    function = tuned.jit(lambda *xs: convolved(tuned.ops.quantized_conv, *xs), out="numpy")
    assert_same(function(*arrays), convolved(convolution_oracles.quantized_conv, *arrays))


def test_convolutions_of_bytes_are_exact_around_a_pass_and_a_task(tuned):
    rng = np.random.default_rng(0)
    for x, weight, options in [
        *(((2, c, 3, 4), (7, c, 3, 3), {"padding": 1}) for c in (1, 168, 169, 5500)),
        ((2, 10, 900), (4, 5, 385), {"groups": 2, "padding": 3}),
        ((1, 200, 7, 7), (300, 200, 3, 3), {"padding": 1}),
        ((2, 3, 31, 37), (8, 3, 7, 7), {"padding": 3, "stride": 2}),
        ((2, 70, 17, 19), (70, 1, 3, 3), {"padding": 1, "groups": 70}),
        ((3, 66, 9, 31), (13, 66, 1, 1), {}),
    ]:
        args = levels(rng, "uint8", *x), levels(rng, "int8", *weight), levels(rng, "uint8")
        for more in ((), (levels(rng, "int8", weight[0]),)):
            expected = convolution_oracles.quantized_conv(*args, *more, **options)
            assert_same(tuned.ops.quantized_conv(*args, *more, **options), expected)


def test_bytes_and_zero_points_that_do_not_fit_are_refused(yard):
    x = np.ones((2, 3), np.uint8)
    for args, error, cause in [
        ((x, x.T.astype(np.int16)), TypeError, "int8 or uint8"),
        ((x, x.T, np.int8(1)), TypeError, "dtype of its operand"),
        ((x, x.T, 0.5), TypeError, "dtype of its operand"),
        ((x, x.T, 256), opyard.InvalidCall, "256"),
        ((x, x.T, x[0]), ValueError, r"x1_zero_point must broadcast to \(2, 1\)"),
        ((x, x.T, None, x.T), ValueError, r"x2_zero_point must broadcast to \(1, 2\)"),
    ]:
        with pytest.raises(error, match=cause):
            yard.ops.quantized_matmul(*args)
    with pytest.raises(ValueError, match="one for each of 1 output"):
        yard.ops.quantized_conv(x[None], x[None], None, x[0])


@pytest.fixture(scope="module")
def rounding(yard):
    if not yard.using(kernel="bfloat16").has_kernel("matmul", *[np.eye(8, dtype="f4")] * 2):
        pytest.skip("This CPU cannot multiply bfloat16. `make test-tiles` has the portable form.")
    return yard.using(precision="bfloat16")


def near_whole_numbers(rng, *shape):
    """bfloat16 rounds them to small integers, whose products sum exactly in any order."""
    whole = rng.integers(-3, 4, shape)
    return (whole * (1 + rng.uniform(-1, 1, shape) / 1024)).astype(np.float32)


@pytest.mark.heavy
def test_the_precision_rounds_factors_to_bfloat16_and_sums_in_float32(yard, rounding):
    rng = np.random.default_rng(0)
    sizes = [(7, k, 17) for k in (1, 2, 3, 768, 769, 1537, 25_001)] + [(97, 9, 385), (1, 8, 5)]
    functions = [each.jit(lambda a, b: a @ b.T + 1, out="numpy") for each in (rounding, yard)]
    for m, k, n in sizes:
        a, b = near_whole_numbers(rng, m, k), near_whole_numbers(rng, n, k)
        resident = yard.put(b)  # which is packed once for each precision
        rounded, exact = (each(a, resident) for each in functions)
        assert_same(rounded, np.rint(a) @ np.rint(b).T + 1)
        np.testing.assert_allclose(exact, a.astype(float) @ b.T + 1, atol=1e-5 * k**0.5 + 1e-7 * k)
    assert_same(functions[0](a.astype(float), b), functions[1](a.astype(float), b))


@pytest.mark.heavy
@settings(max_examples=40)
@given(convolutions(most_channels=5))
def test_convolutions_round_their_factors_but_not_their_bias(rounding, convolution):
    (shapes, options), rng = convolution, np.random.default_rng(0)
    x, weight, *bias = (near_whole_numbers(rng, *shape) for shape in shapes)
    assume(weight.shape[1] > 1)
    actual = rounding.using(kernel="bfloat16").ops.conv(x, weight, *bias, **options)
    expected = convolution_oracles.conv(np.rint(x), np.rint(weight), *bias, **options)
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_every_16_bit_weight_is_widened_exactly(tuned, dtype):
    weights = np.arange(2**16, dtype=np.uint16).view(dtype)[None]
    actual = tuned.jit(np.matmul, out="numpy")(np.ones((1, 1), np.float32), weights)
    np.testing.assert_array_equal(actual, weights.astype(np.float32), strict=True)


@pytest.mark.heavy
@pytest.mark.parametrize("scales", [(-131, 100), (100, -131), (-66, -66), (-56, -56)])
def test_products_of_bfloat16_keep_subnormal_factors_and_sums(tuned, scales):
    rng = np.random.default_rng(0)
    for m, k, n in ((8, 9, 70), (1, 800, 5)):
        a, b = (
            rng.integers(-3, 4, x) * 2.0**by for x, by in zip([(m, k), (k, n)], scales, strict=True)
        )
        actual = tuned.ops.matmul(a.astype(BFLOAT16), b.astype(BFLOAT16))
        assert_same(actual, (a @ b + 0.0).astype(BFLOAT16))


@pytest.mark.heavy
def test_attention_in_bfloat16_is_as_near_as_its_rounded_weights_allow(yard, rounding):
    rng, pinned = np.random.default_rng(0), rounding.using(kernel="bfloat16")
    for queries, keys, width, causal in [(16, 1, 1, 0), (33, 131, 7, 1), (70, 300, 32, 0)]:
        shapes = (2, queries, width), (2, keys, width), (2, width + 2, keys)
        q, k, v = (near_whole_numbers(rng, *shape) for shape in shapes)
        v, mask = v.mT, rng.random((queries, keys)) < 0.8
        v[1, -1, 0] = np.inf
        attend = pinned.jit(partial(pinned.ops.attention, causal=bool(causal)), out="numpy")
        exact = yard.ops.attention(
            *(np.rint(x).astype(float) for x in (q, k, v)), mask, bool(causal)
        )
        actual = attend(q, k, v, mask)
        # Each weight is off by at most 2^-8 of itself, and no value is above 3.
        np.testing.assert_allclose(actual[0], exact[0], rtol=0, atol=3 * 2.0**-8)
        assert not np.isfinite(actual[1, :, 0]).any()
        assert np.isfinite(actual[1, :, 1:]).all()
