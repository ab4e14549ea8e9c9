"""Whether a result is right, given that a kernel may order its arithmetic as it likes."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from opyard._core.dtypes import DType, NDArray, kind_of, name_of
from opyard._core.spec import Spec
from opyard_service.publishing.verification import values
from opyard_service.publishing.verification.overflow import overflowed
from opyard_service.publishing.verification.values import Kind

Inputs: TypeAlias = Sequence[NDArray | None]
Reference: TypeAlias = Callable[[Inputs], Sequence[NDArray] | None]
"""Gives None for inputs that it cannot take."""

TOLERANCES = {"float16": 2e-3, "bfloat16": 1.6e-2, "float32": 3e-5, "float64": 1e-10}
TOLERANCES |= {"complex64": TOLERANCES["float32"], "complex128": TOLERANCES["float64"]}

_NUDGES = 3
_MOST_PAIRS = 16  # of opposite nudges; a short row needs several before one pulls it apart
_CENTRING_ROUNDINGS = 32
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
    kind: Kind,
    *,
    is_strict: bool,
) -> Verdict:
    """Integers must be exact. A float may be off by the tolerance, relative to itself and its
    neighbours, plus what moving the inputs by that much does to it. That allows for cancellation.

    On values whose rounding errors add up, that grows to the bound on a running sum's error.
    If it `is_strict`, a small result gains nothing from larger ones beside it.
    """
    tolerance = max(TOLERANCES.get(name_of(each.dtype), 0) for each in (*actual, *expected))
    with np.errstate(all="ignore"):
        errors = [_error(a, e, 0, is_strict) for a, e in zip(actual, expected, strict=True)]
        if reference and max(each.max(initial=0) for each in errors) > tolerance:
            errors = _with_allowance(
                errors, actual, expected, inputs, reference, tolerance, rng, kind, is_strict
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
    kind: Kind,
    is_strict: bool,
) -> list[NDArray]:
    """The reference has rounding errors of its own, so being near the exact result will also do."""
    wide = [None if each is None else _wide(each) for each in inputs]
    exact = reference(wide)
    base, exact = (inputs, expected) if exact is None else (wide, exact)
    usual = _usual_sizes(base, reference, rng) if tolerance and not is_strict else {}
    step = _step(inputs, tolerance, kind, is_strict)
    centring = _centring_error(inputs, tolerance) if kind.is_flat and not is_strict else 0
    sizes = [np.nan_to_num(abs(_wide(each) * 1.0), posinf=0) for each in exact]
    drifts = [(step - tolerance) * size + centring * size.max(initial=0) for size in sizes]

    def moved(signs: Sequence[NDArray], by: float) -> list[NDArray]:
        nudged = [_nudged(x, by * each) for x, each in zip(base, signs, strict=True)]
        pairs = zip(reference(nudged) or exact, exact, strict=True)
        return [_distance(other, truth, kind) for other, truth in pairs]

    if tolerance and not is_strict:
        unjudged = overflowed(actual, exact, base, reference)
        errors = [np.where(mask, 0, each) for mask, each in zip(unjudged, errors, strict=True)]
    errors = list(errors)
    for moves in _moves(moved, base, step, rng, kind):
        for at, (result, truth, move) in enumerate(zip(actual, exact, moves, strict=True)):
            terms = (move + drifts[at]) / (tolerance or 1) + _USUAL_SHARE * usual.get(at, 0)
            targets = [expected[at]] + [truth.astype(result.dtype)] * (kind is not Kind.SCALED)
            near = [errors[at], *(_error(result, x, terms, is_strict) for x in targets)]
            errors[at] = np.where(np.isinf(move), 0, np.min(near, axis=0))
        if max(each.max(initial=0) for each in errors) <= tolerance:
            break
    return errors


def _step(inputs: Inputs, tolerance: float, kind: Kind, is_strict: bool) -> float:
    """The size of a nudge. Where errors add up, it covers a running sum of the largest input."""
    if kind is Kind.RANDOM or is_strict:
        return tolerance
    floats = [x for x in inputs if x is not None and _is_inexact(x.dtype)]
    tolerance = tolerance or max((TOLERANCES[name_of(x.dtype)] for x in floats), default=0)
    terms = max((x.size for x in floats), default=0) if kind.adds_up else 0
    return max(tolerance, terms * _roundoff(tolerance) / 2)


def _centring_error(inputs: Inputs, tolerance: float) -> float:
    """Of x - mean, relative to a spread of 1. No nudge shows it: a norm of two numbers is 1 and -1
    wherever they lie, but not once their mean is rounded."""
    levels = (
        abs(_wide(x)).max(initial=0) for x in inputs if x is not None and _is_inexact(x.dtype)
    )
    return _CENTRING_ROUNDINGS * _roundoff(tolerance) * float(max(levels, default=0))


def _roundoff(tolerance: float) -> float:
    """Of the floats that a kernel sums in."""
    return 2**-24 if tolerance >= TOLERANCES["float32"] else 2**-53


def _moves(
    moved: Callable[[Sequence[NDArray], float], list[NDArray]],
    inputs: Inputs,
    step: float,
    rng: np.random.Generator,
    kind: Kind,
) -> Iterator[list[NDArray]]:
    """Estimates of how far each output moves when each input is off by `step` of itself."""

    def signs() -> list[NDArray]:
        return [rng.choice((-1, 1), () if x is None else x.shape) for x in inputs]

    if kind is Kind.RANDOM:
        tries = [moved(signs(), step) for _ in range(_NUDGES if step else 1)]
        yield [np.max(each, axis=0) for each in zip(*tries, strict=True)]
        return
    for _ in range(_MOST_PAIRS):
        chosen = signs()
        pairs = zip(moved(chosen, step), moved(chosen, -step), strict=True)
        # At a tie only one of two opposite nudges crosses the step, so the other gives the slope.
        # A flat row's mean may be off by a whole nudge, which random signs only come near.
        yield [np.minimum(*x) if kind.is_tied else 2 * np.maximum(*x) for x in pairs]


def _nudged(x: NDArray | None, shares: NDArray) -> NDArray | None:
    if x is None or not _is_inexact(x.dtype):
        return x
    return np.asarray(x * (1 + shares)).astype(x.dtype)


def _distance(other: NDArray, truth: NDArray, kind: Kind) -> NDArray:
    """Infinite where rounding decides the result, as in (x - mean) / std of a constant row."""
    if not _is_inexact(truth.dtype):
        return np.where((other != truth) & kind.is_flat, np.inf, 0)
    is_open = (np.isfinite(other) != np.isfinite(truth)) & (kind is not Kind.RANDOM)
    return np.where(is_open, np.inf, np.nan_to_num(abs(_wide(other) - _wide(truth)), posinf=0))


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
