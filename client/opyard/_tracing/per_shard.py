"""The mirrored view, in which each worker treats its shard as a whole array."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from opyard._array.array import Array
from opyard._array.symbol import RECORDING, value_of, xp
from opyard._array.writes import write, writes_to
from opyard._core.errors import InvalidValue
from opyard._core.sbp import Sharding, parse_sbp, split
from opyard._tracing.frontend.calls.native import Evaluated
from opyard._tracing.jit import Jitted
from opyard._tracing.trace import Trace
from opyard._tracing.trees import flatten, unflatten


def per_shard(function: Callable[..., Any], *, sbp: str | None = None) -> Callable[..., Any]:
    """Gives a function that calls `function` on each worker, with that worker's shards.

    The workers' results are the shards of its result, which is split as the first argument is.
    With too few axes for that, they are stacked. `sbp` may name another axis, or "P" to add them.
    A write to a shard reaches its array.
    """

    @functools.wraps(function)
    def mirrored(*args: Any, **kwargs: Any) -> Any:
        leaves: list[Any] = []
        structure = flatten((args, kwargs), leaves)
        arrays = [each for each in leaves if isinstance(each, Array)]
        if (trace := RECORDING.get()) is None and any(each.sbp for each in arrays):
            return Jitted(value_of(arrays[0]).caller, mirrored, "resident")(*args, **kwargs)
        if not (isinstance(trace, Trace) and (cut := _cut(trace, leaves))):
            return Evaluated(function)(*args, **kwargs)
        first = next(iter(cut.values()))
        results: list[list[Any]] = [[] for _ in first.placement]
        shards = {
            at: [xp.shard_of(leaves[at], str(lie), placement, i) for i in range(len(placement))]
            for at, (lie, placement) in cut.items()
        }
        writes = _writes(trace, arrays)
        for index, own in enumerate(results):
            given = (shards[at][index] if at in cut else each for at, each in enumerate(leaves))
            args, kwargs = unflatten(structure, given)
            nesting = flatten(Evaluated(function)(*args, **kwargs), own)
            if writes != _writes(trace, arrays):
                raise InvalidValue(
                    "A function under per_shard may write to its shards, but not to an array that "
                    "every worker has whole. Return the new value, or write to it outside."
                )
        for at, own in shards.items():
            if any(map(writes_to, own)):
                write(leaves[at], xp.join_shards(own, str(cut[at].sbp), first.placement))
        return unflatten(
            nesting, (_joined(each, first, sbp) for each in zip(*results, strict=True))
        )

    return mirrored


def _writes(trace: Trace, arrays: Sequence[Array]) -> list[object]:
    """It changes with each write to one of the arrays, or to a captured one."""
    return [*map(writes_to, arrays), *(value for _, value in trace.written.values())]


def _cut(trace: Trace, leaves: Sequence[Any]) -> dict[int, Sharding]:
    """By position, the arguments that differ from worker to worker."""
    known = {at: trace.sharding(x) for at, x in enumerate(leaves) if isinstance(x, Array)}
    if (trace.shardings and not any(known.values())) or any(
        trace.follows_shards(leaves[at]) for at, each in known.items() if not each
    ):
        raise InvalidValue(
            "Inside jit, the plan decides how a computed array is sharded. "
            "Settle that with to_sbp before per_shard."
        )
    cut = {at: each for at, each in known.items() if each and each.sbp.kind != "B"}
    if len({each.placement for each in cut.values()}) > 1:
        listed = " and ".join(dict.fromkeys(map(str, cut.values())))
        raise InvalidValue(f"per_shard needs its arguments on the same workers, unlike {listed}.")
    return cut


def _joined(parts: Sequence[Any], given: Sharding, asked: str | None) -> Any:
    if not all(isinstance(each, Array) for each in parts):
        raise InvalidValue(f"A function under per_shard returns arrays, not {parts[0]!r}.")
    if asked is not None:
        sbp = parse_sbp(asked, parts[0].ndim)
    elif given.sbp.kind == "S" and given.sbp.axis < parts[0].ndim:
        sbp = given.sbp
    else:
        parts, sbp = [each[None] for each in parts], split(0)
    return xp.join_shards(list(parts), str(sbp), given.placement)
