"""Python's operators and NumPy's ufuncs on an Array, with NumPy as the oracle."""

import operator

import numpy as np
import pytest

from opyard._array.ufunc_methods import REDUCTIONS
from opyard._array.ufuncs import _UFUNCS
from support.ops_ways import OPS
from support.oracles import UFUNCS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

FLOATS = np.array([[-2.5, -0.5, 0.25], [0.75, 1.5, 3.0]], np.float32)
INTEGERS = np.array([[7, 1, 3], [2, 5, 4]], np.int16)
SPECIAL = np.array([[np.nan, np.inf, 0.0], [-0.5, 2.0, np.nan]], np.float32)

ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow"]
BITWISE = ["and", "or", "xor", "lshift", "rshift"]
COMPARISONS = ["eq", "ne", "lt", "le", "gt", "ge"]


@pytest.mark.parametrize("name", ARITHMETIC + BITWISE + COMPARISONS)
def test_a_binary_operator_takes_arrays_and_numbers_on_either_side(run, assert_same, name):
    op = getattr(operator, f"__{name}__")
    x, other = INTEGERS if name in BITWISE else FLOATS, INTEGERS[0]

    def function(x, y):
        return [op(x, y), op(x, 2), op(2, x), op(other, x), op(x, other), op(np.int64(2), x)]

    assert_same(run(function, x, INTEGERS), function(x, INTEGERS))


@pytest.mark.parametrize("name", [*ARITHMETIC, *BITWISE, "matmul"])
def test_an_in_place_operator_changes_every_name_of_the_array(unfused, assert_same, name):
    def function(x, y):
        alias = x.copy()
        getattr(operator, f"__i{name}__")(alias, y)
        return alias

    x = INTEGERS if name in BITWISE else FLOATS
    y = np.eye(3)[::-1] if name == "matmul" else INTEGERS[0].astype(np.int64)
    assert_same(unfused.jit(function)(x, y), function(x, y))


def test_the_remaining_operators(run, assert_same):
    def function(x, n):
        return [-x, +x, abs(x), ~n, ~(x > 0), divmod(x, 2), divmod(9, n), x @ x.T, FLOATS.T @ x]

    assert_same(run(function, FLOATS, INTEGERS), function(FLOATS, INTEGERS))


@pytest.mark.parametrize("name", sorted(_UFUNCS.keys() | (UFUNCS.keys() & OPS.keys())))
def test_a_ufunc_matches_numpy(run, assert_same, name):
    ufunc = UFUNCS[name]
    tried = 0
    for x in (FLOATS, SPECIAL, INTEGERS.astype(np.int32)):
        other = {"matmul": x.T, "vecmat": x.T, "ldexp": INTEGERS}.get(name, x[::-1])
        args = [x, other][: ufunc.nin]
        try:
            expected = ufunc(*args)
        except TypeError:
            with pytest.raises(TypeError):
                run(ufunc, *args)
        else:
            assert_same(run(ufunc, *args), expected)
            tried += 1
    assert tried


@pytest.mark.parametrize("name", [each.__name__ for each in REDUCTIONS])
def test_a_ufunc_reduces(run, assert_same, name):
    def function(x):
        reduce = getattr(np, name).reduce
        return [reduce(x), reduce(x, axis=1, keepdims=True), reduce(x, None)]

    assert_same(run(function, INTEGERS - 1), function(INTEGERS - 1))


def test_a_ufunc_takes_outer_and_dtype(run, assert_same):
    def function(x, n):
        return [
            np.subtract.outer(x, n[0]),
            np.multiply.outer([1, 2], x),
            np.add(n, 1, dtype=np.float32),
            np.add.reduce(n, dtype=np.float32),
        ]

    assert_same(run(function, FLOATS, INTEGERS), function(FLOATS, INTEGERS))


def test_a_ufunc_writes_to_out_only_where_asked(unfused, assert_same):
    def function(x, n):
        buffer = np.ones_like(x)
        np.exp(x[0], out=buffer[1])
        return buffer, np.divide(x, n - 1, out=np.zeros_like(x), where=n != 1)

    assert_same(unfused.jit(function)(FLOATS, INTEGERS), function(FLOATS, INTEGERS))


def test_comparing_with_none_is_false_rather_than_an_error(yard):
    assert yard.put(FLOATS) not in (None, "auto")


@pytest.mark.parametrize(
    "call",
    [
        lambda x: np.greater(x, 0.5, dtype=bool),
        lambda x: np.isnan(x, dtype=bool),
        lambda x: np.abs(x * (3 + 4j), dtype="float64"),
        lambda x: np.add(x, 1, dtype="float32"),
    ],
)
def test_a_ufuncs_dtype_is_that_of_its_result(yard, call):
    x = np.array([0.125, 0.75, np.nan])
    np.testing.assert_array_equal(call(yard.put(x)).numpy(), call(x), strict=True)


def test_a_ufuncs_dtype_does_not_truncate_its_inputs(yard):
    with pytest.raises(TypeError, match="Cannot cast"):
        np.multiply(yard.put(np.ones(2)), 2.5, dtype=int)
