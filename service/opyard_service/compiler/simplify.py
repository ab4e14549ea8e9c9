"""Merge duplicate nodes, and drop those that do nothing or that nothing reads."""

from collections.abc import Hashable, Sequence

from opyard_service.registry.program import Node, Program, Value


def simplify(program: Program) -> Program:
    return _drop_dead_nodes(_merge_duplicates(program))


def _merge_duplicates(program: Program) -> Program:
    results = set(program.outputs)
    replacements: dict[Value, Value] = {}
    seen: dict[Hashable, Node] = {}
    kept: list[Node] = []
    for original in program.nodes:
        node, call = original.rewired(replacements), original.call
        # A result is the caller's own array, so it is not swapped for one of their inputs.
        if call.op.is_identity and call.op.is_identity(call) and results.isdisjoint(node.outputs):
            same: Sequence[Value] = list(node.reads)
        else:
            same = seen.setdefault((call, *node.inputs), node).outputs
        if same is node.outputs:
            kept.append(node)
        else:
            replacements.update(zip(node.outputs, same, strict=True))
    return program.rebuilt(kept, replacements)


def _drop_dead_nodes(program: Program) -> Program:
    needed: set[Value | None] = set(program.outputs)
    kept: list[Node] = []
    # Nodes are in dependency order, so a backward walk meets each reader before its producer.
    for node in reversed(program.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            kept.append(node)
    return program.rebuilt(kept[::-1], {})
