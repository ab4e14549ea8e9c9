"""Replace each `gradient` node by its backward pass, from the ops' own rules."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import kind_of
from opyard._core.errors import Error, InvalidType, Rejected
from opyard_service.ir.builder import MAX_DEPTH, Builder
from opyard_service.ir.program import Node, Program
from opyard_service.ir.value import Value
from opyard_service.ops.common import cast, on_wide_floats
from opyard_service.ops.gradients import gradient
from opyard_service.registry.facts import facts_of
from opyard_service.registry.op import Op

_add = on_wide_floats(operator.add)


def differentiate(program: Program, builder: Builder) -> Program:
    """A backward pass is ordinary nodes, so a later `gradient` can go through it in turn."""
    tape = _Tape(builder)
    if not any(tape.is_or_holds_gradient(node.call.op) for node in program.nodes):
        return program
    builder.folding = False
    tape.add(program.nodes)
    return program.rebuilt(builder.nodes, tape.replacements)


class _Tape:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._holds_gradient: dict[Op, bool] = {gradient: True}
        self._nodes: list[Node] = []
        self.replacements: dict[Value, Value] = {}

    def is_or_holds_gradient(self, op: Op) -> bool:
        if op not in self._holds_gradient:
            callees = filter(None, map(self._builder.snapshot.ops.get, op.uses or ()))
            self._holds_gradient[op] = any(map(self.is_or_holds_gradient, callees))
        return self._holds_gradient[op]

    def add(self, nodes: Iterable[Node]) -> None:
        """Leaves the builder with all the nodes so far."""
        builder = self._builder
        for original in nodes:
            node, builder.nodes = original.rewired(self.replacements), self._nodes
            if not self.is_or_holds_gradient(node.call.op):
                self._nodes.append(node)
                continue
            if node.call.op is gradient:
                outputs = _Backward(builder, node).gradients()
            else:
                builder.nodes = []
                outputs = list(_expansion(builder, node) or ())
                if node.call.op.no_grad:
                    outputs = [_stopped(builder, each) for each in outputs]
                self.add(builder.nodes)
            for old, new in zip(node.outputs, outputs, strict=True):
                self.replacements[old] = self.replacements.get(new, new)
        builder.nodes = self._nodes


def _stopped(builder: Builder, value: Value) -> Value:
    return builder.trace(xp.stop_gradient, [value], {})[0]


def _expansion(builder: Builder, node: Node) -> Sequence[Value] | None:
    """If the op is expanded for the forward pass too, `simplify` merges the two."""
    expander = builder.snapshot.expanders.get(node.call.op.key)
    if expander is None or expander.condition.first_unmet(facts_of(node.call)):
        return None
    builder.origin, builder.label = node.origin, node.label
    return builder.expand(node)


class _Backward:
    """The gradients that one node asks for. It reads the builder's nodes, and adds to them."""

    def __init__(self, builder: Builder, node: Node) -> None:
        self._builder, self._node = builder, node
        self._result, *self._sources = node.reads
        self._varying = set(self._sources)
        self._gradients: dict[Value, Value] = {}

    def gradients(self) -> list[Value]:
        forward = list(self._builder.nodes)
        self._builder.origin = self._node.origin
        self._gradients[self._result] = self._builder.constant(np.ones((), self._result.spec.dtype))
        self._pull(forward, depth=0)
        self._builder.origin, self._builder.label = self._node.origin, None
        return [self._gradient_of(each) for each in self._sources]

    def _pull(self, nodes: Sequence[Node], depth: int) -> None:
        path = []
        for node in nodes:
            if not node.call.op.no_grad and self._flowing(node):
                self._varying.update(v for v in node.outputs if kind_of(v.spec.dtype) in "fc")
                path.append(node)
        for node in reversed(path):
            if any(each in self._gradients and each in self._varying for each in node.outputs):
                try:
                    self._through(node, depth)
                except Error as error:
                    error.context.setdefault("node", node.origin or "")
                    raise

    def _flowing(self, node: Node) -> list[int]:
        """The positions of the inputs that a gradient would flow to."""
        stops = node.call.op.no_grad_inputs
        return [at for at, v in enumerate(node.inputs) if v in self._varying and at not in stops]

    def _through(self, node: Node, depth: int) -> None:
        builder, op = self._builder, node.call.op
        builder.origin, builder.label = node.origin, node.label
        if any(kind_of(v.spec.dtype) == "c" for v in (*node.reads, *node.outputs)):
            raise InvalidType(f"A gradient cannot pass through the complex numbers of {node.call}.")
        if op.gradient_rule:
            self._by_rule(node)
        else:
            self._by_expansion(node, depth)

    def _by_expansion(self, node: Node, depth: int) -> None:
        builder, op = self._builder, node.call.op
        first = len(builder.nodes)
        inputs = [
            value and _stopped(builder, value) if at in op.no_grad_inputs else value
            for at, value in enumerate(node.inputs)
        ]
        outputs = depth < MAX_DEPTH and _expansion(builder, replace(node, inputs=inputs))
        if not outputs:
            raise Rejected(
                f"The op {op.name} has no gradient rule, and no expansion for {node.call}. "
                "To treat its result as a constant, pass that through stop_gradient."
            )
        inner = builder.nodes[first:]
        for own, expanded in zip(node.outputs, outputs, strict=True):
            if own in self._gradients:
                self._accumulate(expanded, self._gradients[own])
        self._pull(inner, depth + 1)

    def _by_rule(self, node: Node) -> None:
        op, flowing = node.call.op, self._flowing(node)

        def backward(given: list[Array], outputs: list[Array], inputs: list[Array]) -> list[Any]:
            assert op.gradient_rule is not None
            is_single = len(op.outputs) == 1 and not op.variadic_output
            both = (given[0], outputs[0]) if is_single else (given, outputs)
            found = op.gradient_rule(*both, *op.arrange(inputs), **node.call.attrs)
            found = found if isinstance(found, tuple) else (found,)
            if len(found) != len(op.schema.inputs):
                raise Rejected(f"The gradient rule of {op.name} must give one for each input.")
            flat = op.flatten(found)
            return [_summed_to(flat[at], inputs[at]) for at in flowing]

        given = list(map(self._gradient_of, node.outputs))
        parts = self._builder.trace(backward, [given, node.outputs, node.inputs], {})
        for at, part in zip(flowing, parts, strict=True):
            if part and (value := node.inputs[at]):
                self._accumulate(value, part)

    def _accumulate(self, value: Value, part: Value) -> None:
        """A total of several 16-bit parts stays in float32 until it is read."""
        known = self._gradients.get(value)
        self._gradients[value] = self._traced(_add, known, part) if known else part

    def _gradient_of(self, value: Value) -> Value:
        if total := self._gradients.get(value):
            return self._traced(lambda total: cast(total, value.spec.dtype), total)
        return self._traced(xp.zeros_like, value)

    def _traced(self, function: Any, *values: Value) -> Value:
        return self._builder.trace(function, values, {})[0]


def _summed_to(part: Any, x: Array) -> Any:
    """An input's gradient, from what a rule gave for it as it was broadcast and promoted."""
    if part is None:
        return None
    added = list(range(part.ndim - x.ndim))
    shared = range(-min(part.ndim, x.ndim), 0)
    if stretched := [at for at in shared if x.shape[at] == 1 != part.shape[at]]:
        part = xp.sum(part, axis=added + stretched, keepdims=True)
        part = xp.squeeze(part, added) if added else part
    elif added:
        part = xp.sum(part, axis=added)
    part = cast(part, x.dtype)
    return part if part.shape == x.shape else xp.broadcast_to(part, x.shape)
