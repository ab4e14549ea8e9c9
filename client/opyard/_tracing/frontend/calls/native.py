"""Handing values to code that runs natively: an operator, NumPy, or any other library."""

import functools
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from opyard._array.symbol import Symbol
from opyard._core.dtypes import NDArray
from opyard._core.errors import Error
from opyard._tracing.frontend.calls.libraries import CONTAINERS, is_pure
from opyard._tracing.frontend.context import CONTEXT, Context
from opyard._tracing.frontend.control.branches import branch
from opyard._tracing.frontend.control.merging import as_array_items
from opyard._tracing.frontend.control.steps import Range
from opyard._tracing.frontend.state.guards import Snapshot
from opyard._tracing.frontend.state.places import UNSET, Attribute, Entry, Items, attributes_of
from opyard._tracing.frontend.state.undo_log import COPIED, IMMUTABLE, parts_of
from opyard._tracing.frontend.state.values import Either, Refusal, Undecided, holds_traced


class Inlined:
    """A callable that, in a trace, is just its function."""

    __slots__ = ("_function",)
    _function: Callable[..., Any]


class Evaluated(Inlined):
    """A function that goes through the evaluator even when native code calls it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        functools.update_wrapper(self, function, updated=())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (context := CONTEXT.get(None)) is None:
            return self._function(*args, **kwargs)
        site, line = context.site, context.line
        result = context.call(self._function, *context.undo_log.made(args), **kwargs)
        context.site, context.line = site, line
        return current(context, result)

    def __eq__(self, other: object) -> bool:
        return self._function == (other._function if isinstance(other, Evaluated) else other)

    def __hash__(self) -> int:
        return hash(self._function)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)


def current(context: Context, value: Any, seen: frozenset[int] = frozenset()) -> Any:
    """As native code must see it, which may read all of it. That may be `value` itself."""
    kind = type(value)
    if kind in IMMUTABLE or isinstance(value, Symbol) or id(value) in seen:
        if kind is slice:
            return slice(*current(context, (value.start, value.stop, value.step)))
        return value
    if isinstance(value, np.ndarray):
        return context.promotion.current(value)
    if kind is Either:
        if type(value := context.resolved(value)) is Either:
            raise Undecided(value)
        return current(context, value, seen)
    if kind is Range:
        return value.plain()
    context.outside.adopted(value)
    if isinstance(value, (tuple, *CONTAINERS)):
        return _with_current_items(context, value, seen | {id(value)})
    if context.is_users(value.__func__ if kind is types.MethodType else value):
        return Evaluated(value)
    if isinstance(value, Iterator):
        require_fresh(context, value)
    return value


def current_arguments(
    context: Context, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """A list or a dict of our own must not reach `current`, which would guard it."""
    named = {name: current(context, each) for name, each in kwargs.items()}
    return [current(context, each) for each in args], named


def read_instances(context: Context, value: Any, seen: set[int]) -> None:
    """A library may read any attribute of the user's objects, and the arrays of its own."""
    if type(value) in IMMUTABLE or isinstance(value, Symbol | np.ndarray) or id(value) in seen:
        return
    seen.add(id(value))
    parts = parts_of(value) if isinstance(value, (tuple, *CONTAINERS)) else []
    names = []
    if context.is_users_class(type(value)) or type(value) is types.SimpleNamespace:
        names = attributes_of(value)
    elif context.outside.has(value) and _may_hold_arrays(value):
        names = [name for name, each in vars(value).items() if isinstance(each, np.ndarray)]
    parts += (own := [context.outside.read_as_it_is(Attribute(value, name)) for name in names])
    if any(isinstance(x, np.ndarray) and current(context, x) is not x for x in own):
        raise Refusal(
            f"A library cannot be given this {type(value).__name__}, since one of its NumPy "
            "arrays holds traced data. Pass that array itself."
        )
    for each in parts:
        read_instances(context, each, seen)


def _may_hold_arrays(value: Any) -> bool:
    """As a sparse matrix or a fitted model does."""
    is_plain = isinstance(value, type | types.ModuleType | types.FunctionType)
    return not is_plain and hasattr(value, "__dict__")


def _with_current_items(context: Context, container: Any, seen: frozenset[int]) -> Any:
    held = container.values() if isinstance(container, dict) else container
    items = container if isinstance(container, tuple) else context.outside.items(container)
    items = [each if type(each) in (int, float) else current(context, each, seen) for each in items]
    if len(items) == len(held) and all(map(_is_the_same, items, held)):
        return container
    if isinstance(container, dict):
        copy = container.copy()
        dict.update(copy, zip(container, items, strict=True))
    else:
        copy = getattr(container, "_make", type(container))(items)
    context.undo_log.note_birth(copy, COPIED)
    return copy


def _is_the_same(item: Any, held: Any) -> bool:
    return item is held or (type(item) is slice and not holds_traced(item))


def require_fresh(context: Context, iterator: object) -> None:
    if context.outside.has(iterator):
        raise Refusal(
            "This iterator comes from outside the function, and would give something new on each "
            "call. Take its items outside, and pass them as arguments."
        )
    if context.undo_log.is_old(iterator):
        raise Refusal(
            "An iterator cannot be advanced in a loop or a branch on data. Put its items in an "
            "array first, and index that."
        )


def run(
    context: Context,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] = types.MappingProxyType({}),
    written: Sequence[Any] = (),
    *,
    takes_arrays: bool = False,
) -> Any:
    """`function(*args, **kwargs)`, which writes to the arrays among `written`. With `takes_arrays`,
    it converts its lists as NumPy does."""
    promotion = context.promotion
    args = [as_array_items(context, each) for each in args] if takes_arrays else args
    try:
        given, named = current_arguments(context, args, kwargs)
    except Undecided as undecided:  # as in `np.array([max(x[0], 0), 1])`
        again = functools.partial(
            run, context, function, args, kwargs, written, takes_arrays=takes_arrays
        )
        return branch(context, undecided.either.flag, again, again)
    is_traced = holds_traced([given, named])
    targets = {
        id(each)
        for each in written
        if isinstance(each, np.ndarray) and (is_traced or not promotion.is_writable_natively(each))
    }
    if targets:
        given, named = _promoted(context, [given, named], targets)
    try:
        result = function(*given, **named)
    except (ArithmeticError, LookupError, ValueError) as error:
        if not (is_traced or isinstance(error, Error)):
            context.raised = error  # NumPy fails too, but only if a call comes here
        raise
    if isinstance(result, Symbol):
        is_operator = getattr(function, "__module__", None) == "_operator"
        context.widened.follow(given, result, is_operator=is_operator)
        return promotion.original(result)
    bases = [(at, x) for at, x in enumerate(given) if isinstance(x, np.ndarray)]
    for output, view in _arrays_in(result) if bases else ():
        for at, base in bases:
            if view is not base and view.base is not None and np.may_share_memory(view, base):
                promotion.note_view(view, base, _retaking(function, given, named, at, output))
    return context.undo_log.made(result)


def _promoted(context: Context, value: Any, targets: set[int]) -> Any:
    if id(value) in targets:
        return context.promotion.traced(value)
    if type(value) is dict:
        return {key: _promoted(context, each, targets) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_promoted(context, each, targets) for each in value)
    return value


def _arrays_in(result: Any) -> Iterator[tuple[int | None, NDArray]]:
    if isinstance(result, np.ndarray):
        yield None, result
    elif isinstance(result, tuple | list):
        yield from ((at, x) for at, x in enumerate(result) if isinstance(x, np.ndarray))


def _retaking(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], at: int, output: int | None
) -> Callable[[Any], Any]:
    def take(base: Any) -> Any:
        result = function(*args[:at], base, *args[at + 1 :], **kwargs)
        return result if output is None else result[output]

    return take


def changing(context: Context, containers: Sequence[Any], code: Callable[[], Any]) -> Any:
    """Run native code that may read and change all of these lists, dicts, sets and deques."""
    for each in containers:
        items = context.outside.items(each)
        if isinstance(each, dict):
            for key, item in zip(list(each), items, strict=True):
                context.undo_log.note(place := Entry(each, key))
                place.set(item)
        else:
            context.undo_log.store(Items(each), items)
    mappings = [(each, list(each)) for each in containers if isinstance(each, dict)]
    result = code()
    for mapping, keys in mappings:
        kept = [key for key in keys if key in mapping]
        if context.undo_log.is_old(mapping) and kept != list(mapping)[: len(kept)]:
            raise Refusal("The order of a dict's keys cannot be changed here. Do that outside.")
        for key in list(mapping)[len(kept) :]:
            place, value = Entry(mapping, key), mapping[key]
            place.set(UNSET)
            context.undo_log.store(place, value)
    return result


def run_library(
    context: Context, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """For a function that may change its arguments. Such a change could not be undone."""
    promotion, given = context.promotion, [*args, *kwargs.values()]
    arrays = (x for x in given if isinstance(x, np.ndarray) and promotion.current(x) is x)
    snapshots = [Snapshot(x) for x in arrays if not promotion.is_writable_natively(x)]
    containers = [x for x in given if isinstance(x, CONTAINERS) and not is_pure(function)]
    result = changing(context, containers, lambda: run(context, function, args, kwargs))
    if changed := [each for each in snapshots if not each.holds()]:
        for each in changed:
            each.restore()
        return run(context, function, args, kwargs, [each.array for each in changed])
    return result
