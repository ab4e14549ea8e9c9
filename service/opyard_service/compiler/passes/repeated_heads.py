"""Let attention read keys and values where they lie, if the code repeats them for grouped heads."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.lengths import same
from opyard_service.ir.builder import Builder, Scope
from opyard_service.ir.program import Fragment, Node, Program
from opyard_service.ir.rewrite import rewrite, within_regions
from opyard_service.ir.value import Value
from opyard_service.ops.attention import attention
from opyard_service.registry.selection import Selector


class _Repeat(NamedTuple):
    """`xp.repeat` of one axis, and then a transpose."""

    spread: Value
    """A broadcast, which has each element's copies along the axis after `axis`."""
    axis: int
    order: list[int]

    @property
    def groups(self) -> int:
        return self.spread.spec.shape[self.axis]

    def undone(self, spread: Array) -> Any:
        return xp.permute_dims(spread[(slice(None),) * (self.axis + 1) + (0,)], self.order)


def share_repeated_heads(program: Program, selector: Selector) -> Program:
    program = within_regions(program, lambda region: share_repeated_heads(region, selector))
    if not any(node.call.op is attention for node in program.nodes):
        return program
    builder, makers = Builder(selector.snapshot, poll=selector.poll), dict[Value, Node]()

    def rule(node: Node) -> Fragment | None:
        makers[node.outputs[0]] = node
        call = node.call
        if call.op is not attention or call[0].ndim < 3:
            return None
        q, k, v, mask = node.inputs
        of_k, of_v = _repeat_of_heads(k, makers), _repeat_of_heads(v, makers)
        if not (of_k and of_v and same(of_k.groups, of_v.groups)):
            return None
        kernel = selector.at(node).choose(call).kernel
        if not (kernel and kernel.is_built_in and same(call[0].shape[-3], call[1].shape[-3])):
            return None

        def grouped(q: Array, k: Array, v: Array, mask: Array | None) -> Any:
            return xp.attention(q, of_k.undone(k), of_v.undone(v), mask, grouped=True, **call.attrs)

        operands = [q, of_k.spread, of_v.spread, mask]
        made = builder.fragment(Scope.of(node), builder.trace, grouped, operands, {})
        nodes = [_as_variant(x, call.variant) if x.call.op is attention else x for x in made.nodes]
        return Fragment(nodes, made.outputs).named_as(node)

    return rewrite(program, rule).pruned()


def _as_variant(node: Node, variant: Any) -> Node:
    call = copy.copy(node.call)
    call.variant = variant
    return replace(node, call=call)


def _repeat_of_heads(value: Value | None, makers: Mapping[Any, Node]) -> _Repeat | None:
    order = list(range(value.spec.ndim if value else 0))
    while (node := makers.get(value)) and node.call.op.name in ("permute_dims", "matrix_transpose"):
        assert node.call.axes is not None
        order, value = list(map(node.call.axes.inputs[0].index, order)), node.inputs[0]
    if len(order) < 3 or not node or node.call.op.name != "reshape":
        return None
    axis, old, new = order[-3], node.call[0].shape, node.call.out.shape
    if len(old) != len(new) + 1 or not same(
        (old[:axis], old[axis + 2 :]), (new[:axis], new[axis + 1 :])
    ):
        return None
    node = makers.get(node.inputs[0])
    while node and node.call.op.name == "copy":
        node = makers.get(node.inputs[0])
    if not node or node.call.op.name != "broadcast_to" or not node.call.out.size:
        return None
    is_repeated = same((*(1,) * len(old), *node.call[0].shape)[axis + 1 - len(old)], 1)
    return _Repeat(node.outputs[0], axis, order) if is_repeated else None
