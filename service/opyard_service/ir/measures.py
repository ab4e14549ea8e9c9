"""Integers that decide a shape and that depend on data, such as the count of a mask.

Each becomes a symbol, which a `measure` node binds while the plan runs. Planning needs a hint for
it. So the first time, it stops there, and the part of the program that computes the integer is run.
"""

import collections
from collections.abc import Mapping, Sequence

import numpy as np

from opyard._core.dtypes import NDArray, kind_of
from opyard._core.errors import InvalidValue, LimitExceeded
from opyard._core.lengths import GUARDS, LengthSymbol, symbolic
from opyard._core.spec import Spec
from opyard_service.ir.program import Fragment

MAX_MEASURES = 256


class DependsOnData(InvalidValue):
    """Specs alone do not give the shapes. The builder then inlines the op that it was adding."""


class Unmeasured(Exception):
    """Planning needs the elements of the fragment's output, and would give them these names."""

    def __init__(self, made: Fragment, names: Sequence[str], reader: str) -> None:
        self.made, self.names, self.reader = made, names, reader


class Measures:
    """Those of one planning. A name means the same in every plan of a graph."""

    def __init__(self, known: Mapping[str, int] | None = None, *, fixes: bool = False) -> None:
        """With nothing `known`, each is supposed. With `fixes`, each is a plain int, and the plan
        is only for calls that are known to have that value."""
        self._known, self._fixes = known, fixes
        self._counts = collections.Counter[str]()
        self.symbols: dict[str, LengthSymbol] = {}

    @property
    def supposes(self) -> bool:
        return self._known is None

    @property
    def has_nodes(self) -> bool:
        return not (self.supposes or self._fixes)

    def names(self, base: str, count: int) -> list[str]:
        """For the elements of one more value."""
        if self._counts.total() == MAX_MEASURES:
            raise LimitExceeded(f"A graph has at most {MAX_MEASURES} shapes that depend on data.")
        self._counts[base] += 1
        name = f"{base}#{self._counts[base]}"
        return [name] if count == 1 else [f"{name}[{at}]" for at in range(count)]

    def integers(self, names: Sequence[str]) -> list[int] | None:
        """None if they have no hints."""
        if self._known is None or not all(name in self._known for name in names):
            return None
        made = {name: LengthSymbol(name, from_data=True) for name in names}
        self.symbols |= made
        GUARDS.get().hints.update({symbol: self._known[name] for name, symbol in made.items()})
        integers = map(symbolic, made.values())
        return list(map(int, integers) if self._fixes else integers)


def as_integers(array: NDArray) -> list[int]:
    """What a measured array gives its symbols. A float gives its bits."""
    bits = array.astype(np.float64).view(np.int64) if kind_of(array.dtype) == "f" else array
    return list(map(int, bits.ravel().tolist()))


def as_fixed(integers: Sequence[int], spec: Spec) -> NDArray:
    """The reverse, for floats and bools, which cannot stay symbolic."""
    bits = np.array(list(map(int, integers)), np.int64).reshape(spec.shape)
    return (bits.view(np.float64) if kind_of(spec.dtype) == "f" else bits).astype(spec.dtype)
