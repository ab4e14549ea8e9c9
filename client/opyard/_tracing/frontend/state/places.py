"""Places: all that a function can store to. Each reads and writes its value with no side effect."""

import abc
import collections
import enum
import functools
import hashlib
import inspect
import pickle
import types
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from opyard._array.writes import writes_to
from opyard._tracing.instances import reference


class Absent(enum.Enum):
    UNSET = "It has no value, and reading it is an error."
    DEAD = "Nothing will read it, so any value will do."


UNSET, DEAD = Absent.UNSET, Absent.DEAD
COLLECTIONS = (list, set, collections.deque)


class Place(abc.ABC):
    __slots__ = ("_key", "name")

    def __init__(self, holder: object, name: Hashable = None) -> None:
        self._key, self.name = (type(self), id(holder), name), name

    @property
    @abc.abstractmethod
    def holder(self) -> Any:
        """The object that has it."""

    @abc.abstractmethod
    def get(self) -> Any: ...
    @abc.abstractmethod
    def set(self, value: Any) -> None: ...

    def getter(self) -> Callable[[], Any]:
        """For a guard, which reads it in every call."""
        return self.get

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Place) and self._key == other._key


class _InContainer(Place):
    __slots__ = ("_container",)

    def __init__(self, container: Any, name: Hashable = None) -> None:
        super().__init__(container, name)
        self._container = container

    @property
    def holder(self) -> Any:
        return self._container


class Variable(_InContainer):
    """A local variable, or one of a closure."""

    __slots__ = ()

    def __init__(self, cell: types.CellType, name: str) -> None:
        super().__init__(cell)
        self.name = name

    def get(self) -> Any:
        try:
            return self._container.cell_contents
        except ValueError:
            return UNSET

    def set(self, value: Any) -> None:
        if value is UNSET:
            del self._container.cell_contents
        else:
            self._container.cell_contents = value

    def __str__(self) -> str:
        return str(self.name)


class Entry(_InContainer):
    """Of a dict, which may hold a module's globals."""

    __slots__ = ()

    def get(self) -> Any:
        return dict.get(self._container, self.name, UNSET)

    def getter(self) -> Callable[[], Any]:
        """It runs no Python code, since a model may have hundreds of weights in a dict."""
        return functools.partial(dict.get, self._container, self.name, UNSET)

    def set(self, value: Any) -> None:
        kind = collections.OrderedDict if isinstance(self.holder, collections.OrderedDict) else dict
        if value is UNSET:
            kind.pop(self._container, self.name, None)
        else:
            kind.__setitem__(self._container, self.name, value)

    def __str__(self) -> str:
        return str(self.name) if "__builtins__" in self._container else f"[{self.name!r}]"


class Items(_InContainer):
    """All of a list, a set or a deque, or the keys of a dict, as a tuple."""

    __slots__ = ()

    def get(self) -> Any:
        return tuple(self._container)

    def set(self, value: Any) -> None:
        self._container.clear()
        (self.holder.update if isinstance(self.holder, set) else self.holder.extend)(value)

    def __str__(self) -> str:
        return f"a {type(self._container).__name__}"


class _ReadOnly(_InContainer):
    __slots__ = ()

    def set(self, value: Any) -> None:
        raise AssertionError(f"Nothing stores to {self}.")


class Version(_ReadOnly):
    """Of a resident array. Each write makes a new one."""

    __slots__ = ()

    def get(self) -> Any:
        return f"after {writes_to(self._container)} writes"

    def __str__(self) -> str:
        return "a resident array"


class Pickled(_ReadOnly):
    """The state of a library's object. It is None for one that only names a file or the like."""

    __slots__ = ()

    def get(self) -> Any:
        try:
            return hashlib.sha256(pickle.dumps(self._container)).digest()
        except (pickle.PickleError, TypeError, AttributeError):
            return None

    def __str__(self) -> str:
        return f"a {type(self._container).__name__}"


class Lookup(_ReadOnly):
    """An item of a library's mapping, such as `os.environ`."""

    __slots__ = ()

    def get(self) -> Any:
        return self._container.get(self.name, UNSET)

    def __str__(self) -> str:
        return f"[{self.name!r}]"


class Element(_ReadOnly):
    """Of a list. It is only read, since a store to a list is one to its `Items`."""

    __slots__ = ()

    def get(self) -> Any:
        return self._container[self.name] if self.name < len(self._container) else UNSET  # type: ignore[operator]

    def __str__(self) -> str:
        return f"[{self.name}]"


class Whole(_ReadOnly):
    """A NumPy array from outside, whose elements may change."""

    __slots__ = ()

    def get(self) -> Any:
        return self._container

    def __str__(self) -> str:
        return "a captured array"


class Attribute(Place):
    """One that an object or a class has itself. It does not keep the object alive."""

    __slots__ = ("_reference", "_slot")
    name: str

    def __init__(self, holder: object, name: str) -> None:
        super().__init__(holder, name)
        self._reference: Callable[[], Any] = reference(holder)
        found = None if isinstance(holder, type) else class_attribute(type(holder), name)
        is_slot = inspect.ismemberdescriptor(found) or inspect.isgetsetdescriptor(found)
        self._slot = found if is_slot else None
        if not (is_slot or isinstance(holder, type)) and hasattr(holder, "__dict__"):
            self._key = Entry(vars(holder), name)._key  # which is the same place

    @property
    def holder(self) -> Any:
        return self._reference()

    def get(self) -> Any:
        try:
            holder = self._reference()
            return self._slot.__get__(holder) if self._slot else vars(holder).get(self.name, UNSET)
        except (AttributeError, TypeError):  # an empty slot, or an object that has gone
            return UNSET

    def set(self, value: Any) -> None:
        holder = self._reference()
        if not (self._slot or isinstance(holder, type)):
            Entry(vars(holder), self.name).set(value)
            return
        base: Any = type if isinstance(holder, type) else object
        if value is not UNSET:
            base.__setattr__(holder, self.name, value)
        elif self.get() is not UNSET:
            base.__delattr__(holder, self.name)

    def __str__(self) -> str:
        return f".{self.name}"


def attributes_of(instance: object) -> list[str]:
    slots = (x for each in type(instance).__mro__ for x in vars(each).values())
    names = [x.__name__ for x in slots if isinstance(x, types.MemberDescriptorType)]
    return [x for x in (*getattr(instance, "__dict__", ()), *names) if not x.startswith("__")]


def instance_of(kind: Any, attributes: Iterable[tuple[str, Any]]) -> Any:
    """Its own `__init__` may take anything, and so is not called."""
    made = kind.__new__(kind)
    for name, value in attributes:
        Attribute(made, name).set(value)
    return made


def class_attribute(kind: type, name: str) -> Any:
    return next((vars(each)[name] for each in kind.__mro__ if name in vars(each)), UNSET)
