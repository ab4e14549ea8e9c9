"""Scaled dot-product attention."""

import enum
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import BOOL, FLOATS, DType, kind_of, result_type, widened
from opyard._core.errors import InvalidValue
from opyard._core.spec import Spec, broadcast_shapes, promotable
from opyard_service.ir.rules import MIXED, AxisMapping, AxisRule, broadcast_mappings
from opyard_service.ops.common import BUILTINS, as_float, in_wide_floats, on_wide_floats
from opyard_service.registry.op import Call, Sample, sample

_MOST_SCORES, _MOST_BLOCKS = 2**28, 256


class Zeros(enum.IntEnum):
    """Which queries have weights of zero where softmax gives NaN. Variants differ in this."""

    FOR_NONE = 0
    FOR_BLIND = 1
    """Those that see no key, as in the op itself."""
    FOR_ALL = 2


class Variant(NamedTuple):
    """How attention that was spelled out differs from the op."""

    zeros: Zeros = Zeros.FOR_BLIND
    filler: float = -math.inf
    """The score of a key that a bool mask hides."""


def _promote(call: Call) -> list[DType | None]:
    dtype, mask = as_float(result_type(*map(promotable, call.given[:3]))), call.inputs[3]
    if mask is not None and kind_of(mask.dtype) not in "bf":
        raise call.unsupported("A mask is bool, where True keeps, or float, which is added.")
    return [dtype, dtype, dtype, BOOL if mask and mask.dtype == BOOL else widened(dtype)]


_DIMENSIONS = {
    "queries": lambda call: call[0].shape[-2],
    "keys": lambda call: call[1].shape[-2],
    "width": lambda call: call[0].shape[-1],
    "value_width": lambda call: call[2].shape[-1],
}


@BUILTINS.op(dtypes=FLOATS, promote=_promote, dimensions=_DIMENSIONS, non_contiguous=True)
def attention(
    q: Spec,
    k: Spec,
    v: Spec,
    mask: Spec | None = None,
    causal: bool = False,
    scale: float | None = None,
) -> Spec:
    """softmax(q @ k.mT * scale + mask) @ v, on tensors of shape [..., heads, length, width].

    Where a bool mask is True, a query sees a key; a float mask is added to the scores. With
    `causal`, query i sees keys 0 to i. `scale` defaults to 1 / sqrt(width). A query that sees no
    key gives zeros. With `grouped=True`, k and v may have fewer heads than q.
    """
    if min(q.ndim, k.ndim, v.ndim) < 2:
        raise InvalidValue("q, k and v each need a length axis and a width axis.")
    if q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise InvalidValue("q and k must have one width, and k and v one length.")
    batch = broadcast_shapes(q.shape[:-2], k.shape[:-2], v.shape[:-2])
    scores = (*batch, q.shape[-2], k.shape[-2])
    if mask is not None and broadcast_shapes(mask.shape, scores) != scores:
        raise InvalidValue(f"The mask must broadcast to the scores' shape, {scores}.")
    return Spec((*batch, q.shape[-2], v.shape[-1]), q.dtype)


@BUILTINS.function("attention")
def attention_in_groups(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    causal: bool = False,
    scale: float | None = None,
    *,
    grouped: bool,
) -> Any:
    """With `grouped`, k and v may have fewer heads than q, and each serves as many neighbours."""
    if not grouped:
        return xp.attention(q, k, v, mask, causal, scale)
    if min(q.ndim, k.ndim, v.ndim) < 3:
        raise InvalidValue("To be grouped, q, k and v each need an axis of heads.")
    heads, groups = q.shape[-3], k.shape[-3]
    if v.shape[-3] != groups or not groups or heads % groups:
        raise InvalidValue(
            f"k and v must have one count of heads, which divides the {heads} of q. "
            f"They have {groups} and {v.shape[-3]}."
        )

    def split(x: Array) -> Any:
        return x.reshape(*x.shape[:-3], groups, heads // groups, *x.shape[-2:])

    if mask is not None and mask.ndim > 2:
        if mask.shape[-3] != 1 and mask.shape[-3] != heads:
            raise InvalidValue(f"The mask has {mask.shape[-3]} heads, and q has {heads}.")
        mask = mask[..., None, :, :] if mask.shape[-3] == 1 else split(mask)
    out = xp.attention(split(q), k[..., None, :, :], v[..., None, :, :], mask, causal, scale)
    return out.reshape(*out.shape[:-4], heads, *out.shape[-2:])


@BUILTINS.expander(attention)
@in_wide_floats
def attention_from_matmuls(
    q: Array, k: Array, v: Array, mask: Array | None, *, causal: bool, scale: float | None
) -> Any:
    """A block of queries at a time, if the scores of all would be too many to store."""
    batch, queries, count = broadcast_shapes(q.shape[:-2], k.shape[:-2]), q.shape[-2], 1
    scores = math.prod(batch) * queries * k.shape[-2]
    while scores > count * _MOST_SCORES and count < _MOST_BLOCKS and 2 * count <= queries:
        count *= 2
    if count == 1:
        return _weights(q, k, mask, causal, scale) @ v

    def block(start: int, stop: int) -> Any:
        its_mask = mask
        if mask is not None and mask.ndim > 1 and mask.shape[-2] != 1:
            its_mask = mask[..., start:stop, :]
        return _weights(q[..., start:stop, :], k, its_mask, causal, scale, start) @ v

    bounds = (queries * at // count for at in range(count + 1))
    return xp.concat(list(itertools.starmap(block, itertools.pairwise(bounds))), axis=-2)


def scale_of(width: int, given: float | None) -> float:
    return 1 / math.sqrt(max(width, 1)) if given is None else given


def _weights(
    q: Array, k: Array, mask: Array | None, causal: bool, scale: float | None, first_query: int = 0
) -> Any:
    scores = (q @ k.mT) * scale_of(q.shape[-1], scale)
    if causal:
        queries, keys = xp.arange(first_query, first_query + q.shape[-2]), xp.arange(k.shape[-2])
        scores = xp.where(keys <= queries[:, None], scores, -math.inf)
    if not scores.size:
        return scores
    if mask is not None:
        scores = xp.where(mask, scores, -math.inf) if mask.dtype == BOOL else scores + mask
    largest = xp.max(scores, axis=-1, keepdims=True)
    sees_nothing = largest == -math.inf
    weights = xp.exp(scores - xp.where(sees_nothing, 0, largest))
    return weights * (1 / xp.where(sees_nothing, 1, xp.sum(weights, axis=-1, keepdims=True)))


@attention.gradient
@on_wide_floats
def attention_gradient(
    g: Array,
    out: Array,
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    *,
    causal: bool,
    scale: float | None,
) -> Any:
    weights, of_weights = _weights(q, k, mask, causal, scale), g @ v.mT
    of_scores = weights * (of_weights - xp.sum(weights * of_weights, axis=-1, keepdims=True))
    factor = scale_of(q.shape[-1], scale)
    of_q, of_k = (each * factor for each in (of_scores @ k, of_scores.mT @ q))
    return of_q, of_k, weights.mT @ g, of_scores


@attention.axes
def attention_axes(call: Call) -> AxisRule:
    out, mask = call.out, call.inputs[3]
    of_q, of_k, of_v = (
        broadcast_mappings(Spec(x.shape[:-2], x.dtype), out.shape[:-2]) for x in call.given[:3]
    )
    # A causal mask depends on where a query is, so the queries cannot be cut.
    queries: AxisMapping = MIXED if call.attrs["causal"] else out.ndim - 2
    scores = broadcast_mappings(mask, (*out.shape[:-1], call[1].shape[-2]))
    of_mask = tuple({out.ndim - 2: queries, out.ndim - 1: MIXED}.get(f, f) for f in scores)  # type: ignore[arg-type]
    return AxisRule(
        ((*of_q, queries, MIXED), (*of_k, MIXED, MIXED), (*of_v, MIXED, out.ndim - 1), of_mask),
        linear=((2,),),
    )


@attention.samples
def attention_samples(dtype: DType) -> Iterator[Sample]:
    q, k, v = Spec((2, 3, 5, 8), dtype), Spec((2, 3, 7, 8), dtype), Spec((2, 1, 7, 6), dtype)
    yield sample(q, k, v)
    yield sample(q, k, v, causal=True, scale=0.25)
    yield sample(q, k, v, np.tri(5, 7, -1, dtype=bool))
    yield sample(q, k, v, Spec((2, 1, 1, 7), "float32"), causal=True)
    yield sample(Spec((0, 8), dtype), Spec((7, 8), dtype), Spec((7, 6), dtype))
