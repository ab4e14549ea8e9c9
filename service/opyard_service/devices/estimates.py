"""How long a plan that has not run yet will take, to within an order of magnitude."""

import collections
import functools
from typing import Any

from opyard._core.lengths import structure
from opyard_service.compiler.plan import Plan
from opyard_service.devices.cpu.blas_threads import blas_work
from opyard_service.ir.binding import Binder, symbols_of
from opyard_service.registry.launch import Native
from opyard_service.registry.op import Call

_PRODUCTS_PER_NANOSECOND = 8  # of BLAS


class Estimate:
    """On one thread. A loop counts as one step of it, and what data decides as nothing."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def seconds(self, binder: Binder) -> float:
        def is_known(x: Any) -> bool:
            return not self._plan.data_symbols or symbols_of(x) <= binder.values.keys()

        native = sum(binder(work) * count for work, count in self._works if is_known(work))
        return 1e-9 * (native + sum(_in_numpy(binder(x)) for x in self._calls if is_known(x)))

    @functools.cached_property
    def _works(self) -> list[tuple[int, int]]:
        """Of its native steps, each with how many have it. A model's layers repeat."""
        runs = (step.launch.run for step in self._plan.steps)
        works = [run.work for run in runs if isinstance(run, Native)]
        distinct = {structure(work): work for work in works}
        return [(distinct[key], n) for key, n in collections.Counter(map(structure, works)).items()]

    @functools.cached_property
    def _calls(self) -> list[Call]:
        return [step.node.call for step in self._plan.steps if step.launch.is_python]


def _in_numpy(call: Call) -> int:
    elements = sum(spec.size for spec in (*call.given, *call.outputs))
    return elements + blas_work(call) // _PRODUCTS_PER_NANOSECOND
