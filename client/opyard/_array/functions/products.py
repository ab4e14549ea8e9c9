"""NumPy's functions that multiply and sum over axes."""

import string
from typing import Any

import numpy as np

from opyard._array.functions.table import FUNCTIONS, checked_order, implements
from opyard._array.namespace import linalg, products
from opyard._array.operands import as_operand, cast, is_ours
from opyard._array.symbol import as_array, following, xp
from opyard._core.errors import InvalidValue

_LETTERS = string.ascii_uppercase + string.ascii_lowercase


@implements(np.tensordot)
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    return products.tensordot(a, b, axes=axes)


@implements(np.dot)
def _dot(a: Any, b: Any) -> Any:
    a, b = as_array(a), as_array(b)
    if a.ndim == 0 or b.ndim == 0:
        return xp.multiply(a, b)
    return xp.matmul(a, b) if b.ndim <= 2 else _tensordot(a, b, (-1, -2))


@implements(np.einsum)
def _einsum(
    *operands: Any,
    optimize: Any = False,
    dtype: Any = None,
    order: str = "K",
    casting: str = "safe",
) -> Any:
    checked_order(order)
    subscripts, *given = operands if isinstance(operands[0], str) else _with_letters(*operands)
    terms, arrow, output = subscripts.partition("->")
    letters = list(filter(str.isalpha, terms))
    sums_nothing = set(letters) <= set(output) if arrow else len(set(letters)) == len(letters)
    arrays = list(map(as_array, given))
    if dtype is not None:
        arrays = [cast(each, dtype, casting) for each in arrays]
    if len(arrays) == 1 and sums_nothing:
        return following("this einsum", _rearranged, arrays[0], subscripts)
    return xp.einsum(arrays, subscripts)


def _with_letters(*given: Any) -> list[Any]:
    """From the form in which a list of numbers follows each operand, and may end the call."""

    def term(labels: Any) -> str:
        if any(each is not ... and not 0 <= each < len(_LETTERS) for each in labels):
            raise InvalidValue(f"A subscript is an integer from 0 to {len(_LETTERS) - 1}.")
        return "".join("..." if each is ... else _LETTERS[each] for each in labels)

    output = f"->{term(given[-1])}" if len(given) % 2 else ""
    return [",".join(map(term, given[1::2])) + output, *given[:-1:2]]


@implements(np.einsum_path)
def _einsum_path(*operands: Any, **options: Any) -> Any:
    ghosts = (np.broadcast_to(0.0, x.shape) if is_ours(x) else x for x in operands)
    return np.einsum_path(*ghosts, **options)


@implements(np.kron)
def _kron(a: Any, b: Any) -> Any:
    a, b = as_operand(a), as_operand(b)
    pairs = list(
        zip(*((1,) * (max(a.ndim, b.ndim) - x.ndim) + x.shape for x in (a, b)), strict=True)
    )
    outer = a.reshape([n for length, _ in pairs for n in (length, 1)])
    inner = b.reshape([n for _, length in pairs for n in (1, length)])
    return xp.multiply(outer, inner).reshape([m * n for m, n in pairs])


@implements(np.cross)
def _cross(
    a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Any:
    """A vector of two elements lies in the plane, and two such give only the third element."""
    if axis is not None:
        axisa = axisb = axisc = axis
    pair = np.moveaxis(as_operand(a), axisa, -1), np.moveaxis(as_operand(b), axisb, -1)
    are_flat = [x.shape[-1] == 2 for x in pair]
    widened = (
        np.insert(x, 2, 0, -1) if flat else x for x, flat in zip(pair, are_flat, strict=True)
    )
    product = linalg.cross(*widened)
    return xp.copy(product[..., 2]) if all(are_flat) else np.moveaxis(product, -1, axisc)


def _rearranged(a: Any, subscripts: str) -> Any:
    return xp.einsum([a], subscripts)


FUNCTIONS.update(
    {
        np.inner: lambda a, b: _tensordot(a, b, (-1, -1) if np.ndim(a) and np.ndim(b) else 0),
        np.vdot: lambda a, b: np.vecdot(np.ravel(a), np.ravel(b)),
        np.outer: lambda a, b: xp.multiply(np.reshape(a, (-1, 1)), np.ravel(b)),
    }
)
