"""A user's function that runs natively, since it has no source or is a generator.

Its loads and stores cannot be seen. So each place that its code names is read and stored
beforehand, which guards it, and lets any change be found and undone.
"""

import types
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import numpy as np

from opyard._array.symbol import Symbol
from opyard._tracing.frontend.calls.libraries import CONTAINERS
from opyard._tracing.frontend.context import Context
from opyard._tracing.frontend.state.places import UNSET, Attribute, Entry, Items, Place, Variable
from opyard._tracing.frontend.state.undo_log import IMMUTABLE


def expose(context: Context, function: types.FunctionType, arguments: Sequence[Any]) -> list[Place]:
    """Gives the places that it may store to."""
    (exposure := _Exposure(context)).walk([function, *arguments])
    return exposure.places


class Resumed(Generator[Any, Any, Any]):
    """A user's generator, around each step of which `resume` can look at what it reads."""

    def __init__(self, generator: Any, resume: Callable[[Callable[[], Any]], Any]) -> None:
        self._generator, self._resume = generator, resume

    def send(self, value: Any) -> Any:
        return self._resume(lambda: self._generator.send(value))

    def throw(self, *error: Any) -> Any:
        return self._resume(lambda: self._generator.throw(*error))


class _Exposure:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._names: set[str] = set()
        self._functions: set[int] = set()
        self.places: list[Place] = []

    def walk(self, roots: list[Any]) -> None:
        """Each function that it finds brings more names to look for."""
        count = -1
        while count != len(self._functions):
            count = len(self._functions)
            seen, pending = set[int](), list(roots)
            while pending:
                value = pending.pop()
                if not (type(value) in IMMUTABLE or isinstance(value, Symbol) or id(value) in seen):
                    seen.add(id(value))
                    pending += self._reached(self._context.outside.adopted(value))

    def _reached(self, value: Any) -> list[Any]:
        context = self._context
        if isinstance(value, np.ndarray):
            context.promotion.current(value)
            return []
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, property | staticmethod | classmethod):
            return [getattr(value, "fget", None), getattr(value, "__func__", None)]
        if isinstance(value, tuple):
            return list(value)
        if isinstance(value, CONTAINERS) and not isinstance(value, dict):
            items = [self._current(each) for each in context.outside.items(value)]
            context.undo_log.store(place := Items(value), items)
            self.places.append(place)
            return items
        further = [self._exposed(place) for place in self._places_of(value)]
        if context.is_users(value):
            further += [value.__defaults__, tuple((value.__kwdefaults__ or {}).values())]
        kinds = value.__mro__[1:] if isinstance(value, type) else [type(value)]
        return [*further, *filter(context.is_users_class, kinds), wrapped_by(value)]

    def _places_of(self, value: Any) -> list[Place]:
        context = self._context
        if context.is_users(value):
            names = set(_names_in(value.__code__))
            self._names |= names
            self._functions.add(id(value))
            cells = map(Variable, value.__closure__ or (), value.__code__.co_freevars)
            return [*cells, *(Entry(value.__globals__, name) for name in names)]
        if isinstance(value, dict):
            context.outside.read_outline(value)
            return [Entry(value, key) for key in value]
        if isinstance(value, types.ModuleType):
            return [Entry(vars(value), x) for x in self._names if context.is_users_module(value)]
        kind = value if isinstance(value, type) else type(value)
        if context.is_users_class(kind) or kind is types.SimpleNamespace:
            names = {*self._names, "__call__"} if value is kind else self._names
            return [Attribute(value, name) for name in names if name != "__dict__"]
        return []

    def _exposed(self, place: Place) -> Any:
        self.places.append(place)
        value = self._current(self._context.read(place))
        if value is place.get() or value is UNSET:
            self._context.undo_log.note(place)
        else:
            self._context.undo_log.store(place, value)
        return value

    def _current(self, value: Any) -> Any:
        return self._context.promotion.current(value) if isinstance(value, np.ndarray) else value


def wrapped_by(value: Any) -> Any:
    """The function inside a library's decorator, such as `lru_cache` or `np.vectorize`."""
    own = getattr(value, "__dict__", {}) if callable(value) else {}
    return own.get("__wrapped__", own.get("pyfunc"))


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
