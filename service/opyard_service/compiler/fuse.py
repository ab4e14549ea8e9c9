"""Gather elementwise chains, views, gathers and row reductions into fused nodes."""

import math
from collections import defaultdict

from opyard_service.codegen.group import Group
from opyard_service.registry.call import Call
from opyard_service.registry.program import Node, Program, Value
from opyard_service.registry.selection import Selector


def fuse(program: Program, selector: Selector) -> Program:
    """Walk backwards, and offer each node to the group that reads it first.

    A group runs where its last node stood. Every other reader of a member then runs after it, so
    no grouping can make a cycle.
    """
    read_at: defaultdict[Value, set[float]] = defaultdict(set)
    for value in program.outputs:
        read_at[value].add(math.inf)
    groups: dict[float, Group] = {}
    absorbed: set[Node] = set()
    for position, node in reversed(list(enumerate(program.nodes))):
        runs_at: float = position
        call = node.call
        if (call.loop or call.op.view) and not selector.at(node).choose(call).claims:
            readers = read_at[node.outputs[0]]
            first = min(readers)
            if first in groups and groups[first].absorb(node, stored=len(readers) > 1):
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
    members = [member.node for member in reversed(group.members)]
    if len(group.computing) == 1:
        return members
    inputs = group.inputs
    call = Call(selector.snapshot.ops["fused"], [value.spec for value in inputs], {"group": group})
    call.structure = group.structure()
    if selector.choose(call).kernel is None:
        return members
    return [Node(members[-1].origin, call, inputs, group.outputs, members[-1].on_host)]
