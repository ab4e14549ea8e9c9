"""What a kernel is asked to run, and what it answers. Both are known without any data."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from opyard._core.errors import InvalidCall
from opyard._core.lengths import LengthSymbol
from opyard_service.ir.program import Node
from opyard_service.ir.strides import Strides

VECTOR_BYTES = 16
"""The most that a GPU's thread loads at once, from an address that is a multiple of it."""


class Site(NamedTuple):
    """A node, and how its inputs lie in memory. Outputs are always contiguous."""

    node: Node
    strides: Sequence[Strides]
    alignments: Sequence[int]
    """The largest power of two, up to `VECTOR_BYTES`, that divides each input's address."""
    is_merged: bool = False
    """It serves several calls at once, which each run alone if it fails."""
    is_lone: bool = False
    """It is all that its call runs."""


class Native(NamedTuple):
    """A call of `int entry(char *const *data, const int64_t *params, Scheduler *)` in `source`.

    `data` holds the inputs, the outputs, the scratch and the constant buffer. Sizes are in
    `params`, so the source serves every shape. The result is 0, or the number of a fault.
    """

    source: str
    entry: str
    params: tuple[int, ...]
    work: int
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
    length: int = 0
    """It takes the place of `{length}` in the message."""

    def raised(self) -> InvalidCall:
        message = self.message.replace("{length}", str(self.length))
        return self.error(message, node=self.origin or "")


class View(NamedTuple):
    """No work: the output is the input's memory, read another way."""

    offset: int
    strides: Strides


class Control(NamedTuple):
    """The steps of its two regions follow it in the plan, and its input is the flag. A loop runs
    the first region, which computes the flag, and then the second, for as long as the flag is
    true. A branch runs the first if the flag is true, and otherwise the second."""

    is_loop: bool
    first: int = 0
    second: int = 0
    """These two count the regions' steps."""

    def regions(self, at: int) -> tuple[range, range]:
        """Their steps, given its own place."""
        middle = at + 1 + self.first
        return range(at + 1, middle), range(middle, middle + self.second)


class Blank(NamedTuple):
    """No work: the output is memory, all of which later steps will write."""


class Measure(NamedTuple):
    """Its input's elements are the values of these symbols, for the steps that follow."""

    symbols: Sequence[LengthSymbol]


class Replanned(NamedTuple):
    """The node's recipe is planned while the call runs, as the lengths in it become known."""

    alignments: Sequence[int]
    """Of its inputs."""


Bookkeeping: TypeAlias = View | Blank | Control | Measure | Replanned


@dataclass(frozen=True, eq=False)
class Late:
    """The launch of a kernel that needs plain ints, which is built once the lengths are bound."""

    build: Callable[[Site], "Launch | None"]
    site: Site
    example: "Launch"
    """For the hints."""

    @property
    def source(self) -> str | None:
        return self.example.source


@dataclass(frozen=True)
class Launch:
    """With symbolic lengths at its site, any of its integers may be symbolic too."""

    run: Callable[..., Any] | Native | Grid | Queued | Late | Bookkeeping
    """A callable takes the input arrays and then the output arrays."""
    scratch: int = 0
    constant: ConstantBuffer | None = None
    in_place: Sequence[tuple[int, int]] = ()
    """Pairs (output, input) that may share memory, if the input is dead and not the caller's."""
    faults: Sequence[DataError] = ()
    workspace: int = 0
    """Bytes that a callable allocates for itself. They are reserved while it runs."""
    takes_context: bool = False
    """A callable gets the call's context before the arrays."""

    @property
    def is_python(self) -> bool:
        return callable(self.run.example.run if isinstance(self.run, Late) else self.run)

    @property
    def source(self) -> str | None:
        parts = (getattr(self.run, name, None) for name in ("source", "epilogue"))
        return "\n".join(filter(None, parts)) or None


def outermost(steps: Sequence[Any], indices: range) -> Iterator[range]:
    """Each of these steps that is inside none of the others, with the steps inside it."""
    at = indices.start
    while at < indices.stop:
        run = steps[at].launch.run
        yield range(at, at := run.regions(at)[1].stop if isinstance(run, Control) else at + 1)
