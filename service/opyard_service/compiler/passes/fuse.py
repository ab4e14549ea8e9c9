"""Gather the ops that have loops, and views, into fused nodes and epilogues."""

import copy
import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from opyard._core.lengths import same
from opyard_service.codegen.group import MAX_MEMBERS, Group, is_generated
from opyard_service.compiler.passes.own_elements import is_own_part
from opyard_service.ir.program import Node, Program
from opyard_service.ir.rewrite import within_regions
from opyard_service.ir.rules import Gather, Map, Reduce, Update
from opyard_service.ir.value import Value
from opyard_service.registry.op import Call
from opyard_service.registry.selection import Selector
from opyard_service.registry.snapshot import Snapshot


def fuse(program: Program, selector: Selector) -> Program:
    """Walk backwards, and offer each node to the group that reads it first.

    A group runs where its last node stood. Every other reader of a member then runs after it, so
    no grouping can make a cycle. None spans micro-batches, whose memory would then add up.
    """
    program = within_regions(program, lambda region: fuse(region, selector))
    read_at: defaultdict[Value, set[float]] = defaultdict(set)
    for value in program.outputs:
        read_at[value].add(math.inf)
    viewed, makers = _viewed(program), {x.outputs[0]: x for x in program.nodes if x.call.op.view}
    overwritten_at: defaultdict[Value, list[int]] = defaultdict(list)
    groups: dict[float, Group] = {}
    absorbed: set[Node] = set()
    for position, node in reversed(list(enumerate(program.nodes))):
        runs_at: set[float] = {position}
        call, choice = node.call, selector.at(node).choose(node.call)
        takes_epilogue = choice.kernel is not None and choice.kernel.takes_epilogue
        if call.op.has_effect:  # it runs where it stands, before what it guards
            if call.loop and not choice.claims:
                groups[position] = Group(node)
        elif is_generated(call) and not choice.claims:
            readers = read_at[node.outputs[0]]
            runs_at = {
                at for at in readers if at in groups and groups[at].absorb(node, stored=False)
            }
            if runs_at == readers:
                absorbed.add(node)
            else:
                runs_at.add(position)
        elif selector.lone and selector.device == "cpu" and _casts_a_number(node):
            pass  # the op then has the kernel that it has for a constant, which may be compiled
        elif takes_epilogue or ((call.loop or call.op.view) and not choice.claims):
            reshapes = _reshapes_of(node, program.nodes, read_at) if takes_epilogue else []
            head = replace(node, outputs=reshapes[-1].outputs) if reshapes else node
            readers = read_at[head.outputs[0]]
            first, stored = min(readers), len(readers) > 1
            group = groups.get(first)
            joining = _with_terms(program.nodes, position)
            # It must read before an update writes, or all that it reads would be copied.
            is_late = any(
                at < first or not is_own_part(makers.get(value), each, program.nodes[at])
                for each in joining
                for value in each.reads
                for at in overwritten_at[viewed.get(value, value)]
                if at <= first
            )
            if (
                group and group.tick == node.tick and not is_late and _has_room(joining, group)
            ) and (
                not stored and group.follow(head)
                if takes_epilogue
                else group.absorb(node, stored=stored)
            ):
                absorbed.update([node, *reshapes])
                runs_at = {first}
            elif call.loop:
                groups[position] = Group(node)
        for value in _overwritten_by(node):
            overwritten_at[viewed.get(value, value)].append(position)
        for value in node.reads:
            read_at[value] |= runs_at

    nodes: list[Node] = []
    calls: dict[Hashable, Call] = {}
    for position, node in enumerate(program.nodes):
        if position in groups:
            nodes += _nodes_for(groups[position], selector.at(node), calls)
        elif node not in absorbed:
            nodes.append(node)
    # Groups that no kernel took may have shared a generated node.
    return program.rebuilt(list(dict.fromkeys(nodes)), {})


def _reshapes_of(
    node: Node, nodes: Sequence[Node], read_at: Mapping[Value, set[float]]
) -> list[Node]:
    """Those that alone read its result, one after another. An epilogue gets the elements in their
    order, and so may take them in any shape."""
    found = [node]
    while len(readers := read_at[found[-1].outputs[0]]) == 1 and math.inf not in readers:
        reader = nodes[int(min(readers))]
        if reader.call.op.name != "reshape" or reader.tick != node.tick:
            break
        found.append(reader)
    return found[1:]


def _casts_a_number(node: Node) -> bool:
    """Promotion gives a Python number its dtype before any other op reads it."""
    return [(each.spec.weak, each.spec.ndim) for each in node.reads] == [
        (True, 0)
    ] and not node.outputs[0].spec.ndim


def _viewed(program: Program) -> dict[Value, Value]:
    """For each view, the value whose memory it may be."""
    found: dict[Value, Value] = {}
    for node in (each for each in program.nodes if each.call.op.view):
        found[node.outputs[0]] = found.get(source := next(node.reads), source)
    return found


def _with_terms(nodes: Sequence[Node], position: int) -> Sequence[Node]:
    """A reduction goes only where the node that has just made its terms can follow. Those of a
    matrix product are far too many to store."""
    node = nodes[position]
    if position and isinstance(node.call.loop, Reduce):
        terms = nodes[position - 1]
        if terms.call.loop and terms.outputs[0] is node.inputs[0]:
            return node, terms
    return (node,)


def _has_room(nodes: Sequence[Node], group: Group) -> bool:
    return len(nodes) == 1 or len(group.members) + len(nodes) <= MAX_MEMBERS


def _overwritten_by(node: Node) -> list[Value]:
    """The inputs whose memory it may take: what it updates, or what a loop or a branch carries."""
    if node.call.op.updates:
        return [next(node.reads)]
    if not (node.regions or "recipe" in node.call.attrs):
        return []
    results = [(x.spec.shape, x.spec.dtype) for x in node.outputs if x.spec.ndim]
    return [x for x in node.reads if any(same((x.spec.shape, x.spec.dtype), y) for y in results)]


def _nodes_for(group: Group, selector: Selector, calls: dict[Hashable, Call]) -> Sequence[Node]:
    """The fused node, or the members as they were if no kernel would take it. Groups that are
    alike, as those of a model's layers are, share one of `calls`."""
    region, head = group.region(), group.head
    if not head and sum(each.call.loop is not None for each in region.nodes) == 1:
        return region.nodes
    key = (head and head.call, _structure(region))
    if (call := calls.get(key)) is None:
        call = calls[key] = _call_of(region, head, selector.snapshot)
    if head:
        inputs = [*head.inputs, *region.inputs[1:]]
        return [Node(head.origin, call, inputs, region.outputs, head.on_host)]
    if selector.choose(call).kernel is None:
        return region.nodes
    last = region.nodes[-1]
    return [Node(last.origin, call, region.inputs, region.outputs, last.on_host)]


def _call_of(region: Program, head: Node | None, snapshot: Snapshot) -> Call:
    if head is None:
        return Call(snapshot.ops["fused"], [each.spec for each in region.inputs], {"body": region})
    call = copy.copy(head.call)
    call.epilogue = region
    return call


def _structure(region: Program) -> Hashable:
    """Equal for regions that compute the same, and whose faults name the same nodes."""
    values = [*region.inputs, *(each.outputs[0] for each in region.nodes)]
    number = {value: index for index, value in enumerate(values)}.get
    nodes = [(x.call, _can_fail(x.call) and x.origin, *map(number, x.reads)) for x in region.nodes]
    return (*nodes, *map(number, region.outputs))


def _can_fail(call: Call) -> bool:
    rule = call.loop
    is_indexed = isinstance(rule, Gather) or (isinstance(rule, Update) and bool(rule.axes))
    return is_indexed or (isinstance(rule, Map) and rule.fault is not None)
