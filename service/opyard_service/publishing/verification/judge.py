"""Whether a result is right, given that a kernel may order its arithmetic as it likes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from opyard._dtypes import DType, NDArray, kind_of, name_of

Inputs: TypeAlias = Sequence[NDArray | None]
Reference: TypeAlias = Callable[[Inputs], Sequence[NDArray] | None]
"""Gives None for inputs that it cannot take."""

TOLERANCES = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 3e-5, "float64": 1e-10}
TOLERANCES |= {"complex64": TOLERANCES["float32"], "complex128": TOLERANCES["float64"]}

_NUDGES = 3


class Mismatch(NamedTuple):
    output: int
    wrong: NDArray
    """A mask."""


class Verdict(NamedTuple):
    error: float
    """The largest, relative to the size of the terms."""
    mismatch: Mismatch | None


def judge(
    actual: Sequence[NDArray],
    expected: Sequence[NDArray],
    inputs: Inputs,
    reference: Reference | None,
    rng: np.random.Generator,
) -> Verdict:
    """Integers must be exact. A float may be off by the tolerance, relative to itself and its
    neighbours, plus what moving the inputs by that much does to it. That allows for cancellation.
    """
    tolerance = max(TOLERANCES.get(name_of(each.dtype), 0) for each in (*actual, *expected))
    with np.errstate(all="ignore"):
        errors = [_error(a, e, 0) for a, e in zip(actual, expected, strict=True)]
        if reference and max(each.max(initial=0) for each in errors) > tolerance:
            errors = _with_allowance(errors, actual, expected, inputs, reference, tolerance, rng)
    wrong = [each > tolerance for each in errors]
    mismatch = next((Mismatch(at, mask) for at, mask in enumerate(wrong) if mask.any()), None)
    return Verdict(float(max(each.max(initial=0) for each in errors)), mismatch)


def _with_allowance(
    errors: list[NDArray],
    actual: Sequence[NDArray],
    expected: Sequence[NDArray],
    inputs: Inputs,
    reference: Reference,
    tolerance: float,
    rng: np.random.Generator,
) -> list[NDArray]:
    """The reference has rounding errors of its own, so being near the exact result will also do."""
    wide = [None if each is None else _wide(each) for each in inputs]
    exact = reference(wide)
    base, exact = (inputs, expected) if exact is None else (wide, exact)

    def nudged(x: NDArray | None) -> NDArray | None:
        if x is None or kind_of(x.dtype) not in "fc":
            return x
        return np.asarray(x * (1 + tolerance * rng.choice((-1, 1), x.shape))).astype(x.dtype)

    others = [reference(list(map(nudged, base))) or exact for _ in range(_NUDGES * bool(tolerance))]
    found = []
    for at, (result, truth) in enumerate(zip(actual, exact, strict=True)):
        moves = [
            abs(_wide(other[at]) - _wide(truth)) for other in others if _is_inexact(truth.dtype)
        ]
        terms = np.nan_to_num(np.max(moves, axis=0), posinf=0) / tolerance if moves else 0
        rounded = truth.astype(result.dtype)
        near = [errors[at], _error(result, expected[at], terms), _error(result, rounded, terms)]
        found.append(np.asarray(np.min(near, axis=0)))
    return found


def _error(actual: NDArray, expected: NDArray, terms: NDArray | int) -> NDArray:
    if not _is_inexact(actual.dtype):
        numbers = actual.view(np.uint8) if actual.dtype == bool else actual
        return np.where(numbers == expected, 0, np.inf)
    found, wanted = _wide(actual), _wide(expected)
    sizes = abs(wanted)
    sample = sizes.reshape(-1)[:: sizes.size // 4096 + 1]
    typical = np.median(finite) if (finite := sample[np.isfinite(sample)]).size else 0
    # Near zero a float's spacing stops shrinking.
    floor = 6e-5 if name_of(actual.dtype) == "float16" else np.finfo(np.float32).tiny
    error = abs(found - wanted) / (sizes + typical + terms + floor)
    is_same = (found == wanted) | (np.isnan(found) & np.isnan(wanted))
    return np.where(is_same, 0, np.where(np.isnan(error), np.inf, error))


def _is_inexact(dtype: DType) -> bool:
    return kind_of(dtype) in "fc"


def _wide(x: NDArray) -> NDArray:
    return x.astype({"f": np.float64, "c": np.complex128}.get(kind_of(x.dtype), x.dtype))
