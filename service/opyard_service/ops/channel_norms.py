"""Norms over each sample's own channels. They mean what they mean in PyTorch."""

import math
from collections.abc import Iterator
from typing import Any

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._dtypes import DType
from opyard._errors import InvalidValue
from opyard._spec import Spec
from opyard_service.ops.common import BUILTINS, in_wide_floats
from opyard_service.ops.neural import of_floats
from opyard_service.registry.call import Call
from opyard_service.registry.op import Sample, sample
from opyard_service.registry.rules import MIXED, AxisRule, Fate


def _channels(x: Spec, **parameters: Spec | None) -> int:
    if x.ndim < 2:
        raise InvalidValue(f"x has the shape [batch, channels, ...], not {x.shape}.")
    for name, spec in parameters.items():
        if spec is not None and spec.shape != x.shape[1:2]:
            raise InvalidValue(f"{name} must have the shape {x.shape[1:2]}, not {spec.shape}.")
    return x.shape[1]


def _axes(call: Call, channel: Fate) -> AxisRule:
    of_parameters = (() if spec is None else (channel,) for spec in call.inputs[1:])
    return AxisRule(((0, channel, *[MIXED] * (call[0].ndim - 2)), *of_parameters))


@of_floats(axis_rule=lambda call: _axes(call, MIXED))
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
    groups = x.reshape(len(x), *channels, math.prod(x.shape[2:]))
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


@of_floats(axis_rule=lambda call: _axes(call, 1))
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
