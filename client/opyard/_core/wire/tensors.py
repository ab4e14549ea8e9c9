"""The ways in which a request may write a tensor."""

import functools
import io
import itertools
import math
import reprlib
import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opyard._core.dtypes import FLOAT64, INT64, DType, NDArray, as_dtype, kind_of, name_of
from opyard._core.errors import InvalidType, InvalidValue, OutOfRange
from opyard._core.lengths import Owner, symbolic
from opyard._core.limits import LIMITS, require_rank
from opyard._core.spec import Spec, as_shape
from opyard._core.wire.frames import Allocator, clamp_bools
from opyard._core.wire.literals import NON_FINITE, decode_float, require_keys
from opyard._core.yielding import yielding


@dataclass(slots=True)
class TensorId:
    """A resident tensor."""

    id: str


@dataclass(frozen=True, slots=True)
class Weak:
    """Numbers that came with no dtype, and so take that of the tensors beside them."""

    array: NDArray


def encode_spec(spec: Spec, length: Callable[[int], Any] = int) -> dict[str, Any]:
    """By default, a symbolic length is fixed."""
    described = {"dtype": name_of(spec.dtype), "shape": tuple(map(length, spec.shape))}
    return {**described, "weak": True} if spec.weak else described


def decode_spec(described: dict[str, Any]) -> Spec:
    if None in (shape := described["shape"]):
        owner = Owner()
        shape = [symbolic(owner.suppose(), owner) if n is None else n for n in shape]
    return Spec(shape, described["dtype"], weak=described.get("weak", False))


def decode_tensor(value: Any, allocate: Allocator) -> NDArray | Weak | TensorId | Spec:
    """An array, a bare list or number, a resident tensor, or a spec with no data."""
    if isinstance(value, np.ndarray):
        return value
    if not isinstance(value, dict):
        require_rank((array := from_numbers(value, allocate)).ndim)
        return Weak(array)
    if "id" in value:
        # A reply's description of a resident tensor can be sent back as it is.
        if len(value) > 1:
            require_keys("A resident tensor", value, {"id"}, _DESCRIPTION)
        if not isinstance(value["id"], str):
            raise InvalidType("A tensor's id is a string.")
        return TensorId(value["id"])
    if type(data := value.get("data")) is bytes and (spec := _usual_spec(value)):
        return _from_bytes(data, spec, allocate)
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
    if isinstance(data, _BINS) and spec is not None:
        array = _from_bytes(data, spec, allocate)
    elif isinstance(data, np.ndarray):
        if Spec.of(data) != spec:
            raise InvalidValue(f"The tensor is {spec}, but its data is {Spec.of(data)}.")
        array = data
    else:
        array = _shaped(_typed(data, dtype, allocate), spec)
        require_rank(array.ndim)
    return Weak(array) if weak else array


_DESCRIPTION = {"name", "dtype", "shape", "device", "ttl", "sbp", "placement"}
_INT = {int}
_LISTS = {list, tuple}
_RAGGED = "These lists do not form a tensor: their lengths differ."
_BINS = (bytes, memoryview)
_AT_ONCE = 2**15
"""Python's lock is held while so many numbers are converted, and they have temporaries."""


def _usual_spec(tensor: dict[Any, Any]) -> Spec | None:
    """If it has just a dtype, a shape and data, as most have, and they need no closer look."""
    dtype, shape = tensor.get("dtype"), tensor.get("shape")
    if len(tensor) != 3 or type(dtype) is not str or type(shape) is not list:
        return None
    is_plain = len(shape) <= LIMITS.rank and _INT.issuperset(map(type, shape))
    return _spec(dtype, *shape) if is_plain else None


@functools.lru_cache(maxsize=256)
def _spec(dtype: str, *shape: int) -> Spec:
    return Spec(shape, as_dtype(dtype))


def _from_bytes(data: bytes | memoryview, spec: Spec, allocate: Allocator) -> NDArray:
    if len(data) != spec.nbytes:
        raise InvalidValue(f"{spec} takes {spec.nbytes} bytes, but its data has {len(data)}.")
    if isinstance(data, memoryview):  # which was read into an array of its own
        array = np.frombuffer(data, np.uint8).view(spec.dtype).reshape(spec.shape)
    else:
        array = allocate(spec.shape, spec.dtype)
        io.BytesIO(data).readinto(array)  # type: ignore[arg-type]
    if spec.dtype.kind == "b":
        clamp_bools(array)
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
    if not isinstance(value[b"data"], _BINS):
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


def from_numbers(data: Any, allocate: Allocator = np.empty) -> NDArray:
    """A number or nested lists, as NumPy would read them."""
    if type(data) is float or (type(data) is int and abs(data) < 2**63):  # as in many warm calls
        (array := allocate((), FLOAT64 if type(data) is float else INT64))[()] = data
        return array
    shape, flat = _unnested(data)
    flat, types = _numbers(flat)
    dtype = _inferred(flat, types)
    array = allocate(as_shape(shape), dtype)
    if dtype.kind in "fc":
        _fill(array, flat, lambda part: _as_floats(part, dtype))
    else:
        _fill(array, flat, lambda part: np.array(part, dtype))
    return array


def _parts(items: Sequence[Any], length: int = _AT_ONCE) -> Iterable[Sequence[Any]]:
    if len(items) <= length:
        return (items,)
    return (items[at : at + length] for at in yielding(range(0, len(items), length)))


def _distinct(key: Callable[[Any], Any], items: Sequence[Any]) -> set[Any]:
    found = set[Any]()
    for part in _parts(items):
        found.update(map(key, part))
    return found


def _unnested(data: Any) -> tuple[list[int], Sequence[Any]]:
    """The lengths of nested lists, and their items, as deep as the first of them goes."""
    shape: list[int] = []
    flat: Sequence[Any] = [data]
    while flat and type(flat[0]) in _LISTS:
        if not _distinct(type, flat) <= _LISTS or len(_distinct(len, flat)) > 1:
            raise InvalidValue(_RAGGED)
        shape.append(len(flat[0]))
        flat = flat[0] if len(flat) == 1 else _joined(flat)
    return shape, flat


def _numbers(flat: Sequence[Any]) -> tuple[Sequence[Any], set[type]]:
    """The items as Python's numbers, and their types."""
    if (types := _distinct(type, flat)) & _LISTS:
        raise InvalidValue(_RAGGED)
    if np.ndarray in types:
        raise InvalidType("A list holds numbers, not a tensor. Join tensors with stack.")
    if not types <= {bool, int, float, complex}:
        flat = [each if isinstance(each, int | complex) else decode_float(each) for each in flat]
        types = _distinct(type, flat)
    return flat, types


def _joined(rows: Sequence[Sequence[Any]]) -> list[Any]:
    joined: list[Any] = []
    for part in _parts(rows, _AT_ONCE // (len(rows[0]) + 1) + 1):
        joined += itertools.chain.from_iterable(part)
    return joined


def _fill(array: NDArray, flat: Sequence[Any], convert: Callable[[Sequence[Any]], NDArray]) -> None:
    target = array.reshape(-1)
    for values in map(convert, _parts(flat)):
        target[: len(values)] = values
        target = target[len(values) :]


def _inferred(flat: Sequence[Any], types: set[type]) -> DType:
    if complex in types:
        return np.dtype(complex)
    if not types or not all(issubclass(each, int) for each in types):
        return np.dtype(float)
    if types == {bool}:
        return np.dtype(bool)
    low = min(min(part) for part in _parts(flat))
    high = max(max(part) for part in _parts(flat))
    if low < -(2**63) or high >= 2**64:
        raise OutOfRange("An integer does not fit in 64 bits. Write it as a float.")
    return np.dtype(np.int64 if high < 2**63 else np.uint64 if low >= 0 else float)


def _as_floats(flat: Sequence[Any], dtype: DType = FLOAT64) -> NDArray:
    try:
        return np.array(flat, dtype)
    except OverflowError:
        raise OutOfRange("An integer does not fit in float64.") from None


def _as_reals(items: Sequence[Any]) -> NDArray:
    """`struct` checks and converts them in a quarter of the time, if none is a word or a fault."""
    try:
        return np.frombuffer(struct.Struct(f"{len(items)}d").pack(*items))
    except struct.error:
        return _as_floats(_numbers(items)[0])


def _typed(data: Any, dtype: DType, allocate: Allocator) -> NDArray:
    lengths, flat = _unnested(data)
    shape = as_shape(lengths)
    if kind_of(dtype) == "f":
        array = allocate(shape, dtype)
        _fill(array, flat, lambda part: fitted(_as_reals(part), dtype))
        return array
    flat = _numbers(flat)[0]
    if kind_of(dtype) == "c":
        if flat and shape[-1:] != (2,):
            raise InvalidValue("Each complex number in a tensor's data is a pair: [real, imag].")
        array, real = allocate(shape[:-1] if flat else shape, dtype), np.finfo(dtype).dtype
        _fill(array, flat, lambda part: fitted(_as_floats(part), real).view(dtype))
    else:
        array = allocate(shape, dtype)
        _fill(array, flat, lambda part: _as_integers(part, dtype))
    return array


def _as_integers(flat: Sequence[Any], dtype: DType) -> NDArray:
    numbers = from_numbers(flat)
    if kind_of(dtype) == "b" or numbers.dtype.kind != "f":
        return fitted(numbers, dtype)
    # Large integers beside floats have been rounded, so read them again, exactly.
    fitted(numbers[~np.isfinite(numbers) | (abs(numbers) < 2**53)], dtype)
    try:
        return np.array(list(map(int, flat)), dtype)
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
