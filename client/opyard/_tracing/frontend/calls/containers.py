"""The functions and methods that rearrange Python's objects, and never look inside them."""

import collections
import copy
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._tracing.frontend.calls import libraries, native, objects
from opyard._tracing.frontend.context import Context
from opyard._tracing.frontend.control.loops import Generated
from opyard._tracing.frontend.control.steps import Range, Steps
from opyard._tracing.frontend.state.places import (
    UNSET,
    Attribute,
    Entry,
    Items,
    Lookup,
    attributes_of,
)
from opyard._tracing.frontend.state.runs import Run, run_of
from opyard._tracing.frontend.state.values import Refusal, holds_traced


def call_method(
    context: Context, method: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Of a list, a dict, a set or a deque. What it stores keeps its identity."""
    container, name = method.__self__, method.__name__
    if isinstance(container, dict) and name == "get":
        return get(context, container, *args)
    if isinstance(container, dict) and name == "__setitem__":
        return context.undo_log.store(Entry(container, objects.as_key(context, args[0])), args[1])
    if name == "sort" and _holds_traced(context, container):
        return _become(context, container, _sorted(context, container, **kwargs))
    if objects.has_runs(context, container) and name in ("reverse", "copy"):
        taken = objects.get_item(
            context, container, slice(None, None, -1 if name == "reverse" else 1)
        )
        return taken if name == "copy" else _become(context, container, taken)
    if name in libraries.READING_METHODS:
        return context.undo_log.made(
            getattr(_as_it_is_read(context, container), name)(*args, **kwargs)
        )
    if name in ("extend", "__iadd__"):
        args = [objects.listed(context, *args)]
    elif name == "update" and isinstance(container, dict) and args and isinstance(args[0], dict):
        args = [_as_it_is_read(context, args[0])]
    if isinstance(container, list) and name in ("append", "extend", "__iadd__"):
        context.undo_log.note(Items(container))  # which reads nothing
        return method(*args)
    kwargs = native.current(context, dict(kwargs)) if name == "sort" else kwargs
    return native.changing(context, [container], functools.partial(method, *args, **kwargs))


def get(context: Context, mapping: Mapping[Any, Any], key: Any, default: Any = None) -> Any:
    place = Entry if isinstance(mapping, dict) else Lookup
    found = context.read(place(mapping, objects.as_key(context, key)))
    return default if found is UNSET else found


def _as_it_is_read(context: Context, container: Any) -> Any:
    """A copy, with the stand-in of each item that is an input."""
    items, seen = context.outside.items(container), container.copy()
    if isinstance(container, dict):
        dict.update(seen, zip(container, items, strict=True))
    elif isinstance(container, list):
        seen[:] = items
    return seen


def _become(context: Context, items: list[Any], new: list[Any]) -> None:
    context.outside.items_and_runs(items)
    context.outside.with_runs[id(items)] = items
    context.undo_log.store(Items(items), new)


def _holds_traced(context: Context, items: Any) -> bool:
    return objects.has_runs(context, items) or holds_traced(context.outside.items(items))


def _sorted(context: Context, iterable: Any, *, key: Any = None, reverse: bool = False) -> Any:
    """If its keys depend on data, the items must be alike, and the server sorts them."""
    items = _list(context, iterable)
    if key is None and objects.has_runs(context, items):
        keys = objects.as_run(context, items)
    else:
        items = objects.listed(context, items)
        found = native.current(context, [context.call(key, x) if key else x for x in items])
        if len(items) < 2 or not holds_traced(found):
            order = sorted(range(len(items)), key=found.__getitem__, reverse=reverse)
            context.undo_log.note_birth(made := [items[at] for at in order])
            return made
        keys = run_of(context.trace, found)
    if keys.kind.structure is not None or keys.kind.specs[0].shape:
        raise Refusal("A key that depends on data must be one number. Use np.lexsort for several.")
    run, (column,) = objects.as_run(context, items), keys.columns
    places = (
        keys.rows - 1 - np.argsort(column[::-1], stable=True)[::-1]
        if reverse
        else np.argsort(column, stable=True)
    )
    return objects.list_of(
        context, Run(run.kind, [xp.take(x, places, axis=0) for x in run.columns])
    )


def _list(context: Context, iterable: Any = ()) -> Any:
    if objects.has_runs(context, iterable):
        return objects.get_item(context, iterable, slice(None))
    context.undo_log.note_birth(made := list[Any]())
    if isinstance(items := objects.iterated(context, iterable), Generated) and not items.has_begun:
        items.spend()
        items.over(lambda item: context.call(made.append, item))
    else:
        made += items
    return made


def _dict(context: Context, given: Any = (), /, **named: Any) -> Any:
    if isinstance(given, dict):
        pairs = list(zip(given, context.outside.items(given), strict=True))
    elif isinstance(given, Mapping):
        pairs = [(key, objects.get_item(context, given, key)) for key in given]
    else:
        pairs = objects.listed(context, given)
    context.undo_log.note_birth(made := {objects.as_key(context, k): v for k, v in pairs} | named)
    return made


def _as_it_is_now(context: Context, iterable: Any) -> Any:
    """For a function that takes all its items at once. An array's rows stay views."""
    is_vector = isinstance(iterable, np.ndarray | Array) and iterable.ndim == 1
    return context.call(copy.copy, iterable) if is_vector or type(iterable) is list else iterable


def _product(context: Context, *iterables: Any, repeat: int = 1) -> Any:
    iterables = tuple(_as_it_is_now(context, each) for each in iterables)
    parts = [objects.steps_of(context, each) for each in iterables]
    steps = [each for each in parts if each is not None] * repeat
    if None in parts or not steps:
        lists = [objects.listed(context, each) for each in iterables]
        return context.undo_log.made(itertools.product(*lists, repeat=repeat))
    counts = [each.indices.count for each in steps]

    def item(k: Any) -> tuple[Any, ...]:
        items = []
        for each, count in zip(steps[:0:-1], counts[:0:-1], strict=True):
            k, at = divmod(k, count)
            items.append(each.nth(at))
        return (steps[0].nth(k), *items[::-1])

    return context.undo_log.made(Steps(Range(0, math.prod(counts)), item))


def _ndindex(context: Context, *shape: Any) -> Any:
    lengths = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple) else shape
    return _product(context, *(context.call(range, each) for each in lengths))


def _ndenumerate(context: Context, array: Any) -> Any:
    array = context.call(np.asarray, array)
    indices = _ndindex(context, objects.get_attribute(context, array, "shape"))

    def item(k: Any) -> Any:
        return (index := indices.nth(k)), objects.get_item(context, array, index)

    if type(indices) is not Steps:
        return native.run(context, np.ndenumerate, [array])
    return context.undo_log.made(Steps(indices.indices, item))


def _of_items(function: Any, count: int | None) -> Callable[..., Any]:
    """For a function whose first `count` arguments are iterables, or with None all."""

    def call(context: Context, *args: Any, **kwargs: Any) -> Any:
        iterables = [objects.iterated(context, each) for each in args[:count]]
        context.undo_log.note_birth(made := function(*iterables, *args[len(iterables) :], **kwargs))
        return made

    return call


def _copy(context: Context, value: Any) -> Any:
    if isinstance(value, libraries.CONTAINERS):
        return context.call(value.copy)
    if method := objects.special_method(context, value, "__copy__"):
        return method()
    if not context.is_users_class(type(value)) or isinstance(value, tuple):
        return native.run(context, copy.copy, [value])
    context.undo_log.note_birth(made := copy.copy(value))
    for name in attributes_of(value):
        Attribute(made, name).set(context.read(Attribute(value, name)))
    return made


def _replace(context: Context, instance: Any, /, **changes: Any) -> Any:
    names = (field.name for field in dataclasses.fields(instance) if field.init)
    kept = {x: objects.get_attribute(context, instance, x) for x in names if x not in changes}
    return context.call(type(instance), **kept, **changes)


_OF_ONE = (
    *(itertools.combinations, itertools.combinations_with_replacement, itertools.permutations),
    *(itertools.cycle, itertools.islice, itertools.pairwise, collections.deque, tuple),
)
REARRANGING: dict[Any, Callable[..., Any]] = {
    **{function: _of_items(function, 1) for function in _OF_ONE},
    **{each: _of_items(each, None) for each in (itertools.chain, itertools.zip_longest)},
    list: _list,
    dict: _dict,
    sorted: _sorted,
    itertools.product: _product,
    np.ndindex: _ndindex,
    np.ndenumerate: _ndenumerate,
    copy.copy: _copy,
    dataclasses.replace: _replace,
}
"""Each takes the context first."""
