"""Merge duplicate nodes, and drop those that do nothing or that nothing reads."""

from collections.abc import Hashable

from opyard_service.ir.program import Fragment, Node, Program
from opyard_service.ir.rewrite import rewrite, within_regions


def simplify(program: Program) -> Program:
    results = set(program.outputs)
    seen: dict[Hashable, Node] = {}

    def merge(node: Node) -> Fragment | None:
        call = node.call
        # A result is the caller's own array, so it is not swapped for one of their inputs.
        if call.op.is_identity and call.op.is_identity(call) and results.isdisjoint(node.outputs):
            return Fragment((), list(node.reads))
        first = seen.setdefault((call, *node.inputs), node)
        return None if first is node else Fragment((), first.outputs)

    return within_regions(rewrite(program, merge).pruned(), simplify)
