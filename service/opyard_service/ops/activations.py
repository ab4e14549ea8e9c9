"""Activations and softmax. Each means what it means in PyTorch, and runs by its expander."""

import functools
import math
from collections.abc import Iterator
from typing import Any

from numpy.lib.array_utils import normalize_axis_index

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import FLOATS, INTEGERS, DType
from opyard._core.errors import InvalidValue
from opyard._core.spec import Spec
from opyard_service.ir.terms import Reduced, Tensor, Term, applied
from opyard_service.ops.common import (
    BUILTINS,
    broadcast_axes,
    common_float,
    in_wide_floats,
    on_wide_floats,
    other_axes,
    unary_samples,
)
from opyard_service.registry.op import Match, Sample, sample
from opyard_service.registry.signatures import Axis

_GELU_SCALE, _GELU_CUBIC = math.sqrt(8 / math.pi), 0.044715
_X = Tensor("x")

of_floats = functools.partial(BUILTINS.op, dtypes=FLOATS, promote=common_float)
activation = functools.partial(of_floats, axis_rule=broadcast_axes, sample_rule=unary_samples)


@activation()
def sigmoid(x: Spec) -> Spec:
    """1 / (1 + exp(-x))."""
    return x


@BUILTINS.expander(sigmoid)
@in_wide_floats
def sigmoid_from_exp(x: Array) -> Any:
    return 1 / (1 + xp.exp(-x))


@sigmoid.gradient
@on_wide_floats
def sigmoid_gradient(g: Array, out: Array, x: Array) -> Any:
    return g * (out * (1 - out))


@activation()
def silu(x: Spec) -> Spec:
    """x * sigmoid(x)."""
    return x


@BUILTINS.expander(silu)
@in_wide_floats
def silu_from_exp(x: Array) -> Any:
    return x / (1 + xp.exp(-x))


def _in_unit_range(odd: Term) -> Term:
    return 0.5 * (1 + odd) | 0.5 + 0.5 * odd


def _sigmoid_of(x: Term) -> Term:
    return 1 / (1 + applied("exp", -x)) | _in_unit_range(applied("tanh", x / 2))


@silu.pattern(_X * _sigmoid_of(_X))
def silu_spelled_out(x: Array) -> Match:
    return Match(xp.silu(x))


def _gated_slope(x: Array, gate: Any, gate_slope: Any) -> Any:
    """Of x * sigmoid(gate). That of the expansion is NaN where the exponential overflows."""
    opened = xp.sigmoid(gate)
    return opened + x * (opened * (1 - opened)) * gate_slope


@silu.gradient
@on_wide_floats
def silu_gradient(g: Array, out: Array, x: Array) -> Any:
    return g * _gated_slope(x, x, 1)


@BUILTINS.op(dtypes=INTEGERS + FLOATS, axis_rule=broadcast_axes, sample_rule=unary_samples)
def relu(x: Spec) -> Spec:
    """max(x, 0)."""
    return x


@BUILTINS.expander(relu)
def relu_from_maximum(x: Array) -> Any:
    return xp.maximum(x, 0)


@relu.gradient
def relu_gradient(g: Array, out: Array, x: Array) -> Any:
    return xp.where(out <= 0, 0, g)


@activation()
def gelu(x: Spec, approximate: str = "none") -> Spec:
    """x times the normal distribution's CDF at x. `approximate` is "none" or "tanh"."""
    if approximate not in ("none", "tanh"):
        raise InvalidValue(f"approximate is 'none' or 'tanh', not {approximate[:40]!r}.")
    return x


@BUILTINS.expander(gelu)
@in_wide_floats
def gelu_from_erf(x: Array, *, approximate: str) -> Any:
    if approximate == "tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), which is faster, and accurate in the left tail.
        return x / (1 + xp.exp(-_GELU_SCALE * (x + _GELU_CUBIC * (x * x * x))))
    return 0.5 * x * (1 + xp.erf(x * math.sqrt(0.5)))


_CDF = _in_unit_range(applied("erf", _X / math.sqrt(2))) | applied("erfc", -_X / math.sqrt(2)) / 2
_CUBIC = _X + _GELU_CUBIC * _X * _X * _X | _X * (1 + _GELU_CUBIC * _X * _X)


# A constant such as np.sqrt(2) is a float64, and so makes one of each step after it.
@gelu.pattern(_X * _CDF, mixes_floats=True)
def gelu_spelled_with_erf(x: Array) -> Match:
    return Match(xp.gelu(x))


@gelu.pattern(_X * _sigmoid_of(_GELU_SCALE * _CUBIC), mixes_floats=True)
def gelu_spelled_with_tanh(x: Array) -> Match:
    return Match(xp.gelu(x, approximate="tanh"))


@gelu.gradient
@on_wide_floats
def gelu_gradient(g: Array, out: Array, x: Array, *, approximate: str) -> Any:
    if approximate == "tanh":
        bend = _GELU_CUBIC * (x * x)
        return g * _gated_slope(x, _GELU_SCALE * x * (1 + bend), _GELU_SCALE * (1 + 3 * bend))
    density = xp.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
    return g * (0.5 * (1 + xp.erf(x * math.sqrt(0.5))) + x * density)


@gelu.samples
def gelu_samples(dtype: DType) -> Iterator[Sample]:
    yield from unary_samples(dtype)
    yield sample(Spec((5, 67), dtype), approximate="tanh")


def _scores_samples(dtype: DType) -> Iterator[Sample]:
    yield sample(Spec((5, 67), dtype))
    yield sample(Spec((3, 19, 4), dtype), axis=1)
    yield sample(Spec((0, 3), dtype))
    yield sample(Spec((3, 0), dtype))


of_scores = functools.partial(
    of_floats,
    axis_rule=other_axes,
    sample_rule=_scores_samples,
)


def _less_its_largest(x: Array, axis: int) -> Any:
    """No exponential of this overflows."""
    return x - xp.max(x, axis=axis, keepdims=True) if x.size else x


@of_scores()
def softmax(x: Spec, axis: Axis = -1) -> Spec:
    """Turn scores into weights that sum to one along `axis`."""
    normalize_axis_index(axis, x.ndim)
    return x


@BUILTINS.expander(softmax)
@in_wide_floats
def softmax_from_reductions(x: Array, *, axis: int) -> Any:
    weights = xp.exp(_less_its_largest(x, axis))
    return weights * (1 / xp.sum(weights, axis=axis, keepdims=True))


def softmax_of(scores: Term, axis: int | str = -1) -> Term:
    """Code that does not subtract the maximum overflows where the op does not."""
    weights = applied("exp", scores - Reduced("max", scores, axis))
    return weights / Reduced("sum", weights, axis)


@softmax.pattern(softmax_of(_X, "axis"))
def softmax_spelled_out(x: Array, axis: int) -> Match:
    return Match(xp.softmax(x, axis=axis))


@softmax.gradient
@on_wide_floats
def softmax_gradient(g: Array, out: Array, x: Array, *, axis: int) -> Any:
    return out * (g - xp.sum(g * out, axis=axis, keepdims=True))


@of_scores()
def log_softmax(x: Spec, axis: Axis = -1) -> Spec:
    """The logarithm of `softmax`, accurate where that is tiny."""
    normalize_axis_index(axis, x.ndim)
    return x


@BUILTINS.expander(log_softmax)
@in_wide_floats
def log_softmax_from_reductions(x: Array, *, axis: int) -> Any:
    shifted = _less_its_largest(x, axis)
    return shifted - log_of_sum(shifted, axis)


@log_softmax.gradient
@on_wide_floats
def log_softmax_gradient(g: Array, out: Array, x: Array, *, axis: int) -> Any:
    return g - xp.exp(out) * xp.sum(g, axis=axis, keepdims=True)


def log_of_sum(shifted: Array, axis: int | tuple[int, ...]) -> Any:
    """Of the exponentials of rows whose largest is 0. Added to its 1, small terms would be lost."""
    is_largest = shifted == 0
    terms = xp.where(is_largest, 0, xp.exp(shifted)), xp.astype(is_largest, shifted.dtype)
    rest, ones = (xp.sum(each, axis=axis, keepdims=True) for each in terms)
    return xp.log1p(rest + (ones - 1))
