"""Gather elementwise chains, views, gathers and row reductions into fused nodes and epilogues."""

import copy
import math
from collections import defaultdict

from opyard_service.codegen.group import Group
from opyard_service.ir.program import Node, Program
from opyard_service.ir.value import Value
from opyard_service.registry.op import Call
from opyard_service.registry.selection import Selector


def fuse(program: Program, selector: Selector) -> Program:
    """Walk backwards, and offer each node to the group that reads it first.

    A group runs where its last node stood. Every other reader of a member then runs after it, so
    no grouping can make a cycle. None spans micro-batches, whose memory would then add up.
    """
    read_at: defaultdict[Value, set[float]] = defaultdict(set)
    for value in program.outputs:
        read_at[value].add(math.inf)
    groups: dict[float, Group] = {}
    absorbed: set[Node] = set()
    for position, node in reversed(list(enumerate(program.nodes))):
        runs_at: float = position
        call, choice = node.call, selector.at(node).choose(node.call)
        takes_epilogue = choice.kernel is not None and choice.kernel.takes_epilogue
        if takes_epilogue or ((call.loop or call.op.view) and not choice.claims):
            readers = read_at[node.outputs[0]]
            first, stored = min(readers), len(readers) > 1
            group = groups.get(first)
            if (group and group.tick == node.tick) and (
                not stored and group.follow(node)
                if takes_epilogue
                else group.absorb(node, stored=stored)
            ):
                absorbed.add(node)
                runs_at = first
            elif call.loop:
                groups[position] = Group(node)
        for value in node.reads:
            read_at[value].add(runs_at)

    nodes: list[Node] = []
    for position, node in enumerate(program.nodes):
        if position in groups:
            nodes += _nodes_for(groups[position], selector.at(node))
        elif node not in absorbed:
            nodes.append(node)
    return program.rebuilt(nodes, {})


def _nodes_for(group: Group, selector: Selector) -> list[Node]:
    """The fused node, or the members as they were if no kernel would take it."""
    if head := group.head:
        call = copy.copy(head.call)
        call.epilogue, call.structure = group, group.structure()
        return [Node(head.origin, call, [*head.inputs, *group.inputs], group.outputs, head.on_host)]
    members = [member.node for member in reversed(group.members)]
    if len(group.computing) == 1:
        return members
    inputs = group.inputs
    call = Call(selector.snapshot.ops["fused"], [value.spec for value in inputs], {"group": group})
    call.structure = group.structure()
    if selector.choose(call).kernel is None:
        return members
    return [Node(members[-1].origin, call, inputs, group.outputs, members[-1].on_host)]
