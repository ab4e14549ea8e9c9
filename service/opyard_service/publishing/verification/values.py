"""The values that a kernel is tried on. They are drawn afresh, so no kernel can know them."""

from collections.abc import Callable

import numpy as np

from opyard._dtypes import NDArray, kind_of, name_of
from opyard._spec import Spec

Fill = Callable[[np.random.Generator, Spec], NDArray]


def ordinary(rng: np.random.Generator, spec: Spec) -> NDArray:
    kind = kind_of(spec.dtype)
    if kind in "biu":
        numbers = rng.integers(-9 * (kind == "i"), 2 if kind == "b" else 10, spec.shape)
        return np.asarray(numbers).astype(spec.dtype)
    values = rng.standard_normal(spec.shape)
    values = values + 1j * rng.standard_normal(spec.shape) if kind == "c" else values
    return np.asarray(values).astype(spec.dtype)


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


def tiny(rng: np.random.Generator, spec: Spec) -> NDArray:
    """Where log(1 + x) is not log1p(x)."""
    return _scaled(rng, spec, 1e-3 if name_of(spec.dtype) == "float16" else 1e-7)


def halves(rng: np.random.Generator, spec: Spec) -> NDArray:
    """Ties, for rounding and for comparisons."""
    return np.asarray(rng.integers(-8, 9, spec.shape) / 2).astype(spec.dtype)


def _scaled(rng: np.random.Generator, spec: Spec, scale: float) -> NDArray:
    values = ordinary(rng, spec)
    return values if spec.dtype == bool else np.asarray(values * float(scale)).astype(spec.dtype)


def _spiked(*specials: float) -> Fill:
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


FILLS: tuple[Fill, ...] = (
    ordinary,
    positive,
    negative,
    large,
    huge,
    zeros,
    *(_spiked(each) for each in (0.0, np.nan, np.inf, -np.inf)),
)
DELICATE_FILLS: tuple[Fill, ...] = (tiny, halves)
"""For one function of floats. In a longer formula, a tie may fairly fall either way."""
