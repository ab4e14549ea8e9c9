"""Running a function through the evaluator, as many times as it takes to find how to trace it."""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar

from opyard._core.errors import InvalidCall
from opyard._tracing.frontend.calls.dispatch import call
from opyard._tracing.frontend.calls.libraries import is_pure
from opyard._tracing.frontend.context import CONTEXT, Context, Strategy
from opyard._tracing.frontend.state.aliases import Hazard
from opyard._tracing.frontend.state.undo_log import undo
from opyard._tracing.frontend.state.values import Refusal
from opyard._tracing.frontend.syntax.sources import package_of
from opyard._tracing.frontend.syntax.tracebacks import TRACING, without
from opyard._tracing.lines import EVALUATING
from opyard._tracing.trace import Trace

T = TypeVar("T")

_MAY_BE_THE_SAME = (
    "This array may or may not be the same as another, depending on data, and one of them is "
    "written to. Where one name is given the other's array, give it a copy."
)


def evaluate(
    function: Any,
    new_trace: Callable[[], Trace],
    run: Callable[[Context], T],
    unrolled: Iterable[Hashable] = (),
) -> T:
    """`run` calls the function. Whatever that stored outside itself is undone afterwards."""
    strategies = dict.fromkeys(unrolled, Strategy.UNROLL)
    first_error: Exception | None = None
    while True:
        context = Context(new_trace(), strategies)
        context.call, context.package = functools.partial(call, context), _own_package(function)
        try:
            with _active(context):
                return run(context)
        except Hazard as hazard:
            if context.strategy(hazard.site) is Strategy.UNROLL:
                raise context.located(Refusal(_MAY_BE_THE_SAME)) from None
            strategies[hazard.site] = Strategy(context.strategy(hazard.site) + 1)
        except Exception as error:
            # Code after a loop may need the values that Python would have had.
            sites = [site for site, took_values in context.rolled.items() if took_values]
            is_ours = isinstance(error, TypeError | InvalidCall) and error is not context.raised
            if not (sites and is_ours):
                error = first_error if first_error and isinstance(error, Refusal) else error
                raise context.located(error).with_traceback(without(TRACING, error))  # noqa: B904
            strategies |= dict.fromkeys(sites, Strategy.UNROLL)
            first_error = first_error or error
        finally:
            context.undo_log.close()
            vars(context).clear()  # it is in cycles, and holds the function's arrays


@contextlib.contextmanager
def _active(context: Context) -> Iterator[None]:
    tokens = CONTEXT.set(context), EVALUATING.set(lambda: context.where)
    try:
        with context.trace.recording(context):
            yield
    finally:
        undo(context.undo_log.outermost)
        CONTEXT.reset(tokens[0])
        EVALUATING.reset(tokens[1])


def _own_package(function: Any) -> str | None:
    while isinstance(function, functools.partial | types.MethodType):
        function = function.func if isinstance(function, functools.partial) else function.__func__
    function = inspect.unwrap(function)
    return None if is_pure(function) else package_of(function)
