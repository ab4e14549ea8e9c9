"""Spell ops such as `concat` in those that have loops, so that they fuse with their neighbours.

It comes late, since sharding, batching and published kernels do better with the op whole.
"""

from opyard_service.ir.builder import Builder, Scope
from opyard_service.ir.program import Fragment, Node, Program
from opyard_service.ir.rewrite import rewrite, within_regions
from opyard_service.registry.selection import Selector


def decompose(program: Program, selector: Selector) -> Program:
    builder = Builder(selector.snapshot, poll=selector.poll)

    def rule(node: Node) -> Fragment | None:
        call, here = node.call, selector.at(node)
        if call.op.decomposition is None or not _is_worth_it(node, here):
            return None
        arguments = call.op.decomposition, call.op.arrange(node.inputs), call.attrs
        made = builder.fragment(Scope.of(node), builder.trace, *arguments)
        calls = (each.call for each in made.nodes)
        has_loops = all(x.loop or x.op.view or x.op.decomposition or not x.inputs for x in calls)
        return made.named_as(node) if made.nodes and has_loops else None

    def within(program: Program) -> Program:
        return within_regions(rewrite(program, rule, again=True).pruned(), within)

    return within(program) if any(x.call.op.decomposition for x in program.all_nodes()) else program


def _is_worth_it(node: Node, selector: Selector) -> bool:
    """Unless someone chose its kernel, or a group of its size would get no generated one."""
    choice = selector.choose(node.call)
    stays = choice.kernel and (choice.kernel.beats_loops or not choice.kernel.is_built_in)
    if choice.claims or stays or node.call.is_empty:
        return False
    fused = selector.rank(selector.snapshot.ops["fused"], selector.facts(node.call))
    return fused.kernel is not None
