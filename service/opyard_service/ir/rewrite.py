"""The walk that passes share: each node is offered to a rule, which may replace it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from opyard._core.errors import Error, Rejected
from opyard_service.ir.program import MAX_DEPTH, Fragment, Node, Program
from opyard_service.ir.value import Value
from opyard_service.registry.op import Call

Rule: TypeAlias = Callable[[Node], Fragment | None]
"""Gives what takes a node's place, or None to keep it. The node already reads what took the place
of its inputs."""


def rewrite(
    program: Program, rule: Rule, *, again: bool = False, notes: Sequence[str] = ()
) -> Program:
    """With `again`, the nodes that the rule makes are offered to it too. It may add to `notes`."""
    walk = _Walk(rule, again)
    for node in program.nodes:
        try:
            walk.visit(node, depth=0)
        except Error as error:
            error.context.setdefault("node", node.origin or "")
            raise
    return program.rebuilt(walk.nodes, walk.replacements, notes)


def within_regions(program: Program, change: Callable[[Program], Program]) -> Program:
    """Apply a pass to the regions of each loop and branch. Their notes become the program's."""
    if not any(node.call.op.region_rule for node in program.nodes):
        return program
    calls: dict[Call, Call] = {}
    notes: list[str] = []

    def rule(node: Node) -> Fragment | None:
        if not (call := node.call).op.region_rule:
            return None
        if call not in calls:
            calls[call] = with_regions(node, change).call
            notes.extend(note for x in calls[call].attrs.values() for note in _notes_of(x))
        return Fragment([replace(node, call=calls[call])], node.outputs)

    return rewrite(program, rule, notes=notes)


def with_regions(node: Node, change: Callable[[Program], Program]) -> Node:
    call = node.call
    regions = {name: change(replace(each, notes=())) for name, each in node.regions.items()}
    changed = Call(call.op, call.inputs, call.attrs | regions, call.scalars, call.outputs)
    return replace(node, call=changed)


def _notes_of(attribute: object) -> Sequence[str]:
    return attribute.notes if isinstance(attribute, Program) else ()


class _Walk:
    def __init__(self, rule: Rule, again: bool) -> None:
        self._rule, self._again = rule, again
        self.nodes: list[Node] = []
        self.replacements: dict[Value, Value] = {}

    def visit(self, node: Node, depth: int) -> None:
        node = node.rewired(self.replacements)
        if (fragment := self._rule(node)) is None:
            self.nodes.append(node)
            return
        if not self._again:
            self.nodes += fragment.nodes
        elif depth == MAX_DEPTH:
            raise Rejected(f"The expansion of {node.call} leads back to itself.")
        else:
            for each in fragment.nodes:
                self.visit(each, depth + 1)
        if fragment.outputs is not node.outputs:
            for old, new in zip(node.outputs, fragment.outputs, strict=True):
                self.replacements[old] = self.replacements.get(new, new)
