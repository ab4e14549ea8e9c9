"""The ops that ask for gradients, and that start and stop them."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import FLOATS, DType, kind_of
from opyard._core.errors import InvalidType, InvalidValue
from opyard._core.spec import Spec
from opyard_service.ops.common import BUILTINS, broadcast_axes, unary_samples
from opyard_service.registry.op import Sample, sample


@BUILTINS.op(dtypes=FLOATS, variadic_output=True)
def gradient(y: Spec, xs: list[Spec]) -> list[Spec]:
    """The gradient of the number `y` with respect to each of `xs`, earlier values of its graph."""
    if y.shape:
        raise InvalidValue(f"A gradient is taken of one number, not of {y}. Reduce it with sum.")
    if wrong := [x for x in xs if kind_of(x.dtype) != "f"]:
        raise InvalidType(f"A gradient is taken with respect to floats, not {wrong[0]}.")
    return list(map(Spec.of, xs))


@gradient.samples
def gradient_samples(dtype: DType) -> Iterator[Sample]:
    yield sample(Spec((), dtype), [Spec((3, 2), dtype)])


def pulled_back(outputs: Sequence[Any], seeds: Sequence[Any], sources: Sequence[Array]) -> Any:
    """The gradients of `sources`, given that of each output, or None for one that has none."""
    pairs = zip(outputs, seeds, strict=True)
    terms = [xp.sum(y * g) for y, g in pairs if g is not None and kind_of(y.dtype) == "f"]
    return xp.gradient(functools.reduce(xp.add, terms), list(sources))


@BUILTINS.op(axis_rule=broadcast_axes, sample_rule=unary_samples)
def watch(x: Spec) -> Spec:
    """`x` as a value of its own, so that a gradient can tell it from other uses of `x`."""
    return Spec.of(x)


@BUILTINS.op(axis_rule=broadcast_axes, sample_rule=unary_samples, no_grad=True)
def stop_gradient(x: Spec) -> Spec:
    """`x`, which gradients treat as a constant."""
    return Spec.of(x)


@BUILTINS.expander(watch)
@BUILTINS.expander(stop_gradient)
def itself(x: Array) -> Any:
    return x
