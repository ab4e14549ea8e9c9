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

    def values(self, binder: Binder) -> "array.array[int]":
        """Of all the lengths, by their numbers."""
        return binder.once(self, Linker._evaluated, binder)

    def _evaluated(self, binder: Binder) -> "array.array[int]":
        return array.array("q", self._formulas(binder.values))


class Words:
    """Of ints, functions and lengths."""

    def __init__(self, words: Sequence[Any], linker: Linker) -> None:
        self.linker = linker
        self.open = np.flatnonzero([type(each) is Length for each in words])
        numbered = (linker.number(x) if type(x) is Length else x for x in words)
        self.unbound = np.array([0 if type(x) is Function else x for x in numbered], np.int64)
        """Each length is there as its number."""
        for at, each in enumerate(words):
            if type(each) is Function:
                linker.refer(self.unbound, at, each)

    def bound(self, binder: Binder) -> NDArray:
        """A copy, with the values of the lengths."""
        words = self.unbound.copy()
        if self.open.size:
            words[self.open] = np.take(self.linker.values(binder), words[self.open])
        return words
