"""The passes, in order."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from opyard._graph import Graph
from opyard_service.compiler.allocate import allocate
from opyard_service.compiler.fuse import fuse
from opyard_service.compiler.lower import lower
from opyard_service.compiler.place import place
from opyard_service.compiler.plan import Argument, Lowered, Plan
from opyard_service.compiler.select import select
from opyard_service.compiler.simplify import simplify
from opyard_service.compiler.specialise import specialise
from opyard_service.registry.builder import Builder
from opyard_service.registry.launch import contiguous_strides
from opyard_service.registry.selection import Selector
from opyard_service.registry.snapshot import Snapshot


class Target(NamedTuple):
    """All that a plan depends on, besides its graph, its arguments and the registry."""

    device: str | None = None
    """As the caller named it, if they did."""
    kernel: str | None = None
    fuse: bool = True
    experimental: bool = False
    keep: bool = False
    reference: bool = False
    """Use only the kernels against which others are verified."""


def compile_graph(
    graph: Graph,
    arguments: Sequence[Argument],
    snapshot: Snapshot,
    target: Target,
    device: str,
    *,
    supposing: bool = False,
) -> Plan:
    """`arguments` describes the graph's inputs, and then its variables. `device` is a kind of
    device, and with `supposing` one that this machine need not have."""
    selector = Selector(
        snapshot,
        device,
        pin=target.kernel,
        experimental=target.experimental,
        lone=target.kernel is None and (len(graph.calls) == 1 or not target.fuse),
        reference=target.reference,
        supposing=supposing,
    )
    builder = Builder(snapshot)
    program, _ = specialise(graph, [each.spec for each in arguments], selector, builder)
    program = simplify(lower(program, selector, builder))
    read = {*program.outputs, *(value for node in program.nodes for value in node.reads)}
    weights = {digest: value for digest, value in builder.weights.items() if value in read}
    program = replace(program, inputs=[*program.inputs, *weights.values()])
    stored = (Argument(v.spec, contiguous_strides(v.spec), device) for v in weights.values())
    arguments = [*arguments, *stored]
    plan = compile_lowered(Lowered(program, selector, target.fuse), arguments, keep=target.keep)
    return replace(plan, weights={digest: value.spec for digest, value in weights.items()})


def compile_lowered(lowered: Lowered, arguments: Sequence[Argument], *, keep: bool) -> Plan:
    program, selector, fuses = lowered
    if selector.device != "cpu":
        program = place(program, arguments, selector.snapshot, keep=keep)
    if fuses:
        program = fuse(program, selector)
    return allocate(select(program, arguments, selector, keep=keep), lowered.afresh())
