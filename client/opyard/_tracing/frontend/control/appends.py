"""Lists that a loop or a branch on the server appends to."""

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from opyard._array.symbol import Symbol, xp
from opyard._core.lengths import hint, is_supposed
from opyard._core.spec import Spec
from opyard._tracing.frontend.context import Context, new_variable
from opyard._tracing.frontend.control.merging import as_one_scalar
from opyard._tracing.frontend.state.places import DEAD, Items, Variable
from opyard._tracing.frontend.state.runs import (
    Earlier,
    ItemKind,
    Run,
    blank,
    count_of,
    expanded,
    item_of,
    run_of,
    unlike,
    unreadable,
)
from opyard._tracing.frontend.state.undo_log import Attempt, changed_by
from opyard._tracing.frontend.state.values import Refusal, Retrial
from opyard._tracing.trees import flatten, unflatten

_MOST_RECALLED = 8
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
        value = as_one_scalar(context, value)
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
    context.undo_log.note(place)
    place.holder.append(run)


class _Log:
    """One list's items, with the same count of rows for each step."""

    count: Variable
    recent: Variable
    """The list's last few items."""
    arrays: list[Any]
    """Each column, and then which rows are valid, with an axis for the steps in front."""

    def __init__(self, run: Run) -> None:
        self.kind: ItemKind = run.kind
        self.rows, self.has_gaps = 0, False
        self.recalled = 0
        """How far back from the list's end a step reads."""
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
        nbytes: int = hint(steps) * sum(x.nbytes for x in self._logs.values())
        return nbytes <= _MOST_BYTES_UNCOUNTED

    def begin(self, steps: Any) -> None:
        """With None for `steps`, the loop only counts them."""
        context = self._context
        self.steps = new_variable(context, "the count of steps", 0)
        for place, log in self._logs.items():
            recent = [_from_the_end(context, place.holder, n) for n in range(log.recalled, 0, -1)]
            log.count = new_variable(context, "the count of items", 0)
            log.recent = new_variable(context, "the last items", tuple(recent))
            specs = [] if steps is None else [*log.kind.specs, Spec((), bool)]
            log.arrays = [xp.zeros((steps, log.rows, *x.shape), x.dtype) for x in specs]

    def around(self, step: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def logged(index: Any) -> Any:
            context, before = self._context, {place: place.get() for place in self._logs}
            for place, log in self._logs.items():
                recall = functools.partial(self._recalled, log, before[place])
                add_run(context, place, Earlier(log.count.get(), recall))
            going = step(index)
            found = appended(context.undo_log.innermost)
            if self._logs.keys() - found.keys():
                raise Refusal("A loop on data can append to a list, but not change it otherwise.")
            # In a list that has a log, the first new item is the `Earlier`.
            self._note({x: items[1:] if x in self._logs else items for x, items in found.items()})
            for place, items in before.items():
                place.set(items)
            if self._logs:
                context.undo_log.store(self.steps, self.steps.get() + 1)
            return going

        return logged

    def _recalled(self, log: _Log, before: Sequence[Any], back: int) -> Any:
        if log.has_gaps or back > _MOST_RECALLED:
            raise unreadable()
        if back > log.recalled:
            log.recalled = back
            raise Retrial(self)
        if (is_there := count_of(before) + log.count.get() >= back) is not True:
            self._context.trace.require(is_there, IndexError("list index out of range"))
        found = log.recent.get()[-back]
        return blank(log.kind, 1).item(0) if found is DEAD else found

    def _note(self, appended: dict[Items, tuple[Any, ...]]) -> None:
        context = self._context
        runs = {x: copied_into_run(context, self._site, y) for x, y in appended.items() if y}
        is_new = [x not in self._logs or self._logs[x].widen(run) for x, run in runs.items()]
        self._logs |= {place: _Log(run) for place, run in runs.items() if place not in self._logs}
        if any(is_new):
            raise Retrial(self)
        for place, log in self._logs.items():
            log.has_gaps |= place not in runs
            if log.recalled:
                recent = (*log.recent.get(), *expanded(appended[place]))[-log.recalled :]
                context.undo_log.store(log.recent, recent)
        for place, run in runs.items():
            log = self._logs[place]
            context.undo_log.store(log.count, log.count.get() + run.count)
            run = run.padded(log.kind, log.rows)
            for array, rows in zip(log.arrays, [*run.columns, run.flags()], strict=False):
                array[self.steps.get()] = rows

    def end(self, *, took_every_step: bool) -> None:
        for place, log in self._logs.items():
            *columns, valid = (x.reshape(x.shape[0] * log.rows, *x.shape[2:]) for x in log.arrays)
            is_whole = took_every_step and not log.has_gaps
            add_run(self._context, place, Run(log.kind, columns, None if is_whole else valid))


def _from_the_end(context: Context, items: list[Any], back: int) -> Any:
    """`items[-back]`, or DEAD if the list is too short."""
    context.outside.read_outline(items)
    if not any(type(each) in (Run, Earlier) for each in items):
        return context.outside.element(items, -back) if back <= len(items) else DEAD
    return item_of(context.trace, context.outside.items_and_runs(items), -back)
