"""Run what reads a batch on a few of its rows at a time, so that the pieces share their memory."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from opyard._core.dtypes import DType
from opyard._core.errors import InvalidValue, LimitExceeded, Rejected
from opyard._core.spec import Shape
from opyard_service.compiler.transforms.cuts import Cut, Cutter, Passage
from opyard_service.compiler.transforms.partials import computing_in, held_dtype, only_adds
from opyard_service.compiler.transforms.timing import Timing, timing_of
from opyard_service.ir.program import Node, Program, needed_for
from opyard_service.ir.value import Value
from opyard_service.registry.op import Call
from opyard_service.registry.snapshot import Snapshot

MAX_MICRO_BATCHES = 1024
MAX_UNROLLED_NODES = 50_000


class MicroBatches(NamedTuple):
    pieces: int
    inputs: tuple[int, ...]
    """The positions of the program's inputs that are cut, along axis 0."""


def micro_batch(program: Program, asked: MicroBatches, snapshot: Snapshot) -> Program:
    """The pieces have the sizes that `np.array_split` gives, but none is empty."""
    if program.measures:
        makers = (node.origin for node in program.nodes if program.outputs[0] in node.outputs)
        raise Rejected(
            "A graph with a shape that depends on data cannot be cut into micro-batches. "
            "Keep shapes fixed with np.where.",
            node=next(makers, None) or "",
        )
    batch = _batch(program, asked.inputs)
    rows = batch[0].spec.shape[0]
    if rows < 2:
        return program.rebuilt(program.nodes, {}, [f"A batch of {rows} rows is not cut."])
    count = min(asked.pieces, rows)
    sizes = [rows // count + (tick < rows % count) for tick in range(count)]
    timing = timing_of(program, batch, Cutter(rows, set(sizes), snapshot.ops["reshape"]))
    if count * len(timing.body) > MAX_UNROLLED_NODES:
        raise LimitExceeded(
            f"{count} micro-batches of {len(timing.body):,} ops each are more than the "
            f"{MAX_UNROLLED_NODES:,} that a plan takes. Ask for fewer."
        )

    packed = [v for v in dict.fromkeys(program.outputs) if v in timing.cuts and v not in batch]
    loop = _Loop(timing, rows, packed, snapshot)
    for start, stop in itertools.pairwise([0, *itertools.accumulate(sizes)]):
        loop.add_piece(start, stop)
    finished = loop.finish()

    before = needed_for((value for node in loop.nodes for value in node.reads), program.nodes)
    done = set(before)
    after = [node.rewired(finished) for node in program.nodes if node not in done]
    outputs = (finished.get(value, value) for value in program.outputs)
    nodes = needed_for(outputs, [*before, *loop.nodes, *after])
    spread = " or ".join(map(str, dict.fromkeys(sizes)))
    note = f"The batch of {rows} rows runs as {count} micro-batches of {spread}."
    return program.rebuilt(nodes, finished, [note])


def _batch(program: Program, positions: Sequence[int]) -> list[Value]:
    if not positions or not all(0 <= at < len(program.inputs) for at in positions):
        raise InvalidValue(
            f"micro_batches needs batch_inputs: some positions among {len(program.inputs)} inputs."
        )
    batch = [program.inputs[at] for at in positions]
    if len({x.spec.shape[:1] for x in batch}) > 1 or not batch[0].spec.ndim:
        specs = ", ".join(dict.fromkeys(str(x.spec) for x in batch))
        raise InvalidValue(f"The arrays of a batch need one length along axis 0, unlike {specs}.")
    return batch


class _Loop:
    """The body, once for each piece, between the ops that enter and leave the loop."""

    def __init__(
        self, timing: Timing, rows: int, packed: Sequence[Value], snapshot: Snapshot
    ) -> None:
        self._timing, self._rows, self._ops = timing, rows, snapshot.ops
        self.nodes: list[Node] = []
        self._calls: dict[Any, Call] = {}
        self._repeated: dict[Value, Value] = {}
        self._totals: dict[Value, Value] = {}
        self._parts: dict[Value, list[Value]] = {value: [] for value in packed}
        self._ticks = itertools.count()
        self._tick: int | None = None
        self._origin: str | None = None
        self._span = range(0)
        self._pieces: dict[tuple[Value, Cut | None], Value] = {}
        """This piece's rows of a value, or with no cut its share of a total."""

    def add_piece(self, start: int, stop: int) -> None:
        self._tick, self._span, self._pieces = next(self._ticks), range(start, stop), {}
        for node, passage in self._timing.body:
            self._add_node(node, passage)

    def finish(self) -> dict[Value, Value]:
        """What takes the place of each value that leaves the loop."""
        self._tick = self._origin = None
        finished = {v: self._cast(total, v.spec.dtype) for v, total in self._totals.items()}
        for value, parts in self._parts.items():
            cut = self._timing.cuts[value]
            in_turns = [self._reshaped(part, _in_turns(part, cut)) for part in parts]
            whole = self._add("pack", value.name, in_turns, axis=cut.axis + (cut.turns > 1))
            finished[value] = self._reshaped(whole, value.spec.shape)
        return finished

    def _add_node(self, node: Node, passage: Passage) -> None:
        self._origin, call = node.origin, passage.calls[len(self._span)]
        if self._tick and 0 < len(passage.partials) < len(node.inputs):
            (partial,) = (value for at, value in enumerate(node.reads) if at in passage.partials)
            self._pieces[node.outputs[0], None] = self._pieces[partial, None]
            return
        inputs = [v and self._input(v, passage, at) for at, v in enumerate(node.inputs)]
        if passage.output is None and passage.combined_by == "add":
            call = self._on_partials(call, inputs)
            inputs = [v and self._cast(v, call[at].dtype) for at, v in enumerate(inputs)]
        pairs = zip(node.outputs, call.outputs, strict=True)
        outputs = [Value(f"{whole.name}[{self._tick}]", spec) for whole, spec in pairs]
        self.nodes.append(replace(node, call=call, inputs=inputs, outputs=outputs, tick=self._tick))
        for whole, part in zip(node.outputs, outputs, strict=True):
            self._pieces[whole, passage.output] = part
            # What has just one partial input is computed again from that input's total.
            if passage.output is None and len(passage.partials) != 1:
                self._accumulate(whole, part, passage.combined_by)
            elif whole in self._parts:
                # A view would keep all that it is a view of, until the last piece is done.
                kept = self._add("copy", f"{part.name}.copy", [part]) if call.op.view else part
                self._parts[whole].append(kept)

    def _on_partials(self, call: Call, inputs: Sequence[Value | None]) -> Call:
        """A piece's share of a total is not rounded to the total's dtype, which it may overflow."""
        if call.op.view and inputs[0]:
            dtype = inputs[0].spec.dtype
        else:
            dtype = held_dtype(call.out.dtype, wide=only_adds(call))
        given = [value.spec if value else None for value in inputs]
        return self._calls.setdefault((call, *given), computing_in(dtype, call, given))

    def _input(self, value: Value, passage: Passage, at: int) -> Value:
        if at in passage.partials:
            return self._pieces[value, None]
        if (cut := passage.inputs.get(at)) is None:
            if value.constant is None and value not in self._repeated:
                self._repeated[value] = self._add("repeat", f"{value.name}[:]", [value])
            return self._repeated.get(value, value)
        if (value, cut) not in self._pieces:
            self._pieces[value, cut] = self._unpacked(value, cut)
        return self._pieces[value, cut]

    def _unpacked(self, value: Value, cut: Cut) -> Value:
        source, axis = self._reshaped(value, _in_turns(value, cut)), cut.axis + (cut.turns > 1)
        steps = source.spec.shape[axis] // self._rows
        ends = {"start": self._span.start * steps, "stop": self._span.stop * steps}
        part = self._add("unpack", f"{value.name}[{self._tick}]", [source], axis=axis, **ends)
        shape = list(value.spec.shape)
        shape[cut.axis] = cut.turns * part.spec.shape[axis]
        return self._reshaped(part, tuple(shape))

    def _accumulate(self, whole: Value, part: Value, by: str) -> None:
        if total := self._totals.get(whole):
            name, part = f"{whole.name}[:{self._tick}]", self._cast(part, total.spec.dtype)
            part = self._add("acc", name, [total, part], by=self._ops[by])
        self._totals[whole] = part

    def _reshaped(self, x: Value, shape: Shape) -> Value:
        return x if x.spec.shape == shape else self._add("reshape", x.name, [x], shape=shape)

    def _cast(self, x: Value, dtype: DType) -> Value:
        if x.spec.dtype == dtype:
            return x
        return self._add("astype", f"{x.name}.{dtype}", [x], dtype=dtype)

    def _add(self, op: str, name: str, inputs: Sequence[Value], **attrs: Any) -> Value:
        specs = [value.spec for value in inputs]
        call = self._calls.setdefault(
            (op, *specs, *attrs.values()), Call(self._ops[op], specs, attrs)
        )
        self.nodes.append(
            Node(self._origin, call, inputs, [Value(name, call.out)], tick=self._tick)
        )
        return self.nodes[-1].outputs[0]


def _in_turns(x: Value, cut: Cut) -> Shape:
    """The shape of `x` with an axis of their own for any turns."""
    before, (length, *after) = x.spec.shape[: cut.axis], x.spec.shape[cut.axis :]
    return (*before, cut.turns, length // cut.turns, *after) if cut.turns > 1 else x.spec.shape
