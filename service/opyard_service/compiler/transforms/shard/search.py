"""Choose a strategy for every node, so that the fewest bytes move over the whole program.

The walk keeps the cheapest few of the ways in which the live values might lie. Choices that lead to
the same one merge, so a narrow graph is searched in full.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from opyard._core.errors import InvalidValue
from opyard._core.sbp import BROADCAST, Sharding
from opyard_service.compiler.transforms.shard.boxing import route
from opyard_service.compiler.transforms.shard.strategies import Strategy
from opyard_service.ir.polling import Poll
from opyard_service.ir.value import Value

_WIDEST, _NARROWEST = 96, 8
_STATES = 100_000  # in all, which bounds the time for a large graph

Lying: TypeAlias = dict[Value, tuple[Sharding, ...]]
"""How each value was made, and then what it has been converted to."""


class Choice(NamedTuple):
    """A node, or with no outputs a result that is asked for."""

    inputs: Sequence[Value | None]
    outputs: Sequence[Value]
    strategies: Sequence[Strategy]
    origin: str | None
    shares_boxing: bool = True
    allows_boxing: bool = True

    @property
    def reads(self) -> Iterator[Value]:
        return filter(None, self.inputs)


class _Path(NamedTuple):
    moved: int
    sliced: int
    """Breaks ties, so that what is only needed in shards is never made whole."""
    strategy: Strategy | None
    before: "_Path | None"


def cheapest_source(value: Value, held: Sequence[Sharding], goal: Sharding) -> Sharding | None:
    if goal in held:
        return goal
    costs = {each: found.nbytes for each in held if (found := route(value.spec, each, goal))}
    return min(costs, key=costs.__getitem__, default=None)


def search(
    choices: Sequence[Choice], given: Mapping[Value, Sharding], fixed: set[Value], poll: Poll
) -> list[Strategy]:
    """`fixed` values are never converted. One that is neither given nor made is the server's."""
    order = _results_early(choices)
    strategies = _walk([choices[at] for at in order], given, fixed, poll)
    return [strategy for _, strategy in sorted(zip(order, strategies, strict=True))]


def _results_early(choices: Sequence[Choice]) -> list[int]:
    """A result is settled just after its last use, or the walk would carry it to the end."""
    nodes = ((at, each) for at, each in enumerate(choices) if each.outputs)
    last_use = {value: at for at, each in nodes for value in (*each.inputs, *each.outputs)}
    turns = [at if x.outputs else last_use.get(x.inputs[0], -1) for at, x in enumerate(choices)]
    return sorted(range(len(choices)), key=turns.__getitem__)


def _walk(
    choices: Sequence[Choice], given: Mapping[Value, Sharding], fixed: set[Value], poll: Poll
) -> list[Strategy]:
    last_read = {value: at for at, each in enumerate(choices) for value in each.inputs}
    width = max(_NARROWEST, min(_WIDEST, _STATES // max(len(choices), 1)))
    first: Lying = {value: (sharding,) for value, sharding in given.items()}
    states: list[tuple[_Path, Lying]] = [(_Path(0, 0, None, None), {})]
    for at, choice in enumerate(choices):
        poll()
        found = [
            (*step, lying)
            for path, lying in states
            for step in _steps(choice, path, lying, first, fixed)
        ]
        if not found:
            raise _refusal(choice, states[0][1], first, fixed)
        found.sort(key=lambda each: each[0][:2])
        dead = [
            value for value in (*choice.reads, *choice.outputs) if last_read.get(value, at) == at
        ]
        kept: dict[frozenset[object], tuple[_Path, Lying]] = {}
        for path, changes, lying in found:
            after = lying | changes
            for value in dead:
                after.pop(value, None)
            kept.setdefault(frozenset(after.items()), (path, after))
            if len(kept) == width:
                break
        states = list(kept.values())
    strategies, last = [], states[0][0]
    while last.strategy and last.before:
        strategies.append(last.strategy)
        last = last.before
    return strategies[::-1]


def _steps(
    choice: Choice, path: _Path, lying: Lying, first: Lying, fixed: set[Value]
) -> Iterator[tuple[_Path, Lying]]:
    for strategy in choice.strategies:
        if strategy.nbytes and not fixed.isdisjoint(choice.reads):
            continue
        moved, sliced = path.moved + strategy.nbytes, path.sliced
        changes: Lying = {v: (x,) for v, x in zip(choice.outputs, strategy.outputs, strict=False)}
        for value, goal in zip(choice.inputs, strategy.inputs, strict=True):
            if value is None:
                continue
            held = changes.get(value) or lying.get(value) or first.get(value)
            if not (choice.shares_boxing and choice.allows_boxing):
                held = held and held[:1]
            if held is None:
                source = None if goal.sbp.kind == "P" else Sharding(BROADCAST, goal.placement)
            else:
                source = cheapest_source(value, held, goal)
            if source == goal:
                continue
            is_fixed = value in fixed or (held and not choice.allows_boxing)
            if source is None or is_fixed or not (found := route(value.spec, source, goal)):
                break
            moved += found.nbytes
            sliced += 0 if found.nbytes else value.spec.nbytes or 1
            if held and found.nbytes and choice.shares_boxing:
                changes[value] = (*held, goal)
        else:
            yield _Path(moved, sliced, strategy, path), changes


def _refusal(choice: Choice, lying: Lying, first: Lying, fixed: set[Value]) -> InvalidValue:
    held = {value: (lying.get(value) or first.get(value) or "B")[0] for value in choice.reads}
    lie = ", and ".join(f"{value.name} is {sharding}" for value, sharding in held.items())
    strategies = (strategy for strategy in choice.strategies if not strategy.nbytes)
    taken = " or ".join(
        dict.fromkeys(f"({', '.join(map(str, strategy.inputs))})" for strategy in strategies)
    )
    is_free = choice.allows_boxing and fixed.isdisjoint(held)
    why = "Nothing converts into P" if is_free else "A hint forbids boxing"
    return InvalidValue(f"{why}, but {lie}, where {taken} is needed.", node=choice.origin or "")
