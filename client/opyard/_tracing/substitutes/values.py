"""The values that substitutes take: traced and resident arrays, and symbolic numbers."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from opyard._array import operands
from opyard._array.array import Array
from opyard._array.keys import has_spec
from opyard._array.number import Number, converted, type_of
from opyard._array.symbol import RECORDING, Symbol, holds, is_number, is_scalar, stacked, xp
from opyard._core.dtypes import as_dtype, kind_of
from opyard._core.errors import InvalidType
from opyard._core.lengths import Length, Real, as_int, is_supposed, plain
from opyard._tracing.trace import Trace

_TRACED = (Symbol, Length, Real)


def current_trace() -> Trace:
    trace = RECORDING.get()
    assert isinstance(trace, Trace)
    return trace


def is_traced(value: Any) -> bool:
    """Resident arrays and symbolic numbers count too."""
    return issubclass(type(value), _TRACED)


def is_data(value: Any) -> bool:
    """Whether only the server can have its value."""
    return isinstance(value, Symbol) or (type(value) is Length and is_supposed(value))


def holds_traced(values: Iterable[Any]) -> bool:
    return holds(values, _TRACED)


def any_traced(values: Iterable[Any]) -> bool:
    """For a function that does not look into lists."""
    return any(map(is_traced, values))


def require(flag: Any, error: Exception) -> None:
    """Of all its elements."""
    if isinstance(flag, Symbol):
        current_trace().require(flag, error)
    elif not np.all(flag):
        raise error


def sample_of(value: Any) -> Any:
    """A plain value of the same type and rank, on which the original checks a call. In the body of
    an op, a value whose type is not known passes for an int."""
    if not is_traced(value):
        return value
    if is_number(value) or not has_spec(value):
        return (type_of(value) or int)(1)
    shape = (1,) * value.ndim if not is_supposed(value.shape) and value.size == 1 else None
    array = np.ones((2,) * value.ndim if shape is None else shape, value.dtype)
    return array[()] if is_scalar(value) else array


def as_scalar(value: Any) -> Any:
    """Of a number, or an array of one element."""
    is_shaped = isinstance(value, Array) and has_spec(value) and value.ndim
    return xp.reshape(value, ()) if is_shaped else value


def as_number(value: Any) -> Any:
    """As `item` gives it. A symbolic number becomes a traced one."""
    if isinstance(value, Number) or not is_traced(value):
        return value.item() if isinstance(value, np.generic | np.ndarray) else value
    return converted("item", as_scalar(value))


def as_integer(value: Any) -> Any:
    """As `operator.index`."""
    if not isinstance(value, Array):
        return as_int(value)
    as_int(sample_of(value))
    return converted("trunc", value) if type_of(value) is bool else as_number(value)


def as_length(value: Any) -> Any:
    """An integer that several shapes can be seen to share. The server measures a traced one."""
    return operands.as_length(as_integer(value))


def as_shape(shape: Any) -> tuple[Any, ...]:
    is_vector = isinstance(shape, Array | np.ndarray) and np.ndim(sample_of(shape)) > 0
    lengths = shape if is_vector or isinstance(shape, list | tuple | range) else [shape]
    return tuple(map(as_integer, lengths))


def of_lengths(function: Callable[..., Any], *numbers: Any) -> Any:
    """For symbolic numbers and plain ones. The client computes it again for each call."""
    found = current_trace().lengths.computed(function, *numbers)
    return function(*map(plain, numbers)) if found is NotImplemented else found


def new_array(value: Any, dtype: Any = None) -> Any:
    """With the elements of a number, an array, or lists of those."""
    if dtype is None:
        return stacked(value)
    dtype = as_dtype(dtype)
    if not holds_traced([value]):
        return xp.copy(np.array(value, dtype))
    if isinstance(value, list | tuple):
        return xp.stack([new_array(each, dtype) for each in value])
    if is_number(value) and kind_of(dtype) in "iu":  # it must fit, as NumPy's own need not
        whole = value if type_of(value) is int else converted("trunc", value)
        return xp.add(xp.zeros((), dtype), whole)
    if is_number(value) and type_of(value) is complex and kind_of(dtype) == "f":
        raise InvalidType("A complex number cannot be a float. Take its real part.")
    return xp.astype(value, dtype)
