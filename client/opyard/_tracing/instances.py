"""State for each object that a method is called on, kept outside the object.

In the object, it would be shared by a copy, get in the way of pickle, and hide a child's method.
"""

import gc
import sys
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

MAX_PINNED = 1024


class PerInstance(Generic[T]):
    """A value for each object, by identity, that goes when the object does."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._values: dict[int, tuple[T, weakref.ref[Any]]] = {}

    def __getitem__(self, instance: object) -> T:
        if (entry := self._values.get(id(instance))) is None:
            entry = self._values.setdefault(id(instance), (self._make(), self._watch(instance)))
        return entry[0]

    def _watch(self, instance: object) -> weakref.ref[Any]:
        key, values = id(instance), self._values
        watched = instance if type(instance).__weakrefoffset__ else _pin(instance)
        return weakref.ref(watched, lambda _: values.pop(key, None))


def reference(value: object) -> Callable[[], Any]:
    """A weak one, to any object. It gives None once that has gone."""
    if type(value).__weakrefoffset__:
        return weakref.ref(value)
    pin = weakref.ref(_pin(value))
    return lambda: getattr(pin(), "instance", None)


class _Pin:
    """Holds an object that takes no weak reference, so that no other can get its id."""

    def __init__(self, instance: object) -> None:
        self.instance = instance

    @property
    def references(self) -> int:
        return sys.getrefcount(self.instance)


_pins: dict[int, _Pin] = {}
_UNREFERENCED = _Pin(object()).references


def _pin(instance: object) -> _Pin:
    if _after_collection not in gc.callbacks:
        gc.callbacks.append(_after_collection)
    _release_unreferenced()
    for oldest in list(_pins)[:-MAX_PINNED]:  # one in a reference cycle is never unreferenced
        _pins.pop(oldest, None)
    return _pins.setdefault(id(instance), _Pin(instance))


def _release_unreferenced() -> None:
    for key, pin in _pins.copy().items():
        if pin.references <= _UNREFERENCED:
            _pins.pop(key, None)


def _after_collection(phase: str, info: dict[str, int]) -> None:
    if phase == "stop" and info["generation"]:
        _release_unreferenced()
