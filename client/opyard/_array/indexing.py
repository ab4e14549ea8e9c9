"""`x[key]` and `x[key] = value`, spelled with ops."""

import math
from typing import Any

import numpy as np

from opyard._array.integer_keys import is_at_integers, put_at_integers, take_at_integers
from opyard._array.keys import (
    Key,
    fitted,
    has_spec,
    has_traced_bounds,
    is_array,
    is_mask,
    is_whole,
    items_of,
    parsed,
    range_beside,
)
from opyard._array.layout_inference import with_index_layout
from opyard._array.lenses import LENSES, Lens
from opyard._array.symbol import (
    RECORDING,
    Symbol,
    Tracer,
    View,
    as_array,
    is_number,
    is_scalar,
    is_traced_list,
    is_view,
    link,
    shape_of,
    spec_of,
    stacked,
    value_of,
    xp,
)
from opyard._array.updates import deferring
from opyard._array.writes import write, writing
from opyard._core.dlpack import imported
from opyard._core.dtypes import NDArray, kind_of
from opyard._core.errors import NUMPY_ERRORS, InvalidValue, from_numpy
from opyard._core.lengths import Real, is_supposed, may_equal, plain, same
from opyard._core.spec import Shape

_FLATTENED_FOR_NOTHING = 4096  # elements; a longer view would cost more to copy than to plan for


def get_item(x: Any, key: Any) -> Any:
    items = items_of(key)
    if (offset := _offset_of_element(x, items)) is not None:
        return xp.take(x, np.array(offset))
    if not any(map(is_array, items)):
        return xp.slice(x, items)
    if len(items) == 1 and not has_spec(x) and _is_traced_mask(items[0]):
        return xp.boolean_mask(x, items[0])
    result = _taken(x, items)
    if _takes_a_view(x, items):
        # The index may be written to later, which must not move the view.
        fixed, lens = tuple(map(_as_it_is_now, items)), Lens(_view_at_integers, _put_at)
        link(result, View(x, _taken, lens, (fixed,), {}, None, has_traced_bounds(items)))
        return result
    return with_index_layout(result, x, items)


def _as_it_is_now(index: Any) -> Any:
    """A traced value never changes, and a resident one may."""
    if isinstance(index, slice):
        return slice(*map(_as_it_is_now, (index.start, index.stop, index.step)))
    if not is_array(index) or is_number(index):
        return index
    is_traced = index._backend is RECORDING.get()
    return type(index)(index._backend, value_of(index)) if is_traced else xp.copy(index)


def set_item(x: Any, key: Any, value: Any) -> None:
    with writing(x):
        items, value = items_of(key), _assignable(x, imported(value))
        if _is_view_at(x, items, value):
            return  # as after `x[key] += y`, where the view has been written to already
        if (source := _row_of(x, value)) is not None and len(items) == 1 and type(items[0]) is int:
            _copy_row(x, items[0], source, value)
        elif not any(map(is_array, items)):
            _put_slice(x, items, value)
        elif len(items) == 1 and is_mask(items[0]):
            write(x, _put_where(x, items[0], value))
        else:
            write(x, _put_at(deferring, x, value, None, items))


def _put_slice(x: Any, items: tuple[Any, ...], value: Any) -> None:
    write(x, deferring.update_slice(x, value, items))


def _is_view_at(x: Any, items: tuple[Any, ...], value: Any) -> bool:
    """Whether `value` is the view `x[items]`."""
    view = value._view if isinstance(value, Symbol) else None
    if view is None or view.base is not x or not view.args or not has_spec(x):
        return False
    is_indexed = view.lens is LENSES["slice"] or view.take is _taken
    return is_indexed and _is_same_key(view.args[0], items) and is_view(value)


def _is_same_key(a: Any, b: Any) -> bool:
    if type(a) is type(b) is slice:
        return _is_same_key((a.start, a.stop, a.step), (b.start, b.stop, b.step))
    if type(a) is type(b) is tuple:
        return len(a) == len(b) and all(map(_is_same_key, a, b))
    if isinstance(a, Symbol) and isinstance(b, Symbol):
        return a._backend is b._backend and bool(value_of(a) == value_of(b))
    return not (is_array(a) or is_array(b)) and same(a, b)


def _is_traced_mask(item: Any) -> bool:
    trace = RECORDING.get()
    return isinstance(trace, Tracer) and isinstance(item, Symbol) and trace.is_mask(value_of(item))


def _row_of(x: Any, value: Any) -> int | None:
    """`i`, if `value` is the view `x[i]`."""
    view = value._view if isinstance(value, Symbol) else None
    if view is None or view.base is not x or view.lens is not LENSES["slice"] or not has_spec(x):
        return None
    match view.args:
        case [(int(row),)] if is_view(value):
            return row
    return None


def _copy_row(x: Any, target: int, source: int, row: Symbol) -> None:
    """Shuffles swap rows with `x[i], x[j] = x[j], x[i]`, unless `x` is NumPy's own array. Rows are
    views, so that would lose one. It shows at the second write, whose view predates the first."""
    family = x._family
    copied, lost = family.copied_row or (None, None)
    if copied == (family.writes, source, target) and row._seen == family.writes - 1:
        _put_slice(x, (source,), lost)
        raise InvalidValue(
            "A swap of two rows, as in a shuffle, would lose one, since rows are views. The array "
            "is unchanged. Write x[...] = x[rng.permutation(len(x))], or x[[i, j]] = x[[j, i]]."
        )
    lost = xp.copy(x[target])
    _put_slice(x, (target,), row)
    family.copied_row = (family.writes, target, source), lost


def _assignable(x: Any, value: Any) -> Any:
    """As NumPy converts Python's own values: straight to the dtype of `x`, or with an error."""
    if is_traced_list(value):
        return stacked(value)
    if isinstance(value, Symbol) and is_number(value) and has_spec(x) and kind_of(x.dtype) in "iu":
        return math.trunc(value) if kind_of(spec_of(value).dtype) == "f" else value  # type: ignore[arg-type]
    is_inexact = type(value) in (float, Real, complex)
    if not (is_inexact or isinstance(value, list | tuple | range)) or not has_spec(x):
        return value
    if is_inexact and kind_of(x.dtype) in ("c" if type(value) is complex else "fc"):
        return value
    try:
        array = np.asarray(plain(value), x.dtype)
    except NUMPY_ERRORS as error:
        raise from_numpy(error) from None
    return array.item() if is_inexact else array


def _offset_of_element(x: Any, items: tuple[Any, ...]) -> int | None:
    """Taking an element by its offset reuses one plan, where each slice would need its own."""
    if RECORDING.get() is not None or any(type(item) is not int for item in items):
        return None
    if len(items) != x.ndim or (x._view is not None and x.size > _FLATTENED_FOR_NOTHING):
        return None
    offset = 0
    for index, length in zip(items, x.shape, strict=True):
        if not -length <= index < length:
            return None
        offset = offset * length + index % length
    return offset


def _takes_a_view(x: Any, items: tuple[Any, ...]) -> bool:
    """A result of no axes is to NumPy an integer, with which it takes a view or an element."""
    arrays = [item for item in items if is_array(item)]
    if any(isinstance(item, np.ndarray) or is_mask(item) for item in arrays):
        return False
    if not has_spec(x):
        return True  # it may, and so a write is refused
    if not all(map(is_scalar, arrays)):
        return False
    return len(items) != x.ndim or not all(is_array(i) or isinstance(i, int) for i in items)


def _view_at_integers(x: NDArray, items: tuple[Any, ...]) -> Any:
    return x[tuple(0 if is_array(item) else item for item in items)]


def _taken(x: Any, items: tuple[Any, ...]) -> Any:
    """NumPy's advanced indexing: slice first, then take from the indexed axes."""
    if len(items) == 1 and isinstance(items[0], Symbol) and not is_mask(items[0]):
        return xp.take(x, items[0], axis=0)
    if is_at_integers(x, items):
        return take_at_integers(x, items)
    if _picks_one_of_each_row(x, items):
        return xp.take_along_axis(x, items[-1][..., None], axis=-1)[..., 0]
    key = parsed(x, items)
    table = x if same(key.shape, x.shape) else xp.reshape(x, key.shape)
    if not all(map(is_whole, key.basic)):
        table = xp.slice(table, key.basic)
    axes, others, first = list(key.indices), key.others, key.first
    if len(axes) == 1:
        return xp.take(table, key.indices[axes[0]], axis=axes[0])
    lengths = [table.shape[axis] for axis in others]
    indexed = [key.shape[axis] for axis in axes]
    table = xp.reshape(
        xp.permute_dims(table, [*others[:first], *axes, *others[first:]]),
        [*lengths[:first], math.prod(indexed), *lengths[first:]],
    )
    offsets = key.offsets(x, dict(zip(axes, _strides(indexed), strict=True)))
    return xp.take(table, offsets, axis=first)


def _picks_one_of_each_row(x: Any, items: tuple[Any, ...]) -> bool:
    """As in `x[np.arange(n), y]`. Flattening `x` would hide that its rows stay apart."""
    *grid, picks = items
    rows = x.shape[:-1]
    if not (grid and is_array(picks) and not is_mask(picks)) or is_supposed((rows, picks.shape)):
        return False
    is_grid = len(grid) == len(rows) and all(_counts(x, rows, at) for at, x in enumerate(grid))
    return is_grid and picks.shape == rows


def _counts(item: Any, rows: Shape, axis: int) -> bool:
    """Whether it is that axis of `np.indices(rows, sparse=True)`."""
    if not is_array(item) or item.dtype.kind not in "iu" or is_supposed(item.shape):
        return False
    trace, shape = RECORDING.get(), tuple(n if at == axis else 1 for at, n in enumerate(rows))
    if isinstance(item, np.ndarray):
        counts = np.array_equal(item.ravel(), np.arange(item.size))
    else:
        counts = isinstance(trace, Tracer) and trace.is_range(value_of(item))
    fits = counts and (1,) * (len(rows) - item.ndim) + item.shape == shape
    return fits and np.iinfo(item.dtype).max >= rows[axis]


def _strides(shape: Any) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _put_where(x: Any, mask: Any, value: Any) -> Any:
    """The shapes stay fixed, unless the value's own depends on data."""
    mask = fitted(mask, x.shape[: mask.ndim])
    lengths, rest = shape_of(value), x.ndim - mask.ndim
    if not may_equal(mask.shape, x.shape[: mask.ndim]):
        return _put_at(deferring, x, value, None, (mask,))
    if len(lengths) > rest:
        count = lengths[-rest - 1]
        return _put_at(
            deferring, x, value, None, (mask,), None if is_supposed(count) or count == 1 else count
        )
    filled = xp.update_slice(x, value, ())
    return xp.where(mask[(..., *[None] * rest)] if rest else mask, filled, x)


def _put_at(
    xp: Any, x: Any, value: Any, _: None, items: tuple[Any, ...], count: int | None = None
) -> Any:
    if is_at_integers(x, items):
        return put_at_integers(x, value, items)
    targets = _targets(x, parsed(x, items, count))
    # Assigning into a slice casts and broadcasts as NumPy does.
    if shape_of(value) and isinstance(targets, Symbol):
        blank = xp.zeros_like(targets, dtype=x.dtype)
    else:
        shape = np.shape(targets) if shape_of(value) else ()
        blank = x.__array_namespace__().zeros(shape, dtype=x.dtype, device=x.device)
    return xp.update_at(x, targets, xp.update_slice(blank, value, ()))


def _targets(x: Any, key: Key) -> Any:
    """Where each element of `x[key]` is in the flattened `x`."""
    if len(key.shape) == 1:
        return key.indices[0]
    strides, others = dict(enumerate(_strides(key.shape))), key.others
    offsets = as_array(key.offsets(x, strides))
    targets = offsets[(..., *[None] * (len(others) - key.first))]
    for at, axis in enumerate(others):
        places = range_beside(x, key.shape[axis])
        places = places if same(strides[axis], 1) else places * strides[axis]
        after = len(others) - at - 1 + (offsets.ndim if at < key.first else 0)
        targets = targets + places[(key.basic[axis], *[None] * after)]
    return targets
