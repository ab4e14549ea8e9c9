"""When each piece of memory holds a value that may yet be read.

Step `n` runs at time `2 * n`, and odd times lie between steps. A loop's state is dead from its last
read in the body until its new value is written, so a lifetime may have gaps.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from opyard_service.compiler.passes.selection import Selection
from opyard_service.ir.value import Value
from opyard_service.registry.launch import Control, outermost


class Span(NamedTuple):
    """Both ends belong to it."""

    begin: int
    end: int
    owner: Value


def lifetimes(selection: Selection) -> dict[Value, list[Span]]:
    """Of each owner, in order."""
    walk, count = _Backwards(selection), len(selection.steps)
    walk.open((selection.layout(value).owner for value in selection.outputs), 2 * count)
    walk.over(range(count))
    walk.close(list(walk.live), -1)
    return {owner: spans[::-1] for owner, spans in walk.spans.items()}


class _Backwards:
    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        self.live: dict[Value, int] = {}
        """Each with the end of its span."""
        self.spans: defaultdict[Value, list[Span]] = defaultdict(list)

    def open(self, owners: Iterable[Value], time: int) -> None:
        for owner in owners:
            self.live.setdefault(owner, time)

    def close(self, owners: Iterable[Value], time: int) -> None:
        for owner in owners:
            self.spans[owner].append(Span(time, self.live.pop(owner, time), owner))

    def over(self, indices: range) -> None:
        selection = self._selection
        for at in reversed([each.start for each in outermost(selection.steps, indices)]):
            node, _, launch = selection.steps[at]
            reads = [selection.layout(value).owner for value in node.reads]
            if isinstance(run := launch.run, Control):
                (self._loop if run.is_loop else self._branch)(*run.regions(at), reads)
            else:
                written = (selection.layout(value).owner for value in node.outputs)
                self.close([owner for owner in written if owner not in reads], 2 * at)
                self.open(reads, 2 * at)

    def _loop(self, condition: range, body: range, flag: list[Value]) -> None:
        """What it reads of all that came before it, the next turn reads again."""
        selection, after = self._selection, list(self.live)
        steps = selection.steps[condition.start : body.stop]
        reads = [*flag, *(selection.layout(x).owner for step in steps for x in step.node.reads)]
        earlier = [owner for owner in reads if selection.made_at(owner) < condition.start]
        self.open(earlier, 2 * body.stop - 1)
        self.over(body)
        self.open([*after, *flag], 2 * body.start - 1)
        self.over(condition)

    def _branch(self, first: range, second: range, flag: list[Value]) -> None:
        after = dict(self.live)
        self.over(second)
        only_there = [owner for owner in self.live if owner not in after]
        self.close(only_there, 2 * second.start - 1)
        self.open(after, 2 * first.stop - 1)
        self.over(first)
        self.open([*only_there, *flag], 2 * first.start - 1)
