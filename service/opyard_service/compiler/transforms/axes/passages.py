"""The ways in which a batch's rows pass through one call, and that call for other rows."""

import contextlib
import math
from collections.abc import Collection, Hashable, Iterable, Iterator
from typing import NamedTuple, TypeAlias

from opyard._core.errors import Error
from opyard._core.lengths import divides, is_symbolic, same
from opyard._core.spec import Shape, Spec
from opyard_service.compiler.transforms.axes.partials import partial_groups
from opyard_service.ir.program import Node
from opyard_service.ir.rules import MIXED, Summed
from opyard_service.ops.views import reshape, squeeze
from opyard_service.registry.op import Call


class Cut(NamedTuple):
    """Where a batch's rows lie in a value. After a reshape, `axis` may run through all of them
    `turns` times, and stay on each for several steps."""

    axis: int
    turns: int = 1


class Share(NamedTuple):
    """Each piece has a value of the whole shape, and the elementwise op `by` combines those."""

    by: str = "add"


ADDEND = Share()

Part: TypeAlias = Cut | Share | None
"""What a piece of the batch has of a value. None is all of it."""
Parts: TypeAlias = tuple[Part, ...]


class Passage(NamedTuple):
    """Given these parts of its inputs, a call gives these parts of its outputs."""

    inputs: Parts
    outputs: Parts

    @classmethod
    def of(cls, call: Call, inputs: Iterable[tuple[int, Part]], output: Part) -> "Passage":
        parts = dict(inputs)
        return cls(tuple(map(parts.get, range(len(call.inputs)))), (output,) * len(call.outputs))

    def cuts(self, call: Call) -> list[tuple[int, Cut]]:
        """Those of its inputs and outputs, each after the length of its axis."""
        pairs = zip((*call.inputs, *call.outputs), self.inputs + self.outputs, strict=True)
        return [(x.shape[cut.axis], cut) for x, cut in pairs if x and isinstance(cut, Cut)]


def passages(call: Call, turns: int = 1) -> Iterator[Passage]:
    """Those that its axis rule gives for a cut."""
    if (rule := call.axes) is None:
        return

    def along(axes: list[tuple[int, int]], output: Part) -> Iterator[Passage]:
        if len(dict(axes)) == len(axes):  # a diagonal would need one input cut twice
            yield Passage.of(call, ((at, Cut(axis, turns)) for at, axis in axes), output)

    # Only a fill or a broadcast is the same all along an axis that it has from no input.
    is_even = rule.sized_by and (not call.given or call.op.view)
    for axis in range(min(spec.ndim for spec in call.outputs)):
        if (axes := rule.having(axis)) or is_even or (call.op.part_rule and turns == 1):
            yield from along(axes, Cut(axis, turns))
    if rule.combined_by:
        for each in rule.having(MIXED):
            yield from along([each], Share(rule.combined_by))
    for mapping in dict.fromkeys(mapping for mappings in rule.inputs for mapping in mappings):
        if isinstance(mapping, Summed):
            yield from along(rule.having(mapping), ADDEND)


class Batch:
    """Has `rows`, and runs as pieces that each have one of `sizes`.

    A micro-batch or a shard has fewer rows than the batch. Merged calls are a batch of one row,
    which is a whole call, and a piece of several.
    """

    def __init__(self, rows: int, sizes: Collection[int]) -> None:
        self.rows, self._sizes = rows, sizes
        self.is_repeated = any(size > rows for size in sizes)
        self.passages: dict[Hashable, Passage] = {}
        self.calls: dict[Hashable, Call] = {}
        """These two are kept since a model's layers, and a batch's pieces, make equal calls."""
        self.walked = 0
        """The nodes and inputs of regions, counted each time."""

    def forwards(self, call: Call, given: Parts) -> Passage | None:
        """One that takes the given parts, and perhaps parts of the inputs that run beside those, as
        a table of positions does. None if the call mixes rows."""
        return next((x for x in self._taking(call, given) if self.allows(call, x)), None)

    def backwards(self, call: Call, output: Cut) -> Passage | None:
        """One that makes just a part of the outputs, if that is less work than all of them."""
        if call.op in (reshape, squeeze):
            moved = self._reshaped(output, call.out.shape, call[0].shape)
            found = [Passage((moved,), (output,))] if moved else []
        else:
            found = [each for each in passages(call, output.turns) if output in each.outputs]
        return next((x for x in found if not self.is_repeated and self.allows(call, x)), None)

    def objection(self, node: Node, given: Parts, passage: Passage) -> str | None:
        """Why a node should not take a passage that is right."""
        return None

    def piece(self, spec: Spec, part: Part, size: int) -> Spec:
        if not isinstance(part, Cut):
            return spec
        shape = list(spec.shape)
        shape[part.axis] = shape[part.axis] // self.rows * size
        return Spec(shape, spec.dtype, weak=spec.weak)

    def remade(self, call: Call, passage: Passage, rows: range) -> Call:
        """The call for these rows."""
        output, size = passage.outputs[0], len(rows)
        if call.op.part_rule and isinstance(output, Cut):
            steps = call.out.shape[output.axis] // self.rows
            return call.op.part_rule(
                call, output.axis, range(rows.start * steps, rows.stop * steps)
            )
        if not any(passage.inputs + passage.outputs):
            return call
        if (key := (call, passage, size)) not in self.calls:
            pairs = zip(call.inputs, passage.inputs, strict=True)
            inputs = [spec and self.piece(spec, part, size) for spec, part in pairs]
            scalars = [None if x else n for n, x in zip(call.scalars, passage.inputs, strict=True)]
            shape = self.piece(call.out, output, size).shape
            if call.op is squeeze:  # it would take the axis from a piece of one row
                self.calls[key] = Call(reshape, inputs, {"shape": shape})
            else:
                sized = {name: shape} if (name := call.axes and call.axes.sized_by) else {}
                self.calls[key] = Call(call.op, inputs, call.attrs | sized, scalars)
        return self.calls[key]

    def _taking(self, call: Call, given: Parts) -> Iterator[Passage]:
        first = next(filter(None, given), None)
        if first is None:
            found = [Passage.of(call, (), None)]
        elif isinstance(first, Share):
            groups = (((at, ADDEND) for at in group) for group in partial_groups(call))
            found = [Passage.of(call, group, ADDEND) for group in groups]
        elif call.op in (reshape, squeeze):
            moved = self._reshaped(first, call[0].shape, call.out.shape)
            found = [Passage(given, (moved,))] if moved else []
        else:
            found = list(passages(call, first.turns))
        for each in found:
            if all(own in (None, its) for own, its in zip(given, each.inputs, strict=True)):
                if self.is_repeated:  # an axis of length 1 that runs beside may be broadcast
                    yield each._replace(inputs=given)
                yield each

    def allows(self, call: Call, passage: Passage) -> bool:
        """The pieces' calls are checked, since a rule says nothing of a length that no input gives.
        A repeated batch needs its piece's own rule, since a rule cannot tell an axis of length 1
        that is kept from one that is broadcast."""
        cuts, output = passage.cuts(call), passage.outputs[0]
        if any(length % (self.rows * cut.turns) for length, cut in cuts):
            return False
        if self.is_repeated and isinstance(output, Share):
            return False
        with contextlib.suppress(Error):
            for size in self._sizes:
                piece = self.remade(call, passage, range(size))
                if piece.outputs != tuple(self.piece(x, output, size) for x in call.outputs):
                    return False
                needs_rule = cuts and size > self.rows and piece.op is not reshape
                if needs_rule and passage not in passages(piece, cuts[0][1].turns):
                    return False
            return True
        return False

    def _reshaped(self, cut: Cut, old: Shape, new: Shape) -> Cut | None:
        """The axis rule would lose rows that come to lie behind another axis, as in time-major
        sequences that are flattened for a matmul. This takes the fewest turns."""
        turns = math.prod(old[: cut.axis]) * cut.turns
        for axis, length in enumerate(new if math.prod(new) else ()):
            holds_rows = divides(turns * self.rows, length)
            goes_on = axis + 1 < len(new) and divides(length, turns)
            if holds_rows and (same(turns, 1) or not goes_on):
                return None if is_symbolic(turns) else Cut(axis, turns)
            if not goes_on:
                break
            turns //= length
        return None
