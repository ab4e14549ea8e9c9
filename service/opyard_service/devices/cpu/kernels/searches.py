"""The kernels that find positions in arrays. Each is in the C file of its op's name."""

import math

from opyard._core.errors import InvalidValue
from opyard._core.lengths import same
from opyard_service.codegen.geometry import LINE_BYTES, ceil_div, round_up
from opyard_service.devices.cpu.kernels.sources import MAIN_DTYPES, source_for
from opyard_service.devices.cpu.machine import Cores
from opyard_service.ir.strides import contiguous_strides
from opyard_service.registry.launch import DataError, Launch, Native, Site

_MASK_BLOCK = 65_536  # as in nonzero.c
_ENTRY_BYTES = 16  # in topk.c
_SEARCH_NANOSECONDS = 8
_MISCOUNT = "The true or nonzero elements are not the {length} that were expected."

NONZERO = f"(dtype == 'bool' or {MAIN_DTYPES}) and x.size >= {_MASK_BLOCK}"
# A row must have k chunks of 32.
TOPK = f"{MAIN_DTYPES} and values.size > 0 and x.size >= 32 * values.size"
SEARCHSORTED = f"{MAIN_DTYPES} and x1.size > 0 and x2.size > 0"


def _native(site: Site, cores: Cores, params: tuple[int, ...], *, work: int) -> Native:
    name, dtype = site.node.call.op.name, site.node.call[0].dtype
    return Native(source_for(f"{name}.c", dtype), name, params, work, cores.threads)


def nonzero(site: Site, cores: Cores) -> Launch | None:
    mask, count = site.node.call[0], site.node.call.out.size
    if not same(site.strides[0], contiguous_strides(mask)):
        return None
    return Launch(
        _native(site, cores, (mask.size, count, mask.ndim, *mask.shape), work=mask.size // 4),
        scratch=8 * (ceil_div(mask.size, _MASK_BLOCK) + 1),
        faults=[DataError(InvalidValue, _MISCOUNT, site.node.origin, count)],
    )


def topk(site: Site, cores: Cores) -> Launch:
    call = site.node.call
    x, axis = call[0], call.attrs["axis"] % call[0].ndim
    outer, stride = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    length, k = x.shape[axis], call.out.shape[axis]
    copied = 0 if stride == 1 else length * x.dtype.itemsize
    scratch = round_up(2 * k * _ENTRY_BYTES + copied, LINE_BYTES)
    params = (outer * stride, length, stride, k, int(call.attrs["largest"]), scratch)
    return Launch(_native(site, cores, params, work=x.size // 4), scratch=cores.threads * scratch)


def searchsorted(site: Site, cores: Cores) -> Launch:
    call = site.node.call
    params = (call[0].size, call[1].size, int(call.attrs["side"] == "right"))
    return Launch(_native(site, cores, params, work=_SEARCH_NANOSECONDS * call[1].size))
