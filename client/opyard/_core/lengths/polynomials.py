"""Integer polynomials over symbols and over functions of other polynomials.

Equal polynomials are one object, so identity compares their structure. They hold no values: a
`Binding` gives those.
"""

import functools
import itertools
import math
import operator
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias


class Interval(NamedTuple):
    """Both ends belong to it, and either may be infinite."""

    low: float = -math.inf
    high: float = math.inf

    def times(self, other: "Interval") -> "Interval":
        ends = [a and b and a * b for a in self for b in other]
        return Interval(min(ends), max(ends))

    def within(self, other: "Interval") -> "Interval":
        return Interval(max(self.low, other.low), min(self.high, other.high))


ANY = Interval()
_SERIALS = itertools.count()


class Atom:
    """A factor. It lies within `bounds`, whatever the guards."""

    __slots__ = ("__weakref__", "bounds", "depth", "serial", "symbols")

    def __init__(self, bounds: Interval, symbols: frozenset["LengthSymbol"], depth: int) -> None:
        self.serial, self.bounds, self.symbols, self.depth = next(_SERIALS), bounds, symbols, depth


class LengthSymbol(Atom):
    """A length of an argument, or an integer that a call finds in its data."""

    __slots__ = ("from_data", "name")

    def __init__(self, name: str, bounds: Interval = ANY, *, from_data: bool = False) -> None:
        super().__init__(bounds, frozenset([self]), depth=0)
        self.name, self.from_data = name, from_data

    def __str__(self) -> str:
        return self.name


class Applied(Atom):
    """`function(*args)`, once each polynomial among the arguments has its value."""

    __slots__ = ("args", "function")
    function: Callable[..., Any]
    args: tuple[Any, ...]

    def __str__(self) -> str:
        if self.function is operator.floordiv:
            return "({} // {})".format(*(f"({x})" if " " in str(x) else x for x in self.args))
        return f"{self.function.__name__.lstrip('_')}({', '.join(map(str, self.args))})"


Monomial: TypeAlias = tuple[Atom, ...]
"""In the order of their serial numbers."""
Terms: TypeAlias = Mapping[Monomial, int]


class Polynomial:
    """It is never a constant, for which `polynomial` gives an int."""

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        atoms = {atom for monomial in terms for atom in monomial}
        self.symbols: frozenset[LengthSymbol] = frozenset().union(*(x.symbols for x in atoms))
        self.depth = max(atom.depth for atom in atoms)

    @functools.cached_property
    def primitive(self) -> tuple["Polynomial", int, int]:
        """`(p, factor, offset)`, where this is `p * factor + offset`, and `p` is the same for all
        factors and offsets."""
        varying = {monomial: n for monomial, n in self.terms.items() if monomial}
        factor = math.gcd(*varying.values()) * (1 if varying[_leading(varying)] > 0 else -1)
        reduced = polynomial({monomial: n // factor for monomial, n in varying.items()})
        assert isinstance(reduced, Polynomial)
        return reduced, factor, self.terms.get((), 0)

    def __repr__(self) -> str:
        ordered = sorted(self.terms.items(), key=lambda term: _order(term[0]), reverse=True)
        products = ([str(n)] * (n != 1 or not m) + list(map(str, m)) for m, n in ordered)
        text = " + ".join("*".join(factors) for factors in products)
        return text.replace("+ -", "- ").replace("- 1*", "- ").replace("-1*", "-")


Integer: TypeAlias = Polynomial | int

_POLYNOMIALS = weakref.WeakValueDictionary[Hashable, Polynomial]()
_APPLIED = weakref.WeakValueDictionary[Hashable, Applied]()


def polynomial(terms: Terms) -> Integer:
    terms = {monomial: n for monomial, n in terms.items() if n}
    if terms.keys() <= {()}:
        return terms.get((), 0)
    key = frozenset(terms.items())
    return _POLYNOMIALS.get(key) or _POLYNOMIALS.setdefault(key, Polynomial(terms))


def of_atom(atom: Atom) -> Integer:
    return polynomial({(atom,): 1})


def applied(function: Callable[..., Any], args: tuple[Any, ...], bounds: Interval = ANY) -> Applied:
    """`args` are hashable, and may hold polynomials and atoms in tuples."""
    if (atom := _APPLIED.get((function, args))) is None:
        parts = list(_parts(args))
        symbols = frozenset[LengthSymbol]().union(*(each.symbols for each in parts))
        atom = Applied(bounds, symbols, 1 + max((each.depth for each in parts), default=0))
        atom.function, atom.args = function, args
        atom = _APPLIED.setdefault((function, args), atom)
    return atom


def _parts(args: tuple[Any, ...]) -> Iterator[Polynomial | Atom]:
    for each in args:
        if isinstance(each, Polynomial | Atom):
            yield each
        elif isinstance(each, tuple):
            yield from _parts(each)


def terms_of(x: Integer) -> Terms:
    return x.terms if isinstance(x, Polynomial) else {(): x}


def add(a: Integer, b: Integer, factor: int = 1) -> Integer:
    """`a + b * factor`."""
    terms = dict(terms_of(a))
    for monomial, n in terms_of(b).items():
        terms[monomial] = terms.get(monomial, 0) + n * factor
    return polynomial(terms)


_SERIAL = operator.attrgetter("serial")


def multiply(a: Integer, b: Integer) -> Integer:
    terms: dict[Monomial, int] = {}
    for (left, m), (right, n) in itertools.product(terms_of(a).items(), terms_of(b).items()):
        monomial = tuple(sorted(left + right, key=_SERIAL)) if left and right else left or right
        terms[monomial] = terms.get(monomial, 0) + m * n
    return polynomial(terms)


def exact_quotient(a: Integer, b: Integer) -> Integer | None:
    """`a / b`, if that is a polynomial. By long division."""
    divisor = terms_of(b)
    lead, quotient = _leading(divisor), dict[Monomial, int]()
    while a != 0:
        top = _leading(rest := terms_of(a))
        atoms = list(top)
        for atom in lead:
            if atom not in atoms:
                return None
            atoms.remove(atom)
        if not divisor[lead] or rest[top] % divisor[lead]:
            return None
        quotient[tuple(atoms)] = factor = rest[top] // divisor[lead]
        a = add(a, multiply(polynomial({tuple(atoms): factor}), b), -1)
    return polynomial(quotient)


def floor_divide(a: Integer, b: Integer) -> Integer:
    """`b` is not zero."""
    if (exact := exact_quotient(a, b)) is not None:
        return exact
    if isinstance(b, Polynomial) or b < 0:
        is_natural = bounds_of(a).low >= 0 and bounds_of(b).low >= 0
        return of_atom(applied(operator.floordiv, (a, b), Interval(0) if is_natural else ANY))
    whole = polynomial({m: n // b for m, n in terms_of(a).items() if not m or n % b == 0})
    rest = add(a, whole, -b)
    if isinstance(rest, int):
        return whole
    common = math.gcd(b, *(n for monomial, n in rest.terms.items() if monomial))
    rest, b = polynomial({m: n // common for m, n in rest.terms.items()}), b // common
    ends = (end // b if isinstance(end, int) else end for end in bounds_of(rest))
    return add(whole, of_atom(applied(operator.floordiv, (rest, b), Interval(*ends))))


def bounds_of(x: Integer, of: Callable[[Atom], Interval] = lambda atom: atom.bounds) -> Interval:
    low: float = 0
    high: float = 0
    for monomial, n in terms_of(x).items():
        term = functools.reduce(Interval.times, map(of, monomial), Interval(n, n))
        low, high = low + term.low, high + term.high
    return Interval(low, high)


def _order(monomial: Monomial) -> tuple[int, ...]:
    return len(monomial), *(-atom.serial for atom in monomial)


def _leading(terms: Terms) -> Monomial:
    return max(terms, key=_order)


class Binding(dict[Any, Any]):
    """The values of symbols, from which it computes and remembers those of other atoms and of
    polynomials. A symbol that it lacks is a `KeyError`."""

    def __missing__(self, key: Polynomial | Atom) -> Any:
        value: Any
        if type(key) is Polynomial:
            value = 0
            for monomial, n in key.terms.items():
                for atom in monomial:
                    n *= self[atom]
                value += n
        elif type(key) is Applied:
            value = key.function(*map(self._argument, key.args))
        else:
            raise KeyError(key)
        self[key] = value
        return value

    def _argument(self, x: Any) -> Any:
        if type(x) is int:
            return x
        if isinstance(x, tuple):
            return getattr(x, "_make", tuple)(map(self._argument, x))
        return self[x] if isinstance(x, Polynomial | Atom) else x
