"""The ways in which a request may write a tensor."""

import itertools
import math
import reprlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from opyard._dtypes import DType, NDArray, as_dtype, bytes_of, kind_of, name_of
from opyard._errors import InvalidType, InvalidValue, OutOfRange
from opyard._limits import require_rank
from opyard._spec import OpenSpec, Shape, Spec, as_shape, lengths_of
from opyard._wire.frames import Allocator
from opyard._wire.literals import NON_FINITE, decode_float, require_keys


@dataclass(slots=True)
class TensorId:
    """A resident tensor."""

    id: str


@dataclass(frozen=True, slots=True)
class Weak:
    """Numbers that came with no dtype, and so take that of the tensors beside them."""

    array: NDArray


def encode_spec(spec: Spec) -> dict[str, Any]:
    described = {"dtype": name_of(spec.dtype), "shape": lengths_of(spec)}
    return {**described, "weak": True} if spec.weak else described


def decode_spec(described: dict[str, Any]) -> Spec:
    if None in described["shape"]:
        return OpenSpec(described["shape"], described["dtype"])
    return Spec(described["shape"], described["dtype"], weak=described.get("weak", False))


def decode_tensor(value: Any, allocate: Allocator) -> NDArray | Weak | TensorId | Spec:
    """An array, a bare list or number, a resident tensor, or a spec with no data."""
    if isinstance(value, np.ndarray):
        return value
    if not isinstance(value, dict):
        require_rank((array := from_numbers(value)).ndim)
        return Weak(array)
    if "id" in value:
        # A reply's description of a resident tensor can be sent back as it is.
        if len(value) > 1:
            require_keys("A resident tensor", value, {"id"}, _DESCRIPTION)
        if not isinstance(value["id"], str):
            raise InvalidType("A tensor's id is a string.")
        return TensorId(value["id"])
    if b"nd" in value:
        return _from_msgpack_numpy(value, allocate)
    require_keys("A tensor", value, {"dtype"}, {"shape", "data", "name", "weak"})
    dtype, shape, data = as_dtype(value["dtype"]), value.get("shape"), value.get("data")
    if "shape" in value and (not isinstance(shape, list) or bool in map(type, shape)):
        raise InvalidType(f"A shape is a list of integers, not {reprlib.repr(shape)}.")
    if not isinstance(weak := value.get("weak", False), bool):
        raise InvalidType(f"A tensor's weak is true or false, not {reprlib.repr(weak)}.")
    if shape is None and not isinstance(data, list | int | float | str):
        raise InvalidValue("A tensor lacks the key 'shape'.")
    require_rank(len(shape or ()))
    if "data" not in value:
        return Spec(shape or (), dtype, weak=weak)
    spec = None if shape is None else Spec(shape, dtype)
    if isinstance(data, bytes) and spec is not None:
        array = _from_bytes(data, spec, allocate)
    elif isinstance(data, np.ndarray):
        if Spec.of(data) != spec:
            raise InvalidValue(f"The tensor is {spec}, but its data is {Spec.of(data)}.")
        array = data
    else:
        array = _shaped(_typed(data, dtype), spec)
        require_rank(array.ndim)
    return Weak(array) if weak else array


_DESCRIPTION = {"name", "dtype", "shape", "device", "ttl", "sbp", "placement"}
_LISTS = {list, tuple}


def _from_bytes(data: bytes, spec: Spec, allocate: Allocator) -> NDArray:
    if len(data) != spec.nbytes:
        raise InvalidValue(f"{spec} takes {spec.nbytes} bytes, but its data has {len(data)}.")
    array = allocate(spec.shape, spec.dtype)
    raw = np.frombuffer(data, np.uint8)
    bytes_of(array)[:] = raw != 0 if spec.dtype == bool else raw
    return array


def _from_msgpack_numpy(value: dict[Any, Any], allocate: Allocator) -> NDArray:
    require_keys("A msgpack-numpy array", value, {b"nd", b"type", b"data"}, {b"kind", b"shape"})
    if isinstance(kind := value.get(b"kind"), np.ndarray):
        raise InvalidType("A msgpack-numpy array's kind is a letter, not a tensor.")
    if kind == b"O":
        raise InvalidType("The dtype object is not supported: its data is a pickle.")
    if kind == b"V":
        raise InvalidType("A structured dtype is not supported.")
    written = value[b"type"]
    written = written.decode(errors="replace") if isinstance(written, bytes) else written
    if not isinstance(value[b"data"], bytes):
        raise InvalidType("A msgpack-numpy array's data must be a bin.")
    require_rank((spec := Spec(value.get(b"shape", ()), written)).ndim)
    array = _from_bytes(value[b"data"], spec, allocate)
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
    shape, flat = _flattened(data)
    return _inferred(flat).reshape(shape)


def _flattened(data: Any) -> tuple[Shape, list[Any]]:
    """The shape of nested lists, and the Python numbers in them."""
    shape, flat = [], [data]
    while (types := set(map(type, flat))) & _LISTS:
        if not types <= _LISTS or len(set(map(len, flat))) > 1:
            raise InvalidValue("These lists do not form a tensor: their lengths differ.")
        shape.append(len(flat[0]))
        flat = list(itertools.chain.from_iterable(flat))
    if np.ndarray in types:
        raise InvalidType("A list holds numbers, not a tensor. Join tensors with stack.")
    if not types <= {bool, int, float, complex}:
        flat = [each if isinstance(each, int | complex) else decode_float(each) for each in flat]
    return as_shape(shape), flat


def _inferred(flat: list[Any]) -> NDArray:
    types = set(map(type, flat))
    if types & {float, complex}:
        return _as_floats(flat, complex if complex in types else float)
    array = np.array(flat)
    if array.dtype == object:
        raise OutOfRange("An integer does not fit in 64 bits. Write it as a float.")
    if flat and array.dtype.kind == "f" and min(flat) >= 0:
        return np.array(flat, dtype=np.uint64)
    return array


def _as_floats(flat: list[Any], kind: type[float] | type[complex] = float) -> NDArray:
    try:
        return np.array(flat, dtype=kind)
    except OverflowError:
        raise OutOfRange("An integer does not fit in float64.") from None


def _typed(data: Any, dtype: DType) -> NDArray:
    shape, flat = _flattened(data)
    if kind_of(dtype) == "c":
        if flat and shape[-1:] != (2,):
            raise InvalidValue("Each complex number in a tensor's data is a pair: [real, imag].")
        pairs = fitted(_as_floats(flat), np.finfo(dtype).dtype).view(dtype)
        return pairs.reshape(shape[:-1] if flat else shape)
    if kind_of(dtype) == "f":
        return fitted(_as_floats(flat), dtype).reshape(shape)
    numbers = _inferred(flat)
    if kind_of(dtype) == "b" or numbers.dtype.kind != "f":
        return fitted(numbers, dtype).reshape(shape)
    # Large integers beside floats have been rounded, so read them again, exactly.
    fitted(numbers[~np.isfinite(numbers) | (abs(numbers) < 2**53)], dtype)
    try:
        return np.array(list(map(int, flat)), dtype).reshape(shape)
    except OverflowError:
        raise OutOfRange(f"A value does not fit in {name_of(dtype)}.") from None


def fitted(numbers: NDArray, dtype: DType) -> NDArray:
    """Cast, and refuse a value that changes by more than a float's rounding."""
    with np.errstate(all="ignore"):
        if kind_of(dtype) in "fc":
            cast = numbers.astype(dtype)
            changed = np.isfinite(numbers) & ~np.isfinite(cast)
        else:
            cast = numbers.real.astype(dtype)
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
