"""Which of the places that a function reads outside itself are inputs of its traces.

Each is a constant at first. Once it has had a second number or array, its value is one more
argument of each call, and so needs no new trace.
"""

import collections
import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from opyard._array.symbol import Symbol
from opyard._core.cache import Cache
from opyard._core.dtypes import NDArray
from opyard._core.errors import InvalidType
from opyard._tracing.frontend.state.guards import Change
from opyard._tracing.frontend.state.places import Items, Place, Whole
from opyard._tracing.keys import key_of
from opyard._tracing.trees import flatten

_SMALL_BYTES = 2**16
"""An input travels with each call. A larger NumPy array becomes one only at its third value, since
its second may be a model's weights, loaded once."""
_MOST_REMEMBERED = 4096
_MOST_WRITTEN = 200


class InputsChanged(Exception):
    """So the call has other leaves."""


class Inputs:
    def __init__(self, *caches: Cache[Any, Any]) -> None:
        self.places: tuple[Place, ...] = ()
        self._caches = caches
        """Those that a change empties."""
        self._written: set[Place] = set()
        """The NumPy arrays that the function writes to, which must be inputs."""
        self._needed_by_python: set[Place] = set()
        self._changes: collections.Counter[int] = collections.Counter()

    def _become(self, places: Sequence[Place]) -> None:
        self.places = tuple(dict.fromkeys(places))
        self._written &= set(self.places)
        for each in self._caches:
            each.clear()

    def note(self, changes: Sequence[Change], used: Collection[Place]) -> None:
        """Of a trace, which read the `used` ones of the inputs. Raises if there are new ones."""
        if len(self._changes) > _MOST_REMEMBERED:
            self._changes.clear()
        self._changes.update(hash(change.place) for change in changes)
        new = [each.place for each in changes if self._suits(each.place, each.new)]
        replaced = {
            Whole(x) for each in changes if each.old is not each.new for x in _leaves(each.old)
        }
        if new:
            self._become([*(x for x in self.places if x in used and x not in replaced), *new])
            raise InputsChanged

    def _suits(self, place: Place, value: Any) -> bool:
        if type(place) is Items or place in self._needed_by_python or place in self.places:
            return False
        leaves = _leaves(value)
        sent = sum(each.nbytes for each in leaves if isinstance(each, np.ndarray))
        is_worth_it = sent <= _SMALL_BYTES or self._changes[hash(place)] > 1
        return is_worth_it and _are_fit(leaves) and any(map(_is_numeric, leaves))

    def add_written(self, array: NDArray) -> None:
        if len(self._written) >= _MOST_WRITTEN:
            raise InvalidType(
                f"A jit function can write to at most {_MOST_WRITTEN} NumPy arrays from outside. "
                "Put them on the server, or pass them as arguments."
            )
        self._become([*self.places, Whole(array)])
        self._written.add(Whole(array))

    def drop_unfit(self) -> None:
        self._become([place for place in self.places if _are_fit(_leaves(place.get()))])

    @property
    def has_optional(self) -> bool:
        return len(self.places) > len(self._written)

    @contextlib.contextmanager
    def without_optional(self) -> Iterator[None]:
        """For good, unless the block fails too."""
        places, needed = self.places, self._needed_by_python
        self._needed_by_python = needed | set(places)
        self._become(list(self._written))
        try:
            yield
        except Exception:
            self._needed_by_python = needed
            self._become(places)
            raise


def _leaves(value: Any) -> list[Any]:
    leaves: list[Any] = []
    flatten(value, leaves)
    return leaves


def _are_fit(leaves: Sequence[Any]) -> bool:
    return None not in map(key_of, leaves)


def _is_numeric(leaf: Any) -> bool:
    is_array = isinstance(leaf, Symbol | np.ndarray | np.generic)
    return type(leaf) in (int, float, complex) or (is_array and leaf.dtype.kind not in "OSUMm")
