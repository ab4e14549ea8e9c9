"""What a trace read from outside its function, which must be unchanged for it to serve a call."""

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from opyard._core.dtypes import NDArray
from opyard._tracing.frontend.state.places import Absent, Items, Place, Whole
from opyard._tracing.frontend.state.undo_log import IMMUTABLE
from opyard._tracing.instances import reference

_HELD = (dict, list, set, tuple, np.generic, np.dtype, Absent)
"""These take no weak reference."""


class Snapshot:
    """Of a NumPy array's elements."""

    def __init__(self, array: NDArray) -> None:
        self.array, self._form = array, _form(array)
        self._bytes = None if _is_frozen(array) else bytearray(_memory(array))

    @property
    def nbytes(self) -> int:
        return len(self._bytes or ())

    def holds(self) -> bool:
        if _form(self.array) != self._form:
            return False
        return self._bytes is None or self._bytes == _memory(self.array)

    def restore(self) -> None:
        assert self._bytes is not None
        ordered = self.array.T if self.array.flags.f_contiguous else self.array
        ordered[...] = np.frombuffer(self._bytes, ordered.dtype).reshape(ordered.shape)


class Change(NamedTuple):
    place: Place
    old: Any
    new: Any

    @property
    def may_recur(self) -> bool:
        """Whether the old value may well come back, as that of a flag does."""
        return type(self.place) is not Items and (type(self.old) in IMMUTABLE or callable(self.old))


class Guards:
    def __init__(self, seen: Mapping[Place, Any], snapshots: list[Snapshot]) -> None:
        """For `Items`, `seen` has a list's length, or the items of any other container."""
        self._outlines = [(x, value) for x, value in seen.items() if isinstance(x, Items)]
        self._places = [place for place in seen if not isinstance(place, Items)]
        self._getters = [place.getter() for place in self._places]
        self._expected = [_recalling(seen[place]) for place in self._places]
        self.snapshots = snapshots
        self.holders = {id(place.holder) for place in seen}

    def hold(self) -> bool:
        now, then = map(operator.call, self._getters), map(operator.call, self._expected)
        if not (self._outlines or self.snapshots) and all(map(operator.is_, now, then)):
            return True
        return next(self.changes(), None) is None

    def changes(self) -> Iterator[Change]:
        now, then = map(operator.call, self._getters), map(operator.call, self._expected)
        for at in itertools.compress(itertools.count(), map(operator.is_not, now, then)):
            old, new = self._expected[at](), self._getters[at]()
            if not is_same(old, new):
                yield Change(self._places[at], old, new)
        for place, old in self._outlines:
            if (new := outline(place.holder)) != old:
                yield Change(place, old, new)
        for each in self.snapshots:
            if not each.holds():
                yield Change(Whole(each.array), each.array, each.array)


def outline(container: Any) -> Any:
    """All of a container but the values of a list or a dict, which are places of their own."""
    if isinstance(container, list):
        return len(container)
    return tuple(container if isinstance(container, dict | set) else map(id, container))


def is_same(a: Any, b: Any) -> bool:
    """Whether no program can tell them apart, but by `is`."""
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is tuple:
        return len(a) == len(b) and all(map(is_same, a, b))
    if type(a) is float:
        return a.hex() == b.hex() or (math.isnan(a) and math.isnan(b))
    if isinstance(a, np.generic | complex):
        return np.asarray(a).tobytes() == np.asarray(b).tobytes()
    return type(a) in (int, str, bytes, range) and a == b


def _recalling(value: Any) -> Callable[[], Any]:
    """A guard keeps no object alive that it need not."""
    if type(value) in IMMUTABLE or isinstance(value, _HELD):
        return itertools.repeat(value).__next__
    return reference(value)


def _form(array: NDArray) -> tuple[Any, ...]:
    return array.shape, array.strides, array.dtype, array.flags.writeable


def _is_frozen(array: Any) -> bool:
    while isinstance(array, np.ndarray) and not array.flags.writeable:
        array = array.base
    return array is None or isinstance(array, bytes)


def _memory(array: NDArray) -> Any:
    array = np.asarray(array)
    if array.dtype.hasobject:
        return array.tobytes()
    return (array.T if array.flags.f_contiguous else array).ravel().view(np.uint8).data
