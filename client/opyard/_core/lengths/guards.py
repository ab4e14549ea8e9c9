"""What code has assumed of its symbolic lengths, by comparing them."""

import contextlib
import math
from collections.abc import Collection, Iterator, Mapping
from contextvars import ContextVar
from typing import NamedTuple, Self

from opyard._core.lengths.polynomials import (
    ANY,
    Atom,
    Binding,
    Interval,
    LengthSymbol,
    Polynomial,
    bounds_of,
    of_atom,
)

SUPPOSED = 720_720 * 512
"""The hint of a symbol with no value. Every number up to 16 divides it."""


class Guard(NamedTuple):
    """A polynomial lies within `bounds`, and has none of the `excluded` values."""

    polynomial: Polynomial
    bounds: Interval = ANY
    excluded: frozenset[int] = frozenset()

    def holds(self, binding: Binding) -> bool:
        try:
            value = binding[self.polynomial]
        except (ArithmeticError, ValueError):  # as by zero, which another guard excludes
            return False
        return self.bounds.low <= value <= self.bounds.high and value not in self.excluded

    def __str__(self) -> str:
        (low, high), x = self.bounds, self.polynomial
        if low == high:
            return f"{x} == {low}"
        ends = [f"{x} >= {low}"] * (low > -math.inf) + [f"{x} <= {high}"] * (high < math.inf)
        return " and ".join([*ends, *(f"{x} != {n}" for n in sorted(self.excluded))])


class Guards:
    """Answers comparisons from its hints, and records each answer that it could not prove. What
    was made under it is right for every binding that passes its guards.

    A **supposed** symbol has no value, as when specs are inferred past a mask. It counts as at
    least 2, and as equal to any other length that it might equal. Nothing is recorded of it, so
    what was made from one must never run.
    """

    def __init__(self, hints: Mapping[LengthSymbol, int] | None = None) -> None:
        self.hints = Binding(hints or {})
        self._guards: dict[Polynomial, Guard] = {}
        self.supposed: dict[LengthSymbol, int | None] = {}
        """Each with the value that it usually has, if there is one."""
        self.doubts = 0
        """Goes up whenever an answer came from the hint of a supposed symbol."""

    def __iter__(self) -> Iterator[Guard]:
        return iter(list(self._guards.values()))

    def with_hints(self, hints: Binding) -> Self:
        """A copy, for values that pass these guards. Those of other symbols are left out."""
        copy = type(self)()
        copy.hints.update({x: n for x, n in hints.items() if isinstance(x, LengthSymbol)})
        copy._guards = {x: each for x, each in self._guards.items() if x.symbols <= hints.keys()}
        return copy

    def admit(self, binding: Binding) -> bool:
        """Whether it passes all the guards on the symbols that it has."""
        known = binding.keys()
        for guard in self._guards.values():
            if guard.polynomial.symbols <= known and not guard.holds(binding):
                return False
        return True

    @contextlib.contextmanager
    def recording(self) -> Iterator[Self]:
        token = GUARDS.set(self)
        try:
            yield self
        finally:
            GUARDS.reset(token)

    def suppose(self, usual: int | None = None) -> LengthSymbol:
        symbol = LengthSymbol(f"?{len(self.supposed)}", Interval(2), from_data=True)
        self.hints[symbol], self.supposed[symbol] = SUPPOSED, usual
        return symbol

    def supposes(self, symbols: Collection[LengthSymbol]) -> bool:
        return bool(self.supposed) and not self.supposed.keys().isdisjoint(symbols)

    def bounds(self, x: Polynomial) -> Interval:
        """All that is proved."""
        primitive, factor, offset = x.primitive
        low, high = self._known(primitive).bounds.times(Interval(factor, factor))
        return Interval(low + offset, high + offset)

    def is_natural(self, x: Polynomial) -> bool:
        """Whether `x >= 0`."""
        low, high = self.bounds(x)
        if low >= 0 or high < 0:
            return low >= 0
        primitive, factor, offset = x.primitive
        # x is natural on one side of this value of the primitive, and at the value itself.
        edge = -(offset // factor) if factor > 0 else offset // -factor
        answer: bool = self.hints[x] >= 0
        if answer:
            self._record(primitive, Interval(edge) if factor > 0 else Interval(high=edge))
        else:
            self._record(primitive, Interval(high=edge - 1) if factor > 0 else Interval(edge + 1))
        return answer

    def is_zero(self, x: Polynomial, *, is_likely: bool) -> bool:
        """`is_likely` is the answer for a supposed symbol, unless the hints say that it is."""
        primitive, factor, offset = x.primitive
        root, rest = divmod(-offset, factor)
        _, (low, high), excluded = self._known(primitive)
        if rest or root in excluded or not low <= root <= high:
            return False
        if low == high or self.supposes(x.symbols):
            return low == high or is_likely or self.hints[x] == 0
        if self.hints[x] == 0:
            self._record(primitive, Interval(root, root))
            return True
        if root in (low, high):
            self._record(primitive, Interval(low + 1) if root == low else Interval(high=high - 1))
        else:
            self._record(primitive, ANY, root)
        return False

    def fix(self, x: Polynomial) -> int:
        """Its value, which every later call must then share."""
        primitive = x.primitive[0]
        self._record(primitive, Interval(self.hints[primitive], self.hints[primitive]))
        value: int = self.hints[x]
        return value

    def fixes(self, symbol: LengthSymbol) -> bool:
        low, high = self._of_atom(symbol)
        return low == high

    def _known(self, primitive: Polynomial) -> Guard:
        guard = self._guards.get(primitive) or Guard(primitive)
        return guard._replace(bounds=guard.bounds.within(bounds_of(primitive, self._of_atom)))

    def _of_atom(self, atom: Atom) -> Interval:
        guard = self._guards.get(of_atom(atom))  # type: ignore[arg-type]
        return atom.bounds.within(guard.bounds) if guard else atom.bounds

    def _record(self, primitive: Polynomial, bounds: Interval, *excluded: int) -> None:
        if self.supposes(primitive.symbols):
            self.doubts += 1
            return
        old = self._guards.get(primitive) or Guard(primitive)
        low, high = bounds = bounds.within(old.bounds)
        others = frozenset(n for n in (*old.excluded, *excluded) if low <= n <= high)
        self._guards[primitive] = Guard(primitive, bounds, others)


GUARDS: ContextVar[Guards] = ContextVar("guards")
"""Those being recorded. With none, a length cannot be compared, so a plan that runs can never use
its hints in place of the call's own lengths."""
