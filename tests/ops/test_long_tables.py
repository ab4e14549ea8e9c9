"""The CPU's ways with a table of many rows: sums down its columns, and products over its rows."""

import numpy as np
import pytest

from support.ops_values import assert_close

pytestmark = pytest.mark.cpu

LAYOUTS = {
    "plain": lambda x: x,
    "transposed": lambda x: x.T,
    "stepped": lambda x: x[::-2, 1::3],
    "broadcast": lambda x: np.broadcast_to(x[0], x.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("shape", [(2, 2), (257, 9), (3, 4100), (40_001, 31)], ids=str)
def test_column_sums_are_rounded_once_on_every_layout(yard, shape, layout):
    x = np.random.default_rng(0).uniform(1, 2, shape).astype(np.float32)
    sums = yard.using(kernel="loops").ops.sum(layout(yard.put(x)), axis=0)
    assert_close(sums.numpy(), layout(x).sum(axis=0, dtype=np.float64), np.float32)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_column_sums_of_doubles_keep_every_digit(yard, layout):
    x = np.random.default_rng(0).integers(-(2**37), 2**37, (40_001, 31))
    sums = yard.using(kernel="loops").ops.sum(layout(yard.put(x.astype(float))), axis=0)
    np.testing.assert_array_equal(sums.numpy(), layout(x).sum(axis=0).astype(float), strict=True)


PRODUCTS = {
    "a Gram matrix": lambda x: x.T @ x,
    "two parts": lambda x: x[:, :70].T @ x[:, 70:],
    "the same start": lambda x: x[:, :65].T @ x[:, ::2],
    "backwards": lambda x: x[::-1, ::-1].T @ x[:, :33],
    "long rows": lambda x: (y := x.T.copy()) @ y.T,
    "an epilogue": lambda x: np.maximum(x.T @ x[:, :40] - x[0, :40], 0),
}


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.heavy)])
@pytest.mark.parametrize("product", PRODUCTS.values(), ids=PRODUCTS)
def test_a_long_table_is_not_packed_whole_for_a_product_over_its_rows(yard, product, dtype):
    x = np.random.default_rng(0).integers(-3, 4, (30_001, 130)).astype(dtype)
    table, traced = yard.put(x), yard.jit(product)
    with yard.profile() as steps:
        for found in (product(table), traced(table)):
            np.testing.assert_array_equal(found.numpy(), product(x), strict=True)
    assert {step.kernel for step in steps if step.op == "matmul"} == {"packed"}
    copied = x.nbytes * (product is PRODUCTS["long rows"])
    assert traced.explain(table).peak_bytes < copied + x.nbytes / 2


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float16", marks=pytest.mark.heavy)])
@pytest.mark.slow
def test_a_product_over_many_rows_does_not_drift(yard, dtype):
    x = np.random.default_rng(0).uniform(0.1, 0.2, (1_000_000, 32)).astype(dtype)
    table, wide = yard.put(x), x.astype(float)
    rtol = 4 * np.finfo(dtype).eps
    np.testing.assert_allclose((table.T @ table).numpy(), wide.T @ wide, rtol)
