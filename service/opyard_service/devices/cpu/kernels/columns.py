"""Sums down a table's columns, for which NumPy has one thread, and casts through a buffer."""

from importlib import resources

from opyard._core.dtypes import name_of
from opyard._core.lengths import most, same
from opyard_service.codegen import scalars
from opyard_service.codegen.c import PRELUDE
from opyard_service.codegen.geometry import ceil_div
from opyard_service.devices.cpu.machine import Cores
from opyard_service.registry.launch import Launch, Native, Site

WHEN = "dtype in ('float32', 'float64') and ndim == 2 and axis == -2 and x.size > 0"

_SOURCE = resources.files(__package__).joinpath("columns.c").read_text()
_LEAST_ROWS, _MOST_BANDS = 256, 64
_SPAN = 2048  # columns, whose sums stay in the L1 cache
_STRIDED_SPAN = 8  # each of which is a stream of its own
_ADDS_PER_NANOSECOND = 4


def column_sums(site: Site, cores: Cores) -> Launch:
    (rows, columns), strides = site.node.call[0].shape, site.strides[0]
    height = most(ceil_div(rows, _MOST_BANDS), _LEAST_ROWS)
    params = (rows, columns, *strides, height, _SPAN if same(strides[1], 1) else _STRIDED_SPAN)
    specs = site.node.call[0], site.node.call.out
    stored, total = (scalars.stored_type(name_of(spec.dtype)) for spec in specs)
    source = f"{PRELUDE}typedef {stored} stored;\ntypedef {total} total;\n{_SOURCE}"
    native = Native(source, "kernel", params, rows * columns // _ADDS_PER_NANOSECOND, cores.threads)
    return Launch(native, scratch=8 * ceil_div(rows, height) * columns)
