"""How a tensor lies on some workers: split, broadcast, or as partial sums."""

import itertools
import re
import reprlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy.lib.array_utils import normalize_axis_index

from opyard._core.errors import InvalidAxis, InvalidValue
from opyard._core.spec import Shape

CLUSTER = "cluster"
"""The device of sharded arrays."""

_SPELLING = re.compile(r"(?P<kind>[BP])|S(?:\((?P<axis>-?[0-9]{1,2})\)|(?P<bare>[0-9]{1,2}))")


class Sbp(NamedTuple):
    kind: str
    axis: int = 0
    by: str = "add"
    """The elementwise op that combines partials. Only sums ever leave a plan."""
    wide: bool = False
    """Partials of a narrower float are held in float64."""

    def __str__(self) -> str:
        if self.kind == "S":
            return f"S({self.axis})"
        return self.kind if self.by == "add" else f"P({self.by})"

    def cut(self, whole: Any, count: int) -> list[Any]:
        """Each worker's shard, as a view of an array of any kind."""
        if self.kind != "S":
            return [whole] * count
        before = [slice(None)] * self.axis
        return [whole[*before, s.start : s.stop] for s in spans(whole.shape[self.axis], count)]

    def shapes(self, shape: Shape, count: int) -> list[Shape]:
        if self.kind != "S":
            return [shape] * count
        before, after = shape[: self.axis], shape[self.axis + 1 :]
        return [(*before, len(span), *after) for span in spans(shape[self.axis], count)]


BROADCAST, PARTIAL = Sbp("B"), Sbp("P")


class Sharding(NamedTuple):
    sbp: Sbp
    placement: tuple[int, ...]
    """The ids of its workers, in the order of their shards."""

    def __str__(self) -> str:
        return f"{self.sbp} on {list(self.placement)}"


def split(axis: int) -> Sbp:
    return Sbp("S", axis)


def spans(length: int, count: int) -> list[range]:
    """The first workers have one row more, if the rows do not divide evenly."""
    rows, extra = divmod(length, count)
    starts = [at * rows + min(at, extra) for at in range(count + 1)]
    return list(itertools.starmap(range, itertools.pairwise(starts)))


def parse_sbp(text: object, ndim: int) -> Sbp:
    match = isinstance(text, str) and _SPELLING.fullmatch(text.replace(" ", "").upper())
    if not match:
        raise InvalidValue(f"sbp is 'S(axis)', 'B' or 'P', not {reprlib.repr(text)}.")
    if match["kind"]:
        return Sbp(match["kind"])
    if not -ndim <= (axis := int(match["axis"] or match["bare"])) < ndim:
        raise InvalidAxis(f"{text} cannot split an array of {ndim} axes.")
    return split(normalize_axis_index(axis, ndim))


def checked_placement(placement: Sequence[int]) -> tuple[int, ...]:
    is_list = isinstance(placement, list | tuple | range) and len(placement) > 0
    if not (is_list and all(type(each) is int for each in placement)):
        raise InvalidValue(f"placement lists some workers' ids, not {reprlib.repr(placement)}.")
    if len(set(placement)) < len(placement):
        raise InvalidValue(f"The placement {reprlib.repr(placement)} names a worker twice.")
    return tuple(placement)
