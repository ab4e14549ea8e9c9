"""How NumPy would lay an array out in memory, which decides whether its reshape is a view.

The server keeps no such order. The client notes it, so that a write reaches what it would in NumPy.
"""

import abc
import functools
import math
import mmap
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opyard._core.dtypes import NDArray
from opyard._core.lengths import hint, is_supposed
from opyard._core.spec import Shape

_MAPPED_FROM = 2**28  # elements
_ANY_LENGTH = 3  # for one that depends on data


class Layout(NamedTuple):
    """Any layout but C order, for which there is None."""

    axes: tuple[int, ...]
    """From the longest stride to the shortest."""
    repeated: tuple[int, ...] = ()
    """The axes along which it is broadcast."""


class PendingLayout(abc.ABC):
    """That of a traced result. Finding it needs shapes, which may cost a round trip."""

    @abc.abstractmethod
    def resolve(self) -> None:
        """Give the result its layout."""


def layout_of(array: NDArray) -> Layout | None:
    """An empty view counts as contiguous, but what is computed from it follows its strides."""
    if array.flags.c_contiguous and (array.size or not any(array.strides)):
        return None
    return _layout_with(array.shape, array.strides)


@functools.lru_cache(maxsize=1024)
def _layout_with(shape: Shape, steps: tuple[int, ...]) -> Layout | None:
    strides = [abs(n) if size > 1 else 0 for n, size in zip(steps, shape, strict=True)]
    # Axes with no stride keep their places.
    longest_first = iter(sorted(range(len(shape)), key=lambda axis: -strides[axis]))
    axes = tuple(next(longest_first) if stride else axis for axis, stride in enumerate(strides))
    repeated = tuple(axis for axis, size in enumerate(shape) if size > 1 and not strides[axis])
    return Layout(axes, repeated) if repeated or axes != tuple(range(len(shape))) else None


def of_copy(layout: Layout | None) -> Layout | None:
    """A copy keeps the order of the axes, and repeats nothing."""
    return layout and (Layout(layout.axes) if layout.axes != tuple(sorted(layout.axes)) else None)


def empty(shape: Shape, layout: Layout | None, allocate: Callable[[Shape], NDArray]) -> NDArray:
    """`allocate` gives an array in C order."""
    if layout is None:
        return allocate(shape)
    lengths = tuple([1 if axis in layout.repeated else shape[axis] or 1 for axis in layout.axes])
    array = allocate(lengths).transpose([*map(layout.axes.index, range(len(shape)))])
    if 0 in shape:  # NumPy gives a new empty array no strides
        array = array[tuple(map(slice, shape))]
    return np.broadcast_to(array, shape) if layout.repeated else array


def likely_shape(shape: Sequence[Any]) -> Shape:
    """With plain ints, and no guard."""
    return tuple(
        [n if type(n) is int else _ANY_LENGTH if is_supposed(n) else hint(n) for n in shape]
    )


def untouched(shape: Shape) -> NDArray:
    """An array of which only the strides matter. A sharded one may be larger than this machine's
    memory, and the system sets none aside for a private mapping that cannot be written."""
    if (size := math.prod(shape)) < _MAPPED_FROM or sys.platform == "win32":
        return np.empty(shape, bool)
    return np.ndarray(shape, bool, mmap.mmap(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ))
