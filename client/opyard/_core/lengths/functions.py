"""Functions of lengths that fix none of them. Each takes plain ints too, and gives them."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

from opyard._core.lengths.guards import GUARDS
from opyard._core.lengths.length import Length, length_of, structure
from opyard._core.lengths.owner import Owner
from opyard._core.lengths.polynomials import (
    ANY,
    Atom,
    Binding,
    Interval,
    LengthSymbol,
    add,
    applied,
    bounds_of,
    exact_quotient,
    of_atom,
)

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

_PLAIN = frozenset({int, bool})


def symbolic(atom: Atom, owner: Owner | None = None) -> int:
    """Code takes a `Length` wherever it takes an int, and so does the type checker."""
    return cast(int, length_of(of_atom(atom), owner))


def lengths_in(x: Any) -> Iterator[Length]:
    """Those in tuples, lists, dicts and slices too."""
    if type(x) is Length:
        yield x
    elif isinstance(x, tuple | list):
        for each in x:
            if type(each) is not int:
                yield from lengths_in(each)
    elif isinstance(x, dict | slice):
        yield from lengths_in(list(x.values()) if isinstance(x, dict) else _bounds(x))


def _bounds(part: slice) -> tuple[Any, Any, Any]:
    return part.start, part.stop, part.step


def is_symbolic(x: Any) -> bool:
    return next(lengths_in(x), None) is not None


def symbols_in(x: Any) -> set[LengthSymbol]:
    return {symbol for each in lengths_in(x) for symbol in each.polynomial.symbols}


def depends_on_data(x: Any) -> bool:
    return any(symbol.from_data for symbol in symbols_in(x))


def is_supposed(x: Any) -> bool:
    if type(x) is Length:
        return x.guards.supposes(x.polynomial.symbols)
    return any(map(is_supposed, lengths_in(x)))


def supposed_length(usual: int | None = None) -> int:
    """One that follows from supposed ones in no simple way."""
    return symbolic(GUARDS.get().suppose(usual))


def mapped(x: T, function: Callable[[Length], Any]) -> T:
    """`x` with `function(length)` in place of each of its lengths."""
    given: Any = x
    if type(given) is Length:
        given = function(given)
    elif isinstance(given, tuple | list):
        items = [each if type(each) is int else mapped(each, function) for each in given]
        given = getattr(given, "_make", type(given))(items)
    elif isinstance(given, dict):
        given = {key: mapped(each, function) for key, each in given.items()}
    elif isinstance(given, slice):
        given = slice(*mapped(_bounds(given), function))
    return cast(T, given)


def bound(x: T, binding: Binding) -> T:
    return mapped(x, lambda length: binding[length.polynomial])


def fixed(x: T) -> T:
    """With plain ints, whose values are then guarded."""
    return mapped(x, int)


def hint(x: T) -> T:
    """For a choice that is right either way, and is only likely to be the faster one."""
    return mapped(x, lambda length: length.guards.hints[length.polynomial])


def as_int(x: Any) -> int:
    """As `operator.index`, but a length stays symbolic."""
    return cast(int, x) if type(x) is Length else operator.index(x)


def may_equal(a: Sequence[int], b: Sequence[int]) -> bool:
    """Whether two shapes are equal, but for lengths that only a call's data gives."""
    pairs = zip(a, b, strict=False)
    return len(a) == len(b) and all(is_supposed(pair) or pair[0] == pair[1] for pair in pairs)


def same(a: Any, b: Any) -> bool:
    """Whether they are equal for all lengths. If not, they may still be for some."""
    return bool(structure(a) == structure(b))


def are_equal(a: int, b: int) -> bool:
    """Whether they are equal for all lengths that pass the guards so far."""
    gap = add(structure(a), structure(b), -1)
    if isinstance(gap, int):
        return gap == 0
    return next(lengths_in((a, b))).guards.bounds(gap) == (0, 0)


def divides(a: int, b: int) -> bool:
    """Whether `b` is a multiple of `a` for all lengths."""
    return exact_quotient(structure(b), structure(a)) is not None


def least(*values: int) -> int:
    return _extreme(min, values)


def most(*values: int) -> int:
    return _extreme(max, values)


def _extreme(choose: Callable[..., Any], values: tuple[int, ...]) -> int:
    if (first := next(lengths_in(values), None)) is None:
        return int(choose(values))
    rivals: list[Any] = []
    guards, owner = first.guards, first.owner
    values = mapped(values, lambda length: length if length.owner is owner else int(length))

    def beats(a: Any, b: Any) -> bool:
        gap = add(a, b, -1) if choose is max else add(b, a, -1)
        return (gap if isinstance(gap, int) else guards.bounds(gap).low) >= 0

    for each in dict.fromkeys(structure(values)):
        if not any(beats(rival, each) for rival in rivals):
            rivals = [*(rival for rival in rivals if not beats(each, rival)), each]
    if len(rivals) == 1:
        return cast(int, length_of(rivals[0], owner))
    bounds = Interval(*map(choose, *map(bounds_of, rivals)))
    return symbolic(applied(choose, tuple(rivals), bounds), owner)


def deferred(bounds: Interval = ANY) -> Callable[[F], F]:
    """Decorates a pure function of hashable arguments that gives an int, or a tuple of them within
    `bounds`. Given lengths, it runs on their values once they are bound. So it may branch freely,
    as a kernel does to choose its blocks."""

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def later(*args: Any) -> Any:
            if _PLAIN.issuperset(map(type, args)) or not is_symbolic(args):
                return function(*args)
            atom = applied(function, structure(args), bounds)
            if not isinstance(example := GUARDS.get().hints[atom], tuple):
                return symbolic(atom)
            items = (applied(operator.getitem, (atom, at), bounds) for at in range(len(example)))
            return getattr(example, "_make", tuple)(map(symbolic, items))

        return cast(F, later)

    return decorate
