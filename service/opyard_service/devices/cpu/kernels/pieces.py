"""Running a reference kernel on pieces of its operands, to save memory and to use every thread.

The op's workspace rule says how much a call needs, and its axis rule says where it may be cut.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from opyard._core.dtypes import NDArray
from opyard._core.spec import Spec
from opyard_service.codegen.geometry import ceil_div
from opyard_service.ir.strides import Strides, contiguous_strides, is_contiguous
from opyard_service.ops.parallel import for_each
from opyard_service.registry.launch import Launch
from opyard_service.registry.op import Call

PIECE_BYTES = 2**22
"""Working memory that is not worth cutting, or counting."""
_WORTHWHILE = 0.6
"""A cut must leave no more than this share of the workspace. What remains is work that every
piece repeats, such as widening the other factor of a product."""
_LEAST_PIECE_SHARE = 4  # of PIECE_BYTES, however many threads there are


class _Cut(NamedTuple):
    lengths: Mapping[int, int]
    """Of a piece, along each of the outputs' axes that is cut."""
    workspace: int


def in_pieces(
    call: Call, strides: Sequence[Strides], kernel: Callable[..., None], threads: int = 1
) -> Launch:
    """`kernel` is the call's reference kernel, on NumPy."""
    if call.op.workspace_rule is None or call.is_empty:
        return Launch(kernel)
    cut = _Cut({}, call.op.workspace_rule(call, strides))
    if lengths := _shares(call, threads):
        cut = _Cut(lengths, _workspace(call, strides, lengths))
    small = PIECE_BYTES // min(threads, _LEAST_PIECE_SHARE)
    while cut.workspace > small and (finer := _halved(call, strides, cut)):
        cut = finer
    at_once = _at_once(call, cut, threads)
    run = _piecewise(call, cut.lengths, kernel, at_once) if cut.lengths else kernel
    workspace = at_once * cut.workspace
    return Launch(run, workspace=workspace if workspace > PIECE_BYTES else 0)


def _shares(call: Call, threads: int) -> dict[int, int]:
    """A piece for each thread, from the outermost axes."""
    lengths = {}
    for axis in _kept_axes(call):
        if (parts := min(threads, call.out.shape[axis])) > 1:
            lengths[axis], threads = ceil_div(call.out.shape[axis], parts), ceil_div(threads, parts)
    return lengths


def _at_once(call: Call, cut: _Cut, threads: int) -> int:
    """How many pieces run together. Those beside the first take no more than the operands do."""
    pieces = math.prod(ceil_div(call.out.shape[axis], n) for axis, n in cut.lengths.items())
    spare = max(PIECE_BYTES, sum(spec.nbytes for spec in (*call.given, *call.outputs)))
    return min(threads, pieces, 1 + spare // max(cut.workspace, 1))


def _halved(call: Call, strides: Sequence[Strides], cut: _Cut) -> _Cut | None:
    """Along the outermost axis that helps, since those pieces lie closest together."""
    for axis in _kept_axes(call):
        if half := cut.lengths.get(axis, call.out.shape[axis]) // 2:
            lengths = {**cut.lengths, axis: half}
            if (workspace := _workspace(call, strides, lengths)) <= _WORTHWHILE * cut.workspace:
                return _Cut(lengths, workspace)
    return None


def _kept_axes(call: Call) -> list[int]:
    if (rule := call.axes) is None or rule.sized_by or not call.out.size:
        return []
    return [
        axis
        for axis, length in enumerate(call.out.shape)
        if {call[at].shape[its] for at, its in rule.having(axis)} == {length}
    ]


def _workspace(call: Call, strides: Sequence[Strides], lengths: Mapping[int, int]) -> int:
    """Of one piece, with a copy of each operand that the kernel must have contiguous."""
    assert call.axes is not None
    assert call.op.workspace_rule is not None
    inputs = [
        spec and Spec(tuple(map(lengths.get, mappings, spec.shape)), spec.dtype, weak=spec.weak)  # type: ignore[arg-type]
        for spec, mappings in zip(call.inputs, call.axes.inputs, strict=True)
    ]
    piece = Call(call.op, inputs, call.attrs, call.scalars)
    dense = list(zip(piece.outputs, map(contiguous_strides, call.outputs), strict=True))
    if not call.op.non_contiguous:
        dense += [(spec, steps) for spec, steps in zip(inputs, strides, strict=True) if spec]
    copies = sum(spec.nbytes for spec, steps in dense if not is_contiguous(spec, steps))
    return call.op.workspace_rule(piece, strides) + copies


def _piecewise(
    call: Call, lengths: Mapping[int, int], kernel: Callable[..., None], at_once: int
) -> Callable[..., None]:
    assert call.axes is not None
    count, takes_strided = len(call.inputs), call.op.non_contiguous
    mappings = [*call.axes.inputs, *(range(spec.ndim) for spec in call.outputs)]
    starts = [range(0, call.out.shape[axis], length) for axis, length in lengths.items()]

    def run(*arrays: NDArray) -> None:
        def run_piece(corner: tuple[int, ...]) -> None:
            spans: dict[object, slice] = {
                axis: slice(start, start + length)
                for (axis, length), start in zip(lengths.items(), corner, strict=True)
            }
            pieces = [
                x[tuple(spans.get(mapping, slice(None)) for mapping in its)] if its else x
                for x, its in zip(arrays, mappings, strict=True)
            ]
            inputs, outputs = pieces[:count], pieces[count:]
            if not takes_strided:
                inputs = [x if x is None or x.flags.c_contiguous else x.copy() for x in inputs]
            results = [x if x.flags.c_contiguous else np.empty(x.shape, x.dtype) for x in outputs]
            kernel(*inputs, *results)
            for output, result in zip(outputs, results, strict=True):
                if result is not output:
                    output[...] = result

        for_each(run_piece, itertools.product(*starts), at_once)

    return run
