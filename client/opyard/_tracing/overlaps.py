"""NumPy arrays among a call's inputs that share memory, as views of one array."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from opyard._core.dtypes import NDArray


class Part(NamedTuple):
    """The view `whole.reshape(shape)[key].transpose(axes)`. With no key, it is the whole."""

    shape: tuple[int, ...] | None = None
    key: tuple[Any, ...] | None = None
    axes: tuple[int, ...] = ()

    def of(self, whole: Any) -> Any:
        if self.key is None:
            return whole
        shaped = whole if self.shape is None else whole.reshape(self.shape)
        return shaped[(*self.key, ...)].transpose(self.axes)


def as_parts(arrays: Sequence[NDArray]) -> tuple[NDArray, list[Part]] | None:
    """One of them or a base of theirs, and what each is of that."""
    bases = [each.base for each in arrays if type(each.base) is np.ndarray]
    for whole in (*arrays, *bases) if all(each.flags.writeable for each in arrays) else ():
        found = (_part(x, whole, None) or _part(x, whole, _grid_of(x, whole)) for x in arrays)
        parts = [each for each in found if each is not None]
        if len(parts) == len(arrays):
            return whole, parts
    return None


def _grid_of(array: NDArray, whole: NDArray) -> tuple[int, ...]:
    """A shape for the whole that has the array's strides, as a reshape may have given it."""
    steps = {whole.nbytes, whole.itemsize, *map(abs, filter(None, array.strides))}
    return tuple(a // b for a, b in itertools.pairwise(sorted(steps, reverse=True)))


def _part(array: NDArray, whole: NDArray, shape: tuple[int, ...] | None) -> Part | None:
    """It guesses from the address and the strides, and NumPy checks the guess."""
    if array is whole:
        return Part()
    if shape is not None and (np.prod(shape) != whole.size or not whole.flags.c_contiguous):
        return None
    shaped = whole if shape is None else whole.reshape(shape)
    offset, key = _address(array) - _address(whole), list[Any]([0] * shaped.ndim)
    moving = [at for at in range(shaped.ndim) if shaped.shape[at] > 1 and shaped.strides[at]]
    moving.sort(key=lambda at: -abs(shaped.strides[at]))
    for at in moving:
        key[at], offset = divmod(offset, shaped.strides[at])
    sources = []
    for length, stride in zip(array.shape, array.strides, strict=True):
        free = (x for x in moving if x not in sources and stride and not stride % shaped.strides[x])
        if (axis := next(free, None)) is None:
            return None
        step = stride // shaped.strides[axis]
        stop = key[axis] + step * length
        key[axis] = slice(key[axis], stop if stop >= 0 else None, step)
        sources.append(axis)
    part = Part(shape, tuple(key), tuple(map(sorted(sources).index, sources)))
    try:
        return part if _geometry(part.of(whole)) == _geometry(array) else None
    except IndexError:
        return None


def _address(array: NDArray) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


def _geometry(array: NDArray) -> tuple[Any, ...]:
    return _address(array), array.shape, array.strides, array.dtype


def overlapping(arrays: dict[int, NDArray], first: int) -> list[int]:
    """The keys of those that share memory with the first, or with one that does."""
    group = [first]
    for at in group:
        others = (x for x in arrays if x not in group)
        group += [x for x in others if np.shares_memory(arrays[x], arrays[at])]
    return sorted(group)
