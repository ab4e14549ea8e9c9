"""The state behind an `Array`, the views that link it to others, and the backends that it calls."""

import abc
import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from opyard._array.ghosts import Ghost, ghost_array
from opyard._array.layouts import Layout, PendingLayout, layout_of
from opyard._array.lenses import LENSES, ONE_WAY, Lens
from opyard._core.dlpack import imported
from opyard._core.dtypes import PYTHON_NUMBERS, NDArray, Promotable
from opyard._core.errors import InvalidType
from opyard._core.lengths import Length, Real, fixed, is_supposed
from opyard._core.locks import Locks
from opyard._core.sbp import Sharding
from opyard._core.spec import Shape, Spec, promotable
from opyard._core.wire.literals import as_literal


class Backend(Protocol):
    """What an `Array` talks to: a connection, a trace, or the server's program builder."""

    @property
    def namespace(self) -> Any:
        """The Array API namespace of its arrays."""

    def emit(self, op: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Call an op, and give its output or a tuple of them."""

    def infer(self, value: Any) -> Spec: ...

    def assign(self, root: "Symbol", new: "Symbol") -> None:
        """Give an array that is no view the value of `new`."""


# These two are base classes, since a check against a protocol takes as long as a small call.
class Tracer(abc.ABC):
    """What the backend of a client's function can do besides."""

    has_specs: bool
    """False in the body of an op, which is traced once for any shape and dtype."""

    @property
    @abc.abstractmethod
    def is_in_region(self) -> bool:
        """Whether it is tracing the body of a loop or a branch."""

    @abc.abstractmethod
    def require_reshapable(self, array: "Symbol") -> None:
        """Raise unless its `shape` can be assigned to here."""

    @abc.abstractmethod
    def note_download(self, root: "Symbol") -> None:
        """The function reads a resident array into Python, which later calls will not do."""

    @abc.abstractmethod
    def is_range(self, value: Any) -> bool:
        """Whether it is known to count up from 0 in ones."""

    @abc.abstractmethod
    def is_mask(self, value: Any) -> bool:
        """Whether it is known to be of bools, even with no specs."""

    @abc.abstractmethod
    def number(
        self,
        function: str,
        operands: Sequence[Any],
        attributes: Mapping[str, Any],
        python_type: type | None,
        failures: Sequence[type[Exception]],
    ) -> Any:
        """Call one of the server's functions for Python's arithmetic, and give its value."""

    @abc.abstractmethod
    def require(self, flag: Any, error: Exception) -> None:
        """If a call gets here and the flag is false, it raises a copy of `error`."""

    @abc.abstractmethod
    def note_retaken(self, view: "Symbol") -> None:
        """It is about to be taken again, maybe in a loop outside which that value is no use."""


class Stored(abc.ABC):
    """The value of an array that has data, as opposed to one that is being traced."""

    id: str
    device: str
    sharding: Sharding | None
    is_released = False
    """The view that has it must be taken again before it is read."""

    @abc.abstractmethod
    def download(self) -> NDArray: ...
    @abc.abstractmethod
    def wait(self) -> None: ...
    @abc.abstractmethod
    def shared_id(self) -> str:
        """Its id, for others to use."""

    @abc.abstractmethod
    def moved(self, device: str) -> Any: ...
    @abc.abstractmethod
    def resharded(self, sbp: str, placement: Sequence[int] | None) -> Any: ...
    @abc.abstractmethod
    def free(self) -> None: ...
    @abc.abstractmethod
    def note_view(self, view: "Symbol") -> None:
        """`view` has just been taken from this array."""

    @abc.abstractmethod
    def released(self, shape: Shape | None = None) -> "Stored":
        """One that describes the same array, or a view of this shape, but keeps nothing there."""

    @abc.abstractmethod
    def update(self, op: str, shape: Shape, args: Sequence[Any]) -> None:
        """Give the array the elements of `op(array.reshape(shape), *args)`, in one call."""


RECORDING: ContextVar[Backend | None] = ContextVar("recording", default=None)
"""The backend that is tracing in this thread. It takes every call, whatever the arguments."""

CLOCK = itertools.count()
"""Tells the arrays that a loop's step has made from those that were there before it."""

_AS_VIEWED = Layout(())
"""The layout of a view that may be out of C order. It follows from its base's."""


@dataclass(frozen=True, slots=True)
class View:
    base: "Symbol"
    take: Callable[..., Any]
    lens: Lens
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    output: int | None
    is_open: bool = False
    """Data decides one of its attributes."""

    def of(self, call: Callable[..., Any], base: Any) -> Any:
        result = call(base, *self.args, **self.kwargs)
        return result if self.output is None else result[self.output]


@dataclass(slots=True)
class Family:
    """What a base and all its views share."""

    turns: Locks
    writes: int = 0
    copied_row: tuple[tuple[int, int, int], "Symbol"] | None = None
    """After `x[i] = x[j]`: the count of writes, `i` and `j`; and what `x[i]` was."""
    resident_views: "weakref.WeakValueDictionary[int, Symbol] | None" = None
    """By `id`: those that have been taken on the server since the last write."""
    views: "weakref.WeakValueDictionary[int, Symbol] | None" = None
    """By `id`: all of them."""
    guessed: tuple[Any, ...] = ()
    """Lengths whose hints decided whether a reshape is a view. That matters only to a write, which
    therefore fixes them."""

    def note_view(self, view: "Symbol") -> None:
        if not isinstance(view._value, Stored):
            return
        if self.resident_views is None:
            self.resident_views = weakref.WeakValueDictionary()
        self.resident_views[id(view)] = view

    def note_guessed(self, lengths: Sequence[Any]) -> None:
        self.guessed = tuple({id(n): n for n in (*self.guessed, *lengths)}.values())
        if self.writes:
            fixed(self.guessed)


class Symbol:
    __slots__ = (
        "__weakref__",
        "_backend",
        "_born",
        "_family",
        "_is_variable",
        "_layout",
        "_read_only",
        "_seen",
        "_value",
        "_view",
    )
    _is_number = False
    _takes_lengths = True
    _locks = Locks

    def __init__(
        self,
        backend: Backend,
        value: Any,
        *,
        read_only: str | None = None,
        is_variable: bool = False,
    ) -> None:
        """A variable is an array even if it has no axes, where a result would be a scalar."""
        self._is_variable = is_variable
        self._backend = backend
        self._value = value
        self._read_only = read_only
        self._view: View | None = None
        self._layout: Layout | PendingLayout | None = None
        self._family = Family(self._locks())
        self._seen = 0
        self._born = next(CLOCK)


def as_array(value: Any) -> Any:
    """Like `np.asarray`, but an `Array` stays as it is."""
    if type(value) in (Length, Real) and RECORDING.get():
        return xp.copy(value)
    if is_traced_list(value):
        return stacked(value)
    if not isinstance(value, Symbol):
        return np.asarray(imported(value))
    return xp.copy(value) if value._is_number else value


def holds(values: Iterable[Any], kinds: type | tuple[type, ...]) -> bool:
    """Whether one of them is of these kinds, or anything in their lists, tuples and slices is."""
    types = set(map(type, values))
    if any(issubclass(each, kinds) for each in types):
        return True
    if not any(issubclass(each, list | tuple | slice) for each in types):
        return False
    inner = ((x.start, x.stop, x.step) if type(x) is slice else x for x in values)
    return any(holds(each, kinds) for each in inner if isinstance(each, list | tuple))


def is_traced_list(value: Any) -> bool:
    """In a trace, a list that holds arrays or traced numbers, which NumPy cannot convert."""
    is_list = isinstance(value, list | tuple) and isinstance(RECORDING.get(), Tracer)
    return is_list and holds(value, Symbol)


def stacked(value: Any) -> Any:
    """In a trace, what `np.array` makes of a number, an array, or lists of those."""
    if isinstance(value, list | tuple) and holds(value, (Symbol, Length, Real)):
        return xp.stack(
            [x if isinstance(x, Symbol) and not x._is_number else stacked(x) for x in value]
        )
    return xp.copy(value)


def is_number(value: Any) -> bool:
    """A Python number, or what stands for one in a trace."""
    return type(value) in PYTHON_NUMBERS or (isinstance(value, Symbol) and value._is_number)


def shape_of(value: Any) -> Shape:
    """As `np.shape`, which would fix a symbolic number."""
    return () if type(value) in PYTHON_NUMBERS else np.shape(value)


def is_scalar(symbol: Symbol) -> bool:
    """Where we have a result of no axes, NumPy has a scalar."""
    is_result = not symbol._is_variable and symbol._read_only is None
    return is_result and spec_of(symbol).ndim == 0 and not is_view(symbol)


def value_of(symbol: Symbol) -> Any:
    """The backend's handle for what `symbol` holds now."""
    if symbol._view is None:
        return symbol._value
    # Another thread's write may release a view at any moment.
    while _is_stale(symbol, value := symbol._value) and (views := aliasing_views(symbol)):
        for each, view in views:
            if _is_stale(each, each._value):
                writes = each._family.writes
                with _at_home(each):
                    value = each._value = value_of(view.of(view.take, view.base))
                each._seen = writes
                each._family.note_view(each)
                if each is symbol:
                    return value
    return value


def _is_stale(view: Symbol, value: Any) -> bool:
    return view._seen != view._family.writes or getattr(value, "is_released", False)


def _at_home(symbol: Symbol) -> contextlib.AbstractContextManager[None]:
    """A view of a resident array stays resident, even while a function is traced."""
    if (backend := RECORDING.get()) is not symbol._backend:
        return recording(None)
    if isinstance(backend, Tracer):
        backend.note_retaken(symbol)
    return recording(backend)


@contextlib.contextmanager
def recording(backend: Backend | None) -> Iterator[None]:
    token = RECORDING.set(backend)
    try:
        yield
    finally:
        RECORDING.reset(token)


def spec_of(symbol: Symbol) -> Spec:
    return symbol._backend.infer(symbol._value)


def promotable_of(operand: Any) -> Promotable:
    """How an Array, a NumPy array, a dtype or a Python number takes part in promotion."""
    if isinstance(operand, Symbol):
        return promotable(spec_of(operand))
    if type(operand) in (int, float, complex, Length, Real):
        return operand.__class__  # type: ignore[no-any-return]
    operand = imported(operand)
    return np.result_type(np.asarray(operand) if isinstance(operand, list | tuple) else operand)


def detached(symbol: Symbol, name: str) -> Any:
    """For a view that follows its base, but has no way back. A write raises, and is not lost."""
    symbol._read_only = f"A write to {name} would not reach its opyard.Array. Copy it first."
    return symbol


def following(name: str, take: Callable[..., Any], base: Any, *args: Any) -> Any:
    """`take(base, *args)`, where NumPy gives a view and we compute a copy, anew after a write."""
    result = take(base, *args)
    if isinstance(base, Symbol):
        again = functools.partial(following, name, take)
        link(result, View(base, again, ONE_WAY, args, {}, None))
    return detached(result, name)


def as_variable(symbol: Symbol) -> Any:
    """For a new array that `+=` must change even if it has no axes."""
    symbol._is_variable = True
    return symbol


def copied_from(source: Any, copy: Symbol) -> Any:
    """With no axes, the copy of an array is an array, and that of a scalar is a scalar."""
    is_variable = isinstance(source, Symbol) and source._is_variable
    return as_variable(copy) if is_variable else copy


def is_view(symbol: Symbol, *, exactly: bool = False) -> bool:
    """With `exactly`, the answer holds for every call that the trace serves."""
    views = aliasing_views(symbol)
    fixed(symbol._family.guessed * exactly)
    return bool(views)


def with_lens(symbol: Symbol, lens: Lens) -> Symbol:
    """For a function that copies in other cases than the op that it is spelled with."""
    if symbol._view is not None:
        symbol._view = replace(symbol._view, lens=lens)
        _let_go_if_copied(symbol)
    return symbol


def lineage(symbol: Symbol) -> tuple[Symbol, list[View]]:
    """The array that a write to `symbol` ends in, and the views that lead from there."""
    views = [view for _, view in aliasing_views(symbol)]
    return views[0].base if views else symbol, views


def aliasing_views(symbol: Symbol) -> list[tuple[Symbol, View]]:
    """The views from the base down to `symbol`, cut wherever NumPy would have made a copy."""
    return _traced_back(symbol)[0]


def _traced_back(symbol: Symbol) -> tuple[list[tuple[Symbol, View]], NDArray | None]:
    """NumPy itself decides, by taking the same views of a ghost. The last of those is given too."""
    chain: list[tuple[Symbol, View]] = []
    while symbol._view is not None:
        chain.append((symbol, symbol._view))
        symbol = symbol._view.base
    ghost: Ghost | None = None
    views: list[tuple[Symbol, View]] = []
    for each, view in reversed(chain):
        if view.lens is ONE_WAY:
            views.append((each, view))
            ghost = None
            continue
        ghost = ghost or Ghost(spec_of(view.base).shape, _own_layout(view.base))
        if ghost.is_open or view.is_open:
            ghost.take_open(view.lens, view.args, view.kwargs, spec_of(each).shape)
        else:
            ghost.take(view.lens, view.args, view.kwargs, view.output)
        if ghost.guessed:
            each._family.note_guessed(ghost.guessed)
        if ghost.array is None:
            each._view, each._layout, views, ghost = None, None, [], None
        else:
            views.append((each, view))
    return views, ghost.array if ghost else None


def ghost_of(symbol: Symbol) -> NDArray:
    """An array with the order that NumPy would give `symbol`. Its pages are never touched."""
    if symbol._layout is _AS_VIEWED:
        return strided_ghost(symbol)
    return ghost_array(spec_of(symbol).shape, _own_layout(symbol))


def strided_ghost(symbol: Symbol) -> NDArray:
    """One that also has the gaps of a slice."""
    found = _traced_back(symbol)[1]
    return ghost_array(spec_of(symbol).shape, _own_layout(symbol)) if found is None else found


def numpy_layout(symbol: Symbol) -> Layout | None:
    if symbol._layout is None:
        return None
    return layout_of(ghost_of(symbol)) if symbol._layout is _AS_VIEWED else _own_layout(symbol)


def _own_layout(symbol: Symbol) -> Layout | None:
    if isinstance(symbol._layout, PendingLayout):
        symbol._layout.resolve()
    assert not isinstance(symbol._layout, PendingLayout)
    return None if symbol._layout is _AS_VIEWED else symbol._layout


def retaken(views: Sequence[View], base: Any) -> Any:
    """The same view of another array."""
    for view in views:
        base = view.of(view.take, base)
    return base


def apply(op: str, /, *args: Any, **kwargs: Any) -> Any:
    backend = RECORDING.get() or _backend_among([*args, *kwargs.values()])
    if backend is None:
        raise InvalidType(f"{op} needs an opyard.Array among its arguments.")
    return apply_on(backend, op, args, kwargs)


def apply_on(backend: Backend, op: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    result = backend.emit(op, args, kwargs)
    if op in LENSES and isinstance(base := args[0] if args else kwargs["x"], Symbol):
        traced: list[Any] = []
        given = as_they_are_now(args[1:], traced)
        named = {key: as_they_are_now(x, traced) for key, x in kwargs.items() if key != "x"}
        for index, each in enumerate(result) if isinstance(result, tuple) else [(None, result)]:
            link(each, View(base, xp[op], LENSES[op], given, named, index, bool(traced)))
    return result


def as_they_are_now(given: Any, traced: list[Any]) -> Any:
    """A view is taken again later, by when a traced integer among its attributes may have been
    written to. Those, and the lengths that depend on data, are added to `traced`."""
    if type(given) is slice:
        return slice(*as_they_are_now((given.start, given.stop, given.step), traced))
    if type(given) in (tuple, list):
        return type(given)([x if type(x) is int else as_they_are_now(x, traced) for x in given])
    if not isinstance(given, Symbol):
        traced += [given] * is_supposed(given)
        return given
    if isinstance(given._value, Stored):
        return as_literal(given)
    traced.append(given)
    return Symbol(given._backend, value_of(given))


def link(symbol: Symbol, view: View) -> None:
    """Record how `symbol` was just taken from its base, so that each sees the other's writes."""
    symbol._view, symbol._family = view, view.base._family
    symbol._seen = symbol._family.writes
    if symbol._family.views is None:
        symbol._family.views = weakref.WeakValueDictionary()
    symbol._family.views[id(symbol)] = symbol
    if isinstance(view.base._value, Stored):
        view.base._value.note_view(symbol)
        symbol._family.note_view(symbol)
    symbol._layout = _AS_VIEWED if view.lens.reorders or view.base._layout is not None else None
    if view.lens is LENSES["reshape"]:
        _let_go_if_copied(symbol)


def _let_go_if_copied(symbol: Symbol) -> None:
    """A resident copy must not keep its source on the server. No reshape in C order is one."""
    view = symbol._view
    if view and (view.base._view or view.base._layout) and isinstance(symbol._value, Stored):
        aliasing_views(symbol)


def _backend_among(values: Sequence[Any]) -> Backend | None:
    for value in values:
        if isinstance(value, Symbol):
            return value._backend
        if isinstance(value, list | tuple) and (backend := _backend_among(value)):
            return backend
    return None


class _Ops:
    """Every op by name, as in `xp.exp(x)`, for code that works on any backend's arrays."""

    def __getitem__(self, name: str) -> Callable[..., Any]:
        return functools.partial(apply, name)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return self[name]


xp = _Ops()
