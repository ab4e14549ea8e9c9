"""What is known of a tensor without its data."""

import functools
import math
import operator
import re
import reprlib
from collections.abc import Iterable
from typing import Any, SupportsIndex, TypeAlias

from opyard._core.dtypes import DType, Promotable, as_dtype, kind_of, name_of
from opyard._core.errors import InvalidType, InvalidValue, LimitExceeded
from opyard._core.lengths import Length, hint, is_supposed, structure

Shape: TypeAlias = tuple[int, ...]

MAX_RANK = 32  # NumPy broadcasts no more, and a native kernel's Tensor has room for no more
MAX_ELEMENTS = 2**58  # 16 bytes each still fit a signed 64-bit count

_INT = frozenset([int])
_WEAK_TYPES: dict[str, Promotable] = {"i": int, "u": int, "f": float, "c": complex}


class Spec:
    """A shape and a dtype.

    A weak spec stands for a Python number, which takes the dtype of the array beside it. A length
    may be symbolic, and is then at least 2 unless it depends on data.
    """

    __slots__ = ("_hash", "dtype", "shape", "size", "weak")

    def __init__(self, shape: Iterable[SupportsIndex], dtype: Any, *, weak: bool = False) -> None:
        self._set(as_shape(shape), as_dtype(dtype), weak)

    def _set(self, shape: Shape, dtype: DType, weak: bool) -> None:
        self.shape, self.dtype, self.weak, self.size = shape, dtype, weak, math.prod(shape)
        is_plain = type(self.size) is int and self.size
        self._hash = hash((shape if is_plain else structure(shape), dtype, weak))

    @classmethod
    def of(cls, array: Any) -> "Spec":
        """The spec of anything that has a shape and a dtype."""
        return cls(array.shape, array.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Spec):
            return NotImplemented
        return self.shape == other.shape and self.dtype == other.dtype and self.weak == other.weak

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        """A dtype's hash differs from one process to the next."""
        return functools.partial(Spec, weak=self.weak), (self.shape, self.dtype)

    def __repr__(self) -> str:
        return f"Spec({self.shape}, {name_of(self.dtype)!r}{', weak=True' if self.weak else ''})"

    def __str__(self) -> str:
        return f"{name_of(self.dtype)}[{','.join(map(repr, self.shape))}]"


def spec_of_bytes(nbytes: int) -> Spec:
    """For working memory, of which no rule asks anything. So a symbolic size needs no guard."""
    (spec := Spec.__new__(Spec))._set((nbytes,), as_dtype("uint8"), weak=False)
    return spec


def as_shape(lengths: Iterable[SupportsIndex]) -> Shape:
    try:
        shape: Any = tuple(lengths)
        if not _INT.issuperset(map(type, shape)):
            shape = tuple(map(_as_length, shape))
    except TypeError:
        raise InvalidType(f"A shape is a list of integers, not {reprlib.repr(lengths)}.") from None
    if len(shape) > MAX_RANK:
        raise LimitExceeded(f"A tensor has at most {MAX_RANK} axes, and this has {len(shape)}.")
    size = 1
    for length in shape:
        if type(length) is not int and is_supposed(length):
            continue
        if length < 0:
            raise InvalidValue(f"The shape {shape} has a negative length.")
        size *= length or 1
    if size > MAX_ELEMENTS:
        raise LimitExceeded(f"A tensor of shape {shape} is too large for any memory.")
    checked: Shape = shape
    return checked


def _as_length(given: Any) -> Any:
    """Lengths of 0 and 1 are never symbolic, since so much code treats them apart."""
    if type(given) is Length and (is_supposed(given) or (hint(given) >= 2 and given >= 2)):
        return given
    return operator.index(given)


def broadcast_shapes(*shapes: Shape) -> Shape:
    """As NumPy's. Of two equal lengths it gives the one that is not symbolic."""
    result: list[int] = []
    for shape in shapes:
        result[:0] = [1] * (len(shape) - len(result))
        for axis, length in enumerate(shape, len(result) - len(shape)):
            if length is result[axis] or length == 1:
                continue
            if result[axis] != 1 and result[axis] != length:
                listed = " and ".join(map(str, shapes))
                raise InvalidValue(f"The shapes {listed} cannot be broadcast to a single shape.")
            if result[axis] == 1 or type(length) is int:
                result[axis] = length
    return tuple(result)


def parse_spec(text: str) -> Spec | None:
    """Read `float32[2,3]`, as `str(spec)` writes it. Other text gives None."""
    match = re.fullmatch(r"\s*(\w+)\s*\[([\d\s,]*)\]\s*", text)
    return Spec(map(int, re.findall(r"\d+", match[2])), match[1]) if match else None


def promotable(spec: Spec) -> Promotable:
    """How `spec` takes part in promotion."""
    return _WEAK_TYPES.get(kind_of(spec.dtype), spec.dtype) if spec.weak else spec.dtype
