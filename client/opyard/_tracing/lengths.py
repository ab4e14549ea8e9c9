"""The symbolic lengths of one trace, and the guards under which it serves other calls."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from opyard._core.lengths import (
    Binding,
    Guard,
    Interval,
    Length,
    LengthSymbol,
    Owner,
    Real,
    is_supposed,
    symbolic,
)
from opyard._core.lengths.polynomials import Applied, Polynomial, applied
from opyard._core.spec import MAX_ELEMENTS
from opyard._tracing.lines import users_line

_ARITHMETIC = frozenset(
    getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
)
_FAILURES = (ArithmeticError, ValueError, TypeError)
_MOST_REALS = 256
"""Each is computed for every new call, so past this many they fix their lengths."""


class Lengths(Owner):
    """A symbol is a length of an argument, an int argument, or a length that depends on data."""

    def __init__(self) -> None:
        super().__init__()
        self.named: dict[str, int] = {}
        """The lengths and the ints of the arguments."""
        self.integers: set[LengthSymbol] = set()
        """Those that are int arguments."""
        self.reals: dict[Applied, None] = {}
        self.derived: dict[Applied, LengthSymbol] = {}
        """The symbols of the ints that are computed from others, such as `math.ceil(n / 3)`."""
        self.fixed_at: str | None = None
        """The user's line that first needed the value of a symbol."""
        self.as_number: Callable[[Any], Any] | None = None
        """Makes a traced number of a length. It is there only while the function is traced."""

    def symbol(self, hint: int, *, is_length: bool) -> LengthSymbol:
        bounds = Interval(2 if is_length else -MAX_ELEMENTS, MAX_ELEMENTS)
        symbol = LengthSymbol(f"n{len(self.named)}", bounds)
        self.hints[symbol], self.named[symbol.name] = hint, symbolic(symbol, self)
        self.integers |= set() if is_length else {symbol}
        return symbol

    def unknown(self) -> int:
        """A new length that depends on data."""
        return symbolic(self.suppose(), self)

    def holds(self, number: Any) -> bool:
        """Whether it is one of this trace's symbolic numbers."""
        return type(number) in (Length, Real) and number.owner is self

    def fix(self, x: Polynomial) -> int:
        self.fixed_at = self.fixed_at or users_line()
        return super().fix(x)

    def fix_all(self) -> None:
        for length in self.named.values():
            int(length)

    def evaluate(self, function: Callable[..., Any], *operands: Any) -> Any:
        """A traced number if a length depends on data, and otherwise a `Real`, for a float."""
        if self.as_number is None:
            return NotImplemented
        are_data = [self.holds(x) and is_supposed(x) for x in operands]
        if any(are_data):
            pairs = zip(operands, are_data, strict=True)
            return function(*(self.as_number(x) if is_data else x for x, is_data in pairs))
        if function not in _ARITHMETIC:
            return NotImplemented
        return self.computed(function, *operands, kinds=(float,))

    def computed(
        self,
        function: Callable[..., Any],
        *operands: Any,
        kinds: Sequence[type] = (float, int, bool),
    ) -> Any:
        """What stands for a pure function of numbers, which the client computes for each call. An
        int is a new symbol, and a bool is a guard. NotImplemented, if it gives none of `kinds`."""
        has_room = len(self.reals) + len(self.derived) < _MOST_REALS
        are_numbers = all(type(x) in (int, float) or self.holds(x) for x in operands)
        if not (has_room and are_numbers and any(map(self.holds, operands))):
            return NotImplemented
        atom = applied(function, tuple(map(_argument, operands)))
        try:
            value = self.hints[atom]
        except _FAILURES:  # which the function may catch, so its lengths must be fixed
            return NotImplemented
        if type(value) not in kinds or (type(value) is int and abs(value) > MAX_ELEMENTS):
            return NotImplemented
        if type(value) is float:
            self.reals[atom] = None
            return Real(atom, self)
        if atom not in self.derived:
            self.derived[atom] = self.symbol(int(value), is_length=False)
        length = self.named[self.derived[atom].name]
        return length if type(value) is int else length != 0

    def conditions(self) -> "Conditions":
        """As they are now. Nothing that is later done with a length changes them."""
        return Conditions(self, self.reals, self.derived)


class Conditions:
    """What a call's lengths must meet for a trace to be right."""

    def __init__(
        self,
        guards: Iterable[Guard],
        reals: Iterable[Applied],
        derived: Mapping[Applied, LengthSymbol],
    ) -> None:
        self._guards, self._reals, self._derived = tuple(guards), tuple(reals), dict(derived)

    def admit(self, binding: Binding) -> bool:
        """It adds the derived symbols to the binding."""
        try:
            for atom, symbol in self._derived.items():
                binding[symbol] = value = int(binding[atom])
                if abs(value) > MAX_ELEMENTS:
                    return False
            holds = all(guard.holds(binding) for guard in self._guards)
            return holds and all(type(binding[atom]) is float for atom in self._reals)
        except _FAILURES:
            return False


def formula(number: Any) -> Polynomial | Applied:
    """By which a `Binding` gives the value of a `Length` or a `Real`."""
    found: Polynomial | Applied = number.atom if type(number) is Real else number.polynomial
    return found


def _argument(number: Any) -> Any:
    """A float goes as text, since as a key 1.0 would be 1, and -0.0 would be 0.0."""
    if type(number) is float:
        return applied(float.fromhex, (number.hex(),))
    return number if type(number) is int else formula(number)
