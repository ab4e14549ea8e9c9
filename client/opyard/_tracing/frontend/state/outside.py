"""What a function reads from outside. Each place is a guard, or an input once it has changed."""

import array
import contextlib
from typing import Any

import numpy as np

from opyard._core.dlpack import imported, is_foreign
from opyard._core.dtypes import NDArray
from opyard._core.errors import Error
from opyard._tracing.frontend.state.guards import Guards, Snapshot, outline
from opyard._tracing.frontend.state.identities import Identities
from opyard._tracing.frontend.state.places import Element, Entry, Items, Pickled, Place
from opyard._tracing.frontend.state.runs import expanded
from opyard._tracing.frontend.state.undo_log import IMMUTABLE, OUTSIDE, UndoLog


class Outside:
    def __init__(self, undo_log: UndoLog) -> None:
        self._undo_log = undo_log
        self.stand_ins: dict[Place, Any] = {}
        """What the trace sees in each place that is an input."""
        self.used: set[Place] = set()
        """Those of them that it has read."""
        self._seen: dict[Place, Any] = {}
        self.with_runs: dict[int, list[Any]] = {}
        """By id, the lists that have held a run."""
        self.identities = Identities()
        self.snapshots: dict[int, Snapshot] = {}

    def has(self, value: object) -> bool:
        return self._undo_log.birth(value) == OUTSIDE

    def read(self, place: Place) -> Any:
        if not self.has(place.holder) or self._undo_log.has_changed(place):
            return place.get()
        if isinstance(place, Items):
            return tuple(self.items_and_runs(place.holder))
        return self._original(place, place.get())

    def read_as_it_is(self, place: Place) -> Any:
        """For native code, which will not see a stand-in."""
        if self.has(place.holder) and not self._undo_log.has_changed(place):
            self.require_unchanged(place)
        return self.adopted(place.get())

    def require_unchanged(self, place: Place) -> None:
        self._seen.setdefault(place, place.get())

    def _original(self, place: Place, value: Any) -> Any:
        if place in self.stand_ins:
            self.used.add(place)
            return self.stand_ins[place]
        self._seen.setdefault(place, value)
        return self.adopted(value)

    def adopted(self, value: Any) -> Any:
        """So that it is not taken for a new object, when native code gives it back."""
        if type(value) not in IMMUTABLE and self.has(value):
            self._undo_log.note_birth(value, OUTSIDE)
            is_array = hasattr(type(value), "__array__") or isinstance(
                value, array.array | bytearray
            )
            if is_array and not isinstance(value, np.ndarray | np.generic):
                self._read_foreign(value)
        return value

    def _read_foreign(self, value: Any) -> None:
        """Another library's array, such as a tensor or a data frame."""
        if is_foreign(value) and id(value) not in self.snapshots:
            with contextlib.suppress(Error):  # which an op raises, if it is ever given the array
                self.snapshots[id(value)] = Snapshot(imported(value))
        elif not is_foreign(value) and Pickled(value) not in self._seen:
            self.require_unchanged(Pickled(value))

    def items(self, container: Any) -> list[Any]:
        """Of a list, a set or a deque, or the values of a dict."""
        found = self.items_and_runs(container)
        return expanded(found) if id(container) in self.with_runs else found

    def items_and_runs(self, container: Any) -> list[Any]:
        if not self.has(container):
            return list(container.values() if isinstance(container, dict) else container)
        self.read_outline(container)
        if isinstance(container, dict):
            return [self.read(Entry(container, key)) for key in container]
        if not isinstance(container, list):
            return list(map(self.adopted, container))
        before = self._undo_log.original(Items(container))
        return [
            self._original(Element(container, at), x) if at < len(before) and x is before[at] else x
            for at, x in enumerate(container)
        ]

    def element(self, items: list[Any], at: int) -> Any:
        if not self.has(items):
            return items[at]
        if self._undo_log.has_changed(Items(items)):
            return self.items_and_runs(items)[at]
        self.read_outline(items)
        return self._original(Element(items, range(len(items))[at]), items[at])

    def read_outline(self, container: Any) -> None:
        """The function depends on a list's length, or on a dict's keys."""
        if self.has(container):
            self._seen[Items(container)] = None  # for `guards` to fill in

    def has_read(self, container: Any) -> bool:
        return Items(container) in self._seen

    def read_elements(self, elements: NDArray) -> None:
        if id(elements) not in self.snapshots and self.has(elements):
            self.snapshots[id(elements)] = Snapshot(self.adopted(elements))

    def guards(self) -> Guards:
        """Once the function's stores have been undone."""
        outlines = {place: outline(place.holder) for place in self._seen if type(place) is Items}
        return Guards(self._seen | outlines, list(self.snapshots.values()))
