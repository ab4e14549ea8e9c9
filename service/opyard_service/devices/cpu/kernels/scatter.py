"""The scatters' kernel: how each op's operands are walked by `scatter.c`."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from opyard._core.dtypes import FLOAT32, INT64
from opyard._core.errors import InvalidIndex
from opyard._core.lengths import same
from opyard._core.spec import Shape
from opyard_service.codegen.geometry import Loop, coalesced, flattened
from opyard_service.devices.cpu.kernels.sources import MAIN_DTYPES, source_for
from opyard_service.devices.cpu.machine import Cores
from opyard_service.ir.strides import Strides, contiguous_strides
from opyard_service.ops.gathers import OUT_OF_BOUNDS, take_along_axis
from opyard_service.registry.launch import DataError, Launch, Native, Site
from opyard_service.registry.op import Call

WHEN = f"{MAIN_DTYPES} and indices.dtype in ('int32', 'int64') and min(indices.size, out.size) > 0"
_REDUCES = (None, "add", "multiply", "max", "min")
_ONCE = Loop(1, (0, 0, 0))


class _Walk(NamedTuple):
    shape: Shape
    """Of the values, once they are broadcast."""
    of_out: Strides
    """It is 0 where the indices alone say where a value goes."""
    of_indices: Strides
    tables: Sequence[tuple[int, int]]
    """The length and the stride of each axis that is indexed."""


def _broadcast(shape: Shape, strides: Strides, rank: int) -> Strides:
    own = (0 if length == 1 else stride for length, stride in zip(shape, strides, strict=True))
    return (*[0] * (rank - len(shape)), *own)


def _flat(call: Call, of_indices: Strides) -> _Walk:
    return _Walk(call[1].shape, (0,) * call[1].ndim, of_indices, [(call.out.size, 1)])


def _by_coordinates(call: Call, of_indices: Strides) -> _Walk:
    (*rows, rank), shape, strides = call[1].shape, call.out.shape, contiguous_strides(call.out)
    of_out, rest = (*[0] * len(rows), *strides[rank:]), shape[rank:]
    tables = list(zip(shape[:rank], strides[:rank], strict=True))
    return _Walk((*rows, *rest), of_out, (*of_indices[:-1], *[0] * len(rest)), tables)


def _along_axis(call: Call, of_indices: Strides) -> _Walk:
    out, indices, axis = call.out, call[1], call.attrs["axis"] % call.out.ndim
    strides = contiguous_strides(out)
    of_out = list(_broadcast(out.shape, strides, out.ndim))
    of_out[axis] = 0
    shape = take_along_axis.infer(out, indices, axis).shape
    of_indices = _broadcast(indices.shape, of_indices, out.ndim)
    return _Walk(shape, tuple(of_out), of_indices, [(out.shape[axis], strides[axis])])


WALKS: dict[str, Callable[[Call, Strides], _Walk]] = {
    "update_at": _flat,
    "scatter_nd": _by_coordinates,
    "scatter_along_axis": _along_axis,
    "sum_by_index": _along_axis,
}


def scatter(site: Site, cores: Cores) -> Launch:
    """Sums and products of float32 are kept in doubles, in the scratch."""
    call, of_indices = site.node.call, site.strides[1]
    walk, from_zero = WALKS[call.op.name](call, of_indices), not call.op.updates
    values, reduce = (0, "add") if from_zero else (2, call.attrs.get("reduce"))
    of_values = _broadcast(call[values].shape, site.strides[values], len(walk.shape))
    strides = zip(walk.of_out, walk.of_indices, of_values, strict=True)
    loops = coalesced(map(Loop, walk.shape, strides))

    lanes = loops.pop() if loops and not same(loops[-1].strides[0], 0) else _ONCE
    outer = [loop for loop in loops if not same(loop.strides[0], 0)]
    *rounds, turns = [loop for loop in loops if same(loop.strides[0], 0)] or [_ONCE]
    widens = call.out.dtype == FLOAT32 and reduce in ("add", "multiply")
    params = (
        *(values, _REDUCES.index(reduce), int(widens), int(from_zero), call.out.size),
        *(cores.threads, int(call[1].dtype == INT64), len(walk.tables), (0, *of_indices)[-1]),
        *flattened([turns, lanes]),
        *(math.prod(loop.extent for loop in outer), len(outer)),
        *(math.prod(loop.extent for loop in rounds), len(rounds)),
        *(number for table in walk.tables for number in table),
        *flattened([*outer, *rounds]),
    )
    work = math.prod(walk.shape) + (widens or from_zero) * call.out.size // 2
    native = Native(source_for("scatter.c", call.out.dtype), "scatter", params, work, cores.threads)
    faults = [DataError(InvalidIndex, OUT_OF_BOUNDS, site.node.origin, n) for n, _ in walk.tables]
    return Launch(native, scratch=8 * call.out.size * widens, faults=faults)
