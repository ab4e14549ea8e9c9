"""BLAS has one thread, since its workers and ours spin against each other. A step that keeps
it busy for long enough gets the device's threads."""

import functools
from collections.abc import Callable
from typing import Any

import threadpoolctl

from opyard_service.registry.call import Call

_PARALLEL_WORK = 2**26  # multiplications: a few milliseconds


@functools.cache
def _libraries() -> Any:
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


def with_threads(kernel: Callable[..., None], call: Call, threads: int) -> Callable[..., None]:
    if not call.op.blas_work or call.op.blas_work(call) < _PARALLEL_WORK:
        return kernel

    def run(*arrays: Any) -> None:
        with _libraries().limit(limits=threads):
            kernel(*arrays)

    return run
