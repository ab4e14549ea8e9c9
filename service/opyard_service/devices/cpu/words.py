"""The integers that native code is given: sizes, and the addresses of other native code."""

import _ctypes
import array
import ctypes
import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opyard._core.dtypes import NDArray
from opyard._core.lengths import Formulas, Length, formulas
from opyard_service.devices.cpu.toolchain import Toolchain
from opyard_service.devices.queue.call_context import CallContext
from opyard_service.ir.binding import Binder


class Function(NamedTuple):
    """A word that is the address of a function."""

    source: str
    name: str


class Linker:
    """What several lists of words share. Their sources compile side by side, and stay loaded for as
    long as it lives. Their lengths have much in common, and are evaluated together."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, tuple[int, Any]] = {}
        self._unlinked: list[tuple[NDArray, int, Function]] = []
        self._libraries: dict[str, ctypes.CDLL] = {}

    def number(self, length: Length) -> int:
        """Its place among the values. All are numbered before any is bound."""
        return self._numbers.setdefault(length.polynomial, (len(self._numbers), length))[0]

    def refer(self, words: NDArray, at: int, function: Function) -> None:
        self._unlinked.append((words, at, function))

    def link(self, toolchain: Toolchain, context: CallContext) -> None:
        self._libraries = toolchain.load((each.source for *_, each in self._unlinked), context)
        for words, at, (source, name) in self._unlinked:
            # A ctypes function refers to itself, and would keep its library until a collection.
            words[at] = _ctypes.dlsym(self._libraries[source]._handle, name)
        self._unlinked.clear()

    @functools.cached_property
    def _formulas(self) -> Formulas:
        return formulas(length for _, length in self._numbers.values())

    def values(self, binder: Binder) -> NDArray:
        return np.frombuffer(array.array("q", self._formulas(binder.values)), np.int64)


class Words:
    """Of ints, functions and lengths. The last are filled in for each binding."""

    def __init__(self, words: Sequence[Any], linker: Linker) -> None:
        self._linker = linker
        self._words = np.array([0 if type(x) in (Length, Function) else x for x in words], np.int64)
        symbolic = {at: x for at, x in enumerate(words) if type(x) is Length}
        self._places = np.array(list(symbolic), np.intp)
        self._choices = np.array(list(map(linker.number, symbolic.values())), np.intp)
        for at, each in enumerate(words):
            if type(each) is Function:
                linker.refer(self._words, at, each)

    def bind(self, binder: Binder) -> NDArray:
        """Not to be written to."""
        if not self._places.size:
            return self._words
        words = self._words.copy()
        words[self._places] = binder.once(self._linker, Linker.values, binder)[self._choices]
        return words
