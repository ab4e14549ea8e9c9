"""Ops that let a test see, and hold, what a cluster's workers do."""

import os
import time
from pathlib import Path

import distributed

from opyard_service.plugin import Library, Spec, broadcast_axes, unary_samples

library = Library()


def copied(xp, x, *, out):
    out[...] = x


def held(xp, x, *, out, folder):
    Path(folder, str(os.getpid())).touch()
    while not Path(folder, "open").exists():
        time.sleep(0.01)
    out[...] = x


def logged(xp, x, *, out, file, mark):
    with open(file, "a") as log:
        log.write(mark)
    out[...] = x


def counted(xp, x, *, out, what):
    (worker,) = distributed.Worker._instances  # a kernel's thread is not one of Dask's
    if what == "fetches":
        out[...] = worker.state.transfer_incoming_count_total
        return
    with distributed.Client(worker.scheduler.address, set_as_default=False) as client:
        out[...] = client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))


LIKE_A_COPY = {"axis_rule": broadcast_axes, "sample_rule": unary_samples}


@library.op("test.no_rule", reference_kernel=copied)
def no_rule(x: Spec) -> Spec:
    """A copy with no axis rule."""
    return x


@library.op("test.unshared", reference_kernel=copied, shares_boxing=False)
def unshared(x: Spec) -> Spec:
    """A copy that needs its input whole, and has it converted for itself."""
    return x


@library.op("test.one_buffer", reference_kernel=copied, buffers=1, **LIKE_A_COPY)
def one_buffer(x: Spec) -> Spec:
    """A copy of which one micro-batch may be in flight."""
    return x


@library.op("test.gate", reference_kernel=held, **LIKE_A_COPY)
def gate(x: Spec, folder: str = "") -> Spec:
    """Leaves its process id in `folder`, and waits for a file `open` there."""
    return x


@library.op("test.count", reference_kernel=counted, **LIKE_A_COPY)
def count(x: Spec, what: str = "") -> Spec:
    """Filled with the number of its worker's "fetches" from others, or of Dask's "tasks"."""
    return x


@library.op("test.log", reference_kernel=logged, **LIKE_A_COPY)
def log(x: Spec, file: str = "", mark: str = "") -> Spec:
    """Adds `mark` to a file."""
    return x
