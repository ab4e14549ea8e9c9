"""Turning a tensor that decides a shape into a constant, whose elements may be symbolic."""

import itertools
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field

import numpy as np

from opyard._core.dtypes import kind_of
from opyard._core.errors import InvalidValue
from opyard._core.lengths import GUARDS, is_supposed, supposed_length
from opyard_service.ir.constants import MAX_FOLDED_ELEMENTS, Constants, as_objects
from opyard_service.ir.evaluation import Evaluator, Expanded, is_small
from opyard_service.ir.measures import DependsOnData, as_fixed
from opyard_service.ir.program import Node
from opyard_service.ir.rules import Map
from opyard_service.ir.value import Value

_MOST_FOLLOWED = 16
"""How far back a length is followed through arithmetic, before it is measured where it is."""


@dataclass
class Level:
    """The program, or a region in it, while it is being built."""

    outer_nodes: list[Node] = field(default_factory=list)
    """Those before the node that will hold it."""
    own: set[Value] = field(default_factory=set)
    """Of a region: its inputs, and what its nodes compute."""
    resolved: dict[Hashable, Value] = field(default_factory=dict)
    """The constants that stand for its values, wherever those decide a shape."""
    weights: list[Value] = field(default_factory=list)
    is_dynamic: bool = False
    """One of its own values decides a shape."""
    borrowed: list[Value] = field(default_factory=list)
    """Of a region: the values from outside that decide its shapes."""
    is_lazy: bool = False
    """It takes those for its own, so they are measured only if it runs."""


class Resolver:
    """It computes a value now if it can, and otherwise follows it back to what must be measured.
    A region's own data has no one value, so its integers are only supposed."""

    def __init__(
        self,
        makers: Mapping[Value, Node],
        constants: Constants,
        expanded: Expanded,
        measure: Callable[[Value, str], list[int]],
    ) -> None:
        """`measure` gives the integers of a value outside any region, and is told its reader."""
        self._makers, self._constants, self._measure = makers, constants, measure
        self.evaluator = Evaluator(makers, expanded)
        self.levels = [Level()]
        """The outermost first."""

    def resolved(self, value: Value, reader: str, depth: int = 0) -> Value:
        if value.constant is not None:
            return value
        inner = self.levels[:0:-1]
        level = next((x for x in inner if value in x.own or x.is_lazy), self.levels[0])
        is_borrowed = level.is_lazy and value not in level.own
        if value not in level.resolved:
            if not depth and (array := self.evaluator.array(value)) is not None:
                return self._constants.of(array)
            found = None
            if not is_borrowed:
                found = self._followed(value, reader, depth) or self._from_lengths(value)
            level.resolved[value] = found or self._measured(value, level, reader)
        for each in itertools.takewhile(lambda x: value not in x.own, inner):
            each.borrowed.append(value)
        return level.resolved[value]

    def _followed(self, value: Value, reader: str, depth: int) -> Value | None:
        """So `i + 3` is known to be 3 more than `i`, and a shape's fixed lengths stay fixed."""
        node = self._makers.get(value)
        if node is None or depth == _MOST_FOLLOWED or not node.call.op.folds_lengths:
            return None
        # An index that is not known would be fixed, or if it is supposed, be out of bounds.
        at = node.call.op.checked_input
        if at is not None and (index := node.inputs[at]) and self.evaluator.array(index) is None:
            return None
        specs = [each.spec for each in (*node.reads, *node.outputs)]
        if not all(kind_of(x.dtype) in "bi" and is_small(x) for x in specs):
            return None
        try:
            inputs = [each and self.resolved(each, reader, depth + 1) for each in node.inputs]
        except DependsOnData:  # a bool cannot be supposed, but an integer that it selects can
            return None
        guards = GUARDS.get()
        doubts, folded = guards.doubts, self._constants.folded(node.call, inputs)
        found = folded[node.outputs.index(value)] if folded else None
        # As for `minimum(i, 3)`, where the answer came from the hint of a supposed `i`.
        is_guess = found and _are_supposed(*inputs) and not _are_supposed(found)
        if is_guess and isinstance(node.call.loop, Map):
            guards.doubts = doubts
            return None
        return found

    def _from_lengths(self, value: Value) -> Value | None:
        if (array := self.evaluator.from_lengths(value)) is None:
            return None
        return self._constants.of(array, weak=value.spec.weak, dtype=value.spec.dtype)

    def _measured(self, value: Value, level: Level, reader: str) -> Value:
        spec = value.spec
        if not is_small(spec) or kind_of(spec.dtype) == "c":
            raise InvalidValue(
                f"The shapes of {reader} cannot depend on {spec}, but only on up to "
                f"{MAX_FOLDED_ELEMENTS} real numbers."
            )
        if not spec.size:
            return self._constants.of(np.empty(spec.shape, spec.dtype))
        if level is self.levels[0]:
            integers = self._measure(value, reader)
        else:
            level.is_dynamic = True
            integers = [supposed_length() for _ in range(spec.size)]
        if kind_of(spec.dtype) in "bf":
            if is_supposed(integers):
                raise DependsOnData(f"The shapes of {reader} depend on the data in {spec}.")
            return self._constants.of(as_fixed(integers, spec))
        elements = as_objects(integers).reshape(spec.shape)
        return self._constants.of(elements, weak=spec.weak, dtype=spec.dtype)


def _are_supposed(*constants: Value | None) -> bool:
    arrays = (each.constant for each in constants if each)
    return is_supposed([each.tolist() for each in arrays if each is not None])
