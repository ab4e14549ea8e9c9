"""`If`, which is decided when a call is planned."""

from typing import Any

from opyard._array.array import Array
from opyard_service.onnx.table.common import adapts
from opyard_service.registry.signatures import Subgraph


@adapts("If")
def chosen_branch(
    cond: bool, captured: list[Array], *, then_branch: Subgraph, else_branch: Subgraph
) -> Any:
    """Each branch has an input for every value that either reads from outside."""
    return (then_branch if cond else else_branch)(*captured)
