"""Python's built-in functions that loop, branch, load or store. Each takes the context first."""

import ast
import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from opyard._array.array import Array
from opyard._array.number import converted, type_of
from opyard._array.symbol import Symbol, is_number
from opyard._core.lengths import Length, as_int, least, most
from opyard._tracing.frontend.calls import native, objects
from opyard._tracing.frontend.calls.containers import REARRANGING
from opyard._tracing.frontend.calls.operators import binary, truth
from opyard._tracing.frontend.calls.texts import readable, text_of
from opyard._tracing.frontend.context import Context, new_variable
from opyard._tracing.frontend.control.branches import branch, decided
from opyard._tracing.frontend.control.loops import Body, Ending, Generated, Jump, Loop
from opyard._tracing.frontend.control.steps import (
    ENDLESS,
    Range,
    Steps,
    backwards,
    enumerated,
    zipped,
)
from opyard._tracing.frontend.state.places import UNSET, Variable
from opyard._tracing.frontend.state.values import Either, Refusal, holds_traced, is_traced
from opyard._tracing.substitutes.conversions import has_attribute
from opyard._tracing.substitutes.values import require

BUILTINS: dict[Any, Callable[..., Any]] = dict(REARRANGING)


def _replaces(*functions: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(own: Callable[..., Any]) -> Callable[..., Any]:
        BUILTINS.update(dict.fromkeys(functions, own))
        return own

    return register


def _bound(context: Context, value: Any) -> Any:
    value = native.current(context, value)
    if not isinstance(value, Array):
        return as_int(value)
    if type_of(value) not in (int, bool, None) or (context.trace.has_specs and value.ndim):
        raise TypeError(f"{value!r} cannot be interpreted as an integer")
    return value if type_of(value) is int and is_number(value) else converted("trunc", value)


@_replaces(range)
def _range(context: Context, *given: Any) -> Any:
    bounds = [_bound(context, each) for each in given]
    if not (1 <= len(bounds) <= 3 and holds_traced(bounds, or_symbolic=True)):
        return range(*bounds)
    start, stop, step = (0, bounds[0], 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    require(step != 0, ValueError("range() arg 3 must not be zero"))
    if not is_traced(step):
        return Range(start, stop, int(step))
    count = -((start - stop) // step)
    return context.undo_log.made(Steps(Range(0, count), lambda k: start + k * step))


@_replaces(itertools.count)
def _count(context: Context, start: Any = 0, step: Any = 1) -> Any:
    if not (type(start) in (int, Length) and type(step) is int and step > 0):
        return context.undo_log.made(itertools.count(start, step))
    return context.undo_log.made(Steps(Range(start, ENDLESS, step), lambda index: index))


@_replaces(enumerate)
def _enumerate(context: Context, iterable: Any, start: Any = 0) -> Any:
    items = objects.iterated(context, iterable)
    if isinstance(items, Steps):
        return context.undo_log.made(enumerated(items, _bound(context, start)))
    return context.undo_log.made(enumerate(items, start))


@_replaces(zip)
def _zip(context: Context, *iterables: Any, strict: bool = False) -> Any:
    parts: list[Any] = [objects.iterated(context, each) for each in iterables]
    if len(set(map(id, parts))) < max(len(parts), 1) or set(map(type, parts)) != {Steps}:
        return context.undo_log.made(zip(*parts, strict=strict))
    for each in parts[1:] if strict else ():
        if (is_equal := each.indices.count == parts[0].indices.count) is False:
            return context.undo_log.made(zip(*parts, strict=True))
        if is_equal is not True:
            context.trace.require(is_equal, ValueError("zip() arguments differ in length"))
    return context.undo_log.made(zipped(parts))


@_replaces(reversed)
def _reversed(context: Context, sequence: Any) -> Any:
    if type(sequence) is not Steps and (steps := objects.steps_of(context, sequence)):
        return context.undo_log.made(backwards(steps))
    if isinstance(sequence, list):
        sequence = context.outside.items(sequence)
    elif not isinstance(sequence, tuple):
        sequence = native.current(context, sequence)
    return context.undo_log.made(reversed(sequence))


@_replaces(iter)
def _iter(context: Context, *given: Any) -> Any:
    return (
        objects.iterated(context, *given) if len(given) == 1 else native.run(context, iter, given)
    )


@_replaces(next)
def _next(context: Context, iterator: Any, *default: Any) -> Any:
    if objects.special_method(context, iterator, "__next__"):
        iterator = objects.iterated(context, iterator)
    native.require_fresh(context, iterator)
    return context.undo_log.made(next(iterator, *default))


@_replaces(map)
def _map(context: Context, function: Any, *iterables: Any) -> Any:
    items = (objects.iterated(context, each) for each in iterables)
    return context.undo_log.made(map(functools.partial(context.call, function), *items))


BUILTINS[len] = objects.length


@_replaces(filter)
def _filter(context: Context, function: Any, iterable: Any) -> Any:
    def passes(item: Any) -> Any:
        return truth(context, item if function is None else context.call(function, item))

    def over(body: Body) -> Ending:
        def step(item: Any) -> Any:
            return branch(context, passes(item), lambda: body(item), lambda: None)

        return Loop(context, context.site, has_inner_loop=False).over(items, step)

    items = objects.iterated(context, iterable)
    return context.undo_log.made(Generated(filter(passes, items), over))


@_replaces(bool)
def _bool(context: Context, value: Any = False) -> Any:
    return truth(context, value)


def _fold(context: Context, iterable: Any, first: Any, step: Callable[[Variable, Any], Any]) -> Any:
    """A loop with one variable. `step` stores to it, and may break."""
    variable = new_variable(context, "the result so far", first)
    body = functools.partial(decided, context, functools.partial(step, variable))
    Loop(context, context.site, has_inner_loop=False).over(
        objects.iterated(context, iterable), body
    )
    return context.read(variable)


@_replaces(sum)
def _sum(context: Context, iterable: Any, /, start: Any = 0) -> Any:
    if not holds_traced(native.current(context, start)) and _is_python(context, iterable):
        return native.run(context, sum, [iterable, start])

    def add(total: Variable, item: Any) -> None:
        added = decided(context, lambda x: binary(context, ast.Add(), x, item), total.get())
        context.undo_log.store(total, added)

    return _fold(context, iterable, start, add)


def _is_python(context: Context, iterable: Any) -> bool:
    is_plain = isinstance(iterable, np.ndarray | list | tuple | range | set | dict)
    if not is_plain or objects.has_runs(context, iterable):
        return False
    if isinstance(iterable, list | tuple) and Either in map(type, iterable):
        return False
    return not holds_traced(native.current(context, iterable), or_symbolic=True)


def _searching(wanted: bool) -> Callable[..., Any]:
    def search(context: Context, iterable: Any) -> Any:
        def look(found: Variable, item: Any) -> Any:
            flag = truth(context, item)

            def stop() -> Jump:
                context.undo_log.store(found, wanted)
                return Jump.BREAK

            return branch(context, flag if wanted else context.negation(flag), stop, lambda: None)

        return _fold(context, iterable, not wanted, look)

    return search


def _extreme(function: Any, beats: ast.cmpop, of_lengths: Any) -> Callable[..., Any]:
    def pick(context: Context, *given: Any, key: Any = None, default: Any = UNSET) -> Any:
        if len(given) == 2 and not key and {*map(type, given)} <= {int, Length}:
            return of_lengths(*given)

        def keep_the_better(best: Variable, item: Any) -> None:
            new = (context.call(key, item) if key else item, item)

            def better(old: Any) -> Any:
                if old is None:
                    return new
                wins = decided(context, functools.partial(binary, context, beats), new[0], old[0])
                return branch(context, truth(context, wins), lambda: new, lambda: old)

            context.undo_log.store(best, decided(context, better, best.get()))

        def result(best: Any) -> Any:
            if best is None and default is UNSET:
                context.raised = ValueError(f"{function.__name__}() iterable argument is empty")
                raise context.raised
            return default if best is None else best[1]

        found = _fold(context, given[0] if len(given) == 1 else given, None, keep_the_better)
        return decided(context, result, found)

    return pick


BUILTINS |= {any: _searching(True), all: _searching(False)}
BUILTINS |= {max: _extreme(max, ast.Gt(), most), min: _extreme(min, ast.Lt(), least)}


@_replaces(functools.reduce)
def _reduce(context: Context, function: Any, iterable: Any, first: Any = UNSET) -> Any:
    def step(variable: Variable, item: Any) -> None:
        def joined(old: Any) -> Any:
            return (item if old is None else context.call(function, old[0], item),)

        context.undo_log.store(variable, decided(context, joined, variable.get()))

    def result(found: Any) -> Any:
        if found is None:
            context.raised = TypeError("reduce() of empty iterable with no initial value")
            raise context.raised
        return found[0]

    return decided(
        context, result, _fold(context, iterable, None if first is UNSET else (first,), step)
    )


def vectorized(context: Context, function: Any, args: Any, kwargs: Any) -> Any:
    """A call of what `np.vectorize` gave, as a loop that fills an array."""
    if kwargs or function.signature or function.excluded or len(function.otypes or "d") != 1:
        raise Refusal("np.vectorize takes traced data only by position, and with one output.")
    arrays = context.call(np.broadcast_arrays, *args)
    flat = [context.call(np.ravel, each) for each in arrays]

    def applied(items: Any) -> Any:
        return context.call(function.pyfunc, *(converted("item", each) for each in items))

    def dtype_of(first: Any) -> Any:
        return context.call(np.asarray, first).dtype

    def filled(dtype: Any) -> Any:
        made = context.call(np.zeros, flat[0].shape, dtype)

        def store(_: Variable, step: Any) -> None:
            objects.set_item(context, made, step[0], applied(step[1]))

        _fold(context, _enumerate(context, _zip(context, *flat)), None, store)
        return context.call(np.reshape, made, arrays[0].shape)

    flat = [context.promotion.traced(x) if isinstance(x, np.ndarray) else x for x in flat]
    if function.otypes:
        return filled(function.otypes[0])
    return decided(context, filled, decided(context, dtype_of, applied([x[0] for x in flat])))


@_replaces(getattr)
def _getattr(context: Context, value: Any, name: str, *default: Any) -> Any:
    if default and isinstance(value, Symbol) and not has_attribute(value, name):
        return default[0]
    try:
        return objects.get_attribute(context, value, name)
    except AttributeError:
        if not default:
            raise
        return default[0]


@_replaces(hasattr)
def _hasattr(context: Context, value: Any, name: str) -> bool:
    return _getattr(context, value, name, UNSET) is not UNSET


BUILTINS |= {
    setattr: objects.set_attribute,
    delattr: lambda context, target, name: objects.set_attribute(context, target, name, UNSET),
    object.__setattr__: objects.set_own_attribute,
    operator.getitem: objects.get_item,
    operator.setitem: objects.set_item,
    vars: lambda context, value: objects.get_attribute(context, value, "__dict__"),
    # Their elements are whatever the memory held, which is not for a server to be sent.
    np.empty: lambda context, *args, **kwargs: context.call(np.zeros, *args, **kwargs),
    np.empty_like: lambda context, *args, **kwargs: context.call(np.zeros_like, *args, **kwargs),
}


@_replaces(np.ndarray)
def _ndarray(context: Context, shape: Any, dtype: Any = float, *rest: Any, **options: Any) -> Any:
    if rest or options.keys() - {"order"}:
        return native.run(context, np.ndarray, [shape, dtype, *rest], options)
    return context.call(np.zeros, shape, dtype, **options)


@_replaces(np.errstate)
def _errstate(context: Context, **settings: Any) -> Any:
    """The server raises no such error, so no `try` may wait for one."""
    if "raise" in settings.values():
        context.trace.failures.append(FloatingPointError)
    return context.undo_log.made(np.errstate(**settings))


def _formatting(function: Any) -> Callable[..., Any]:
    def formatted(context: Context, *args: Any, **kwargs: Any) -> Any:
        is_array = args and isinstance(args[0], Symbol) and not is_number(args[0])
        if function is repr and is_array:
            return repr(args[0])
        return text_of(context, lambda *given: function(*given, **kwargs), *args)

    return formatted


BUILTINS |= {function: _formatting(function) for function in (str, repr, ascii, format)}


@_replaces(print)
def _print(context: Context, *args: Any, **options: Any) -> None:
    if context.undo_log.is_conditional:  # it would tell of what may never happen
        return
    print(*(x if isinstance(x, Symbol) else readable(context, x) for x in args), **options)
