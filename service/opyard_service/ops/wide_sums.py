"""The sum of a shard or of a micro-batch, which is only a part of the caller's sum."""

from typing import Any

from opyard._core.spec import Spec
from opyard_service.ops.reductions import accumulator, reduced_shape, reduction
from opyard_service.registry.signatures import Axes


@reduction(internal=True, fold="sum", workspace_rule=lambda call, _: call.out.nbytes)
def wide_sum(x: Spec, axis: Axes | None = None, keepdims: bool = False) -> Spec:
    """A sum that stays in its accumulator's dtype. Casting `x` first would copy all of it."""
    return Spec(reduced_shape(x, axis, keepdims), accumulator(x.dtype))


@wide_sum.reference
def wide_sum_reference(xp: Any, x: Any, *, out: Any, axis: Axes | None, keepdims: bool) -> None:
    out[...] = xp.sum(x, axis=axis, dtype=out.dtype, keepdims=keepdims)
