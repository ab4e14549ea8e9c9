"""The products that become a multiply and a sum in one nest. Their data are small integers, so that
sums are exact in any order."""

import numpy as np
import pytest

from support.devices import KIND, LOOPS
from support.ops_values import HALVES, assert_close, assert_same, wide

SHAPES = {
    "matrix and vector": ((300, 301), (301,)),
    "vector and matrix": ((301,), (301, 300)),
    "dot": ((70_001,), (70_001,)),
    "one column": ((2, 150, 301), (301, 1)),
    "a row for each matrix": ((3, 2, 1, 70), (2, 70, 500)),
    "points": ((30_000, 3), (3, 3)),
    "small matrices": ((9_000, 4, 4), (9_000, 4, 2)),
    "two columns of a long table": ((9, 20_000), (20_000, 2)),
}
heavy = pytest.mark.heavy


def whole_numbers(shape, dtype):
    return np.random.default_rng(len(shape)).integers(-3, 4, shape).astype(dtype)


def check(yard, function, *arrays):
    with yard.profile() as steps:
        found = yard.jit(function, out="numpy")(*map(yard.put, arrays))
    np.testing.assert_array_equal(found, function(*arrays), strict=True)
    return [step.kernel for step in steps if "view" not in step.kernel]


@pytest.mark.parametrize("dtype", ["float32", pytest.param("int16", marks=heavy)])
@pytest.mark.parametrize("shapes", SHAPES.values(), ids=SHAPES)
def test_a_product_that_suits_no_tile_is_one_nest(yard, shapes, dtype):
    kernels = check(yard, lambda a, b: a @ b, *(whole_numbers(each, dtype) for each in shapes))
    assert kernels == (["cublas"] if KIND == "cuda" and dtype == "float32" else [LOOPS])


@pytest.mark.parametrize("dtype", ["int8", "bool", pytest.param("uint64", marks=heavy)])
@pytest.mark.parametrize("lengths", [(70, 90, 80), (70, 3, 900), (900, 90, 2)], ids=str)
def test_integers_wrap_and_bools_stay_bools(yard, lengths, dtype):
    (m, k, n), rng = lengths, np.random.default_rng(0)
    a, b = (rng.integers(-128, 128, x) * (rng.random(x) < 0.1) for x in ((m, k), (n, k)))
    assert check(yard, lambda a, b: a @ b.T, a.astype(dtype), b.astype(dtype)) == [LOOPS]


def test_the_terms_are_not_stored_when_the_result_overwrites_a_factor(yard):
    def square(a):
        a = a + 1
        a[1:] = (a @ a)[1:] - 1
        a[:, 1:] = a @ a[:, 1:]
        return a

    a = whole_numbers((100, 100), "int64")
    check(yard, square, a)
    assert yard.jit(square).explain(a).peak_bytes < 10 * a.nbytes


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_16_bit_products_are_made_and_summed_in_float32(yard, dtype):
    a, v = np.ones((16, 8192), dtype), np.full(8192, 4, dtype)
    a[1:] = np.repeat([2.0**15, -(2.0**15)], 4096)
    assert_same(yard.ops.matmul(a, v), np.array([32768] + [0] * 15, dtype))


def test_a_long_dot_product_does_not_drift(yard):
    a, b = np.full(2**21, 0.1, np.float32), np.ones(2**21, np.float32)
    assert_close(yard.ops.matmul(a, b), wide(a) @ wide(b), a.dtype, ulps=128)
