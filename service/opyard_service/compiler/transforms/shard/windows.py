"""A slice along a split axis. Each worker takes its own rows of it, and only those travel."""

import bisect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from opyard._core.sbp import BROADCAST, Sharding, spans, split
from opyard_service.compiler.transforms.shard.boxing import Box, boxes
from opyard_service.compiler.transforms.shard.placing import Placement
from opyard_service.compiler.transforms.shard.signatures import shard_specs
from opyard_service.registry.op import Call


class Window(NamedTuple):
    axis: int
    """Along which the input is split."""
    taken: Sharding
    """How the output lies on the workers that have some of it, though not in even shards."""
    boxes: Sequence[Box]
    calls: Sequence[Call]


def windows(call: Call, placement: Placement) -> Iterator[Window]:
    if call.op.key not in ("slice", "unpack") or len(placement) == 1 or not call.out.size:
        return
    key, axis, place = _key(call), 0, 0
    for at, item in enumerate(key):
        if item is not None and item != slice(None):
            yield _window(call, placement, at, axis, place)
        axis += item is not None
        place += not isinstance(item, int)


def _key(call: Call) -> list[Any]:
    """With no ellipsis."""
    if call.op.key == "unpack":
        return [*[slice(None)] * call.attrs["axis"], slice(call.attrs["start"], call.attrs["stop"])]
    key = call.attrs["key"]
    rest = [slice(None)] * (call[0].ndim - sum(x is not None and x is not ... for x in key))
    return [each for item in key for each in (rest if item is ... else [item])]


def _window(call: Call, placement: Placement, at: int, axis: int, place: int) -> Window:
    """The key's item `at` takes the input's `axis`. If it is a slice, it gives the axis `place`."""
    key, length, count = _key(call), call[0].shape[axis], len(placement)
    is_row = isinstance(key[at], int)
    rows = range(length)[slice(key[at], key[at] + 1 or None) if is_row else key[at]]
    shards = zip(
        placement, spans(length, count), shard_specs(call[0], split(axis), count), strict=True
    )
    forwards = rows.step > 0
    workers, filled, calls = [], [], []
    for worker, span, spec in list(shards)[:: 1 if forwards else -1]:
        ends = (span.start, span.stop) if forwards else (1 - span.stop, 1 - span.start)
        rising = rows if forwards else range(-rows.start, -rows.stop, -rows.step)
        first, last = (bisect.bisect_left(rising, end) for end in ends)
        if own := rows[first:last]:
            start, stop = own.start - span.start, own[-1] - span.start + (1 if forwards else -1)
            key[at] = start if is_row else slice(start, None if stop < 0 else stop, own.step)
            attrs = {"key": tuple(key)} if "key" in call.attrs else {"start": start, "stop": stop}
            workers.append(worker)
            filled.append(range(first, last))
            calls.append(Call(call.op, [spec], call.attrs | attrs))
    sbp = BROADCAST if is_row else split(place)
    return Window(axis, Sharding(sbp, tuple(workers)), boxes(call.out.shape, sbp, filled), calls)
