"""Which lengths and ints of a jit function's arguments are symbolic, and which trace serves a call.

Each is static at first, and symbolic once a second value has been seen. A length of 0 or 1 is never
symbolic, since it broadcasts or is empty.
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from opyard._core.lengths import Binding, LengthSymbol
from opyard._core.spec import MAX_ELEMENTS
from opyard._tracing.lengths import Lengths
from opyard._tracing.traced_graph import TracedGraph

Pattern: TypeAlias = Sequence[int | LengthSymbol]
"""For each of a call's sizes, the symbol that a trace has for it, or else its one value."""


class Sizes(NamedTuple):
    """A call's arguments, with the lengths and the ints set apart."""

    kind: Hashable
    """All else that its trace depends on."""
    values: list[int]
    counts: list[int | None]
    """For each leaf, how many of the values are its shape. None for an int, which is one value."""

    @classmethod
    def of(cls, structure: Hashable, keys: Sequence[Any]) -> "Sizes":
        """A leaf's key is its type alone, or its type and then its shape or its value."""
        kinds, values, counts = [structure], list[int](), list[int | None]()
        for key in keys:
            kind, given = key[:2] if type(key) is tuple else (key, None)
            if type(given) is tuple:
                key = (kind, len(given), *key[2:])
                values += map(int, given)
                counts.append(len(given))
            elif kind is int and abs(given) <= MAX_ELEMENTS:
                key = int
                values.append(given)
                counts.append(None)
            else:
                counts.append(0)
            kinds.append(key)
        return cls(tuple(kinds), values, counts)

    def are_lengths(self) -> Iterator[bool]:
        for count in self.counts:
            yield from [False] if count is None else [True] * count

    def by_leaf(self, items: Sequence[Any]) -> list[Any]:
        """Given an item for each value, each leaf's shape or its int."""
        rest = iter(items)
        return [next(rest) if n is None else [next(rest) for _ in range(n)] for n in self.counts]


class Family:
    """The calls of one kind."""

    def __init__(self, first: Sizes) -> None:
        self._first, self._open = first.values, set[int]()
        self.traces: list[tuple[Pattern, TracedGraph]] = []
        """The newest first."""
        self.needs_ints = False
        """Its function has failed on symbolic lengths, and not on their values."""

    def admitting(self, sizes: Sizes) -> Iterator[tuple[TracedGraph, Binding]]:
        """Those of its traces that suit these sizes."""
        self.traces = [each for each in self.traces if not each[1].is_outdated]
        for pattern, graph in self.traces:
            binding = _binding(pattern, sizes.values)
            if binding is not None and graph.conditions.admit(binding):
                yield graph, binding

    def pattern(self, sizes: Sizes, lengths: Lengths) -> Pattern:
        """For a new trace, with symbols of `lengths`. Lengths that are equal now share one."""
        pattern: list[int | LengthSymbol] = []
        shared: dict[int, LengthSymbol] = {}
        for at, (value, is_length) in enumerate(
            zip(sizes.values, sizes.are_lengths(), strict=True)
        ):
            if value != self._first[at]:
                self._open.add(at)
            if self.needs_ints or at not in self._open or (is_length and value < 2):
                pattern.append(value)
            elif is_length:
                shared[value] = shared.get(value) or lengths.symbol(value, is_length=True)
                pattern.append(shared[value])
            else:
                pattern.append(lengths.symbol(value, is_length=False))
        return pattern


def _binding(pattern: Pattern, values: Sequence[int]) -> Binding | None:
    """None if they do not match it. No guard says that a symbol lies within its own bounds."""
    binding = Binding()
    for given, value in zip(pattern, values, strict=True):
        if isinstance(given, LengthSymbol):
            low, high = given.bounds
            if binding.setdefault(given, value) != value or not low <= value <= high:
                return None
        elif given != value:
            return None
    return binding
