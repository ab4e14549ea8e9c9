"""The tuned matmul at the edges of its tiles, panels and blocks, and on every layout."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.devices import KIND, PRODUCT, REFERENCE
from support.geometries import BATCHES, MATRIX_LAYOUTS
from support.ops_values import FLOATS, HALVES, assert_close, assert_same, ordinary, wide
from support.oracles import ORACLES

FLOAT32 = np.dtype("float32")


@pytest.fixture(scope="module")
def tuned(yard):
    return yard.using(kernel=PRODUCT)


def whole_numbers(rng, shape, dtype):
    """Sums of their products are exact in any order, so no wrong term hides in a tolerance."""
    return rng.integers(-3, 4, shape).astype(dtype)


def assert_product(actual, a, b, note=""):
    """cuBLAS does not promise that a sum starts from 0, so a lone -0 may stay as it is."""
    expected = wide(a) @ wide(b) + 0.0
    assert_close(actual, expected, a.dtype, signed_zeros=KIND == "cpu", note=note)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_sizes_around_a_tile_a_panel_and_a_block_are_exact(tuned, dtype):
    rng = np.random.default_rng(0)
    sizes = [(m, 5, 17) for m in (*range(1, 14), 95, 96, 97, 193)]
    sizes += [(7, k, 17) for k in (1, 2, 191, 192, 193, 383, 384, 385, 767, 768, 769, 1153, 1537)]
    sizes += [(7, 5, n) for n in (4, 7, 8, 9, 15, 16, 31, 32, 33, 63, 64, 65, 383, 385)]
    sizes += [(7, k, 17) for k in (6144, 6145, 12_288, 12_289, 12_673, 24_577, 25_500, 49_153)]
    sizes += [(100, 12_673, 4), (32, 16_384, 32), (33, 24_577, 129), (512, 16_385, 63)]
    for m, k, n in [*sizes, (199, 401, 787), (1, 777, 3100), (100, 12_700, 40)]:
        a, b = whole_numbers(rng, (m, k), dtype), whole_numbers(rng, (k, n), dtype)
        assert_product(tuned.ops.matmul(a, b), a, b, f"{m}x{k}x{n}")


@settings(max_examples=150)
@given(
    sizes=st.tuples(*map(st.sampled_from, ([7, 1, 2, 12], [5, 1, 390], [17, 4, 70]))),
    batches=st.sampled_from(BATCHES),
    layouts=st.tuples(*[st.sampled_from(list(MATRIX_LAYOUTS))] * 2),
    dtype=st.sampled_from(FLOATS),
    resident=st.booleans(),
)
def test_any_layouts_and_batches_are_exact(tuned, sizes, batches, layouts, dtype, resident):
    (m, k, n), rng = sizes, np.random.default_rng(0)
    (store_a, view_a), (store_b, view_b) = (MATRIX_LAYOUTS[name] for name in layouts)
    stored = [
        whole_numbers(rng, shape, dtype)
        for shape in (store_a(batches[0], m, k), store_b(batches[1], k, n))
    ]

    def views(a, b):
        return view_a(a, (*batches[0], m, k)), view_b(b, (*batches[1], k, n))

    function = tuned.jit(lambda a, b: np.matmul(*views(a, b)), out="numpy")
    arguments = list(map(tuned.put, stored)) if resident else stored
    for _ in range(1 + resident):  # the second call finds the panels already packed
        assert_product(function(*arguments), *views(*stored))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_fractions_and_infinities_match_the_oracle_over_several_blocks(tuned, dtype):
    rng = np.random.default_rng(0)
    a, b = ordinary(rng, (13, 1000), dtype), ordinary(rng, (1000, 37), dtype)
    a[2, 999], a[12, 0], b[500, 36] = np.inf, np.nan, -np.inf
    ORACLES["matmul"].check(tuned.ops.matmul(a, b), (a, b), {})


def test_a_vector_on_the_left_loses_its_axis(tuned):
    rng = np.random.default_rng(0)
    a, b = whole_numbers(rng, (9,), FLOAT32), whole_numbers(rng, (2, 3, 9, 20), FLOAT32)
    assert_product(tuned.ops.matmul(a, b), a, b)
    assert_product(tuned.ops.matmul(a, b[0, 0]), a, b[0, 0])


@pytest.mark.parametrize("kernel", [REFERENCE, PRODUCT])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_16_bit_products_accumulate_in_float32(yard, kernel, dtype):
    a, b = np.ones((2, 8192), dtype), np.ones((8192, 4), dtype)
    a[1] = np.repeat([2.0**15, -(2.0**15)], 4096)
    expected = np.array([[8192] * 4, [0] * 4], dtype)
    assert_same(yard.using(kernel=kernel).ops.matmul(a, b), expected)


@pytest.mark.parametrize("kernel", [REFERENCE, PRODUCT])
def test_a_long_product_does_not_drift(yard, kernel):
    a, b = np.full((1, 2**21), 0.1, FLOAT32), np.ones((2**21, 4), FLOAT32)
    # cuBLAS declines a product this long, and then the usual choice must be accurate.
    actual = yard.using(kernel=None if kernel == "cublas" else kernel).ops.matmul(a, b)
    # Equal terms all round the same way. One running sum of these is off by 200,000 ulps.
    assert_close(actual, wide(a) @ wide(b), FLOAT32, ulps=128)


@pytest.mark.parametrize("resident", [False, True])
@pytest.mark.parametrize("kernel", [REFERENCE, PRODUCT])
def test_each_call_uses_its_own_weights(yard, kernel, resident):
    rng = np.random.default_rng(0)
    x, layer = whole_numbers(rng, (7, 20), FLOAT32), yard.using(kernel=kernel).jit(np.matmul)
    for _ in range(4):  # freed weights give their memory to the next
        w = whole_numbers(rng, (20, 20), FLOAT32)
        weights = yard.put(w) if resident else w
        assert_product(np.asarray(layer(x, weights)), x, w)
        if resident:
            weights.free()


def test_views_of_one_resident_array_are_packed_apart(yard, tuned):
    rng = np.random.default_rng(0)
    x, w = whole_numbers(rng, (7, 20), FLOAT32), whole_numbers(rng, (2, 20, 20), FLOAT32)
    weights = yard.put(w)
    for view in (lambda w: w[0], lambda w: w[1], lambda w: w[0].T, lambda w: w[0, :, :9]) * 2:
        assert_product(tuned.ops.matmul(x, view(weights)).numpy(), x, view(w))
