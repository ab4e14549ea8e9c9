"""A server plugin that shows AddressSanitizer where each tensor ends.

By itself it knows only the ends of malloc's blocks. The pool maps its own, and a plan's temporaries
lie side by side in one arena.
"""

import ctypes
import math
import os

from opyard_service.codegen.geometry import round_up
from opyard_service.compiler.passes import arenas
from opyard_service.devices.cpu import memory
from opyard_service.devices.sections import Section
from opyard_service.plugin import Library, Spec
from opyard_service.registry.declarations import planner
from opyard_service.registry.launch import Launch, Native, View

GAP = 2048
"""It also keeps an arena out of NumPy's cache of small blocks, where its poison would stay."""

_process = ctypes.CDLL(None)
poison, unpoison = _process.__asan_poison_memory_region, _process.__asan_unpoison_memory_region
poison.argtypes = unpoison.argtypes = [ctypes.c_size_t] * 2


def pack_apart(blocks):
    end = GAP
    for block in blocks:
        block.offset, end = end, end + round_up(block.nbytes, arenas.ALIGNMENT) + GAP
    return end


def fill_with_poison(self, slots, plain=Section.fill):
    plain(self, slots)
    steps = [step for step in self._of.plan.steps if not isinstance(step.launch.run, View)]
    places = [p for step in steps for p in (*step.outputs, step.scratch, step.constant) if p]
    temporaries = [x for x in places if x.slot in self._part.buffers and self._binder(x.offset)]
    for arena in {place.slot for place in temporaries}:
        poison(slots[arena].address, slots[arena].array.nbytes)
    for place in temporaries:
        offset, nbytes = self._binder((place.offset, place.spec.nbytes))
        unpoison(slots[place.slot].address + offset, nbytes)


for owner, name, value in (
    (memory, "_SMALLEST_ALIGNED", math.inf),
    (arenas, "pack", pack_apart),
    (Section, "fill", fill_with_poison),
):
    assert hasattr(owner, name), name
    setattr(owner, name, value)
del os.environ["LD_PRELOAD"]  # the compiler has no use for it

library = Library()

_STRAY = """
#include <stdint.h>
int kernel(char *const *data, const int64_t *params, void *scheduler) {
  float *x = (float *)data[0], *out = (float *)data[1];
  out[params[1]] = x[params[0]];
  return 0;
}
"""


@library.op("sanitizer.stray", dtypes=("float32",))
def stray(x: Spec, source: int = 0, target: int = 0) -> Spec:
    """out[target] = x[source], wherever those are."""
    return x


@planner(library, "sanitizer.stray", device="cpu")
def unchecked(site):
    attrs = site.node.call.attrs
    return Launch(Native(_STRAY, "kernel", (attrs["source"], attrs["target"]), 1, 1))
