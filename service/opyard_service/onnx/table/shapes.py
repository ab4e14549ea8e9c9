"""Op types that move elements without looking at them."""

import itertools
import math
from typing import Any

from numpy.lib.array_utils import normalize_axis_index

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.errors import InvalidValue, LimitExceeded
from opyard._core.lengths import same
from opyard._core.spec import broadcast_shapes
from opyard_service.ir.strides import span
from opyard_service.onnx.table.common import adapts, along, distinct_axes, require_lengths
from opyard_service.ops.joins import MAX_PARTS
from opyard_service.registry.signatures import Ints

_OPEN_ENDS = (2**31 - 1, 2**63 - 1)
"""As in ONNX Runtime, these mean "to the end" even for a slice that goes backwards."""


@adapts("Reshape", to="reshape")
def reshape(data: Array, shape: Ints, *, allowzero: int = 0) -> Any:
    """A 0 stands for the input's own length there."""
    return xp.reshape(data, [n if n or allowzero else data.shape[at] for at, n in enumerate(shape)])


@adapts("Flatten", to="reshape")
def flatten(x: Array, *, axis: int = 1) -> Any:
    axis = axis if axis == x.ndim else normalize_axis_index(axis, x.ndim)
    return xp.reshape(x, [math.prod(x.shape[:axis]), math.prod(x.shape[axis:])])


@adapts("Squeeze", to="squeeze")
def squeeze(data: Array, axes: Ints | None = None) -> Any:
    axes = axes or tuple(at for at, length in enumerate(data.shape) if length == 1)
    return xp.squeeze(data, distinct_axes(axes, data.ndim))


@adapts("Unsqueeze", to="expand_dims")
def unsqueeze(data: Array, axes: Ints) -> Any:
    return xp.expand_dims(data, axes)


@adapts("Transpose", to="permute_dims")
def transpose(data: Array, *, perm: Ints | None = None) -> Any:
    return xp.permute_dims(data, perm)


@adapts("Expand", to="broadcast_to")
def expand(x: Array, shape: Ints) -> Any:
    wanted = broadcast_shapes(x.shape, shape)
    return x if same(wanted, x.shape) else xp.broadcast_to(x, wanted)


@adapts("Tile", to="broadcast_to")
def tile(x: Array, repeats: Ints) -> Any:
    require_lengths(x.ndim, repeats=repeats)
    for axis, count in enumerate(repeats):
        if count != 1:
            before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
            copies = xp.broadcast_to(xp.expand_dims(x, axis), (*before, count, length, *after))
            x = xp.reshape(copies, (*before, count * length, *after))
    return x


@adapts("Concat", to="concat")
def concat(inputs: list[Array], *, axis: int) -> Any:
    # Exporters join an empty vector to tensors of any rank.
    return xp.concat([x for x in inputs if x.shape != (0,)] or inputs, axis=axis)


@adapts("Split", to="slice")
def split(
    x: Array, split: Ints | None = None, *, axis: int = 0, num_outputs: int = 0, outputs: int
) -> Any:
    length = x.shape[normalize_axis_index(axis, x.ndim)]
    if not 0 < outputs <= MAX_PARTS:
        raise LimitExceeded(f"It makes 1 to {MAX_PARTS} parts, not {outputs}.")
    if not split:
        most = -(-length // outputs)
        split = tuple(max(min(most, length - part * most), 0) for part in range(outputs))
    if sum(split) != length or min(split) < 0 or len(split) != outputs:
        raise InvalidValue(f"{split} does not cut a length of {length} into {outputs} parts.")
    ends = itertools.pairwise([0, *itertools.accumulate(split)])
    return [along(x, axis, slice(*each)) for each in ends]


@adapts("Slice", to="slice")
def slice_(
    data: Array, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Any:
    axes, steps = axes or tuple(range(len(starts))), steps or (1,) * len(starts)
    require_lengths(len(starts), ends=ends, axes=axes, steps=steps)
    key = [slice(None)] * data.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        length = data.shape[normalize_axis_index(axis, data.ndim)]
        # Going backwards from before the first element, Python takes nothing and ONNX takes that.
        part = slice(
            start if start >= 0 else max(start, -length),
            None if step < 0 and end in _OPEN_ENDS else end,
            step,
        )
        first, count, stride = span(part, length)
        if not same((first, count, stride), (0, length, 1)):
            key[axis] = part
    return data[tuple(key)]


@adapts("DepthToSpace", when="mode in ('DCR', 'CRD') and blocksize > 0")
def depth_to_space(x: Array, *, blocksize: int, mode: str = "DCR") -> Any:
    (batch, channels, height, width), n = x.shape, blocksize
    depth = channels // n**2
    if mode == "DCR":
        blocks = x.reshape(batch, n, n, depth, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(batch, depth, n, n, height, width).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(batch, depth, height * n, width * n)


@adapts("SpaceToDepth", when="mode in ('DCR', 'CRD') and blocksize > 0")
def space_to_depth(x: Array, *, blocksize: int, mode: str = "DCR") -> Any:
    (batch, channels, height, width), n = x.shape, blocksize
    blocks = x.reshape(batch, channels, height // n, n, width // n, n)
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return blocks.transpose(order).reshape(batch, channels * n**2, height // n, width // n)
