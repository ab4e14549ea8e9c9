"""NumPy's functions, spelled with ops. Each has NumPy's name and NumPy's parameters."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from opyard._array.symbol import Symbol, as_array, spec_of, xp
from opyard._dtypes import FLOAT64, as_dtype, kind_of, result_type, widened
from opyard._errors import NUMPY_ERRORS, InvalidType, InvalidValue, from_numpy
from opyard._spec import promotable

F = TypeVar("F", bound=Callable[..., Any])

_FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {}


def call_function(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    name = f"{function.__module__}.{function.__name__}"
    if function not in _FUNCTIONS:
        raise InvalidType(f"{name} is not supported on an opyard.Array.")
    try:
        return _FUNCTIONS[function](*args, **kwargs)
    except NUMPY_ERRORS as error:
        try:
            inspect.signature(_FUNCTIONS[function]).bind(*args, **kwargs)
        except TypeError as unbound:
            raise InvalidType(f"{name} on an opyard.Array: {unbound}.") from None
        raise from_numpy(error) from None


def _implements(*functions: Callable[..., Any]) -> Callable[[F], F]:
    def register(implementation: F) -> F:
        _FUNCTIONS.update(dict.fromkeys(functions, implementation))
        return implementation

    return register


def _only_defaults(name: str, **given: tuple[Any, Any]) -> None:
    for parameter, (value, default) in given.items():
        if value is not default and not (isinstance(value, str) and value == default):
            raise InvalidType(f"{name}({parameter}=...) is not supported on an opyard.Array.")


# Reductions


def _accumulating(
    op: str, a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False
) -> Any:
    _only_defaults(op, out=(out, None))
    return xp[op](a, axis=axis, dtype=dtype, keepdims=keepdims)


def _selecting(op: str, a: Any, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
    _only_defaults(op, out=(out, None))
    return xp[op](a, axis=axis, keepdims=keepdims)


def _statistic(op: str, a: Any, dtype: Any, out: Any, **attributes: Any) -> Any:
    _only_defaults(op, out=(out, None))
    if dtype is None:
        return xp[op](a, **attributes)
    wide = result_type(a.dtype, widened(as_dtype(dtype)))
    return xp.astype(xp[op](xp.astype(a, wide), **attributes), dtype)


@_implements(np.mean)
def _mean(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False
) -> Any:
    return _statistic("mean", a, dtype, out, axis=axis, keepdims=keepdims)


def _spread(
    op: str,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    correction: float = 0,
) -> Any:
    return _statistic(
        op, a, dtype, out, axis=axis, correction=ddof or correction, keepdims=keepdims
    )


for _shared, _ops in (
    (_accumulating, "sum prod"),
    (_selecting, "max min argmax argmin any all"),
    (_spread, "var std"),
):
    _FUNCTIONS.update({getattr(np, op): functools.partial(_shared, op) for op in _ops.split()})
_FUNCTIONS[np.amax], _FUNCTIONS[np.amin] = _FUNCTIONS[np.max], _FUNCTIONS[np.min]


@_implements(np.count_nonzero)
def _count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return xp.sum(a != 0, axis=axis, keepdims=keepdims)


@_implements(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    size = abs(x if kind_of(x.dtype) in "fc" else xp.astype(x, FLOAT64))
    wide, over = xp.astype(size, widened(size.dtype)), {"axis": axis, "keepdims": keepdims}
    of_vectors = (x.ndim if axis is None else np.size(axis)) == 1
    if ord is None or ord == (2 if of_vectors else "fro"):
        norm = xp.sqrt(xp.sum(wide * wide, **over))
    elif not of_vectors or isinstance(ord, str):
        raise InvalidType(f"numpy.linalg.norm(ord={ord!r}) is not supported for these axes.")
    elif math.isinf(ord):
        norm = (xp.max if ord > 0 else xp.min)(wide, **over)
    else:
        norm = xp.sum(wide ** float(ord), **over) ** (1 / ord) if ord else xp.sum(wide != 0, **over)
    return xp.astype(norm, size.dtype)


# Elementwise


@_implements(np.where)
def _where(condition: Any, x: Any, y: Any, /) -> Any:
    return xp.where(condition, x, y)


@_implements(np.clip)
def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    return xp.clip(a, min if a_min is None else a_min, max if a_max is None else a_max)


@_implements(np.round, np.around)
def _round(a: Any, decimals: int = 0) -> Any:
    if decimals == 0 or (decimals > 0 and kind_of(a.dtype) in "iu"):
        return xp.round(a)
    scale = 10.0 ** abs(decimals)
    if decimals > 0:
        return xp.round(a * scale) / scale
    return xp.astype(xp.round(a / scale) * scale, a.dtype)


@_implements(np.isclose)
def _isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    b = (b if isinstance(b, int | float | complex) else as_array(b)) * 1.0
    close = ((abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b)) | (a == b)
    return close | (np.isnan(a) & np.isnan(b)) if equal_nan else close


@_implements(np.allclose)
def _allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    return xp.all(_isclose(a, b, rtol, atol, equal_nan))


@_implements(np.astype)
def _astype(x: Any, dtype: Any, /, *, copy: bool = True) -> Any:
    return x if not copy and x.dtype == as_dtype(dtype) else xp.astype(x, dtype)


# Shapes


@_implements(np.reshape)
def _reshape(a: Any, /, shape: Any, order: str = "C") -> Any:
    _only_defaults("reshape", order=(order, "C"))
    return xp.reshape(a, shape)


@_implements(np.swapaxes)
def _swapaxes(a: Any, axis1: int, axis2: int) -> Any:
    if {axis1, axis2} == {-1, -2}:
        return xp.matrix_transpose(a)
    axes = list(range(a.ndim))
    first, second = normalize_axis_index(axis1, a.ndim), normalize_axis_index(axis2, a.ndim)
    axes[first], axes[second] = second, first
    return xp.permute_dims(a, axes)


@_implements(np.moveaxis)
def _moveaxis(a: Any, source: Any, destination: Any) -> Any:
    sources, places = (normalize_axis_tuple(axes, a.ndim) for axes in (source, destination))
    moved = dict(zip(places, sources, strict=True))
    others = (axis for axis in range(a.ndim) if axis not in sources)
    return xp.permute_dims(a, [moved[at] if at in moved else next(others) for at in range(a.ndim)])


@_implements(np.flip)
def _flip(m: Any, axis: Any = None) -> Any:
    axes = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if each in axes else 1) for each in range(m.ndim))]


def _at_least(ndim: int, a: Any) -> Any:
    a = as_array(a)
    return a if a.ndim >= ndim else a.reshape((1,) * (ndim - a.ndim) + a.shape)


@_implements(np.concatenate)
def _concatenate(arrays: Any, /, axis: int | None = 0) -> Any:
    if axis is None:
        return xp.concat([np.ravel(each) for each in arrays])
    return xp.concat(list(arrays), axis=axis)


@_implements(np.hstack)
def _hstack(tup: Any) -> Any:
    arrays = [_at_least(1, each) for each in tup]
    return xp.concat(arrays, axis=0 if arrays[0].ndim == 1 else 1)


@_implements(np.array_split)
def _array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> Any:
    cuts = indices_or_sections
    if np.ndim(cuts) == 0:
        pieces = np.array_split(np.empty((ary.shape[axis], 0)), cuts)
        cuts = np.cumsum([len(piece) for piece in pieces])[:-1]
    return list(xp.split(ary, cuts, axis=axis))


@_implements(np.tile)
def _tile(A: Any, reps: Any) -> Any:
    counts = np.atleast_1d(reps).tolist()
    a = _at_least(len(counts), A)
    pairs = list(zip([1] * (a.ndim - len(counts)) + counts, a.shape, strict=True))
    spaced = a.reshape([n for _, length in pairs for n in (1, length)])
    tiled = xp.copy(xp.broadcast_to(spaced, [n for pair in pairs for n in pair]))
    return tiled.reshape([count * length for count, length in pairs])


@_implements(np.repeat)
def _repeat(a: Any, repeats: Any, axis: int | None = None) -> Any:
    length = a.size if axis is None else a.shape[normalize_axis_index(axis, a.ndim)]
    return xp.take(a, np.repeat(np.arange(length), repeats), axis=axis)


@_implements(np.roll)
def _roll(a: Any, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return _roll(a.ravel(), shift, 0).reshape(a.shape)
    for by, along in np.broadcast(shift, axis):
        length = a.shape[normalize_axis_index(along, a.ndim)]
        a = xp.concat(xp.split(a, [-by % max(length, 1)], axis=along)[::-1], axis=along)
    return a


@_implements(np.diff)
def _diff(a: Any, n: int = 1, axis: int = -1) -> Any:
    before = (slice(None),) * normalize_axis_index(axis, a.ndim)
    differ = xp.not_equal if kind_of(a.dtype) == "b" else xp.subtract
    for _ in range(n):
        a = differ(a[(*before, slice(1, None))], a[(*before, slice(-1))])
    return a


@_implements(np.tril)
def _tril(m: Any, k: int = 0) -> Any:
    return xp.where(np.tri(m.shape[-2], m.shape[-1], k=k, dtype=bool), m, np.zeros((), m.dtype))


@_implements(np.triu)
def _triu(m: Any, k: int = 0) -> Any:
    return xp.where(np.tri(m.shape[-2], m.shape[-1], k=k - 1, dtype=bool), np.zeros((), m.dtype), m)


# Ordering


def _ordering(op: str, a: Any, axis: int | None = -1, kind: Any = None, stable: Any = None) -> Any:
    """Every sort is stable, which satisfies any `kind`."""
    return xp[op](a.ravel()) if axis is None else xp[op](a, axis=axis)


@_implements(np.take_along_axis)
def _take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Any:
    if axis is None:
        return xp.take_along_axis(np.ravel(arr), indices)
    return xp.take_along_axis(arr, indices, axis=axis)


# Products


@_implements(np.tensordot)
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = as_array(a), as_array(b)
    pairs = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    of_a, of_b = normalize_axis_tuple(pairs[0], a.ndim), normalize_axis_tuple(pairs[1], b.ndim)
    summed = [a.shape[axis] for axis in of_a]
    if summed != [b.shape[axis] for axis in of_b]:
        raise InvalidValue(f"The shapes {a.shape} and {b.shape} differ on the summed axes.")
    rows = {axis: n for axis, n in enumerate(a.shape) if axis not in of_a}
    columns = {axis: n for axis, n in enumerate(b.shape) if axis not in of_b}
    left = a.transpose([*rows, *of_a]).reshape(math.prod(rows.values()), math.prod(summed))
    right = b.transpose([*of_b, *columns]).reshape(math.prod(summed), math.prod(columns.values()))
    return xp.matmul(left, right).reshape([*rows.values(), *columns.values()])


@_implements(np.dot)
def _dot(a: Any, b: Any) -> Any:
    a, b = as_array(a), as_array(b)
    if a.ndim == 0 or b.ndim == 0:
        return xp.multiply(a, b)
    return xp.matmul(a, b) if b.ndim <= 2 else _tensordot(a, b, (-1, -2))


# Creation


@_implements(np.full_like)
def _full_like(a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Any:
    if shape is None and isinstance(fill_value, int | float | complex):
        return xp.full_like(a, fill_value, dtype=dtype)
    dtype = a.dtype if dtype is None else dtype
    fill = a._backend.emit("astype", (fill_value, dtype), {})
    return xp.copy(xp.broadcast_to(fill, a.shape if shape is None else shape))


def _filled_like(fill: int, a: Any, dtype: Any = None, *, shape: Any = None) -> Any:
    return _full_like(a, fill, dtype, shape=shape)


@_implements(np.result_type)
def _result_type(*operands: Any) -> Any:
    def promoted(each: Any) -> Any:
        if isinstance(each, Symbol):
            return promotable(spec_of(each))
        return type(each) if type(each) in (int, float, complex) else np.result_type(each)

    return result_type(*map(promoted, operands))


_FUNCTIONS.update(
    {
        np.shape: lambda a: a.shape,
        np.ndim: lambda a: a.ndim,
        np.size: lambda a, axis=None: a.size if axis is None else a.shape[axis],
        np.copy: lambda a: xp.copy(a),
        np.real: lambda val: xp.real(val),
        np.imag: lambda val: xp.imag(val),
        np.ravel: lambda a: xp.reshape(a, -1),
        np.transpose: lambda a, axes=None: xp.permute_dims(a, axes),
        np.matrix_transpose: lambda x: xp.matrix_transpose(x),
        np.broadcast_to: lambda array, shape: xp.broadcast_to(array, shape),
        np.expand_dims: lambda a, axis: xp.expand_dims(a, axis),
        np.squeeze: lambda a, axis=None: xp.squeeze(a, axis),
        np.atleast_1d: functools.partial(_at_least, 1),
        np.atleast_2d: functools.partial(_at_least, 2),
        np.stack: lambda arrays, axis=0: xp.stack(list(arrays), axis=axis),
        np.vstack: lambda tup: xp.concat([_at_least(2, each) for each in tup]),
        np.split: lambda ary, indices_or_sections, axis=0: list(
            xp.split(ary, indices_or_sections, axis=axis)
        ),
        np.take: lambda a, indices, axis=None: xp.take(a, indices, axis=axis),
        np.sort: functools.partial(_ordering, "sort"),
        np.argsort: functools.partial(_ordering, "argsort"),
        np.outer: lambda a, b: xp.multiply(np.reshape(a, (-1, 1)), np.ravel(b)),
        np.zeros_like: functools.partial(_filled_like, 0),
        np.empty_like: functools.partial(_filled_like, 0),
        np.ones_like: functools.partial(_filled_like, 1),
    }
)
