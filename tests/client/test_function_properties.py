"""NumPy's functions on random dtypes, shapes and axes, with empty arrays and NaNs among them."""

import ast
import re
import warnings
import zlib

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import opyard
from client.expressions import METHODS, after
from client.test_layouts import leaves

DTYPES = "bool int8 uint8 int32 int64 uint64 float16 float32 float64 complex128".split()  # noqa: SIM905
INTEGERS_ONLY = re.compile("gcd|lcm|bit")
KINDS = (TypeError, ValueError, IndexError, ZeroDivisionError)

# `a` and `b` have one shape, `m` is a mask of it, and `v` is a vector. `k` is an axis, and `ks` is
# None, an axis or several. `i` is from 0 to 3, and `keep` is a bool.
TABLE = """
    np.sum(a, ks, keepdims=keep, where=m, initial=i), np.prod(a, ks, where=m)
    np.max(a, ks, keepdims=keep, where=m, initial=i), np.min(a, ks, initial=i)
    np.mean(a, ks, keepdims=keep, where=m), np.var(a, ks, ddof=i % 2, where=m)
    np.nansum(a, ks, keepdims=keep), np.nanprod(a, ks), np.nancumsum(a, k)
    np.nanmax(a, ks, keepdims=keep), np.nanmin(a, ks)
    np.nanargmax(a, k, keepdims=keep)
    np.nanmean(a, ks, keepdims=keep), np.nanvar(a, ks, ddof=i % 2), np.nanstd(a, ks)
    np.median(a, ks, keepdims=keep), np.nanmedian(a, ks, keepdims=keep)
    np.quantile(a, [0.25, 1], ks, keepdims=keep, method=method)
    np.nanpercentile(a, 25 * i, ks, keepdims=keep, method=method)
    np.average(a, ks, m + 1, keepdims=keep)
    np.histogram(a.real, i + 1, (0, 8) if keep else None, weights=m * 2.0)
    np.digitize(a.real, [0, 2, 5], keep), np.interp(a.real, [0, 2, 5], [1, 7, 3])
    np.cov(v, v[::-1], bias=keep), np.trapezoid(a, axis=k)
    np.gradient(a, 0.5, axis=ks, edge_order=1 + keep)
    np.convolve(v, a.ravel()[:5], ["full", "same", "valid", "full"][i])
    np.correlate(v, a.ravel()[:5], ["full", "same", "valid", "full"][i])
    np.maximum.accumulate(a, k), np.fmin.reduce(a, k), np.logical_xor.reduce(a, ks)
    np.subtract.reduce(a, k), np.subtract.accumulate(a, k)
    np.add.reduceat(a, [0, i, 1], k), np.minimum.reduceat(a, [0, i], k)
    after(v, lambda c: np.add.at(c, [0, i, 0], 3)), after(a, lambda c: np.maximum.at(c, m, a[m]))
    np.fmod(a, b), np.copysign(np.heaviside(a, b), 1), np.logaddexp2(a, b), np.modf(a)
    np.frexp(a), np.ldexp(a, i - 2), np.spacing(a), np.float_power(a, 2)
    np.gcd(a, b), np.lcm(a, b), np.bitwise_count(a)
    np.angle(a), np.nan_to_num(a), np.isreal(a), np.select([m, ~m], [a, b])
    np.sinc(a.real / 4), np.i0(a.real), np.fix(a.real), np.unwrap(a.real * 2.0, axis=k)
    np.kron(a, v), np.polyval(v, a), np.vander(v, i)
    np.delete(a, i, k), np.insert(a, i, 1, k), np.insert(v, [i, 0], 2)
    np.pad(a, (i, 1), ["maximum", "mean", "median", "linear_ramp"][i])
    sliding_window_view(a, i, k), np.resize(a, (i, 3)), np.tile(a, i)
    np.unique(a.real, True, True, True, k), np.lexsort((a, b), k)
    np.union1d(a, v), np.intersect1d(a, v), np.setdiff1d(a, v), np.setxor1d(a, v)
    np.trim_zeros(v), np.trim_zeros(a), np.extract(m, a), np.compress(v[:2], a, k)
    np.packbits(a, k), np.take(a, [i, -7], k, mode="wrap")
    after(a, lambda c: np.place(c, m, c.ravel()[:2].copy())), after(a, lambda c: c.put([i], v))
    np.linspace(a, b, i, keep, axis=k), np.ediff1d(a)
"""
CALLS = [
    ast.unparse(x)
    for line in TABLE.strip().splitlines()
    for x in ast.parse(f"[{line}]").body[0].value.elts
]


def array(rng, shape, dtype):
    """Of small whole numbers, so that no dtype rounds a sum."""
    values = rng.integers(0 if dtype[0] in "ub" else -3, 2 if dtype == "bool" else 6, shape)
    if dtype[0] == "c":
        values = values + 1j * rng.integers(-2, 3, shape)
    if dtype[0] in "fc" and rng.random() < 0.5:
        values = np.where(rng.random(shape) < 0.3, np.nan, values)
    return np.asarray(values).astype(dtype)


def case(rng):
    shape = rng.choice([0, 1, 2, 3, 4, 5], rng.integers(1, 4), p=[0.08, 0.12, *[0.2] * 4])
    dtypes = [str(each) for each in rng.choice(DTYPES, 2)]
    k = int(rng.integers(-len(shape), len(shape)))
    arrays = (
        array(rng, shape, dtypes[0]),
        array(rng, shape, dtypes[rng.integers(2)]),
        array(rng, shape, "bool"),
        array(rng, rng.integers(7), dtypes[rng.integers(2)]),
    )
    several = tuple(rng.permutation(len(shape))[: rng.integers(1, 3)].tolist())
    return arrays, {
        "k": k,
        "ks": [None, k, several][rng.integers(3)],
        "i": int(rng.integers(4)),
        "keep": bool(rng.integers(2)),
        "method": str(rng.choice(METHODS)),
    }


def outcome(function, arrays):
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        try:
            return [np.asarray(each) for each in leaves(function(*arrays))]
        except KINDS as error:
            return error


def as_function(call, names):
    known = {"np": np, "after": after, "sliding_window_view": sliding_window_view}
    return eval(f"lambda a, b, m, v: {call}", known | names)


def compare(yard, call, seed):
    arrays, names = case(np.random.default_rng([seed, zlib.crc32(call.encode())]))
    function = as_function(call, names)
    expected = outcome(function, arrays)
    if seed % 2:
        actual = outcome(function, list(map(yard.put, arrays)))
    else:
        actual = outcome(yard.jit(function), arrays)
    assert_agree(actual, expected, arrays, f"seed {seed}, {names}")


def assert_agree(actual, expected, arrays, note):
    note = f"{note}, {[str(opyard.Spec.of(x)) for x in arrays]}"
    if isinstance(expected, Exception) or isinstance(actual, Exception):
        assert isinstance(expected, Exception), f"{note}: {actual!r}"
        assert isinstance(actual, opyard.InvalidCall), f"{note}: no {expected!r}"
        return
    halves = any(x.dtype == np.float16 for x in (*arrays, *expected))
    for ours, theirs in zip(actual, expected, strict=True):
        is_exact = theirs.dtype.kind not in "fc"
        tolerance = 0 if is_exact else 16 * np.finfo(np.float16 if halves else theirs.dtype).eps
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance, err_msg=note, strict=True)


@pytest.mark.heavy
@pytest.mark.parametrize("call", CALLS, ids=lambda text: text[:40])
def test_a_call_gives_numpys_result_or_fails_as_it_does(unfused, call):
    for seed in range(4):
        compare(unfused, call, seed)


@pytest.mark.heavy
@pytest.mark.parametrize("call", CALLS, ids=lambda text: text[:40])
def test_a_trace_with_symbolic_lengths_gives_numpys_result(unfused, call):
    rng, dtype = np.random.default_rng(0), "int32" if INTEGERS_ONLY.search(call) else "float64"
    function = as_function(call, {"k": 1, "ks": 1, "i": 2, "keep": True, "method": "hazen"})
    traced = unfused.jit(function)
    for *shape, length in (3, 8, 6), (4, 9, 7), (5, 11, 10):
        arrays = [array(rng, shape, each) for each in (dtype, dtype, "bool")]
        arrays.append(array(rng, length, dtype))
        assert_agree(outcome(traced, arrays), outcome(function, arrays), arrays, call)
