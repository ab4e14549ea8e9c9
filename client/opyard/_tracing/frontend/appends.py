"""Lists that a loop or a branch on the server appends to."""

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from opyard._array.symbol import Symbol, xp
from opyard._core.lengths import hint, is_supposed
from opyard._tracing.frontend.context import Context, new_variable
from opyard._tracing.frontend.journal import Attempt, changed_by
from opyard._tracing.frontend.places import DEAD, Items
from opyard._tracing.frontend.runs import (
    Earlier,
    ItemKind,
    Run,
    blank,
    count_of,
    run_of,
    unlike,
    unreadable,
)
from opyard._tracing.frontend.values import Refusal
from opyard._tracing.trees import flatten, unflatten

_MOST_BYTES_UNCOUNTED = 2**26
"""Rows for a loop's greatest count of steps are set aside up to this size."""


def appended(attempt: Attempt) -> dict[Items, tuple[Any, ...]]:
    """The lists that it has done nothing to but append, and what it appended."""
    lists = (x for x in changed_by(attempt) if type(x) is Items and type(x.holder) is list)
    found = {place: (attempt.before[place], place.get()) for place in lists}
    return {
        place: new[len(old) :]
        for place, (old, new) in found.items()
        if len(new) > len(old) and all(map(operator.is_, old, new))
    }


def copied_into_run(context: Context, site: Hashable, items: Sequence[Any]) -> Run:
    """The list would have seen a later write to any of these arrays, so there must be none."""

    def leaf(value: Any) -> Any:
        value = context.resolved(value)
        value = context.promotion.traced(value) if isinstance(value, np.ndarray) else value
        if isinstance(value, Symbol) and context.trace.spec(value).shape:
            context.aliases.freeze(value, site)
        return value

    def current(item: Any) -> Any:
        leaves: list[Any] = []
        return unflatten(flatten(context.resolved(item), leaves), map(leaf, leaves))

    return run_of(context.trace, list(map(current, items)))


def add_run(context: Context, place: Items, run: Run | Earlier) -> None:
    context.outside.with_runs[id(place.holder)] = place.holder
    context.journal.note(place)
    place.holder.append(run)


class Relog(BaseException):
    """A step appends what its loop has no room for, so that must be traced again."""

    def __init__(self, logs: "Logs") -> None:
        self.logs = logs


class _Log:
    """One list's items, with the same count of rows for each step."""

    def __init__(self, run: Run) -> None:
        self.kind: ItemKind = run.kind
        self.rows, self.has_gaps, self.reads_last = 0, False, False
        self.widen(run)

    def widen(self, run: Run) -> bool:
        """Says whether it had to."""
        if is_supposed(run.rows):
            raise unlike()
        before = self.kind, self.rows, self.has_gaps
        self.has_gaps |= run.valid is not None or (self.rows != 0 and self.rows != run.rows)
        self.kind, self.rows = self.kind.joined(run.kind), max(self.rows, run.rows)
        return bool(before != (self.kind, self.rows, self.has_gaps))

    @property
    def nbytes(self) -> int:
        return hint(self.rows * sum(spec.nbytes for spec in self.kind.specs))


class Logs:
    """Those of one loop. Their arrays are part of its state, and each step writes its own rows."""

    def __init__(self, context: Context, site: Hashable) -> None:
        self._context, self._site = context, site
        self._logs: dict[Items, _Log] = {}

    def __bool__(self) -> bool:
        return bool(self._logs)

    def have_room_for(self, steps: Any) -> bool:
        return hint(steps) * sum(x.nbytes for x in self._logs.values()) <= _MOST_BYTES_UNCOUNTED

    def begin(self, steps: Any) -> None:
        """With None for `steps`, the loop only counts them."""
        context = self._context
        self.steps = new_variable(context, "the count of steps", 0)
        self._counts = {x: new_variable(context, "the count of items", 0) for x in self._logs}
        self._lasts = {
            x: new_variable(context, "the last item", self._first_last(x)) for x in self._logs
        }
        self._runs = {}
        for place, log in self._logs.items() if steps is not None else ():
            shapes = [(x.shape, x.dtype) for x in log.kind.specs] + [((), bool)]
            self._runs[place] = [
                xp.zeros((steps, log.rows, *shape), dtype) for shape, dtype in shapes
            ]

    def _first_last(self, place: Items) -> Any:
        if not (self._logs[place].reads_last and self._context.outside.has_items(place.holder)):
            return DEAD
        if type(last := place.holder[-1]) is Earlier:
            return last.last()
        return (
            last.compacted().item(-1)
            if type(last) is Run
            else self._context.outside.element(place.holder, -1)
        )

    def around(self, step: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def logged(index: Any) -> Any:
            context, before = self._context, {place: place.get() for place in self._logs}
            for place in self._logs:
                last = functools.partial(self._last, place)
                add_run(context, place, Earlier(self._counts[place].get(), last))
            going = step(index)
            found = appended(context.journal.innermost)
            runs = {x: items[x in self._logs :] for x, items in found.items()}
            self._note(
                {x: copied_into_run(context, self._site, y) for x, y in runs.items() if y}, runs
            )
            for place, items in before.items():
                place.set(items)
            if self._logs:
                context.journal.store(self.steps, self.steps.get() + 1)
            return going

        return logged

    def _last(self, place: Items) -> Any:
        if not (log := self._logs[place]).reads_last:
            log.reads_last = True
            raise Relog(self)
        if log.has_gaps:
            raise unreadable()
        if self._lasts[place].get() is DEAD:  # in a trial for the first step of an empty list
            return blank(log.kind, 1).item(0)
        is_there = count_of(place.holder) > 0
        self._context.trace.require(is_there, IndexError("list index out of range"))
        return self._lasts[place].get()

    def _note(self, runs: dict[Items, Run], items: dict[Items, tuple[Any, ...]]) -> None:
        if self._logs.keys() - items.keys():
            raise Refusal("A loop on data can append to a list, but not also change it otherwise.")
        is_new = [
            place not in self._logs or self._logs[place].widen(x) for place, x in runs.items()
        ]
        self._logs |= {place: _Log(run) for place, run in runs.items() if place not in self._logs}
        if any(is_new):
            raise Relog(self)
        store = self._context.journal.store
        for place, run in runs.items():
            log, count = self._logs[place], self._counts[place]
            store(count, count.get() + run.count)
            if log.reads_last and not log.has_gaps:
                last = items[place][-1]
                store(self._lasts[place], last.item(-1) if type(last) is Run else last)
            run = run.padded(log.kind, log.rows)
            for array, rows in zip(
                self._runs.get(place, ()), [*run.columns, run.flags()], strict=False
            ):
                array[self.steps.get()] = rows
        for place in self._logs.keys() - runs.keys():
            self._logs[place].has_gaps = True

    def end(self, *, took_every_step: bool) -> None:
        for place, log in self._logs.items():
            *columns, valid = (
                x.reshape(x.shape[0] * log.rows, *x.shape[2:]) for x in self._runs[place]
            )
            is_whole = took_every_step and not log.has_gaps
            add_run(self._context, place, Run(log.kind, columns, None if is_whole else valid))
