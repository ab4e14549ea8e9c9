"""Reading a resident array a row at a time, and `ndarray.flat`."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from opyard._array.functions.indices import put_cycled
from opyard._array.keys import is_array, is_mask, items_of, range_beside
from opyard._array.symbol import is_view, xp
from opyard._array.writes import writes_to
from opyard._core.dtypes import NDArray
from opyard._core.errors import InvalidIndex

_MOST_BYTES_AT_ONCE = 2**23


class ReadAhead:
    """Downloads the rows of an array in blocks. After a write or a jump it starts again with one
    row, and doubles that, so it downloads little that is not read."""

    def __init__(self, array: Any) -> None:
        self.array, self._length = array, len(array)
        self._count = self._most = max(_MOST_BYTES_AT_ONCE * len(array) // max(array.nbytes, 1), 1)
        self._start, self._block = 0, np.empty(0)
        self._writes = writes_to(array)

    def __getitem__(self, at: int) -> Any:
        is_current = self._writes == writes_to(self.array)
        if not (is_current and 0 <= at - self._start < len(self._block)):
            is_next = is_current and at == self._start + len(self._block)
            count, self._writes = self._count if is_next else 1, writes_to(self.array)
            rows = self.array if not at and count >= self._length else self.array[at : at + count]
            self._start, self._block = at, rows._download("Iterating over it")
            self._count = min(2 * count, self._most)
        return self._block[at - self._start]


def _comparison(ufunc: np.ufunc) -> Callable[..., Any]:
    return lambda *pair: ufunc(*(x.copy() if isinstance(x, Flat) else x for x in pair))


class Flat:
    """As `numpy.flatiter`."""

    __eq__, __ne__ = _comparison(np.equal), _comparison(np.not_equal)
    __lt__, __le__ = _comparison(np.less), _comparison(np.less_equal)
    __gt__, __ge__ = _comparison(np.greater), _comparison(np.greater_equal)

    def __init__(self, base: Any) -> None:
        self.base = base
        self._elements = _elements_of(base)

    def __iter__(self) -> "Flat":
        return self

    def __next__(self) -> Any:
        return next(self._elements)

    def __len__(self) -> int:
        return int(self.base.size)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        return np.asarray(self.base, dtype, copy=copy).ravel()

    def copy(self) -> Any:
        return self.base.flatten()

    def __getitem__(self, key: Any) -> Any:
        taken = self.base.reshape(-1)[_only_item(key)]
        return xp.copy(taken) if is_view(taken) else taken

    def __setitem__(self, key: Any, values: Any) -> None:
        item = _only_item(key)
        if not is_array(item) or is_mask(item):
            item = range_beside(self.base, self.base.size)[item]
        put_cycled(self.base, item, values)


def _elements_of(x: Any) -> Iterator[Any]:
    """By way of its rows, since a reshape may be a copy, which would see no write."""
    if x.ndim < 2:
        yield from x.reshape(-1) if x.ndim == 0 else x
        return
    for row in x:
        yield from _elements_of(row)


def _only_item(key: Any) -> Any:
    if len(items := items_of(key)) != 1 or items[0] is None:
        raise InvalidIndex("flat takes one index: an integer, a slice, or an array.")
    return items[0]
