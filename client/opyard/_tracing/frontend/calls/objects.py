"""Attributes and items of Python's objects, with each load and store seen."""

import collections
import functools
import inspect
import operator
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from opyard._array.array import Array
from opyard._array.iteration import Flat
from opyard._array.number import converted
from opyard._array.symbol import Symbol
from opyard._core.lengths import plain
from opyard._tracing.frontend.calls import native
from opyard._tracing.frontend.calls.libraries import CONTAINERS
from opyard._tracing.frontend.context import Context
from opyard._tracing.frontend.control.branches import decided
from opyard._tracing.frontend.control.loops import Generated
from opyard._tracing.frontend.control.merging import as_one_scalar
from opyard._tracing.frontend.control.steps import Range, Steps
from opyard._tracing.frontend.state.places import (
    COLLECTIONS,
    UNSET,
    Attribute,
    Entry,
    Lookup,
    class_attribute,
)
from opyard._tracing.frontend.state.runs import Earlier, Run, count_of, item_of, run_of
from opyard._tracing.frontend.state.undo_log import IMMUTABLE
from opyard._tracing.frontend.state.values import Refusal, holds_traced, is_traced
from opyard._tracing.frontend.syntax.sources import is_ours
from opyard._tracing.substitutes import substitute_for

_LONGEST_UNCOUNTED_LIST = 64


class ArrayMethod:
    """Of a NumPy array, which may have a twin by the time that it is called."""

    def __init__(self, array: Any, name: str) -> None:
        self.array, self.name = array, name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.array, self.name)(*args, **kwargs)


def special_method(context: Context, value: Any, name: str) -> Callable[..., Any] | None:
    """Such as `__add__`, if it is the user's own code."""
    if not context.is_users_class(kind := type(value)):
        return None
    found = _of_class(context, kind, name)
    is_built_in = isinstance(found, types.WrapperDescriptorType | types.MethodDescriptorType)
    if found is UNSET or (is_built_in and found.__name__ == name):
        return None
    return functools.partial(context.call, _bound(found, value, kind))


def _of_class(context: Context, kind: type, name: str) -> Any:
    for each in kind.__mro__:
        if context.is_users_class(each):
            found = context.read(Attribute(each, name))
        else:
            found = vars(each).get(name, UNSET)
        if found is not UNSET:
            return found
    return UNSET


def _bound(found: Any, instance: Any, kind: type) -> Any:
    bind = getattr(type(found), "__get__", None)
    return found if bind is None else bind(found, instance, kind)


def _is_data_descriptor(found: Any) -> bool:
    return hasattr(type(found), "__set__") and not inspect.ismemberdescriptor(found)


def get_attribute(context: Context, value: Any, name: str) -> Any:
    kind = type(value)
    if kind in IMMUTABLE or isinstance(value, Symbol | np.generic) or is_ours(kind):
        found = getattr(value, name)
        return context.undo_log.made(found) if type(found) is Flat else found
    if isinstance(value, np.ndarray):
        return _of_array(context, value, name)
    if kind is Range:
        return getattr(value if name in ("start", "stop", "step") else value.plain(), name)
    if isinstance(value, types.ModuleType):
        found = context.read(Entry(vars(value), name)) if context.is_users_module(value) else UNSET
        return getattr(value, name) if found is UNSET else found
    if isinstance(value, type):
        found = _of_class(context, value, name) if context.is_users_class(value) else UNSET
        is_plain = found is not UNSET and not _is_data_descriptor(class_attribute(kind, name))
        return _bound(found, None, value) if is_plain else getattr(value, name)
    if kind is super:
        return _of_super(context, value, name)
    if getter := special_method(context, value, "__getattribute__"):
        return getter(name)
    return _of_instance(context, value, name)


def _of_array(context: Context, array: Any, name: str) -> Any:
    if callable(getattr(type(array), name, None)):
        return ArrayMethod(array, name)
    if name == "flat" and not isinstance(array := native.current(context, array), Symbol):
        array = context.promotion.traced(array)  # a write through NumPy's own would not be seen
    return context.undo_log.made(native.run(context, lambda x: getattr(x, name), [array]))


def _of_super(context: Context, proxy: Any, name: str) -> Any:
    instance, order = proxy.__self__, proxy.__self_class__.__mro__
    for each in order[order.index(proxy.__thisclass__) + 1 :]:
        if name in vars(each):
            found = context.read(Attribute(each, name)) if context.is_users_class(each) else None
            if type(found) is property:
                return context.call(found.fget, instance)
            break
    return getattr(proxy, name)


def _of_instance(context: Context, instance: Any, name: str) -> Any:
    kind = type(instance)
    found = _of_class(context, kind, name)
    if type(found) is property and context.is_users(found.fget):
        return context.call(found.fget, instance)
    if _is_data_descriptor(found):
        if getter := special_method(context, found, "__get__"):
            return getter(instance, kind)
        if name == "__dict__":
            context.undo_log.note_birth(vars(instance), context.undo_log.birth(instance))
        seen = context.outside.adopted if context.outside.has(instance) else context.undo_log.made
        return seen(getattr(instance, name))
    if kind.__dictoffset__ or inspect.ismemberdescriptor(found):
        own = context.read(Attribute(instance, name))
        if own is not UNSET:
            return own
    if type(found) is functools.cached_property:
        context.undo_log.store(Attribute(instance, name), context.call(found.func, instance))
        return context.read(Attribute(instance, name))
    if found is not UNSET:
        return _bound(found, instance, kind)
    if fallback := special_method(context, instance, "__getattr__"):
        return fallback(name)
    return getattr(instance, name)


def set_attribute(context: Context, target: Any, name: str, value: Any) -> None:
    """With UNSET, it is deleted."""
    given = () if value is UNSET else (value,)
    if setter := special_method(context, target, "__setattr__" if given else "__delattr__"):
        setter(name, *given)
    else:
        set_own_attribute(context, target, name, value)


def set_own_attribute(context: Context, target: Any, name: str, value: Any) -> None:
    """As `object.__setattr__`."""
    found, given = class_attribute(type(target), name), () if value is UNSET else (value,)
    if type(found) is property and context.is_users(code := found.fset if given else found.fdel):
        context.call(code, target, *given)
    elif isinstance(target, types.ModuleType):
        context.undo_log.store(Entry(vars(target), name), value)
    elif isinstance(target, np.ndarray | Symbol):
        native.run(context, setattr if given else delattr, [target, name, *given], written=[target])
    elif _is_data_descriptor(found) or not (hasattr(target, "__dict__") or found is not UNSET):
        if context.undo_log.is_old(target) and _is_data_descriptor(found):
            raise Refusal(f"Setting {name} runs a library's code, which no later call would do.")
        setattr(target, name, value) if given else delattr(target, name)
    else:
        if not given and context.read(Attribute(target, name)) is UNSET:
            raise AttributeError(f"{type(target).__name__!r} object has no attribute {name!r}")
        context.undo_log.store(Attribute(target, name), value)


def get_item(context: Context, container: Any, key: Any) -> Any:
    if getter := special_method(context, container, "__getitem__"):
        return getter(key)
    key = native.current(context, key) if isinstance(key, np.ndarray | slice) else key
    if isinstance(container, np.ndarray):
        if holds_traced(key := native.current(context, key), or_symbolic=True):
            container = context.promotion.traced(container)
    elif isinstance(container, dict):
        return _entry(context, container, as_key(context, key))
    elif type(container) is Range and not isinstance(key, slice) and is_traced(key):
        raise _needs_python("An index into a range")
    elif isinstance(container, list | tuple):
        return _element(context, container, key)
    elif isinstance(container, Mapping) and context.outside.has(container):
        if (found := context.read(Lookup(container, as_key(context, key)))) is not UNSET:
            return found
        raise KeyError(key)
    elif not isinstance(container, Symbol) and hasattr(type(container), "__getitem__"):
        getter = type(container).__getitem__
        return native.run(context, substitute_for(getter) or getter, [container, key])
    return native.run(context, operator.getitem, [container, key])


def as_key(context: Context, key: Any) -> Any:
    """Of a dict or a set."""
    if holds_traced(key):
        raise _needs_python("A key")
    return tuple(as_key(context, each) for each in key) if type(key) is tuple else plain(key)


def _needs_python(what: str) -> Refusal:
    return Refusal(
        f"{what} must be known to Python, and this one depends on data. Use an array, as "
        "np.array(items) makes."
    )


def _entry(context: Context, mapping: Any, key: Any) -> Any:
    if (found := context.read(Entry(mapping, key))) is not UNSET:
        return found
    if isinstance(mapping, collections.defaultdict) and mapping.default_factory:
        context.undo_log.store(Entry(mapping, key), made := context.call(mapping.default_factory))
        return made
    missing = special_method(context, mapping, "__missing__")
    return missing(key) if missing else mapping[key]


def has_runs(context: Context, value: Any) -> bool:
    return id(value) in context.outside.with_runs and any(type(x) in (Run, Earlier) for x in value)


def as_run(context: Context, items: list[Any]) -> Run:
    """All of a list that has runs, compacted."""
    return run_of(context.trace, _with_runs(context, items)).compacted()


def list_of(context: Context, run: Run) -> list[Any]:
    context.undo_log.note_birth(made := [run])
    context.outside.with_runs[id(made)] = made
    return made


def _with_runs(context: Context, items: list[Any]) -> list[Any]:
    merged = [as_one_scalar(context, x) for x in context.outside.items_and_runs(items)]
    return [native.current(context, each) for each in merged]


def _element(context: Context, items: Any, key: Any) -> Any:
    if has_runs(context, items):
        if not isinstance(key, slice):
            return item_of(context.trace, _with_runs(context, items), key)
        run = as_run(context, items)
        return list_of(context, Run(run.kind, [column[key] for column in run.columns]))
    if holds_traced(key):
        if isinstance(key, slice) or (table := _table(context, items)) is None:
            raise _needs_python("An index into a list of anything but like numbers")
        found = context.promotion.traced(table)[key]
        return found if isinstance(items[0], np.generic) else converted("item", found)
    if isinstance(key, slice):
        taken = items[key] if isinstance(items, tuple) else context.outside.items(items)[key]
        context.undo_log.note_birth(taken)
        return taken
    if isinstance(items, tuple):
        return context.outside.adopted(context.resolved(items[key]))
    return context.resolved(context.outside.element(items, operator.index(key)))


def _table(context: Context, items: Any) -> Any:
    """The array of some numbers that all have one type."""
    items = items if isinstance(items, tuple) else context.outside.items(items)
    kinds = set(map(type, items))
    if len(kinds) != 1 or not issubclass(kinds.pop(), int | float | complex | np.number):
        return None
    table = np.array(items)
    return None if table.dtype.hasobject else context.undo_log.made(table)


def set_item(context: Context, container: Any, key: Any, value: Any) -> None:
    """With UNSET, it is deleted."""
    given = () if value is UNSET else (value,)
    key = native.current(context, key) if isinstance(key, np.ndarray | slice) else key
    change: Any = operator.setitem if given else operator.delitem
    if setter := special_method(context, container, f"__{change.__name__}__"):
        setter(key, *given)
    elif isinstance(container, dict):
        place = Entry(container, as_key(context, key))
        if not given and context.read(place) is UNSET:
            raise KeyError(key)
        context.undo_log.store(place, value)
    elif isinstance(container, COLLECTIONS):
        if holds_traced(key):
            raise _needs_python("An index into a list that is written to")
        items = [listed(context, x) if type(key) is slice else x for x in given]
        native.changing(context, [container], lambda: change(container, key, *items))
    else:
        if context.undo_log.is_old(container) and not isinstance(
            container, Symbol | np.ndarray | Flat | tuple | str
        ):
            raise Refusal(
                f"A write to this {type(container).__name__} would be made only once, when the "
                "function is traced. Return the value, and write it outside."
            )
        symbolic = isinstance(container, np.ndarray) and holds_traced(
            [key, given], or_symbolic=True
        )
        target = context.promotion.traced(container) if symbolic else container
        decided(
            context,
            lambda *given: native.run(context, change, [target, key, *given], written=[target]),
            *given,
        )


def length(context: Context, value: Any) -> Any:
    if method := special_method(context, value, "__len__"):
        return method()
    if type(value) is Range:
        return value.count
    if isinstance(value, CONTAINERS):
        context.outside.read_outline(value)
        return count_of(value) if has_runs(context, value) else len(value)
    if isinstance(value, np.ndarray | Symbol):
        shape = get_attribute(context, value, "shape")
        if not isinstance(shape, tuple) or shape:  # in the body of an op, it has no length itself
            return shape[0]
    return len(value)


def steps_of(context: Context, value: Any) -> Steps | None:
    """If a loop can go through it by counting."""
    if type(value) is Steps:
        native.require_fresh(context, value)
        return None if value.has_begun else value
    if type(value) in (range, Range):
        return context.undo_log.made(Steps(Range(value.start, value.stop, value.step), _itself))  # type: ignore[no-any-return]
    if has_runs(context, value):
        run = as_run(context, value)
        return context.undo_log.made(Steps(Range(0, run.rows), run.item))  # type: ignore[no-any-return]
    is_long = type(value) in (list, tuple) and len(value) > _LONGEST_UNCOUNTED_LIST
    if isinstance(value, np.ndarray | Array) or (is_long and _table(context, value) is not None):
        item = functools.partial(get_item, context, value)
        growing = _elements(context, value) if type(value) is list else None
        return context.undo_log.made(Steps(Range(0, length(context, value)), item, growing))  # type: ignore[no-any-return]
    return None


def has_items(items: Iterator[Any]) -> bool:
    """Whether it is sure to."""
    return isinstance(items, Steps) and not items.indices.is_traced and items.indices.count > 0


def _itself(index: Any) -> Any:
    return index


def iterated(context: Context, value: Any) -> Iterator[Any]:
    if (steps := steps_of(context, value)) is not None:
        return steps
    if type(value) is Generated:
        native.require_fresh(context, value)
        return value
    if method := special_method(context, value, "__iter__"):
        value = method()
    if isinstance(value, list):
        items: Iterator[Any] = _elements(context, value)
    elif isinstance(value, tuple):
        items = map(context.outside.adopted, value)
    elif isinstance(value, dict):
        context.outside.read_outline(value)
        items = iter(value)
    elif method := special_method(context, value, "__next__"):
        items = _until_stopped(method)
    else:
        source = native.current(context, value)
        seen = context.outside.adopted if context.outside.has(source) else context.undo_log.made
        items = map(seen, source)
    context.undo_log.note_birth(items)
    return items


def _elements(context: Context, items: list[Any]) -> Iterator[Any]:
    """The list may grow meanwhile."""
    at = 0
    while at < length(context, items):
        yield context.outside.element(items, at)
        at += 1


def _until_stopped(advance: Callable[[], Any]) -> Iterator[Any]:
    try:
        while True:
            yield advance()
    except StopIteration:
        return


def listed(context: Context, value: Any) -> list[Any]:
    return list(iterated(context, value))
