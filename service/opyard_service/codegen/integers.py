"""A plan's sizes, strides and offsets as C expressions."""

import functools
import operator
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from opyard._core.lengths import Guard, Length, LengthSymbol, structure, symbols_in
from opyard._core.lengths.polynomials import Applied, Atom, Polynomial, of_atom
from opyard_service.codegen.nest import Geometry

LARGEST_LITERAL = 8
_INT64 = range(-(2**63), 2**63)
_FUNCTIONS: dict[Any, str] = {
    min: "least({}, {})",
    max: "most({}, {})",
    operator.floordiv: "length_quotient({}, {}, &overflow)",
}


class NeedsPython(Exception):
    """Some part of a plan cannot be written in C."""


class Integers:
    """One that is known when the plan is bound is a **word**, which the function is given. So the
    source serves every shape. One that depends on what C code measures is computed there, at the
    **level** of its last symbol: 0 on entry, and `n` after the function's own `n`th measure."""

    def __init__(self, levels: Sequence[Sequence[LengthSymbol]]) -> None:
        self.words: list[Any] = []
        self._levels = {symbol: at for at, symbols in enumerate(levels) for symbol in symbols}
        self._names: dict[Hashable, str] = {x: f"s{at}" for at, x in enumerate(self._levels)}
        self.declarations: list[str] = []
        """Of the words that have names."""
        self.definitions: list[list[str]] = [[] for _ in levels]
        """By level. They set `overflow` if an int64 cannot hold a result."""
        self._zeros: set[Atom] = set()

    def __call__(self, x: Any) -> str:
        return self._term(structure(x))

    def varies(self, x: Any) -> bool:
        return not self._levels.keys().isdisjoint(symbols_in(x))

    def level(self, x: Any) -> int:
        return max((self._levels.get(each, 0) for each in symbols_in(x)), default=0)

    def append(self, words: Iterable[Any]) -> int:
        """Gives the position of the first."""
        first = len(self.words)
        self.words += words
        return first

    def word(self, x: Any) -> str:
        at = self.append([x])
        self.declarations.append(f"const int64_t w_{at} = words[{at}];")
        return f"w_{at}"

    def leave_out(self, nbytes: int, geometry: Geometry) -> None:
        """For a nest's scratch that will not be used. In it, how Python would have arranged the
        nest counts as 0."""
        atoms = _atoms(structure(nbytes)) - _atoms(structure(geometry))
        self._zeros.update(x for x in atoms if x.function not in _FUNCTIONS)

    def holds(self, guard: Guard) -> list[str]:
        """The conditions of one."""
        value, (low, high) = self._term(guard.polynomial), guard.bounds
        tests: list[tuple[str, Any]] = [("!=", n) for n in guard.excluded]
        tests += [(">=", low)] * (low > _INT64[0]) + [("<=", high)] * (high < _INT64[-1])
        return [f"{value} {test} {self._term(int(bound))}" for test, bound in tests]

    def _term(self, x: int | Polynomial | Atom) -> str:
        if isinstance(x, int):
            if int(x) not in _INT64:  # a range would search for an enum, one by one
                raise NeedsPython
            return str(int(x)) if abs(x) <= LARGEST_LITERAL else self.word(x)
        if x not in self._names:
            self._names[x] = self._named(x)
        return self._names[x]

    def _named(self, x: Polynomial | Atom) -> str:
        whole: Any = x if isinstance(x, Polynomial) else of_atom(x)
        if not self.varies(length := Length(whole)):
            return self.word(length)
        if x in self._zeros:
            return "0"
        value = self._value(x)
        lines = self.definitions[level := self.level(length)]
        lines.append(f"const int64_t n{level}_{len(lines)} = {value};")
        return f"n{level}_{len(lines) - 1}"

    def _value(self, x: Polynomial | Atom) -> str:
        if isinstance(x, Polynomial):
            products = (
                self._folded("length_product({}, {}, &overflow)", [*atoms, *[n] * (n != 1)] or [n])
                for atoms, n in x.terms.items()
            )
            return functools.reduce("length_sum({}, {}, &overflow)".format, products)
        assert isinstance(x, Applied)
        if x.function not in _FUNCTIONS:
            raise NeedsPython
        return self._folded(_FUNCTIONS[x.function], x.args)

    def _folded(self, call: str, args: Iterable[Any]) -> str:
        return functools.reduce(call.format, map(self._term, args))


def _atoms(x: Any) -> set[Applied]:
    """Of polynomials in tuples, with those inside the functions that C has."""
    if not isinstance(x, Polynomial):
        return set().union(*map(_atoms, x)) if isinstance(x, tuple) else set()
    found = {atom for monomial in x.terms for atom in monomial if isinstance(atom, Applied)}
    return found.union(*(_atoms(each.args) for each in found if each.function in _FUNCTIONS))
