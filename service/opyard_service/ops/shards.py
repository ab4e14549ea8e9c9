"""The ops that say how a value lies on a cluster's workers. On one device they are plain code."""

import functools
from collections.abc import Iterator
from typing import Any

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import DType, kind_of
from opyard._core.errors import InvalidValue
from opyard._core.sbp import Sbp, checked_placement, parse_sbp
from opyard._core.spec import Spec
from opyard_service.ir.rules import AxisRule, all_but
from opyard_service.ops.casts import AS_IT_IS
from opyard_service.ops.common import BUILTINS, common_dtype
from opyard_service.ops.joins import concat
from opyard_service.registry.op import Call, Sample, sample
from opyard_service.registry.signatures import Ints


@BUILTINS.op(**AS_IT_IS, steers_sharding=True)
def to_sbp(
    x: Spec, sbp: str | None = None, placement: Ints | None = None, fixed: bool = False
) -> Spec:
    """A copy that lies as `sbp` says, on the workers in `placement`. What is left out stays as it
    is. With `fixed`, its readers must take it so, and it is an error if they cannot."""
    if sbp is not None:
        parse_sbp(sbp, x.ndim)
    if placement is not None:
        checked_placement(placement)
    return x


@to_sbp.samples
def to_sbp_samples(dtype: DType) -> Iterator[Sample]:
    yield sample(Spec((5, 67), dtype), "S(1)", (1, 0))
    yield sample(Spec((), dtype), "B")


def _differing(sbp: str, x: Spec) -> Sbp:
    parsed = parse_sbp(sbp, x.ndim)
    if parsed.kind == "B" or (parsed.kind == "P" and kind_of(x.dtype) == "b"):
        raise InvalidValue(f"Shards that differ are split, or partial sums of numbers, not {sbp}.")
    return parsed


def _other_axes(call: Call) -> AxisRule:
    sbp = parse_sbp(call.attrs["sbp"], call.out.ndim)
    mixed = [sbp.axis] if sbp.kind == "S" else []
    return AxisRule(tuple(all_but(shard, *mixed) for shard in call.given))


@BUILTINS.op(axis_rule=_other_axes, steers_sharding=True)
def shard_of(x: Spec, sbp: str, placement: Ints, index: int) -> Spec:
    """The shard of worker `placement[index]`, when `x` lies as `sbp` says."""
    if not 0 <= index < len(checked_placement(placement)):
        raise InvalidValue(f"There is no shard {index} among {len(placement)}.")
    return Spec(_differing(sbp, x).shapes(x.shape, len(placement))[index], x.dtype)


@BUILTINS.expander(shard_of)
def shard_by_slicing(x: Array, *, sbp: str, placement: Ints, index: int) -> Any:
    """Of partial sums, the first is the whole."""
    parsed = parse_sbp(sbp, x.ndim)
    if parsed.kind == "P":
        return xp.zeros_like(x) if index else xp.copy(x)
    return xp.copy(parsed.cut(x, len(placement))[index])


@shard_of.samples
def shard_of_samples(dtype: DType) -> Iterator[Sample]:
    yield sample(Spec((3, 5), dtype), "S(1)", (0, 1), 1)


@BUILTINS.op(promote=common_dtype, axis_rule=_other_axes, steers_sharding=True)
def join_shards(shards: list[Spec], sbp: str, placement: Ints) -> Spec:
    """The array that has these shards, one on each worker of `placement`."""
    if len(shards) != len(checked_placement(placement)):
        raise InvalidValue(f"{len(placement)} workers cannot have {len(shards)} shards.")
    if (parsed := _differing(sbp, shards[0])).kind == "S":
        joined: Spec = concat.infer(shards, parsed.axis)
        return joined
    if len({each.shape for each in shards}) > 1:
        raise InvalidValue(f"Partial sums have one shape, unlike {', '.join(map(str, shards))}.")
    return Spec.of(shards[0])


@BUILTINS.expander(join_shards)
def shards_by_joining(shards: list[Array], *, sbp: str, placement: Ints) -> Any:
    parsed = parse_sbp(sbp, shards[0].ndim)
    return (
        xp.concat(shards, parsed.axis) if parsed.kind == "S" else functools.reduce(xp.add, shards)
    )


@join_shards.samples
def join_shards_samples(dtype: DType) -> Iterator[Sample]:
    yield sample([Spec((3, 4), dtype), Spec((3, 1), dtype)], "S(1)", (1, 0))
