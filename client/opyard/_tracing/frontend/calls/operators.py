"""Python's operators and truth values, for any operands."""

import ast
import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from opyard._array.array import Array
from opyard._array.number import Number, type_of
from opyard._array.symbol import Symbol, is_number, xp
from opyard._tracing.frontend.calls import native
from opyard._tracing.frontend.calls.libraries import CONTAINERS
from opyard._tracing.frontend.calls.objects import (
    as_key,
    get_attribute,
    length,
    listed,
    special_method,
)
from opyard._tracing.frontend.calls.texts import text_of
from opyard._tracing.frontend.context import Context
from opyard._tracing.frontend.control.branches import branch, decided
from opyard._tracing.frontend.control.steps import Range
from opyard._tracing.frontend.state.places import UNSET, Entry
from opyard._tracing.frontend.state.values import holds_traced, is_traced
from opyard._tracing.substitutes.numpy_calls import beside_arrays

_NAMES: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.MatMult: "matmul",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.BitXor: "xor",
    ast.LShift: "lshift",
    ast.RShift: "rshift",
    ast.USub: "neg",
    ast.UAdd: "pos",
    ast.Invert: "invert",
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
}
_MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}


def unary(context: Context, op: ast.unaryop, value: Any) -> Any:
    name = f"__{_NAMES[type(op)]}__"
    method = special_method(context, value, name)
    return method() if method else native.run(context, getattr(operator, name), [value])


def binary(context: Context, op: ast.AST, a: Any, b: Any) -> Any:
    name = _NAMES[type(op)]
    for method, other in (
        (special_method(context, a, f"__{name}__"), b),
        (special_method(context, b, f"__{_MIRRORED.get(name, 'r' + name)}__"), a),
    ):
        is_first = other is b or not isinstance(a, np.ndarray | Symbol) or _outranks_arrays(b)
        if method and is_first and (result := method(other)) is not NotImplemented:
            return result
    function = getattr(operator, f"__{name}__")
    if isinstance(a, str) and name == "mod":
        return text_of(context, operator.mod, a, b)
    if name in ("add", "mul") and all(isinstance(x, list | tuple | int) for x in (a, b)):
        # The items keep their identities.
        a, b = (context.outside.items(x) if type(x) is list else x for x in (a, b))
        return context.undo_log.made(function(a, b))
    for each in (a, b):
        if not isinstance(each, (tuple, *CONTAINERS)):
            native.read_instances(context, each, set())
    return native.run(context, function, beside_arrays([a, b]))


def _outranks_arrays(value: Any) -> bool:
    return getattr(value, "__array_ufunc__", 0) is None or hasattr(value, "__array_priority__")


def in_place(context: Context, op: ast.operator, a: Any, b: Any) -> Any:
    name = f"__i{_NAMES[type(op)]}__"
    method = special_method(context, a, name)
    if method and (result := method(b)) is not NotImplemented:
        return result
    if isinstance(a, CONTAINERS) and hasattr(a, name) and not method:
        return context.call(getattr(a, name), b)
    if isinstance(a, np.ndarray) and holds_traced(b, or_symbolic=True):
        getattr(operator, name)(context.promotion.traced(a), native.current(context, b))
        return a
    if isinstance(a, np.ndarray | Symbol):
        return native.run(context, getattr(operator, name), [a, b], written=[a])
    return binary(context, op, a, b)


def compare(context: Context, op: ast.cmpop, a: Any, b: Any) -> Any:
    if isinstance(op, ast.Is | ast.IsNot):
        flag = _is(context, a, b)
    elif isinstance(op, ast.In | ast.NotIn):
        flag = _contains(context, b, a)
    else:
        return binary(context, op, a, b)
    return context.negation(flag) if isinstance(op, ast.IsNot | ast.NotIn) else flag


def _is(context: Context, a: Any, b: Any) -> Any:
    for number, constant in ((a, b), (b, a)):
        if isinstance(number, Number) and type(constant) is bool and type_of(number) is bool:
            return number if constant else context.negation(number)
    twins = list(map(context.promotion.twin_of, (a, b)))
    if all(isinstance(each, Symbol) for each in twins):
        context.aliases.check_identity(*twins)
    outside = context.outside
    are_inputs = list(map(outside.identities.is_input, (a, b)))
    if any(are_inputs) and all(
        x or outside.has(y) for x, y in zip(are_inputs, (a, b), strict=True)
    ):
        is_array = all(isinstance(each, np.ndarray | Symbol) for each in (a, b))
        return is_array and outside.identities.are_same(a, b)
    return a is b


def _contains(context: Context, container: Any, item: Any) -> Any:
    if method := special_method(context, container, "__contains__"):
        return truth(context, method(item))
    if isinstance(container, dict) and not holds_traced(item):
        return context.read(Entry(container, as_key(context, item))) is not UNSET
    if isinstance(container, np.ndarray | Symbol):
        return truth(context, native.run(context, lambda x, y: (x == y).any(), [container, item]))
    if isinstance(container, (tuple, frozenset, range, *CONTAINERS)):
        if is_traced(item) or holds_traced(native.current(context, container)):
            equal = functools.partial(_is_or_equals, context, item)
            return any_of(
                context, [functools.partial(equal, x) for x in listed(context, container)]
            )
        return native.current(context, item) in native.current(context, container)
    return native.run(context, operator.contains, [container, item])


def _is_or_equals(context: Context, a: Any, b: Any) -> Any:
    return a is b or truth(context, decided(context, lambda b: binary(context, ast.Eq(), a, b), b))


def any_of(context: Context, flags: list[Callable[[], Any]]) -> Any:
    """Each is computed only if those before it are false."""
    found: Any = False
    for flag in flags:
        if (found := branch(context, found, lambda: True, flag)) is True:
            break
    return found


def truth(context: Context, value: Any) -> Any:
    """A bool, or a traced one."""
    return (
        value
        if type(value) is bool
        else decided(context, functools.partial(_truth, context), value)
    )


def _truth(context: Context, value: Any) -> Any:
    if isinstance(value, np.ndarray):
        value = native.current(context, value)
    if isinstance(value, Number) and type_of(value) is bool:
        return value
    if isinstance(value, Symbol):
        return _truth_of_array(context, value)
    if is_traced(value) or type(value) is Range:
        return truth(context, (length(context, value) if type(value) is Range else value) != 0)
    if method := special_method(context, value, "__bool__"):
        return truth(context, method())
    if isinstance(value, CONTAINERS) or special_method(context, value, "__len__"):
        return truth(context, length(context, value))
    return bool(value)


def _truth_of_array(context: Context, array: Any) -> Any:
    if (
        type(array) not in (Array, Number)
        and array._backend is context.trace
        and not is_number(array)
    ):
        return bool(array)  # what `x == None` gives
    if not context.trace.has_specs:
        return context.flag(xp.reshape(xp.astype(array, bool), ()))
    if (size := get_attribute(context, array, "size")) != 1 and not is_traced(size):
        raise ValueError(
            "The truth value of an array with other than one element is ambiguous. "
            "Use a.any() or a.all()"
        )
    flag = array if array.dtype == bool else xp.astype(array, bool)
    return context.flag(xp.reshape(flag, ()) if array.ndim else flag)
