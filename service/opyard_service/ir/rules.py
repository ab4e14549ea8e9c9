"""What an op says about its axes, and about its scalar code."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from opyard._core.errors import InvalidCall
from opyard._core.spec import Spec
from opyard_service.ir.strides import Strided


class Summed(NamedTuple):
    """Cut every axis that has this label at the same places, and the partial results add up."""

    label: int = 0


MIXED = None
"""An axis that cannot be cut. An axis that is broadcast is one: every piece needs all of it."""

AxisMapping: TypeAlias = int | Summed | None
"""What becomes of an input's axis. An integer is the output axis that it is kept as."""


@dataclass(frozen=True)
class AxisRule:
    """Cut every input axis that is kept as output axis `k`, and the results join along `k`.

    Where the two lengths differ, as in a reshape, a cut must fall between rows of both.
    """

    inputs: tuple[tuple[AxisMapping, ...], ...]
    """For each input, the mapping of each axis. An absent input has none."""
    sized_by: str | None = None
    """The attribute that lists the output's lengths, and so must change with a cut."""
    linear: tuple[tuple[int, ...], ...] = ()
    """Groups of inputs in which the op is linear while the others stay fixed."""
    combined_by: str | None = None
    """If its mixed axes may be cut after all: the elementwise op that combines the results."""

    def having(self, mapping: AxisMapping) -> list[tuple[int, int]]:
        """The positions of the inputs that have an axis with this mapping, each with that axis."""
        axes = (
            (at, *each) for at, mappings in enumerate(self.inputs) for each in enumerate(mappings)
        )
        return [(at, axis) for at, axis, its in axes if its == mapping]


def broadcast_mappings(spec: Spec | None, shape: tuple[int, ...]) -> tuple[AxisMapping, ...]:
    """The mappings of an input that NumPy broadcasts to `shape`."""
    if spec is None:
        return ()
    axes = enumerate(spec.shape, len(shape) - spec.ndim)
    return tuple(axis if length == shape[axis] else MIXED for axis, length in axes)


def all_but(spec: Spec, *mixed: int) -> tuple[AxisMapping, ...]:
    """Every axis stays where it is, and only those named cannot be cut."""
    named = {axis % spec.ndim for axis in mixed}
    return tuple(MIXED if axis in named else axis for axis in range(spec.ndim))


class Fault(NamedTuple):
    """An error in the data, which generated code reports through its status word."""

    when: str
    error: type[InvalidCall]
    message: str


@dataclass(frozen=True)
class Map:
    """Each output element is a C expression of the input elements `{0}`, `{1}`, and so on.

    `{f}` is the suffix of a math function, and `{bits}` is the width of the op's dtype.
    """

    code: str | tuple[str, ...]
    """A call with complex numbers has a tuple, with the code for each part of the result. There the
    parts of a complex input are `{0.real}` and `{0.imag}`."""
    costly: bool = False
    """Too slow to compute again for each element that it is broadcast to."""
    fault: Fault | None = None
    helpers: str = ""
    """`INLINE` functions for the code to call, in what C and CUDA C++ share. One that serves both
    floats is written in the type `{real}`, and has a name that ends in `{f}`."""
    counts: bool = False
    """The result is a vector, and each element's index follows the inputs as one more argument."""


def each_part(code: str) -> tuple[str, str]:
    """Code that treats both parts of complex numbers alike, where `{0.part}` stands for either."""
    return code.replace(".part}", ".real}"), code.replace(".part}", ".imag}")


@dataclass(frozen=True)
class Reduce:
    """These axes, in order, are folded by sum, prod, max, min, argmax, argmin, any or all."""

    kind: str
    axes: tuple[int, ...]


@dataclass(frozen=True)
class Scan:
    """The running sum or prod along an axis."""

    kind: str
    axis: int


@dataclass(frozen=True)
class Gather:
    """The first input is indexed along each of `axes` by one of those that follow it."""

    axes: tuple[int, ...]
    out_of_bounds: str
    """The error's message, with `{length}` for that of the axis."""


@dataclass(frozen=True)
class Update:
    """The last input, broadcast, replaces this part of the first, which is contiguous. The part
    moves along each of `axes` by one of the integers between those two inputs."""

    part: Strided
    axes: tuple[int, ...] = ()
    out_of_bounds: str = ""


LoopRule: TypeAlias = Map | Reduce | Scan | Gather | Update
Code: TypeAlias = Mapping[str, str | tuple[str, ...]]
"""Scalar code by the dtype kinds that it is for, as in `{"iu": ..., "f": ...}`."""


def takes_complex(rule: LoopRule | None) -> bool:
    """Loops hold a complex number as its two parts, which sums and moves treat one by one."""
    if isinstance(rule, Reduce | Scan):
        return rule.kind == "sum"
    return not isinstance(rule, Map) or isinstance(rule.code, tuple)
