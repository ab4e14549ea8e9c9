"""Terms: formulas of primitives, written with Python's operators, to find in a program.

`x * applied("exp", -x)` matches however the code ordered and grouped the factors and their
constants, and whether it kept a reduction's axis or put it back later. Each match binds the
formula's names. A name that is used twice must be bound to the same thing both times.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from opyard._core.dtypes import FLOAT32, FLOAT64, DType
from opyard._core.spec import Shape
from opyard_service.ir.program import Node
from opyard_service.ir.strides import is_whole
from opyard_service.ir.value import Value

Bindings: TypeAlias = dict[str, Any]

_COMMUTATIVE = ("add", "multiply", "equal")
_PRODUCTS = frozenset({"multiply", "divide"})
_MOST_DEPTH = 6  # of the calls in one product
_ROUNDING = {FLOAT32: 1e-6, FLOAT64: 1e-11}
"""How far off a written constant such as 0.7978845608 may be."""


class Operand(NamedTuple):
    value: Value
    shape: Shape
    """As its reader has it, after any axes of length 1 were added or removed."""

    @classmethod
    def of(cls, value: Any) -> "Operand":
        return cls(value, value.spec.shape)

    @property
    def is_in_place(self) -> bool:
        return self.shape == self.value.spec.shape


@dataclass(frozen=True)
class Makers:
    """Walks from a value to the calls that made it."""

    node_of: Callable[[Value], Node | None]
    mixes_floats: bool
    """Whether to pass through casts from float32 to float64."""

    def uncast(self, value: Value) -> Value:
        source = self.mixes_floats and value.spec.dtype == FLOAT64 and self.cast_from(value)
        return source if source and source.spec.dtype == FLOAT32 else value

    def cast_from(self, value: Value) -> Value | None:
        node = self.node_of(value)
        return node.inputs[0] if node and node.call.op.key in ("astype", "fit") else None

    def number(self, value: Value) -> Any:
        """What a constant of one element holds, or None."""
        is_number = value.constant is not None and value.constant.size == 1
        return value.constant.item() if value.constant is not None and is_number else None

    def step(self, at: Operand) -> tuple[Node, Operand] | None:
        """The call that computed an operand, past any views that leave its elements in order."""
        while node := self.node_of(value := self.uncast(at.value)):
            if _keeps_order(node):
                at = Operand(next(node.reads), at.shape)
            elif node.call.op.key == "broadcast_to" and at.is_in_place:
                at = Operand.of(node.inputs[0])
            else:
                return node, Operand(value, at.shape)
        return None

    def operands(self, node: Node, result: Operand) -> list[Operand] | None:
        """None if the result was moved since, and they broadcast, so that their axes are lost."""
        if result.is_in_place:
            return list(map(Operand.of, node.reads))
        shapes = (each.spec.shape for each in node.reads if self.number(each) is None)
        if node.call.op.key == "matmul" or any(x not in ((), node.call.out.shape) for x in shapes):
            return None
        return [Operand(each, result.shape) for each in node.reads]


def _keeps_order(node: Node) -> bool:
    call = node.call
    if call.op.key == "slice":
        key = call.attrs["key"]
        return all(is_whole(x) if isinstance(x, slice) else x is None or x is ... for x in key)
    if call.op.key not in ("reshape", "expand_dims", "squeeze"):
        return False
    return [n for n in call[0].shape if n != 1] == [n for n in call.out.shape if n != 1]


def _bound(found: Bindings, name: str, thing: Any) -> Iterator[Bindings]:
    if found.get(name, thing) == thing:
        yield found | {name: thing}


class Term:
    roots: frozenset[str] = frozenset()
    """The ops with which a match may end."""
    needs: frozenset[str] = frozenset()
    """Some ops that every match has."""

    def matches(self, at: Operand, found: Bindings, makers: Makers) -> Iterator[Bindings]:
        """Each way in which it matches, with what that adds to `found`."""
        raise NotImplementedError

    def __or__(self, other: "Term") -> "Term":
        return _Either([*_alternatives(self), *_alternatives(other)])

    def __add__(self, other: "Term | float") -> "Term":
        return applied("add", self, other)

    def __sub__(self, other: "Term | float") -> "Term":
        return applied("subtract", self, other)

    def __mul__(self, other: "Term | float") -> "Term":
        return _product(self, other, 1)

    def __truediv__(self, other: "Term | float") -> "Term":
        return _product(self, other, -1)

    def __rtruediv__(self, other: float) -> "Term":
        return _product(other, self, -1)

    def __neg__(self) -> "Term":
        return self * -1

    __radd__, __rmul__ = __add__, __mul__


@dataclass
class Tensor(Term):
    """Binds any value, `unless` that matches."""

    name: str
    unless: Term | None = None

    def matches(self, at: Operand, found: Bindings, makers: Makers) -> Iterator[Bindings]:
        if at.is_in_place and not (self.unless and any(self.unless.matches(at, {}, makers))):
            yield from _bound(found, self.name, makers.uncast(at.value))


@dataclass
class Constant(Term):
    """Binds a number. By way of its text, a float32 gives back the 1e-5 that its author wrote."""

    name: str

    def matches(self, at: Operand, found: Bindings, makers: Makers) -> Iterator[Bindings]:
        number, dtype = makers.number(at.value), at.value.spec.dtype
        if type(number) is float and not math.isnan(number):
            yield from _bound(found, self.name, float(str(dtype.type(number))))


@dataclass
class _Exactly(Term):
    number: float

    def matches(self, at: Operand, found: Bindings, makers: Makers) -> Iterator[Bindings]:
        if makers.number(at.value) == self.number:
            yield found


class _Either(Term):
    def __init__(self, terms: Sequence[Term]) -> None:
        self.terms = terms
        self.roots = frozenset().union(*(each.roots for each in terms))
        self.needs = frozenset.intersection(*(each.needs for each in terms))

    def matches(self, at: Operand, found: Bindings, makers: Makers) -> Iterator[Bindings]:
        for term in self.terms:
            yield from term.matches(at, found, makers)


def _alternatives(term: Term) -> Sequence[Term]:
    return term.terms if isinstance(term, _Either) else [term]


def _all_match(
    terms: Sequence[Term], operands: Sequence[Operand], found: Bindings, makers: Makers
) -> Iterator[Bindings]:
    if not terms:
        yield found
        return
    for more in terms[0].matches(operands[0], found, makers):
        yield from _all_match(terms[1:], operands[1:], more, makers)


class _Applied(Term):
    def __init__(self, op: str, terms: Sequence[Term]) -> None:
        self._op, self._terms = op, terms
        self.roots = frozenset({op})
        self.needs = self.roots.union(*(each.needs for each in terms))

    def matches(self, at: Operand, found: Bindings, makers: Makers) -> Iterator[Bindings]:
        step = makers.step(at)
        if step and step[0].call.op.key == self._op and (operands := makers.operands(*step)):
            yield from _all_match(self._terms, operands, found, makers)
            if self._op in _COMMUTATIVE:
                yield from _all_match(self._terms, operands[::-1], found, makers)


def applied(op: str, *operands: Term | float) -> Term:
    """A call of an elementwise op, or of `matmul`."""
    return _Applied(op, [x if isinstance(x, Term) else _Exactly(x) for x in operands])


class AlongRows(_Applied):
    """A call of an op that keeps the shape, with the last axis as its `axis`."""

    def __init__(self, op: str, term: Term) -> None:
        super().__init__(op, [term])

    def matches(self, at: Operand, found: Bindings, makers: Makers) -> Iterator[Bindings]:
        call = (step := makers.step(at)) and step[0].call
        if call and call.op.key == self._op and call.attrs["axis"] in (-1, call.out.ndim - 1):
            yield from super().matches(at, found, makers)


class Reduced(Term):
    """A reduction of one axis, whose result lines up with the others. `axis` counts from the end,
    or is a name to bind that to."""

    def __init__(self, op: str, term: Term, axis: int | str = -1) -> None:
        self._op, self._term, self._axis = op, term, axis
        self.needs = term.needs | {op}

    def matches(self, at: Operand, found: Bindings, makers: Makers) -> Iterator[Bindings]:
        if not (step := makers.step(at)) or step[0].call.op.key != self._op:
            return
        node, result = step
        x, axes = Operand.of(node.inputs[0]), node.call.attrs["axis"]
        rank = len(x.shape)
        if len(axes := range(rank) if axes is None else axes) != 1 or not rank:
            return
        axis = axes[0] % rank - rank
        kept = [1 if position == rank + axis else n for position, n in enumerate(x.shape)]
        if [1] * (rank - len(result.shape)) + list(result.shape) != kept:
            return
        if isinstance(self._axis, str):
            for more in _bound(found, self._axis, axis):
                yield from self._term.matches(x, more, makers)
        elif axis == self._axis:
            yield from self._term.matches(x, found, makers)


class Mean(Term):
    """Along the last axis."""

    def __init__(self, term: Term) -> None:
        self._total = Reduced("sum", term)
        self.needs = self._total.needs

    def matches(self, at: Operand, found: Bindings, makers: Makers) -> Iterator[Bindings]:
        if not (step := makers.step(at)) or (op := step[0].call.op.key) not in _PRODUCTS:
            return
        operands = makers.operands(*step) or []
        for total, by in itertools.islice(
            itertools.permutations(operands, 2), 2 - (op == "divide")
        ):
            summed = makers.step(total)
            if not summed or summed[0].call.op.key != "sum" or not summed[0].call[0].ndim:
                continue
            # A symbolic length is cast by a call.
            number = makers.number(makers.cast_from(by.value) or by.value)
            count, dtype = summed[0].call[0].shape[-1], by.value.spec.dtype
            if number == count if op == "divide" else _is_share(number, count, dtype):
                yield from self._total.matches(total, found, makers)


def _is_share(number: Any, count: int, dtype: DType) -> bool:
    return type(number) is float and math.isclose(number * count, 1, rel_tol=_ROUNDING[dtype])


class _Factors(NamedTuple):
    """One way to write a value: a constant, times some operands to the power of 1 or -1."""

    constant: float = 1.0
    operands: tuple[tuple[Operand, int], ...] = ()
    rounding: float = 0.0

    def times(self, other: "_Factors", power: int) -> "_Factors":
        operands = (*self.operands, *((each, power * own) for each, own in other.operands))
        constant = self.constant * other.constant**power
        return _Factors(constant, operands, max(self.rounding, other.rounding))


def _is_modest(number: float) -> bool:
    """Only such a factor may move, since another could overflow in its new place."""
    return 2**-12 <= abs(number) <= 2**12


def _factorings(at: Operand, most: int, depth: int, makers: Makers) -> Iterator[_Factors]:
    """Into at most `most` operands. Those that take in the most calls come first."""
    if type(number := makers.number(at.value)) is float and _is_modest(number):
        yield _Factors(number, (), _ROUNDING[at.value.spec.dtype])
    elif most:
        if depth and (step := makers.step(at)) and (parts := _parts(*step, makers)):
            yield from _multiplied(*parts, most, depth - 1, makers)
        yield _Factors(1.0, ((at, 1),))


def _parts(
    node: Node, result: Operand, makers: Makers
) -> tuple[_Factors, list[tuple[Operand, int]]] | None:
    """A call that is a product, as its sign and its operands with their powers."""
    op = node.call.op.key
    if op not in (*_PRODUCTS, "negative", "reciprocal", "square", "pow"):
        return None
    match op, makers.operands(node, result):
        case "multiply" | "divide", [a, b]:
            return _Factors(), [(a, 1), (b, 1 if op == "multiply" else -1)]
        case "negative", [a]:
            return _Factors(-1.0), [(a, 1)]
        case "reciprocal", [a]:
            return _Factors(), [(a, -1)]
        case "square", [a]:
            return _Factors(), [(a, 1)] * 2
        case "pow", [a, b] if (exponent := makers.number(b.value)) in (2, 3):
            return _Factors(), [(a, 1)] * int(exponent)
    return None


def _multiplied(
    first: _Factors, parts: Sequence[tuple[Operand, int]], most: int, depth: int, makers: Makers
) -> Iterator[_Factors]:
    if not parts:
        yield first
        return
    (part, power), *rest = parts
    for factors in _factorings(part, most - len(first.operands), depth, makers):
        yield from _multiplied(first.times(factors, power), rest, most, depth, makers)


class _Product(Term):
    roots = _PRODUCTS

    def __init__(self, constant: float | str, factors: Sequence[tuple[Term, int]]) -> None:
        """A `constant` that is a name is bound."""
        self.constant, self.factors = constant, factors
        self.needs = frozenset().union(*(term.needs for term, _ in factors))

    def matches(self, at: Operand, found: Bindings, makers: Makers) -> Iterator[Bindings]:
        terms, powers = zip(*self.factors, strict=True)
        for constant, operands, rounding in _factorings(at, len(terms), _MOST_DEPTH, makers):
            if len(operands) < len(terms) or not _is_modest(constant):
                continue
            if isinstance(self.constant, str):
                known = found | {self.constant: constant}
            elif math.isclose(constant, self.constant, rel_tol=rounding):
                known = found
            else:
                continue
            for order in itertools.permutations(operands):
                if tuple(power for _, power in order) == powers:
                    yield from _all_match(terms, [each for each, _ in order], known, makers)


def scaled(name: str, term: Term) -> Term:
    """Times any constant, which is bound. That is 1 if there is none."""
    return _Product(name, [(term, 1)])


def _product(left: Term | float, right: Term | float, power: int) -> Term:
    def as_products(side: Term | float) -> Iterator[tuple[float, Sequence[tuple[Term, int]]]]:
        if not isinstance(side, Term):
            yield side, []
            return
        for term in _alternatives(side):
            if isinstance(term, _Product) and not isinstance(term.constant, str):
                yield term.constant, term.factors
            else:
                yield 1, [(term, 1)]

    products: Iterator[Term] = (
        _Product(a * b**power, [*first, *((term, power * own) for term, own in second)])
        for (a, first), (b, second) in itertools.product(as_products(left), as_products(right))
    )
    return functools.reduce(Term.__or__, products)
