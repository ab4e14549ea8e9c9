"""Recognising attention where it is spelled out, as NumPy code and exported models have it."""

import math
from typing import Any

from opyard._array.array import Array
from opyard._array.symbol import value_of, xp
from opyard._core.dtypes import BOOL, name_of
from opyard_service.ir.inspection import constant_of, maker_of
from opyard_service.ops.attention import Zeros, attention
from opyard_service.registry.op import Match


@attention.pattern("matmul")
def weighted_values(result: Array) -> Match | None:
    """softmax(q @ k.mT) @ v, with any constant factors, one mask, and zeros for NaN weights.
    16-bit floats are left alone, since there each step rounds."""
    if name_of(result.dtype) not in ("float32", "float64"):
        return None
    match _inputs(result, "matmul"):
        case [weights, v] if min(weights.ndim, v.ndim) >= 2:
            guarded = _before_nans_are_zeroed(weights)
            scores = _before_softmax(weights if guarded is None else guarded)
        case _:
            return None
    for unmasked, mask in [] if scores is None else _ways_to_unmask(scores):
        product, scale = _unscaled(unmasked)
        match _inputs(product, "matmul"):
            case [q, keys] if min(q.ndim, keys.ndim) >= 2 and product.shape == weights.shape:
                (q, of_q), (keys, of_keys) = _unscaled(q), _unscaled(keys)
                matched = xp.attention(q, keys.mT, v, mask, scale=scale * of_q * of_keys)
                return Match(matched, Zeros.FOR_NONE if guarded is None else Zeros.FOR_ALL)
    return None


def _inputs(x: Array, op: str) -> list[Any]:
    maker = maker_of(x, op)
    return maker.inputs if maker else []


def _are_one(x: Array, y: Array | None) -> bool:
    return y is not None and value_of(x) is value_of(y)


def _before_nans_are_zeroed(weights: Array) -> Any:
    match _inputs(weights, "where"):
        case [test, zero, x] if constant_of(zero) == 0:
            return next((x for tested in _inputs(test, "isnan") if _are_one(x, tested)), None)
    return None


def _as_quotient(x: Array) -> list[Any]:
    """The a and b of a / b, or of a * (1 / b)."""
    if product := _inputs(x, "multiply"):
        inverse = _inputs(product[1], "divide")
        return [product[0], inverse[1]] if inverse and constant_of(inverse[0]) == 1 else []
    return _inputs(x, "divide")


def _before_softmax(weights: Array) -> Any:
    if not (quotient := _as_quotient(weights)):
        return None
    terms, total = quotient
    match [each for shifted in _inputs(terms, "exp") for each in _inputs(shifted, "subtract")]:
        case [x, largest] if _is_of_rows(total, "sum", terms) and _is_of_rows(largest, "max", x):
            return x
    return None


def _is_of_rows(folded: Array, op: str, x: Array) -> bool:
    maker = maker_of(folded, op)
    return bool(maker and _are_one(x, maker.inputs[0]) and folded.shape == (*x.shape[:-1], 1))


def _ways_to_unmask(scores: Array) -> list[tuple[Array, Any]]:
    """A finite filler is no mask: a row that it fills has even weights, whatever its scores."""
    match _inputs(scores, "add"), _inputs(scores, "where"):
        case [a, b], _:
            return [(a, b), (b, a)]
        case _, [sees, x, filler] if constant_of(filler) == -math.inf and sees.dtype == BOOL:
            return [(x, sees)]
        case _, [hides, filler, x] if constant_of(filler) == -math.inf and hides.dtype == BOOL:
            return [(x, xp.logical_not(hides))]
    return [(scores, None)]


def _unscaled(x: Array) -> tuple[Array, float]:
    """Only a modest factor may move, since another could overflow in its new place."""
    match _inputs(x, "multiply"), _inputs(x, "divide"):
        case [inner, by], _ if _is_modest(by):
            return inner, constant_of(by)
        case [by, inner], _ if _is_modest(by):
            return inner, constant_of(by)
        case _, [inner, by] if _is_modest(by):
            return inner, 1 / constant_of(by)
    return x, 1.0


def _is_modest(factor: Array) -> bool:
    return 2**-12 <= abs(constant_of(factor) or 0) <= 2**12
