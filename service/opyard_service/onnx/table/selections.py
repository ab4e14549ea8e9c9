"""Op types whose outputs have a length that depends on data."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import INT64
from opyard._core.errors import InvalidValue
from opyard._core.lengths import least
from opyard_service.ir.inspection import as_length
from opyard_service.onnx.table.common import adapts, moved


def _flat(x: Array) -> Any:
    return xp.reshape(x, (x.size,))


@adapts("NonZero", to="nonzero")
def nonzero(x: Array) -> Any:
    """As in ONNX Runtime, a scalar counts as a vector."""
    return xp.stack(list(xp.nonzero(x if x.ndim else _flat(x))))


@adapts("Compress", to="nonzero")
def compress(x: Array, condition: Array, *, axis: int | None = None) -> Any:
    """The condition may be shorter than the axis, or longer."""
    x, axis = (_flat(x), 0) if axis is None else (x, normalize_axis_index(axis, x.ndim))
    (places,) = xp.nonzero(_flat(condition)[: least(x.shape[axis], condition.size)])
    return xp.take(x, places, axis=axis)


@adapts("Unique", to="unique_all")
def unique(x: Array, *, axis: int | None = None, sorted: int = 1) -> Any:
    if axis is None:
        x = keys = _flat(x)
    else:
        slices = moved(x, normalize_axis_index(axis, x.ndim), 0)
        keys = _row_keys(xp.reshape(slices, (slices.shape[0], math.prod(slices.shape[1:]))))
    _, firsts, inverse, counts = xp.unique_all(keys, equal_nan=True)
    if not sorted:
        order = xp.argsort(firsts)
        firsts, counts = xp.take(firsts, order), xp.take(counts, order)
        inverse = xp.take(xp.argsort(order), inverse)
    return xp.take(x, firsts, axis=axis or 0), firsts, inverse, counts


def _row_keys(rows: Any) -> Any:
    """A number for each row, in the rows' lexicographic order. Each round joins the ranks of
    neighbouring columns, and so halves their count."""
    if not rows.size:
        return xp.zeros(rows.shape[0], INT64)
    while (width := rows.shape[1]) > 1:
        ranks = xp.searchsorted(xp.sort(_flat(rows)), rows)
        ranks = xp.pad(ranks, (0, 0, 0, 1)) if width % 2 else ranks
        rows = ranks[:, ::2] * rows.size + ranks[:, 1::2]
    return rows[:, 0]


@adapts("NonMaxSuppression", to="while_loop", when="center_point_box in (0, 1)")
def non_max_suppression(
    boxes: Array,
    scores: Array,
    max_output_boxes_per_class: Array | None = None,
    iou_threshold: Array | None = None,
    score_threshold: Array | None = None,
    *,
    center_point_box: int = 0,
) -> Any:
    """Each round of the loop keeps the best box that is left in every image and class."""
    if scores.ndim != 3 or boxes.shape != (*scores.shape[::2], 4):
        raise InvalidValue(
            "boxes and scores have the shapes [batch, n, 4] and [batch, classes, n], not "
            f"{boxes.shape} and {scores.shape}."
        )
    if max_output_boxes_per_class is None or not scores.size:
        return xp.zeros((0, 3), INT64)
    most = max_output_boxes_per_class.reshape(())
    overlap = 0 if iou_threshold is None else iou_threshold.reshape(())
    order, candidates = _candidates(scores, score_threshold)
    corners = [
        xp.take_along_axis(each[:, None], order, axis=-1)
        for each in _corners(boxes, bool(center_point_box))
    ]
    places = xp.arange(order.shape[-1])

    def goes_on(count: Any, left: Any, _: Any) -> list[Any]:
        return [(count < most) & xp.any(left)]

    def keep_best(count: Any, left: Any, kept: Any) -> list[Any]:
        best = xp.min(xp.where(left, places, places.size - 1), axis=-1, keepdims=True)
        chosen = [xp.take_along_axis(each, best, axis=-1) for each in corners]
        is_best, is_near = places == best, _iou(chosen, corners) > overlap
        return [count + 1, left & ~is_best & ~is_near, kept | (left & is_best)]

    state = [xp.zeros((), INT64), candidates, xp.zeros_like(candidates)]
    *_, kept = xp.while_loop(state, goes_on, keep_best, len(state))
    found = xp.stack(list(xp.nonzero(kept)), axis=1)
    return xp.concat([found[:, :2], xp.gather_nd(order, found)[:, None]], axis=1)


def _candidates(scores: Array, threshold: Array | None) -> tuple[Any, Any]:
    """The boxes from best to worst, and whether each scores enough. They end with the last that
    does so in any class, but there are two if possible, so that one plan serves every count."""
    is_enough = ~xp.isnan(scores) if threshold is None else scores > threshold.reshape(())
    order = xp.argsort(xp.where(is_enough, -scores, np.nan), axis=-1)
    if threshold is not None:
        longest = xp.max(xp.maximum(xp.sum(is_enough, axis=-1), 2))
        count = as_length(longest, "NonMaxSuppression")
        order = order[..., :count]
    return order, xp.take_along_axis(is_enough, order, axis=-1)


def _corners(boxes: Array, are_centred: bool) -> list[Any]:
    """The two low coordinates, and then the two high ones."""
    a, b, c, d = (boxes[..., at] for at in range(4))
    if are_centred:
        return [a - c / 2, b - d / 2, a + c / 2, b + d / 2]
    return [xp.minimum(a, c), xp.minimum(b, d), xp.maximum(a, c), xp.maximum(b, d)]


def _iou(ours: list[Any], theirs: list[Any]) -> Any:
    """The intersection over the union. It is NaN for two empty boxes, which exceeds nothing."""

    def area(left: Any, top: Any, right: Any, bottom: Any) -> Any:
        return xp.maximum(right - left, 0) * xp.maximum(bottom - top, 0)

    shared = area(*map(xp.maximum, ours[:2], theirs[:2]), *map(xp.minimum, ours[2:], theirs[2:]))
    return shared / (area(*ours) + area(*theirs) - shared)
