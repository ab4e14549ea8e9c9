"""How reference kernels sort. NumPy's plain sort has vector code, and is some twenty times as fast
as its stable one, so everything is reduced to that."""

from typing import Any

import numpy as np

from opyard._core.dtypes import NDArray, kind_of, widened
from opyard._core.spec import Spec
from opyard_service.ops.parallel import THREADS, for_each

_LEAST_SHARE = 2**16  # elements
_KEYED_AT_ONCE = 2**16
_FEWEST_KEYED = 2**10


def sort_in_place(x: NDArray, axis: int) -> None:
    """Threads share a lone row by partitioning it at its middle."""
    if x.size != x.shape[axis] or not x.flags.c_contiguous:
        x.sort(axis)
        return
    parts = [x.reshape(-1)]
    while len(parts) < THREADS.get() and parts[0].size >= 2 * _LEAST_SHARE:
        for_each(lambda part: part.partition(part.size // 2), parts)
        parts = [half for part in parts for half in np.split(part, [part.size // 2])]
    for_each(np.ndarray.sort, parts)


def stable_order(xp: Any, x: Any, out: Any, axis: int, *, descending: bool = False) -> None:
    """`out` gets the indices that sort `x`, with equal elements in their order, and NaN largest."""
    x = x.astype(widened(x.dtype), copy=False)
    if xp is np and _has_keys(x):
        _order_by_keys(np.moveaxis(x, axis, -1), np.moveaxis(out, axis, -1), descending)
    elif descending:  # sorting the reversed row and reversing the result keeps ties in order
        out[...] = xp.flip(xp.argsort(xp.flip(x, axis), axis=axis, stable=True), axis)
        xp.subtract(x.shape[axis] - 1, out, out=out)
    else:
        out[...] = xp.argsort(x, axis=axis, stable=True)


def order_bytes(x: Spec, length: int) -> int:
    """What `stable_order` allocates for rows of that length. A stable sort takes up to another row
    of indices."""
    itemsize = widened(x.dtype).itemsize
    if not _has_keys(x):
        return (8 + itemsize) * x.size + 8 * length
    return (34 if itemsize == 8 else 22) * x.size + 8 * length


def _has_keys(x: NDArray | Spec) -> bool:
    """NumPy sorts shorter integers by radix."""
    is_wide = widened(x.dtype).itemsize >= 4
    return is_wide and kind_of(x.dtype) != "c" and x.size >= _FEWEST_KEYED


def _order_by_keys(rows: NDArray, out: NDArray, descending: bool) -> None:
    """Each element's position goes in the low bits of its key, and sorting those settles ties."""
    bits, keys = (rows.shape[-1] - 1).bit_length(), _keys(rows, descending)
    keys -= keys.min()
    lost = max(int(keys.max()).bit_length() + bits - 64, 0)
    packed = out.view(np.uint64) if out.flags.c_contiguous else np.empty(out.shape, np.uint64)
    np.left_shift(keys >> lost if lost else keys, bits, out=packed, dtype=np.uint64)
    for start in range(0, rows.shape[-1], _KEYED_AT_ONCE):
        part = packed[..., start : start + _KEYED_AT_ONCE]
        part |= np.arange(start, start + part.shape[-1], dtype=np.uint64)
    sort_in_place(packed, -1)
    np.bitwise_and(packed.view(np.int64), 2**bits - 1, out=out)
    del packed, part
    if lost:  # keys that differ only in the bits that made room may be out of order
        keys = np.take_along_axis(keys, out, -1)
        if (keys[..., 1:] < keys[..., :-1]).any():
            out[...] = np.take_along_axis(out, keys.argsort(-1, stable=True), -1)


def _keys(x: NDArray, descending: bool) -> NDArray:
    """Unsigned integers in the same order, as a new array in C order."""
    signed, unsigned = (np.dtype(f"{kind}{x.itemsize}") for kind in "iu")
    sign = unsigned.type(1 << 8 * x.itemsize - 1)
    if x.dtype.kind == "f":
        floats = np.add(x, 0, order="C")  # so that -0 ties with 0
        floats[floats != floats] = np.nan
        keys, flips = floats.view(unsigned), floats.view(signed) >> 8 * x.itemsize - 1
        keys ^= np.bitwise_or(flips.view(unsigned), sign, out=flips.view(unsigned))
    else:
        keys = np.bitwise_xor(x.view(unsigned), sign if x.dtype.kind == "i" else 0, order="C")
    return np.invert(keys, out=keys) if descending else keys
