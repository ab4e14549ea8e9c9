"""The ways in which a call can run on several workers, as its axis rule gives them."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opyard._core.dtypes import DType
from opyard._core.errors import Error
from opyard._core.sbp import BROADCAST, PARTIAL, Sbp, spans, split
from opyard._core.spec import Spec
from opyard_service.compiler.transforms.axes.partials import (
    can_be_wide,
    computing_in,
    held_dtype,
    only_adds,
    partial_groups,
)
from opyard_service.compiler.transforms.axes.passages import (
    ADDEND,
    Batch,
    Cut,
    Part,
    Passage,
    passages,
)
from opyard_service.compiler.transforms.axes.pieces import Piece
from opyard_service.compiler.transforms.axes.walk import Blocked, through
from opyard_service.ir.program import Node
from opyard_service.registry.op import Call

_MOST_STARTS = 32
"""Of the axes of a loop's operands, from which a split is followed through its regions."""


class SbpSignature(NamedTuple):
    inputs: Sequence[Sbp]
    outputs: Sequence[Sbp]
    calls: Sequence[Call]
    """What each worker runs on its shards."""
    added_once: Sequence[int] = ()
    """The broadcast inputs that begin a loop's sums. All workers but the first take zeros."""


def shard_specs(spec: Spec, sbp: Sbp, count: int) -> list[Spec]:
    if sbp.kind == "B":
        return [spec] * count
    is_sum = sbp.kind == "P" and sbp.by == "add"
    dtype = held_dtype(spec.dtype, wide=sbp.wide) if is_sum else spec.dtype
    return [Spec(shape, dtype, weak=spec.weak) for shape in sbp.shapes(spec.shape, count)]


def partial_sums(dtype: DType) -> list[Sbp]:
    """The ways in which those of `dtype` may be held, of which the last is the widest."""
    return [PARTIAL, PARTIAL._replace(wide=True)] if can_be_wide(dtype) else [PARTIAL]


def signatures(call: Call, count: int) -> list[SbpSignature]:
    """The first has everything broadcast, which needs no rule."""
    inputs, outputs = [BROADCAST] * len(call.inputs), [BROADCAST] * len(call.outputs)
    found, node = [SbpSignature(inputs, outputs, [call] * count)], Node(None, call, (), ())
    if count == 1:
        return found
    for batch, passage in (_of_regions if call.op.region_rule else _of_rule)(node, count):
        if _is_even(call, passage, batch.rows, count):
            found.append(_splitting(node, passage, batch, count))
    for group in partial_groups(call):
        sums = partial_sums(call.out.dtype)
        for held in itertools.product(sums, repeat=len(group) if only_adds(call) else 1):
            # A sum is in the widest dtype, so that two partials cannot overflow.
            output, given = sums[-1] if only_adds(call) else held[0], itertools.cycle(held)
            sbps = [next(given) if at in group else BROADCAST for at in range(len(inputs))]
            found.append(SbpSignature(sbps, [output] * len(outputs), [call] * count))
    return [each for signature in found for each in _in_held_dtypes(call, signature)]


def _of_rule(node: Node, count: int) -> Iterator[tuple[Batch, Passage]]:
    """Where lengths differ, as in a reshape, each cut falls between rows of all."""
    for passage in passages(node.call):
        rows = math.gcd(*(length for length, _ in passage.cuts(node.call)))
        if rows >= count and (batch := _batch(rows, count)).allows(node.call, passage):
            yield batch, passage


def _of_regions(node: Node, count: int) -> Iterator[tuple[Batch, Passage]]:
    """From each axis of the largest operands. The parts of a loop's state need not depend on each
    other, so each axis is also tried together with those before it that could be split."""
    specs = sorted(enumerate(node.call.given), key=lambda each: -each[1].nbytes)
    axes = [(n, at, axis) for at, x in specs for axis, n in enumerate(x.shape) if n >= count]
    batches = {rows: _batch(rows, count) for rows, *_ in axes}
    found: dict[tuple[Batch, Passage], None] = {}
    for rows, at, axis in axes[:_MOST_STARTS]:
        batch, alone = batches[rows], (None,) * len(specs)
        others = (x.inputs for its, x in found if its is batch and not x.inputs[at])
        for given in (alone, min(others, key=lambda parts: parts.count(None), default=alone)):
            with contextlib.suppress(Blocked):
                passage = through(batch, node, (*given[:at], Cut(axis), *given[at + 1 :]))
                found[batch, passage] = None
    return iter(found)


def _batch(rows: int, count: int) -> Batch:
    return Batch(rows, set(map(len, spans(rows, count))))


def _is_even(call: Call, passage: Passage, rows: int, count: int) -> bool:
    """Whether the even shards of the rows are those of every axis that is cut."""
    return all(cut.turns == 1 and (n == rows or not rows % count) for n, cut in passage.cuts(call))


def _splitting(node: Node, passage: Passage, batch: Batch, count: int) -> SbpSignature:
    def sbp(part: Part, spec: Spec) -> Sbp:
        if part == ADDEND:
            is_wide = only_adds(node.call) or node.regions
            return partial_sums(spec.dtype)[-1 if is_wide else 0]
        if isinstance(part, Cut):
            return split(part.axis)
        return Sbp("P", by=part.by) if part else BROADCAST

    return SbpSignature(
        [split(x.axis) if isinstance(x, Cut) else BROADCAST for x in passage.inputs],
        list(map(sbp, passage.outputs, node.call.outputs)),
        [Piece(batch, rows).call(node, passage) for rows in spans(batch.rows, count)],
        [at for at, part in enumerate(passage.inputs) if part == ADDEND],
    )


def _in_held_dtypes(call: Call, signature: SbpSignature) -> Iterator[SbpSignature]:
    """Nothing, if the op cannot give its partials in their dtype. A loop's calls already do."""
    if signature.outputs[0].kind != "P" or call.op.region_rule:
        yield signature
        return
    dtype, calls = shard_specs(call.out, signature.outputs[0], 1)[0].dtype, []
    with contextlib.suppress(Error):
        for own in signature.calls:
            pairs = zip(own.inputs, signature.inputs, strict=True)
            calls.append(
                computing_in(dtype, own, [x and shard_specs(x, s, 1)[0] for x, s in pairs])
            )
        if all(spec.dtype == dtype for spec in calls[0].outputs):
            yield signature._replace(calls=calls)
