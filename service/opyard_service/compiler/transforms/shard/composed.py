"""Which nodes stay whole on a cluster, where an op with no axis rule would run broadcast."""

import contextlib

from opyard._core.errors import Error
from opyard_service.compiler.transforms.axes.passages import Batch, Cut, Parts
from opyard_service.compiler.transforms.axes.walk import Walk
from opyard_service.ir.builder import Builder
from opyard_service.ir.program import MAX_DEPTH, Node, Program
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


def _expansion(node: Node, snapshot: Snapshot) -> Program | None:
    """On inputs of its own, which are all distinct and none constant."""
    if node.call.op.key not in snapshot.expanders:
        return None
    inputs = [Value("", spec) if spec else None for spec in node.call.inputs]
    with contextlib.suppress(Error):
        alone = Node(None, node.call, inputs, node.outputs)
        return Program(list(alone.reads), *Builder(snapshot).expansion(alone))
    return None


def can_be_split(node: Node, snapshot: Snapshot) -> bool:
    """For a node that a kernel claims. With no rule of its own, its call gets one from its
    expansion, if some axis passes through all of that."""
    call = node.call
    if call.axes is not None:
        return True
    if (expansion := _expansion(node, snapshot)) is None:
        return False
    mappings: list[list[AxisMapping]] = [[MIXED] * (x.ndim if x else 0) for x in call.inputs]
    of_given = [own for own, spec in zip(mappings, call.inputs, strict=True) if spec]
    for axis in range(min(spec.ndim for spec in call.outputs)):
        for own, cut in zip(of_given, _cuts(expansion, axis), strict=False):
            if isinstance(cut, Cut):
                own[cut.axis] = axis
    if all(mapping is MIXED for own in mappings for mapping in own):
        return False
    call.axes = AxisRule(tuple(map(tuple, mappings)))
    return True


def _cuts(expansion: Program, axis: int) -> Parts:
    """Where the inputs must be cut for the outputs to be, if nothing else must. The kernel gets
    only its inputs, so no constant, fill or attribute may run along the axis."""
    batch = Batch(expansion.outputs[0].spec.shape[axis] or 1, ())
    inputs, outputs = (None,) * len(expansion.inputs), (Cut(axis),) * len(expansion.outputs)
    walk = Walk.of(batch, expansion, inputs, outputs)
    from_inputs = set(expansion.inputs)
    for node, found in walk.passages.items():
        if found and node.call.given and node.call.axes and not node.call.axes.sized_by:
            from_inputs.update(node.outputs)
    if any(any(x) and (len(x) > 1 or v not in from_inputs) for v, x in walk.wanted.items()):
        return ()
    return tuple(next(iter(walk.wanted[value]), None) for value in expansion.inputs)
