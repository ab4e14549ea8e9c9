"""The reference kernels, on NumPy. BLAS has one thread, since its workers and ours spin against
each other. A step that keeps it busy for long enough gets the device's threads for BLAS, and any
other large one gets them for its pieces."""

import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
import threadpoolctl

from opyard_service.devices.cpu.kernels.pieces import in_pieces
from opyard_service.devices.cpu.machine import Cores
from opyard_service.ops.parallel import THREADS
from opyard_service.registry.launch import Launch, Site
from opyard_service.registry.op import Call

_PARALLEL_WORK = 2**26  # multiplications: a few milliseconds
_SHARED_SIZE, _SHARED_WORK = 2**16, 2**20  # elements or multiplications, worth waking a thread for
_CALL_WORK = 2**9  # what a call of LAPACK costs, however small its matrix


@functools.cache
def _libraries() -> Any:
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


def limit_blas(threads: int) -> None:
    """For good. threadpoolctl ignores every thread but the first that sets a limit, for as long as
    that one lives."""
    with ThreadPoolExecutor(1) as brief:
        brief.submit(threadpoolctl.threadpool_limits, threads, "blas").result()


def reference(site: Site, cores: Cores) -> Launch:
    call = site.node.call
    threads = cores.threads if _is_shared(call) else 1
    launch = in_pieces(call, site.strides, call.reference(np), threads)
    assert callable(launch.run)
    return replace(launch, run=with_threads(launch.run, call, cores.threads))


def _blas_work(call: Call) -> int:
    return call.op.blas_work(call) if call.op.blas_work else 0


def _is_shared(call: Call) -> bool:
    size = max(spec.size for spec in (*call.given, *call.outputs))
    work = _blas_work(call)
    stack = math.prod(call[0].shape[:-2]) if work else 1
    if work and stack == 1:  # BLAS sums some columns of a matrix less well than all of them
        return False
    is_long = size >= _SHARED_SIZE or (stack - 1) * (work + _CALL_WORK) >= _SHARED_WORK
    return is_long and work < _PARALLEL_WORK


def with_threads(kernel: Callable[..., None], call: Call, threads: int) -> Callable[..., None]:
    def shared(*arrays: Any) -> None:
        token = THREADS.set(threads)
        try:
            kernel(*arrays)
        finally:
            THREADS.reset(token)

    def by_blas(*arrays: Any) -> None:
        with _libraries().limit(limits=threads):
            kernel(*arrays)

    if _is_shared(call):
        return shared
    return by_blas if _blas_work(call) >= _PARALLEL_WORK else kernel
