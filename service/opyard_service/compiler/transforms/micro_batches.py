"""Run what reads a batch on a few of its rows at a time, so that the pieces share their memory."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from opyard._core.errors import InvalidValue, LimitExceeded, Rejected
from opyard._core.lengths import fixed
from opyard._core.spec import Spec
from opyard_service.compiler.plan import Argument
from opyard_service.compiler.transforms.axes.passages import Batch, Cut, Passage
from opyard_service.compiler.transforms.axes.pieces import Piece
from opyard_service.compiler.transforms.axes.walk import Blocked
from opyard_service.compiler.transforms.timing import Timing
from opyard_service.ir.program import Node, Program, needed_for
from opyard_service.ir.value import Value
from opyard_service.ops.casts import copy
from opyard_service.ops.time_shapes import acc, pack, repeat
from opyard_service.registry.snapshot import Snapshot

MAX_MICRO_BATCHES = 1024
MAX_UNROLLED_NODES = 50_000


class MicroBatches(NamedTuple):
    pieces: int
    inputs: tuple[int, ...]
    """The positions of the program's inputs that are cut, along axis 0."""

    def with_fixed_rows(self, arguments: Sequence[Argument]) -> list[Argument]:
        """The pieces are unrolled, so their rows are plain ints. Other lengths stay symbolic."""
        fixed_rows = list(arguments)
        for at, argument in enumerate(arguments):
            if at in self.inputs:
                old = argument.spec
                spec = Spec((*fixed(old.shape[:1]), *old.shape[1:]), old.dtype, weak=old.weak)
                fixed_rows[at] = argument._replace(spec=spec)
        return fixed_rows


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
    timing = _timing(program, batch, Batch(rows, set(sizes)))
    body = [(node, passage) for node in program.nodes for passage in timing.passages[node]]
    size = sum(1 for _ in Program((), [node for node, _ in body], ()).all_nodes())
    if count * size > MAX_UNROLLED_NODES:
        raise LimitExceeded(
            f"{count} micro-batches of {size:,} ops each are more than the "
            f"{MAX_UNROLLED_NODES:,} that a plan takes. Ask for fewer."
        )

    loop = _Loop(timing, [v for v in program.outputs if v not in batch], snapshot)
    for tick, ends in enumerate(itertools.pairwise([0, *itertools.accumulate(sizes)])):
        loop.add_piece(body, range(*ends), tick)
    finished = loop.finish()

    read = (value for node in loop.nodes for value in node.reads)
    before = needed_for(read, program.nodes, lambda node: node.is_measure)
    done = set(before)
    after = [node.rewired(finished) for node in program.nodes if node not in done]
    outputs = (finished.get(value, value) for value in program.outputs)
    in_pieces = {node.outputs[0] for node, _ in body}
    nodes = needed_for(
        outputs,
        [*before, *loop.nodes, *after],
        lambda node: node.has_effect and node.outputs[0] not in in_pieces,
    )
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


def _timing(program: Program, inputs: Sequence[Value], batch: Batch) -> Timing:
    timing = Timing(batch, inputs)
    try:
        for node in program.nodes:
            timing.add(node)
    except Blocked as blocked:
        node, why = blocked.node, blocked.why or "mixes the batch's rows"
        where = f" in {node.label!r}" if node.label else ""
        raise Rejected(
            f"The batch cannot be cut into micro-batches, because {node.call}{where} {why}.",
            node=node.origin or "",
        ) from None
    timing.add_sources(program.nodes)
    return timing


class _MicroBatch(Piece):
    def __init__(self, batch: Batch, rows: range, tick: int, repeated: dict[Value, Value]) -> None:
        super().__init__(batch, rows, tick)
        self._repeated = repeated

    def whole(self, value: Value) -> Value:
        if value.constant is None and value not in self._repeated:
            self._repeated[value] = self.emit(repeat, f"{value.name}[:]", [value])
        return self._repeated.get(value, value)


class _Loop:
    """The body, once for each piece, between the ops that enter and leave the loop."""

    def __init__(self, timing: Timing, results: Sequence[Value], snapshot: Snapshot) -> None:
        self._timing, self._ops = timing, snapshot.ops
        self.nodes: list[Node] = []
        self._repeated: dict[Value, Value] = {}
        self._latest: dict[Value, Value] = {}
        """The totals so far, and the values that every piece computes alike."""
        self._packed: dict[Value, list[Value]] = {v: [] for v in results if timing.parts.get(v)}

    def add_piece(self, body: Sequence[tuple[Node, Passage]], rows: range, tick: int) -> None:
        timing = self._timing
        piece = _MicroBatch(timing.batch, rows, tick, self._repeated)
        for node, passage in body:
            for whole, part in zip(node.outputs, piece.add(node, passage), strict=True):
                if whole in self._packed:
                    # A view would keep all that it is a view of, until the last piece is done.
                    is_view = node.call.op.view
                    kept = piece.emit(copy, f"{part.name}.copy", [part]) if is_view else part
                    self._packed[whole].append(kept)
                elif whole in timing.totals and tick:
                    total, by = self._latest[whole], self._ops[timing.totals[whole].by]
                    inputs = [total, piece.cast(part, total.spec.dtype)]
                    self._latest[whole] = piece.emit(acc, f"{whole.name}[:{tick}]", inputs, by=by)
                elif whole in timing.totals or timing.parts.get(whole, True) is None:
                    self._latest[whole] = part
        self.nodes += piece.nodes

    def finish(self) -> dict[Value, Value]:
        """What takes the place of each value that leaves the loop."""
        after = Piece(self._timing.batch, range(self._timing.batch.rows))
        finished = {v: after.cast(latest, v.spec.dtype) for v, latest in self._latest.items()}
        for value, parts in self._packed.items():
            cut = self._timing.parts[value]
            assert isinstance(cut, Cut)
            in_turns, axes = zip(*(after.in_turns(part, cut) for part in parts), strict=True)
            whole = after.emit(pack, value.name, in_turns, axis=axes[0])
            finished[value] = after.reshaped(whole, value.spec.shape)
        self.nodes += after.nodes
        return finished
