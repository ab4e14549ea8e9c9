"""Computing, while planning, a value that decides a shape and that did not fold on the way."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, TypeAlias

from opyard._core.dtypes import NDArray, kind_of
from opyard._core.errors import LimitExceeded
from opyard._core.lengths import GUARDS
from opyard._core.spec import Spec
from opyard_service.ir.binding import guarded, is_open, later, symbols_of
from opyard_service.ir.constants import MAX_FOLDED_ELEMENTS, as_objects
from opyard_service.ir.measures import as_fixed, as_integers
from opyard_service.ir.program import Node, Program
from opyard_service.ir.value import Value
from opyard_service.registry.op import Call

MAX_EVALUATED_ELEMENTS = 2**24

Expanded: TypeAlias = Callable[[Call, Sequence[Any]], list[NDArray] | None]
"""Computes an op that has no reference kernel, if it can."""


class Evaluator:
    def __init__(self, makers: Mapping[Value, Node], expanded: Expanded) -> None:
        self._makers = makers
        self._expanded = expanded
        self._arrays: dict[Value, NDArray] = {}
        self._elements = 0

    def array(self, wanted: Value) -> NDArray | None:
        """None if it depends on an input, a weight or a symbolic length."""
        nodes = self._ancestry(wanted, self._arrays)
        if nodes is None or is_open([wanted, *nodes]):
            return None
        self._elements += sum(value.spec.size for node in nodes for value in node.outputs)
        if self._elements > MAX_EVALUATED_ELEMENTS:
            raise LimitExceeded(
                f"Shapes are computed from at most {MAX_EVALUATED_ELEMENTS:,} elements in all."
            )
        for node in nodes:
            given = [value and self._arrays.get(value, value.constant) for value in node.inputs]
            call = node.call
            arrays = (
                call.computed(given) if call.op.reference_kernel else self._expanded(call, given)
            )
            if arrays is None:
                return None
            self._arrays.update(zip(node.outputs, arrays, strict=True))
        return self._arrays.get(wanted, wanted.constant)

    def from_lengths(self, wanted: Value) -> NDArray | None:
        """A few numbers that follow from symbolic lengths in no simple way, as `floor(n * 0.4)`
        does. Integers stay symbolic, and are computed when a plan is bound. Others are guarded."""
        nodes = self._ancestry(wanted, ())
        if nodes is None or GUARDS.get().supposes(symbols_of(nodes)):
            return None
        are_small = all(is_small(value.spec) for node in nodes for value in node.outputs)
        if not (are_small and all(node.call.op.reference_kernel for node in nodes)):
            return None
        spec, program = wanted.spec, Program((), nodes, [wanted])
        if kind_of(spec.dtype) in "iu":
            return as_objects(later(_computed, program)).reshape(spec.shape)
        return as_fixed(guarded(_computed, program), spec)

    def _ancestry(self, wanted: Value, known: Container[Value]) -> list[Node] | None:
        """The nodes that are yet to run, each after those it reads."""
        nodes: list[Node] = []
        seen: set[Value] = set()
        stack: list[Value | Node] = [wanted]
        while stack:
            if isinstance(top := stack.pop(), Node):
                nodes.append(top)
            elif top.constant is None and top not in seen and top not in known:
                if (node := self._makers.get(top)) is None:
                    return None
                seen.update(node.outputs)
                stack += [node, *node.reads]
        return nodes


def is_small(spec: Spec) -> bool:
    return type(spec.size) is int and spec.size <= MAX_FOLDED_ELEMENTS


def _computed(program: Program) -> tuple[int, ...]:
    arrays: dict[Value, NDArray] = {}
    for node in program.nodes:
        given = [value and arrays.get(value, value.constant) for value in node.inputs]
        arrays.update(zip(node.outputs, node.call.computed(given), strict=True))
    return tuple(as_integers(arrays[program.outputs[0]]))
