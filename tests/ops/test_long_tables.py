"""The CPU's ways with a table of many rows: sums down its columns, and products over its rows."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl

from opyard import Spec
from opyard_service.devices.cpu.kernels.blas import limit_blas, with_threads
from opyard_service.registry.op import Call
from support.ops_values import assert_close
from support.ops_ways import OPS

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
def test_a_product_over_many_rows_does_not_drift(yard, dtype):
    x = np.random.default_rng(0).uniform(0.1, 0.2, (1_000_000, 32)).astype(dtype)
    table, wide = yard.put(x), x.astype(float)
    rtol = 4 * np.finfo(dtype).eps
    np.testing.assert_allclose((table.T @ table).numpy(), wide.T @ wide, rtol)


@pytest.mark.parametrize(("rows", "expected"), [(10, 1), (1000, 2)])
def test_only_a_long_step_gets_threads_for_blas(rows, expected):
    def threads():
        found = threadpoolctl.ThreadpoolController().select(user_api="blas").info()
        return max(each["num_threads"] for each in found)

    seen, call = [], Call(OPS["inv"], [Spec((rows, rows), "float64")], {})
    limit_blas(1)
    with ThreadPoolExecutor(1) as connection:  # which is not the thread that started the server
        connection.submit(with_threads(lambda: seen.append(threads()), call, 2)).result()
    assert [*seen, threads()] == [expected, 1]
