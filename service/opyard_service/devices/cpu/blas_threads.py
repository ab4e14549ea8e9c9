"""BLAS's count of threads, which is one for the whole process and decides a result's last bits.

It is 1, since BLAS's workers and ours spin against each other, except during a step that keeps BLAS
busy for long. Any other step that could notice the difference waits meanwhile.
"""

import contextlib
import functools
import math
import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import threadpoolctl

from opyard_service.compiler.plan import Step
from opyard_service.devices.queue.call_context import LOOK_SECONDS, CallContext
from opyard_service.registry.op import Call

PARALLEL_WORK = 2**26
"""Multiplications: a few milliseconds."""
_SERIAL_MATRIX = 2**9
_SERIAL_PRODUCTS, _SERIAL_SUM = 2**18, 2**13
"""OpenBLAS uses one thread, whatever its count, on a matrix of so few elements, and in a real
product with so few multiplications and so short a summed axis."""

_steps: dict[object, int] = {}
"""The count that each wants, of those that run or wait, in the order of their arrival."""
_changed = threading.Condition()


def limit_blas(threads: int) -> None:
    """For good, and for SciPy's own BLAS too, which is loaded later. threadpoolctl ignores every
    thread but the first that sets a limit, for as long as that one lives."""
    os.environ["OPENBLAS_NUM_THREADS"] = str(threads)
    with ThreadPoolExecutor(1) as brief:
        brief.submit(threadpoolctl.threadpool_limits, threads, "blas").result()


def blas_work(call: Call) -> int:
    return call.op.blas_work(call) if call.op.blas_work else 0


def threads_for(step: Step, most: int) -> int | None:
    """None, for a step in Python that cannot notice the count. A plugin's code may use BLAS."""
    call, kernel = step.node.call, step.choice.kernel
    assert kernel is not None
    is_ours = kernel.is_built_in and "." not in call.op.name
    if kernel.published or (is_ours and not call.op.blas_work) or is_serial(call):
        return None
    return most if kernel.is_built_in and blas_work(call) >= PARALLEL_WORK else 1


def is_serial(call: Call) -> bool:
    if call.op.name != "matmul" or call.out.dtype.kind == "c":
        return all(math.prod(x.shape[-2:]) <= _SERIAL_MATRIX for x in (*call.given, *call.outputs))
    is_small = blas_work(call) <= _SERIAL_PRODUCTS and call[0].shape[-1] <= _SERIAL_SUM
    return is_small or call.out.dtype.kind in "biu"


@contextlib.contextmanager
def blas_threads(count: int, context: CallContext) -> Iterator[None]:
    """Steps that want 1 run side by side, and any other runs by itself."""
    step = object()
    try:
        with _changed:
            _steps[step] = count
            while not _may_run(step):
                _changed.wait(LOOK_SECONDS)
                context.check()
        with _libraries().limit(limits=count) if count > 1 else contextlib.nullcontext():
            yield
    finally:
        with _changed:
            del _steps[step]
            _changed.notify_all()


def _may_run(step: object) -> bool:
    for at, (each, count) in enumerate(_steps.items()):
        if each is step:
            return count == 1 or not at
        if count > 1:
            break
    return False


@functools.cache
def _libraries() -> Any:
    return threadpoolctl.ThreadpoolController().select(user_api="blas")
