"""The shapes of views, which NumPy can tell without the server.

There is none for arguments that are wrong or unusual, and the server then judges those.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opyard._array.lenses import LENSES
from opyard._core.dtypes import NDArray
from opyard._core.errors import NUMPY_ERRORS
from opyard._core.spec import MAX_ELEMENTS, MAX_RANK, Shape

VIEWS = {
    "slice": "key",
    "reshape": "shape",
    "broadcast_to": "shape",
    "permute_dims": "axes",
    "expand_dims": "axis",
    "squeeze": "axis",
    "matrix_transpose": None,
}
"""The ops, each with the name of its attribute."""
_BOUNDS = frozenset({int, type(None)})


def view_shape(
    op: str, shape: Shape, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Shape | None:
    """`args` and `kwargs` have the op's attribute, as a literal."""
    given = [*args, *kwargs.values()]
    if len(given) > bool(VIEWS[op]) or not kwargs.keys() <= {VIEWS[op]}:
        return None
    try:
        attributes = [_key(each) if op == "slice" else _integers(op, each) for each in given]
        view = LENSES[op].numpy_view(_without_memory(shape), *attributes)
    except NUMPY_ERRORS:
        return None
    is_valid = view is not None and view.ndim <= MAX_RANK and view.size <= MAX_ELEMENTS
    return view.shape if is_valid else None


@functools.lru_cache(maxsize=1024)
def _without_memory(shape: Shape) -> NDArray:
    return np.broadcast_to(False, shape)


def _key(literal: Any) -> list[Any]:
    if type(literal) is not list:
        raise TypeError
    return list(map(_item, literal))


def _item(item: Any) -> Any:
    if type(item) is list and len(item) == 3 and _BOUNDS.issuperset(map(type, item)):
        return slice(*item)
    if type(item) in _BOUNDS:
        return item
    if item == "...":
        return ...
    raise TypeError


def _integers(op: str, literal: Any) -> tuple[int, ...] | None:
    if literal is None and op in ("permute_dims", "squeeze"):
        return None
    integers = tuple(literal) if type(literal) is list else (literal,)
    # NumPy takes any negative length for -1.
    if any(type(n) is not int or (op == "reshape" and n < -1) for n in integers):
        raise TypeError
    return integers
