"""Casts, and questions about dtypes, which are answered with no round trip."""

from typing import Any, NamedTuple

import numpy as np

from opyard._array.namespace.tables import MAIN
from opyard._array.symbol import RECORDING, copied_from, promotable_of, xp
from opyard._core import dtypes as _dtypes
from opyard._core.dtypes import DType, as_dtype, kind_of, name_of
from opyard._core.errors import InvalidType, InvalidValue

_KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "c",
    "numeric": "iufc",
}
_PROMOTE_TOGETHER = ("b", "iu", "fc")


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType

    @property
    def tiny(self) -> float:
        """NumPy's name for `smallest_normal`."""
        return self.smallest_normal


class IntegerInfo(NamedTuple):
    bits: int
    max: int
    min: int
    dtype: DType


def _dtype_of(value: Any) -> DType:
    return as_dtype(value if isinstance(value, type) else getattr(value, "dtype", value))


def converted(x: Any, dtype: Any, device: str | None, *, copy: bool | None) -> Any:
    """`x` in `dtype` and on `device`. A `copy` of None copies only if that is needed."""
    # All of a traced function runs on one device.
    result = x if device is None or RECORDING.get() else x.to_device(device)
    if dtype is not None and (copy or x.dtype != as_dtype(dtype)):
        result = xp.astype(result, dtype)
    if copy is False and result is not x:
        raise InvalidValue("Another dtype or device needs a copy, which copy=False forbids.")
    return xp.copy(x) if copy and result is x else result


@MAIN.function
def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: str | None = None) -> Any:
    """Cast `x`. With `copy=False`, it is given back if nothing needs to change."""
    if isinstance(x, np.ndarray) and RECORDING.get() is None:  # as xarray gives for a mask
        return x.astype(dtype, copy=copy)
    return copied_from(x, converted(x, as_dtype(dtype), device, copy=copy or None))


@MAIN.function
def result_type(*arrays_and_dtypes: Any) -> DType:
    """The dtype that arrays, dtypes and Python numbers promote to."""
    return _dtypes.result_type(*map(promotable_of, arrays_and_dtypes))


@MAIN.function
def can_cast(from_: Any, to: Any, /) -> bool:
    """Whether the standard's rules promote `from_` to `to`. They never join integers and floats."""
    source, target = _dtype_of(from_), as_dtype(to)
    related = any({kind_of(source), kind_of(target)} <= set(each) for each in _PROMOTE_TOGETHER)
    return related and _dtypes.result_type(source, target) == target


@MAIN.function
def isdtype(dtype: Any, kind: Any) -> bool:
    """Whether `dtype` is of `kind`: a dtype, a name such as "integral", or a tuple of those."""
    if isinstance(kind, tuple):
        return any(isdtype(dtype, each) for each in kind)
    if not isinstance(kind, str):
        return as_dtype(dtype) == as_dtype(kind)
    if kind not in _KINDS:
        raise InvalidValue(f"{kind!r} is not a kind of dtype. Use one of {', '.join(_KINDS)}.")
    # A library asks this of a NumPy array's dtype too, such as that of labels that are strings.
    is_foreign = isinstance(dtype, np.dtype) and dtype.kind in "OSUTMm"
    return not is_foreign and kind_of(as_dtype(dtype)) in _KINDS[kind]


@MAIN.function
def finfo(type: Any, /) -> FloatInfo:
    """The limits of a float dtype, or of the parts of a complex one."""
    dtype = _dtype_of(type)
    if kind_of(dtype) not in "fc":
        raise InvalidType(f"finfo takes a float or complex dtype, not {dtype}. Use iinfo.")
    if name_of(dtype) == "bfloat16":
        import ml_dtypes

        info: Any = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    else:
        info = np.finfo(dtype)
    eps, largest, tiny = map(float, (info.eps, info.max, info.smallest_normal))
    return FloatInfo(info.bits, eps, largest, -largest, tiny, as_dtype(info.dtype))


@MAIN.function
def iinfo(type: Any, /) -> IntegerInfo:
    """The limits of an integer dtype."""
    dtype = _dtype_of(type)
    if kind_of(dtype) not in "iu":
        raise InvalidType(f"iinfo takes an integer dtype, not {dtype}. Use finfo for floats.")
    info = np.iinfo(dtype)
    return IntegerInfo(info.bits, info.max, info.min, dtype)
