"""Norms over the last axis, and over each sample's channels, as in PyTorch."""

import math
from collections.abc import Iterator
from typing import Any

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import DType
from opyard._core.errors import InvalidValue
from opyard._core.spec import Spec
from opyard_service.ir.rules import MIXED, AxisMapping, AxisRule, all_but
from opyard_service.ir.terms import Constant, Mean, Tensor, Term, applied
from opyard_service.ops.activations import of_floats
from opyard_service.ops.common import BUILTINS, in_wide_floats
from opyard_service.registry.op import Call, Match, Sample, sample


def _require_vectors(length: int, parameters: dict[str, Spec | None]) -> None:
    for name, spec in parameters.items():
        if spec is not None and spec.shape != (length,):
            raise InvalidValue(f"{name} must have the shape {(length,)}, not {spec.shape}.")


def _normalised(x: Spec, **parameters: Spec | None) -> Spec:
    if not x.ndim:
        raise InvalidValue("A 0-d array has no last axis to normalise.")
    _require_vectors(x.shape[-1], parameters)
    return x


def _row_axes(call: Call) -> AxisRule:
    others = tuple(() if spec is None else (MIXED,) for spec in call.inputs[1:])
    return AxisRule((all_but(call[0], -1), *others))


def _over_its_rms(x: Array, weight: Array | None, eps: float) -> Any:
    scaled = x * xp.rsqrt(xp.mean(x * x, axis=-1, keepdims=True) + eps)
    return scaled if weight is None else scaled * weight


def _over_rms_of(x: Term) -> Term:
    """The last of the three is `** -0.5`, once expanded."""
    square = Mean(x * x) + Constant("eps") | Mean(x * x)
    power = applied(
        "where", applied("equal", square, -math.inf), 0, 1 / applied("sqrt", square + 0)
    )
    scaled = (1 / applied("sqrt", square) | applied("rsqrt", square) | power) * x
    return scaled * Tensor("weight") | scaled


def _as_vector(parameter: Array | None) -> Any:
    """Exporters give some the shape [1, 1, width]."""
    if parameter is not None and parameter.ndim > 1 and parameter.size == parameter.shape[-1]:
        return parameter.reshape(-1)
    return parameter


_X = Tensor("x")
_CENTRED = _X - Mean(_X)
_STANDARDISED = _over_rms_of(_CENTRED)


@of_floats(axis_rule=_row_axes)
def layer_norm(
    x: Spec, weight: Spec | None = None, bias: Spec | None = None, eps: float = 1e-5
) -> Spec:
    """Give each row of the last axis mean 0 and variance 1, then scale and shift it."""
    return _normalised(x, weight=weight, bias=bias)


@BUILTINS.expander(layer_norm)
@in_wide_floats
def layer_norm_in_two_passes(
    x: Array, weight: Array | None, bias: Array | None, *, eps: float
) -> Any:
    scaled = _over_its_rms(x - xp.mean(x, axis=-1, keepdims=True), weight, eps)
    return scaled if bias is None else scaled + bias


@layer_norm.pattern(_STANDARDISED + Tensor("bias") | _STANDARDISED)
def layer_norm_spelled_out(
    x: Array, weight: Array | None = None, bias: Array | None = None, eps: float = 0.0
) -> Match:
    return Match(xp.layer_norm(x, _as_vector(weight), _as_vector(bias), eps=eps))


@layer_norm.samples
def layer_norm_samples(dtype: DType) -> Iterator[Sample]:
    row = Spec((67,), dtype)
    yield sample(Spec((2, 3, 67), dtype), row, row)
    yield sample(Spec((5, 67), dtype), bias=row, eps=0.1)
    yield sample(Spec((0, 3), dtype))


@of_floats(axis_rule=_row_axes)
def rms_norm(x: Spec, weight: Spec | None = None, eps: float = 1e-6) -> Spec:
    """Divide each row of the last axis by its root mean square, then scale it."""
    return _normalised(x, weight=weight)


@BUILTINS.expander(rms_norm)
@in_wide_floats
def rms_norm_from_mean(x: Array, weight: Array | None, *, eps: float) -> Any:
    return _over_its_rms(x, weight, eps)


# A layer norm is one pass over memory, which this would cut into three.
@rms_norm.pattern(_over_rms_of(Tensor("x", unless=_CENTRED)))
def rms_norm_spelled_out(x: Array, weight: Array | None = None, eps: float = 0.0) -> Match:
    return Match(xp.rms_norm(x, _as_vector(weight), eps=eps))


@rms_norm.samples
def rms_norm_samples(dtype: DType) -> Iterator[Sample]:
    yield sample(Spec((2, 3, 67), dtype), Spec((67,), dtype))
    yield sample(Spec((5, 67), dtype), eps=0.1)
    yield sample(Spec((0, 3), dtype))


def _channels(x: Spec, **parameters: Spec | None) -> int:
    if x.ndim < 2:
        raise InvalidValue(f"x has the shape [batch, channels, ...], not {x.shape}.")
    _require_vectors(x.shape[1], parameters)
    return x.shape[1]


def _channel_axes(call: Call, channel: AxisMapping) -> AxisRule:
    of_parameters = (() if spec is None else (channel,) for spec in call.inputs[1:])
    return AxisRule(((0, channel, *[MIXED] * (call[0].ndim - 2)), *of_parameters))


@of_floats(axis_rule=lambda call: _channel_axes(call, MIXED))
def group_norm(
    x: Spec,
    weight: Spec | None = None,
    bias: Spec | None = None,
    *,
    num_groups: int,
    eps: float = 1e-5,
) -> Spec:
    """Give each group of a sample's channels mean 0 and variance 1, then scale and shift each
    channel. `x` is [batch, channels, ...]."""
    channels = _channels(x, weight=weight, bias=bias)
    if num_groups < 1 or channels % num_groups:
        raise InvalidValue(f"{channels} channels do not split into {num_groups} equal groups.")
    return x


@BUILTINS.expander(group_norm)
@in_wide_floats
def group_norm_in_two_passes(
    x: Array, weight: Array | None, bias: Array | None, *, num_groups: int, eps: float
) -> Any:
    channels = (num_groups, x.shape[1] // num_groups)
    groups = x.reshape(x.shape[0], *channels, math.prod(x.shape[2:]))
    centred = groups - xp.mean(groups, axis=(2, 3), keepdims=True)
    result = centred * xp.rsqrt(xp.mean(centred * centred, axis=(2, 3), keepdims=True) + eps)
    if weight is not None:
        result = result * weight.reshape(*channels, 1)
    if bias is not None:
        result = result + bias.reshape(*channels, 1)
    return result.reshape(x.shape)


@group_norm.samples
def group_norm_samples(dtype: DType) -> Iterator[Sample]:
    each = Spec((6,), dtype)
    yield sample(Spec((3, 6, 5, 7), dtype), each, each, num_groups=2)
    yield sample(Spec((3, 6), dtype), bias=each, num_groups=1, eps=0.1)
    yield sample(Spec((0, 6, 2), dtype), num_groups=3)


@of_floats(axis_rule=lambda call: _channel_axes(call, 1))
def instance_norm(
    x: Spec, weight: Spec | None = None, bias: Spec | None = None, eps: float = 1e-5
) -> Spec:
    """`group_norm` with a group for each channel."""
    _channels(x, weight=weight, bias=bias)
    return x


@BUILTINS.expander(instance_norm)
def instance_norm_by_groups(
    x: Array, weight: Array | None, bias: Array | None, *, eps: float
) -> Any:
    return xp.group_norm(x, weight, bias, num_groups=max(x.shape[1], 1), eps=eps)


@instance_norm.samples
def instance_norm_samples(dtype: DType) -> Iterator[Sample]:
    each = Spec((4,), dtype)
    yield sample(Spec((3, 4, 5, 7), dtype), each, each, eps=0.1)
    yield sample(Spec((2, 0, 3), dtype))
