"""Reading and checking the attributes of the three op types that hold trees."""

import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from opyard._core.dtypes import FLOAT32, FLOAT64, INT64, NDArray, kind_of
from opyard._core.errors import InvalidValue
from opyard_service.onnx.ml.splits import Mode, Nodes
from opyard_service.onnx.ml.tables import Votes, tables
from opyard_service.onnx.table.scores import TRANSFORMS
from opyard_service.onnx.table.trees import AGGREGATES

_MODES = {(x.name if x is Mode.LEAF else f"BRANCH_{x.name}").encode(): x for x in Mode}


class _Attributes:
    """Gives each as what it must be. `count` is the length that a list must have."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._given = given

    def integers(self, name: str, count: int | None = None, *, optional: bool = False) -> NDArray:
        if optional and name not in self._given:
            return np.zeros(count or 0, INT64)
        return self._numbers(name, count, "iu").astype(INT64)

    def indices(self, name: str, count: int | None, length: int | NDArray) -> NDArray:
        values = self.integers(name, count)
        if (is_outside := (values < 0) | (values >= length)).any():
            raise InvalidValue(f"its {name} has {values[is_outside][0]}, which is out of range")
        return values

    def floats(self, name: str, count: int | None = None) -> NDArray:
        name = tensor if (tensor := f"{name}_as_tensor") in self._given else name
        values = self._numbers(name, count, "f")
        return values.astype(FLOAT64 if values.dtype == FLOAT64 else FLOAT32)

    def modes(self) -> NDArray:
        names = self._given.get("nodes_modes", [])
        if not isinstance(names, list) or not set(names) <= _MODES.keys() - {b"BRANCH_MEMBER"}:
            raise InvalidValue("its nodes_modes has a mode that is unknown")
        return np.array(list(map(_MODES.get, names)), INT64)

    def count(self, name: str) -> int:
        if not isinstance(value := self._given.get(name), int) or value < 1:
            raise InvalidValue(f"its {name} must be 1 or more, not {reprlib.repr(value)}")
        return value

    def choice(self, name: str, choices: Sequence[str], default: str) -> str:
        """It is given by its name or by its number."""
        value = self._given.get(name, default)
        if isinstance(value, int) and 0 <= value < len(choices):
            return choices[value]
        if not (isinstance(value, str) and value in choices):
            raise InvalidValue(f"it has {name}={reprlib.repr(value)}")
        return value

    def _numbers(self, name: str, count: int | None, kinds: str) -> NDArray:
        values = self._given.get(name, np.zeros(0, FLOAT32 if kinds == "f" else INT64))
        if not isinstance(values, np.ndarray) or kind_of(values.dtype) not in kinds:
            raise InvalidValue(f"its {name} must be {'floats' if kinds == 'f' else 'integers'}")
        if count is not None and len(values) != count:
            raise InvalidValue(f"its {name} has {len(values)} entries, where {count} are needed")
        return values


def _ensemble(given: Mapping[str, Any]) -> dict[str, Any]:
    """TreeEnsemble lists its leaves apart. Here they follow the other nodes."""
    own = _Attributes(given)
    weights, thresholds = own.floats("leaf_weights"), own.floats("nodes_splits")
    inner, leaves, targets = len(thresholds), len(weights), own.count("n_targets")

    def children(side: str) -> NDArray:
        is_leaf = own.integers(f"nodes_{side}leafs", inner) != 0
        at = own.indices(f"nodes_{side}nodeids", inner, np.where(is_leaf, leaves, inner))
        return np.where(is_leaf, at + inner, at)

    columns = (
        own.integers("nodes_featureids", inner),
        thresholds,
        own.integers("nodes_missing_value_tracks_true", inner, optional=True) != 0,
        children("true"),
        children("false"),
    )
    modes = np.pad(
        own.indices("nodes_modes", inner, Mode.LEAF), (0, leaves), constant_values=Mode.LEAF
    )
    members = _sets(own.floats("membership_values"), np.flatnonzero(modes == Mode.MEMBER))
    nodes = Nodes._make([modes, *(np.pad(each, (0, leaves)) for each in columns), members])
    votes = Votes(
        inner + np.arange(leaves), own.indices("leaf_targetids", leaves, targets), weights
    )
    return _regression(own, nodes, own.indices("tree_roots", None, inner), votes, targets)


def _sets(values: NDArray, nodes: NDArray) -> dict[int, NDArray]:
    """A NaN ends each, though the last may lack it."""
    sets = np.split(values, np.flatnonzero(np.isnan(values)) + 1)
    sets = sets if len(sets[-1]) else sets[:-1]
    if len(sets) != len(nodes):
        raise InvalidValue(f"its membership_values has {len(sets)} sets for {len(nodes)} nodes")
    return dict(zip(nodes.tolist(), sets, strict=True))


def _regressor(given: Mapping[str, Any]) -> dict[str, Any]:
    own = _Attributes(given)
    targets = own.count("n_targets")
    forest = _by_ids(own, "target", targets)
    return _regression(own, *forest, targets) | _base(own.floats("base_values"), targets)


def _regression(
    own: _Attributes, nodes: Nodes, roots: NDArray, votes: Votes, targets: int
) -> dict[str, Any]:
    aggregate = own.choice("aggregate_function", AGGREGATES, "SUM")
    return tables(nodes, roots, votes, targets, aggregate) | {
        "aggregate_function": aggregate,
        "post_transform": own.choice("post_transform", TRANSFORMS, "NONE"),
        "trees": len(roots),
    }


def _classifier(given: Mapping[str, Any]) -> dict[str, Any]:
    """If the leaves name only one of two classes, they hold the score of the second."""
    own = _Attributes(given)
    labels, base = own.integers("classlabels_int64s"), own.floats("base_values")
    nodes, roots, votes = _by_ids(own, "class", targets := len(labels))
    if targets == 2 and len(named := np.unique(votes.targets)) == 1:
        votes, targets = votes._replace(targets=np.zeros_like(votes.targets)), 1
        base = base[named] if len(base) == 2 else base
    return {
        **tables(nodes, roots, votes, targets, "SUM"),
        **_base(base, targets),
        "labels": labels,
        "has_negatives": int((votes.weights < 0).any()),
        "post_transform": own.choice("post_transform", TRANSFORMS, "NONE"),
    }


def _base(values: NDArray, targets: int) -> dict[str, NDArray]:
    if len(values) not in (0, targets):
        raise InvalidValue(f"its base_values has {len(values)} entries, where {targets} are needed")
    return {"base_values": values} if len(values) else {}


def _by_ids(own: _Attributes, prefix: str, targets: int) -> tuple[Nodes, NDArray, Votes]:
    """The older op types name a node by the id of its tree, and its own id there."""
    count = len(modes := own.modes())
    trees, ids = own.integers("nodes_treeids", count), own.integers("nodes_nodeids", count)
    find, is_inner = _finder(trees, ids), modes != Mode.LEAF
    if_true, if_false = (
        find(trees, np.where(is_inner, own.integers(f"nodes_{side}nodeids", count), ids))
        for side in ("true", "false")
    )
    features, thresholds = (
        own.integers("nodes_featureids", count),
        own.floats("nodes_values", count),
    )
    tracks_true = own.integers("nodes_missing_value_tracks_true", count, optional=True) != 0

    is_child = np.zeros(count, bool)
    is_child[if_true[is_inner]] = is_child[if_false[is_inner]] = True
    order = np.argsort(is_child, kind="stable")
    roots = order[np.unique(trees[order], return_index=True)[1]]

    voted = len(weights := own.floats(f"{prefix}_weights"))
    leaves = find(
        own.integers(f"{prefix}_treeids", voted), own.integers(f"{prefix}_nodeids", voted)
    )
    votes = Votes(leaves, own.indices(f"{prefix}_ids", voted, targets), weights)
    votes = Votes(*(each[~is_inner[leaves]] for each in votes))
    return Nodes(modes, features, thresholds, tracks_true, if_true, if_false, {}), roots, votes


def _finder(trees: NDArray, ids: NDArray) -> Callable[[NDArray, NDArray], NDArray]:
    """The function gives the positions of the nodes that have some ids."""
    if not len(ids):
        raise InvalidValue("it has no trees")
    known_trees, known_ids = np.unique(trees), np.unique(ids)

    def keys_of(tree: NDArray, id: NDArray) -> NDArray:
        return known_trees.searchsorted(tree) * len(known_ids) + known_ids.searchsorted(id)

    keys, positions = np.unique(keys_of(trees, ids), return_index=True)
    if len(keys) != len(ids):
        raise InvalidValue("two nodes of one tree have the same id")

    def find(tree: NDArray, id: NDArray) -> NDArray:
        at = positions.take(keys.searchsorted(keys_of(tree, id)), mode="clip")
        if (lacks := (trees[at] != tree) | (ids[at] != id)).any():
            raise InvalidValue(
                f"it names node {id[lacks][0]} of tree {tree[lacks][0]}, which it lacks"
            )
        return at

    return find


READERS: dict[str, Callable[[Mapping[str, Any]], dict[str, Any]]] = {
    "TreeEnsemble": _ensemble,
    "TreeEnsembleClassifier": _classifier,
    "TreeEnsembleRegressor": _regressor,
}
"""Each gives the attributes of its adaptation."""
