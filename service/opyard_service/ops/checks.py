"""`require`, by which a graph raises an error of its own."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from opyard._core.dtypes import BOOL, DType
from opyard._core.errors import BY_KIND
from opyard._core.spec import Spec
from opyard_service.ir.rules import Fault, Map
from opyard_service.ops.common import BUILTINS, broadcast_axes, one_of
from opyard_service.registry.op import Call, Sample, sample


@BUILTINS.op(
    has_effect=True,
    no_grad=True,
    non_contiguous=True,
    promote=lambda _: [BOOL],
    axis_rule=broadcast_axes,
    is_identity=lambda call: call.scalars[0] is True,
)
def require(condition: Spec, message: str = "A requirement failed.", kind: str = "value") -> Spec:
    """Fail the call with `message` unless all of `condition` is true, and otherwise give the
    condition. It runs even if nothing reads that. `kind` is the error's."""
    one_of("kind", kind, BY_KIND)
    return Spec(condition.shape, BOOL)


@require.reference
def require_reference(xp: Any, condition: Any, *, out: Any, message: str, kind: str) -> None:
    if not condition.all():
        raise BY_KIND[kind](message)
    out[...] = condition


@require.loop
def require_loop(call: Call) -> Map:
    return Map("{0}", fault=Fault("!{0}", BY_KIND[call.attrs["kind"]], call.attrs["message"]))


@require.samples
def require_samples(dtype: DType) -> Iterator[Sample]:
    yield sample(np.ones(3, dtype), "It diverged.")
    yield sample(np.ones((5, 67), dtype))
    yield sample(np.ones((), dtype), kind="index")
    yield sample(Spec((0, 3), dtype))
