"""The small expression language of conditions. It is parsed with `ast`, and never run as Python."""

import ast
import operator
import reprlib
from collections.abc import Callable
from typing import Any, TypeAlias

from opyard._core.dtypes import COMPLEXES, FLOATS, HALVES, INTEGERS, SIGNED, UNSIGNED
from opyard._core.errors import Rejected
from opyard._core.lengths import is_symbolic, least, most

Lookup: TypeAlias = Callable[[str], Any]
"""Gives the value of a name such as `size` or `x.ndim`, or raises `Unknown`."""
_Evaluate: TypeAlias = Callable[[Lookup], Any]

MAX_LENGTH = 500

_TOO_DEEP = "The condition nests too deep."
_SETS = {
    "floats": FLOATS,
    "halves": HALVES,
    "integers": INTEGERS,
    "signed": SIGNED,
    "unsigned": UNSIGNED,
    "complexes": COMPLEXES,
}


def _on_numbers(operation: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Python would also repeat a string or a tuple, at any length."""
    return lambda a, b: operation(+a, +b)


def _extreme(plain: Callable[..., Any], of_lengths: Callable[..., int]) -> Callable[..., Any]:
    """Python's own would guard the order of symbolic lengths."""

    def extreme(*args: Any) -> Any:
        values = args[0] if len(args) == 1 else args
        are_lengths = is_symbolic(values) and all(isinstance(each, int) for each in values)
        return of_lengths(*values) if are_lengths else plain(*args)

    return extreme


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: _on_numbers(operator.add),
    ast.Sub: _on_numbers(operator.sub),
    ast.Mult: _on_numbers(operator.mul),
    ast.FloorDiv: _on_numbers(operator.floordiv),
    ast.Mod: _on_numbers(operator.mod),
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: lambda item, group: item in group,
    ast.NotIn: lambda item, group: item not in group,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "min": _extreme(min, least),
    "max": _extreme(max, most),
}
# What a clause raises for a call that it makes no sense of, as x.shape[2] does for a matrix.
_SENSELESS = (TypeError, ValueError, IndexError, ArithmeticError)


class Unknown(Exception):
    """The question leaves a name open, as `has_kernel(dtype=...)` leaves the sizes."""


class Condition:
    def __init__(self, text: str) -> None:
        self.text, tree = text, _parse(text)
        is_and = isinstance(tree, ast.BoolOp) and isinstance(tree.op, ast.And)
        self._clauses = [_Clause(each) for each in (tree.values if is_and else [tree])]  # type: ignore[attr-defined]
        self.constants = [each.value for each in ast.walk(tree) if isinstance(each, ast.Constant)]
        self.names = {name for clause in self._clauses for name in clause.names}

    def first_unmet(self, lookup: Lookup) -> str | None:
        """The first clause that fails, with the values that it saw."""
        for clause in self._clauses:
            if not clause.holds(lookup):
                return clause.describe(lookup)
        return None

    def count_unmet(self, lookup: Lookup) -> int:
        return sum(not clause.holds(lookup) for clause in self._clauses)


class Expression:
    """Whole numbers that depend on the call, such as a scratch size or a launch grid."""

    def __init__(self, text: str) -> None:
        self._clause = _Clause(_parse(text))
        self.names = set(self._clause.names)

    def counts(self, lookup: Lookup) -> tuple[int, ...]:
        try:
            value = self._clause.evaluate(lookup)
        except _SENSELESS:
            value = None
        counts = value if isinstance(value, tuple) else (value,)
        if not all(type(each) is int and each >= 0 for each in counts):
            raise Rejected(
                f"{self._clause.describe(lookup)} is not a whole number, or is negative."
            )
        if max(counts, default=0) >= 2**63:
            raise Rejected(f"{self._clause.describe(lookup)} does not fit in 64 bits.")
        return counts


def _parse(text: str) -> ast.expr:
    if len(text) > MAX_LENGTH:
        raise Rejected(f"A condition has at most {MAX_LENGTH} characters.")
    try:
        return ast.parse(text.strip(), mode="eval").body
    except (RecursionError, MemoryError):  # the second is how the parser's own stack overflows
        raise Rejected(_TOO_DEEP) from None
    except (SyntaxError, ValueError) as error:
        raise Rejected(f"The condition {text!r} does not parse: {error}.") from None


class _Clause:
    def __init__(self, tree: ast.expr) -> None:
        self.names: list[str] = []
        try:
            self.text, self.evaluate = ast.unparse(tree), self._compile(tree)
        except RecursionError:
            raise Rejected(_TOO_DEEP) from None

    def holds(self, lookup: Lookup) -> bool:
        """An open one does."""
        try:
            return bool(self.evaluate(lookup))
        except Unknown:
            return True
        except _SENSELESS:
            return False

    def describe(self, lookup: Lookup) -> str:
        seen = []
        for name in dict.fromkeys(self.names):
            try:
                seen.append(f"{name} is {reprlib.repr(lookup(name))}")
            except (Unknown, *_SENSELESS):
                continue
        return f"{self.text} ({', '.join(seen)})" if seen else self.text

    def _compile(self, tree: ast.expr) -> _Evaluate:
        match tree:
            case ast.Constant(value=bool() | int() | float() | str() | None as value):
                return lambda _: value
            case ast.Name(id=name) if name in _SETS:
                return lambda _: _SETS[name]
            case ast.Name() | ast.Attribute(value=ast.Name()):
                self.names.append(name := ast.unparse(tree))
                return lambda lookup: lookup(name)
            case ast.Tuple(elts=items) | ast.List(elts=items):
                return self._applied(lambda *values: values, *items)
            case ast.Subscript(value=sequence, slice=index):
                return self._applied(operator.getitem, sequence, index)
            case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
                return self._applied(_OPERATORS[type(op)], operand)
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                return self._applied(_OPERATORS[type(op)], left, right)
            case ast.Call(func=ast.Name(id=name), args=args, keywords=[]) if name in _FUNCTIONS:
                return self._applied(_FUNCTIONS[name], *args)
            case ast.Compare(left=left, ops=ops, comparators=rights):
                operands = list(map(self._compile, [left, *rights]))
                return _chain([_OPERATORS[type(op)] for op in ops], *operands)
            case ast.BoolOp(op=op, values=parts):
                return _junction(list(map(self._compile, parts)), decided_by=type(op) is ast.Or)
        raise Rejected(f"`{ast.unparse(tree)}` is not allowed in a condition.")

    def _applied(self, function: Callable[..., Any], *operands: ast.expr) -> _Evaluate:
        parts = [self._compile(each) for each in operands]
        return lambda lookup: function(*[part(lookup) for part in parts])


def _chain(comparisons: list[Callable[..., Any]], first: _Evaluate, *rest: _Evaluate) -> _Evaluate:
    """`a < b < c`. Were `b` evaluated for each link, the work would double with each nesting."""

    def evaluate(lookup: Lookup) -> bool:
        left, is_open = _or_unknown(first, lookup), False
        for compare, operand in zip(comparisons, rest, strict=True):
            right = _or_unknown(operand, lookup)
            if left is Unknown or right is Unknown:
                is_open = True
            elif not compare(left, right):
                return False
            left = right
        if is_open:
            raise Unknown
        return True

    return evaluate


def _or_unknown(operand: _Evaluate, lookup: Lookup) -> Any:
    try:
        return operand(lookup)
    except Unknown:
        return Unknown


def _junction(parts: list[_Evaluate], *, decided_by: bool) -> _Evaluate:
    """`and` or `or`, in which a part that decides the matter outweighs one that is open."""

    def evaluate(lookup: Lookup) -> bool:
        is_open = False
        for part in parts:
            try:
                if bool(part(lookup)) is decided_by:
                    return decided_by
            except Unknown:
                is_open = True
        if is_open:
            raise Unknown
        return not decided_by

    return evaluate
