"""The ops that change how often a value is produced: once a call, or once for each micro-batch."""

from typing import Any

from opyard._core.spec import Spec
from opyard_service.ir.rules import AxisRule, LoopRule
from opyard_service.ir.strides import Strided
from opyard_service.ops.common import BUILTINS, broadcast_axes, elementwise_workspace, other_axes
from opyard_service.ops.joins import concat
from opyard_service.ops.views import view
from opyard_service.registry.op import Call
from opyard_service.registry.signatures import Axis, Internal


def _summed_if_added(call: Call) -> AxisRule:
    return broadcast_axes(call, linear=((0, 1),) if call.attrs["by"].key == "add" else ())


@view(internal=True, axis_rule=other_axes)
def unpack(x: Strided, axis: Axis, start: int, stop: int) -> Strided:
    """One micro-batch's part of `x`."""
    return x.sliced([*[slice(None)] * axis, slice(start, stop)])


@view(internal=True, axis_rule=broadcast_axes)
def repeat(x: Strided) -> Strided:
    """All of `x`, for each micro-batch."""
    return x


pack = BUILTINS.op(
    "pack",
    doc="The micro-batches' parts, joined.",
    internal=True,
    non_contiguous=True,
    axis_rule=concat.axis_rule,
    reference_kernel=concat.reference_kernel,
)(concat.infer)


@BUILTINS.op(
    internal=True,
    non_contiguous=True,
    axis_rule=_summed_if_added,
    workspace_rule=elementwise_workspace,
)
def acc(total: Spec, part: Spec, by: Internal) -> Spec:
    """The total so far and one more micro-batch's part, combined by the elementwise op `by`."""
    return total


@acc.reference
def acc_reference(xp: Any, total: Any, part: Any, *, out: Any, by: Any) -> None:
    by.reference_kernel(xp, total, part, out=out)


@acc.loop
def acc_loop(call: Call) -> LoopRule | None:
    return Call(call.attrs["by"], call.inputs, {}).loop
