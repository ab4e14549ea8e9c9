"""The ways in which a request may write a tensor."""

import math
import reprlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from opyard._dtypes import DType, NDArray, as_dtype, bytes_of, kind_of, name_of
from opyard._errors import InvalidType, InvalidValue, OutOfRange
from opyard._spec import Spec, as_shape
from opyard._wire.frames import Allocator
from opyard._wire.literals import NON_FINITE, decode_float, require_keys


@dataclass(frozen=True, slots=True)
class TensorId:
    """A resident tensor."""

    id: str


@dataclass(frozen=True, slots=True)
class Weak:
    """Numbers that came with no dtype, and so take that of the tensors beside them."""

    array: NDArray


def encode_spec(spec: Spec) -> dict[str, Any]:
    described = {"dtype": name_of(spec.dtype), "shape": spec.shape}
    return {**described, "weak": True} if spec.weak else described


def decode_spec(described: dict[str, Any]) -> Spec:
    return Spec(described["shape"], described["dtype"], weak=described.get("weak", False))


def decode_tensor(value: Any, allocate: Allocator) -> NDArray | Weak | TensorId | Spec:
    """An array, a bare list or number, a resident tensor, or a spec with no data."""
    if isinstance(value, np.ndarray):
        return value
    if not isinstance(value, dict):
        return Weak(from_numbers(value))
    if "id" in value:
        # A reply's description of a resident tensor can be sent back as it is.
        require_keys("A resident tensor", value, {"id"}, _DESCRIPTION)
        if not isinstance(value["id"], str):
            raise InvalidType("A tensor's id is a string.")
        return TensorId(value["id"])
    if b"nd" in value:
        return _from_msgpack_numpy(value, allocate)
    require_keys("A tensor", value, {"dtype"}, {"shape", "data", "name", "weak"})
    dtype, shape, data = as_dtype(value["dtype"]), value.get("shape"), value.get("data")
    if "shape" in value and not isinstance(shape, list):
        raise InvalidType(f"A shape is a list of integers, not {reprlib.repr(shape)}.")
    weak = value.get("weak") is True
    if shape is None and not isinstance(data, list | int | float | str):
        raise InvalidValue("A tensor lacks the key 'shape'.")
    if "data" not in value:
        return Spec(shape or (), dtype, weak=weak)
    spec = None if shape is None else Spec(shape, dtype)
    if isinstance(data, bytes) and spec is not None:
        array = _from_bytes(data, spec, allocate)
    elif isinstance(data, np.ndarray) and Spec.of(data) == spec:
        array = data
    else:
        array = _shaped(_typed(data, dtype), spec)
    return Weak(array) if weak else array


_DESCRIPTION = {"name", "dtype", "shape", "device", "ttl"}


def _from_bytes(data: bytes, spec: Spec, allocate: Allocator) -> NDArray:
    if len(data) != spec.nbytes:
        raise InvalidValue(f"{spec} takes {spec.nbytes} bytes, but its data has {len(data)}.")
    array = allocate(spec.shape, spec.dtype)
    raw = np.frombuffer(data, np.uint8)
    bytes_of(array)[:] = raw != 0 if spec.dtype == bool else raw
    return array


def _from_msgpack_numpy(value: dict[Any, Any], allocate: Allocator) -> NDArray:
    require_keys("A msgpack-numpy array", value, {b"nd", b"type", b"data"}, {b"kind", b"shape"})
    if value.get(b"kind") == b"O":
        raise InvalidType("The dtype object is not supported: its data is a pickle.")
    if value.get(b"kind") == b"V":
        raise InvalidType("A structured dtype is not supported.")
    written = value[b"type"]
    written = written.decode(errors="replace") if isinstance(written, bytes) else written
    if not isinstance(value[b"data"], bytes):
        raise InvalidType("A msgpack-numpy array's data must be a bin.")
    array = _from_bytes(value[b"data"], Spec(value.get(b"shape", ()), written), allocate)
    return array if np.dtype(written).isnative else array.byteswap(inplace=True)


def _shaped(array: NDArray, spec: Spec | None) -> NDArray:
    if spec is None or array.shape == spec.shape:
        return array
    if array.size != spec.size:
        raise InvalidValue(f"{spec} takes {spec.size} values, but its data has {array.size}.")
    if array.ndim > 1 and array.size:
        raise InvalidValue(f"The data is nested as {array.shape}, but the shape is {spec.shape}.")
    return array.reshape(spec.shape)


def from_numbers(data: Any) -> NDArray:
    """A number or nested lists, as NumPy would read them."""
    try:
        cells = np.array(data, dtype=object)
    except ValueError as error:
        raise InvalidValue(f"These lists do not form a tensor: {error}") from None
    as_shape(cells.shape)
    flat = cells.ravel().tolist()
    types = set(map(type, flat))
    if list in types:
        raise InvalidValue("These lists do not form a tensor: their lengths differ.")
    if not types <= {bool, int, float, complex}:
        flat = [each if isinstance(each, int | complex) else decode_float(each) for each in flat]
    try:
        array = np.array(flat, dtype=float if float in types and complex not in types else None)
    except OverflowError:
        array = cells
    if array.dtype == object:
        raise OutOfRange("An integer does not fit in 64 bits. Write it as a float.")
    if types == {int} and array.dtype.kind == "f" and min(flat) >= 0:
        array = np.array(flat, dtype=np.uint64)
    return array.reshape(cells.shape)


def _typed(data: Any, dtype: DType) -> NDArray:
    numbers = from_numbers(data)
    if kind_of(dtype) == "c":
        if numbers.size and numbers.shape[-1:] != (2,):
            raise InvalidValue("Each complex number in a tensor's data is a pair: [real, imag].")
        parts = fitted(numbers, np.finfo(dtype).dtype).view(dtype)
        return parts[..., 0] if numbers.size else parts
    if kind_of(dtype) in "iu" and numbers.dtype.kind == "f" and numbers.size:
        # Large integers beside floats have been rounded, so read them again, exactly.
        fitted(np.where(abs(numbers) < 2**53, numbers, numbers * 0), dtype)
        try:
            return np.array(data, dtype=object).astype(dtype)
        except OverflowError:
            raise OutOfRange(f"A value does not fit in {name_of(dtype)}.") from None
    return fitted(numbers, dtype)


def fitted(numbers: NDArray, dtype: DType) -> NDArray:
    """Cast, and refuse a value that changes by more than a float's rounding."""
    with np.errstate(all="ignore"):
        cast = numbers.astype(dtype)
        if kind_of(dtype) in "fc":
            changed = np.isfinite(numbers) & ~np.isfinite(cast)
        else:
            changed = cast != numbers
    if changed.any():
        raise OutOfRange(f"The value {numbers[changed][0]} does not fit in {name_of(dtype)}.")
    return cast


def to_numbers(array: NDArray) -> list[Any]:
    """A flat array as JSON writes it: pairs for complex numbers, words for non-finite ones."""
    if kind_of(array.dtype) == "c":
        pairs = zip(to_numbers(array.real), to_numbers(array.imag), strict=True)
        return [list(pair) for pair in pairs]
    numbers: list[Any] = array.tolist()
    if kind_of(array.dtype) == "f":
        for index in np.flatnonzero(~np.isfinite(array)):
            numbers[index] = to_number(numbers[index])
    return numbers


def to_number(number: float) -> float | str:
    if math.isfinite(number):
        return number
    return next((word for word, value in NON_FINITE.items() if value == number), "NaN")
