"""Whether a plan that has run would succeed on any other data, so that its caller needn't wait."""

from opyard_service.compiler.plan import Plan
from opyard_service.ir.rules import Gather, Map, Update
from opyard_service.registry.op import Call


def is_certain(plan: Plan) -> bool:
    """It may still lack memory, and a bare integer must still fit the dtype that it gets."""
    nodes = plan.lowered.program.nodes
    return not (plan.data_symbols or plan.measures or any(_may_fail(x.call) for x in nodes))


def _may_fail(call: Call) -> bool:
    op = call.op
    if op.checked_input is not None or op.has_effect or op.region_rule or op.checks_data(call):
        return True
    match call.loop:
        case Map(fault=fault):
            return fault is not None
        case Gather(axes=axes) | Update(axes=axes):
            return bool(axes)
    return False
