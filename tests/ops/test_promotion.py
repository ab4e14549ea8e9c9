"""Dtypes promote as in NumPy 2, and bfloat16 as float16 does."""

import numpy as np
import pytest

import opyard
from support.ops_values import BFLOAT16, DTYPES, INTEGERS, assert_same, kind, rounded, wide
from support.ops_ways import run_function

CONDITION = np.array([True, False, True])
FUNCTIONS = {
    "add": lambda xp, a, b: xp.add(a, b),
    "divide": lambda xp, a, b: xp.divide(a, b),
    "floor_divide": lambda xp, a, b: xp.floor_divide(a, b),
    "less": lambda xp, a, b: xp.less(a, b),
    "copysign": lambda xp, a, b: xp.copysign(a, b),
    "bitwise_and": lambda xp, a, b: xp.bitwise_and(a, b),
    "where": lambda xp, a, b: xp.where(CONDITION, a, b),
    "concat": lambda xp, a, b: xp.concat([a, b]),
    "matmul": lambda xp, a, b: xp.matmul(a, b),
}


def by_numpy(function, *operands):
    """Every value here is exact in both 16-bit floats, so one may stand for the other."""
    dtypes = [getattr(x, "dtype", np.dtype(bool)) for x in operands]
    stand_in = np.float32 if np.float16 in dtypes else np.float16
    pairs = zip(operands, dtypes, strict=True)
    result = np.asarray(
        function(np, *(x.astype(stand_in) if d == BFLOAT16 else x for x, d in pairs))
    )
    if BFLOAT16 in dtypes and result.dtype == np.float16:
        return rounded(wide(result), BFLOAT16)
    return result


def check(yard, name, a, b):
    note = f"{name}({a!r}, {b!r})"
    try:
        expected = by_numpy(FUNCTIONS[name], a, b)
    except TypeError:
        with pytest.raises(opyard.InvalidCall, match=name):
            FUNCTIONS[name](yard.ops, a, b)
    else:
        assert_same(FUNCTIONS[name](yard.ops, a, b), expected, note)


@pytest.mark.parametrize("first", DTYPES, ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_two_arrays_promote_as_in_numpy(yard, name, first):
    for second in DTYPES:
        check(yard, name, np.array([1, 4, 8]).astype(first), np.array([2, 4, 1]).astype(second))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["add", "divide", "less", "bitwise_and", "where"])
def test_a_python_number_is_weak_and_a_numpy_scalar_is_not(yard, name, dtype):
    x = np.array([1, 4, 8]).astype(dtype)
    for number in (True, 2, 0.5, 2j, np.float64(2), np.int64(2)):
        check(yard, name, x, number)
        check(yard, name, number, x)


@pytest.mark.parametrize("a", [True, 2, 0.5, 2j])
@pytest.mark.parametrize("b", [True, 2, 0.5, 2j])
def test_two_python_numbers_take_the_default_dtypes(yard, a, b):
    check(yard, "add", a, b)
    check(yard, "divide", a, b)


def test_the_two_16_bit_floats_meet_in_float32(yard):
    result = yard.ops.add(np.array([2.0**-10], np.float16), np.array([2.0**100], BFLOAT16))
    assert_same(result, np.array([2.0**100], np.float32))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_an_int_that_the_dtype_cannot_hold_is_refused_but_may_be_compared(yard, dtype):
    info = np.iinfo(dtype)
    x = np.array([info.min, 0, info.max], dtype)
    for number in (info.min - 1, info.max + 1):
        with pytest.raises(opyard.InvalidCall):
            yard.ops.add(x, number)
        if -(2**63) <= number < 2**64:
            assert_same(yard.ops.less(x, number), x < number)
            assert_same(yard.ops.equal(number, x), number == x)


@pytest.mark.parametrize("way", ["fused", "unfused"])
def test_int64_and_uint64_compare_exactly(yard, way):
    signed, unsigned = np.array([-1, 2**63 - 1, 5]), np.array([2**64 - 1, 2**63, 5], np.uint64)
    less, equal = run_function(yard, way, lambda a, b: (a < b, a == b), signed, unsigned)
    assert (less.tolist(), equal.tolist()) == ([True, True, False], [False, False, True])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_float_argument_of_jit_widens_nothing(yard, dtype):
    x = np.array([1, 4, 8]).astype(dtype)
    result = yard.using(fuse=False).jit(lambda x, step: x * (step * 2))(x, 0.25)
    assert_same(result, by_numpy(lambda _, x: x * 0.5, x))
    assert result.dtype == dtype or kind(dtype) in "biu"
