"""The passes, in order."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from opyard._graph import Graph
from opyard_service.compiler.allocate import allocate
from opyard_service.compiler.fuse import fuse
from opyard_service.compiler.lower import lower
from opyard_service.compiler.micro_batch import MicroBatches, micro_batch
from opyard_service.compiler.place import place
from opyard_service.compiler.plan import Argument, Lowered, Plan
from opyard_service.compiler.precompute import precompute
from opyard_service.compiler.segments import segment
from opyard_service.compiler.select import select
from opyard_service.compiler.simplify import simplify
from opyard_service.registry.builder import Builder
from opyard_service.registry.launch import contiguous_strides
from opyard_service.registry.selection import Selector
from opyard_service.registry.snapshot import Snapshot

_MOST_LONE_SIZE = 64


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
    micro_batches: MicroBatches | None = None


def compile_graph(
    graph: Graph,
    arguments: Sequence[Argument],
    snapshot: Snapshot,
    target: Target,
    device: str,
    *,
    lengths: Sequence[int] = (),
    supposing: bool = False,
) -> Plan:
    """`arguments` describes the graph's inputs, and then its variables. `device` is a kind of
    device, and with `supposing` one that this machine need not have. For a later segment,
    `lengths` are those measured so far, and the arguments go on with what was carried."""
    selector = Selector(
        snapshot,
        device,
        pin=target.kernel,
        experimental=target.experimental,
        lone=target.kernel is None and (_is_one_small_call(graph, snapshot) or not target.fuse),
        reference=target.reference,
        supposing=supposing,
    )
    builder = Builder(snapshot)
    program = segment(graph, [each.spec for each in arguments], lengths, selector, builder)
    program = simplify(lower(program, selector, builder))
    if target.micro_batches:
        # A kernel that claimed a node may decline its pieces, which then need expanding.
        program = lower(micro_batch(program, target.micro_batches, snapshot), selector, builder)
    program, weights = precompute(program, builder.weights, selector)
    stored = (Argument(each.spec, contiguous_strides(each.spec), device) for each in weights)
    arguments = [*arguments, *stored]
    keep = len(program.outputs) > 1 if program.measures else target.keep or bool(program.writes)
    plan = compile_lowered(Lowered(program, selector, target.fuse), arguments, keep=keep)
    sent = len(program.results) if program.writes and not target.keep else 0
    return replace(
        plan, weights=weights, writes=program.writes, sent=sent, measures=program.measures
    )


def _is_one_small_call(graph: Graph, snapshot: Snapshot) -> bool:
    """A model is one call too, but is as worth compiling as any function of many."""
    if len(graph.calls) != 1:
        return False
    op = snapshot.ops.get(graph.calls[0].op)
    return op is None or op.size <= _MOST_LONE_SIZE


def compile_lowered(lowered: Lowered, arguments: Sequence[Argument], *, keep: bool) -> Plan:
    program, selector, fuses = lowered
    if selector.device != "cpu":
        program = place(program, arguments, selector.snapshot, keep=keep)
    if fuses:
        program = fuse(program, selector)
    return allocate(select(program, arguments, selector, keep=keep), lowered.afresh())
