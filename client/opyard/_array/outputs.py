"""NumPy's `out=`, for functions, ufuncs and operators such as `+=`."""

import contextlib
from typing import Any

from opyard._array.operands import require_castable
from opyard._array.symbol import Symbol, as_array, spec_of, xp
from opyard._array.writes import write, writing
from opyard._core.dtypes import BOOL
from opyard._core.errors import InvalidType, InvalidValue
from opyard._core.lengths import is_supposed, may_equal


def writing_to(out: Any) -> contextlib.AbstractContextManager[Any]:
    """To hold while the result is computed, since `out` may be among the operands."""
    return writing(out) if isinstance(out, Symbol) else contextlib.nullcontext()


def as_mask(where: Any) -> Any:
    """The `where` of a ufunc or a reduction."""
    if isinstance(where, Symbol) or hasattr(where, "dtype"):
        require_castable(where.dtype, BOOL, "safe")
        return where
    return as_array(where).astype(BOOL)


def store(
    result: Symbol,
    out: Any,
    name: str,
    where: Any = True,
    casting: str = "same_kind",
    *,
    fixed_axes: int | None,
) -> Any:
    """Write a result to `out`. Its last `fixed_axes` do not broadcast, and with None none does."""
    if not isinstance(out, Symbol):
        raise InvalidType(
            f"The result of {name} on an opyard.Array cannot be written to a NumPy array. "
            "Write `a = a + b` for `a += b`, or make `a` with np.zeros_like of an Array."
        )
    source, target = spec_of(result), spec_of(out)
    if source.dtype != target.dtype:
        try:
            require_castable(source.dtype, target.dtype, casting)
        except InvalidType as error:
            raise InvalidType(f"The result of {name} cannot be written. {error}") from None
    ours, theirs = (each.shape[::-1][:fixed_axes] for each in (source, target))
    if source.ndim > target.ndim or not may_equal(ours, theirs):
        raise InvalidValue(f"The result of {name}, {source}, does not fit in {target}.")
    if is_supposed((source.shape, target.shape)):  # which are compared once they are known
        result = xp.update_slice(out, result, ())
    elif source.shape != target.shape:
        result = xp.broadcast_to(result, target.shape)
    if source.dtype != target.dtype:
        result = xp.astype(result, target.dtype)
    if where is not True:
        mask = as_mask(where)
        chosen = xp.where(mask, result, out)
        result = xp.broadcast_to(chosen, target.shape) if mask.ndim else chosen  # or it raises
    write(out, result)
    return out
