"""The pass itself: place, search, write the tasks, and plan some of them to show."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from opyard._core.errors import InvalidValue, Rejected, Unavailable
from opyard._core.sbp import BROADCAST, Sharding, split
from opyard._core.spec import Spec
from opyard_service.compiler.plan import Argument, Lowered, Plan, Step
from opyard_service.compiler.transforms.shard.placing import Placement, place_nodes
from opyard_service.compiler.transforms.shard.plan import Output, Sharded, ShardedPlan, Shown, Task
from opyard_service.compiler.transforms.shard.search import Choice, search
from opyard_service.compiler.transforms.shard.strategies import (
    Strategies,
    Strategy,
    any_sharding,
    spelled,
)
from opyard_service.compiler.transforms.shard.tasks import Boxing, Feed, OpenTask, When, Writer
from opyard_service.ir.program import Node, Program, needed_for
from opyard_service.ir.value import Value
from opyard_service.ops.lengths import replanned

_LEAST_IN_FLIGHT = 2


class Asked(NamedTuple):
    """Of a call's results."""

    sbp: str | None
    placement: Placement | None
    keep: bool


def shard(
    lowered: Lowered,
    arguments: Sequence[Argument],
    asked: Asked,
    workers: Sequence[int],
    plan_task: Callable[[Task], Plan],
) -> ShardedPlan:
    program = lowered.program
    _refuse_recipes(program)
    pairs = zip(program.inputs, arguments, strict=True)
    given = {value: each.sharding for value, each in pairs if each.sharding}
    homes = [each.placement for each in given.values()]
    default = asked.placement or (homes[0] if homes else tuple(workers))
    placed = place_nodes(program, given, default)
    _require_workers({default, *placed.values()} - {*homes}, workers)

    strategies = Strategies()
    choices = [_choice(node, strategies.of(node.call, placed[node])) for node in program.nodes]
    wishes = _wishes(program, given, placed, asked, default)
    choices += [
        Choice([v], [], [Strategy([each], [each]) for each in w], None) for v, w, _ in wishes
    ]
    fixed = {n.outputs[0] for n in program.nodes if _is_fixed(n)}
    chosen = search(choices, given, fixed, lowered.selector.poll)
    of_nodes = list(zip(program.nodes, chosen, strict=False))

    def written(ticks: Sequence[int]) -> tuple[Writer, list[list[tuple[OpenTask, Value]]]]:
        writer = Writer(program.inputs, given, lowered.selector.snapshot.ops)
        for writer.tick, (node, strategy) in zip(ticks, of_nodes, strict=True):
            lowered.selector.poll()
            writer.add(node, strategy)
        ends = zip(program.outputs, chosen[len(of_nodes) :], strict=True)
        return writer, [
            list(
                map(writer.export, writer.shards(value, strategy.output), strategy.output.placement)
            )
            for value, strategy in ends
        ]

    ticks = _ticks(program.nodes)
    writer, exported = written(ticks)
    looping = {
        tick for tick, node in zip(ticks, program.nodes, strict=True) if node.tick is not None
    }
    if looping and not any(each.nbytes and each.when.tick in looping for each in writer.boxings):
        # Micro-batches that stay on their workers are one task.
        (writer, exported), looping = written([0] * len(ticks)), set()

    drafts = sorted(writer.drafts.values(), key=lambda draft: draft.when)
    numbers = {
        (draft, value): Output(at, position)
        for at, draft in enumerate(drafts)
        for position, value in enumerate(draft.outputs)
    }
    tasks = _tasks(drafts, numbers, looping, _in_flight(program.nodes, placed))
    results = [
        Sharded(
            Spec.of(value.spec), strategy.output, [numbers[each] for each in shards], is_gathered
        )
        for (value, _, is_gathered), strategy, shards in zip(
            wishes, chosen[len(of_nodes) :], exported, strict=True
        )
    ]
    steps, shown, most_bytes = _shown(drafts, tasks, plan_task)
    shardings = {value.name: each for value, each in given.items()}
    for node, strategy in of_nodes:
        shardings.update(zip((v.name for v in node.outputs), strategy.outputs, strict=True))
    return ShardedPlan(
        arguments=arguments,
        constants=(),
        buffers=(),
        host_slots=frozenset(),
        steps=steps,
        outputs=(),
        keep=asked.keep,
        result_bytes=0,
        notes=list(dict.fromkeys([*program.notes, *_notes(of_nodes)])),
        lowered=lowered.afresh(),
        tasks=tasks,
        results=results,
        shown=shown,
        boxings=_among_steps(writer.boxings, [drafts[each.task].when for each in shown]),
        shardings=shardings,
        most_bytes=most_bytes,
    )


def _refuse_recipes(program: Program) -> None:
    """A recipe is Python that the server traces again as it runs, which a worker cannot do."""
    for node in program.all_nodes():
        if node.call.op is replanned:
            raise Rejected(
                "A loop or a branch with shapes that depend on its own data, as that of x[:i] "
                "does, cannot run on a cluster. Keep its shapes fixed with np.where or np.take, "
                "or run it on arrays that are not sharded.",
                node=node.origin or "",
            )


def _choice(node: Node, strategies: Sequence[Strategy]) -> Choice:
    attrs, shares = node.call.attrs, node.call.op.shares_boxing
    stays = _is_fixed(node) and attrs["sbp"] is None and attrs["placement"] is None
    return Choice(
        node.inputs, node.outputs, strategies, node.origin, shares, allows_boxing=not stays
    )


def _is_fixed(node: Node) -> bool:
    return node.call.op.steers_sharding and bool(node.call.attrs.get("fixed"))


def _require_workers(placements: set[Placement], workers: Sequence[int]) -> None:
    if not workers:
        raise Unavailable("The cluster has no workers.")
    if missing := {worker for each in placements for worker in each} - {*workers}:
        raise InvalidValue(f"The cluster has no worker {min(missing)}, only {list(workers)}.")


def _wishes(
    program: Program,
    given: Mapping[Value, Sharding],
    placed: Mapping[Node, Placement],
    asked: Asked,
    default: Placement,
) -> list[tuple[Value, list[Sharding], bool]]:
    """For each output, how it may lie, and whether the server then gathers it."""
    homes = {value: each.placement for value, each in given.items()}
    homes |= {value: placed[node] for node in program.nodes for value in node.outputs}
    follows = set(given)
    for node in program.nodes:
        if node.call.op.steers_sharding or not follows.isdisjoint(node.inputs):
            follows.update(node.outputs)
    wishes = []
    for value in program.results:
        spec, home = value.spec, homes.get(value, default)
        is_gathered = not asked.keep
        if is_gathered:
            free = [*any_sharding(spec, home, partial=False), Sharding(BROADCAST, home[:1])]
        elif asked.sbp:
            free = spelled(asked.sbp, spec, asked.placement or home)
        elif value not in follows and spec.ndim and spec.shape[0] >= len(home) > 1:
            free = [Sharding(split(0), home)]  # a new array, which no worker should have whole
        else:
            free = any_sharding(spec, asked.placement or home, partial=True)
        wishes.append((value, free, is_gathered))
    for at, value in zip(program.writes, program.outputs[len(wishes) :], strict=True):
        old = given.get(program.inputs[at])
        if old and old.sbp.kind != "P":
            wishes.append((value, [old], False))
        else:
            home = homes.get(value, default)
            wishes.append((value, any_sharding(value.spec, home, partial=bool(old)), not old))
    return wishes


def _ticks(nodes: Sequence[Node]) -> list[int]:
    """What comes before the micro-batches has 0, and what comes after them the last."""
    runs = itertools.groupby([None, *(node.tick for node in nodes)])
    return [tick for tick, (_, run) in enumerate(runs) for _ in run][1:]


def _in_flight(nodes: Sequence[Node], placed: Mapping[Node, Placement]) -> int:
    """Enough micro-batches for every stage to have one, unless an op allows fewer."""
    looped = [node for node in nodes if node.tick is not None]
    stages = len({placed[node] for node in looped})
    return min([max(stages, _LEAST_IN_FLIGHT), *filter(None, (n.call.op.buffers for n in looped))])


def _tasks(
    drafts: Sequence[OpenTask],
    numbers: Mapping[tuple[OpenTask, Value], Output],
    looping: set[int],
    in_flight: int,
) -> list[Task]:
    by_tick: defaultdict[int, list[int]] = defaultdict(list)
    tasks = []
    for at, draft in enumerate(drafts):
        tick, outputs = draft.when.tick, list(draft.outputs)
        by_tick[tick].append(at)
        program = Program(list(draft.inputs), needed_for(outputs, draft.nodes), outputs)
        inputs = [x if isinstance(x, Feed) else numbers[x, v] for v, x in draft.inputs.items()]
        after = by_tick[tick - in_flight] if {tick, tick - in_flight} <= looping else []
        tasks.append(Task(draft.when.worker, program, inputs, after))
    return tasks


def _shown(
    drafts: Sequence[OpenTask], tasks: Sequence[Task], plan_task: Callable[[Task], Plan]
) -> tuple[list[Step], list[Shown], int]:
    alike: defaultdict[object, list[int]] = defaultdict(list)
    for at, (draft, task) in enumerate(zip(drafts, tasks, strict=True)):
        ops = (node.call.op for node in task.program.nodes if not node.call.op.view)
        alike[*draft.when[:2], *ops].append(at)
    steps: list[Step] = []
    shown: list[Shown] = []
    most_bytes = 0
    for group in alike.values():
        plan = plan_task(tasks[group[0]])
        steps += plan.steps
        workers = [tasks[at].worker for at in group]
        shown += [Shown(group[0], workers, plan.outputs)] * len(plan.steps)
        most_bytes = max(most_bytes, plan.peak_bytes)
    return steps, shown, most_bytes


def _among_steps(boxings: Sequence[Boxing], whens: Sequence[When]) -> list[tuple[int, Boxing]]:
    ordered = sorted(boxings, key=lambda each: each.when)
    return [(bisect.bisect(whens, each.when), each) for each in ordered]


def _notes(of_nodes: Sequence[tuple[Node, Strategy]]) -> Iterator[str]:
    for node, strategy in of_nodes:
        call = node.call
        is_broadcast = all(each.sbp == BROADCAST for each in strategy.inputs)
        if len(strategy.calls) > 1 and call.axes is None and is_broadcast:
            why = "has no operand that stays split" if call.op.region_rule else "has no axis rule"
            yield f"{call} {why}, so it runs broadcast: each worker computes all of it."
