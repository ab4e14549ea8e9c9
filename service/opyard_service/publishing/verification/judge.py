"""Whether a result is right, given that a kernel may order its arithmetic as it likes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from opyard._dtypes import DType, NDArray, kind_of, name_of
from opyard._spec import Spec
from opyard_service.publishing.verification import values

Inputs: TypeAlias = Sequence[NDArray | None]
Reference: TypeAlias = Callable[[Inputs], Sequence[NDArray] | None]
"""Gives None for inputs that it cannot take."""

TOLERANCES = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 3e-5, "float64": 1e-10}
TOLERANCES |= {"complex64": TOLERANCES["float32"], "complex128": TOLERANCES["float64"]}

_NUDGES = 3
_FLUSHED = 1e-33  # so that a subnormal float32 may come out as 0
_USUAL_SHARE = 1 / 8  # enough for an erf that is off by a few roundings, as opyard_erff is
_USUAL_DRAWS, _USUAL_VALUES = 16, 64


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
    *,
    is_strict: bool,
) -> Verdict:
    """Integers must be exact. A float may be off by the tolerance, relative to itself and its
    neighbours, plus what moving the inputs by that much does to it. That allows for cancellation.

    If it `is_strict`, a small result gains nothing from larger ones beside it.
    """
    tolerance = max(TOLERANCES.get(name_of(each.dtype), 0) for each in (*actual, *expected))
    with np.errstate(all="ignore"):
        errors = [_error(a, e, 0, is_strict) for a, e in zip(actual, expected, strict=True)]
        if reference and max(each.max(initial=0) for each in errors) > tolerance:
            errors = _with_allowance(
                errors, actual, expected, inputs, reference, tolerance, rng, is_strict
            )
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
    is_strict: bool,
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
    found, usual = [], _usual_sizes(base, reference, rng) if tolerance and not is_strict else {}
    for at, (result, truth) in enumerate(zip(actual, exact, strict=True)):
        moves = [
            abs(_wide(other[at]) - _wide(truth)) for other in others if _is_inexact(truth.dtype)
        ]
        terms = np.nan_to_num(np.max(moves, axis=0), posinf=0) / tolerance if moves else 0
        terms = terms + _USUAL_SHARE * usual.get(at, 0)
        rounded = truth.astype(result.dtype)
        near = [errors[at], *(_error(result, x, terms, is_strict) for x in (expected[at], rounded))]
        found.append(np.asarray(np.min(near, axis=0)))
    return found


def _usual_sizes(
    inputs: Inputs, reference: Reference, rng: np.random.Generator
) -> dict[int, float]:
    """How large each output is on normal values. A result far below that may be only rounding,
    from a cancellation inside the kernel such as that of 1 + erf(x) in GELU's tail."""

    def normal(x: NDArray | None) -> NDArray | None:
        is_float = x is not None and _is_inexact(x.dtype)
        return values.ordinary(rng, Spec.of(x)) if is_float else x

    sizes: dict[int, list[float]] = {}
    for _ in range(_USUAL_DRAWS):
        for at, output in enumerate(reference(list(map(normal, inputs))) or ()):
            if _is_inexact(output.dtype):
                sizes.setdefault(at, []).extend(_finite_sizes(_wide(output)))
        if all(len(each) >= _USUAL_VALUES for each in sizes.values()):
            break
    return {at: float(np.quantile(each, 0.75)) for at, each in sizes.items() if each}


def _finite_sizes(x: NDArray) -> NDArray:
    """Of a sample of its elements."""
    sample = abs(x.reshape(-1)[:: x.size // 4096 + 1])
    finite: NDArray = sample[np.isfinite(sample)]
    return finite


def _error(actual: NDArray, expected: NDArray, terms: NDArray | float, is_strict: bool) -> NDArray:
    if not _is_inexact(actual.dtype):
        numbers = actual.view(np.uint8) if actual.dtype == bool else actual
        return np.where(numbers == expected, 0, np.inf)
    found, wanted = _wide(actual), _wide(expected)
    typical = 0 if is_strict or not (finite := _finite_sizes(wanted)).size else np.median(finite)
    # Near zero a float's spacing stops shrinking.
    floor = 6e-5 if name_of(actual.dtype) == "float16" else _FLUSHED
    error = abs(found - wanted) / (abs(wanted) + typical + terms + floor)
    is_same = (found == wanted) | (np.isnan(found) & np.isnan(wanted))
    return np.where(is_same, 0, np.where(np.isnan(error), np.inf, error))


def _is_inexact(dtype: DType) -> bool:
    return kind_of(dtype) in "fc"


def _wide(x: NDArray) -> NDArray:
    return x.astype({"f": np.float64, "c": np.complex128}.get(kind_of(x.dtype), x.dtype))
