"""The dtypes that opyard carries, and how they promote."""

import functools
import reprlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from opyard._core.dlpack import imported
from opyard._core.errors import InvalidType
from opyard._core.lengths import Length, Real

DType: TypeAlias = np.dtype[Any]
NDArray: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Scalar: TypeAlias = bool | int | float | complex
Promotable: TypeAlias = DType | type[int] | type[float] | type[complex]
"""A dtype, or the Python type of a weak scalar."""

PYTHON_NUMBERS = (bool, int, float, complex, Length, Real)

SIGNED = ("int8", "int16", "int32", "int64")
UNSIGNED = ("uint8", "uint16", "uint32", "uint64")
INTEGERS = SIGNED + UNSIGNED
HALVES = ("float16", "bfloat16")
FLOATS = (*HALVES, "float32", "float64")
COMPLEXES = ("complex64", "complex128")
REALS = ("bool", *INTEGERS, *FLOATS)
NAMES = REALS + COMPLEXES

BOOL, INT64 = np.dtype("bool"), np.dtype("int64")
FLOAT16, FLOAT32, FLOAT64 = np.dtype("float16"), np.dtype("float32"), np.dtype("float64")

_NAMES = frozenset(NAMES)
_LONGEST_NAME = 64
_DTYPE_LIKE = (type, np.dtype)


def as_dtype(value: Any) -> DType:
    """The supported dtype that `value` names, in native byte order."""
    if (type(value) is str and value in _NAMES) or isinstance(value, np.dtype):
        return _remembered(value)
    return _as_dtype(value)


def _as_dtype(value: Any) -> DType:
    if isinstance(value, str) and value == "bfloat16":
        # Importing ml_dtypes takes longer than the rest of start-up, so it waits for first use.
        import ml_dtypes

        value = ml_dtypes.bfloat16
    # NumPy would build a structured dtype of any size from a long string.
    named = (
        len(value) <= _LONGEST_NAME if isinstance(value, str) else isinstance(value, _DTYPE_LIKE)
    )
    try:
        dtype = np.dtype(value) if named else None
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    if dtype is None:
        raise InvalidType(f"{reprlib.repr(value)} is not a dtype. Use one of {', '.join(NAMES)}.")
    name_of(dtype)
    native: DType = dtype if dtype.isnative else dtype.newbyteorder()
    return native


_remembered = functools.lru_cache(maxsize=256, typed=True)(_as_dtype)


@functools.cache
def name_of(dtype: DType) -> str:
    """`dtype.name`, which NumPy computes slowly, for a supported dtype."""
    if dtype.name in NAMES:
        return dtype.name
    families = {"U": "string", "S": "string", "T": "string", "V": "structured"}
    label = f"{dtype} ({families[dtype.kind]})" if dtype.kind in families else dtype.name
    raise InvalidType(f"The dtype {label} is not supported. Use one of {', '.join(NAMES)}.")


def kind_of(dtype: DType) -> str:
    """NumPy's kind letter (b, i, u, f or c), with bfloat16 counted as a float."""
    return "f" if name_of(dtype) in FLOATS else dtype.kind


def widened(dtype: DType) -> DType:
    """The dtype that arithmetic on `dtype` is done in: float32 for the 16-bit floats."""
    return FLOAT32 if name_of(dtype) in HALVES else dtype


def resolve(
    operands: Sequence[Promotable], rule: Callable[[list[Promotable]], Iterable[DType]]
) -> tuple[DType, ...]:
    """Apply one of NumPy's promotion rules, in which bfloat16 takes the place of float16."""
    halves = {each for each in operands if isinstance(each, np.dtype) and name_of(each) in HALVES}
    stand_in = FLOAT32 if len(halves) == 2 else FLOAT16
    resolved = rule([stand_in if each in halves else each for each in operands])
    half = halves.pop() if len(halves) == 1 else FLOAT16
    return tuple(half if dtype == FLOAT16 else dtype for dtype in resolved)


def result_type(*operands: Promotable) -> DType:
    def rule(types: list[Promotable]) -> list[DType]:
        return [np.result_type(*(each() if isinstance(each, type) else each for each in types))]

    return resolve(operands, rule)[0]


def as_ndarray(value: Any) -> NDArray:
    """`value` as a plain NumPy array of a supported dtype."""
    array = np.asarray(imported(value))
    return array.astype(as_dtype(array.dtype), copy=False)


def bytes_of(array: NDArray) -> NDArray:
    """The memory of a C-contiguous array, as bytes. bfloat16 exports no buffer of its own."""
    return array.reshape(-1).view(np.uint8)
