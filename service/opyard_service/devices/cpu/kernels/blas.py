"""The reference kernels, on NumPy. BLAS has one thread, since its workers and ours spin against
each other. A step that keeps it busy for long enough gets the device's threads."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import threadpoolctl

from opyard_service.devices.cpu.kernels.pieces import in_pieces
from opyard_service.devices.cpu.machine import Cores
from opyard_service.registry.launch import Launch, Site
from opyard_service.registry.op import Call

_PARALLEL_WORK = 2**26  # multiplications: a few milliseconds


@functools.cache
def _libraries() -> Any:
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


def reference(site: Site, cores: Cores) -> Launch:
    call = site.node.call
    launch = in_pieces(call, site.strides, call.reference(np))
    assert callable(launch.run)
    run = with_threads(launch.run, call, cores.threads)
    return replace(launch, run=run)


def with_threads(kernel: Callable[..., None], call: Call, threads: int) -> Callable[..., None]:
    if not call.op.blas_work or call.op.blas_work(call) < _PARALLEL_WORK:
        return kernel

    def run(*arrays: Any) -> None:
        with _libraries().limit(limits=threads):
            kernel(*arrays)

    return run
