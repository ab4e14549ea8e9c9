"""A server plugin that gives each tensor on a GPU an allocation of just its size.

compute-sanitizer knows only where the driver's allocations end. The pool rounds sizes up, and a
plan's temporaries lie side by side in one arena.
"""

from opyard_service.compiler.passes import allocate, arenas
from opyard_service.devices.cuda import memory
from opyard_service.plugin import Library, Spec
from opyard_service.registry.declarations import planner
from opyard_service.registry.launch import Grid, Launch


def unpooled(pool, nbytes):
    block = memory.Allocation(max(nbytes, 1))
    return memory._pointer(block.address, nbytes, block, pool._device)


for owner, name, value in (
    (memory.DevicePool, "allocate", unpooled),
    (allocate, "_arenas", lambda blocks: [[block] for block in blocks]),
    (arenas, "pack", lambda blocks: blocks[0].nbytes),
):
    assert hasattr(owner, name), name
    setattr(owner, name, value)

library = Library()

_FAULTY = """
struct Arguments { float *x, *out; char *scratch; int *status; long long source, races; };
extern "C" __global__ void kernel(const Arguments a) {
  __shared__ volatile float seen[64];
  seen[threadIdx.x] = a.x[a.source];
  if (!a.races) __syncthreads();
  if (!threadIdx.x) *a.out = seen[63];
}
"""


@library.op("sanitizer.faulty", dtypes=("float32",))
def faulty(x: Spec, source: int = 0, races: bool = False) -> Spec:
    """out[0] = x[source], wherever that is, by way of shared memory and with or without a wait."""
    return x


@planner(library, "sanitizer.faulty", device="cuda")
def unchecked(site):
    attrs = site.node.call.attrs
    return Launch(Grid(_FAULTY, [(attrs["source"], int(attrs["races"]))], blocks=1, threads=64))
