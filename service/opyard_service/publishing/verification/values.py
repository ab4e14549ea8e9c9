"""The values that a kernel is tried on. They are drawn afresh, so no kernel can know them."""

import enum
import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from opyard._core.dtypes import NDArray, kind_of, name_of
from opyard._core.spec import Spec

Draw: TypeAlias = Callable[[np.random.Generator, Spec], NDArray]

# In the wider dtypes, the square of each has no digits left for a variance of 1.
_OFFSETS = {"float32": 6e3, "complex64": 6e3, "float64": 1e9, "complex128": 1e9}
_SHORT_OFFSET = 120
_HIGHEST_LEVEL = 250  # of a constant row; float16 holds its square


class Kind(enum.Enum):
    """What the values do to rounding, which the judge must know."""

    RANDOM = enum.auto()
    """Rounding errors mostly cancel, and no value lies on a step of the op."""
    OFFSET = enum.auto()
    """Nearly equal. Errors mostly cancel, but the last bit of a mean may decide a result."""
    LEVEL = enum.auto()
    """The same, but equal as far as a running sum can tell, so errors add up."""
    TIED = enum.auto()
    """Few and exact. Errors add up, but there is one right way to break a tie."""
    SCALED = enum.auto()
    """The same, but ties only once the op has scaled them, which in float64 they may not be."""

    @property
    def is_flat(self) -> bool:
        return self in (Kind.OFFSET, Kind.LEVEL)

    @property
    def is_tied(self) -> bool:
        return self in (Kind.TIED, Kind.SCALED)

    @property
    def adds_up(self) -> bool:
        return self is Kind.LEVEL or self.is_tied


class Fill(NamedTuple):
    draw: Draw
    kind: Kind = Kind.RANDOM


_PERIOD = 2**16 + 1


def ordinary(rng: np.random.Generator, spec: Spec) -> NDArray:
    kind = kind_of(spec.dtype)
    if kind in "biu":
        numbers = rng.integers(-9 * (kind == "i"), 2 if kind == "b" else 10, spec.shape)
        return np.asarray(numbers).astype(spec.dtype)
    values = rng.standard_normal(spec.shape)
    values = values + 1j * rng.standard_normal(spec.shape) if kind == "c" else values
    return np.asarray(values).astype(spec.dtype)


def repeating(draw: Draw, rng: np.random.Generator, array: NDArray) -> NDArray:
    """Fills an array of any size quickly, with drawn values that repeat."""
    drawn = draw(rng, Spec((min(array.size, _PERIOD),), array.dtype))
    for start in range(0, array.size, _PERIOD):
        part = array.reshape(-1)[start : start + _PERIOD]
        part[...] = drawn[: part.size]
    return array


def positive(rng: np.random.Generator, spec: Spec) -> NDArray:
    """For logarithms and roots. Integers are 0 or 1, which most indices and exponents may be."""
    if kind_of(spec.dtype) in "iu":
        return np.asarray(rng.integers(0, 2, spec.shape)).astype(spec.dtype)
    return np.asarray(abs(ordinary(rng, spec))).astype(spec.dtype)


def negative(rng: np.random.Generator, spec: Spec) -> NDArray:
    values = ordinary(rng, spec)
    return np.asarray(-abs(values)).astype(spec.dtype) if kind_of(spec.dtype) in "ifc" else values


def large(rng: np.random.Generator, spec: Spec) -> NDArray:
    return _scaled(rng, spec, 10 if name_of(spec.dtype) == "float16" else 100)


def huge(rng: np.random.Generator, spec: Spec) -> NDArray:
    """Past what an int holds, and not so far that a square overflows. Integers take any bits."""
    if kind_of(spec.dtype) in "iu":
        return np.frombuffer(rng.bytes(spec.nbytes), spec.dtype).reshape(spec.shape).copy()
    return _scaled(rng, spec, 50 if name_of(spec.dtype) == "float16" else 1e10)


def small(rng: np.random.Generator, spec: Spec) -> NDArray:
    """As embeddings are. A norm's epsilon then counts beside the variance."""
    return ordinary(rng, spec) if kind_of(spec.dtype) in "iu" else _scaled(rng, spec, 1e-2)


def tiny(rng: np.random.Generator, spec: Spec) -> NDArray:
    """Where log(1 + x) is not log1p(x)."""
    return _scaled(rng, spec, 1e-3 if name_of(spec.dtype) == "float16" else 1e-7)


def halves(rng: np.random.Generator, spec: Spec) -> NDArray:
    """Ties, for rounding and for comparisons."""
    if kind_of(spec.dtype) in "biu":
        return ordinary(rng, spec)
    return np.asarray(rng.integers(-8, 9, spec.shape) / 2).astype(spec.dtype)


def constant(rng: np.random.Generator, spec: Spec) -> NDArray:
    """Along every axis."""
    return np.full(spec.shape, _levels(rng, Spec((), spec.dtype)))


def constant_rows(rng: np.random.Generator, spec: Spec) -> NDArray:
    return np.full(spec.shape, _levels(rng, Spec((*spec.shape[:-1], 1)[: spec.ndim], spec.dtype)))


def offset(rng: np.random.Generator, spec: Spec, most: float = math.inf) -> NDArray:
    """A small spread about a large mean, where E[x^2] - E[x]^2 is not the variance."""
    values = ordinary(rng, spec)
    if kind_of(spec.dtype) in "biu":
        return values if spec.dtype == bool else np.asarray(values + np.iinfo(spec.dtype).max // 2)
    mean = min(_OFFSETS.get(name_of(spec.dtype), _SHORT_OFFSET), most)
    return np.asarray(values + mean * rng.uniform(0.5, 1)).astype(spec.dtype)


def modest_offset(rng: np.random.Generator, spec: Spec) -> NDArray:
    """So small that a running sum of it all still has digits for the spread. On wide rows, a larger
    one hides a wrong variance behind the error of a right mean."""
    digits = 53 if name_of(spec.dtype) in ("float64", "complex128") else 24
    return offset(rng, spec, 2**digits / (4 * max(spec.size, 1)))


def far_below_zero(rng: np.random.Generator, spec: Spec) -> NDArray:
    """Every exponential is 0, unless the true maximum is subtracted first."""
    if kind_of(spec.dtype) == "i":
        return np.asarray(-1 - positive(rng, spec))
    if kind_of(spec.dtype) in "bu":
        return positive(rng, spec)
    scale = 40 if name_of(spec.dtype) == "float16" else 1e10
    # Neighbours stay apart, so that a row of two is not nearly constant by chance.
    is_odd = sum(np.indices(spec.shape, sparse=True)) % 2
    return np.asarray(-scale * (3 + 2 * is_odd + rng.random(spec.shape))).astype(spec.dtype)


def masked(rng: np.random.Generator, spec: Spec) -> NDArray:
    """Below any finite number that a maximum might start from."""
    if kind_of(spec.dtype) == "f":
        return np.full(spec.shape, -np.inf, spec.dtype)
    return positive(rng, spec)


def _levels(rng: np.random.Generator, spec: Spec) -> NDArray:
    """Of either sign. In float64, a sum of copies of one is exact."""
    if kind_of(spec.dtype) in "biu":
        return ordinary(rng, spec)
    levels = _HIGHEST_LEVEL ** rng.random(spec.shape) * rng.choice((-1, 1), spec.shape)
    return np.asarray(levels, np.float32).astype(spec.dtype)


def _scaled(rng: np.random.Generator, spec: Spec, scale: float) -> NDArray:
    values = ordinary(rng, spec)
    return values if spec.dtype == bool else np.asarray(values * float(scale)).astype(spec.dtype)


def _spiked(*specials: float) -> Draw:
    def spiked(rng: np.random.Generator, spec: Spec) -> NDArray:
        """A few, so that most sums and rows stay finite."""
        values = ordinary(rng, spec)
        if spec.size and (kind_of(spec.dtype) == "f" or not any(specials)):
            count = min(spec.size // 8 + 1, 8)
            values.reshape(-1)[rng.integers(0, spec.size, count)] = rng.choice(specials, count)
        return values

    return spiked


def zeros(_: np.random.Generator, spec: Spec) -> NDArray:
    return np.zeros(spec.shape, spec.dtype)


ORDINARY, POSITIVE = Fill(ordinary), Fill(positive)
TINY = Fill(tiny)
"""For one function of floats."""
EXTREMES = (
    POSITIVE,
    *map(Fill, (negative, large, huge, zeros)),
    *(Fill(_spiked(each)) for each in (0.0, np.nan, np.inf, -np.inf)),
)
ROWS = (
    Fill(constant, Kind.LEVEL),
    Fill(constant_rows, Kind.LEVEL),
    Fill(offset, Kind.LEVEL),
    Fill(modest_offset, Kind.OFFSET),
    Fill(small),
    Fill(far_below_zero),
    Fill(masked),
    Fill(halves, Kind.TIED),
)
"""For every width."""
