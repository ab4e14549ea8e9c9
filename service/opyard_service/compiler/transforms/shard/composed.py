"""Which nodes stay whole on a cluster, where an op with no axis rule would run broadcast."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from opyard._core.errors import Error
from opyard_service.ir.builder import Builder
from opyard_service.ir.program import MAX_DEPTH, Node
from opyard_service.ir.rules import MIXED, AxisMapping, AxisRule
from opyard_service.ir.value import Value
from opyard_service.registry.snapshot import Snapshot


def is_better_whole(node: Node, snapshot: Snapshot) -> bool:
    """For a node that no kernel claims. A reshape in its expansion may lose a split that its own
    rule allows. Any other expansion allows as much, and a reduction in it allows more."""
    op = node.call.op
    if node.call.axes is None or op.version or op.headers:
        return False
    return any(each.call.op.key == "reshape" for each in _primitives(node, snapshot))


def _primitives(node: Node, snapshot: Snapshot, depth: int = 0) -> list[Node]:
    expansion = _expansion(node, snapshot) if depth < MAX_DEPTH else None
    if expansion is None:
        return [node]
    return [leaf for each in expansion.nodes for leaf in _primitives(each, snapshot, depth + 1)]


class _Expansion(NamedTuple):
    inputs: Sequence[Value | None]
    nodes: Sequence[Node]
    outputs: Sequence[Value]


def _expansion(node: Node, snapshot: Snapshot) -> _Expansion | None:
    """On inputs of its own, which are all distinct and none constant."""
    if node.call.op.key not in snapshot.expanders:
        return None
    inputs = [Value("", spec) if spec else None for spec in node.call.inputs]
    with contextlib.suppress(Error):
        alone = Node(None, node.call, inputs, node.outputs)
        return _Expansion(inputs, *Builder(snapshot).expansion(alone))
    return None


def can_be_split(node: Node, snapshot: Snapshot) -> bool:
    """For a node that a kernel claims. With no rule of its own, its call gets one from its
    expansion, if some axis passes through all of that."""
    call = node.call
    if call.axes is not None:
        return True
    if (expansion := _expansion(node, snapshot)) is None:
        return False
    inputs, nodes, outputs = expansion
    mappings: list[list[AxisMapping]] = [
        [MIXED] * (spec.ndim if spec else 0) for spec in call.inputs
    ]
    for axis in range(min(spec.ndim for spec in call.outputs)):
        cuts = _cuts(nodes, dict.fromkeys(outputs, axis)) or {}
        for own, value in zip(mappings, inputs, strict=True):
            if value and (cut := cuts.get(value)) is not None:
                own[cut] = axis
    if all(mapping is MIXED for own in mappings for mapping in own):
        return False
    call.axes = AxisRule(tuple(map(tuple, mappings)))
    return True


def _cuts(nodes: Sequence[Node], outputs: dict[Value, int]) -> dict[Value, int | None] | None:
    """Where each value must be cut, for the outputs to be. None is a value that is needed whole."""
    cuts: dict[Value, int | None] = dict(outputs)
    for node in reversed(nodes):
        wanted = {cuts[value] for value in node.outputs if value in cuts}
        if len(wanted) > 1:
            return None
        for axis in wanted:
            rule = node.call.axes
            having = dict(rule.having(axis)) if rule and axis is not None else {}
            if axis is not None and not (having and rule and not rule.sized_by):
                return None
            for at, value in enumerate(node.inputs):
                if value and cuts.setdefault(value, having.get(at)) != having.get(at):
                    return None
    is_baked = any(value.constant is not None and cut is not None for value, cut in cuts.items())
    return None if is_baked else cuts
