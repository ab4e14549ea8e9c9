"""The tree ensembles of `ai.onnx.ml`. As a model loads, `onnx/ml` turns their lists into tables.

A **column** is one of `features`, times its entry of `signs`, with that of `fills` in place of NaN.
A **slot** holds a node: its entry of `links` has a column in its low `column_bits`, and above those
the slot that a row goes to next. A row whose column is above the slot's threshold goes to the one
after that. A leaf links to itself and has an infinite threshold, so a step needs no branch.

`roots` has the trees' first slots by [group, band, place], and `depths` the steps that each group
needs. The targets are cut into equal **bands**, and a leaf's `values` are for its tree's band.
"""

import math
from typing import Any, NamedTuple

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import FLOAT32, FLOAT64, INT64
from opyard._core.errors import InvalidValue
from opyard._core.spec import Spec
from opyard_service.onnx.table.common import adapts
from opyard_service.onnx.table.features import as_floats, as_rows
from opyard_service.onnx.table.scores import best_label, either_label, of_both_classes, transformed
from opyard_service.ops.common import cast

IDENTITIES = {"AVERAGE": 0.0, "SUM": 0.0, "MIN": math.inf, "MAX": -math.inf}
AGGREGATES = tuple(IDENTITIES)
"""In the order of their numbers."""
_FOLDS = {"MIN": ("min", "minimum"), "MAX": ("max", "maximum")}


class _Forest(NamedTuple):
    features: Array
    signs: Array
    fills: Array
    roots: Array
    depths: Array
    links: Array
    thresholds: Array
    values: Array
    column_bits: int
    least_features: int

    def totals(self, x: Array, aggregate: str) -> Any:
        """By [row, target]. They are doubles, so that the rounding of a sum breaks no tie."""
        columns, (fold, combine) = self._columns(x), _FOLDS.get(aggregate, ("sum", "add"))
        rows, bands, width = columns.shape[-1], self.roots.shape[1], self.values.shape[1]

        def add_group(totals: Any, roots: Any, depth: Any) -> list[Any]:
            votes = xp.take(self.values, self._leaves(columns, roots, depth), axis=0)
            return [xp[combine](totals, xp[fold](cast(votes, FLOAT64), axis=1))]

        start = xp.full((bands, rows, width), IDENTITIES[aggregate], FLOAT64)
        (totals,) = xp.scan([start, self.roots, self.depths], add_group, 1, 2)
        return totals[0] if bands == 1 else totals[..., 0].T

    def _columns(self, x: Array) -> Any:
        rows = as_rows(x)
        if rows.shape[1] < self.least_features:
            raise InvalidValue(f"Its trees read {self.least_features} features, not {Spec.of(x)}.")
        read = as_floats(xp.take(rows.T, self.features, axis=0))
        return xp.where(xp.isnan(read), self.fills[:, None], read * self.signs[:, None])

    def _leaves(self, columns: Any, roots: Any, depth: Any) -> Any:
        """The slot of each [band, place, row]."""

        def step(count: Any, slots: Any) -> list[Any]:
            link = xp.take(self.links, slots)
            value = xp.take_along_axis(columns[None], link & (2**self.column_bits - 1), axis=1)
            return [
                count + 1,
                (link >> self.column_bits) + (value > xp.take(self.thresholds, slots)),
            ]

        slots = xp.broadcast_to(roots[..., None], (*roots.shape, columns.shape[-1]))
        return xp.while_loop([xp.zeros((), INT64), slots], lambda at, _: [at < depth], step)[1]


def _regression(
    x: Array,
    features: Array,
    signs: Array,
    fills: Array,
    roots: Array,
    depths: Array,
    links: Array,
    thresholds: Array,
    values: Array,
    base_values: Array | None = None,
    *,
    column_bits: int,
    least_features: int,
    trees: int,
    aggregate_function: str,
    post_transform: str,
    opset: int,
) -> Any:
    """A target that no leaf votes for has 0. Before opset 5, the result is always float32."""
    tables = features, signs, fills, roots, depths, links, thresholds, values
    totals = _Forest(*tables, column_bits, least_features).totals(x, aggregate_function)
    if aggregate_function == "AVERAGE":
        totals = totals / trees
    elif aggregate_function in _FOLDS:
        totals = xp.where(totals == IDENTITIES[aggregate_function], 0, totals)
    totals = totals if base_values is None else totals + base_values
    return cast(transformed(totals, post_transform), x.dtype if opset >= 5 else FLOAT32)


for _op_type in ("TreeEnsemble", "TreeEnsembleRegressor"):
    adapts(f"ai.onnx.ml.{_op_type}", to="scan")(_regression)


@adapts("ai.onnx.ml.TreeEnsembleClassifier", to="scan")
def tree_classifier(
    x: Array,
    features: Array,
    signs: Array,
    fills: Array,
    roots: Array,
    depths: Array,
    links: Array,
    thresholds: Array,
    values: Array,
    labels: Array,
    base_values: Array | None = None,
    *,
    column_bits: int,
    least_features: int,
    has_negatives: int,
    post_transform: str,
) -> Any:
    """Two classes may share one score, which is a probability if no weight is negative."""
    tables = features, signs, fills, roots, depths, links, thresholds, values
    totals = _Forest(*tables, column_bits, least_features).totals(x, "SUM")
    scores = cast(totals if base_values is None else totals + base_values, FLOAT32)
    if scores.shape[1] == labels.size:
        return best_label(scores, labels), transformed(scores, post_transform)
    is_probability = not has_negatives and post_transform in ("NONE", "PROBIT")
    label = either_label(scores > (0.5 if is_probability else 0), labels)
    return label, of_both_classes(scores, post_transform, is_probability=is_probability)
