"""The passes, in order."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from opyard._core.graph import Graph
from opyard_service.compiler.passes.allocate import allocate
from opyard_service.compiler.passes.fuse import fuse
from opyard_service.compiler.passes.lower import lower, require_pin_used
from opyard_service.compiler.passes.match_patterns import match_patterns
from opyard_service.compiler.passes.place import place
from opyard_service.compiler.passes.precompute import precompute
from opyard_service.compiler.passes.segments import segment
from opyard_service.compiler.passes.select import select
from opyard_service.compiler.passes.simplify import simplify
from opyard_service.compiler.plan import Argument, Lowered, Plan
from opyard_service.compiler.transforms.micro_batches import MicroBatches, micro_batch
from opyard_service.compiler.transforms.shard.plan import Task
from opyard_service.compiler.transforms.shard.shard import Asked, shard
from opyard_service.ir.builder import Builder
from opyard_service.ir.polling import Poll, go_on
from opyard_service.ir.verify import verified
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
    sbp: str | None = None
    placement: tuple[int, ...] | None = None
    """These two are of the results, on a cluster."""
    compiler_failure: str | None = None
    """Why the plan must do without the C compiler."""


def compile_graph(
    graph: Graph,
    arguments: Sequence[Argument],
    snapshot: Snapshot,
    target: Target,
    device: str,
    *,
    lengths: Sequence[int] = (),
    supposing: bool = False,
    workers: Mapping[int, str] | None = None,
    poll: Poll = go_on,
) -> Plan:
    """`arguments` describes the graph's inputs, and then its variables. `device` is a kind of
    device, and with `supposing` one that this machine need not have. For a later segment,
    `lengths` are those measured so far, and the arguments go on with what was carried.
    `workers` makes it a plan for a cluster, and has the kind of each one's device."""
    selector = Selector(
        snapshot,
        device,
        pin=target.kernel,
        experimental=target.experimental,
        lone=target.kernel is None and (_is_one_small_call(graph, snapshot) or not target.fuse),
        reference=target.reference,
        supposing=supposing,
        compiler_failure=target.compiler_failure,
        poll=poll,
    )
    builder = Builder(snapshot, poll=poll)
    program = segment(graph, [each.spec for each in arguments], lengths, selector, builder)
    lowered = functools.partial(
        lower, selector=selector, builder=builder, shards=workers is not None
    )
    checked = functools.partial(verified, weights=builder.weights.values())
    program = checked(lowered(program), "lower")
    require_pin_used(program, selector)
    program = checked(simplify(program), "simplify")
    if target.micro_batches:
        # A kernel that claimed a node may decline its pieces, which then need expanding.
        program = checked(micro_batch(program, target.micro_batches, snapshot), "micro_batches")
        program = checked(lowered(program), "lower")
    program, weights = precompute(program, builder.weights, selector)
    stored = (Argument(each.spec, contiguous_strides(each.spec), device) for each in weights)
    arguments = [*arguments, *stored]
    keep = len(program.outputs) > 1 if program.measures else target.keep or bool(program.writes)
    whole = Lowered(verified(program, "precompute"), selector, target.fuse)
    if workers is None:
        plan = compile_lowered(whole, arguments, keep=keep)
    else:
        asked = Asked(target.sbp, target.placement, target.keep)
        supposed = functools.partial(_supposed, whole, workers)
        plan = replace(shard(whole, arguments, asked, list(workers), supposed), keep=keep)
    poll()
    sent = len(program.results) if program.writes and not target.keep else 0
    return replace(
        plan, weights=weights, writes=program.writes, sent=sent, measures=program.measures
    )


def compile_task(lowered: Lowered, arguments: Sequence[Argument]) -> Plan:
    """A kernel that claimed a node may decline its shards, which then need expanding."""
    program, selector, _ = lowered
    program = lower(
        verified(program, "shard"), selector, Builder(selector.snapshot, poll=selector.poll)
    )
    program = verified(simplify(verified(program, "lower")), "simplify")
    return compile_lowered(lowered._replace(program=program), arguments, keep=True)


def _supposed(whole: Lowered, workers: Mapping[int, str], task: Task) -> Plan:
    """The plan that the task's worker will make, if its shards are contiguous."""
    kind = workers.get(task.worker, whole.selector.device)
    selector = replace(whole.selector, device=kind, supposing=kind != "cpu")
    specs = (value.spec for value in task.program.inputs)
    arguments = [Argument(spec, contiguous_strides(spec), kind) for spec in specs]
    return compile_task(Lowered(task.program, selector, whole.fuse), arguments)


def _is_one_small_call(graph: Graph, snapshot: Snapshot) -> bool:
    """A model is one call too, but is as worth compiling as any function of many."""
    if len(graph.calls) != 1:
        return False
    op = snapshot.ops.get(graph.calls[0].op)
    return op is None or op.size <= _MOST_LONE_SIZE


def compile_lowered(lowered: Lowered, arguments: Sequence[Argument], *, keep: bool) -> Plan:
    program, selector, fuses = lowered
    if fuses:
        program = verified(match_patterns(program, selector), "match_patterns")
    if selector.device != "cpu":
        program = verified(place(program, arguments, selector.snapshot, keep=keep), "place")
    if fuses:
        program = verified(fuse(program, selector), "fuse")
    return allocate(select(program, arguments, selector, keep=keep), lowered.afresh())
