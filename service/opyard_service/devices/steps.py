"""What running a plan takes on any device: its slots, and the steps that are Python code."""

import contextvars
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from opyard._core.errors import Error, KernelFailed, LimitExceeded
from opyard._core.spec import Spec
from opyard_service.compiler.plan import Place, Plan, Step
from opyard_service.devices.memory.storage import Quota, Storage, Tensor
from opyard_service.devices.meters import FAILURES, RUNS, SECONDS, KernelMeters
from opyard_service.devices.queue.call_context import CallContext
from opyard_service.devices.queue.device_queue import Completion
from opyard_service.registry.launch import contiguous_strides

Slots: TypeAlias = list[Tensor]
Seconds: TypeAlias = list[float] | None
"""Where each step's time is added, if the call is profiled."""
Stage: TypeAlias = Callable[[Slots, Seconds, CallContext], None]
"""One that has several steps checks its context between them."""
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


def constants_of(plan: Plan) -> Slots:
    return [Tensor(np.ascontiguousarray(each).reshape(each.shape)) for each in plan.constants]


def reader(plan: Plan, places: Sequence[Place | Spec | None]) -> Callable[[Slots], list[Any]]:
    """Gives the array at each place, of the kind that its slot holds."""
    wholes = [x.slot if isinstance(x, Place) and _is_whole(plan, x) else None for x in places]
    pairs = list(zip(wholes, places, strict=True))

    def read(slots: Slots) -> list[Any]:
        arrays: list[Any] = []
        for slot, place in pairs:
            if slot is not None:
                arrays.append(slots[slot].array)
            elif isinstance(place, Place):
                arrays.append(slots[place.slot].view(place.offset, place.spec, place.strides))
            else:
                arrays.append(place)
        return arrays

    return read


def _is_whole(plan: Plan, place: Place) -> bool:
    slot, offset, spec, strides = place
    if slot < len(plan.arguments):
        whole, whole_strides = plan.arguments[slot][:2]
    else:
        at = slot - plan.first_buffer  # a constant's counts from the end
        whole = Spec.of(plan.constants[at]) if at < 0 else plan.buffers[at]
        whole_strides = contiguous_strides(whole)
    return not offset and (spec.shape, spec.dtype, strides) == (
        whole.shape,
        whole.dtype,
        whole_strides,
    )


def kept_results(plan: Plan, slots: Slots, arrays: list[Any], quota: Quota) -> list[Tensor]:
    """The results as resident tensors. A view of a resident input shares its storage."""
    tensors = []
    for place, array in zip(plan.outputs, arrays, strict=True):
        owner = slots[place.slot]
        storage = owner.storage or Storage(owner.array, quota)
        tensors.append(type(owner)(array, storage, owner.offset + place.offset))
    return tensors


def steps_before_reply(plan: Plan) -> int:
    """Those after them can neither fail on data nor allocate, and give nothing that is sent."""
    if plan.measures or not plan.keep:
        return len(plan.steps)
    sent = {place.slot for place in plan.outputs[: plan.sent]}
    for count in range(len(plan.steps), 0, -1):
        step = plan.steps[count - 1]
        is_sent = any(place.slot in sent for place in step.outputs)
        if is_sent or step.launch.faults or callable(step.launch.run):
            return count
    return 0


def promised(plan: Plan, tensors: list[Tensor], completion: Completion) -> list[Tensor]:
    for tensor in tensors[plan.sent :]:
        tensor.completion = completion
    return tensors


def readers_of(results: Iterable[Tensor]) -> CallContext:
    """Who waits for a run whose caller has had its reply. They have left once no result is kept."""
    kept = list(map(weakref.ref, results))
    return CallContext(has_left=lambda: all(each() is None for each in kept))


def python_stage(plan: Plan, index: int, kernel: Callable[..., Any], meters: KernelMeters) -> Stage:
    step = plan.steps[index]
    meter = meters.of_step(step)
    # A header-only input has no place, and the kernel gets its spec.
    inputs = [p or spec for p, spec in zip(step.inputs, step.node.call.inputs, strict=True)]
    read = reader(plan, [*inputs, *step.outputs])

    def stage(slots: Slots, seconds: Seconds, _: CallContext) -> None:
        start = time.perf_counter()
        try:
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
