"""NumPy's functions that make arrays, and so have no array argument to dispatch on."""

import itertools
import math
from typing import Any

import numpy as np

from opyard._array.array import Array
from opyard._array.keys import has_spec
from opyard._array.number import converted, type_of
from opyard._array.symbol import as_variable, is_number, is_scalar, xp
from opyard._core.dtypes import FLOAT64, NAMES
from opyard._core.errors import InvalidValue
from opyard._core.lengths import most
from opyard._tracing.substitutes.table import Function, substitutes
from opyard._tracing.substitutes.values import (
    as_integer,
    as_length,
    as_number,
    as_shape,
    holds_traced,
    is_data,
    new_array,
    of_lengths,
    require,
    sample_of,
)

_SCALAR_TYPES = {x for x in np.sctypeDict.values() if np.dtype(x).name in NAMES}


def _ordered(array: Any, order: Any) -> Any:
    """For a new array."""
    np.empty(0).copy(order)  # which checks it
    is_fortran = order in ("F", "f") and has_spec(array)
    return as_variable(array.copy("F") if is_fortran else array)


def _is_an_array(x: Any) -> bool:
    """As opposed to a scalar, whose memory no array shares."""
    return isinstance(x, Array) and not is_number(x) and not (has_spec(x) and is_scalar(x))


@substitutes(np.array)
def array(
    _: Function,
    object: Any,
    dtype: Any = None,
    *,
    copy: bool | None = True,
    order: str | None = "K",
    subok: bool = False,
    ndmin: int = 0,
    device: Any = None,
    like: Any = None,
) -> Any:
    if not _is_an_array(object):
        result = _ordered(new_array(object, dtype), order)
    elif has_spec(object):
        dtype = object.dtype if dtype is None else dtype
        result = object.astype(dtype, order or "K", copy=bool(copy))
    else:
        result = new_array(object, dtype) if copy or dtype is not None else object
    if result is not object and copy is not None and not copy:
        raise InvalidValue("Unable to avoid a copy while making this array, as copy=False asks.")
    result = result if result is object else as_variable(result)
    if ndmin and result.ndim < ndmin:
        return result[(None,) * (ndmin - result.ndim)]
    return result


@substitutes(np.asarray, np.asanyarray)
def _asarray(_: Function, a: Any, dtype: Any = None, order: Any = None, **options: Any) -> Any:
    options.setdefault("copy", None)
    return array(_, a, dtype, order=order, **options)


@substitutes(np.ascontiguousarray, np.asfortranarray)
def _contiguous(original: Function, a: Any, dtype: Any = None, *, like: Any = None) -> Any:
    result = _asarray(original, a, dtype, "F" if original is np.asfortranarray else "C")
    return result[None] if has_spec(result) and not result.ndim else result


@substitutes(np.asarray_chkfinite)
def _finite(_: Function, a: Any, dtype: Any = None, order: Any = None) -> Any:
    result = _asarray(_, a, dtype, order)
    require(xp.isfinite(result), ValueError("array must not contain infs or NaNs"))
    return result


@substitutes(np.require)
def _required(_: Function, a: Any, dtype: Any = None, requirements: Any = None) -> Any:
    flags = {each[0].upper() for each in requirements or ()}
    result = _asarray(_, a, dtype, "F" if "F" in flags else "C" if "C" in flags else None)
    lacks_one = ("O" in flags and result._view) or ("W" in flags and result._read_only)
    return as_variable(result.copy("K")) if lacks_one else result


@substitutes(*_SCALAR_TYPES)
def _scalar(original: Function, value: Any, /) -> Any:
    if _is_an_array(value) and has_spec(value) and value.ndim:
        return _asarray(original, value, original)
    return new_array(value, original)


@substitutes(np.fromiter, when=lambda _: True)
def _fromiter(original: Function, iter: Any, dtype: Any, count: Any = -1, **options: Any) -> Any:
    if isinstance(iter, Array):
        items: Any = iter if count < 0 else iter[:count]
    elif type(iter) in (range, np.ndarray):
        return original(iter, dtype, count, **options)
    elif not holds_traced(items := list(itertools.islice(iter, None if count < 0 else count))):
        return original(items, dtype, count, **options)
    result = as_variable(new_array(items, dtype))
    require((result.shape[0] >= count) | (count < 0), ValueError("iterator too short"))
    return result


@substitutes(np.zeros, np.ones)
def _filled(original: Function, shape: Any, dtype: Any = None, order: str = "C", **_: Any) -> Any:
    fill = xp.ones if original is np.ones else xp.zeros
    return _ordered(fill(as_shape(shape), np.dtype(dtype)), order)


@substitutes(np.full)
def _full(
    _: Function, shape: Any, fill_value: Any, dtype: Any = None, order: str = "C", **__: Any
) -> Any:
    if not holds_traced([fill_value]):
        fill_value = np.full(np.shape(fill_value), fill_value, dtype)
        if not fill_value.ndim:
            return _ordered(xp.full(as_shape(shape), fill_value.item(), fill_value.dtype), order)
    return _ordered(xp.copy(xp.broadcast_to(new_array(fill_value, dtype), as_shape(shape))), order)


def _diagonals(rows: Any, columns: Any, k: Any) -> tuple[Any, Any]:
    """Each column's number, and for each row the column in which diagonal `k` crosses it."""
    rows = as_length(rows)
    columns = rows if columns is None else as_length(columns)
    return xp.arange(columns), xp.arange(rows)[:, None] + as_integer(k)


@substitutes(np.eye)
def _eye(
    _: Function,
    N: Any,
    M: Any = None,
    k: Any = 0,
    dtype: Any = float,
    order: str = "C",
    **__: Any,
) -> Any:
    for length in (N, N if M is None else M):
        require(as_integer(length) >= 0, ValueError("negative dimensions are not allowed"))
    return _ordered(xp.astype(xp.equal(*_diagonals(N, M, k)), np.dtype(dtype)), order)


@substitutes(np.identity)
def _identity(_: Function, n: Any, dtype: Any = None, **__: Any) -> Any:
    return _eye(_, n, dtype=dtype)


@substitutes(np.tri)
def _tri(_: Function, N: Any, M: Any = None, k: Any = 0, dtype: Any = float, **__: Any) -> Any:
    return as_variable(xp.astype(xp.less_equal(*_diagonals(N, M, k)), np.dtype(dtype)))


@substitutes(np.diag_indices)
def _diag_indices(_: Function, n: Any, ndim: int = 2) -> Any:
    return (arange(np.arange, n),) * ndim


def count_of(start: Any, stop: Any, step: Any) -> Any:
    """Of the steps from `start` that stay before `stop`."""
    ratio = (as_number_or_length(stop) - as_number_or_length(start)) / as_number_or_length(step)
    if is_data(ratio):
        return as_length(xp.maximum(math.ceil(ratio), 0))
    return most(of_lengths(math.ceil, ratio), 0)


def as_number_or_length(x: Any) -> Any:
    return as_number(x) if isinstance(x, Array | np.generic | np.ndarray) else x


@substitutes(np.arange)
def arange(
    _: Function, start: Any = 0, stop: Any = None, step: Any = None, dtype: Any = None, **__: Any
) -> Any:
    start, stop = (0, start) if stop is None else (start, stop)
    given = (start, stop, 1 if step is None else step)
    start, stop, step = bounds = list(map(as_number_or_length, given))
    require(step != 0, ZeroDivisionError("division by zero"))
    if not any(type_of(each) is float for each in bounds):
        return as_variable(xp.arange(*bounds, dtype))
    if dtype is None:
        samples = (np.asarray(sample_of(each)).dtype for each in given)
        dtype = np.result_type(np.intp, *samples)
    # As in NumPy, the first two, once they have the dtype, fix all the rest.
    first, second = (new_array(each, dtype) for each in (start, start + step))
    counts = xp.arange(count_of(*bounds))
    values = first + xp.astype(counts, dtype) * (second - first)
    return as_variable(xp.where(counts == 1, second, values))


@substitutes(np.linspace, np.logspace, np.geomspace)
def _spaced(
    original: Function, start: Any, stop: Any, num: Any = 50, *args: Any, **kwargs: Any
) -> Any:
    """With a traced start, NumPy dispatches to ours."""
    ends = (converted("item", x) if is_number(x) else new_array(x) for x in (start, stop))
    return original(*ends, as_length(num), *args, **kwargs)


@substitutes(np.fft.fftfreq, np.fft.rfftfreq)
def _frequencies(original: Function, n: Any, d: Any = 1.0, device: Any = None) -> Any:
    unit, n = 1.0 / (as_integer(n) * d), as_length(n)
    if original is np.fft.rfftfreq:
        return as_variable(xp.arange(n // 2 + 1) * unit)
    cycles = xp.arange(n)
    return as_variable(xp.where(2 * cycles < n, cycles, cycles - n) * unit)


_WINDOWS: dict[Any, Function] = {
    np.hanning: lambda t: 0.5 + 0.5 * xp.cos(math.pi * t),
    np.hamming: lambda t: 0.54 + 0.46 * xp.cos(math.pi * t),
    np.blackman: lambda t: 0.42 + 0.5 * xp.cos(math.pi * t) + 0.08 * xp.cos(math.tau * t),
    np.bartlett: lambda t: 1 - abs(t),
}
"""Of a position from -1 to 1."""


@substitutes(*_WINDOWS)
def _window(original: Function, M: Any) -> Any:
    last = as_integer(M) - 1
    positions = xp.astype(2 * xp.arange(last + 1) - last, FLOAT64) / last
    return as_variable(xp.where(xp.equal(last, 0), 1.0, _WINDOWS[original](positions)))
