"""The strategies by which each node may run, once its workers are known."""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from opyard._core.sbp import BROADCAST, PARTIAL, Sbp, Sharding, parse_sbp, split
from opyard._core.spec import Spec
from opyard_service.compiler.transforms.shard.boxing import remote_bytes
from opyard_service.compiler.transforms.shard.placing import Placement
from opyard_service.compiler.transforms.shard.signatures import partial_sums, signatures
from opyard_service.compiler.transforms.shard.windows import Window, windows
from opyard_service.registry.op import Call


class Strategy(NamedTuple):
    inputs: Sequence[Sharding]
    outputs: Sequence[Sharding]
    calls: Sequence[Call] = ()
    """For each worker. An op that steers sharding has none, since it only passes shards on."""
    window: Window | None = None
    """In place of `calls`."""
    nbytes: int = 0
    """That move, for the window's rows to lie as `output` says."""
    added_once: Sequence[int] = ()
    """As its signature says."""

    @property
    def output(self) -> Sharding:
        """The first. All have one placement."""
        return self.outputs[0]


def any_sharding(spec: Spec, placement: Placement, *, partial: bool) -> list[Sharding]:
    sbps = [BROADCAST, *map(split, range(spec.ndim)), *partial_sums(spec.dtype) * partial]
    return [Sharding(sbp, placement) for sbp in sbps]


def spelled(text: str, spec: Spec, placement: Placement) -> list[Sharding]:
    """Those that a caller means by `text`, since "P" does not say how partials are held."""
    sbp = parse_sbp(text, spec.ndim)
    sbps = partial_sums(spec.dtype) if sbp == PARTIAL else [sbp]
    return [Sharding(each, placement) for each in sbps]


class Strategies:
    def __init__(self) -> None:
        self._found: dict[Hashable, list[Strategy]] = {}

    def of(self, call: Call, placement: Placement) -> list[Strategy]:
        if (key := (call, placement)) not in self._found:
            find = _steered if call.op.steers_sharding else _signed
            self._found[key] = find(call, placement)
        return self._found[key]


def _signed(call: Call, placement: Placement) -> list[Strategy]:
    def there(sbps: Sequence[Sbp]) -> list[Sharding]:
        return [Sharding(sbp, placement) for sbp in sbps]

    strategies = (
        Strategy(there(each.inputs), there(each.outputs), each.calls, added_once=each.added_once)
        for each in signatures(call, len(placement))
    )
    # Of equally cheap strategies, the first is taken.
    return [*_windowed(call, placement), *strategies]


def _windowed(call: Call, placement: Placement) -> Iterator[Strategy]:
    for window in windows(call, placement):
        given, kept = Sharding(split(window.axis), placement), window.taken.sbp
        axes = [kept.axis] if kept.kind == "S" else []
        axes += [axis for axis in range(call.out.ndim) if axis not in axes]
        splits = [split(axis) for axis in axes if call.out.shape[axis] >= len(placement)]
        for goal in (Sharding(sbp, placement) for sbp in (*splits[:1], BROADCAST)):
            nbytes = remote_bytes(call.out, window.taken, window.boxes, goal)
            yield Strategy([given], [goal], window=window, nbytes=nbytes)


def _steered(call: Call, placement: Placement) -> list[Strategy]:
    if call.attrs["sbp"] is None:
        return [
            Strategy([each], [each]) for each in any_sharding(call.out, placement, partial=True)
        ]
    asked = spelled(call.attrs["sbp"], call.out, placement)
    match call.op.key:
        case "shard_of":
            wholes = (Sharding(each.sbp, call.attrs["placement"]) for each in asked)
            return [Strategy([whole], [Sharding(BROADCAST, placement)]) for whole in wholes]
        case "join_shards":
            return [Strategy([Sharding(BROADCAST, (worker,)) for worker in placement], asked[:1])]
    return [Strategy([each], [each]) for each in asked]
