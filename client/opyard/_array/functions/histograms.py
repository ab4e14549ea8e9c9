"""Counting in bins."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opyard._array.functions.table import FUNCTIONS, implements, one_of
from opyard._array.namespace import statistics
from opyard._array.operands import (
    as_arrays,
    as_length,
    as_operand,
    cast,
    first_array,
    inexact_dtype,
    is_empty,
    require,
)
from opyard._array.symbol import promotable_of, shape_of, xp
from opyard._core.dtypes import BOOL, FLOAT64, INT64, kind_of, result_type
from opyard._core.errors import InvalidType, InvalidValue
from opyard._core.lengths import is_supposed, may_equal


def _doane(x: Any, n: Any) -> Any:
    skew = np.mean(((x - x.mean()) / x.std()) ** 3)
    error = np.sqrt(6 * (n - 2) / ((n + 1) * (n + 3)))
    return np.ptp(x) / (1 + np.log2(n) + np.log2(1 + abs(skew) / error))


def _auto(x: Any, n: Any) -> Any:
    widest = np.maximum(_WIDTHS["fd"](x, n), _WIDTHS["sqrt"](x, n) / 2)
    return np.minimum(widest, _WIDTHS["sturges"](x, n))


_WIDTHS: dict[str, Callable[[Any, Any], Any]] = {
    "sqrt": lambda x, n: np.ptp(x) / np.sqrt(n),
    "sturges": lambda x, n: np.ptp(x) / (np.log2(n) + 1),
    "rice": lambda x, n: np.ptp(x) / (2 * n ** (1 / 3)),
    "scott": lambda x, n: (24 * math.sqrt(math.pi) / n) ** (1 / 3) * x.std(),
    "fd": lambda x, n: 2 * np.diff(np.percentile(x, [25, 75]))[0] * n ** (-1 / 3),
    "doane": _doane,
    "auto": _auto,
}
"""The rules for the width of a bin, given `n` numbers."""


def _outer_edges(a: Any, range: Any) -> tuple[Any, Any]:
    if range is not None:
        first, last = range
    elif is_empty(a.size):
        first, last = 0, 1
    elif is_supposed(a.size):
        ends = xp.where(a.size == 0, np.array([0, 1], a.dtype), xp.pad(a[:1], (0, 1))[:1])
        a = xp.concat([a, ends])
        first, last = a.min(), a.max()
    else:
        first, last = a.min(), a.max()
    is_fine = np.isfinite(first) & np.isfinite(last) & (first <= last)
    require(is_fine, InvalidValue("The range of a histogram must be finite, and not decrease."))
    margin = 0.5 * (first == last)
    if hasattr(margin, "dtype"):
        margin = cast(margin, inexact_dtype(result_type(*map(promotable_of, (first, last)))))
    return first - margin, last + margin


def _estimated(a: Any, rule: str, first: Any, last: Any, *, is_ranged: bool) -> Any:
    width_of = _WIDTHS[one_of("bins", rule, list(_WIDTHS))]
    x = cast(a[(a >= first) & (a <= last)] if is_ranged else a, FLOAT64)
    if is_empty(x.size):
        return 1
    width = width_of(x, cast(as_arrays(x, x.size)[1], FLOAT64))
    least = np.maximum(width, 1) if kind_of(a.dtype) in "iu" else width
    return cast(np.where(width > 0, np.ceil((last - first) / least), 1), INT64)


def _even_edges(a: Any, count: Any, first: Any, last: Any) -> Any:
    if not is_supposed(count := as_length(count)) and count < 1:
        raise InvalidValue(f"A histogram has at least one bin, not {count}.")
    first, last = as_arrays(a, first, last)[1:]
    return np.linspace(first, last, count + 1)


def _given_edges(a: Any, bins: Any) -> Any:
    if (edges := as_operand(bins)).ndim != 1:
        raise InvalidValue(f"The edges of bins are a vector, not of shape {edges.shape}.")
    require(~(edges[:-1] > edges[1:]), InvalidValue("The edges of bins must not decrease."))
    return as_arrays(a, edges)[1]


def _is_count(bins: Any) -> bool:
    return isinstance(bins, str) or not (isinstance(bins, list | tuple) or shape_of(bins))


def _flat(a: Any, weights: Any, *others: Any) -> tuple[Any, Any]:
    a, weights, _ = as_arrays(a, weights, first_array(others))
    if weights is not None and not may_equal(weights.shape, a.shape):
        raise InvalidValue("weights should have the same shape as a.")
    a = cast(a, np.uint8) if a.dtype == BOOL else a
    return a.ravel(), None if weights is None else weights.ravel()


@implements(np.histogram_bin_edges)
def _bin_edges(a: Any, bins: Any = 10, range: Any = None, weights: Any = None) -> Any:
    a, weights = _flat(a, weights, bins)
    if not _is_count(bins):
        return _given_edges(a, bins)
    first, last = _outer_edges(a, range)
    if isinstance(bins, str):
        if weights is not None:
            raise InvalidType("No rule finds the number of bins for weighted data.")
        bins = _estimated(a, bins, first, last, is_ranged=range is not None)
    dtype = inexact_dtype(result_type(*map(promotable_of, (a, first, last))))
    edges = cast(_even_edges(a, bins, first, last), dtype)
    require(edges[:-1] < edges[1:], InvalidValue("There are too many bins for so small a range."))
    return edges


def _searched(a: Any, edges: Any) -> Any:
    """The bin of each. The last has both its edges."""
    return np.searchsorted(edges, a, "right") - 1 - (a == edges[-1])


def _computed(a: Any, edges: Any) -> Any:
    """The same for even bins, with no search. Rounding may miss by one, which the edges show."""
    last, scale = edges.shape[0] - 2, (edges.shape[0] - 1) / cast(edges[-1] - edges[0], FLOAT64)
    guess = xp.astype((a - edges[0]) * scale, INT64)
    guess = xp.maximum(xp.minimum(guess, last), 0)
    return guess - (a < xp.take(edges, guess)) + ((a >= xp.take(edges, guess + 1)) & (guess < last))


def _totals(places: Any, is_inside: Any, count: Any, weights: Any) -> Any:
    """What lies outside goes to one more bin."""
    totals = np.zeros_like(places if weights is None else weights, shape=count + 1)
    places, values = xp.where(is_inside, places, count), 1 if weights is None else weights
    return xp.scatter_along_axis(totals, places, values, reduce="add")[:-1]


@implements(np.histogram)
def _histogram(
    a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Any:
    a, weights = _flat(a, weights, bins)
    edges = _bin_edges(a, bins, range, weights)
    places = _computed(cast(a, edges.dtype), edges) if _is_count(bins) else _searched(a, edges)
    totals = _totals(places, (a >= edges[0]) & (a <= edges[-1]), edges.shape[0] - 1, weights)
    return totals / cast(np.diff(edges), FLOAT64) / totals.sum() if density else totals, edges


@implements(np.histogramdd)
def _histogramdd(
    sample: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Any:
    is_table = hasattr(sample, "shape") and sample.ndim == 2
    sample, weights, _ = as_arrays(sample, weights, first_array(bins))
    columns = np.unstack(sample.T if is_table else np.atleast_2d(sample))
    bins = [bins] * len(columns) if _is_count(bins) else list(bins)
    ranges = [None] * len(columns) if range is None else list(range)
    if not len(columns) == len(bins) == len(ranges):
        raise InvalidValue("bins and range have an entry for each dimension of the sample.")
    grid, places, is_inside = [], 0, True
    for x, each, ends in zip(columns, bins, ranges, strict=True):
        is_even = _is_count(each)
        edges = _even_edges(x, each, *_outer_edges(x, ends)) if is_even else _given_edges(x, each)
        places = places * (edges.shape[0] - 1) + _searched(x, edges)
        is_inside = is_inside & (x >= edges[0]) & (x <= edges[-1])
        grid.append(edges)
    shape = [edges.shape[0] - 1 for edges in grid]
    weights = None if weights is None else cast(weights, FLOAT64, "safe")
    totals = xp.astype(_totals(places, is_inside, math.prod(shape), weights), FLOAT64)
    totals = totals.reshape(shape)
    if density:
        widths = (cast(each, FLOAT64) for each in np.ix_(*map(np.diff, grid)))
        totals = totals / math.prod(widths) / totals.sum()
    return totals, grid


@implements(np.histogram2d)
def _histogram2d(
    x: Any, y: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Any:
    if not _is_count(bins) and len(bins) not in (1, 2):
        bins = [bins, bins]
    totals, edges = _histogramdd([x, y], bins, range, density, weights)
    return totals, *edges


@implements(np.digitize)
def _digitize(x: Any, bins: Any, right: bool = False) -> Any:
    x, bins = as_operand(x), as_operand(bins)
    if bins.ndim != 1:
        raise InvalidValue(f"bins is a vector, not of shape {bins.shape}.")
    falls = np.any(bins[1:] < bins[:-1])
    require(~(falls & (bins[1:] > bins[:-1])), InvalidValue("bins must be monotonic."))
    places = np.searchsorted(np.where(falls, bins[::-1], bins), x, "left" if right else "right")
    return xp.where(falls, bins.shape[0] - places, places)


FUNCTIONS[np.bincount] = statistics.bincount
