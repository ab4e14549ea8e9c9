"""Prove that calls of a plan can run as one, and compile the plan that does so."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from opyard._core.errors import Error, Rejected
from opyard._core.lengths import Guards
from opyard_service.compiler.pipeline import compile_lowered
from opyard_service.compiler.plan import Argument, Plan
from opyard_service.compiler.transforms.axes.derived import gets_axis_rule
from opyard_service.compiler.transforms.axes.passages import Batch, Cut, Part, Parts, Passage
from opyard_service.compiler.transforms.axes.pieces import remade_program
from opyard_service.compiler.transforms.axes.walk import Blocked, Walk
from opyard_service.compiler.transforms.shard.plan import ShardedPlan
from opyard_service.ir.program import Node, Program
from opyard_service.ir.strides import contiguous_strides
from opyard_service.ir.value import Value
from opyard_service.ir.verify import verified
from opyard_service.registry.op import Call
from opyard_service.registry.selection import Selector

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
    cuts: Sequence[Part] = ()
    """Where each result is cut. None is a result that is the same for every call."""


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
    if plan.takes_seed:
        return _never("Each draws random numbers of its own.")
    if any(node.tick is not None for node in plan.lowered.program.nodes):
        return _never("They run in micro-batches.")
    arguments, inputs = plan.arguments, plan.lowered.program.inputs
    read = sorted(at for at in plan.read_slots if at < len(arguments) - len(plan.weights))
    sent = [at for at in read if not arguments[at].device]
    with_rows = {inputs[at] for at in sent if arguments[at].spec.ndim and arguments[at].spec.size}
    try:
        with_rows, cuts = _widest(plan, with_rows)
    except Blocked as blocked:
        node, why = blocked.node, blocked.why or "does not keep the rows apart"
        name = node.label or node.origin
        return _never(f"The node {name!r}, {node.call}, {why}.", name)
    except Error as error:
        return _never(error.detail)
    if not any(cuts):
        return _never("No result has the rows of an array that comes with the request.")
    if plan.keep and any(place.slot < len(arguments) for place in plan.outputs):
        return _never("A result is a view of a resident array.")

    sent_bytes = sum(arguments[at].spec.nbytes for at in sent)
    most_bytes = MAX_MERGED_BYTES[plan.lowered.selector.device]
    sizes = [size for size in SIZES if size * (sent_bytes + plan.peak_bytes) <= most_bytes]
    carried = sent_bytes + sum(out.spec.nbytes for out in plan.outputs)
    resident = sum(each.spec.nbytes for each in arguments if each.device)
    stacked = [at for at in sent if inputs[at] in with_rows]
    shared = [at for at in read if inputs[at] not in with_rows]
    if not sizes or carried > max(MAX_CARRIED_BYTES, resident // SHARED_BYTES_PER_CARRIED):
        too_large = _never("They are too large to gain from it.")
        return too_large._replace(stacked=stacked, shared=shared, cuts=cuts)

    note = f"Up to {sizes[-1]} queued calls merge, along axis 0 of {_names(plan, stacked)}"
    note += f", if they agree in {_names(plan, shared)}." if shared else "."
    return Batching(note, sizes, None, stacked, shared, cuts)


def compile_merged(plan: Plan, guards: Guards, batching: Batching, size: int) -> Plan:
    """The plan for `size` calls, which keeps no result. The proof is made again for that size."""
    with guards.recording():
        try:
            return replace(_merged(plan, batching, size), guards=guards)
        except Blocked as blocked:
            raise Rejected(f"{blocked.node.call} does not take {size} calls at once.") from None


def _merged(plan: Plan, batching: Batching, size: int) -> Plan:
    program, selector, _ = lowered = plan.lowered.afresh()
    stacked = {program.inputs[at] for at in batching.stacked}
    walk, passage = _walked(program, stacked, _Calls(size, selector))
    if passage.outputs != batching.cuts:
        raise Rejected(f"The results of {size} calls would not be cut as those of fewer are.")
    merged = verified(remade_program(walk, program, passage, range(size)), "merging")
    arguments = list(plan.arguments)
    for at in batching.stacked:
        spec = merged.inputs[at].spec
        arguments[at] = Argument(spec, contiguous_strides(spec))
    lowered = lowered._replace(program=merged, selector=replace(selector, is_merged=True))
    return compile_lowered(lowered, arguments, keep=False)


class _Calls(Batch):
    """One call is a row, and the piece is `count` of them."""

    def __init__(self, count: int, selector: Selector) -> None:
        super().__init__(1, [count])
        self._count, self._selector = count, selector

    def forwards(self, call: Call, given: Parts) -> Passage | None:
        gets_axis_rule(call, self._selector.snapshot)  # a published kernel has kept it whole
        return super().forwards(call, given)

    def remade(self, call: Call, passage: Passage, rows: range) -> Call:
        longer = super().remade(call, passage, rows)
        gets_axis_rule(longer, self._selector.snapshot)
        return longer

    def objection(self, node: Node, given: Parts, passage: Passage) -> str | None:
        call, longer = node.call, self.remade(node.call, passage, range(self._count))
        repeated = (at for at, part in enumerate(passage.inputs) if part and not given[at])
        if any(call[at].size > call.out.size for at in repeated):
            return "would cost more to repeat a shared input for than merging saves"
        before, after = map(self._selector.at(node).choose, (call, longer))
        if after.kernel is None or (before.claims and after.kernel is not before.kernel):
            return "has a kernel that would not take more rows"
        return None


def _walked(program: Program, stacked: Collection[Value], calls: _Calls) -> tuple[Walk, Passage]:
    inputs = tuple(Cut(0) if value in stacked else None for value in program.inputs)
    walk = Walk.of(calls, program, inputs)
    return walk, Passage(inputs, walk.parts_of(program.outputs))


def _widest(plan: Plan, stacked: set[Value]) -> tuple[set[Value], Parts]:
    """Stack all of these arguments but those, such as a weight, that a node needs whole."""
    program, selector, _ = plan.lowered.afresh()
    calls = _Calls(SIZES[0], selector)
    for _attempt in range(_MAX_ATTEMPTS):
        try:
            return stacked, _walked(program, stacked, calls)[1].outputs
        except Blocked as blocked:
            if not set() < (whole := _needed_whole(program, blocked, stacked)) < stacked:
                raise
            stacked = stacked - whole
    return stacked, _walked(program, stacked, calls)[1].outputs


def _needed_whole(program: Program, blocked: Blocked, stacked: set[Value]) -> set[Value]:
    """Where inputs disagree, the one that leads the result is the batch, and the others give way.
    So they do beside a loop's state, which may get the batch's rows only in a later step.

    None can if they come from the same argument, as `x` and `x.T` do.
    """
    node, rule = blocked.node, blocked.node.call.axes
    cuts = {at: part for at, part in enumerate(blocked.given) if isinstance(part, Cut)}
    mappings = {at: rule.inputs[at][cut.axis] for at, cut in cuts.items()} if rule else {}
    leading = min((x for x in mappings.values() if isinstance(x, int)), default=-1)
    may_get_rows = blocked.holders and sum(v.constant is None for v in node.reads) > len(cuts)
    if leading < 0 and not may_get_rows:
        return set()

    def arguments(positions: Iterable[int]) -> set[Value]:
        values: Iterable[Value | None] = [node.inputs[at] for at in positions]
        for holder in blocked.holders:
            regions = holder.regions.values()
            found = {value for region in regions for value in _sources(region, values)}
            pairs = (zip(x.inputs[::-1], holder.inputs[::-1], strict=False) for x in regions)
            values = [operand for each in pairs for own, operand in each if own in found]
        return _sources(program, values) & stacked

    batch = arguments(at for at in mappings if mappings[at] == leading)
    others = arguments(at for at in mappings if mappings[at] != leading)
    return set() if batch & others else others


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
