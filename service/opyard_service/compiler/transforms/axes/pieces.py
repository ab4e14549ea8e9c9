"""Write what a walk found again, for another range of the batch's rows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from opyard._core.dtypes import DType
from opyard._core.lengths import same, structure
from opyard._core.spec import Shape, Spec
from opyard_service.compiler.transforms.axes.partials import (
    computing_in,
    held_dtype,
    no_share,
    only_adds,
)
from opyard_service.compiler.transforms.axes.passages import ADDEND, Batch, Cut, Part, Passage
from opyard_service.compiler.transforms.axes.walk import Walk, in_regions
from opyard_service.ir.program import Node, Program
from opyard_service.ir.value import Value
from opyard_service.ops.casts import astype
from opyard_service.ops.time_shapes import unpack
from opyard_service.ops.views import broadcast_to, reshape
from opyard_service.registry.op import Call, Op


def remade_program(walk: Walk, program: Program, passage: Passage, rows: range) -> Program:
    """The program that takes and gives these parts, for these rows."""
    piece = Piece(walk.batch, rows)
    inputs = list(map(piece.argument, program.inputs, passage.inputs))
    for node in program.nodes:
        if node.outputs[0] not in walk.parts:
            piece.nodes.append(node)
        for each in walk.passages[node]:
            piece.add(node, each)
    outputs = list(map(piece.result, program.outputs, passage.outputs))
    return replace(program, inputs=inputs, nodes=piece.nodes, outputs=outputs).pruned()


class Piece:
    """The nodes for some of a batch's rows. Past the batch's end, its rows come again."""

    def __init__(self, batch: Batch, rows: range, tick: int | None = None) -> None:
        self._batch, self._rows, self._tick = batch, rows, tick
        self._suffix = "" if tick is None else f"[{tick}]"
        self._origin: str | None = None
        self._values: dict[tuple[Value, Part], Value] = {}
        self.nodes: list[Node] = []

    def add(self, node: Node, passage: Passage) -> list[Value]:
        self._origin, call = node.origin, self.call(node, passage)
        inputs = [v and self.part(v, x) for v, x in zip(node.inputs, passage.inputs, strict=True)]
        if ADDEND in passage.outputs and not call.op.region_rule:
            call = self._on_addends(call, passage, inputs)
        inputs = [v and self.cast(v, call[at].dtype) for at, v in enumerate(inputs)]
        pairs = zip(node.outputs, call.outputs, strict=True)
        outputs = [Value(whole.name + self._suffix, spec) for whole, spec in pairs]
        self.nodes.append(replace(node, call=call, inputs=inputs, outputs=outputs, tick=self._tick))
        for whole, part, made in zip(node.outputs, passage.outputs, outputs, strict=True):
            self._values[whole, part] = made
        return outputs

    def call(self, node: Node, passage: Passage) -> Call:
        call = node.call
        if not (call.op.region_rule and any(passage.inputs)):
            return self._batch.remade(call, passage, self._rows)
        regions = {
            name: remade_program(Walk.of(self._batch, region, *own), region, own, self._rows)
            for name, region, own in in_regions(node, passage)
        }
        inputs = list(map(self._spec, call.given, passage.inputs))
        return Call(call.op, inputs, call.attrs | regions)

    def argument(self, value: Value, part: Part) -> Value:
        """A new input, for that part of the value."""
        new = Value(value.name, self._spec(value.spec, part)) if part else value
        return self._values.setdefault((value, part), new)

    def result(self, value: Value, part: Part) -> Value:
        return self.cast(self.part(value, part), self._spec(value.spec, part).dtype)

    def _spec(self, whole: Spec, part: Part) -> Spec:
        """Of a part that enters or leaves a region. A sum that a loop carries is held wide."""
        if part == ADDEND:
            return Spec(whole.shape, held_dtype(whole.dtype, wide=True))
        return self._batch.piece(whole, part, len(self._rows))

    def part(self, value: Value, part: Part) -> Value:
        """One that no node has made is taken from the whole value."""
        if (value, part) not in self._values:
            if part is None:
                return self.whole(value)
            whole = self._values.get((value, None), value)
            made = self._cut(whole, part) if isinstance(part, Cut) else self._addend(whole)
            self._values[value, part] = made
        return self._values[value, part]

    def whole(self, value: Value) -> Value:
        """For a value from outside, of which every piece needs all."""
        return value

    def _cut(self, value: Value, cut: Cut) -> Value:
        x, axis = self.in_turns(value, cut)
        rows, shape = self._rows, x.spec.shape
        if self._batch.is_repeated:
            x = self.reshaped(x, (*shape[:axis], 1, *shape[axis:]))
            repeated = (*shape[:axis], len(rows) // self._batch.rows, *shape[axis:])
            x = self.emit(broadcast_to, f"{value.name}.repeated", [x], shape=repeated)
        else:
            steps = shape[axis] // self._batch.rows
            ends = {"start": rows.start * steps, "stop": rows.stop * steps}
            x = self.emit(unpack, value.name + self._suffix, [x], axis=axis, **ends)
        return self.reshaped(x, self._spec(value.spec, cut).shape)

    def _addend(self, value: Value) -> Value:
        """The first piece alone adds a value that is no sum over the rows."""
        if self._rows.start == 0:
            return self.part(value, None)
        zero = no_share(value.spec.dtype)
        return self.emit(broadcast_to, value.name + self._suffix, [zero], shape=value.spec.shape)

    def _on_addends(self, call: Call, passage: Passage, inputs: Sequence[Value | None]) -> Call:
        """A piece's share of a total is not rounded to the total's dtype, which it may overflow."""
        given = [value.spec if value else None for value in inputs]
        pairs = zip(given, passage.inputs, strict=True)
        held = [spec.dtype for spec, part in pairs if spec and part == ADDEND]
        wide = only_adds(call) or held_dtype(call.out.dtype, wide=True) in held
        dtype = held_dtype(call.out.dtype, wide=wide)
        return self._batch.calls.setdefault((call, *given), computing_in(dtype, call, given))

    def in_turns(self, x: Value, cut: Cut) -> tuple[Value, int]:
        """With an axis of their own for any turns, and the axis that then has the rows."""
        if cut.turns == 1:
            return x, cut.axis
        before, (length, *after) = x.spec.shape[: cut.axis], x.spec.shape[cut.axis :]
        return self.reshaped(x, (*before, cut.turns, length // cut.turns, *after)), cut.axis + 1

    def reshaped(self, x: Value, shape: Shape) -> Value:
        return x if same(x.spec.shape, shape) else self.emit(reshape, x.name, [x], shape=shape)

    def cast(self, x: Value, dtype: DType) -> Value:
        if x.spec.dtype == dtype:
            return x
        return self.emit(astype, f"{x.name}.{dtype}", [x], dtype=dtype)

    def emit(self, op: Op, name: str, inputs: Sequence[Value], **attrs: Any) -> Value:
        specs = [value.spec for value in inputs]
        key = (op, *specs, *map(structure, attrs.values()))
        call = self._batch.calls.setdefault(key, Call(op, specs, attrs))
        output = Value(name, call.out)
        self.nodes.append(Node(self._origin, call, inputs, [output], tick=self._tick))
        return output
