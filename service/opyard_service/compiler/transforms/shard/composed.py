"""Which nodes stay whole on a cluster, although no kernel claims them."""

from opyard_service.compiler.transforms.axes.derived import expansion_of
from opyard_service.ir.program import MAX_DEPTH
from opyard_service.registry.op import Call
from opyard_service.registry.snapshot import Snapshot


def is_better_whole(call: Call, snapshot: Snapshot) -> bool:
    """For a call that no kernel claims. A reshape in its expansion may lose a split that its own
    rule allows. Any other expansion allows as much, and a reduction in it allows more."""
    op = call.op
    if call.axes is None or op.version or op.headers:
        return False
    return any(each.op.key == "reshape" for each in _primitives(call, snapshot))


def _primitives(call: Call, snapshot: Snapshot, depth: int = 0) -> list[Call]:
    expansion = expansion_of(call, snapshot) if depth < MAX_DEPTH else None
    if expansion is None:
        return [call]
    return [
        leaf for each in expansion.nodes for leaf in _primitives(each.call, snapshot, depth + 1)
    ]
