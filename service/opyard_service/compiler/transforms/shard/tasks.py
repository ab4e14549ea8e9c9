"""Write each worker's share of a program, and cut it wherever a part comes from another worker.

Boxing is ordinary nodes: slices where the parts are, and a join or a sum where they go.
"""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from opyard._core.dtypes import DType
from opyard._core.sbp import Sbp, Sharding
from opyard._core.spec import Spec
from opyard._core.wire.literals import exact_repr
from opyard_service.compiler.transforms.axes.partials import no_share
from opyard_service.compiler.transforms.shard import boxing
from opyard_service.compiler.transforms.shard.boxing import Box
from opyard_service.compiler.transforms.shard.search import cheapest_source
from opyard_service.compiler.transforms.shard.signatures import shard_specs
from opyard_service.compiler.transforms.shard.strategies import Strategy
from opyard_service.ir.program import Node
from opyard_service.ir.value import Value
from opyard_service.registry.op import Call, Op


class When(NamedTuple):
    """A task reads only from those that come earlier in this order."""

    tick: int
    level: int
    """How many times its data has changed workers, within the tick."""
    worker: int


class Feed(NamedTuple):
    """A shard of one of the call's arguments, which the server cuts if it is not on the cluster."""

    argument: int
    sbp: Sbp
    among: int
    shard: int


@dataclass(eq=False)
class OpenTask:
    when: When
    nodes: list[Node] = field(default_factory=list)
    inputs: dict[Value, "Feed | OpenTask"] = field(default_factory=dict)
    outputs: dict[Value, None] = field(default_factory=dict)
    has: set[Value] = field(default_factory=set)


class Boxing(NamedTuple):
    value: Value
    source: Sharding
    goal: Sharding
    nbytes: int
    when: When
    """Of the first task that takes in what it moves."""


class Writer:
    def __init__(
        self, arguments: Sequence[Value], given: Mapping[Value, Sharding], ops: Mapping[str, Op]
    ) -> None:
        self._ops = ops
        self._positions = {value: at for at, value in enumerate(arguments)}
        self.drafts: dict[When, OpenTask] = {}
        self.boxings: list[Boxing] = []
        self.tick = 0
        self._origin: Node | None = None
        self._homes: dict[Value, When] = {}
        self._feeds: dict[Value, Feed] = {}
        self._free: dict[Value, Node] = {}
        """Views and fills, which each task that reads them makes for itself."""
        self._calls: dict[Any, Call] = {}
        self._given = given
        self._shards: dict[Value, dict[Sharding, list[Value]]] = {}
        self._served: dict[tuple[Value, Sharding], list[Value]] = {}

    def add(self, node: Node, strategy: Strategy) -> None:
        self._origin, shares = node, node.call.op.shares_boxing
        pairs = zip(node.inputs, strategy.inputs, strict=True)
        inputs = [value and self.shards(value, goal, shares=shares) for value, goal in pairs]
        if strategy.window:
            self._shards[node.outputs[0]] = {
                strategy.output: self._windowed(node, strategy, inputs)
            }
            return
        if not strategy.calls:
            self._shards[node.outputs[0]] = {
                strategy.output: self._passed_on(node, strategy, inputs)
            }
            return
        for position in strategy.added_once:
            inputs[position] = self._added_once(inputs[position], strategy.output.placement)
        made = []
        for at, (worker, call) in enumerate(
            zip(strategy.output.placement, strategy.calls, strict=True)
        ):
            own = [
                self._cast(shards[at], call[position].dtype, worker) if shards else None
                for position, shards in enumerate(inputs)
            ]
            made.append(
                [replace(v, spec=s) for v, s in zip(node.outputs, call.outputs, strict=True)]
            )
            self._emit(replace(node, call=call, inputs=own, outputs=made[-1]), worker)
        for at, (value, sharding) in enumerate(zip(node.outputs, strategy.outputs, strict=True)):
            self._shards[value] = {sharding: [own[at] for own in made]}

    def shards(self, value: Value, goal: Sharding, *, shares: bool = True) -> list[Value]:
        """Converted if need be, from whichever way that it already lies is the cheapest."""
        if value not in self._shards and value in self._given:
            self._shards[value] = {self._given[value]: self._fed(value, self._given[value])}
        if value not in self._shards:
            return self._from_server(value, goal)
        held = (
            self._shards[value]
            if shares
            else dict(itertools.islice(self._shards[value].items(), 1))
        )
        if goal not in held:
            source = cheapest_source(value, list(held), goal)
            found = source and boxing.route(value.spec, source, goal)
            assert source and found
            shards = held[source]
            for start, end in itertools.pairwise([source, *found.stops]):
                shards = self._boxed(
                    value, shards, start, boxing.even_boxes(value.spec, start), end
                )
            self._note(value, source, goal, found.nbytes, shards)
            held[goal] = shards
        return held[goal]

    def export(self, shard: Value, worker: int) -> tuple[OpenTask, Value]:
        """Make a shard an output of a task."""
        if shard.constant is not None:
            shard = self._add("copy", shard.name, [shard], worker)
        draft = self._draft(self._homes[shard])
        self._bring(shard, draft)
        draft.outputs[shard] = None
        return draft, shard

    def _added_once(self, copies: Any, placement: Sequence[int]) -> list[Value]:
        """The first worker's copy, and zeros for the others."""
        first, zero = copies[0], [no_share(copies[0].spec.dtype)]
        zeros = functools.partial(self._add, "broadcast_to", first.name, shape=first.spec.shape)
        return [first, *(zeros(zero, worker) for worker in placement[1:])]

    def _windowed(self, node: Node, strategy: Strategy, inputs: Sequence[Any]) -> list[Value]:
        assert strategy.window
        (value,), (_, taken, held, calls) = node.outputs, strategy.window
        given = dict(zip(strategy.inputs[0].placement, inputs[0], strict=True))
        shards = [replace(value, spec=call.out) for call in calls]
        for worker, call, shard in zip(taken.placement, calls, shards, strict=True):
            self._emit(replace(node, call=call, inputs=[given[worker]], outputs=[shard]), worker)
        shards = self._boxed(value, shards, taken, held, strategy.output)
        if strategy.nbytes:
            self._note(value, taken, strategy.output, strategy.nbytes, shards)
        return shards

    def _passed_on(self, node: Node, strategy: Strategy, inputs: Sequence[Any]) -> list[Value]:
        (value,), (sbp, placement) = node.outputs, strategy.output
        if "index" in node.call.attrs:
            return [self._cast(inputs[0][node.call.attrs["index"]], value.spec.dtype, placement[0])]
        if node.call.op.key != "join_shards":
            return list(inputs[0])
        shards = [each for (each,) in inputs]
        if sbp.kind == "P":
            dtype = shard_specs(value.spec, sbp, 1)[0].dtype
            return [self._cast(x, dtype, at) for x, at in zip(shards, placement, strict=True)]
        # Rows move to a neighbour, if the shards' lengths are not those of an even split.
        ends = itertools.accumulate((each.spec.shape[sbp.axis] for each in shards), initial=0)
        held = boxing.boxes(value.spec.shape, sbp, [range(*e) for e in itertools.pairwise(ends)])
        shards = self._boxed(value, shards, strategy.output, held, strategy.output)
        if nbytes := boxing.remote_bytes(value.spec, strategy.output, held, strategy.output):
            self._note(value, strategy.output, strategy.output, nbytes, shards)
        return shards

    def _note(
        self, value: Value, source: Sharding, goal: Sharding, nbytes: int, shards: Sequence[Value]
    ) -> None:
        when = max(self._homes.get(each, When(self.tick, 0, 0)) for each in shards)
        self.boxings.append(Boxing(value, source, goal, nbytes, when._replace(worker=-1)))

    def _from_server(self, value: Value, goal: Sharding) -> list[Value]:
        if (value, goal) not in self._served:
            if value.constant is None:
                shards = self._fed(value, goal)
            else:
                parts = goal.sbp.cut(value.constant, len(goal.placement))
                shards = [
                    Value(value.name, Spec(x.shape, x.dtype, weak=value.spec.weak), x)
                    for x in parts
                ]
            self._served[value, goal] = shards
        return self._served[value, goal]

    def _fed(self, value: Value, sharding: Sharding) -> list[Value]:
        sbp, placement = sharding
        shards = [Value(value.name, each) for each in shard_specs(value.spec, sbp, len(placement))]
        for at, (shard, worker) in enumerate(zip(shards, placement, strict=True)):
            self._feeds[shard] = Feed(self._positions[value], sbp, len(placement), at)
            self._homes[shard] = When(0, 0, worker)
        return shards

    def _boxed(
        self,
        value: Value,
        shards: Sequence[Value],
        source: Sharding,
        held: Sequence[Box],
        goal: Sharding,
    ) -> list[Value]:
        name, made = f"{value.name}:{goal.sbp}", []
        wanted = boxing.parts(value.spec, source, held, goal)
        for worker, own in zip(goal.placement, wanted, strict=True):
            parts = [self._sliced(shards[at], box, source.placement[at]) for at, box in own]
            if source.sbp.kind == "S" and len(parts) > 1:
                shard = self._add("concat", name, parts, worker, axis=source.sbp.axis)
            else:
                combine = functools.partial(self._combined, source.sbp.by, name, worker)
                shard = functools.reduce(combine, parts)
            if shard.constant is None and self._homes[shard].worker != worker:
                shard = self._add("repeat", name, [shard], worker)
            made.append(
                shard if goal.sbp.kind == "P" else self._cast(shard, value.spec.dtype, worker)
            )
        return made

    def _combined(self, op: str, name: str, worker: int, total: Value, part: Value) -> Value:
        return self._add(op, name, [total, part], worker)

    def _sliced(self, x: Value, box: Box, worker: int) -> Value:
        if tuple(map(len, box)) == x.spec.shape:
            return x
        key = tuple(slice(rows.start, rows.stop) for rows in box)
        return self._add("slice", f"{x.name}.part", [x], worker, key=key)

    def _cast(self, x: Value, dtype: DType, worker: int) -> Value:
        if x.spec.dtype == dtype:
            return x
        return self._add("astype", f"{x.name}.{dtype}", [x], worker, dtype=dtype)

    def _add(self, op: str, name: str, inputs: Sequence[Value], worker: int, **attrs: Any) -> Value:
        specs = [value.spec for value in inputs]
        call = self._calls.setdefault(
            (op, *specs, exact_repr(attrs)), Call(self._ops[op], specs, attrs)
        )
        origin, tick = (self._origin.origin, self._origin.tick) if self._origin else (None, None)
        self._emit(node := Node(origin, call, inputs, [Value(name, call.out)], tick=tick), worker)
        return node.outputs[0]

    def _emit(self, node: Node, worker: int) -> None:
        homes = [self._homes[value] for value in node.reads if value.constant is None]
        levels = (at.level + (at.worker != worker) for at in homes if at.tick == self.tick)
        when = When(self.tick, max(levels, default=0), worker)
        self._homes.update(dict.fromkeys(node.outputs, when))
        is_local = all(at.worker == worker for at in homes)
        if is_local and (node.call.op.view or not homes) and not node.has_effect:
            self._free.update(dict.fromkeys(node.outputs, node))
        else:
            self._write(node, self._draft(when))

    def _write(self, node: Node, draft: OpenTask) -> None:
        for value in node.reads:
            self._bring(value, draft)
        draft.nodes.append(node)
        draft.has.update(node.outputs)

    def _bring(self, value: Value, draft: OpenTask) -> None:
        pending = [value]
        while pending:  # a long chain of views must not be a deep recursion
            value = pending[-1]
            if value.constant is None and value not in draft.has:
                is_local = self._homes[value].worker == draft.when.worker
                if is_local and (maker := self._free.get(value)):
                    if missing := [
                        v for v in maker.reads if v.constant is None and v not in draft.has
                    ]:
                        pending += missing
                        continue
                    self._write(maker, draft)
                elif is_local and value in self._feeds:
                    draft.inputs[value] = self._feeds[value]
                else:
                    draft.inputs[value] = self.export(value, self._homes[value].worker)[0]
                draft.has.add(value)
            pending.pop()

    def _draft(self, when: When) -> OpenTask:
        return self.drafts.setdefault(when, OpenTask(when))
