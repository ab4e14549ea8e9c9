"""How long a plan that has not run yet will take, to within an order of magnitude."""

from typing import Any

from opyard_service.compiler.plan import Plan
from opyard_service.devices.cpu.blas_threads import blas_work
from opyard_service.ir.binding import Binder, symbols_of
from opyard_service.registry.launch import Native
from opyard_service.registry.op import Call

_PRODUCTS_PER_NANOSECOND = 8  # of BLAS


def estimated_seconds(plan: Plan, binder: Binder) -> float:
    """On one thread. A loop counts as one step of it, and what data decides as nothing."""

    def is_known(x: Any) -> bool:
        return not plan.data_symbols or symbols_of(x) <= binder.values.keys()

    nanoseconds = 0
    for step in plan.steps:
        if isinstance(run := step.launch.run, Native):
            nanoseconds += binder(run.work) if is_known(run.work) else 0
        elif step.launch.is_python and is_known(step.node.call):
            nanoseconds += _in_numpy(binder(step.node.call))
    return nanoseconds * 1e-9


def _in_numpy(call: Call) -> int:
    elements = sum(spec.size for spec in (*call.given, *call.outputs))
    return elements + blas_work(call) // _PRODUCTS_PER_NANOSECOND
