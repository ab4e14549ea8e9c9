"""The kernel that replaces one row, with which a loop stacks its outputs."""

import math

from opyard_service.codegen import scalars
from opyard_service.devices.cpu.machine import Cores
from opyard_service.registry.launch import Launch, Native, Site

_BYTES_PER_NANOSECOND = 16
_SOURCE = (
    scalars.headers("cpu.h", "scheduler.h")
    + """
int kernel(char *const *data, const int64_t *params, Scheduler *scheduler) {
  const int64_t rows = params[0], row_bytes = params[1], index = *(const int64_t *)data[1];
  if (data[3] != data[0]) __builtin_memcpy(data[3], data[0], rows * row_bytes);
  __builtin_memcpy(data[3] + index * row_bytes, data[2], row_bytes);
  return 0;
}
"""
)


def update_row(site: Site, _: Cores) -> Launch:
    x = site.node.call[0]
    row_bytes = math.prod(x.shape[1:]) * x.dtype.itemsize
    native = Native(
        _SOURCE, "kernel", (x.shape[0], row_bytes), row_bytes // _BYTES_PER_NANOSECOND, 1
    )
    return Launch(native, in_place=site.node.call.op.in_place)
