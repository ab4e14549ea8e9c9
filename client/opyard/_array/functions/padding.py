"""`np.pad`. The op makes the plain borders, and the others are joined on, an axis at a time."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from opyard._array.functions.table import implements, one_of
from opyard._array.namespace import manipulation
from opyard._array.operands import as_operand, cast, is_empty
from opyard._array.symbol import xp
from opyard._core.dtypes import NDArray, kind_of
from opyard._core.errors import InvalidValue
from opyard._core.lengths import hint

Border: TypeAlias = Callable[[Any, int, Any], Any]
"""Gives so many rows to go before these rows, with that side's value of the mode's option."""

_STATISTICS: dict[str, Callable[..., Any]] = {
    "maximum": np.max,
    "minimum": np.min,
    "mean": np.mean,
    "median": np.median,
}
_OPTIONS = {
    "constant": "constant_values",
    "linear_ramp": "end_values",
    **dict.fromkeys(("reflect", "symmetric"), "reflect_type"),
    **dict.fromkeys(_STATISTICS, "stat_length"),
    **dict.fromkeys(("edge", "wrap", "empty"), ""),
}


def _widths(given: Any, ndim: int) -> NDArray:
    """A pair for each axis. They are held as objects, since some may be symbolic."""
    if isinstance(given, dict):
        pairs: list[Any] = [(0, 0)] * ndim
        for axis, each in given.items():
            pairs[axis] = each if isinstance(each, tuple | list) else (each, each)
        given = pairs
    places = np.broadcast_to(hint(given), (ndim, 2))
    flat = manipulation.flattened(given)
    if places.dtype.kind not in "iu" or any(each < 0 for each in flat):
        raise InvalidValue(f"pad_width takes integers that are not negative, not {given!r}.")
    widths = np.fromiter(flat, object).reshape(np.shape(hint(given)))
    return np.broadcast_to(widths, (ndim, 2))


@implements(np.pad)
def _pad(array: Any, pad_width: Any, mode: str = "constant", **options: Any) -> Any:
    option = options.pop(_OPTIONS[one_of("mode", mode, list(_OPTIONS))], None)
    if options:
        raise InvalidValue(f"The mode {mode!r} takes no {min(options)}.")
    widths = _widths(pad_width, array.ndim)
    if mode in _STATISTICS:
        lengths = np.broadcast_to(np.array(option, object), widths.shape)
        return _joined(array, widths, functools.partial(_statistic, mode), lengths)
    if mode == "linear_ramp" or (
        mode == "constant" and not (option is None or np.isscalar(option))
    ):
        values = np.broadcast_to(as_operand(0 if option is None else option), widths.shape)
        return _joined(array, widths, _ramp if mode == "linear_ramp" else _constant, values)
    if mode in ("constant", "empty"):
        fill = np.asarray(option or 0).astype(array.dtype).item()
        return xp.pad(array, widths.ravel().tolist(), "constant", fill)
    if option == "odd":
        return _joined(array, widths, functools.partial(_odd, int(mode == "reflect")), widths)
    return xp.pad(array, widths.ravel().tolist(), mode)


def _joined(array: Any, widths: NDArray, border: Border, options: Any) -> Any:
    """The border after the rows is that before the reversed rows, reversed."""
    array = xp.copy(array)
    for axis, (before, after) in enumerate(widths):
        if not (before or after):
            continue
        rows = np.moveaxis(array, axis, 0)
        if is_empty(rows.shape[0]) and border is not _constant:
            raise InvalidValue("Only a constant can pad an axis of length zero.")
        first = border(rows, before, options[axis, 0])
        last = border(rows[::-1], after, options[axis, 1])[::-1]
        array = np.moveaxis(xp.concat([first, rows, last]), 0, axis)
    return array


def _constant(rows: Any, width: int, value: Any) -> Any:
    return np.full_like(rows, value, shape=(width, *rows.shape[1:]))


def _ramp(rows: Any, width: int, end: Any) -> Any:
    return np.linspace(end, rows[0], width, endpoint=False, dtype=rows.dtype)


def _statistic(mode: str, rows: Any, width: int, length: int | None) -> Any:
    if length is not None and length < 0:
        raise InvalidValue(f"stat_length must not be negative, and is {length}.")
    found = _STATISTICS[mode](rows[:length], axis=0)
    is_rounded = kind_of(rows.dtype) in "iu"
    return _constant(rows, width, cast(np.round(found) if is_rounded else found, rows.dtype))


def _odd(skipped: int, rows: Any, width: int, _: Any) -> Any:
    """Each reflection is through the outermost row so far."""
    if (length := rows.shape[0]) == 1:
        return _constant(rows, width, rows[0])
    while rows.shape[0] < length + width:
        rows = xp.concat([cast(2 * rows[:1] - rows[skipped:length][::-1], rows.dtype), rows])
    return rows[-length - width : -length]
