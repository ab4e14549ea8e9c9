"""Move a reshape ahead of the elementwise ops that end a matmul or a convolution.

A group cannot span a reshape, but an epilogue can start with one. So `gelu((x @ w + b).reshape(s))`
becomes `gelu((x @ w).reshape(s) + b)`, which is one step.
"""

import collections
from typing import Any

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.lengths import same
from opyard._core.spec import Shape
from opyard_service.ir.builder import Builder, Scope
from opyard_service.ir.program import Fragment, Node, Program
from opyard_service.ir.rewrite import rewrite, within_regions
from opyard_service.ir.rules import Map
from opyard_service.ir.strides import Strided
from opyard_service.ir.value import Value
from opyard_service.ops.common import broadcast_axes
from opyard_service.ops.views import broadcast_to, reshape
from opyard_service.registry.selection import Selector

_MOST_MOVED = 16
"""Of the ops that one reshape passes, each of which is one more level of a rewrite."""


def hoist_reshapes(program: Program, selector: Selector) -> Program:
    program = within_regions(program, lambda region: hoist_reshapes(region, selector))
    if not (ends := _ends_before_reshapes(program, selector)):
        return program
    builder, makers = Builder(selector.snapshot, poll=selector.poll), dict[Value, Node]()

    def ahead(maker: Node, shape: Shape) -> Any:
        operands = builder.trace(
            _reshaped, [list(maker.reads)], {"old": maker.call.out.shape, "new": shape}
        )
        return builder.add(maker.call.op, operands, dict(maker.call.attrs))

    def rule(node: Node) -> Fragment | None:
        if node.outputs[0] in ends:
            makers[node.outputs[0]] = node
        if node.call.op is not reshape or (maker := makers.get(next(node.reads))) is None:
            return None
        if not _has_views_of_operands(maker, node.call.out.shape):
            return None
        return builder.fragment(Scope.of(maker), ahead, maker, node.call.out.shape).named_as(node)

    return rewrite(program, rule, again=True).pruned()


def _ends_before_reshapes(program: Program, selector: Selector) -> set[Value]:
    """The results of elementwise ops on the way from a kernel that takes an epilogue to a reshape,
    after which more such ops follow. Nothing else reads any of them."""
    readers: collections.defaultdict[Value, set[Node | None]] = collections.defaultdict(set)
    for value in program.outputs:
        readers[value].add(None)
    for node in program.nodes:
        for value in node.reads:
            readers[value].add(node)

    def is_elementwise(node: Node | None) -> bool:
        if node is None or not isinstance(rule := node.call.loop, Map) or rule.counts:
            return False
        axes = node.call.axes
        is_plain = (
            None not in node.inputs and axes and axes.inputs == broadcast_axes(node.call).inputs
        )
        return bool(is_plain) and not (
            node.has_effect or selector.at(node).choose(node.call).claims
        )

    ends: set[Value] = set()
    for node in program.nodes:
        kernel = selector.at(node).choose(node.call).kernel
        if not (kernel and kernel.takes_epilogue):
            continue
        way: list[Value] = []
        last: Node = node
        while len(after := readers[last.outputs[0]]) == 1 and len(way) < _MOST_MOVED:
            (reader,) = after
            if reader and reader.call.op is reshape:
                ends.update(way if all(map(is_elementwise, readers[reader.outputs[0]])) else ())
            if not (
                reader
                and is_elementwise(reader)
                and same(reader.call.out.shape, node.call.out.shape)
            ):
                break
            way.append((last := reader).outputs[0])
    return ends


def _has_views_of_operands(node: Node, shape: Shape) -> bool:
    """A broadcast operand must not be spread out in memory, to take this shape."""
    assert broadcast_to.view is not None
    spread = (broadcast_to.view(Strided.dense(x), node.call.out.shape) for x in node.call.given)
    return all(each.reshaped(shape) is not None for each in spread)


def _reshaped(operands: list[Array], *, old: Shape, new: Shape) -> list[Any]:
    spread = (x if not x.ndim or same(x.shape, old) else xp.broadcast_to(x, old) for x in operands)
    return [xp.reshape(x, new) if x.ndim else x for x in spread]
