"""The CPU's steps that are Python code, which the executor runs or a routine asks for."""

import types
from typing import Any, Protocol

import numpy as np

from opyard._core.dtypes import NDArray
from opyard._core.errors import LimitExceeded, within
from opyard_service.compiler.plan import Place, Step
from opyard_service.devices.cpu.blas_threads import blas_threads, threads_for
from opyard_service.devices.cpu.memory import HostPool
from opyard_service.devices.cpu.thread_pool import ThreadPool
from opyard_service.devices.memory.pool import Reservation
from opyard_service.devices.meters import KernelMeters
from opyard_service.devices.queue.call_context import CallContext
from opyard_service.devices.sections import Machine
from opyard_service.devices.steps import Seconds, Slots, Stage, python_stage


class Cpu(Machine, Protocol):
    threads: int
    meters: KernelMeters
    thread_pool: ThreadPool | None

    @property
    def pool(self) -> HostPool: ...


def cpu_stage(step: Step, index: int, cpu: Cpu) -> Stage:
    """For a step that is bound."""
    stage = _reserving_stage(step, index, cpu.pool, cpu.meters)
    if (threads := threads_for(step, cpu.threads)) is None:
        return stage

    def with_blas(slots: Slots, seconds: Seconds, context: CallContext) -> None:
        with blas_threads(threads, context):
            stage(slots, seconds, context)

    return with_blas


def _reserving_stage(step: Step, index: int, pool: HostPool, meters: KernelMeters) -> Stage:
    """It reserves the memory that its kernel allocates."""
    assert callable(step.launch.run)
    # A broadcast takes no memory, until a NumPy routine makes a copy of it to work on.
    pool.require(max((place.spec.nbytes for place in step.inputs if place), default=0))
    stage = python_stage(step, index, step.launch.run, meters)
    if not (workspace := step.launch.workspace):
        return stage

    def with_workspace(slots: Slots, seconds: Seconds, context: CallContext) -> None:
        with Reservation(pool) as reservation:
            try:
                reservation.grow(workspace)
            except LimitExceeded as error:
                raise within(f"The working memory of {step.node.call}", error) from None
            stage(slots, seconds, context)

    return with_workspace


def with_own_slots(step: Step) -> Step:
    """Each of its places is a whole slot, in order, for a caller that knows their addresses."""
    slots = iter(range(len(step.inputs) + len(step.outputs)))

    def whole(place: Any) -> Any:
        return place and Place(next(slots), 0, place.spec, place.strides, is_whole=True)

    return step._replace(
        inputs=list(map(whole, step.inputs)), outputs=list(map(whole, step.outputs))
    )


def array_at(place: Place, address: int) -> NDArray:
    dtype = place.spec.dtype
    interface = {
        "version": 3,
        "data": (address, False),
        "typestr": f"|V{dtype.itemsize}",
        "shape": place.spec.shape,
        "strides": tuple(each * dtype.itemsize for each in place.strides),
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface)).view(dtype)
