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
    Parts,
    Passage,
    passages,
)
from opyard_service.compiler.transforms.axes.pieces import Piece
from opyard_service.compiler.transforms.axes.walk import Blocked, through
from opyard_service.ir.program import Node
from opyard_service.registry.op import Call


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
    found = [
        SbpSignature(
            [BROADCAST] * len(call.inputs), [BROADCAST] * len(call.outputs), [call] * count
        )
    ]
    if count == 1:
        return found
    node = Node(None, call, (), ())
    ways = _through_regions(node, count) if call.op.region_rule else _by_rule(call, count)
    proposed = [_split(node, batch, passage, count) for batch, passage in ways]
    checked = (_checked(call, each) for each in (*proposed, *_on_partials(call, count)))
    return [*found, *filter(None, checked)]


def _batch(rows: int, count: int) -> Batch:
    return Batch(rows, set(map(len, spans(rows, count))))


def _by_rule(call: Call, count: int) -> Iterator[tuple[Batch, Passage]]:
    """Where lengths differ, as in a reshape, each cut falls between rows of all."""
    for passage in passages(call):
        pairs = zip((*call.inputs, *call.outputs), passage.inputs + passage.outputs, strict=True)
        rows = math.gcd(*(x.shape[cut.axis] for x, cut in pairs if x and isinstance(cut, Cut)))
        if rows >= count:
            yield _batch(rows, count), passage


def _through_regions(node: Node, count: int) -> Iterator[tuple[Batch, Passage]]:
    """From each axis of each operand, and then from as many of those at once as agree, since the
    parts of a loop's state need not depend on each other."""
    specs = node.call.given
    for rows in dict.fromkeys(n for spec in specs for n in spec.shape if n >= count):
        batch = _batch(rows, count)
        axes = (
            (at, axis) for at, x in enumerate(specs) for axis, n in enumerate(x.shape) if n == rows
        )
        starts = [Passage.of(node.call, [(at, Cut(axis))], None).inputs for at, axis in axes]
        alone = _passing(batch, node, starts)
        together = _passing(batch, node, [_with_all(each.inputs, alone) for each in alone])
        yield from ((batch, passage) for passage in alone | together)


def _passing(batch: Batch, node: Node, starts: Sequence[Parts]) -> dict[Passage, None]:
    found: dict[Passage, None] = {}
    for given in dict.fromkeys(starts):
        with contextlib.suppress(Blocked):
            found[through(batch, node, given)] = None
    return found


def _with_all(given: Parts, others: dict[Passage, None]) -> Parts:
    for other in others:
        pairs = list(zip(given, other.inputs, strict=True))
        if all(a == b or not (a and b) for a, b in pairs):
            given = tuple(a or b for a, b in pairs)
    return given


def _split(node: Node, batch: Batch, passage: Passage, count: int) -> SbpSignature | None:
    call = node.call

    def sbp(part: Part, spec: Spec) -> Sbp:
        if part == ADDEND:
            return partial_sums(spec.dtype)[-1 if only_adds(call) or call.op.region_rule else 0]
        return (
            split(part.axis)
            if isinstance(part, Cut)
            else Sbp("P", by=part.by)
            if part
            else BROADCAST
        )

    if any(isinstance(x, Cut) and x.turns > 1 for x in passage.inputs + passage.outputs):
        return None
    return SbpSignature(
        [split(x.axis) if isinstance(x, Cut) else BROADCAST for x in passage.inputs],
        list(map(sbp, passage.outputs, call.outputs)),
        [Piece(batch, rows).call(node, passage) for rows in spans(batch.rows, count)],
        [at for at, part in enumerate(passage.inputs) if part == ADDEND],
    )


def _on_partials(call: Call, count: int) -> Iterator[SbpSignature]:
    sums = partial_sums(call.out.dtype)
    for group in partial_groups(call):
        if only_adds(call):  # in the widest dtype, so that two partials cannot overflow
            ways = [(held, sums[-1]) for held in itertools.product(sums, repeat=len(group))]
        else:
            ways = [((each,) * len(group), each) for each in sums]
        for held, output in ways:
            given = dict(zip(group, held, strict=True))
            inputs = [given.get(at, BROADCAST) for at in range(len(call.inputs))]
            yield SbpSignature(inputs, [output] * len(call.outputs), [call] * count)


def _checked(call: Call, signature: SbpSignature | None) -> SbpSignature | None:
    """With the dtypes in which partials are held, if its calls take and give the even shards."""
    if signature is None:
        return None
    count, calls = len(signature.calls), list[Call]()
    inputs = [
        shard_specs(spec, sbp, count) if spec else [None] * count
        for spec, sbp in zip(call.inputs, signature.inputs, strict=True)
    ]
    outputs = list(map(shard_specs, call.outputs, signature.outputs, itertools.repeat(count)))
    with contextlib.suppress(Error):
        for worker, own in enumerate(signature.calls):
            given, made = [x[worker] for x in inputs], [x[worker] for x in outputs]
            if [x and x.shape for x in given] != [x and x.shape for x in own.inputs]:
                return None
            calls.append(own if own.op.region_rule else computing_in(made[0].dtype, own, given))
            if list(map(Spec.of, calls[-1].outputs)) != list(map(Spec.of, made)):
                return None
        return signature._replace(calls=calls)
    return None
