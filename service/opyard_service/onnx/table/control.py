"""`If`, which is decided when a call is planned."""

from collections.abc import Sequence
from typing import Any

from opyard._array.array import Array
from opyard._array.symbol import RECORDING, value_of
from opyard._core.graph import Graph, Node
from opyard_service.ir.builder import Builder
from opyard_service.ir.replay import replay
from opyard_service.ir.value import Value
from opyard_service.onnx.table.common import adapts


@adapts("If")
def chosen_branch(
    cond: bool, captured: list[Array], *, then_branch: Graph, else_branch: Graph
) -> list[Value]:
    """Each branch has an input for every value that either reads from outside."""
    builder = RECORDING.get()
    assert isinstance(builder, Builder)

    def call(node: Node, args: list[Any], kwargs: dict[str, Any]) -> Sequence[Value]:
        return builder.call(node.op, args, kwargs)

    branch = then_branch if cond else else_branch
    return replay(branch, builder.snapshot, list(map(value_of, captured)), call, {})[0]
