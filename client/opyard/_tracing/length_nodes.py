"""How a trace's symbolic numbers get into its graph.

A length is `length(x, axis)` of an array that has it, with arithmetic on that, so the server can
follow it. An int argument that decides a shape is made a length too, of an empty array that comes
with each call. Any other number that needs an int argument, and each float, is computed by the
client and sent as an input, so that no plan depends on it.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from opyard._core.dtypes import BOOL, INT64
from opyard._core.graph import Ref
from opyard._core.lengths import (
    Binding,
    Length,
    LengthSymbol,
    Real,
    are_equal,
    hint,
    is_supposed,
    is_symbolic,
    symbols_in,
)
from opyard._core.lengths.length import length_of
from opyard._core.lengths.polynomials import Applied, Polynomial
from opyard._core.spec import Spec
from opyard._core.wire.literals import as_literal
from opyard._tracing.lengths import Lengths, formula

INTEGER = Spec((), INT64, weak=True)
_OPS = {operator.floordiv: "floor_divide", min: "minimum", max: "maximum"}


class Recorder(Protocol):
    def input(self, spec: Spec) -> Ref:
        """One more for the whole graph."""

    def integer(self, op: str, *args: Any, is_constant: bool) -> Ref:
        """A call that gives one. If it is the same throughout a call, it goes outside any loop."""


class LengthNodes:
    def __init__(self, lengths: Lengths) -> None:
        self._lengths = lengths
        self._sources: dict[LengthSymbol, tuple[Ref, int]] = {}
        self._made: dict[tuple[str, Polynomial | Applied], Ref] = {}
        self.known: dict[Ref, Length] = {}
        """The values that are lengths with hints. Inference is told their expressions."""
        self.extra_inputs: list[Callable[[Binding], Any]] = []
        """Each gives an input that comes after the arguments' own."""

    def note_source(self, ref: Ref, shape: Sequence[Any]) -> None:
        """A symbol is read from the first array that has it, where it is a whole length."""
        for axis, length in enumerate(shape):
            for symbol in symbols_in(length):
                self._sources.setdefault(symbol, (ref, axis))

    def operand(self, number: Any, graph: Recorder) -> Any:
        """For a `Length` or a `Real` that an op takes as a tensor."""
        is_real, given = type(number) is Real, formula(number)
        if not is_real and (
            is_supposed(number) or given.symbols.isdisjoint(self._lengths.integers)
        ):
            return self.attribute(number, graph)
        if not (is_real or _needs_a_node(number)):
            return as_literal(number)
        if (key := ("input", given)) not in self._made:
            self._made[key] = graph.input(Spec((), number.__class__, weak=True))
            self.extra_inputs.append(operator.itemgetter(given))
        return self._made[key]

    def attribute(self, length: Any, graph: Recorder) -> Ref | int:
        """For an int or a `Length`."""
        if is_supposed(length):
            return self._polynomial(length.polynomial, graph, is_constant=False)
        if not _needs_a_node(length):
            return int(as_literal(length))
        if (key := ("nodes", length.polynomial)) not in self._made:
            self._made[key] = self._polynomial(length.polynomial, graph, is_constant=True)
            self.known[self._made[key]] = length
        return self._made[key]

    def _polynomial(self, x: Polynomial, graph: Recorder, *, is_constant: bool) -> Ref:
        call = functools.partial(graph.integer, is_constant=is_constant)

        def joined(op: str, items: Sequence[Any]) -> Any:
            return functools.reduce(functools.partial(call, op), items)

        def factor(atom: Any) -> Any:
            if type(atom) is not Applied:
                return call("length", *self._source(atom, graph)) if atom.from_data else own(atom)
            parts = (length_of(each, self._lengths) for each in atom.args)
            return joined(_OPS[atom.function], [self.attribute(each, graph) for each in parts])

        def own(symbol: LengthSymbol) -> Ref:
            size = call("length", *self._source(symbol, graph))
            return call("negative", size) if self._lengths.named[symbol.name] < 0 else size

        terms = (
            [*map(factor, atoms), *[n] * (n != 1 or not atoms)] for atoms, n in x.terms.items()
        )
        return call("as_weak", joined("add", [joined("multiply", term) for term in terms]))

    def _source(self, symbol: LengthSymbol, graph: Recorder) -> tuple[Ref, int]:
        if symbol not in self._sources:
            size = abs(self._lengths.named[symbol.name])
            self._sources[symbol] = graph.input(Spec((0, size), BOOL)), 1
            self.extra_inputs.append(lambda binding: np.empty((0, abs(binding[symbol])), BOOL))
        return self._sources[symbol]


def _needs_a_node(length: Any) -> bool:
    """Not if the guards have fixed it, nor if it is too large for the server's integers."""
    is_open = is_symbolic(length) and not are_equal(length, hint(length))
    return is_open and -(2**63) <= length < 2**63
