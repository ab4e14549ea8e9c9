"""Each ufunc that an Array takes gives the dtype that it gives on a NumPy array."""

import contextlib
import itertools

import numpy as np
import pytest
from scipy import special

import opyard
from opyard._array.ufuncs import _UFUNCS
from opyard._core.dtypes import NAMES
from support.ops_ways import OPS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

DTYPES = [name for name in NAMES if name != "bfloat16"]
TAKEN = {
    f"{module.__name__}.{each.__name__}": each
    for module in (np, special)
    for each in vars(module).values()
    if isinstance(each, np.ufunc) and each.__name__ in _UFUNCS.keys() | OPS.keys()
}
PAIRS = [("int8", "uint8"), ("int64", "uint64"), ("bool", "float16"), ("int16", "float16")]


@pytest.mark.parametrize("name", TAKEN)
def test_a_ufunc_resolves_dtypes_as_it_does_in_numpy(unfused, name):
    ufunc, found, expected = TAKEN[name], {}, {}
    cases = [(each,) * ufunc.nin for each in DTYPES] + PAIRS * (ufunc.nin == 2)

    arrays = {each: unfused.put(np.ones((2, 2), each)) for each in DTYPES}
    for case in cases:
        with contextlib.suppress(TypeError):
            resolved = ufunc.resolve_dtypes((*map(np.dtype, case), *[None] * ufunc.nout))
            expected[case] = resolved[ufunc.nin :]
        with contextlib.suppress(opyard.InvalidCall):
            results = ufunc(*(arrays[each] for each in case))
            found[case] = tuple(x.dtype for x in (results if ufunc.nout > 1 else [results]))
    # A few ops take no complex numbers, and say so.
    assert all("complex" in case[0] for case in expected.keys() - found.keys())
    assert found == {case: expected.get(case) for case in found}
    assert found


@pytest.mark.parametrize("ufunc", [special.expit, special.erf, special.erfc, special.log1p])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "float16", "float32"])
def test_a_special_function_has_scipys_values(run, assert_same, ufunc, dtype):
    x = np.array([0, 3, 9, 12]).astype(dtype)
    assert_same(run(lambda x: 1 - ufunc(x), x), 1 - ufunc(x))


def test_so_it_has_in_the_body_of_an_op(unfused, assert_same):
    def body(x):
        return 1 - special.expit(x), special.erfc(x)

    op = unfused.register_op("dtypes.special", body)
    for dtype in "bool", "uint8", "float16", "float32", "float64":
        x = np.array([0, 3, 9, 12]).astype(dtype)
        assert_same(op(x), body(x))
    unfused.remove_op("dtypes.special")


def test_so_it_has_by_way_of_the_array_api(unfused, assert_same):
    for name, dtype in itertools.product(["expit", "erf", "erfc"], ["uint8", "float16", "float32"]):
        x = np.array([0, 3, 9, 12], dtype)
        actual = getattr(unfused.xp.special, name)(unfused.put(x))
        assert_same(actual.numpy(), getattr(special, name)(x))


def test_the_ops_themselves_promote_as_exp_does(unfused):
    x = np.array([3, 9], np.uint8)
    assert unfused.ops.erf(x).dtype == unfused.ops.sigmoid(x).dtype == np.exp(x).dtype


def test_full_has_the_dtype_of_a_numpy_scalar(unfused, assert_same):
    for fill in np.float32(2), np.uint8(3), np.True_:
        assert_same(unfused.ops.full(2, fill), np.full(2, fill))
        assert_same(
            unfused.jit(lambda f=fill: unfused.ops.full(2, fill_value=f))(), np.full(2, fill)
        )
        assert_same(unfused.xp.full(2, fill).numpy(), np.full(2, fill))
    assert_same(unfused.ops.full(2, np.float32(2), "int8"), np.full(2, 2, np.int8))


@pytest.mark.parametrize("other", [None, "auto"])
def test_comparing_with_none_or_a_string_is_elementwise(run, assert_same, other):
    def function(x):
        return x == other, x != other, x[x != other]

    assert_same(run(function, np.ones((2, 3))), function(np.ones((2, 3))))
