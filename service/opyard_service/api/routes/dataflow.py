"""What joins a plan's steps. The names in `explain` leave gaps: a view is no step, and on a
cluster every worker's share of a value has the same name."""

import bisect
import itertools
import operator
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple, TypeAlias

from opyard_service.compiler.plan import Place, Plan, Step
from opyard_service.compiler.transforms.shard.plan import Output, ShardedPlan, Shown, Task
from opyard_service.compiler.transforms.shard.tasks import Feed
from opyard_service.ir.value import Value
from opyard_service.registry.launch import Control, View, outermost


class Source(NamedTuple):
    """One of the plan's inputs, or a step by its position in `explain`."""

    kind: Literal["input", "step"]
    at: int
    is_view: bool = False
    is_state: bool = False
    """It gives only the first value of what is read, which is the state of a loop."""


Reads: TypeAlias = list[tuple[Value, Source]]


class Flow(NamedTuple):
    reads: list[list[Source]]
    """For each step."""
    outputs: list[list[Source]]
    """Empty for a constant, and several where workers make their shards in different ways."""


def flow_of(plan: Plan) -> Flow:
    """A loop or a branch reads its flag and the results of its regions, whose steps come after it
    in the plan. Those read a loop's first state, so there is no cycle."""
    with plan.guards.with_hints(plan.guards.hints).recording():
        if isinstance(plan, ShardedPlan):
            return _Cluster(plan).flow()
        memory, indices = _Memory(plan, plan.lowered.program.inputs), range(len(plan.steps))
        found = dict(memory.run(indices))
        reads = [_distinct(source for _, source in found[at]) for at in indices]
        return Flow(reads, [_distinct([memory.output(place)]) for place in plan.outputs])


def _distinct(sources: Iterable[Source | None]) -> list[Source]:
    return list(dict.fromkeys(filter(None, sources)))


def _lies_in(place: Place, whole: Place) -> bool:
    return place.slot == whole.slot and 0 <= place.offset - whole.offset < max(whole.spec.nbytes, 1)


class _Memory:
    """Whose result lies where, as the steps of one device's plan go by."""

    def __init__(
        self, plan: Plan, inputs: Sequence[Value], position: Callable[[int], int] = int
    ) -> None:
        """`position` gives that of a step in `explain`."""
        self._plan, self._inputs, self._position = plan, inputs, position
        self._makers: dict[Value | Place, Source] = {}
        self._written: dict[int, list[tuple[Place, int]]] = {}
        self._states: list[tuple[Place, int]] = []
        """Of the loops that are open, each with its loop's position."""

    def run(self, indices: range) -> Iterator[tuple[int, Reads]]:
        """Each step and what it reads, after any steps of its regions."""
        for index, *_ in outermost(self._plan.steps, indices):
            step = self._plan.steps[index]
            if isinstance(step.launch.run, Control):
                reads = yield from self._regions(index, step.launch.run)
            else:
                reads = self._reads(step)
            at = self._position(index)
            for value, place in zip(step.node.outputs, step.outputs, strict=True):
                self._makers[value] = self._makers[place] = Source("step", at)
                if not isinstance(step.launch.run, View):
                    self._written.setdefault(place.slot, []).append((place, at))
            yield index, reads

    def _regions(self, index: int, run: Control) -> Generator[tuple[int, Reads], None, Reads]:
        step, (first, second) = self._plan.steps[index], self._plan.regions_of(index)

        def results() -> Reads:
            pairs = zip(step.node.outputs, map(self.output, step.outputs), strict=True)
            return [(value, source) for value, source in pairs if source]

        flag, outer = [] if run.is_loop else self._reads(step), self._states
        if run.is_loop:
            self._states = outer + [(place, self._position(index)) for place in step.outputs]
        yield from self.run(first)
        reads = self._reads(step) if run.is_loop else flag + results()
        yield from self.run(second)
        self._states = outer
        return reads + results()

    def _reads(self, step: Step) -> Reads:
        return [
            (value, self._as_read(value, place, source))
            for value, place in zip(step.node.inputs, step.inputs, strict=True)
            if value and place and value.constant is None
            if (source := self._makers.get(value) or self._holder(place))
        ]

    def output(self, place: Place) -> Source | None:
        return self._makers.get(place) or self._holder(place)

    def _as_read(self, value: Value, place: Place, source: Source) -> Source:
        """A loop's state is another value than its first, in the same place."""
        is_input = source.kind == "input" and value.name == self._inputs[source.at].name
        is_made = value in self._makers or self._makers.get(place) == source
        is_state = any(
            _lies_in(place, state) and (source.kind == "input" or source.at < loop)
            for state, loop in self._states
        )
        return source._replace(is_view=not (is_input or is_made), is_state=is_state)

    def _holder(self, place: Place) -> Source | None:
        """Temporaries take turns at the same bytes, and the latest one there is the one alive."""
        if place.slot < len(self._inputs):
            return Source("input", place.slot)
        for whole, at in reversed(self._written.get(place.slot, ())):
            if _lies_in(place, whole):
                return Source("step", at)
        return None


class _Cluster:
    """Follows each task's memory, and joins the tasks by their values' names. What comes from
    another worker, or is cut from a copy of the whole, comes by way of its boxing."""

    def __init__(self, plan: ShardedPlan) -> None:
        self._plan, whole = plan, plan.lowered.program
        self._inputs = {value.name: [Source("input", at)] for at, value in enumerate(whole.inputs)}
        self._makers: dict[tuple[int, str], list[Source]] = {}
        """By worker and name. The parts that a worker cuts from one value share a name."""
        self._viewed = {
            value.name: next(node.reads).name
            for program in (whole, *(task.program for task in plan.tasks))
            for node in program.nodes
            if node.call.op.view or node.call.op.steers_sharding
            for value in node.outputs
        }
        self._parts = self._viewed.keys() - {v.name for node in whole.nodes for v in node.outputs}
        self._boxings = [(before + at, each) for at, (before, each) in enumerate(plan.boxings)]
        self._reads: list[list[Source]] = [[] for _ in (*plan.steps, *plan.boxings)]

    def flow(self) -> Flow:
        plan = self._plan
        for shown, run in itertools.groupby(range(len(plan.steps)), plan.shown.__getitem__):
            indices = list(run)
            made = self._follow(shown, range(indices[0], indices[-1] + 1))
            self._makers |= {(at, name): made[name] for at in shown.workers for name in made}
        for at, boxing in self._boxings:
            held = (self._made(worker, boxing.value.name) for worker in boxing.source.placement)
            self._reads[at] = self._reads[at] or _distinct(itertools.chain(*held))
        shards = (map(self._output, result.shards) for result in plan.results)
        return Flow(self._reads, [_distinct(itertools.chain(*each)) for each in shards])

    def _position(self, index: int) -> int:
        return index + bisect.bisect(self._plan.boxings, index, key=operator.itemgetter(0))

    def _follow(self, shown: Shown, indices: range) -> dict[str, list[Source]]:
        """Notes what the task's steps read, and gives the last makers of each name."""
        task = self._plan.tasks[shown.task]
        memory = _Memory(self._plan, task.program.inputs, self._position)
        made: dict[str, list[Source]] = {}
        declared = {value.name for node in task.program.nodes for value in node.outputs}
        for index, found in memory.run(indices):
            at, step = self._position(index), self._plan.steps[index]
            own, sent = dict[str, list[Source]](), dict[str, list[Source]]()
            for value, local in found:
                sources = self._outside(task, local)
                if self._is_remote(task, local):
                    name = task.program.inputs[local.at].name
                    sent.setdefault(value.name, []).extend(self._sent(name, sources, at))
                else:
                    is_cut = value.name in self._parts and value.name not in made
                    boxing = self._boxing_of(value.name, at) if is_cut else []
                    own.setdefault(value.name, []).extend(boxing or sources)
            # A worker's own share of a value goes by the same boxing as the others' shares.
            reads = self._reads[at] = _distinct(itertools.chain(*(own | sent).values()))
            names = [value.name for value in step.node.outputs]
            if step.node.call.op.key == "copy" and names[0] not in declared:
                names.append(next(step.node.reads).name)  # planning added it, to hand a view over
            for name in names:
                others = (each for each in made.get(name, ()) if each not in reads)
                made[name] = [*others, Source("step", at)]
        # An op that the worker expands ends in a value of another name, and may reuse its own.
        for value, place in zip(task.program.outputs, shown.outputs, strict=True):
            source = memory.output(place)
            if not source or source.kind != "step" or value.name in self._viewed:
                continue
            if source not in made.get(value.name, ()):
                made[value.name] = [source]
        return made

    def _is_remote(self, task: Task, local: Source) -> bool:
        given = task.inputs[local.at] if local.kind == "input" else None
        return isinstance(given, Output) and self._plan.tasks[given.task].worker != task.worker

    def _outside(self, task: Task, local: Source) -> list[Source]:
        if local.kind == "step":
            return [local]
        given = task.inputs[local.at]
        if isinstance(given, Feed):
            return [local._replace(at=given.argument)]
        makers = self._made(*self._key(given))
        return [each._replace(is_view=each.is_view or local.is_view) for each in makers]

    def _output(self, shard: Output) -> list[Source]:
        worker, name = key = self._key(shard)
        is_part = name in self._parts and key not in self._makers
        return (is_part and self._boxing_of(name, len(self._reads))) or self._made(worker, name)

    def _sent(self, name: str, sources: list[Source], reader: int) -> list[Source]:
        """Gives what the reader reads: the boxing, if there is one, which reads the sources."""
        boxing = self._boxing_of(name, reader)
        if not boxing or any(each.kind == "step" and each.at >= boxing[0].at for each in sources):
            return sources  # a later step may itself read the boxing
        whole = (each._replace(is_view=False) for each in sources)
        self._reads[boxing[0].at] = _distinct([*self._reads[boxing[0].at], *whole])
        return boxing

    def _boxing_of(self, name: str, reader: int) -> list[Source]:
        *_, root = self._lineage(name)
        for at, boxing in reversed(self._boxings):
            if at < reader and root in self._lineage(boxing.value.name):
                return [Source("step", at)]
        return []

    def _key(self, output: Output) -> tuple[int, str]:
        task = self._plan.tasks[output.task]
        return task.worker, task.program.outputs[output.position].name

    def _made(self, worker: int, name: str) -> list[Source]:
        for each in self._lineage(name):
            if makers := self._makers.get((worker, each)) or self._inputs.get(each):
                return [maker._replace(is_view=each != name) for maker in makers]
        return []

    def _lineage(self, name: str) -> Iterator[str]:
        """The name, that of what it views, and so on."""
        seen = set()
        while name not in seen:
            seen.add(name)
            yield name
            name = self._viewed.get(name, name)
