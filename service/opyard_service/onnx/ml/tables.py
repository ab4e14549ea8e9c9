"""Laying out trees as the tables that `table/trees.py` describes and walks."""

from typing import Any, NamedTuple

import numpy as np

from opyard._core.dtypes import FLOAT32, INT64, NDArray
from opyard._core.errors import InvalidValue
from opyard_service.onnx.ml.splits import Nodes, Splits, splits_of
from opyard_service.onnx.table.trees import IDENTITIES

MAX_DEPTH = 10_000
_FREE_ENTRIES, _MOST_GROWTH = 2**22, 64
"""Beyond those entries, a table is at most so many times the nodes and votes that it holds."""
_GROUP = 16
"""The trees that are walked together. A call's memory is that many integers for each row."""
_COMBINE = {"MIN": np.minimum, "MAX": np.maximum}


class Votes(NamedTuple):
    """Each adds a weight to a target, for the rows that reach its leaf."""

    leaves: NDArray
    targets: NDArray
    weights: NDArray


def tables(
    nodes: Nodes, roots: NDArray, votes: Votes, targets: int, aggregate: str
) -> dict[str, Any]:
    if not len(roots):
        raise InvalidValue("it has no trees")
    splits = splits_of(nodes)
    heights, lowest, highest = _below(splits, votes, targets)
    # Boosting gives each class trees of its own, whose leaves then need only one value.
    bands = targets if (lowest[roots] >= highest[roots]).all() else 1
    band_of = np.maximum(highest[roots], 0) % bands

    # The slots hold the children of each inner node, then the roots, and last a leaf with no votes.
    inner, blank = np.flatnonzero(~splits.is_leaf), len(splits.is_leaf)
    held = np.concatenate([splits.children[inner].ravel(), roots])
    fullest = int(np.unique(band_of, return_counts=True)[1].max())
    needed = max(max(len(held), blank) * (targets // bands), fullest * bands)
    if needed > (most := _FREE_ENTRIES + _MOST_GROWTH * (len(held) + len(votes.leaves))):
        raise InvalidValue(f"its tables would have {needed:,} entries, of at most {most:,}")
    values = np.full((blank + 1, targets // bands), IDENTITIES[aggregate], votes.weights.dtype)
    places = votes.leaves, votes.targets // bands
    _COMBINE.get(aggregate, np.add).at(values, places, votes.weights)

    order = _grouped(heights[roots], band_of, bands)
    columns, column_of = _columns(splits, inner)
    children = np.where(splits.is_leaf[held], np.arange(len(held)), 2 * inner.searchsorted(held))
    bits = int(column_of.max()).bit_length()
    links = np.append(children << bits | column_of[held], len(held) << bits)
    dtype = np.uint32 if links.max() < 2**32 else np.uint64
    return columns | {
        "roots": (2 * len(inner) + order).astype(dtype),
        "depths": np.append(heights[roots], 0)[order].max(axis=(1, 2)),
        "links": links.astype(dtype),
        "thresholds": np.pad(splits.thresholds[held], (0, 1), constant_values=np.inf),
        "values": values[np.append(held, blank)],
        "column_bits": bits,
        "least_features": int(columns["features"].max()) + 1,
    }


def _below(splits: Splits, votes: Votes, targets: int) -> tuple[NDArray, NDArray, NDArray]:
    """For each node, the longest way to a leaf, and the lowest and the highest target there."""
    count = len(splits.is_leaf)
    heights, lowest, highest = np.zeros(count, INT64), np.full(count, targets), np.full(count, -1)
    np.minimum.at(lowest, votes.leaves, votes.targets)
    np.maximum.at(highest, votes.leaves, votes.targets)
    for level in reversed(_levels(splits)):
        children = splits.children[level]
        heights[level] = heights[children].max(axis=1) + 1
        lowest[level], highest[level] = lowest[children].min(axis=1), highest[children].max(axis=1)
    return heights, lowest, highest


def _levels(splits: Splits) -> list[NDArray]:
    """The inner nodes, each after all its parents."""
    is_inner = ~splits.is_leaf
    parents = np.bincount(splits.children[is_inner].ravel(), minlength=len(is_inner))
    levels: list[NDArray] = []
    ready = np.flatnonzero(is_inner & (parents == 0))
    while len(ready):
        if len(levels) == MAX_DEPTH:
            raise InvalidValue(f"it has a tree that is over {MAX_DEPTH:,} levels deep")
        levels.append(ready)
        children, counts = np.unique(splits.children[ready], return_counts=True)
        parents[children] -= counts
        ready = children[is_inner[children] & (parents[children] == 0)]
    if parents.any():
        raise InvalidValue("it has a tree with a cycle")
    return levels


def _grouped(heights: NDArray, band_of: NDArray, bands: int) -> NDArray:
    """The number of the tree at each [group, band, place], or the count of trees where there is
    none. The trees of a group are about as deep as one another."""
    order, counts = np.lexsort((-heights, band_of)), np.bincount(band_of, minlength=bands)
    groups = -(-counts.max() // max(_GROUP // bands, 1))
    size = -(-counts.max() // groups)
    ranks = np.arange(len(order)) - np.repeat(np.cumsum(counts) - counts, counts)
    trees = np.full((groups, bands, size), len(order))
    trees[ranks // size, band_of[order], ranks % size] = order
    return trees


def _columns(splits: Splits, inner: NDArray) -> tuple[dict[str, NDArray], NDArray]:
    """The distinct ways in which nodes read a feature, and each node's. A leaf has the first."""
    column_of = np.zeros(len(splits.is_leaf), INT64)
    _, ranks = np.unique(splits.features[inner], return_inverse=True)
    keys = (3 * ranks + splits.signs[inner]) * 2 + splits.nan_is_above[inner]
    _, firsts, column_of[inner] = np.unique(keys, return_index=True, return_inverse=True)
    readers = inner[firsts] if len(inner) else [0]
    columns = {
        "features": np.where(splits.is_leaf, 0, splits.features)[readers],
        "signs": splits.signs[readers].astype(FLOAT32),
        "fills": np.where(splits.nan_is_above[readers], np.inf, -np.inf).astype(FLOAT32),
    }
    return columns, column_of
