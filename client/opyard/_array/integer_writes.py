"""`x[key] = value` in the body of a loop, where the key holds traced integers and no other array.

A scatter to a list of places would need that list to be built in every step. These writes name a
position on an axis instead, which the server makes a checked store in place.
"""

import math
from typing import Any

from opyard._array.keys import EVERYTHING, Key, has_spec, has_traced_bounds, is_array, spelled_out
from opyard._array.symbol import RECORDING, Symbol, Tracer, shape_of, spec_of, xp
from opyard._core.dtypes import kind_of


def is_at_integers(x: Any, items: tuple[Any, ...]) -> bool:
    trace = RECORDING.get()
    if not (isinstance(trace, Tracer) and trace.is_in_region and has_spec(x)):
        return False
    return all(_is_integer(item) if is_array(item) else item is not None for item in items)


def put_at_integers(x: Any, value: Any, items: tuple[Any, ...]) -> Any:
    key = [item for item in spelled_out(items, x.ndim) if item is not ...]
    # With traced bounds, the server reads the key's integers into lengths anyway.
    if has_traced_bounds(key) or not any(map(is_array, key)):
        return xp.update_slice(x, value, tuple(key))
    first = end = next(axis for axis, item in enumerate(key) if is_array(item))
    while first and not isinstance(key[first - 1], slice):
        first -= 1
    while end < len(key) and not isinstance(key[end], slice):
        end += 1
    table, index = _merged(x, dict(enumerate(key[first:end], first)))
    part = put_at_integers(xp.take(table, index, axis=first), value, (*key[:first], *key[end:]))
    index, part = xp.reshape(index, (1,) * table.ndim), xp.expand_dims(part, first)
    return xp.reshape(xp.scatter_along_axis(table, index, part, axis=first), x.shape)


def _is_integer(item: Any) -> bool:
    return isinstance(item, Symbol) and not shape_of(item) and kind_of(spec_of(item).dtype) in "iu"


def _merged(x: Any, indices: dict[int, Any]) -> tuple[Any, Any]:
    """`x` with these neighbouring axes as one, and the index along that."""
    first, end, shape = min(indices), max(indices) + 1, x.shape
    if len(indices) == 1:
        return x, indices[first]
    key = Key(shape, [EVERYTHING] * x.ndim, indices, set(indices), first)
    index = key.offsets(x, {axis: math.prod(shape[axis + 1 : end]) for axis in indices})
    return xp.reshape(x, (*shape[:first], math.prod(shape[first:end]), *shape[end:])), index
