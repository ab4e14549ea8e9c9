"""The passes, in order."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from opyard._core.graph import Graph
from opyard._core.lengths import Guards, fixed
from opyard._core.spec import Spec
from opyard_service.compiler.passes.allocate import allocate
from opyard_service.compiler.passes.dead_state import without_dead_state
from opyard_service.compiler.passes.decompose import decompose
from opyard_service.compiler.passes.fuse import fuse
from opyard_service.compiler.passes.gram import find_gram_matrices
from opyard_service.compiler.passes.integer_indices import merge_integer_indices
from opyard_service.compiler.passes.lower import lower, require_pin_used
from opyard_service.compiler.passes.match_patterns import match_patterns
from opyard_service.compiler.passes.narrow_weights import read_narrow_weights, with_vectors_as_rows
from opyard_service.compiler.passes.place import place
from opyard_service.compiler.passes.precompute import precompute
from opyard_service.compiler.passes.recipes import (
    ready_to_overwrite,
    with_small_products_in_loops,
    without_empty_operands,
)
from opyard_service.compiler.passes.repeated_heads import share_repeated_heads
from opyard_service.compiler.passes.reshapes import hoist_reshapes
from opyard_service.compiler.passes.seams import cut_at_seams
from opyard_service.compiler.passes.select import select
from opyard_service.compiler.passes.simplify import simplify
from opyard_service.compiler.passes.specialise import sources, specialise
from opyard_service.compiler.plan import Argument, Lowered, Plan
from opyard_service.compiler.transforms.gradient import differentiate
from opyard_service.compiler.transforms.micro_batches import MicroBatches, micro_batch
from opyard_service.compiler.transforms.shard.plan import Task
from opyard_service.compiler.transforms.shard.shard import Asked, shard
from opyard_service.ir.builder import Builder
from opyard_service.ir.measures import Measures, Unmeasured
from opyard_service.ir.polling import Poll, go_on
from opyard_service.ir.program import Program
from opyard_service.ir.recipes import Recipe
from opyard_service.ir.strides import contiguous_strides
from opyard_service.ir.value import Value
from opyard_service.ir.verify import verified
from opyard_service.registry.declarations import Precision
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
    precision: Precision = "exact"


def compile_graph(
    graph: Graph,
    arguments: Sequence[Argument],
    snapshot: Snapshot,
    target: Target,
    device: str,
    *,
    guards: Guards | None = None,
    measures: Measures | None = None,
    supposing: bool = False,
    workers: Mapping[int, str] | None = None,
    poll: Poll = go_on,
) -> Plan:
    """`arguments` describes the graph's inputs, and then its variables, and `guards` has a hint for
    each symbol in them. `device` is a kind of device, and with `supposing` one that this machine
    need not have. `workers` makes it a plan for a cluster, and has the kind of each one's device.

    If a shape depends on data and `measures` has no hint for it, the plan only computes that."""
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
        measures=True,
        precision=target.precision,
    )
    measures = measures or Measures({})
    defers = target.fuse and target.kernel is None
    with (guards or Guards()).recording() as guards:
        if workers is not None:  # any axis may be split, into plain ints
            arguments = [_fixed(each) for each in arguments]
        elif target.micro_batches:
            arguments = target.micro_batches.with_fixed_rows(arguments)
        builder = Builder(snapshot, poll=poll, measures=measures)
        inputs = sources(graph, [each.spec for each in arguments])
        program = _lowered(
            lambda: specialise(graph, inputs, selector, builder, defers=defers)[0],
            inputs,
            selector,
            builder,
            fuses=target.fuse,
            shards=workers is not None,
        )
        require_pin_used(program, selector, fuses=target.fuse)
        program = verified(simplify(program), "simplify", builder.weights.values())
        plan = _planned(program, arguments, builder, selector, target, workers)
    poll()
    return replace(
        plan,
        guards=guards,
        data_symbols=measures.symbols,
        expanded=selector.expanded_calls(),
        published=_published(plan, graph, snapshot),
    )


def _published(plan: Plan, graph: Graph, snapshot: Snapshot) -> dict[int, set[str]]:
    found: dict[int, set[str]] = {}
    steps = [(x.node, k.published) for x in plan.steps if (k := x.choice.kernel) and k.published]
    called = {node.name: node.op for node in graph.all_calls()} if steps else {}
    for node, published in steps:
        ops, op = (
            found.setdefault(published.revision, set()),
            snapshot.ops.get(called.get(node.origin or "", "")),
        )
        if op and op.version and op is not node.call.op:
            ops.add(op.key)
    return found


def _fixed(argument: Argument) -> Argument:
    spec, strides, *others = argument
    return Argument(Spec(fixed(spec.shape), spec.dtype, weak=spec.weak), fixed(strides), *others)  # type: ignore[arg-type]


def _lowered(
    build: Callable[[], Program],
    inputs: Sequence[Value],
    selector: Selector,
    builder: Builder,
    *,
    fuses: bool,
    shards: bool = False,
) -> Program:
    checked = functools.partial(verified, weights=builder.weights.values())
    try:
        program = build()
    except Unmeasured as stop:
        note = (
            f"The shape of {stop.reader} depends on data, so this plan ends where it is measured. "
            "The rest is planned during the first call."
        )
        program = Program(inputs, *stop.made, [note], measures=stop.names)
    program = checked(differentiate(checked(program, "specialise"), builder), "gradient")
    return checked(lower(program, selector, builder, shards=shards, fuses=fuses), "lower")


def _planned(
    program: Program,
    arguments: Sequence[Argument],
    builder: Builder,
    selector: Selector,
    target: Target,
    workers: Mapping[int, str] | None,
) -> Plan:
    checked = functools.partial(verified, weights=builder.weights.values())
    if target.micro_batches:
        # A kernel that claimed a node may decline its pieces, which then need expanding.
        program = micro_batch(program, target.micro_batches, selector.snapshot)
        program = checked(program, "micro_batches")
        program = checked(lower(program, selector, builder, shards=workers is not None), "lower")
    program, weights = precompute(program, builder.weights, selector)
    device = selector.device
    stored = (
        Argument(each.spec, contiguous_strides(each.spec), None if each.is_seed else device)
        for each in weights
    )
    arguments = [*arguments, *stored]
    keep = not program.measures and (target.keep or bool(program.writes))
    whole = Lowered(verified(program, "precompute"), selector, target.fuse)
    if workers is None:
        plan = compile_lowered(whole, arguments, keep=keep)
    else:
        asked = Asked(target.sbp, target.placement, target.keep and not program.measures)
        supposed = functools.partial(_supposed, whole, workers)
        plan = replace(shard(whole, arguments, asked, list(workers), supposed), keep=keep)
    sent = len(program.results) if program.writes and not target.keep else 0
    return replace(
        plan, weights=weights, writes=program.writes, sent=sent, measures=program.measures
    )


def compile_recipe(
    recipe: Recipe,
    arguments: Sequence[Argument],
    outer: Lowered,
    guards: Guards,
    measures: Measures,
    poll: Poll,
) -> Plan:
    """For a step of the plan that `outer` was made into, whose symbols `guards` has hints for."""
    selector = replace(outer.selector, poll=poll)
    with guards.recording():
        builder = Builder(selector.snapshot, poll=poll, measures=measures)
        program = _lowered(
            lambda: builder.follow(recipe), recipe.inputs, selector, builder, fuses=outer.fuse
        )
        if outer.fuse:  # attention first, since its kernel suits a loop as it is
            program = match_patterns(simplify(program), selector)
            program = with_small_products_in_loops(program, builder, selector)
        program = verified(simplify(without_empty_operands(program, builder)), "simplify")
        program = verified(ready_to_overwrite(program, builder), "ready_to_overwrite")
        lowered = Lowered(program, selector, outer.fuse)
        plan = compile_lowered(lowered, arguments, keep=True)
    return replace(plan, measures=program.measures, guards=guards, data_symbols=measures.symbols)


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
    """A model is one call too, but is as worth compiling as any function of many. So is a loop."""
    if len(graph.calls) != 1:
        return False
    op = snapshot.ops.get(graph.calls[0].op)
    return op is None or not (op.size > _MOST_LONE_SIZE or op.region_rule or op.calls_control_flow)


def compile_lowered(lowered: Lowered, arguments: Sequence[Argument], *, keep: bool) -> Plan:
    program, selector, fuses = lowered
    program = verified(without_dead_state(program), "without_dead_state")
    program = verified(merge_integer_indices(program, selector), "merge_integer_indices")
    if fuses:
        program = verified(match_patterns(program, selector), "match_patterns")
        program = verified(share_repeated_heads(program, selector), "share_repeated_heads")
        program = verified(find_gram_matrices(program, selector), "find_gram_matrices")
        program = verified(with_vectors_as_rows(program, selector), "with_vectors_as_rows")
        program = verified(decompose(program, selector), "decompose")
        program = verified(cut_at_seams(program, selector), "cut_at_seams")
        program = verified(hoist_reshapes(program, selector), "hoist_reshapes")
    program = verified(read_narrow_weights(program, selector), "read_narrow_weights")
    if selector.device != "cpu":
        program = verified(place(program, arguments, selector.snapshot, keep=keep), "place")
    if fuses:
        program = verified(fuse(program, selector), "fuse")
    return allocate(select(program, arguments, selector, keep=keep), lowered.afresh())
