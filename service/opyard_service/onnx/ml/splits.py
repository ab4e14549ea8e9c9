"""Restating every kind of test in a tree as one: whether a feature, times a sign, is above a
threshold."""

import enum
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from opyard._core.dtypes import NDArray
from opyard._core.errors import InvalidValue


class Mode(enum.IntEnum):
    """Numbered as in TreeEnsemble, which has no `LEAF`."""

    LEQ = 0
    LT = 1
    GTE = 2
    GT = 3
    EQ = 4
    NEQ = 5
    MEMBER = 6
    LEAF = 7


class Nodes(NamedTuple):
    """Those of all the trees. A child is a position in these arrays, and may have many parents."""

    modes: NDArray
    features: NDArray
    thresholds: NDArray
    tracks_true: NDArray
    """Whether NaN passes the test."""
    if_true: NDArray
    if_false: NDArray
    members: Mapping[int, NDArray]
    """The set of each `MEMBER` node."""


class Splits(NamedTuple):
    """The nodes keep their positions, and new ones follow them."""

    is_leaf: NDArray
    features: NDArray
    signs: NDArray
    thresholds: NDArray
    nan_is_above: NDArray
    children: NDArray
    """For each node, where a value that is not above goes, and where one that is."""


def splits_of(nodes: Nodes) -> Splits:
    modes, features, thresholds, tracks_true, if_true, if_false, _ = _without_equalities(nodes)
    is_leaf = modes == Mode.LEAF
    if (features[~is_leaf] < 0).any():
        raise InvalidValue("its nodes_featureids has a negative entry")
    signs = np.where((modes == Mode.LT) | (modes == Mode.GTE), -1, 1).astype(np.int8)
    never_passes = np.isnan(thresholds)
    true_is_above = (modes == Mode.LT) | (modes == Mode.GT) | never_passes
    thresholds = np.where(never_passes | is_leaf, np.inf, signs * thresholds)
    nan_is_above = (tracks_true == true_is_above) & ~is_leaf
    # Infinity will stand for such a NaN, and is not above itself. No number times 0 is above 0.
    only_nan = nan_is_above & (thresholds == np.inf)
    signs[only_nan], thresholds[only_nan] = 0, 0
    pairs = np.stack([if_true, if_false], axis=1)
    children = np.where(true_is_above[:, None], pairs[:, ::-1], pairs)
    return Splits(is_leaf, features, signs, thresholds, nan_is_above, children)


def _without_equalities(nodes: Nodes) -> Nodes:
    """A test for a value, or for one of a set, becomes a binary search among new nodes."""
    added: list[tuple[Any, ...]] = []

    def search(values: NDArray, feature: int, inside: int, outside: int) -> int:
        def add(mode: Mode, threshold: float, if_true: int, if_false: int) -> int:
            added.append((mode, feature, threshold, False, if_true, if_false))
            return len(nodes.modes) + len(added) - 1

        if len(values) <= 1:
            return add(Mode.GTE, values[0], inside, outside) if len(values) else outside
        low, high = np.array_split(values, 2)
        return add(Mode.LEQ, low[-1], *(search(x, feature, inside, outside) for x in (low, high)))

    modes, features, thresholds, tracks_true, if_true, if_false = map(np.copy, nodes[:-1])
    for at in np.flatnonzero(np.isin(modes, [Mode.EQ, Mode.NEQ, Mode.MEMBER])).tolist():
        values = nodes.members.get(at, thresholds[at : at + 1]).astype(thresholds.dtype)
        values, inside, outside = np.unique(values[~np.isnan(values)]), if_true[at], if_false[at]
        if modes[at] == Mode.NEQ:  # NaN always passes it, as in ONNX Runtime
            inside, outside, tracks_true[at] = outside, inside, False
        # The node itself sets aside what is beyond the largest value, and NaN.
        found = search(values, features[at], inside, outside)
        if tracks_true[at]:
            added.append((Mode.GTE, features[at], -np.inf, False, found, inside))
            found = len(modes) + len(added) - 1
        modes[at], thresholds[at] = Mode.LEQ, values.max(initial=-np.inf)
        if_true[at], if_false[at] = found, outside
    old = (modes, features, thresholds, tracks_true, if_true, if_false)
    new = (np.array([row[at] for row in added], each.dtype) for at, each in enumerate(old))
    return Nodes._make([*map(np.concatenate, zip(old, new, strict=True)), {}])
