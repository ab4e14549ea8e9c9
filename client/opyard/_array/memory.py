"""What `ndarray` tells and changes about its memory, as NumPy would have laid it out."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from opyard._array.layouts import untouched
from opyard._array.lenses import LENSES, Lens
from opyard._array.namespace.manipulation import shape_from
from opyard._array.operands import is_empty
from opyard._array.symbol import (
    RECORDING,
    Symbol,
    Tracer,
    View,
    as_variable,
    is_view,
    lineage,
    link,
    numpy_layout,
    spec_of,
    strided_ghost,
    value_of,
    xp,
)
from opyard._array.writes import writable_root
from opyard._core.dtypes import as_dtype, kind_of
from opyard._core.errors import InvalidValue
from opyard._core.lengths import fixed

_LOCKED = "This array is read-only, since its flag `writeable` was cleared."
_STATE = [name for name in Symbol.__slots__ if name != "__weakref__"]
_OF_THE_GHOST = ("c_contiguous", "f_contiguous", "contiguous", "fortran", "forc", "fnc", "aligned")
_LETTERS = {"C": "c_contiguous", "F": "f_contiguous", "W": "writeable", "O": "owndata"}
_RETYPED = Lens(
    lambda x, _, shape: x[...] if x.shape == shape else untouched(shape),
    lambda xp, base, new, *_: xp.bitcast(new, base.dtype),
)


class Flags:
    """As `ndarray.flags`."""

    __slots__ = ("_array",)

    def __init__(self, array: Symbol) -> None:
        self._array = array

    def __getattr__(self, name: str) -> bool:
        if name not in _OF_THE_GHOST:
            raise AttributeError(f"An opyard.Array has no flag {name!r}.")
        return bool(getattr(_exact_ghost(self._array).flags, name))

    def __getitem__(self, name: str) -> bool:
        return bool(getattr(self, _LETTERS.get(name, name.lower())))

    def __setitem__(self, name: str, value: bool) -> None:
        setattr(self, _LETTERS.get(name, name.lower()), value)

    @property
    def owndata(self) -> bool:
        return not is_view(self._array, exactly=True)

    @property
    def writeable(self) -> bool:
        try:
            writable_root(self._array)
        except InvalidValue:
            return False
        return not any(view.lens is LENSES["broadcast_to"] for view in lineage(self._array)[1])

    @writeable.setter
    def writeable(self, value: bool) -> None:
        if self._array._read_only in (None, _LOCKED):
            self._array._read_only = None if value else _LOCKED
        if value:
            writable_root(self._array)


def _exact_ghost(x: Symbol) -> Any:
    """A ghost has the hints of symbolic lengths, so these are fixed."""
    fixed([spec_of(each).shape for each in (lineage(x)[0], x)])
    return strided_ghost(x)


def strides_of(x: Any) -> tuple[int, ...]:
    return tuple(each * x.itemsize for each in _exact_ghost(x).strides)


def viewed_as(x: Any, dtype: Any) -> Any:
    if dtype is None or (dtype := as_dtype(dtype)) == x.dtype:
        return x[...]
    is_resized = dtype.itemsize != x.itemsize and x.ndim
    if is_resized and strided_ghost(x).strides[-1] != 1 and x.size > 0 and x.shape[-1] > 1:
        raise InvalidValue("For a dtype of another width, the last axis must be contiguous.")
    result = _retyped(x, dtype, ())
    link(result, View(x, _retyped, _RETYPED, (dtype, result.shape), {}, None))
    return result


def _retyped(x: Any, dtype: Any, _: Any) -> Any:
    return xp.bitcast(x, dtype)


def byteswapped(x: Any) -> Any:
    width = x.itemsize // (2 if kind_of(x.dtype) == "c" else 1)
    pieces = xp.bitcast(xp.reshape(x, x.size), np.uint8).reshape(-1, width)
    return xp.copy(xp.bitcast(pieces[:, ::-1].reshape(-1), x.dtype).reshape(x.shape))


def complex_of(real: Any, imag: Any, like: Any) -> Any:
    """`real + 1j * imag` would turn an infinite part into NaN."""
    parts = [xp.update_slice(like.real, each, ()) for each in (real, imag)]
    return xp.bitcast(xp.stack(parts, axis=-1), like.dtype)[..., 0]


def set_shape(x: Any, shape: Any) -> None:
    """`x` becomes a view of a new object that is what it was, and that its own views now follow."""
    _require_own(x)
    value_of(x), numpy_layout(x)  # so that neither is pending
    former = _become(object.__new__(type(x)), x)
    if not is_view(new := xp.reshape(former, shape), exactly=True):
        raise _NeedsACopy(f"The shape {shape} needs a copy here. Use reshape.")
    for each in _views_of(x):
        each._view = replace(each._view, base=former)
    _become(x, new)


def resize(x: Any, shape: Any) -> None:
    """As `ndarray.resize`, which fills with zeros."""
    if not _exact_ghost(x).flags.c_contiguous:
        raise InvalidValue("Only an array in C order can be resized in place. Use np.resize.")
    if is_empty((size := math.prod(shape := shape_from(shape))) - x.size):
        set_shape(x, shape)
        return
    _require_own(x)
    if is_view(x) or _views_of(x):
        raise InvalidValue("An array that is a view, or has one, cannot change its size.")
    kept = xp.reshape(x, x.size)[:size]
    _become(x, as_variable(xp.copy(xp.reshape(xp.pad(kept, (0, size - kept.size)), shape))))


def _require_own(x: Symbol) -> None:
    if isinstance(trace := RECORDING.get(), Tracer):
        trace.require_reshapable(x)


def _views_of(x: Symbol) -> list[Any]:
    views = list((x._family.views or {}).values())
    return [each for each in views if each._view is not None and each._view.base is x]


def _become(x: Any, source: Symbol) -> Any:
    for name in _STATE:
        setattr(x, name, getattr(source, name))
    if x._view is not None:
        link(x, x._view)
    return x


class _NeedsACopy(InvalidValue, AttributeError):
    """NumPy raises an `AttributeError`."""
