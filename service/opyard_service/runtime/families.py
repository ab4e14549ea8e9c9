"""Which lengths of a graph's arguments are symbolic, and which of its plans a call may use.

A length is a plain int at first, and symbolic once a second value has been seen, or from the start
if the graph declares that it varies. Lengths of 0 and 1 are never symbolic.
"""

import threading
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from opyard._core.lengths import Interval, LengthSymbol, symbolic
from opyard._core.spec import MAX_ELEMENTS, Spec
from opyard_service.compiler.plan import Argument, Plan
from opyard_service.compiler.variants import MAX_VARIANTS
from opyard_service.ir.strides import contiguous_strides
from opyard_service.runtime.work import Work, argument_of

_FIXED_BY = 3
"""Once so many plans have fixed a length, it is no longer made symbolic."""


class Shapes(NamedTuple):
    """A call's arguments, with the lengths that may vary set apart."""

    family: Hashable
    """All else that its plan depends on."""
    keys: list[Hashable]
    """Of the arguments whose lengths may vary."""
    lengths: tuple[int, ...]
    """Each argument's shape, and then its strides unless it is contiguous."""

    @classmethod
    def of(cls, work: Work, target: Hashable, *, is_call: bool) -> "Shapes":
        """A question about a call sends no data, and is of the family of the call that would."""
        keys = work.inputs.keys
        kinds, varying, lengths = [work.key, target], keys[: work.varying], list[int]()
        for key in varying:
            kind, own = _split(key)
            lacks_data = is_call and type(key) is Spec  # no plan that reads it may run
            kinds += kind, lacks_data
            lengths += own
        return cls(frozenset([(*kinds, *keys[work.varying :])]), varying, tuple(lengths))

    def starts(self) -> Iterator[tuple[Argument, int, bool]]:
        """Each argument, where its lengths begin, and whether it is contiguous."""
        at = 0
        for argument in map(argument_of, self.keys):
            yield argument, at, (is_dense := argument.strides == contiguous_strides(argument.spec))
            at += argument.spec.ndim * (1 if is_dense else 2)

    def symbols(self, pattern: Sequence[int | None]) -> list[LengthSymbol | None]:
        """For the lengths that `pattern` leaves open. Those that are equal now share one."""
        values = dict.fromkeys(
            n for n, given in zip(self.lengths, pattern, strict=True) if given is None
        )
        named = {
            n: LengthSymbol(f"n{at}", Interval(2, MAX_ELEMENTS)) for at, n in enumerate(values)
        }
        return [
            named[n] if given is None else None
            for n, given in zip(self.lengths, pattern, strict=True)
        ]

    def values(self, symbols: Sequence[LengthSymbol | None]) -> dict[LengthSymbol, int] | None:
        """None if lengths that share a symbol differ."""
        values: dict[LengthSymbol, int] = {}
        for symbol, length in zip(symbols, self.lengths, strict=True):
            if symbol and values.setdefault(symbol, length) != length:
                return None
        return values

    def with_symbols(self, symbols: Sequence[LengthSymbol | None]) -> list[Argument]:
        """The arguments. Guards must be being recorded."""
        lengths = [symbolic(x) if x else n for x, n in zip(symbols, self.lengths, strict=True)]
        arguments = []
        for argument, at, is_dense in self.starts():
            old, end = argument.spec, at + argument.spec.ndim
            spec = Spec(lengths[at:end], old.dtype, weak=old.weak)
            strides = contiguous_strides(spec) if is_dense else tuple(lengths[end : end + old.ndim])
            arguments.append(argument._replace(spec=spec, strides=strides))
        return arguments


def _split(key: Any) -> tuple[Hashable, tuple[int, ...]]:
    """One of `Inputs.keys`, as its part of a family and its lengths."""
    if type(key) is tuple and type(shape := key[0]) is tuple:  # it came with the request
        return (len(shape), key[1], False), shape
    spec, strides, *place = argument = argument_of(key)
    kind = spec.ndim, spec.dtype, spec.weak
    if argument.device is None:
        return kind, spec.shape
    is_dense = strides == contiguous_strides(spec)
    return (*kind, is_dense, *place), spec.shape if is_dense else (*spec.shape, *strides)


class Kin:
    """The cache keys of the plans that agree in all that is not symbolic."""

    def __init__(self, family: "Family") -> None:
        self.family = family
        self.keys: list[Hashable] = []
        """The most recently used first."""
        self.made = 0

    def use(self, key: Hashable) -> None:
        if self.keys[:1] != [key]:
            others = [each for each in self.keys if each != key]
            is_new = len(others) == len(self.keys)
            self.keys = [key, *others][:MAX_VARIANTS]
            self.made += is_new


class Family:
    """The calls of a graph that differ only in lengths."""

    def __init__(self, shapes: Shapes, open_axes: Sequence[Sequence[int]]) -> None:
        self._first = shapes.lengths
        declared = zip(shapes.starts(), open_axes, strict=False)
        self._open = {at + n for (x, at, _), axes in declared for n in axes if n < x.spec.ndim}
        self._fixings = [0] * len(shapes.lengths)
        self._kins = weakref.WeakValueDictionary[Hashable, Kin]()
        self._lock = threading.Lock()

    def pattern(self, lengths: tuple[int, ...], *, is_call: bool) -> tuple[int | None, ...]:
        """The lengths, with None for each that is symbolic. Those of a call count as seen."""
        pattern: list[int | None] = list(lengths)
        for at, n in enumerate(lengths):
            is_open = at in self._open or n != self._first[at]
            if is_open and is_call:
                self._open.add(at)
            if is_open and n > 1 and self._fixings[at] < _FIXED_BY:
                pattern[at] = None
        return tuple(pattern)

    def kin(self, pattern: Hashable) -> Kin:
        with self._lock:
            return self._kins.get(pattern) or self._kins.setdefault(pattern, Kin(self))

    def note_fixed(self, symbols: Sequence[LengthSymbol | None], plan: Plan) -> None:
        for at, symbol in enumerate(symbols):
            self._fixings[at] += bool(symbol and plan.guards.fixes(symbol))


class Families:
    """Each lasts as long as a plan of its own does."""

    def __init__(self) -> None:
        self._families = weakref.WeakValueDictionary[Hashable, Family]()
        self._lock = threading.Lock()

    def of(self, shapes: Shapes, work: Work) -> Family:
        if (family := self._families.get(shapes.family)) is None:
            family = Family(shapes, work.graph().open_axes if work.varying else ())
            with self._lock:
                family = self._families.setdefault(shapes.family, family)
        return family
