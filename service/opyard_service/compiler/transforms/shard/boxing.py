"""What must go from worker to worker, for a tensor to lie in another way."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from opyard._core.sbp import BROADCAST, Sbp, Sharding, spans, split
from opyard._core.spec import Spec
from opyard_service.compiler.transforms.shard.signatures import shard_specs

Box: TypeAlias = tuple[range, ...]
"""Some rows of each axis."""

_NAMES = {
    "SS": "all-to-all",
    "SB": "all-gather",
    "PS": "reduce-scatter",
    "PB": "all-reduce",
    "BS": "slice",
}


class Part(NamedTuple):
    """Of one of the source's shards, and counted from that shard's start."""

    shard: int
    box: Box


def boxes(shape: Sequence[int], sbp: Sbp, rows: Sequence[range]) -> list[Box]:
    """Of each shard within the whole, given their `rows` along the split axis if there is one."""
    whole = tuple(map(range, shape))
    if sbp.kind != "S":
        return [whole] * len(rows)
    return [(*whole[: sbp.axis], each, *whole[sbp.axis + 1 :]) for each in rows]


def even_boxes(spec: Spec, sharding: Sharding) -> list[Box]:
    sbp, placement = sharding
    length = spec.shape[sbp.axis] if sbp.kind == "S" else 0
    return boxes(spec.shape, sbp, spans(length, len(placement)))


def parts(spec: Spec, source: Sharding, held: Sequence[Box], goal: Sharding) -> list[list[Part]]:
    """What each of the goal's shards is made of, from a source whose shards cover `held`. Parts of
    a split source are joined, and those of partials are combined."""
    found = []
    for at, (worker, box) in enumerate(zip(goal.placement, even_boxes(spec, goal), strict=True)):
        if source.sbp.kind == "B" or goal.sbp.kind == "P":
            is_near = source.sbp.kind == "B" and worker in source.placement
            shards = [source.placement.index(worker) if is_near else at % len(held)]
        else:
            shards = list(range(len(held)))
        own = [Part(shard, _within(box, held[shard])) for shard in shards]
        if source.sbp.kind == "S":
            own = [part for part in own if part.box[source.sbp.axis]] or own[:1]
        found.append(own)
    return found


def _within(wanted: Box, held: Box) -> Box:
    starts = (min(max(a.start, b.start), b.stop) for a, b in zip(wanted, held, strict=True))
    return tuple(
        range(start - b.start, max(min(a.stop, b.stop), start) - b.start)
        for start, a, b in zip(starts, wanted, held, strict=True)
    )


def remote_bytes(spec: Spec, source: Sharding, held: Sequence[Box], goal: Sharding) -> int:
    itemsize = shard_specs(spec, source.sbp, 1)[0].dtype.itemsize
    return itemsize * sum(
        math.prod(map(len, part.box))
        for worker, own in zip(goal.placement, parts(spec, source, held, goal), strict=True)
        for part in own
        if source.placement[part.shard] != worker
    )


class Route(NamedTuple):
    nbytes: int
    stops: Sequence[Sharding]
    """The last is the goal."""


@functools.lru_cache(maxsize=2**14)
def route(spec: Spec, source: Sharding, goal: Sharding) -> Route | None:
    """Nothing converts into partials, which can only move to as many other workers."""
    if goal.sbp.kind == "P" and (source.sbp, len(source.placement)) != (
        goal.sbp,
        len(goal.placement),
    ):
        return None
    direct = Route(remote_bytes(spec, source, even_boxes(spec, source), goal), [goal])
    if (source.sbp.kind, goal.sbp.kind) != ("P", "B"):
        return direct
    # Each sum is then made once, and not by every worker that wants it.
    longest = max(range(spec.ndim), key=spec.shape.__getitem__, default=None)
    if longest is not None and spec.shape[longest] >= len(source.placement):
        via = Sharding(split(longest), source.placement)
    else:
        via = Sharding(BROADCAST, source.placement[:1])
    nbytes = sum(
        remote_bytes(spec, start, even_boxes(spec, start), end)
        for start, end in ((source, via), (via, goal))
    )
    return direct if direct.nbytes <= nbytes else Route(nbytes, [via, goal])


def name_of_boxing(source: Sharding, goal: Sharding) -> str:
    is_move = source.sbp == goal.sbp and source.placement != goal.placement
    return "send" if is_move else _NAMES.get(source.sbp.kind + goal.sbp.kind, "send")
