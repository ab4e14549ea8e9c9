"""What `is` has said of the caller's arrays, which one call may pass twice and another not."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

Getter: TypeAlias = Callable[[Sequence[Any]], Any]
"""Gives an array, from the leaves of a call."""


class Identities:
    def __init__(self) -> None:
        self._positions: dict[int, int] = {}
        self._ids: dict[int, int] = {}
        """These two are by the id of a stand-in. They keep no leaf alive."""
        self.answers: list[tuple[Getter, Getter, bool]] = []

    def note_inputs(self, stand_ins: dict[int, Any], leaves: Sequence[Any]) -> None:
        """`stand_ins` is by the position of the leaf."""
        self._positions = {id(x): at for at, x in stand_ins.items()}
        self._ids = {id(x): id(leaves[at]) for at, x in stand_ins.items()}

    def is_input(self, array: Any) -> bool:
        return id(array) in self._positions

    def are_same(self, a: Any, b: Any) -> bool:
        """Each is an input, or comes from outside the function."""
        answer = self._ids.get(id(a), id(a)) == self._ids.get(id(b), id(b))
        self.answers.append((self._getter(a), self._getter(b), answer))
        return answer

    def _getter(self, array: Any) -> Getter:
        at = self._positions.get(id(array))
        return (lambda _: array) if at is None else operator.itemgetter(at)
