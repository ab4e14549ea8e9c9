"""Computing, while planning, a value that decides a shape and that did not fold on the way."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from opyard._core.dtypes import NDArray
from opyard._core.errors import LimitExceeded
from opyard._core.lengths import same
from opyard_service.ir.binding import is_open
from opyard_service.ir.program import Node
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
        if same(wanted.spec.size, 0) and not is_open(wanted):
            return np.empty(wanted.spec.shape, wanted.spec.dtype)
        nodes = self._ancestry(wanted)
        if nodes is None or is_open(nodes):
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
        return self._arrays[wanted]

    def _ancestry(self, wanted: Value) -> list[Node] | None:
        """The nodes that are yet to run, each after those it reads."""
        nodes: list[Node] = []
        seen: set[Value] = set()
        stack: list[Value | Node] = [wanted]
        while stack:
            if isinstance(top := stack.pop(), Node):
                nodes.append(top)
            elif top.constant is None and top not in seen and top not in self._arrays:
                if (node := self._makers.get(top)) is None:
                    return None
                seen.update(node.outputs)
                stack += [node, *node.reads]
        return nodes
