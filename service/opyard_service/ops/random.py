"""Seeded random numbers. Each is a hash of its position, so any part can be drawn by itself."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import FLOAT32, FLOAT64, INT64, INTEGERS, DType, kind_of, name_of
from opyard._core.errors import InvalidType, InvalidValue
from opyard._core.spec import Shape, Spec
from opyard_service.ir.rules import AxisRule, Map
from opyard_service.ops.common import (
    BUILTINS,
    broadcast,
    broadcast_axes,
    cast,
    elementwise_workspace,
    positions,
)
from opyard_service.ops.elementwise import binary_samples
from opyard_service.registry.op import Call, Sample, sample
from opyard_service.registry.signatures import Dims

STREAMS = 2**63
"""A draw that needs more than 64 bits takes the rest from its stream plus this."""

_INT32, _UINT32, _UINT64 = map(np.dtype, ("int32", "uint32", "uint64"))
_LOW_WORD = 2**32 - 1
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = 0x1BD11BDA
PRECISION = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}
"""The bits of each float's significand."""

# The rounds are written out, so that a loop around them vectorises.
_THREEFRY = """
#define MIX(bits) a += b, b = (b << bits | b >> (32 - bits)) ^ a
INLINE uint64_t threefry(uint64_t key, uint64_t counter) {
  const uint32_t k0 = key >> 32, k1 = key, k2 = k0 ^ k1 ^ 0x1bd11bda;
  uint32_t a = (uint32_t)(counter >> 32) + k0, b = (uint32_t)counter + k1;
  MIX(13), MIX(15), MIX(26), MIX(6), a += k1, b += k2 + 1;
  MIX(17), MIX(29), MIX(16), MIX(24), a += k2, b += k0 + 2;
  MIX(13), MIX(15), MIX(26), MIX(6), a += k0, b += k1 + 3;
  MIX(17), MIX(29), MIX(16), MIX(24), a += k1, b += k2 + 4;
  MIX(13), MIX(15), MIX(26), MIX(6), a += k2, b += k0 + 5;
  return (uint64_t)a << 32 | b;
}
#undef MIX
"""


def _integers_to_uint64(call: Call) -> list[DType]:
    if any(kind_of(x.dtype) not in "iu" for x in call.given):
        raise call.unsupported("It takes integers.")
    return [_UINT64, _UINT64]


@BUILTINS.op(
    promote=_integers_to_uint64,
    non_contiguous=True,
    axis_rule=broadcast_axes,
    loop_rule=lambda _: Map("threefry({0}, {1})", costly=True, helpers=_THREEFRY),
    sample_rule=binary_samples,
    workspace_rule=elementwise_workspace,
)
def threefry(key: Spec, counter: Spec) -> Spec:
    """64 random bits for each pair: Threefry-2x32 with 20 rounds, and the high words first."""
    return Spec(broadcast(key, counter), _UINT64)


@threefry.reference
def threefry_reference(xp: Any, key: Any, counter: Any, *, out: Any) -> None:
    k0, k1, a, b = (half.astype(_UINT32) for x in (key, counter) for half in (x >> 32, x))
    keys = (k0, k1, k0 ^ k1 ^ _KEY_PARITY)
    a, b = a + k0, b + k1
    for turn in range(1, 6):
        for bits in _ROTATIONS[(turn - 1) % 2]:
            a = a + b
            b = (b << bits | b >> 32 - bits) ^ a
        a, b = a + keys[turn % 3], b + keys[(turn + 1) % 3] + turn
    out[...] = a.astype(_UINT64) << 32 | b


draw = functools.partial(
    BUILTINS.op, dtypes=INTEGERS, no_grad=True, has_stream=True, axis_rule=lambda _: AxisRule(((),))
)


def _drawn(seed: Spec, shape: Dims, dtype: DType, stream: int | None) -> Spec:
    if seed.shape:
        raise InvalidValue(f"A seed is one integer, not {seed}.")
    if stream is not None and not 0 <= stream < STREAMS:
        raise InvalidValue(f"A stream is from 0 to 2**63 - 1, not {stream}.")
    return Spec(shape, dtype)


def _float(dtype: DType | None) -> DType:
    if dtype and kind_of(dtype) != "f":
        raise InvalidType(f"These numbers are floats, not {name_of(dtype)}. Use random_integers.")
    return dtype or FLOAT64


def _bits(seed: Array, shape: Shape, stream: int) -> Any:
    """The counters are a sum of one table for each axis, so fused code keeps none in memory. They
    start from the key, or draws of one shape would share them, and so store them."""
    if not math.prod(shape):
        return xp.zeros(shape, _UINT64)
    tables = [
        (cast(positions(length), _UINT64) * math.prod(shape[axis + 1 :])).reshape(
            length, *[1] * (len(shape) - axis - 1)
        )
        for axis, length in enumerate(shape)
    ]
    key = xp.threefry(seed, stream if isinstance(stream, Array) else np.uint64(stream))
    return xp.threefry(key, functools.reduce(xp.add, tables, key))


def _fractions(bits: Any, dtype: DType) -> Any:
    """As many leading bits as the dtype holds exactly, so that none rounds up to 1."""
    kept = PRECISION[name_of(dtype)]
    whole, wide = (INT64, FLOAT64) if dtype == FLOAT64 else (_INT32, FLOAT32)
    return cast(cast(cast(bits >> 64 - kept, whole), wide) * 2.0**-kept, dtype)


def _float_samples(dtype: DType) -> Iterator[Sample]:
    yield sample(Spec((), dtype), (5, 67), "float32")
    yield sample(Spec((), dtype), (), stream=STREAMS - 1)
    yield sample(Spec((), dtype), (0, 3), "float16")


@draw(sample_rule=_float_samples)
def random_uniform(
    seed: Spec, shape: Dims, dtype: DType | None = None, stream: int | None = None
) -> Spec:
    """Floats from 0 up to 1, float64 by default. They depend only on `seed`, `stream` and their
    positions. By default, each draw in a function has a stream of its own."""
    return _drawn(seed, shape, _float(dtype), stream)


@BUILTINS.expander(random_uniform)
def uniform_from_bits(seed: Array, *, shape: Dims, dtype: DType | None, stream: int) -> Any:
    return _fractions(_bits(seed, shape, stream), _float(dtype))


@draw(sample_rule=_float_samples)
def random_normal(
    seed: Spec, shape: Dims, dtype: DType | None = None, stream: int | None = None
) -> Spec:
    """Normal floats of mean 0 and variance 1. The arguments are as for `random_uniform`."""
    return _drawn(seed, shape, _float(dtype), stream)


@BUILTINS.expander(random_normal)
def normal_by_box_muller(seed: Array, *, shape: Dims, dtype: DType | None, stream: int) -> Any:
    """In float64, so that rounding to a narrower float hides how math libraries differ."""
    u, v = (_fractions(_bits(seed, shape, stream + more), FLOAT64) for more in (0, STREAMS))
    return cast(xp.sqrt(-2 * xp.log(1 - u)) * xp.cos(math.tau * v), _float(dtype))


@draw()
def random_integers(
    seed: Spec,
    shape: Dims,
    low: int,
    high: int,
    dtype: DType | None = None,
    stream: int | None = None,
) -> Spec:
    """Integers from `low` up to `high`, which is left out, and int64 by default. The other
    arguments are as for `random_uniform`."""
    dtype = dtype or INT64
    if kind_of(dtype) not in "iu":
        raise InvalidType(f"These numbers are integers, not {name_of(dtype)}.")
    if not np.iinfo(dtype).min <= low < high <= np.iinfo(dtype).max + 1:
        raise InvalidValue(f"From {low} up to {high} is no range of {name_of(dtype)}.")
    return _drawn(seed, shape, dtype, stream)


@BUILTINS.expander(random_integers)
def integers_by_scaling(
    seed: Array, *, shape: Dims, low: int, high: int, dtype: DType | None, stream: int
) -> Any:
    """The whole part of span times a fraction, which has at least 32 bits more than the span."""
    span, bits = high - low, _bits(seed, shape, stream)
    if span == 2**64:
        offset = bits
    elif span <= 2**32:
        offset = _high_half(bits, span)
    else:
        rest = _high_half(_bits(seed, shape, stream + STREAMS), span)
        offset = _high_half(bits, span) + (bits * span + rest < rest)
    return cast(offset + low % 2**64, dtype or INT64)


def _high_half(x: Any, factor: int) -> Any:
    """Of a product of 128 bits."""
    (x1, x0), (f1, f0) = ((each >> 32, each & _LOW_WORD) for each in (x, factor))
    middle = x1 * f0 + (x0 * f0 >> 32)
    if not f1:
        return middle >> 32
    return x1 * f1 + (middle >> 32) + (x0 * f1 + (middle & _LOW_WORD) >> 32)


@random_integers.samples
def random_integers_samples(dtype: DType) -> Iterator[Sample]:
    yield sample(Spec((), dtype), (5, 67), -3, 10, "int8")
    yield sample(Spec((), dtype), 67, -(2**62), 2**63 - 5, stream=3)
    yield sample(Spec((), dtype), (0, 3), 0, 2)
