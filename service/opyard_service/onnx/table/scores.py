"""From the raw scores of an `ai.onnx.ml` model to its outputs."""

import math
from typing import Any

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.errors import InvalidValue

TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
"""In the order of their numbers."""
KNOWN_TRANSFORM = f"post_transform in {TRANSFORMS}"

_NEGLIGIBLE = 1e-7
_WINITZKI = 0.147


def transformed(scores: Any, transform: str) -> Any:
    match transform:
        case "SOFTMAX":
            return xp.softmax(scores, axis=-1)
        case "LOGISTIC":
            return xp.sigmoid(scores)
        case "SOFTMAX_ZERO":
            return xp.softmax(xp.where(abs(scores) <= _NEGLIGIBLE, -math.inf, scores), axis=-1)
        case "PROBIT":
            return _probit(scores)
    return scores


def _probit(p: Any) -> Any:
    """By Winitzki's approximation of erf's inverse, as in ONNX Runtime and ONNX's reference."""
    x = 2 * p - 1
    logarithm = xp.log1p(-x * x)
    middle = 2 / (math.pi * _WINITZKI) + logarithm / 2
    return xp.copysign(xp.sqrt(2 * (xp.sqrt(middle**2 - logarithm / _WINITZKI) - middle)), x)


def of_both_classes(score: Any, transform: str, *, is_probability: bool) -> Any:
    """`score` is one column, for the second of two classes. A probit is always of a probability."""
    is_probability = transform == "PROBIT" or (is_probability and transform == "NONE")
    first = 1 - score if is_probability else -score
    return transformed(xp.concat([first, score], axis=1), transform)


def best_label(scores: Any, labels: Array) -> Any:
    """The first of equals wins."""
    if labels.shape != scores.shape[1:]:
        raise InvalidValue(f"It has {labels.size} labels for {scores.shape[1]} classes.")
    return xp.take(labels, xp.argmax(scores, axis=1))


def either_label(is_second: Any, labels: Array) -> Any:
    """`is_second` is one column. A model that does not name two classes has 0 and 1."""
    return xp.where(is_second[:, 0], *(labels if labels.size == 2 else (0, 1))[::-1])
