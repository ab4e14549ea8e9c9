"""The reference kernels, on NumPy. A step that keeps BLAS busy for long enough gets the device's
threads for BLAS, and any other large one gets them for its pieces."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from opyard_service.devices.cpu.blas_threads import PARALLEL_WORK, blas_work
from opyard_service.devices.cpu.kernels.pieces import in_pieces
from opyard_service.devices.cpu.machine import Cores
from opyard_service.ops.parallel import THREADS
from opyard_service.registry.launch import Launch, Site
from opyard_service.registry.op import Call

_SHARED_SIZE, _SHARED_WORK = 2**16, 2**20  # elements or multiplications, worth waking a thread for
_CALL_WORK = 2**9  # what a call of LAPACK costs, however small its matrix


def reference(site: Site, cores: Cores) -> Launch:
    call = site.node.call
    if not _is_shared(call):
        return in_pieces(call, site.strides, call.reference(np))
    launch = in_pieces(call, site.strides, call.reference(np), cores.threads)
    kernel = launch.run
    assert callable(kernel)

    def shared(*arrays: Any) -> None:
        token = THREADS.set(cores.threads)
        try:
            kernel(*arrays)
        finally:
            THREADS.reset(token)

    return replace(launch, run=shared)


def _is_shared(call: Call) -> bool:
    size = max(spec.size for spec in (*call.given, *call.outputs))
    work = blas_work(call)
    stack = math.prod(call[0].shape[:-2]) if work else 1
    if work and stack == 1:  # BLAS sums some columns of a matrix less well than all of them
        return False
    is_long = size >= _SHARED_SIZE or (stack - 1) * (work + _CALL_WORK) >= _SHARED_WORK
    return is_long and work < PARALLEL_WORK
