"""What running a plan takes on any device: its slots, and the steps that are Python code."""

import contextvars
import functools
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from opyard._core.errors import Error, KernelFailed, LimitExceeded
from opyard._core.spec import Spec
from opyard_service.compiler.plan import Place, Plan, Step
from opyard_service.devices.memory.storage import Tensor
from opyard_service.devices.meters import FAILURES, RUNS, SECONDS, KernelMeters
from opyard_service.devices.queue.call_context import CallContext
from opyard_service.devices.queue.device_queue import Completion
from opyard_service.ir.binding import Binder
from opyard_service.registry.launch import Control, Late, Launch, Replanned

Slots: TypeAlias = list[Tensor]
Seconds: TypeAlias = list[float] | None
"""Where each step's time is added, if the call is profiled."""
Stage: TypeAlias = Callable[[Slots, Seconds, CallContext], None]
"""One that has several steps checks its context between them."""
StageMaker: TypeAlias = Callable[[Binder, CallContext], Stage]
"""Binds a stage to its lengths. It waits for a compile only for as long as the call is wanted."""
Pointer: TypeAlias = tuple[int, int]
"""A slot, and an offset in bytes."""

_QUIET = contextvars.Context()
"""In it NumPy warns of nothing. `np.errstate` takes longer than a small kernel."""
_QUIET.run(np.seterr, all="ignore")


def run_stages(
    stages: Iterable[Stage], slots: Slots, seconds: Seconds, context: CallContext
) -> None:
    for stage in stages:
        if time.monotonic() > context.next_look:
            context.look()
        stage(slots, seconds, context)


def pointer(place: Place | None) -> Pointer:
    return (place.slot, place.offset) if place else (0, 0)


def pointers_of(step: Step, *others: Place | None) -> list[Pointer]:
    """For its inputs, its outputs and `others`. An absent one points into a slot of the step,
    since any other slot may be empty while the step's section runs."""
    places = (*step.inputs, *step.outputs, *others)
    return [pointer(place) if place else (next(step.places).slot, 0) for place in places]


def in_turn(makers: Sequence[StageMaker]) -> StageMaker:
    def bind(binder: Binder, context: CallContext) -> Stage:
        return functools.partial(run_stages, [make(binder, context) for make in makers])

    return bind


def bound_step(step: Step, binder: Binder) -> Step:
    """With plain ints. The launch must be late, or have no symbolic length."""
    if not binder.values:
        return step
    node, choice, launch = step[:3]
    if isinstance(launch.run, Late):
        launch = binder.once(launch.run, _built, binder)
    return Step(binder(node), choice, launch, *binder(step[3:]))


def _built(late: Late, binder: Binder) -> Launch:
    launch = late.build(binder(late.site))
    assert launch is not None, "a guard holds the kernel to these strides"
    return launch


def reader(places: Sequence[Place | Spec | None]) -> Callable[[Slots], list[Any]]:
    """Gives the array at each place, of the kind that its slot holds."""

    def read(slots: Slots) -> list[Any]:
        arrays: list[Any] = []
        for place in places:
            if type(place) is not Place:
                arrays.append(place)
            elif place.is_whole:
                arrays.append(slots[place.slot].array)
            else:
                arrays.append(slots[place.slot].view(place.offset, place.spec, place.strides))
        return arrays

    return read


def steps_before_reply(plan: Plan) -> int:
    """Those after them can neither fail on data nor allocate, and give nothing that is sent."""
    if not plan.keep or plan.data_symbols or plan.overwrites or any(map(_decides, plan.steps)):
        return len(plan.steps)
    sent = {place.slot for place in plan.outputs[: plan.sent]}
    for count in range(len(plan.steps), 0, -1):
        step = plan.steps[count - 1]
        is_sent = any(place.slot in sent for place in step.outputs)
        if is_sent or step.launch.faults or step.launch.is_python:
            return count
    return 0


def _decides(step: Step) -> bool:
    """A loop may not end, and the call that owns it must be there to stop it."""
    return isinstance(step.launch.run, Control | Replanned)


def promised(plan: Plan, tensors: list[Tensor], completion: Completion) -> list[Tensor]:
    for tensor in tensors[plan.sent :]:
        tensor.completion = completion
    return tensors


def readers_of(results: Iterable[Tensor]) -> CallContext:
    """Who waits for a run whose caller has had its reply. They have left once no result is kept."""
    kept = list(map(weakref.ref, results))
    return CallContext(has_left=lambda: all(each() is None for each in kept))


def python_stage(step: Step, index: int, kernel: Callable[..., Any], meters: KernelMeters) -> Stage:
    """For a step that is bound, and is at `index` in its plan."""
    meter = meters.of_step(step)
    # A header-only input has no place, and the kernel gets its spec.
    inputs = [p or spec for p, spec in zip(step.inputs, step.node.call.inputs, strict=True)]
    read = reader([*inputs, *step.outputs])

    def stage(slots: Slots, seconds: Seconds, context: CallContext) -> None:
        start = time.perf_counter()
        try:
            if step.launch.takes_context:
                _QUIET.copy().run(kernel, context, *read(slots))
            else:
                _QUIET.copy().run(kernel, *read(slots))
        except Exception as error:
            meter[FAILURES] += 1
            raise _blamed(error, step) from (None if isinstance(error, Error) else error)
        finally:
            took = time.perf_counter() - start
            meter[RUNS] += 1
            meter[SECONDS] += took
        if seconds is not None:
            seconds[index] += took

    return stage


def _blamed(error: Exception, step: Step) -> Error:
    if isinstance(error, MemoryError):
        error = LimitExceeded(f"{step.node.call} ran out of memory: {error}")
    elif not isinstance(error, Error):
        error = KernelFailed(f"{step.node.call} failed: {error!r}")
    error.context.setdefault("node", step.node.origin or "")
    return error
