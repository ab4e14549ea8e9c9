"""How a tensor's elements lie in memory, and the views that read them in another way."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from opyard._core.errors import InvalidIndex, InvalidValue
from opyard._core.lengths import is_supposed, is_symbolic, same, supposed_length
from opyard._core.spec import Shape, Spec, as_shape

Strides: TypeAlias = tuple[int, ...]
"""In elements. An axis of length 1, and every axis of an empty tensor, has stride 0."""


def contiguous_strides(spec: Spec) -> Strides:
    strides, step = [], 1 if spec.size else 0
    for length in reversed(spec.shape):
        strides.append(step if length != 1 else 0)
        step *= length
    return tuple(reversed(strides))


def is_contiguous(spec: Spec, strides: Strides) -> bool:
    axes = zip(spec.shape, strides, contiguous_strides(spec), strict=True)
    return all(length <= 1 or same(stride, dense) for length, stride, dense in axes)


def strides_of(array: Any) -> Strides:
    return in_elements(array.shape, array.strides, array.itemsize)


def in_elements(shape: Shape, steps: Strides, itemsize: int) -> Strides:
    pairs = zip(shape, steps, strict=True)
    return tuple(step // itemsize if n > 1 and all(shape) else 0 for n, step in pairs)


class Strided(NamedTuple):
    """Some elements of a block of memory. These are NumPy's rules, for symbolic lengths too."""

    shape: Shape
    strides: Strides
    offset: int = 0

    @classmethod
    def of(cls, axes: Sequence[tuple[int, int]], offset: int) -> "Strided":
        """From the length and the stride of each axis."""
        shape = as_shape(length for length, _ in axes)
        if not all(shape):
            return cls(shape, (0,) * len(shape))
        steps = (0 if n == 1 else stride for n, (_, stride) in zip(shape, axes, strict=True))
        return cls(shape, tuple(steps), offset)

    @classmethod
    def dense(cls, spec: Spec) -> "Strided":
        return cls(spec.shape, contiguous_strides(spec))

    @classmethod
    def anywhere(cls, spec: Spec) -> "Strided":
        """For finding the shape of a view. No view of it needs a copy."""
        return cls(spec.shape, (0,) * spec.ndim)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def axes(self) -> list[tuple[int, int]]:
        return list(zip(self.shape, self.strides, strict=True))

    def with_axes(self, axes: Sequence[tuple[int, int]]) -> "Strided":
        return self.of(axes, self.offset)

    def reshaped(self, shape: Shape) -> "Strided | None":
        """`shape` has the same size. None, if no strides would do."""
        if not any(self.strides):
            return self.with_axes([(length, 0) for length in shape])
        runs: list[tuple[int, int]] = []  # of evenly spaced elements
        for length, stride in (each for each in self.axes if each[0] != 1):
            if runs and same(runs[-1][1], stride * length):
                length *= runs.pop()[0]
            runs.append((length, stride))
        axes, covered = [], 1
        for length in reversed(shape):
            axes.append((length, runs[-1][1] * covered if runs else 0))
            covered *= length
            # The first run takes what is left, whose size is known to be right.
            if len(runs) > 1 and same(covered, runs[-1][0]):
                covered, runs = 1, runs[:-1]
        return self.with_axes(axes[::-1]) if len(runs) <= 1 else None

    def sliced(self, key: Sequence[Any]) -> "Strided":
        """Basic indexing."""
        offset, axes, left = self.offset, [], iter(enumerate(self.axes))
        for item in spelled_out(key, self.ndim):
            if item is None:
                axes.append((1, 0))
                continue
            axis, (length, stride) = next(left)
            if isinstance(item, slice):
                first, count, step = span(item, length)
                axes.append((count, stride * step))
            else:
                first = _position(item, axis, length)
            offset += first * stride
        return self.of(axes, offset)


def spelled_out(key: Sequence[Any], ndim: int) -> list[Any]:
    """The key with an item for every axis, and no ellipsis."""
    ellipses = [at for at, item in enumerate(key) if item is ...]
    used = sum(item is not None and item is not ... for item in key)
    if len(ellipses) > 1:
        raise InvalidIndex("An index can have only one ellipsis.")
    if used > ndim:
        raise InvalidIndex(f"Too many indices: the array has {ndim} axes, and {used} were indexed.")
    at = ellipses[0] if ellipses else len(key)
    return [*key[:at], *[slice(None)] * (ndim - used), *key[at + 1 :]]


def is_whole(part: slice) -> bool:
    return part.start is None and part.stop is None and part.step is None


def _position(index: int, axis: int, length: int) -> int:
    if is_supposed((index, length)):
        return 0
    if not -length <= index < length:
        raise InvalidIndex(f"Index {index} is out of bounds for axis {axis} with size {length}.")
    return index + length if index < 0 else index


def span(part: slice, length: int) -> tuple[int, int, int]:
    """The first position that a slice takes, how many it takes, and its step."""
    if is_whole(part):
        return 0, length, 1
    if (step := 1 if part.step is None else part.step) == 0:
        raise InvalidValue("A slice step cannot be zero.")
    if not is_symbolic((part, length)):
        taken = range(length)[part]
        return taken.start, len(taken), step if len(taken) > 1 else 1
    if is_supposed((part, length)):
        return 0, supposed_length(_usual_count(part, step)), 1
    low, high = (0, length) if step > 0 else (-1, length - 1)

    def clamped(bound: int | None, default: int) -> int:
        if bound is None:
            return default
        if bound < 0:
            return bound + length if bound + length >= low else low
        return bound if bound <= high else high

    first, last = (low, high) if step > 0 else (high, low)
    start, stop = clamped(part.start, first), clamped(part.stop, last)
    distance = stop - start if step > 0 else start - stop
    return (start, -(-distance // abs(step)), step) if distance > 0 else (0, 0, 1)


def _usual_count(part: slice, step: int) -> int | None:
    """That of a window such as `i : i + 3`, while it lies within the axis."""
    if part.start is None or part.stop is None or is_symbolic((part.stop - part.start, step)):
        return None
    return max(math.ceil((part.stop - part.start) / step), 0)
