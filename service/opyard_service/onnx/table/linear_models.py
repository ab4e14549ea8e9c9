"""The linear models and support vector machines of `ai.onnx.ml`. They compute in float32."""

import itertools
from typing import Any

import numpy as np

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import FLOAT32, INT64
from opyard._core.errors import InvalidValue
from opyard_service.onnx.table.common import adapts, require_lengths
from opyard_service.onnx.table.features import as_rows
from opyard_service.onnx.table.scores import (
    KNOWN_TRANSFORM,
    best_label,
    either_label,
    of_both_classes,
    transformed,
)
from opyard_service.ops.common import cast
from opyard_service.registry.signatures import Floats, Ints

_KNOWN_KERNEL = "kernel_type in ('LINEAR', 'POLY', 'RBF', 'SIGMOID')"
# These three are LIBSVM's, on which a model's probabilities depend.
_LEAST_PROBABILITY, _TOLERANCE, _MOST_SWEEPS = 1e-7, 0.005, 100


def _shaped(name: str, values: Array, *shape: int) -> Any:
    if values.size != np.prod(shape, dtype=object):
        needed = " × ".join(map(str, shape))
        raise InvalidValue(f"{name} has {values.size} entries, where {needed} are needed.")
    return xp.reshape(values, shape)


def _affine(x: Array, coefficients: Array, intercepts: Array | None, count: int) -> Any:
    rows = cast(as_rows(x), FLOAT32)
    scores = rows @ _shaped("coefficients", coefficients, count, rows.shape[1]).T
    return scores if intercepts is None else scores + _shaped("intercepts", intercepts, count)


@adapts("ai.onnx.ml.LinearRegressor", to="matmul", when=f"{KNOWN_TRANSFORM} and targets > 0")
def linear_regressor(
    x: Array,
    coefficients: Array,
    intercepts: Array | None = None,
    *,
    targets: int = 1,
    post_transform: str = "NONE",
) -> Any:
    return transformed(_affine(x, coefficients, intercepts, targets), post_transform)


@adapts("ai.onnx.ml.LinearClassifier", to="matmul", when=KNOWN_TRANSFORM)
def linear_classifier(
    x: Array,
    coefficients: Array,
    classlabels_ints: Array,
    intercepts: Array | None = None,
    *,
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> Any:
    """Two classes may share one row of coefficients. `multi_class` changes nothing."""
    count = 1 if coefficients.size == as_rows(x).shape[1] else classlabels_ints.size
    scores = _affine(x, coefficients, intercepts, count)
    if count > 1:
        return best_label(scores, classlabels_ints), transformed(scores, post_transform)
    label = either_label(scores > 0, classlabels_ints)
    if classlabels_ints.size == 2:
        return label, of_both_classes(scores, post_transform, is_probability=True)
    return label, transformed(scores, post_transform)


def _kernel_matrix(
    x: Array, support_vectors: Array | None, count: int, kernel_type: str, kernel_params: Floats
) -> Any:
    """With a column for each support vector."""
    if support_vectors is None:
        raise InvalidValue("support_vectors is missing.")
    require_lengths(3, kernel_params=kernel_params)
    (gamma, coef0, degree), rows = kernel_params, cast(as_rows(x), FLOAT32)
    vectors = _shaped("support_vectors", support_vectors, count, rows.shape[1]).T
    if kernel_type == "RBF":  # by way of a matmul, the distances of near points would cancel
        return xp.exp(-gamma * xp.sum(xp.square(rows[:, :, None] - vectors), axis=1))
    products = rows @ vectors
    if kernel_type == "LINEAR":
        return products
    scaled = gamma * products + coef0
    return xp.tanh(scaled) if kernel_type == "SIGMOID" else scaled**degree


@adapts(
    "ai.onnx.ml.SVMRegressor",
    to="matmul",
    when=f"{KNOWN_TRANSFORM} and {_KNOWN_KERNEL} and n_supports >= 0",
)
def svm_regressor(
    x: Array,
    coefficients: Array,
    rho: Array,
    support_vectors: Array | None = None,
    *,
    n_supports: int = 0,
    kernel_type: str = "LINEAR",
    kernel_params: Floats = (0, 0, 0),
    one_class: int = 0,
    post_transform: str = "NONE",
) -> Any:
    """With no support vectors, it is a linear model."""
    if n_supports:
        x = _kernel_matrix(x, support_vectors, n_supports, kernel_type, kernel_params)
    scores = _affine(x, coefficients, rho, 1)
    if one_class:
        return cast(xp.where(scores > 0, 1, -1), FLOAT32)
    return transformed(scores, post_transform)


@adapts("ai.onnx.ml.SVMClassifier", to="matmul", when=f"{KNOWN_TRANSFORM} and {_KNOWN_KERNEL}")
def svm_classifier(
    x: Array,
    coefficients: Array,
    rho: Array,
    classlabels_ints: Array,
    support_vectors: Array | None = None,
    prob_a: Array | None = None,
    prob_b: Array | None = None,
    *,
    vectors_per_class: Ints = (),
    kernel_type: str = "LINEAR",
    kernel_params: Floats = (0, 0, 0),
    post_transform: str = "NONE",
) -> Any:
    """Each pair of classes has a score, which is positive if it votes for the first of them.
    With no support vectors, it is a linear model."""
    classes = classlabels_ints.size
    if not any(vectors_per_class):
        scores = _affine(x, coefficients, None, classes) + rho[0]
        return best_label(scores, classlabels_ints), transformed(scores, post_transform)
    require_lengths(classes, vectors_per_class=vectors_per_class)
    if classes < 2 or min(vectors_per_class) < 0:
        raise InvalidValue("It needs two classes or more, and no negative vectors_per_class.")
    count, pairs = sum(vectors_per_class), classes * (classes - 1) // 2
    weights, rho = (
        _shaped("coefficients", coefficients, classes - 1, count),
        _shaped("rho", rho, pairs),
    )
    kernel = _kernel_matrix(x, support_vectors, count, kernel_type, kernel_params)
    scores = _pair_scores(kernel, weights, vectors_per_class) + rho
    is_first = cast(scores > 0, FLOAT32)
    label = best_label(xp.sum(_by_opponent(is_first, classes), axis=2), classlabels_ints)
    if prob_a is not None and prob_b is not None:
        odds = scores * _shaped("prob_a", prob_a, pairs) + _shaped("prob_b", prob_b, pairs)
        chances = xp.clip(xp.sigmoid(-odds), _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
        return label, transformed(_coupled(_by_opponent(chances, classes)), post_transform)
    if classes == 2:
        return label, of_both_classes(scores, post_transform, is_probability=False)
    return label, transformed(scores, post_transform)


def _pair_scores(kernel: Any, weights: Any, vectors_per_class: Ints) -> Any:
    """The vectors of a class have a row of weights for each other class."""
    spans = itertools.pairwise(itertools.accumulate(vectors_per_class, initial=0))
    parts = xp.concat([kernel[:, a:b] @ weights[:, a:b].T for a, b in spans], axis=1)
    others = len(vectors_per_class) - 1
    first, second = np.triu_indices(others + 1, 1)
    of_first = xp.take(parts, first * others + second - 1, axis=1)
    return of_first + xp.take(parts, second * others + first, axis=1)


def _by_opponent(chances: Any, classes: int) -> Any:
    """From the chance of each pair's first class, that of i against j at [row, i, j], or 0."""
    upper, pairs = np.triu_indices(classes, 1), np.zeros((classes, classes), INT64)
    pairs[upper] = pairs.T[upper] = np.arange(len(upper[0]))
    chance, at = xp.take(chances, pairs, axis=1), np.arange(classes)
    return xp.where(at[:, None] < at, chance, xp.where(at[:, None] > at, 1 - chance, 0))


def _coupled(chances: Any) -> Any:
    """Each class's probability, by the second method of Wu, Lin and Weng: the p that sums to 1 and
    minimises p'Qp. Each row stops at the sweep where LIBSVM would, well short of the minimum."""
    classes, against = chances.shape[1], chances.mT
    at = xp.arange(classes)
    diagonal = xp.sum(against * against, axis=2)
    q = xp.where(at[:, None] == at, diagonal[:, None], -chances * against)

    def slopes(p: Any) -> Any:
        return xp.sum(q * p[:, None], axis=2)

    def errors(p: Any, qp: Any) -> Any:
        return xp.sum(p * qp, axis=1, keepdims=True) - qp

    def is_rough(p: Any) -> Any:
        return xp.max(abs(errors(p, slopes(p))), axis=1, keepdims=True) >= _TOLERANCE / classes

    def improve(p: Any, qp: Any, t: Any) -> list[Any]:
        step = xp.take(errors(p, qp) / diagonal, t, axis=1)[:, None]
        p, qp = p + xp.where(at == t, step, 0), qp + step * xp.take(q, t, axis=1)
        return [p / (1 + step), qp / (1 + step)]

    def sweep(count: Any, p: Any) -> list[Any]:
        better, _ = xp.scan([p, slopes(p), at], improve, 2, 1)
        return [count + 1, xp.where(is_rough(p), better, p)]

    def goes_on(count: Any, p: Any) -> list[Any]:
        return [(count < _MOST_SWEEPS) & xp.any(is_rough(p))]

    even = xp.where(xp.isnan(diagonal), diagonal, 1 / classes)
    return xp.while_loop([xp.zeros((), INT64), even], goes_on, sweep)[1]
