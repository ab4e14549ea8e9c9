"""`x[key]` and `x[key] = value` in a loop's body, where the key's only arrays are traced integers.

A list of places would have to be built in every step. These name a position on one axis at a time,
which the server merges into one checked load, or one checked store in place.
"""

from typing import Any

from opyard._array.keys import (
    EVERYTHING,
    has_spec,
    has_traced_bounds,
    is_array,
    is_whole,
    spelled_out,
)
from opyard._array.symbol import RECORDING, Symbol, Tracer, shape_of, spec_of, xp
from opyard._core.dtypes import kind_of


def is_at_integers(x: Any, items: tuple[Any, ...]) -> bool:
    trace = RECORDING.get()
    if not (isinstance(trace, Tracer) and trace.is_in_region and has_spec(x)):
        return False
    return all(_is_integer(item) if is_array(item) else item is not None for item in items)


def take_at_integers(x: Any, items: tuple[Any, ...]) -> Any:
    key = [item for item in spelled_out(items, x.ndim) if item is not ...]
    basic = tuple(EVERYTHING if is_array(item) else item for item in key)
    if not all(isinstance(item, slice) and is_whole(item) for item in basic):
        x = xp.slice(x, basic)
    axis = 0
    for item in key:
        if is_array(item):
            x = xp.take(x, item, axis=axis)
        axis += isinstance(item, slice)
    return x


def put_at_integers(x: Any, value: Any, items: tuple[Any, ...]) -> Any:
    key = [item for item in spelled_out(items, x.ndim) if item is not ...]
    # With traced bounds, the server reads the key's integers into lengths anyway.
    if has_traced_bounds(key) or not any(map(is_array, key)):
        return xp.update_slice(x, value, tuple(key))
    axis = next(axis for axis, item in enumerate(key) if is_array(item))
    index = key.pop(axis)
    part = put_at_integers(xp.take(x, index, axis=axis), value, tuple(key))
    index, part = xp.reshape(index, (1,) * x.ndim), xp.expand_dims(part, axis)
    return xp.scatter_along_axis(x, index, part, axis=axis)


def _is_integer(item: Any) -> bool:
    return isinstance(item, Symbol) and not shape_of(item) and kind_of(spec_of(item).dtype) in "iu"
