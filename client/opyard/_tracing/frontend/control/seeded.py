"""Draws from a generator that the function has seeded, which must be NumPy's very numbers.

The client makes them. For a counted loop it makes those of every step beforehand, in order, and
each step reads its own from a table.
"""

import copy
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from opyard._array.number import converted
from opyard._array.symbol import xp
from opyard._tracing.frontend.context import Context, new_variable
from opyard._tracing.frontend.state.values import Refusal, Retrial

_MOST_BYTES = 2**28
_MOST_DRAWS = 2**22


class Draw(NamedTuple):
    generator: Any
    make: Callable[[Any], list[Any]]
    """Gives arrays and numbers, from that generator or a copy of it."""
    key: Hashable
    """Equal for the same call in each trial of a loop."""
    calls: int = 1


def drawn(context: Context, draw: Draw, *, advances: bool = True) -> list[Any]:
    """Unless it `advances`, the next draw gives the same again."""
    tables = context.undo_log.innermost.tables
    if tables and context.undo_log.is_old(draw.generator):
        return tables.next(draw, advances=advances)  # type: ignore[no-any-return]
    require_at_hand(context, draw.generator)
    return draw.make(draw.generator if advances else copy.deepcopy(draw.generator))


def require_at_hand(context: Context, generator: Any) -> None:
    """The client knows its state here."""
    if id(generator) in context.spent_generators:
        raise _refusal("after a loop that data may stop early")
    if context.undo_log.depth and context.undo_log.is_old(generator):
        raise _refusal("under a condition on data, or in a loop with no fixed count of steps")


def _refusal(where: str) -> Refusal:
    return Refusal(
        f"A generator that the function seeds keeps NumPy's numbers, so it cannot draw {where}. "
        "Draw beforehand, or seed it outside the function."
    )


class Tables:
    """The draws of one loop."""

    def __init__(self, context: Context, steps: Any) -> None:
        self._context, self._steps = context, steps
        self._draws: list[Draw] = []
        """Those of a step, in order."""
        self._samples: list[list[Any]] = []
        self._tables: list[list[Any]] = []

    def _of_all_steps(self) -> Draw:
        draws, steps = self._draws, int(self._steps)
        calls = steps * sum(draw.calls for draw in draws)
        nbytes = steps * sum(np.asarray(x).nbytes for each in self._samples for x in each)
        if calls > _MOST_DRAWS or nbytes > _MOST_BYTES:
            raise _refusal("so many of them in a loop")

        def make(generator: Any) -> list[Any]:
            rows = [[x for draw in draws for x in draw.make(generator)] for _ in range(steps)]
            return [np.array(column) for column in zip(*rows, strict=True)]

        return Draw(draws[0].generator, make, (steps, *(draw.key for draw in draws)), calls)

    def begin(self) -> None:
        self._step = new_variable(self._context, "the count of steps", 0)
        if self._draws and not self._tables:
            made = drawn(self._context, self._of_all_steps(), advances=False)
            columns = iter(self._context.undo_log.made(made))
            self._tables = [[next(columns) for _ in each] for each in self._samples]

    def around(self, step: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def drawing(index: Any) -> Any:
            self._context.undo_log.innermost.tables, self._at = self, 0
            going = step(index)
            if len(self._draws) > len(self._tables):
                raise Retrial(self)
            if self._at != len(self._draws):
                raise _refusal("in only some steps of a loop")
            if self._draws:
                self._context.undo_log.store(self._step, self._step.get() + 1)
            return going

        return drawing if self._steps is not None else step

    def next(self, draw: Draw, *, advances: bool) -> list[Any]:
        at, self._at = self._at, self._at + advances
        if not self._tables:  # so this trial only finds what a step draws
            if self._draws and self._draws[0].generator is not draw.generator:
                raise _refusal("in a loop beside another such generator")
            sample = draw.make(copy.deepcopy(draw.generator))
            if advances:
                self._draws.append(draw)
                self._samples.append(sample)
            return sample
        if at == len(self._draws) or self._draws[at].key != draw.key:
            raise _refusal("in only some steps of a loop")
        return list(map(self._row, self._tables[at], self._samples[at]))

    def _row(self, table: Any, sample: Any) -> Any:
        table = self._context.promotion.traced(table) if type(table) is np.ndarray else table
        row = xp.take(table, self._step.get(), axis=0)
        return row if isinstance(sample, np.ndarray | np.generic) else converted("item", row)

    def end(self, *, took_every_step: bool) -> None:
        if not self._draws:
            return
        if self._context.undo_log.depth and not took_every_step:
            raise _refusal("in an inner loop that data may stop early")
        drawn(self._context, draw := self._of_all_steps())
        if not took_every_step:
            self._context.spent_generators.add(id(draw.generator))
