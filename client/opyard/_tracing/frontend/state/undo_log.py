"""What a function has stored, so that a loop's step or a branch can be tried and then undone."""

import collections
import contextlib
import itertools
import operator
import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opyard._array.symbol import CLOCK, Symbol
from opyard._core.dtypes import PYTHON_NUMBERS
from opyard._tracing.frontend.state.places import Items, Place
from opyard._tracing.frontend.state.values import Refusal
from opyard._tracing.lines import users_line

OUTSIDE = -2
"""The birth of an object that the function did not make."""
COPIED = -3
"""That of a container that a library was given in place of one with traced items."""
GIVEN = -1
"""That of a container that stands for one in the call's arguments."""

IMMUTABLE = frozenset({*PYTHON_NUMBERS, bool, str, bytes, type(None), slice, range, type(...)})
_SHARED = (type, types.ModuleType, np.generic, np.dtype, np.ufunc, types.BuiltinFunctionType)


@dataclass
class Attempt:
    """The whole function, or one try at a loop's step or a branch."""

    began: int = field(default_factory=CLOCK.__next__)
    before: dict[Place, Any] = field(default_factory=dict)
    """For each place that it has stored to, and that is older than it."""
    after: dict[Place, Any] = field(default_factory=dict)
    """Those of them that it changed, as it left them."""
    assigned: set[Place] = field(default_factory=set)
    """Those outside the function that it has assigned to. One that happens to have had that value
    has changed too, since a later call may find another there."""
    is_branch: bool = False
    tables: Any = None
    """Of a counted loop's step, what gives it the numbers of a seeded generator."""
    lines: dict[Place, str] = field(default_factory=dict)
    """Where it first stored to each."""


class UndoLog:
    def __init__(self) -> None:
        self._births: dict[int, tuple[object, int]] = {}
        self._attempts = [Attempt()]

    @property
    def outermost(self) -> Attempt:
        return self._attempts[0]

    @property
    def innermost(self) -> Attempt:
        return self._attempts[-1]

    @property
    def depth(self) -> int:
        """How many loops and branches are being tried."""
        return len(self._attempts) - 1

    @property
    def is_conditional(self) -> bool:
        """Whether a call may well not come here."""
        return any(attempt.is_branch for attempt in self._attempts)

    def birth(self, value: object) -> int:
        if isinstance(value, Symbol):
            return value._born
        known = self._births.get(id(value))
        return OUTSIDE if known is None else known[1]

    def is_old(self, value: object) -> bool:
        """Whether it was there before the innermost attempt."""
        return self.birth(value) < self._attempts[-1].began

    def note_birth(self, value: object, when: int | None = None) -> None:
        """The first note of an object counts."""
        if id(value) not in self._births:
            self._births[id(value)] = value, next(CLOCK) if when is None else when

    def close(self) -> None:
        """Functions that share cells make cycles, which would keep arrays until a collection."""
        for value, born in self._births.values():
            if type(value) is types.CellType and born >= 0:
                del value.cell_contents
        self._births.clear()

    def backdate(self, value: object, attempt: Attempt) -> None:
        """As if it had been there before the attempt."""
        self._births[id(value)] = value, attempt.began - 1

    def made(self, value: Any) -> Any:
        """For what native code gave. Whatever in it has not been seen before is new."""
        pending = [value]
        while pending:
            each = pending.pop()
            if type(each) in IMMUTABLE or isinstance(each, (Symbol, *_SHARED)):
                continue
            if id(each) not in self._births:
                self.note_birth(each)
                pending += parts_of(each)
        return value

    def store(self, place: Place, value: Any) -> None:
        self.note(place)
        place.set(value)
        if type(place) is not Items and self.birth(place.holder) == OUTSIDE:
            self._attempts[-1].assigned.add(place)

    def note(self, place: Place) -> None:
        """It is about to change."""
        if self.birth(place.holder) == COPIED:
            raise Refusal(
                "This changes a list or a dict that came back from a library, which was given a "
                "copy. Reach it by its own name or index."
            )
        attempt = self._attempts[-1]
        if place not in attempt.before and self.is_old(place.holder):
            attempt.before[place], attempt.lines[place] = place.get(), users_line()

    def has_changed(self, place: Place) -> bool:
        return any(place in attempt.before for attempt in self._attempts)

    def original(self, place: Place) -> Any:
        """Its value before the function ran."""
        found = (attempt.before[place] for attempt in self._attempts if place in attempt.before)
        return next(found) if self.has_changed(place) else place.get()

    @contextlib.contextmanager
    def trying(self, attempt: Attempt) -> Iterator[None]:
        """Every store is undone at the end. Trying it again makes those stores again."""
        self._attempts.append(attempt)
        for place, value in attempt.after.items():
            place.set(value)
        try:
            yield
        finally:
            undo(self._attempts.pop())


def undo(attempt: Attempt) -> None:
    attempt.after = {place: place.get() for place in changed_by(attempt)}
    for place in reversed(changed_by(attempt)):
        place.set(attempt.before[place])


def changed_by(attempt: Attempt) -> list[Place]:
    """Of the places that it has stored to, those that it has not left as they were."""

    def is_unchanged(place: Place) -> bool:
        old, new = attempt.before[place], place.get()
        if not isinstance(place, Items):
            return old is new and place not in attempt.assigned
        return len(old) == len(new) and all(map(operator.is_, old, new))

    return list(itertools.filterfalse(is_unchanged, attempt.before))


def parts_of(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, tuple | list | set | frozenset | collections.deque):
        return list(value)
    return [] if callable(value) else list(getattr(value, "__dict__", {}).values())
