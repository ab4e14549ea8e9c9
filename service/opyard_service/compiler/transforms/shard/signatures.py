"""The ways in which a call can run on several workers, as its axis rule gives them."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opyard._core.dtypes import DType, kind_of
from opyard._core.errors import Error
from opyard._core.sbp import BROADCAST, PARTIAL, Sbp, spans, split
from opyard._core.spec import Spec
from opyard_service.compiler.transforms.partials import (
    can_be_wide,
    computing_in,
    held_dtype,
    only_adds,
    passes_partials,
)
from opyard_service.ir.rules import MIXED, AxisRule, Summed
from opyard_service.registry.op import Call


class SbpSignature(NamedTuple):
    inputs: Sequence[Sbp]
    output: Sbp
    """Of every output."""
    calls: Sequence[Call]
    """What each worker runs on its shards."""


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
    found = [SbpSignature([BROADCAST] * len(call.inputs), BROADCAST, [call] * count)]
    if count == 1 or call.axes is None:
        return found
    for inputs, output in _proposals(call, call.axes):
        if _cuts_agree(call, inputs, output, count):
            with contextlib.suppress(Error):
                calls = _physical(call, inputs, output, count)
                expected = zip(*(shard_specs(x, output, count) for x in call.outputs), strict=True)
                if [each.outputs for each in calls] == list(expected):
                    found.append(SbpSignature(inputs, output, calls))
    return found


def _proposals(call: Call, rule: AxisRule) -> Iterator[tuple[list[Sbp], Sbp]]:
    def given(sbps: dict[int, Sbp]) -> list[Sbp]:
        return [sbps.get(at, BROADCAST) for at in range(len(call.inputs))]

    def cut(axes: list[tuple[int, int]], output: Sbp) -> Iterator[tuple[list[Sbp], Sbp]]:
        if len(dict(axes)) == len(axes):  # a diagonal would need one input split twice
            yield given({at: split(axis) for at, axis in axes}), output

    # Only a fill or a broadcast is the same all along an axis that it has from no input.
    makes_axes = call.op.part_rule or (rule.sized_by and (not call.given or call.op.view))
    for axis in range(min(spec.ndim for spec in call.outputs)):
        if (axes := rule.having(axis)) or makes_axes:
            yield from cut(axes, split(axis))
    if rule.combined_by:
        for each in rule.having(MIXED):
            yield from cut([each], Sbp("P", by=rule.combined_by))
    if any(kind_of(spec.dtype) == "b" for spec in call.outputs):
        return
    sums = partial_sums(call.out.dtype)
    mappings = dict.fromkeys(mapping for mappings in rule.inputs for mapping in mappings)
    for mapping in (each for each in mappings if isinstance(each, Summed)):
        yield from cut(rule.having(mapping), sums[-1] if only_adds(call) else PARTIAL)
    for group in rule.linear:
        present = [at for at in group if call.inputs[at]]
        dtypes = {spec.dtype for spec in (*call.outputs, *(call[at] for at in present))}
        if len(dtypes) > 1 or not passes_partials(call, group):
            continue
        if only_adds(call):  # in the widest dtype, so that two partials cannot overflow
            for held in itertools.product(sums, repeat=len(present)):
                yield given(dict(zip(present, held, strict=True))), sums[-1]
        else:
            yield from ((given(dict.fromkeys(present, each)), each) for each in sums)


def _cuts_agree(call: Call, inputs: Sequence[Sbp], output: Sbp, count: int) -> bool:
    """No axis is too short, and where lengths differ, each cut falls between rows of all."""
    pairs = [*zip(call.inputs, inputs, strict=True), *((spec, output) for spec in call.outputs)]
    lengths = {spec.shape[sbp.axis] for spec, sbp in pairs if spec and sbp.kind == "S"}
    most = max(lengths, default=count)
    return all(
        length >= count and own.start * most == theirs.start * length
        for length in lengths
        for own, theirs in zip(spans(length, count), spans(most, count), strict=True)
    )


def _physical(call: Call, inputs: Sequence[Sbp], output: Sbp, count: int) -> list[Call]:
    assert call.axes is not None
    if call.op.part_rule and output.kind == "S":
        rows = spans(call.out.shape[output.axis], count)
        return [call.op.part_rule(call, output.axis, each) for each in rows]
    pairs = zip(call.inputs, inputs, strict=True)
    columns = [shard_specs(spec, sbp, count) if spec else [None] * count for spec, sbp in pairs]
    made: dict[tuple[Spec | None, ...], Call] = {}
    calls = []
    for worker, out in enumerate(shard_specs(call.out, output, count)):
        shards = [column[worker] for column in columns]
        if (key := (out, *shards)) not in made:
            both = zip(shards, call.inputs, strict=True)
            specs = [x and whole and Spec(x.shape, whole.dtype, weak=x.weak) for x, whole in both]
            sized = {call.axes.sized_by: out.shape} if call.axes.sized_by else {}
            own = Call(call.op, specs, call.attrs | sized, call.scalars)
            made[key] = computing_in(out.dtype, own, shards)
        calls.append(made[key])
    return calls
