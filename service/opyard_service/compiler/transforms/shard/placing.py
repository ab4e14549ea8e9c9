"""Choose the workers on which each node runs."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from opyard._core.sbp import BROADCAST, Sharding
from opyard_service.ir.program import Node, Program
from opyard_service.ir.value import Value

Placement: TypeAlias = tuple[int, ...]


def place_nodes(
    program: Program, given: Mapping[Value, Sharding], default: Placement
) -> dict[Node, Placement]:
    """A node runs where all its inputs already are. Failing that, it goes to the input that took
    the fewest steps to compute, as a layer's weights did, and of those to the largest. A node with
    no input on the cluster runs where its first reader does."""
    homes = {value: each.placement for value, each in given.items()}
    visited = {value: {home} for value, home in homes.items()}
    steps = dict.fromkeys(given, 0)
    placed: dict[Node, Placement] = {}

    def is_at(value: Value, placement: Placement) -> bool:
        is_everywhere = value in given and given[value].sbp == BROADCAST
        return placement in visited[value] or (is_everywhere and {*placement} <= {*homes[value]})

    for node in program.nodes:
        reads = [value for value in node.reads if value in homes]
        reads.sort(key=lambda value: (steps[value], -value.spec.nbytes))
        choices = [_asked(node)] if _asked(node) else [homes[value] for value in reads]
        if not choices:
            continue
        ready = (each for each in choices if all(is_at(value, each) for value in reads))
        placed[node] = placement = next(ready, choices[0])
        for value in reads:
            visited[value].add(placement)
        count = max((steps[value] for value in reads), default=0) + (not node.call.op.view)
        for value in node.outputs:
            homes[value], visited[value], steps[value] = placement, {placement}, count
    return _with_the_rest(program.nodes, placed, default)


def _asked(node: Node) -> Placement:
    """Where a node's outputs are to be, if it says."""
    attrs = node.call.attrs
    if not node.call.op.steers_sharding or not attrs["placement"]:
        return ()
    placement: Placement = attrs["placement"]
    return (placement[attrs["index"]],) if "index" in attrs else placement


def _with_the_rest(
    nodes: Sequence[Node], placed: dict[Node, Placement], default: Placement
) -> dict[Node, Placement]:
    wanted: dict[Value, Placement] = {}
    for node in reversed(nodes):
        readers = (wanted[value] for value in node.outputs if value in wanted)
        placement = placed.setdefault(node, next(readers, default))
        wanted.update(dict.fromkeys(node.reads, placement))
    return placed
