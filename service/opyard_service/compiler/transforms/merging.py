"""Prove that calls of a plan can run as one, and compile the plan that does so."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from opyard._core.errors import Error, Rejected
from opyard._core.lengths import Guards
from opyard_service.compiler.pipeline import compile_lowered
from opyard_service.compiler.plan import Argument, Plan
from opyard_service.compiler.transforms.batching import Blocked, Widened, widen_batch
from opyard_service.compiler.transforms.shard.plan import ShardedPlan
from opyard_service.ir.program import Program
from opyard_service.ir.strides import contiguous_strides
from opyard_service.ir.value import Value

SIZES = (2, 4, 8, 16, 32)
"""The numbers of calls that merge. Each needs a plan, so there are few."""

MAX_CARRIED_BYTES = 2**20
"""Of one call's sent arguments and results. Merging copies them, which larger calls repay only
if they share far more, since a merged run reads what is shared just once."""

SHARED_BYTES_PER_CARRIED = 4

MAX_MERGED_BYTES = {"cpu": 2**25, "cuda": 2**29}
"""Of a merged plan. A CPU is at full speed with far less work than a GPU."""

_MAX_ATTEMPTS = 32


class Batching(NamedTuple):
    """Whether calls of a plan merge, and how."""

    note: str
    sizes: Sequence[int] = ()
    node: str | None = None
    """The node that prevents it, if one does."""
    stacked: Sequence[int] = ()
    """The arguments that are joined along axis 0."""
    shared: Sequence[int] = ()
    """The arguments in which the calls must agree."""
    axes: Sequence[int | None] = ()
    """Along which each result is cut. None is a result that is the same for every call."""


def batching_of(plan: Plan, guards: Guards) -> Batching:
    """`guards` begin as the plan's own."""
    with guards.recording():
        return _batching_of(plan)


def _batching_of(plan: Plan) -> Batching:
    if isinstance(plan, ShardedPlan):
        return _never("They run on the cluster.")
    if plan.writes:
        return _never("They write to a resident array.")
    if plan.measures or plan.data_symbols:
        return _never("A shape depends on their data.")
    if any(node.tick is not None for node in plan.lowered.program.nodes):
        return _never("They run in micro-batches.")
    arguments, inputs = plan.arguments, plan.lowered.program.inputs
    read = sorted(at for at in plan.read_slots if at < len(arguments) - len(plan.weights))
    sent = [at for at in read if not arguments[at].device]
    with_rows = {inputs[at] for at in sent if arguments[at].spec.ndim and arguments[at].spec.size}
    try:
        with_rows, (_, axes) = _widest(plan, with_rows)
    except Blocked as blocked:
        return _never(blocked.detail, blocked.name)
    except Error as error:
        return _never(error.detail)
    if all(axis is None for axis in axes):
        return _never("No result has the rows of an array that comes with the request.")
    if plan.keep and any(place.slot < len(arguments) for place in plan.outputs):
        return _never("A result is a view of a resident array.")

    sent_bytes = sum(arguments[at].spec.nbytes for at in sent)
    most_bytes = MAX_MERGED_BYTES[plan.lowered.selector.device]
    sizes = [size for size in SIZES if size * (sent_bytes + plan.peak_bytes) <= most_bytes]
    carried = sent_bytes + sum(out.spec.nbytes for out in plan.outputs)
    resident = sum(each.spec.nbytes for each in arguments if each.device)
    if not sizes or carried > max(MAX_CARRIED_BYTES, resident // SHARED_BYTES_PER_CARRIED):
        return _never("They are too large to gain from it.")

    stacked = [at for at in sent if inputs[at] in with_rows]
    shared = [at for at in read if inputs[at] not in with_rows]
    note = f"Up to {sizes[-1]} queued calls merge, along axis 0 of {_names(plan, stacked)}"
    note += f", if they agree in {_names(plan, shared)}." if shared else "."
    return Batching(note, sizes, None, stacked, shared, axes)


def compile_merged(plan: Plan, guards: Guards, batching: Batching, size: int) -> Plan:
    """The plan for `size` calls, which keeps no result. The proof is made again for that size."""
    with guards.recording():
        return replace(_merged(plan, batching, size), guards=guards)


def _merged(plan: Plan, batching: Batching, size: int) -> Plan:
    program, selector, _ = lowered = plan.lowered.afresh()
    merged, axes = widen_batch(
        program, {program.inputs[at] for at in batching.stacked}, size, selector
    )
    if axes != batching.axes:
        raise Rejected(f"The results of {size} calls would not be cut as those of fewer are.")
    arguments = list(plan.arguments)
    for at in batching.stacked:
        spec = merged.inputs[at].spec
        arguments[at] = Argument(spec, contiguous_strides(spec))
    lowered = lowered._replace(program=merged, selector=replace(selector, is_merged=True))
    return compile_lowered(lowered, arguments, keep=False)


def _widest(plan: Plan, stacked: set[Value]) -> tuple[set[Value], Widened]:
    """Stack all of these arguments but those, such as a weight, that a node needs whole."""
    program, selector, _ = plan.lowered.afresh()
    for _attempt in range(_MAX_ATTEMPTS):
        try:
            return stacked, widen_batch(program, stacked, SIZES[0], selector)
        except Blocked as blocked:
            if not (whole := _needed_whole(program, blocked, stacked)):
                raise
            stacked = stacked - whole
    return stacked, widen_batch(program, stacked, SIZES[0], selector)


def _needed_whole(program: Program, blocked: Blocked, stacked: set[Value]) -> set[Value]:
    """Where inputs disagree, the one that leads the result is the batch, and the others give way.

    None can if they come from the same argument, as `x` and `x.T` do.
    """
    node, rule = blocked.node, blocked.node.call.axes
    mappings = {at: rule.inputs[at][axis] for at, axis in blocked.axes.items()} if rule else {}
    kept = [mapping for mapping in mappings.values() if isinstance(mapping, int)]
    if not kept:
        return set()
    batch = _sources(program, (node.inputs[at] for at in mappings if mappings[at] == min(kept)))
    others = _sources(program, (node.inputs[at] for at in mappings if mappings[at] != min(kept)))
    return set() if batch & others & stacked else others & stacked


def _sources(program: Program, values: Iterable[Value | None]) -> set[Value]:
    """The values, and all from which they are computed."""
    found = set(filter(None, values))
    for node in reversed(program.nodes):
        if not found.isdisjoint(node.outputs):
            found.update(node.reads)
    return found


def _never(why: str, node: str | None = None) -> Batching:
    return Batching(f"Calls never merge. {why}", node=node)


def _names(plan: Plan, slots: Sequence[int]) -> str:
    names = [plan.lowered.program.inputs[at].name.rpartition("/")[0] for at in slots]
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
