"""Recognising attention where it is spelled out, as NumPy code and exported models have it."""

import functools
import math
from typing import Any

import numpy as np

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import BOOL, widened
from opyard._core.spec import broadcast_shapes
from opyard_service.ir.terms import AlongRows, Constant, Tensor, Term, applied, scaled
from opyard_service.ops.activations import softmax_from_reductions, softmax_of
from opyard_service.ops.attention import Variant, Zeros, attention
from opyard_service.ops.common import in_wide_floats
from opyard_service.registry.op import Match

_GAP = 1024
"""A score that is this far below another has a weight of zero, even in float64."""

_PRODUCT = applied("matmul", scaled("of_q", Tensor("q")), scaled("of_keys", Tensor("keys")))
_SCORES = scaled("of_scores", _PRODUCT)
_KEPT = applied("where", Tensor("sees"), _SCORES, Constant("filler"))
_HIDDEN = applied("where", Tensor("hides"), Constant("filler"), _SCORES)
_MASKED = _SCORES | (_SCORES + Tensor("added")) | scaled("of_filled", _KEPT | _HIDDEN)
_WEIGHTS = softmax_of(_MASKED) | AlongRows("softmax", _MASKED)
_ZEROED = applied("where", applied("isnan", _WEIGHTS), 0, _WEIGHTS)


def _weighing(weights: Term) -> Term:
    return applied("matmul", weights, Tensor("v"))


def weighted_values(
    zeros: Zeros,
    q: Array,
    keys: Array,
    v: Array,
    of_q: float,
    of_keys: float,
    of_scores: float,
    of_filled: float = 1.0,
    filler: float = -math.inf,
    sees: Array | None = None,
    hides: Array | None = None,
    added: Array | None = None,
) -> Match | None:
    """softmax(q @ keys) @ v, with any constant factors and one mask."""
    if min(q.ndim, keys.ndim, v.ndim) < 2 or any(x.dtype != BOOL for x in _given(sees, hides)):
        return None
    mask = next(iter(_given(sees, added)), None) if hides is None else xp.logical_not(hides)
    shape = (*broadcast_shapes(q.shape[:-2], keys.shape[:-2]), q.shape[-2], keys.shape[-1])
    if mask is not None and broadcast_shapes(mask.shape, shape) != shape:
        return None
    with np.errstate(over="ignore"):
        filler = float(widened(q.dtype).type(filler) * of_filled)
    if filler > -2 * _GAP or of_filled < 0:
        return None
    k, scale = keys.mT, of_q * of_keys * of_scores * of_filled

    def corrected(out: Array) -> Any:
        if filler > -math.inf:
            return _with_filler(out, q, k, v, mask, scale=scale, filler=filler, zeros=zeros)
        return _with_zeros(out, v) if zeros is Zeros.FOR_ALL else _with_nans(out, q, k, mask)

    return Match(xp.attention(q, k, v, mask, scale=scale), Variant(zeros, filler), corrected)


attention.pattern(_weighing(_WEIGHTS))(functools.partial(weighted_values, Zeros.FOR_NONE))
attention.pattern(_weighing(_ZEROED))(functools.partial(weighted_values, Zeros.FOR_ALL))


def _given(*arrays: Array | None) -> list[Array]:
    return [each for each in arrays if each is not None]


def _with_nans(out: Array, q: Array, k: Array, mask: Array | None) -> Any:
    """The op gives zeros where all of a query's scores are -inf, and softmax gives NaN. It does so
    too wherever none of them is finite."""
    has_score = xp.all(xp.isfinite(k), axis=-1)[..., None, :]
    if mask is not None:
        has_score = has_score & (mask if mask.dtype == BOOL else mask != -math.inf)
    is_finite = xp.all(xp.isfinite(q), axis=-1, keepdims=True)
    return xp.where(is_finite & xp.any(has_score, axis=-1, keepdims=True), out, math.nan)


def _with_zeros(out: Array, v: Array) -> Any:
    """In a column of finite values, a NaN comes from weights that the code would have zeroed."""
    return xp.where(xp.isnan(out) & xp.all(xp.isfinite(v), axis=-2, keepdims=True), 0, out)


@in_wide_floats
def _with_filler(
    out: Array,
    q: Array,
    k: Array,
    v: Array,
    sees: Array,
    *,
    scale: float,
    filler: float,
    zeros: Zeros,
) -> Any:
    """A finite filler hides a key as -inf does while all scores are far above it, but gives even
    weights to a query that sees no key. If a score may be lower, the code runs as it was."""

    def with_even_weights() -> list[Any]:
        sees_any = xp.any(sees, axis=-1, keepdims=True) if sees.ndim else sees
        return [xp.where(sees_any, out, xp.sum(v / v.shape[-2], axis=-2, keepdims=True))]

    def spelled_out() -> list[Any]:
        weights = softmax_from_reductions(xp.where(sees, (q @ k.mT) * scale, filler), axis=-1)
        return [(xp.where(xp.isnan(weights), 0, weights) if zeros else weights) @ v]

    largest = xp.max(abs(q)) * xp.max(abs(k)) * q.shape[-1] * abs(scale)
    return xp.cond([largest < -filler / 2], with_even_weights, spelled_out)[0]
