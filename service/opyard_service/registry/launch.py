"""What a kernel is asked to run, and what it answers. Both are known without any data."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from opyard._core.errors import InvalidCall
from opyard._core.spec import Shape, Spec
from opyard_service.ir.program import Node

Strides: TypeAlias = tuple[int, ...]
"""In elements. An axis of length 1, and every axis of an empty tensor, has stride 0."""


VECTOR_BYTES = 16
"""The most that a GPU's thread loads at once, from an address that is a multiple of it."""


def contiguous_strides(spec: Spec) -> Strides:
    strides, step = [], min(spec.size, 1)
    for length in reversed(spec.shape):
        strides.append(step if length > 1 else 0)
        step *= length
    return tuple(reversed(strides))


def is_contiguous(spec: Spec, strides: Strides) -> bool:
    axes = zip(spec.shape, strides, contiguous_strides(spec), strict=True)
    return all(length <= 1 or stride == dense for length, stride, dense in axes)


def strides_of(array: Any) -> Strides:
    return in_elements(array.shape, array.strides, array.itemsize)


def in_elements(shape: Shape, steps: Strides, itemsize: int) -> Strides:
    pairs = zip(shape, steps, strict=True)
    return tuple(step // itemsize if n > 1 and all(shape) else 0 for n, step in pairs)


class Site(NamedTuple):
    """A node, and how its inputs lie in memory. Outputs are always contiguous."""

    node: Node
    strides: Sequence[Strides]
    alignments: Sequence[int]
    """The largest power of two, up to `VECTOR_BYTES`, that divides each input's address."""
    is_merged: bool = False
    """It serves several calls at once, which each run alone if it fails."""


class Native(NamedTuple):
    """A call of `int entry(char *const *data, const int64_t *params, Scheduler *)` in `source`.

    `data` holds the inputs, the outputs, the scratch and the constant buffer. Sizes are in
    `params`, so the source serves every shape. The result is 0, or the number of a fault.
    """

    source: str
    entry: str
    params: tuple[int, ...]
    work: float
    """Roughly how many nanoseconds one thread would take."""
    threads: int
    """The most that it can use, and has scratch for."""
    epilogue: str | None = None
    """Another source. The address of its function `epilogue` replaces the first of `params`."""


class Grid(NamedTuple):
    """Launches of the CUDA function `kernel` in `source`, one for each entry of `params`.

    Its one argument is a struct: pointers to the inputs, the outputs, the scratch and a status
    word for each fault, and then the params as 64-bit integers.
    """

    source: str
    params: Sequence[tuple[int, ...]]
    blocks: int
    threads: int


class Queued(NamedTuple):
    """`enqueue(gpu, addresses)` puts work on the GPU's stream, given the addresses of the inputs,
    the outputs and the scratch. It neither allocates nor waits, so a CUDA graph can record it."""

    enqueue: Callable[[Any, Sequence[int]], None]


class ConstantBuffer(NamedTuple):
    """Something built from one input, such as packed weights. For a resident input, it is built
    once and kept with that input's storage."""

    input: int
    nbytes: int
    layout: Hashable
    build: Native
    """Its `data` is the input and the buffer."""


class DataError(NamedTuple):
    error: type[InvalidCall]
    message: str
    origin: str | None

    def raised(self) -> InvalidCall:
        return self.error(self.message, node=self.origin or "")


class View(NamedTuple):
    """No work: the output is the input's memory, read another way."""

    offset: int
    strides: Strides


@dataclass(frozen=True)
class Launch:
    run: Callable[..., Any] | Native | Grid | Queued | View
    """A callable takes the input arrays and then the output arrays."""
    scratch: int = 0
    constant: ConstantBuffer | None = None
    in_place: Sequence[tuple[int, int]] = ()
    """Pairs (output, input) that may share memory, if the input is dead and not the caller's."""
    faults: Sequence[DataError] = ()
    workspace: int = 0
    """Bytes that a callable allocates for itself. They are reserved while it runs."""

    @property
    def source(self) -> str | None:
        parts = (getattr(self.run, name, None) for name in ("source", "epilogue"))
        return "\n".join(filter(None, parts)) or None
