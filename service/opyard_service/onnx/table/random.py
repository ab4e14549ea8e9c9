"""Op types that draw random numbers: fresh ones at each call, or with `seed` the same ones."""

from typing import Any

import numpy as np

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import FLOAT32, FLOAT64, DType, as_dtype, widened
from opyard._core.errors import InvalidValue
from opyard_service.ir.builder import recording_builder
from opyard_service.ir.inspection import constant_of
from opyard_service.onnx.table.common import Header, adapts
from opyard_service.ops.common import cast
from opyard_service.registry.signatures import Ints

_INT32 = as_dtype("int32")


def _key(seed: float | None) -> Any:
    return recording_builder().fresh_seed() if seed is None else np.float64(seed).view(np.uint64)


@adapts("RandomUniform", to="random_uniform")
def uniform(
    *,
    shape: Ints,
    dtype: DType = FLOAT32,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Any:
    return xp.random_uniform(_key(seed), shape, dtype) * (high - low) + low


@adapts("RandomUniformLike", to="random_uniform")
def uniform_like(
    x: Header,
    *,
    dtype: DType | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
) -> Any:
    return uniform(shape=x.shape, dtype=dtype or x.dtype, low=low, high=high, seed=seed)


@adapts("RandomNormal", to="random_normal")
def normal(
    *,
    shape: Ints,
    dtype: DType = FLOAT32,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Any:
    return xp.random_normal(_key(seed), shape, dtype) * scale + mean


@adapts("RandomNormalLike", to="random_normal")
def normal_like(
    x: Header,
    *,
    dtype: DType | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Any:
    return normal(shape=x.shape, dtype=dtype or x.dtype, mean=mean, scale=scale, seed=seed)


@adapts("Bernoulli", to="random_uniform")
def bernoulli(p: Array, *, dtype: DType | None = None, seed: float | None = None) -> Any:
    return cast(xp.random_uniform(_key(seed), p.shape, FLOAT64) < p, dtype or p.dtype)


@adapts("Multinomial", to="random_uniform", when="sample_size > 0")
def multinomial(
    logits: Array, *, dtype: DType = _INT32, sample_size: int = 1, seed: float | None = None
) -> Any:
    """A class whose logit is not finite is never drawn, as in ONNX Runtime."""
    if logits.ndim != 2:
        raise InvalidValue(f"The input has the shape [batch, classes], not {logits.shape}.")
    finite = xp.where(xp.isfinite(logits), cast(logits, FLOAT64), -np.inf)
    ends = xp.cumulative_sum(xp.exp(finite - xp.max(finite, axis=1, keepdims=True)), axis=1)
    places = xp.random_uniform(_key(seed), (logits.shape[0], sample_size)) * ends[:, -1:]
    return cast(xp.sum(ends[:, None, :-1] <= places[..., None], axis=-1), dtype)


@adapts("Dropout")
def dropout(
    data: Array,
    ratio: Array | None = None,
    training_mode: Array | None = None,
    *,
    seed: int | None = None,
    opset: int,
) -> Any:
    if training_mode is None or constant_of(training_mode.reshape(())) is False:
        return data, xp.full(data.shape, 1, bool if opset >= 10 else data.dtype)
    if ratio is not None and not 0 <= (constant_of(ratio.reshape(())) or 0) < 1:
        raise InvalidValue("The ratio is from 0 up to 1, which is left out.")
    wide = widened(data.dtype)
    given = wide.type(0.5) if ratio is None else cast(ratio.reshape(()), wide)
    dropped = xp.where(training_mode.reshape(()), given, 0)
    is_kept = xp.random_uniform(_key(seed), data.shape, FLOAT32) >= dropped
    return cast(cast(data, wide) * is_kept * (1 / (1 - dropped)), data.dtype), is_kept
