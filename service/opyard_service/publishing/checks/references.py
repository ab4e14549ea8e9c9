"""What a call gives without its op's published kernels."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence

from opyard._core.cache import Cache
from opyard._core.dtypes import NDArray
from opyard._core.errors import Error
from opyard_service.compiler.pipeline import Target
from opyard_service.devices.cpu.device import CpuDevice
from opyard_service.devices.queue.call_context import CallContext
from opyard_service.publishing.verification.judge import Inputs
from opyard_service.registry.op import Call
from opyard_service.registry.registry import exchanged
from opyard_service.registry.snapshot import Snapshot
from opyard_service.runtime.planner import Planner
from opyard_service.runtime.standalone import Standalone, work_of
from opyard_service.runtime.work import Work

_MOST_PLANS = 32


class References:
    """They run on the CPU, also for a kernel on a GPU."""

    def __init__(self, planner: Planner, cpu: CpuDevice, snapshot: Callable[[], Snapshot]) -> None:
        self._planner, self.cpu, self._snapshot = planner, cpu, snapshot
        self._plans: Cache[Hashable, Standalone] = Cache(_MOST_PLANS)

    def forget(self) -> None:
        """After a change to the kernels, one of which a plan may call for another op."""
        self._plans.clear()

    def prepared(
        self, call: Call, inputs: Inputs, context: CallContext, *, on_cpu: bool
    ) -> Callable[[], Sequence[NDArray]]:
        """For a step that is running, on the CPU or elsewhere. Raises `NoKernel` if the op has
        nothing but published kernels."""
        work = work_of(call, inputs)
        if not on_cpu:
            context = CallContext(context.deadline, context.has_left)
        if (plan := self._plans.get(key := (work.key, *work.inputs.keys))) is None:
            with self.cpu.queue.paused(context) if on_cpu else contextlib.nullcontext():
                planned = self._planned(call, work, context)
            if isinstance(planned, Error):
                raise planned
            plan = self._plans.put(key, planned)
        return functools.partial(_results, plan, work, context, has_turn=on_cpu)

    def _planned(self, call: Call, work: Work, context: CallContext) -> Standalone | Error:
        """It raises no error, since the step may go on, and must first get its turn back."""
        snapshot = self._snapshot()
        published = [each for each in snapshot.kernels.get(call.op.key, ()) if each.published]
        try:
            without = exchanged(snapshot, published, ())
            return Standalone(self._planner, without, Target("cpu"), work, context)
        except Error as error:
            return error


def _results(
    plan: Standalone, work: Work, context: CallContext, *, has_turn: bool
) -> Sequence[NDArray]:
    had_turn, context.has_turn = context.has_turn, has_turn
    try:
        return plan.run(work, context)[0]
    finally:
        context.has_turn = had_turn
