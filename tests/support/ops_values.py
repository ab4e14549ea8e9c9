"""Seeded inputs of every dtype, and comparisons measured in units in the last place."""

import ml_dtypes
import numpy as np

from opyard import Spec

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
INTEGERS = [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
HALVES = [np.dtype("float16"), BFLOAT16]
FLOATS = [*HALVES, np.dtype("float32"), np.dtype("float64")]
REALS = [np.dtype("bool"), *INTEGERS, *FLOATS]
DTYPES = [*REALS, np.dtype("complex64"), np.dtype("complex128")]


def kind(dtype):
    return "f" if dtype == BFLOAT16 else dtype.kind


def mapped(function, tree):
    """Apply `function` to each array and Spec among nested arguments."""
    if isinstance(tree, np.ndarray | Spec):
        return function(tree)
    if isinstance(tree, dict):
        return {key: mapped(function, value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return (list if isinstance(tree, list) else tuple)(mapped(function, x) for x in tree)
    return tree


def leaves(tree):
    found = []
    mapped(found.append, tree)
    return found


def several(result):
    return list(result) if isinstance(result, list | tuple) else [result]


def filled(tree, fill, seed=0):
    """Nested arguments with values from `fill` in place of each Spec."""
    rng = np.random.default_rng(seed)
    return mapped(lambda x: fill(rng, x.shape, x.dtype) if isinstance(x, Spec) else x, tree)


def ordinary(rng, shape, dtype):
    """Small numbers of both signs."""
    if kind(dtype) == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if kind(dtype) in "iu":
        return np.asarray(rng.integers(-9 if kind(dtype) == "i" else 0, 10, shape)).astype(dtype)
    real, imaginary = rng.standard_normal((2, *shape))
    return np.asarray(real + 1j * imaginary if kind(dtype) == "c" else real).astype(dtype)


def edges(dtype):
    """The values at which arithmetic on a real dtype changes its behaviour."""
    if kind(dtype) == "b":
        return np.array([False, True])
    if kind(dtype) in "iu":
        low, high, bits = np.iinfo(dtype).min, np.iinfo(dtype).max, 8 * dtype.itemsize
        chosen = [
            low,
            low + 1,
            -7,
            -2,
            -1,
            0,
            1,
            2,
            7,
            bits - 1,
            bits,
            high // 2 + 1,
            high - 1,
            high,
        ]
        return np.array(sorted({each for each in chosen if each >= low}), dtype)
    info = ml_dtypes.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, 0.5, 1, 1.5, 2, 2.5, 7, info.max, np.inf]
    return np.array([np.nan, *(sign * float(x) for x in sizes for sign in (1, -1))]).astype(dtype)


def extreme(rng, shape, dtype):
    """Half are edge values, and half are any bits at all."""
    if kind(dtype) in "bc":
        return spiked(rng, shape, dtype)
    size = int(np.prod(shape))
    values = np.frombuffer(rng.bytes(size * dtype.itemsize), dtype).copy()
    with np.errstate(invalid="ignore"):
        values[values != values] = 0  # C libraries disagree on signalling NaNs
    at_edge = rng.random(size) < 0.5
    values[at_edge] = rng.choice(edges(dtype), at_edge.sum())
    return values.reshape(shape)


def spiked(rng, shape, dtype):
    """Ordinary floats with a rare NaN or infinity, so that long sums overflow nowhere."""
    if kind(dtype) in "iu":
        return extreme(rng, shape, dtype)
    if kind(dtype) == "b":
        return np.asarray(
            (rng.random(shape) < 0.02) ^ (rng.random((*shape[:-1], 1)[: len(shape)]) < 0.5)
        )
    values = ordinary(rng, shape, dtype)
    if values.size > 4:
        values.reshape(-1)[rng.choice(values.size, 4, replace=False)] = [np.nan, np.inf, -np.inf, 0]
    return values


def wide(x):
    """Floats as float64, and complex numbers as complex128."""
    with np.errstate(invalid="ignore"):
        return x.astype({"f": np.float64, "c": np.complex128}.get(kind(x.dtype), x.dtype))


def ulp(x, dtype):
    """The spacing of `dtype` at the magnitude of `x`."""
    info = ml_dtypes.finfo(dtype)
    size = np.clip(np.nan_to_num(np.abs(x)), float(info.tiny), float(info.max))
    return np.ldexp(1.0, np.frexp(size)[1] - 1 - info.nmant)


def rounded(x, dtype):
    """`x` in `dtype`, rounded once. This does not rely on how ml_dtypes casts a float64."""
    with np.errstate(all="ignore"):
        if dtype == BFLOAT16:
            x = np.asarray(x).real.astype(np.float64)
            x = np.rint(x / ulp(x, dtype)) * ulp(x, dtype)
        return np.asarray(x).astype(dtype)


def assert_close(
    actual, exact, dtype, *, ulps=0, scale=0.0, signed_zeros=False, may_overflow=False, note=""
):
    """`actual` has `dtype`, and is `exact` to within `ulps` of the larger of itself and `scale`.

    Those are ulps of the dtype that the work is done in, which is float32 for the 16-bit floats,
    and a correct rounding of the result comes on top. Integers and bools are always exact.
    """
    exact, dtype = np.asarray(exact), np.dtype(dtype)
    assert (actual.dtype, actual.shape) == (dtype, exact.shape), note
    with np.errstate(all="ignore"):
        found, wanted = wide(actual), wide(rounded(exact, dtype))
        good = (found == wanted) | ((found != found) & (wanted != wanted))
        if kind(dtype) in "fc" and ulps:
            working = np.float32 if dtype in HALVES else dtype
            size = np.fmax(np.abs(exact), np.nan_to_num(np.abs(scale), posinf=0))
            allowed = ulps * ulp(size, working) + ulp(exact, dtype) / 2
            largest = float(ml_dtypes.finfo(dtype).max)
            is_clipped = may_overflow and dtype.kind == "f" and dtype == working
            finite = np.clip(found, -largest, largest) if is_clipped else found
            good |= np.abs(finite - exact) <= allowed
        if kind(dtype) == "f" and signed_zeros:
            good &= (exact != 0) | (np.signbit(found) == np.signbit(wanted))
    if not good.all():
        places = [tuple(map(int, at)) for at in np.argwhere(~good)[:4]]
        shown = "; ".join(f"at {at}, {found[at]} is not {exact[at]}" for at in places)
        raise AssertionError(f"{note} {np.sum(~good)} of {good.size} are wrong: {shown}")


def assert_same(actual, expected, note=""):
    """The same dtype, shape and values, down to the sign of a zero."""
    expected = np.asarray(expected)
    assert_close(actual, wide(expected), expected.dtype, signed_zeros=True, note=note)
