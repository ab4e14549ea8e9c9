"""Which values share memory, so that a copy is left out, or a kernel works in place.

Two may share if they are never alive at once. At a step that reads one for the last time and writes
the other, they may only if its kernel says so.
"""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

from opyard_service.compiler.passes.lifetimes import Span, lifetimes
from opyard_service.compiler.passes.overwriting import Part, overwritten_parts
from opyard_service.compiler.passes.selection import Selection
from opyard_service.ir.value import Value


class Home(NamedTuple):
    """Memory that some owners have in turn."""

    owners: list[Value]
    spans: list[Span]


class Coalesced(NamedTuple):
    homes: dict[Value, Home]
    """By owner."""
    idle: set[int]
    """The copies whose two sides are the same memory."""
    overwritten: dict[int, Part]
    """By step, for those that write in an argument's memory."""


def coalesce(selection: Selection, written: Sequence[Value]) -> Coalesced:
    """The plan's own copies come first, and of those the ones in the most loops. Only the `written`
    arguments, whose new values are the last outputs, may share their memory."""
    homes = {owner: Home([owner], spans) for owner, spans in lifetimes(selection).items()}
    moves = sorted(selection.moves, key=lambda at: -selection.moves[at])
    offers = {at: selection.proposals(at) for at in (*moves, *range(len(selection.steps)))}
    for pairs in offers.values():
        for new, old in pairs:
            is_ours = old.constant is None and old not in selection.arguments
            if is_ours and homes[new] is not homes[old]:
                small, large = sorted((homes[new], homes[old]), key=lambda each: len(each.owners))
                _join(homes, small, large, offers)
    idle = {at for at in moves for new, old in offers[at] if homes[new] is homes[old]}
    overwritten: dict[int, Part] = {}
    for argument, value in zip(written[::-1], selection.outputs[::-1], strict=False):
        home = homes[owner := selection.layout(value).owner]
        if found := overwritten_parts(selection, argument, home.owners, idle):
            _join(homes, homes[argument], home, offers)
            if homes[argument] is homes[owner]:
                idle.add(found[0])
                overwritten |= found[1]
    return Coalesced(homes, idle, overwritten)


def _join(
    homes: dict[Value, Home], small: Home, large: Home, offers: dict[int, list[tuple[Value, Value]]]
) -> None:
    def follows(earlier: Span, later: Span) -> bool:
        if earlier.end != later.begin:
            return earlier.end < later.begin
        at, is_between_steps = divmod(later.begin, 2)
        if is_between_steps:  # the call begins there, or else one branch ends and the other begins
            return at >= 0
        return (later.owner, earlier.owner) in offers.get(at, ())

    places = [bisect.bisect(large.spans, each[:2], key=lambda x: x[:2]) for each in small.spans]
    for span, at in zip(small.spans, places, strict=True):
        if at and not follows(large.spans[at - 1], span):
            return
        if at < len(large.spans) and not follows(span, large.spans[at]):
            return
    for span, at in zip(small.spans[::-1], places[::-1], strict=True):
        large.spans.insert(at, span)
    large.owners.extend(small.owners)
    homes.update(dict.fromkeys(small.owners, large))
