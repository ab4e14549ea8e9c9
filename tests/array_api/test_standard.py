"""Every function and operator of the Array API standard, beside its reference implementation.

TEST_EXAMPLES sets how many random calls each one gets, and TEST_SEED which.
"""

import inspect
import os

import array_api_strict as strict
import numpy as np
import pytest

import opyard
from array_api.calls import (
    BINARY,
    CALLS,
    STANDARD,
    UNARY,
    Draw,
    defined_for,
    dtypes_of,
    kinds_by_name,
    parameters,
    special_values,
)
from support.devices import KIND
from support.ops_values import assert_close, leaves, mapped

EXAMPLES = int(os.environ.get("TEST_EXAMPLES", 4))
SEED = int(os.environ.get("TEST_SEED", 0))

STRICT_ARRAY = type(strict.asarray(0))
STRICT_DTYPES = {getattr(strict, dtype.name): dtype for dtype in STANDARD}
NAMES = [
    n for n in strict.__all__ if "strict" not in n.lower() and n not in ("Device", "__version__")
]
FUNCTIONS = [name for name in NAMES if inspect.isfunction(getattr(strict, name))]
METHODS = [
    name
    for name, member in vars(STRICT_ARRAY).items()
    if inspect.isfunction(member) and name.startswith("__") and name not in vars(object)
    if name not in ("__array__", "__buffer__")
] + ["__eq__", "__ne__", "__gt__", "__ge__", "__lt__", "__le__", "to_device"]
PROTOCOLS = [
    "__array_namespace_info__",
    "__array_namespace__",
    "__dlpack__",
    "__dlpack_device__",
    "__iter__",
    "to_device",
]
NEED_DATA = ["__bool__", "__complex__", "__float__", "__int__", "__index__", "repeat"]
NO_ARRAYS = ["broadcast_shapes", "can_cast", "finfo", "iinfo", "isdtype", "result_type"]
# These may round differently. In the second kind, terms of about 1 cancel.
ROUNDED = (
    "abs acos acosh asin asinh atan atanh atan2 cos cosh exp expm1 hypot log log1p log2 log10 "
)
ROUNDED += "pow reciprocal sign sin sinh sqrt square tan tanh multiply mul divide truediv"
SUMMED = "sum prod mean var std cumulative_sum cumulative_prod logaddexp arange linspace matmul "
SUMMED += "tensordot vecdot"
# The standard leaves the sign of a zero open in these.
UNSIGNED_ZEROS = "maximum minimum max min clip sort"

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def is_among(names, name):
    """An operator counts in its reflected and in-place forms too."""
    forms = ("{}", "__{}__", "__r{}__", "__i{}__")
    return any(form.format(each) == name for each in names.split() for form in forms)


def in_dtypes_of(xp, value):
    if isinstance(value, np.dtype):
        return getattr(xp, value.name)
    if isinstance(value, dict):
        return {name: in_dtypes_of(xp, each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(in_dtypes_of(xp, each) for each in value)
    return value


def perform(xp, name, call, arrays):
    """Make the call with `arrays` in place of its own. A write gives the array written to."""
    remaining = iter(arrays)
    args, kwargs = in_dtypes_of(xp, mapped(lambda _: next(remaining), call))
    if name not in METHODS:
        return getattr(xp, name)(*args, **kwargs)
    x = xp.asarray(args[0], copy=True)
    result = getattr(x, name)(*args[1:])
    if name == "__setitem__" or (name.startswith("__i") and f"__r{name[3:]}" in METHODS):
        assert result is None or result is x or xp is strict
        return x
    return result


def plain(value):
    """What a result holds, in NumPy's and Python's types."""
    if isinstance(value, opyard.Array | STRICT_ARRAY):
        return np.from_dlpack(value)
    if hasattr(value, "bits"):
        fields = ("bits", "eps", "max", "min", "smallest_normal", "dtype")
        return {name: plain(getattr(value, name, None)) for name in fields}
    if hasattr(value, "_fields"):
        return {name: plain(each) for name, each in value._asdict().items()}
    if isinstance(value, tuple):
        return tuple(map(plain, value))
    return STRICT_DTYPES[value] if isinstance(value, type(strict.bool)) else value


def beside_infinities(ours, theirs):
    """Where two complex numbers have the same infinite part, the other part is still compared."""
    if ours.dtype.kind == "c" and (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype):
        ours, theirs = ours.copy(), theirs.copy()
        for mine, other in ((ours.real, theirs.real), (ours.imag, theirs.imag)):
            same = np.isinf(mine) & (mine == other)
            mine[same] = other[same] = 0
    return ours, theirs


def assert_agree(name, ours, theirs, note):
    assert type(ours) is type(theirs), note
    if isinstance(theirs, dict):
        assert list(ours) == list(theirs), note
        assert_agree(name, tuple(ours.values()), tuple(theirs.values()), note)
    elif isinstance(theirs, tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_agree(name, *pair, note)
    elif not isinstance(theirs, np.ndarray):
        assert repr(ours) == repr(theirs), note
    elif name.startswith("empty"):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), note
    elif is_among(SUMMED, name):
        assert_close(ours, theirs, theirs.dtype, ulps=32, scale=4, note=note)
    else:
        ulps = 8 if is_among(ROUNDED, name) else 0
        zeros = not is_among(UNSIGNED_ZEROS, name) and not name.startswith("unique")
        overflows = KIND == "cuda" and name == "hypot"  # within CUDA's bound, at the largest float
        bounds = {"ulps": ulps, "signed_zeros": zeros, "may_overflow": overflows}
        assert_close(*beside_infinities(ours, theirs), theirs.dtype, note=note, **bounds)


def expected(name, call):
    arrays = map(strict.asarray, leaves(call))
    if name in ("unique_values", "unique_inverse"):
        # Of the orders that the standard allows, ours is that of the reference's unique_all.
        found = plain(perform(strict, "unique_all", call, arrays))
        pair = {field: found[field] for field in ("values", "inverse_indices")}
        return pair if name == "unique_inverse" else found["values"]
    if name == "isin" and call[1].get("invert"):  # which the reference ignores
        return plain(~perform(strict, name, (call[0], {}), arrays))
    return plain(perform(strict, name, call, arrays))


def random_calls(name, count):
    draw = Draw(np.random.default_rng([SEED, *name.encode()]))
    return [CALLS[name](draw) for _ in range(count)]


def compare(yard, name, call):
    ours = perform(yard.xp, name, call, map(yard.xp.asarray, leaves(call)))
    assert_agree(name, plain(ours), expected(name, call), f"{name}{call}")


@pytest.mark.parametrize("name", CALLS)
def test_random_calls_on_resident_arrays(yard, name):
    for call in random_calls(name, EXAMPLES):
        compare(yard, name, call)


@pytest.mark.heavy
@pytest.mark.parametrize("name", [name for name in CALLS if name not in NEED_DATA + NO_ARRAYS])
def test_random_calls_on_traced_arrays(yard, name):
    for call in random_calls(name, EXAMPLES):
        traced = yard.using(fuse=False).jit(
            lambda *arrays, call=call: perform(yard.xp, name, call, arrays), out="resident"
        )
        assert_agree(name, plain(traced(*leaves(call))), expected(name, call), f"{name}{call}")


@pytest.mark.parametrize(("name", "kinds"), (kinds_by_name(UNARY) | kinds_by_name(BINARY)).items())
def test_every_pair_of_special_values(yard, name, kinds):
    widths = ("bool", "int8", "uint64", "float32", "float64", "complex128")
    for dtype in (each for each in dtypes_of(kinds) if each.name in widths):
        x = special_values(dtype)
        operands = np.meshgrid(x, defined_for(name, x)) if name in kinds_by_name(BINARY) else [x]
        compare(yard, name, (operands, {}))


def test_no_name_is_missing_or_untested(yard):
    assert yard.xp.__array_api_version__ == strict.__array_api_version__ == "2025.12"
    assert set(NAMES) <= set(yard.xp.__all__) <= set(dir(yard.xp))
    assert [name for name in METHODS if not hasattr(opyard.Array, name)] == []
    assert {*FUNCTIONS, *METHODS} == {*CALLS, *PROTOCOLS}
    for name in ("e", "inf", "nan", "pi", "newaxis"):
        assert repr(getattr(yard.xp, name)) == repr(getattr(strict, name))


def test_signatures_are_the_standards(yard):
    """The reference has a marker of its own in place of some defaults of None."""
    for name in FUNCTIONS:
        theirs = [
            (parameter, kind, None if type(default).__name__ == "Undef" else default)
            for parameter, kind, default in parameters(getattr(strict, name))
        ]
        assert parameters(getattr(yard.xp, name)) == theirs, name
