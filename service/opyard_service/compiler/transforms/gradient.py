"""Replace each `gradient` node by its backward pass, from the ops' own rules."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import kind_of
from opyard._core.errors import Error, InvalidType, Rejected
from opyard_service.ir.builder import Builder, Scope
from opyard_service.ir.program import MAX_DEPTH, Fragment, Node, Program
from opyard_service.ir.rewrite import rewrite, with_regions
from opyard_service.ir.value import Value
from opyard_service.ops.common import cast, on_wide_floats
from opyard_service.ops.gradients import gradient
from opyard_service.registry.facts import facts_of
from opyard_service.registry.op import Op

_add = on_wide_floats(operator.add)


def differentiate(program: Program, builder: Builder) -> Program:
    """A backward pass is ordinary nodes, so a later `gradient` can go through it in turn."""
    tape = _Tape(builder)
    return rewrite(program, tape.rule, again=True) if tape.finds_gradient(program) else program


class _Tape:
    """It keeps the nodes so far, which a gradient goes back through."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._holds_gradient: dict[Op, bool] = {gradient: True}
        self._forward: list[Node] = []

    def finds_gradient(self, program: Program) -> bool:
        return any(
            self.is_or_holds_gradient(node.call.op) or self._has_one_inside(node)
            for node in program.nodes
        )

    def _has_one_inside(self, node: Node) -> bool:
        return bool(node.call.op.region_rule) and any(
            map(self.finds_gradient, node.regions.values())
        )

    def is_or_holds_gradient(self, op: Op) -> bool:
        if op not in self._holds_gradient:
            callees = filter(None, map(self._builder.snapshot.ops.get, op.uses or ()))
            self._holds_gradient[op] = any(map(self.is_or_holds_gradient, callees))
        return self._holds_gradient[op]

    def rule(self, node: Node) -> Fragment | None:
        builder, op = self._builder, node.call.op
        if self._has_one_inside(node):
            return Fragment([with_regions(node, lambda x: differentiate(x, builder))], node.outputs)
        if not self.is_or_holds_gradient(op):
            self._forward.append(node)
            return None
        if op is gradient:
            return _Backward(builder, node).gradients(self._forward)
        made = _expansion(builder, node)
        assert made, "an op that calls others has a body, which expands on no condition"
        if not op.no_grad:
            return made
        stops = builder.fragment(Scope.of(node), builder.trace, _stopped, made.outputs, {})
        return Fragment([*made.nodes, *stops.nodes], stops.outputs)


def _stopped(*arrays: Array) -> list[Any]:
    return list(map(xp.stop_gradient, arrays))


def _expansion(builder: Builder, node: Node) -> Fragment | None:
    """If the op is expanded for the forward pass too, `simplify` merges the two."""
    expander = builder.snapshot.expanders.get(node.call.op.key)
    if expander is None or expander.condition.first_unmet(facts_of(node.call)):
        return None
    return builder.expansion(node)


class _Backward:
    """The gradients that one node asks for."""

    def __init__(self, builder: Builder, node: Node) -> None:
        self._builder, self._node = builder, node
        self._result, *self._sources = node.reads
        self._varying = set(self._sources)
        self._gradients: dict[Value, Value] = {}
        self._nodes: list[Node] = []
        self._scope = Scope.of(node)

    def gradients(self, forward: Sequence[Node]) -> Fragment:
        self._gradients[self._result] = self._builder.constant(np.ones((), self._result.spec.dtype))
        self._pull(forward, depth=0)
        self._scope = Scope(self._node.origin)
        return Fragment(self._nodes, [self._gradient_of(each) for each in self._sources])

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
        op, self._scope = node.call.op, Scope.of(node)
        if any(kind_of(v.spec.dtype) == "c" for v in (*node.reads, *node.outputs)):
            raise InvalidType(f"A gradient cannot pass through the complex numbers of {node.call}.")
        if op.gradient_rule:
            self._by_rule(node)
        else:
            self._by_expansion(node, depth)

    def _by_expansion(self, node: Node, depth: int) -> None:
        op, first = node.call.op, len(self._nodes)
        inputs = [
            value and self._traced(_stopped, value) if at in op.no_grad_inputs else value
            for at, value in enumerate(node.inputs)
        ]
        made = depth < MAX_DEPTH and _expansion(self._builder, replace(node, inputs=inputs))
        if not made:
            raise Rejected(
                f"The op {op.name} has no gradient rule, and no expansion for {node.call}. "
                "To treat its result as a constant, pass that through stop_gradient."
            )
        self._nodes += made.nodes
        inner = self._nodes[first:]
        for own, expanded in zip(node.outputs, made.outputs, strict=True):
            if own in self._gradients:
                self._accumulate(expanded, self._gradients[own])
        self._pull(inner, depth + 1)

    def _by_rule(self, node: Node) -> None:
        op, flowing = node.call.op, self._flowing(node)

        def backward(given: list[Array], outputs: list[Array], inputs: list[Array]) -> list[Any]:
            assert op.gradient_rule is not None
            is_single = len(op.outputs) == 1 and not op.variadic_output
            both = (given[0], outputs[0]) if is_single else (given, outputs)
            attrs = node.call.attrs | ({"wanted": flowing} if op.takes_wanted else {})
            found = op.gradient_rule(*both, *op.arrange(inputs), **attrs)
            found = found if isinstance(found, tuple) else (found,)
            if len(found) != len(op.schema.inputs):
                raise Rejected(f"The gradient rule of {op.name} must give one for each input.")
            flat = op.flatten(found)
            return [_summed_to(flat[at], inputs[at]) for at in flowing]

        given = list(map(self._gradient_of, node.outputs))
        parts = self._trace(backward, given, node.outputs, node.inputs)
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
        return self._trace(function, *values)[0]

    def _trace(self, function: Any, *inputs: Any) -> Sequence[Value]:
        made = self._builder.fragment(self._scope, self._builder.trace, function, inputs, {})
        self._nodes += made.nodes
        return made.outputs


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
