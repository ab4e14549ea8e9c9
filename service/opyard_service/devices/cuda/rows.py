"""The CUDA kernel that replaces one row, with which a loop stacks its outputs."""

import math

from opyard_service.codegen import scalars
from opyard_service.codegen.geometry import ceil_div
from opyard_service.registry.launch import Grid, Launch, Site

_THREADS, _MOST_BLOCKS = 256, 1024
_SOURCE = """
struct Arguments {
  const word *x; const int64_t *index; const word *row; word *out;
  char *scratch; int *status; int64_t rows, words;
};

extern "C" __global__ void kernel(const Arguments a) {
  const int64_t first = blockIdx.x * (int64_t)blockDim.x + threadIdx.x;
  const int64_t step = gridDim.x * (int64_t)blockDim.x;
  const int64_t start = *a.index * a.words;
  for (int64_t i = first; i < a.words; i += step) a.out[start + i] = a.row[i];
  if (a.out == a.x) return;
  for (int64_t i = first; i < a.rows * a.words; i += step)
    if (i < start || i >= start + a.words) a.out[i] = a.x[i];
}
"""


def cuda_rows(site: Site) -> Launch:
    call = site.node.call
    x, word_bytes = call[0], min(call[0].dtype.itemsize, 4)
    words = math.prod(x.shape[1:]) * x.dtype.itemsize // word_bytes
    source = f"{scalars.headers('cuda.h')}typedef uint{8 * word_bytes}_t word;\n{_SOURCE}"
    blocks = min(ceil_div(words, _THREADS), _MOST_BLOCKS) or 1
    return Launch(Grid(source, [(x.shape[0], words)], blocks, _THREADS), in_place=call.op.in_place)
