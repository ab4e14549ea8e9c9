"""Windows that slide over the spatial axes, which convolutions and pools share."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from opyard._core.errors import InvalidValue, LimitExceeded
from opyard._core.spec import Shape, Spec

MAX_SPATIAL_AXES = 3
MAX_EXTENT = 2**31 - 1
"""Of a size, stride, dilation or padding, so that no product of two overflows."""


@dataclass(frozen=True)
class Window:
    """How windows slide along one axis of `length`, which is padded `before` and `after`."""

    length: int
    size: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    ceil_mode: bool = False
    """Count a last window that overhangs the padding, unless it starts past the data."""

    @property
    def span(self) -> int:
        """From a window's first element to its last."""
        return (self.size - 1) * self.dilation + 1

    @property
    def count(self) -> int:
        """How many windows there are, which is the length of the output."""
        room = self.before + self.length + self.after - self.span
        if not self.ceil_mode:
            return room // self.stride + 1
        last = -(-room // self.stride)
        return last + (last * self.stride < self.before + self.length)

    @property
    def reach(self) -> int:
        """How much of the padded axis the windows cover."""
        return (self.count - 1) * self.stride + self.span

    def tap(self, index: int) -> slice:
        """Element `index` of every window, as a slice of the padded axis."""
        start = index * self.dilation
        return slice(start, start + (self.count - 1) * self.stride + 1, self.stride)

    @property
    def transposed(self) -> "Window":
        """Its window `i` holds element `i` of each of these windows."""
        after = self.reach - self.before - self.length
        return Window(self.length, self.count, self.dilation, self.stride, self.before, after)

    def overlap(self, index: int) -> tuple[slice, slice]:
        """The windows whose element `index` is not padding, and where in the axis those lie."""
        lead = index * self.dilation - self.before
        first = max(-(lead // self.stride), 0)
        stop = min(-((lead - self.length) // self.stride), self.count)
        if first >= stop:
            return slice(0), slice(0)
        start = lead + first * self.stride
        return slice(first, stop), slice(start, lead + (stop - 1) * self.stride + 1, self.stride)


def spatial_shape(x: Spec) -> Shape:
    """The lengths that follow the batch and the channels."""
    if not 1 <= x.ndim - 2 <= MAX_SPATIAL_AXES:
        raise InvalidValue(
            f"x has the shape [batch, channels, ...] with 1 to {MAX_SPATIAL_AXES} spatial axes, "
            f"not {x.shape}."
        )
    return x.shape[2:]


def per_axis(name: str, values: Sequence[int], rank: int, *, least: int = 1) -> tuple[int, ...]:
    """One integer stands for all `rank` spatial axes."""
    if len(values) not in (1, rank):
        raise InvalidValue(
            f"{name} is one integer, or one for each of {rank} spatial axes, not {len(values)}."
        )
    if max(map(abs, values)) > MAX_EXTENT:
        raise LimitExceeded(f"{name} is at most {MAX_EXTENT}.")
    if min(values) < least:
        raise InvalidValue(f"{name} is at least {least}, not {min(values)}.")
    return tuple(values) * (rank // len(values))


def padding_per_side(padding: Sequence[int], rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """What goes before each spatial axis, and what goes after."""
    if len(padding) not in (1, rank, 2 * rank):
        raise InvalidValue(
            f"padding is one integer, one for each of {rank} spatial axes, or {2 * rank}: all the "
            f"befores and then all the afters. It is not {len(padding)}."
        )
    before, after = (padding[:rank], padding[rank:] or padding)
    return per_axis("padding", before, rank, least=0), per_axis("padding", after, rank, least=0)


def windows_over(
    lengths: Shape,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    *,
    ceil_mode: bool = False,
) -> tuple[Window, ...]:
    """Checks an op's attributes, and gives the window of each spatial axis."""
    rank = len(lengths)
    columns = zip(
        lengths,
        per_axis("The kernel's size", kernel_size, rank),
        per_axis("stride", stride, rank),
        per_axis("dilation", dilation, rank),
        *padding_per_side(padding, rank),
        strict=True,
    )
    windows = tuple(replace(Window(*column), ceil_mode=ceil_mode) for column in columns)
    for axis, window in enumerate(windows, 2):
        if window.count < 1:
            raise InvalidValue(
                f"A window spans {window.span} along axis {axis}, whose length with its padding "
                f"is only {window.before + window.length + window.after}."
            )
    return windows


def overlaps(columns: Any, windows: Sequence[Window]) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """Views that cover [batch, rows, windows] but for its padding, each with the key of the
    distinct elements of the image that it holds."""
    rank, sizes = len(windows), [w.size for w in windows]
    columns = columns.reshape(len(columns), -1, *sizes, *(w.count for w in windows))
    pairs = columns.transpose(0, 1, *(at for a in range(2, 2 + rank) for at in (a, a + rank)))
    for parts in itertools.product(*map(_lines, windows)):
        of_pairs, of_image = zip(*parts, strict=True)
        yield pairs[(..., *itertools.chain(*of_pairs))], (..., *of_image)


def _lines(window: Window) -> Iterator[tuple[tuple[int | slice, int | slice], slice]]:
    """The rows of the table [size, count], or its columns if those are fewer."""
    by_rows = window.size <= window.count
    walked = window if by_rows else window.transposed
    for index in range(walked.size):
        inner, of_axis = walked.overlap(index)
        yield (index, inner) if by_rows else (inner, index), of_axis
