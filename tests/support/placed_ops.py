"""A plugin whose ops need the CPU's memory, or misbehave on a GPU."""

import gc
import time
from pathlib import Path

import numpy as np

from opyard_service.plugin import Host, Library, Spec, unary_samples, xp
from opyard_service.registry.declarations import planner
from opyard_service.registry.launch import Grid, Launch

library = Library()


@library.op("t.median", cpu_only=True, sample_rule=unary_samples)
def median(x: Spec) -> Spec:
    return Spec((), x.dtype)


@median.reference
def median_reference(xp, x, *, out):
    assert type(x) is np.ndarray
    out[...] = np.median(x)


@library.op("t.host_softmax", cpu_only=True, sample_rule=unary_samples)
def host_softmax(x: Spec) -> Spec:
    return x


@library.expander(host_softmax)
def by_softmax(x):
    return xp.softmax(x.reshape(-1)).reshape(x.shape)


@library.op("t.roll")
def roll(x: Spec, shift: Host) -> Spec:
    return x


@roll.reference
def roll_reference(xp, x, shift, *, out):
    assert type(shift) is np.ndarray
    out[...] = xp.roll(x, int(shift))


@library.op("t.hold")
def hold(x: Spec, folder: str) -> Spec:
    """Keeps its device's turn from making the file `held` until the file `released` is there."""
    return x


@hold.reference
def hold_reference(xp, x, *, out, folder):
    Path(folder, "held").touch()
    while not Path(folder, "released").exists():
        time.sleep(0.01)
    out[...] = x


@library.op("t.illegal")
def illegal(x: Spec) -> Spec:
    return x


@planner(library, "t.illegal", device="cuda")
def writes_nowhere(site):
    source = """
    struct Arguments { char *data[2], *scratch; int *status; long long address; };
    extern "C" __global__ void kernel(const Arguments a) { *(int *)a.address = 1; }
    """
    return Launch(Grid(source, [(16,)], blocks=1, threads=1))


@library.op("t.litter")
def litter(x: Spec) -> Spec:
    """Adds 1, after it has left a temporary in a reference cycle, as an exception's frames do."""
    return x


@litter.reference
def litter_reference(xp, x, *, out):
    cycle = [x + 1]
    cycle.append(cycle)
    del cycle
    gc.collect()
    out[...] = x + 1


@library.op("t.hoard")
def hoard(x: Spec, nbytes: int, times: int) -> Spec:
    """Adds `times`, each 1 through a temporary of `nbytes` that the next one replaces."""
    return x


@hoard.reference
def hoard_reference(xp, x, *, out, nbytes, times):
    out[...] = x
    for _ in range(times):
        try:
            temporary = xp.empty(nbytes // x.itemsize, x.dtype)[: x.size]
        except Exception:
            raise MemoryError("std::bad_alloc") from None  # all that a sort on a real card says
        temporary[...] = out
        xp.add(temporary, 1, out=out)
