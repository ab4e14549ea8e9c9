"""The parts of a program with plain ints in place of their symbolic lengths."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from opyard._core.lengths import (
    Binding,
    Length,
    LengthSymbol,
    deferred,
    hint,
    lengths_in,
    symbolic,
)
from opyard._core.spec import Spec
from opyard_service.ir.program import Node, Program
from opyard_service.ir.value import Known, Value
from opyard_service.registry.op import Call

T = TypeVar("T")

_PLAIN = frozenset({int, float, bool, str, type(None)})


class Binder:
    """For one value of each symbol. A part that several others share is bound once."""

    def __init__(self, values: Mapping[Any, Any] | None = None) -> None:
        self.values = Binding(values or {})
        self._bound: dict[int, tuple[Any, Any]] = {}

    def extended(self, values: Mapping[LengthSymbol, int]) -> "Binder":
        return Binder({**self.values, **values})

    def __call__(self, x: T) -> T:
        """Tuples, lists, dicts and slices are bound item by item."""
        given: Any = x
        kind = type(given)
        if kind in _PLAIN or not self.values:
            return x
        if kind is Length:
            given = self.values[given.polynomial]
        elif kind is tuple:  # mostly shapes and strides, of which a plan has thousands
            given = tuple([each if type(each) is int else self(each) for each in given])
        elif kind in _BINDS:
            given = self.once(given, _BINDS[kind], self)
        elif isinstance(given, tuple | list):
            given = getattr(given, "_make", kind)(map(self, given))
        elif kind is dict:
            given = {key: self(each) for key, each in given.items()}
        elif kind is slice:
            given = slice(self(given.start), self(given.stop), self(given.step))
        return given  # type: ignore[no-any-return]

    def once(self, x: Any, make: Callable[..., T], *args: Any) -> T:
        """`make(x, *args)`, which is remembered for `x` itself."""
        if (known := self._bound.get(id(x))) is None:
            known = self._bound[id(x)] = x, make(x, *args)
        made: T = known[1]
        return made


def _spec(spec: Spec, bind: Binder) -> Spec:
    is_plain = all(type(length) is int for length in spec.shape)
    return spec if is_plain else Spec(bind(spec.shape), spec.dtype, weak=spec.weak)


def _value(value: Value, bind: Binder) -> Value:
    constant = value.constant
    if constant is not None and constant.dtype == object:
        constant = np.array(bind(constant.tolist()), value.spec.dtype)
    return Value(value.name, bind(value.spec), constant, value.on_host)


def _call(call: Call, bind: Binder) -> Call:
    bound = Call(call.op, *bind((call.inputs, call.attrs, call.scalars, call.outputs)))
    bound.epilogue, bound.variant = bind(call.epilogue), call.variant
    return bound


def _node(node: Node, bind: Binder) -> Node:
    call, inputs, outputs = bind((node.call, node.inputs, node.outputs))
    return Node(node.origin, call, inputs, outputs, node.on_host, node.label, node.tick)


def _program(program: Program, bind: Binder) -> Program:
    inputs, nodes, outputs = bind((program.inputs, program.nodes, program.outputs))
    return dataclasses.replace(program, inputs=inputs, nodes=nodes, outputs=outputs)


_BINDS: dict[type, Callable[[Any, Binder], Any]] = {
    Spec: _spec,
    Value: _value,
    Call: _call,
    Node: _node,
    Program: _program,
}


def symbols_of(x: Any) -> set[LengthSymbol]:
    """Those that a `Binder` must have, to bind `x`."""
    return {symbol for length in _lengths(x) for symbol in length.polynomial.symbols}


def is_open(x: Any) -> bool:
    return next(_lengths(x), None) is not None


def _lengths(x: Any) -> Iterator[Length]:
    kind = type(x)
    if kind is Spec or kind is Known:
        yield from (length for length in x.shape if type(length) is Length)
    elif kind is Value:
        is_symbolic = x.constant is not None and x.constant.dtype == object
        yield from lengths_in(x.constant.tolist()) if is_symbolic else _lengths(x.spec)
    elif kind is Call:
        yield from _lengths([*x.inputs, *x.outputs, x.attrs, x.scalars, x.epilogue])
    elif kind is Node:
        yield from _lengths([x.call, *x.inputs, *x.outputs])
    elif kind is Program:
        yield from _lengths([*x.inputs, *x.nodes, *x.outputs])
    elif isinstance(x, tuple | list | dict):
        for each in x.values() if isinstance(x, dict) else x:
            if type(each) not in _PLAIN:
                yield from _lengths(each)
    else:
        yield from lengths_in(x)


def later(function: Callable[[Any], T], x: Any) -> T:
    """Some integers that `function` gives for `x` once that is bound, as symbolic lengths."""
    symbols = sorted(symbols_of(x), key=lambda each: each.serial)

    def at(*values: int) -> T:
        return function(Binder(dict(zip(symbols, values, strict=True)))(x))

    at.__name__ = function.__name__
    return deferred()(at)(*map(symbolic, symbols))


def at_hints(x: T) -> T:
    return Binder({each: hint(symbolic(each)) for each in symbols_of(x)})(x)


def guarded(function: Callable[[Any], T], x: Any) -> T:
    """What `function` gives for `x` with plain ints. Its answer is guarded, not the lengths."""
    answer = function(at_hints(x))

    def agrees(bound: Any) -> int:
        return int(function(bound) == answer)

    if is_open(x):
        agrees.__name__ = f"same_{function.__name__.lstrip('_')}"
        int(later(agrees, x))
    return answer
