"""Functions that make arrays. Only `asarray` and `from_dlpack` upload anything."""

import math
from typing import Any

import numpy as np

from opyard._array.layout_inference import with_layout
from opyard._array.namespace.dtypes import converted, result_type
from opyard._array.namespace.manipulation import broadcast_arrays
from opyard._array.namespace.module import Namespace
from opyard._array.namespace.tables import MAIN
from opyard._array.operands import first_array
from opyard._array.symbol import Symbol, as_array, as_variable, is_scalar, shape_of, spec_of, xp
from opyard._core.dlpack import imported
from opyard._core.dtypes import FLOAT64, PYTHON_NUMBERS, as_dtype, as_ndarray, kind_of
from opyard._core.errors import InvalidValue
from opyard._core.lengths import Length, Real, as_int, is_supposed, least, most

Device = str | None


@MAIN.method
def asarray(
    namespace: Namespace,
    obj: Any,
    /,
    *,
    dtype: Any = None,
    device: Device = None,
    copy: bool | None = None,
) -> Any:
    """An Array of `obj`. Anything but an Array of this client is copied."""
    if type(obj) in (Length, Real) and (dtype is None or kind_of(as_dtype(dtype)) in "fc"):
        obj = as_array(obj)
    if isinstance(obj, Symbol) and obj._backend.namespace == namespace:
        if spec_of(obj).weak:
            dtype, copy = dtype or spec_of(obj).dtype, True
        if copy is None and is_scalar(obj):
            copy = True  # as in NumPy, where the scalar stays one
        result = converted(obj, dtype, device, copy=copy)
        return result if result is obj else as_variable(with_layout(result, np.copy, (obj,), {}))
    if copy is False:
        raise InvalidValue("Data that is not on the server is copied, which copy=False forbids.")
    if isinstance(obj, list | tuple) and (first := first_array(obj)) is not None:
        device = device or first.device
        return xp.stack([asarray(namespace, each, dtype=dtype, device=device) for each in obj])
    host = as_ndarray(np.asarray(imported(obj), _optional(dtype)))
    return with_layout(namespace._put(host, device), np.copy, (host,), {})


def _optional(dtype: Any) -> Any:
    return None if dtype is None else as_dtype(dtype)


@MAIN.method
def from_dlpack(
    namespace: Namespace, x: Any, /, *, device: Device = None, copy: bool | None = None
) -> Any:
    """An Array of anything that has `__dlpack__`. Another library's memory is never shared."""
    if not isinstance(x, Symbol):
        if copy is False:
            raise BufferError("The server cannot share this memory, and copy=False forbids a copy.")
        x = x if isinstance(x, np.ndarray) else np.from_dlpack(x, device="cpu")
    return asarray(namespace, x, device=device, copy=copy)


def _is_attribute(fill_value: Any) -> bool:
    """A symbolic float is an input instead, so that its lengths are not fixed."""
    return type(fill_value) in PYTHON_NUMBERS and type(fill_value) is not Real


def _is_huge(number: Any) -> bool:
    """No call can carry such an integer, though a float dtype may hold it."""
    return type(number) is int and not -(2**63) <= number < 2**64


@MAIN.method
def full(
    namespace: Namespace, shape: Any, fill_value: Any, *, dtype: Any = None, device: Device = None
) -> Any:
    """An array of one value, which also gives the dtype if none is given."""
    if _is_attribute(fill_value) and not _is_huge(fill_value):
        return namespace._create("full", shape, fill_value, dtype, device=device)
    fill = asarray(namespace, fill_value, dtype=dtype, device=device)
    return as_variable(xp.copy(xp.broadcast_to(fill, shape)))


@MAIN.method
def zeros(namespace: Namespace, shape: Any, *, dtype: Any = None, device: Device = None) -> Any:
    """An array of zeros, float64 by default."""
    return namespace._create("zeros", shape, dtype, device=device)


@MAIN.method
def ones(namespace: Namespace, shape: Any, *, dtype: Any = None, device: Device = None) -> Any:
    """An array of ones, float64 by default."""
    return namespace._create("ones", shape, dtype, device=device)


@MAIN.method
def empty(namespace: Namespace, shape: Any, *, dtype: Any = None, device: Device = None) -> Any:
    """An array of zeros, since a server's memory may hold what others computed."""
    return zeros(namespace, shape, dtype=dtype, device=device)


def full_beside(x: Any, shape: Any, fill_value: Any, dtype: Any, device: Device = None) -> Any:
    """`full`, which takes from `x` whatever is None."""
    if shape is None and device is None and _is_attribute(fill_value):
        return as_variable(xp.full_like(x, fill_value, dtype=dtype))
    shape, dtype = x.shape if shape is None else shape, x.dtype if dtype is None else dtype
    return full(x.__array_namespace__(), shape, fill_value, dtype=dtype, device=device or x.device)


@MAIN.function
def full_like(x: Any, /, fill_value: Any, *, dtype: Any = None, device: Device = None) -> Any:
    """An array of one value, with the shape of `x`, and by default its dtype and device."""
    return full_beside(x, None, fill_value, dtype, device)


@MAIN.function
def zeros_like(x: Any, /, *, dtype: Any = None, device: Device = None) -> Any:
    """As `full_like`, with zeros."""
    return full_like(x, 0, dtype=dtype, device=device)


@MAIN.function
def ones_like(x: Any, /, *, dtype: Any = None, device: Device = None) -> Any:
    """As `full_like`, with ones."""
    return full_like(x, 1, dtype=dtype, device=device)


@MAIN.function
def empty_like(x: Any, /, *, dtype: Any = None, device: Device = None) -> Any:
    """As `zeros_like`."""
    return zeros_like(x, dtype=dtype, device=device)


@MAIN.method
def arange(
    namespace: Namespace,
    start: Any,
    /,
    stop: Any = None,
    step: Any = 1,
    *,
    dtype: Any = None,
    device: Device = None,
) -> Any:
    """From `start` up to `stop` in steps of `step`. Given one number, from 0 up to it."""
    if any(map(_is_huge, (start, stop, step))) and dtype and kind_of(as_dtype(dtype)) in "fc":
        first, end = (0, start) if stop is None else (start, stop)
        counts = arange(namespace, math.ceil((end - first) / step), dtype=FLOAT64, device=device)
        return xp.astype(counts * float(step) + float(first), dtype)
    return namespace._create("arange", start, stop, step, dtype, device=device)


@MAIN.method
def linspace(
    namespace: Namespace,
    start: Any,
    stop: Any,
    /,
    num: int,
    *,
    dtype: Any = None,
    device: Device = None,
    endpoint: bool = True,
) -> Any:
    """`num` evenly spaced numbers from `start` to `stop`, computed in double precision."""
    if as_int(num) < 0:
        raise InvalidValue(f"num must not be negative, and is {num}.")
    if shape_of(start) or shape_of(stop):
        raise InvalidValue("The start and the stop of linspace are numbers, or arrays of no axes.")
    wide, steps = result_type(start, stop, FLOAT64), most(num - bool(endpoint), 1)
    start, stop = (x.astype(wide) if hasattr(x, "astype") else x * 1.0 for x in (start, stop))
    counts = arange(namespace, num, dtype=wide, device=device)
    values = counts * ((stop - start) / steps) + start
    if endpoint and num > 1:
        values = xp.where(counts == steps, stop, values)  # which each shard can do for itself
    if dtype is not None and kind_of(as_dtype(dtype)) in "iu":
        values = xp.floor(values)
    return converted(values, dtype, None, copy=None)


def _columns_and_diagonal(
    namespace: Namespace, rows: int, columns: int, k: int, device: Device
) -> tuple[Any, Any]:
    """Each column's number, and for each row the column in which diagonal `k` crosses it."""
    if any(not is_supposed(n) and as_int(n) < 0 for n in (rows, columns)):
        raise InvalidValue(f"The shape {rows, columns} has a negative length.")
    k = least(most(as_int(k), -rows), columns)
    crossings = arange(namespace, k, k + rows, device=device)
    return arange(namespace, columns, device=device), xp.expand_dims(crossings, 1)


@MAIN.method
def eye(
    namespace: Namespace,
    n_rows: int,
    n_cols: int | None = None,
    /,
    *,
    k: int = 0,
    dtype: Any = None,
    device: Device = None,
) -> Any:
    """A matrix with ones on the diagonal `k`, and zeros elsewhere."""
    n_cols = n_rows if n_cols is None else n_cols
    columns, diagonal = _columns_and_diagonal(namespace, n_rows, n_cols, k, device)
    return xp.astype(columns == diagonal, FLOAT64 if dtype is None else dtype)


def _triangle(x: Any, k: int, keeps: str) -> Any:
    """As in NumPy, a vector stands for each row of a square matrix."""
    if not x.ndim:
        raise InvalidValue("A 0-d array has no triangles.")
    rows, columns = (x.shape * 2)[-2:]
    kept = xp[keeps](*_columns_and_diagonal(x.__array_namespace__(), rows, columns, k, x.device))
    return xp.where(kept, x, False)


@MAIN.function
def tril(x: Any, /, *, k: int = 0) -> Any:
    """Each matrix with zeros above its diagonal `k`."""
    return _triangle(x, k, "less_equal")


@MAIN.function
def triu(x: Any, /, *, k: int = 0) -> Any:
    """Each matrix with zeros below its diagonal `k`."""
    return _triangle(x, k, "greater_equal")


@MAIN.function
def meshgrid(*arrays: Any, indexing: str = "xy") -> tuple[Any, ...]:
    """A grid of coordinates for each vector. "xy" swaps the first two axes of those of "ij"."""
    if indexing not in ("xy", "ij"):
        raise InvalidValue(f"indexing is 'xy' or 'ij', not {indexing!r}.")
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    lines = (
        x.reshape([x.size if at == axis else 1 for at in range(len(axes))])
        for x, axis in zip(arrays, axes, strict=True)
    )
    return tuple(grid.copy() for grid in broadcast_arrays(*lines))
