"""Python's loops. One that is long or depends on data is rolled, and any other is unrolled."""

import enum
import functools
import itertools
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeAlias

from opyard._core.errors import ArrayLost, Timeout, Unauthorized, Unavailable
from opyard._core.lengths import hint
from opyard._core.limits import Limits
from opyard._tracing.frontend.context import Context, Strategy, new_variable
from opyard._tracing.frontend.control.appends import Logs
from opyard._tracing.frontend.control.branches import decided
from opyard._tracing.frontend.control.rolling import Rolled
from opyard._tracing.frontend.control.seeded import Tables
from opyard._tracing.frontend.control.steps import ENDLESS, Range, Steps, spent
from opyard._tracing.frontend.state.runs import unlike
from opyard._tracing.frontend.state.undo_log import Attempt
from opyard._tracing.frontend.state.values import Either, Refusal, Retrial, is_traced


class Jump(enum.Enum):
    """How a statement ends, unless it is by reaching its end, for which there is None."""

    BREAK = enum.auto()
    CONTINUE = enum.auto()
    RETURN = enum.auto()


Ending: TypeAlias = Jump | Either | None
Body: TypeAlias = Callable[[Any], Ending]

FROM_THE_SERVER = (ArrayLost, Timeout, Unauthorized, Unavailable)
"""No other way to trace a function would avoid these."""

_SHORT, _SHORT_IF_NESTED = 8, 2
_SHORT_IF_SHAPES_VARY = 32
_SHORT_IF_TRANSFORMED = 256
"""A gradient cannot pass through every rolled loop, and a cluster runs some on one worker."""
_MOST_UNROLLED_FOR_PYTHON = 2000
_MOST_PURE_STEPS = 20_000
_MOST_RETRIALS = 16
_MOST_NODES = Limits().graph_nodes
_SLOW_TO_TRACE = 20_000  # nodes


class Generated:
    """What a generator expression gives. Until it has begun, its own loops can run a body."""

    def __init__(self, items: Iterator[Any], over: Callable[[Body], Ending]) -> None:
        self._items, self.over = items, over
        self.has_begun = False

    def spend(self) -> None:
        self._items, self.has_begun = spent(), True

    def __iter__(self) -> "Generated":
        return self

    def __next__(self) -> Any:
        self.has_begun = True
        return next(self._items)


class Loop:
    def __init__(self, context: Context, site: Hashable, *, has_inner_loop: bool) -> None:
        self._context, self._site = context, site
        self._short = _SHORT_IF_NESTED if has_inner_loop else _SHORT
        if context.trace.is_transformed:
            self._short = _SHORT_IF_TRANSFORMED
        self._is_innermost = not has_inner_loop
        self._short = max(self._short // context.copies, 1)
        self._obstacle: Exception | None = None
        """Why it is not rolled."""
        self._is_peeled, self._nodes_so_far = False, 0
        self._nodes_before = context.trace.size

    def over(self, items: Iterator[Any], body: Body) -> Ending:
        """A `for` loop. It gives None, BREAK or RETURN."""
        if isinstance(items, Generated) and not items.has_begun:
            items.spend()
            return items.over(body)
        if not isinstance(items, Steps) or items.has_begun:
            return self._unrolled(items, body, None)
        context, indices = self._context, items.indices
        count = None if indices.is_traced else indices.count
        if count is not None and not (count > self._short and self._may_roll):
            copies, context.copies = context.copies, context.copies * max(hint(count), 1)
            try:
                return self._unrolled(items, body, count)
            finally:
                context.copies = copies
        ending = new_variable(context, "how the loop ended", None)

        def step(index: Any) -> Any:
            context.undo_log.store(ending, self._ended(body(items.item(index))))
            return self._goes_on(ending.get())

        if self._rolled(indices, True, step, steps=count, must=count is None):
            items.spend()
            return ending.get()  # type: ignore[no-any-return]
        if not self._obstacle or self._is_peeled or items.growing:
            return self._unrolled(items, body, count)
        # A first step often makes what the others only use, such as an entry of a dict.
        self._is_peeled, rest = True, Range(indices.nth(1), indices.stop, indices.step)
        items.spend()
        first = self._ended(body(items.nth(0)))
        return self._unless(first, lambda: self.over(Steps(rest, items.item), body))

    def _unrolled(self, items: Iterator[Any], body: Callable[[Any], Ending], count: Any) -> Ending:
        jump: Ending = None
        for done, each in enumerate(items):
            jump = self._unless(jump, lambda each=each: self._ended(body(each)))  # type: ignore[misc]
            if self._goes_on(jump) is False:
                break
            is_endless = isinstance(items, Steps) and items.indices.is_endless
            self._require_room(done + 1, None if is_endless and jump is None else count)
        return jump

    def until(self, test: Callable[[], Any], body: Callable[[], Ending]) -> Ending:
        """A `while` loop."""
        context = self._context
        ending = new_variable(context, "how the loop ended", None)

        def step(_: None = None) -> Any:
            context.undo_log.store(ending, self._ended(body()))
            return decided(context, lambda jump: jump is None and test(), ending.get())

        going = test()
        tries = self._may_roll and not context.trace.is_transformed
        for done in itertools.count():
            if (known := context.known(going)) is False:
                break
            if known is None or (
                tries and done in (0, 1 if self._obstacle else 0, _MOST_PURE_STEPS)
            ):
                steps = None if done < 2 else ENDLESS
                if self._rolled(None, going, step, steps=steps, must=known is None):
                    break
            going = step()
            self._require_room(done + 1, None)
        return ending.get()  # type: ignore[no-any-return]

    @property
    def _may_roll(self) -> bool:
        return (
            self._context.trace.has_specs and self._context.strategy(self._site) < Strategy.UNROLL
        )

    def _rolled(
        self, indices: Range | None, going: Any, step: Any, *, steps: Any, must: bool
    ) -> bool:
        """Unless it `must`, a failure leaves no effect, and the caller unrolls the loop."""
        context, line, logs = self._context, self._context.line, Logs(self._context, self._site)
        tables = Tables(context, None if indices is None or indices.is_endless else steps)
        try:
            rolled, is_counted = self._settled(indices, going, tables.around(step), logs, tables)
            if not must and self._is_better_unrolled(rolled, steps):
                return False
            context.line = line
            tables.end(took_every_step=not rolled.may_stop_early)
            rolled.run()
            logs.end(took_every_step=is_counted or not rolled.may_stop_early)
        except Exception as error:
            if must and error is context.raised:  # in its first step, if it has one
                begins = going if indices is None else indices.count > 0
                context.trace.require(context.negation(begins), error.with_traceback(None))
                return True
            if must or isinstance(error, FROM_THE_SERVER):
                raise
            self._obstacle = context.located(error)
            return False
        if not must and (steps is None or hint(steps) <= _MOST_UNROLLED_FOR_PYTHON):
            context.rolled[self._site] = rolled.takes_python_values and not (
                indices and rolled.may_stop_early
            )
        return True

    def _settled(
        self, indices: Range | None, going: Any, step: Any, logs: Logs, tables: Tables
    ) -> tuple[Rolled, bool]:
        """If it appends to a list, that needs room for every step. Where their greatest count is
        unknown or huge, the loop first runs to count them, and then the flag is true."""
        context, is_long = self._context, False
        for _ in range(_MOST_RETRIALS):
            roll = functools.partial(Rolled, context, self._site, indices, going, logs.around(step))
            try:
                steps = indices.count if logs and indices and not indices.is_endless else None
                must_count = bool(logs) and (steps is None or is_long)
                logs.begin(self._count(roll, logs, tables) if must_count else steps)
                tables.begin()
                rolled = roll()
            except Retrial as retrial:
                if retrial.source is not logs and retrial.source is not tables:
                    raise
                continue
            is_long = (
                bool(logs)
                and rolled.may_stop_early
                and not must_count
                and not is_traced(steps)
                and not logs.have_room_for(steps)
            )
            if not is_long:
                return rolled, must_count
        raise unlike()

    def _count(self, roll: Callable[[], Rolled], logs: Logs, tables: Tables) -> Any:
        with self._context.undo_log.trying(Attempt()):
            logs.begin(None)
            tables.begin()
            roll().run()
        if self._context.trace.has_drawn:
            raise Refusal(
                "A loop that draws random numbers and appends to a list needs a greatest count of "
                "steps. Write it as `for ... in range(most)`, with a `break`."
            )
        return logs.steps.get()

    def _is_better_unrolled(self, rolled: Rolled, steps: Any) -> bool:
        if type(steps) is not int:
            return steps is None and rolled.is_pure_python
        if rolled.is_pure_python and steps <= _MOST_PURE_STEPS:
            return True
        is_alone = self._is_innermost and not self._context.undo_log.depth
        is_short = steps * self._context.copies <= _SHORT_IF_SHAPES_VARY
        return is_alone and is_short and rolled.has_open_shapes

    def _ended(self, jump: Ending) -> Ending:
        return decided(self._context, lambda x: None if x is Jump.CONTINUE else x, jump)  # type: ignore[no-any-return]

    def _goes_on(self, jump: Ending) -> Any:
        return decided(self._context, lambda x: x is None, jump)

    def _unless(self, jump: Ending, code: Callable[[], Ending]) -> Ending:
        self._context.site = self._site
        return decided(self._context, lambda x: code() if x is None else x, jump)  # type: ignore[no-any-return]

    def _require_room(self, done: int, count: Any) -> None:
        nodes = self._context.trace.size - self._nodes_before
        if self._obstacle and nodes > _SLOW_TO_TRACE >= self._nodes_so_far:
            message = f"A long loop is being unrolled, which is slow. {self._obstacle}"
            warnings.warn(message, stacklevel=1)
        self._nodes_so_far = nodes
        is_foreseen = count is not None and done >= _SHORT
        if (nodes * hint(count) // done if is_foreseen else nodes) > _MOST_NODES:
            why = f" It cannot be rolled: {self._obstacle}" if self._obstacle else ""
            advice = "" if why else " Loop over a range or an array, so that it can be rolled."
            raise Refusal(f"Written out, this loop has over {_MOST_NODES} nodes.{why}{advice}")
