"""Symbolic lengths and their guards, to and from the wire.

A length is an integer, the name of a symbol, or a list such as `["+", ["*", 2, "n"], 1]`.
"""

import functools
import operator
import reprlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from opyard._core.errors import InvalidValue, LimitExceeded
from opyard._core.lengths import Guard, Guards, Length, is_supposed, least, most
from opyard._core.lengths.polynomials import Applied, LengthSymbol, Polynomial, of_atom

MAX_ITEMS = 128
"""Of one expression, at all depths. A longer one is fixed, and sent as its value."""

_NAMES: dict[Callable[..., Any], str] = {operator.floordiv: "//", min: "min", max: "max"}
_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "*": operator.mul,
    "//": operator.floordiv,
    "min": least,
    "max": most,
}


class _Inexpressible(Exception):
    pass


def encode_length(length: Any) -> Any:
    """None for one that depends on data."""
    if type(length) is not Length:
        return length
    if is_supposed(length):
        return None
    return _expression(length.polynomial) or int(length)


def encode_guards(guards: Guards) -> list[dict[str, Any]]:
    """One that the wire cannot say gives way to guards on the values of its symbols."""
    for guard in guards:
        for symbol in () if _encode_guard(guard) else guard.polynomial.symbols:
            guards.fix(of_atom(symbol))  # type: ignore[arg-type]
    return list(filter(None, map(_encode_guard, guards)))


def _encode_guard(guard: Guard) -> dict[str, Any] | None:
    polynomial, (low, high), excluded = guard
    ends = {name: end for name, end in (("min", low), ("max", high)) if type(end) is int}
    fits = all(-(2**63) <= each < 2**64 for each in (*ends.values(), *excluded))
    expression = fits and _expression(polynomial)
    return {"length": expression, **ends, "excluded": sorted(excluded)} if expression else None


def _expression(polynomial: Polynomial) -> Any:
    """None if it is too long, or has a function or an integer that the wire lacks."""
    room = iter(range(MAX_ITEMS))

    def joined(name: str, items: Iterator[Any]) -> Any:
        first, *others = items
        return [spelled(name), first, *others] if others else first

    def spelled(x: Any) -> Any:
        if type(x) is Polynomial:
            terms = ([*[n] * (n != 1 or not atoms), *atoms] for atoms, n in x.terms.items())
            return joined("+", (joined("*", map(spelled, term)) for term in terms))
        if type(x) is Applied and x.function in _NAMES:
            return joined(_NAMES[x.function], map(spelled, x.args))
        is_too_large = type(x) is int and abs(x) >= 2**63
        if next(room, None) is None or is_too_large or type(x) is Applied:
            raise _Inexpressible
        return x.name if type(x) is LengthSymbol else x

    try:
        return spelled(polynomial)
    except _Inexpressible:
        return None


def decode_length(written: Any, symbols: Mapping[str, int]) -> int:
    """`symbols` has the length for each name."""
    room = iter(range(MAX_ITEMS))

    def value(x: Any) -> Any:
        if next(room, None) is None:
            raise LimitExceeded(f"The expression of a length has at most {MAX_ITEMS} items.")
        match x:
            case int() if type(x) is int and abs(x) < 2**63:
                return x
            case str() if x in symbols:
                return symbols[x]
            case [str(name), _, _, *_] if name in _OPERATORS:
                return functools.reduce(_OPERATORS[name], map(value, x[1:]))
        raise InvalidValue(
            f"{reprlib.repr(x)} is not a length. Write an integer, a name that symbols has, or a "
            f"list of one of {', '.join(_OPERATORS)} and two or more lengths."
        )

    try:
        length: int = value(written)
    except ZeroDivisionError:
        raise InvalidValue(f"The length {reprlib.repr(written)} divides by zero.") from None
    return length


def adopt_guards(encoded: list[dict[str, Any]], symbols: Mapping[str, int]) -> None:
    """Make the comparisons that the other side made, which records them."""
    for guard in encoded:
        length = decode_length(guard["length"], symbols)
        holds = guard.get("min", length) <= length <= guard.get("max", length)
        if not (holds and all(length != each for each in guard["excluded"])):
            raise InvalidValue(f"The server gave the guard {guard}, which its own hints fail.")
