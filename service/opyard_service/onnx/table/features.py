"""The op types of `ai.onnx.ml` that prepare features. Their lists of numbers come as tensors."""

import math
from typing import Any

import numpy as np

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import FLOAT32, FLOAT64, INT64, kind_of
from opyard._core.errors import InvalidType, InvalidValue
from opyard._core.spec import Spec
from opyard_service.onnx.table.common import adapts, require_lengths
from opyard_service.ops.common import cast
from opyard_service.registry.signatures import Ints, Strs


def as_floats(x: Array) -> Any:
    """Doubles stay so."""
    return x if x.dtype == FLOAT64 else cast(x, FLOAT32)


def as_rows(x: Array) -> Any:
    """A vector is one row."""
    if x.ndim not in (1, 2):
        raise InvalidValue(f"It takes a row of features or a matrix of them, not {Spec.of(x)}.")
    return x if x.ndim == 2 else x[None]


def _for_each_feature(x: Array, name: str, values: Array) -> Any:
    if values.size == 1:
        return values.reshape(())
    if x.shape[-1:] != values.shape:
        raise InvalidValue(f"{name} has {values.size} entries, which does not suit {Spec.of(x)}.")
    return values


@adapts("ai.onnx.ml.Scaler")
def scaler(x: Array, offset: Array | None = None, scale: Array | None = None) -> Any:
    y = as_floats(x)
    if offset is not None:
        y = y - _for_each_feature(x, "offset", offset)
    if scale is not None:
        y = y * _for_each_feature(x, "scale", scale)
    return cast(y, FLOAT32)


@adapts("ai.onnx.ml.Normalizer", when="norm in ('MAX', 'L1', 'L2')")
def normalizer(x: Array, *, norm: str = "MAX") -> Any:
    """As in scikit-learn, MAX is of the magnitudes, and a row of zeros stays so."""
    y = as_floats(x)
    if norm == "L2":
        size = xp.sqrt(xp.sum(y * y, axis=-1, keepdims=True))
    else:
        size = (xp.max if norm == "MAX" else xp.sum)(abs(y), axis=-1, keepdims=True)
    return cast(y / xp.where(size == 0, 1, size), FLOAT32)


@adapts("ai.onnx.ml.Binarizer")
def binarizer(x: Array, *, threshold: float = 0.0) -> Any:
    return cast(x > threshold, x.dtype)


@adapts("ai.onnx.ml.Imputer", to="where")
def imputer(
    x: Array,
    imputed_value_floats: Array | None = None,
    imputed_value_int64s: Array | None = None,
    *,
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Any:
    if kind_of(x.dtype) == "f":
        name, values = "imputed_value_floats", imputed_value_floats
        is_missing = xp.isnan(x) if math.isnan(replaced_value_float) else x == replaced_value_float
    else:
        name, values = "imputed_value_int64s", imputed_value_int64s
        is_missing = x == replaced_value_int64
    if values is None:
        raise InvalidType(f"It needs {name} for {Spec.of(x)}.")
    return xp.where(is_missing, cast(_for_each_feature(x, name, values), x.dtype), x)


@adapts("ai.onnx.ml.ArrayFeatureExtractor", to="take")
def array_feature_extractor(x: Array, indices: Array) -> Any:
    return xp.take(x[None] if x.ndim == 1 else x, xp.reshape(indices, (indices.size,)), axis=-1)


@adapts("ai.onnx.ml.FeatureVectorizer", to="concat", when="min(inputdimensions) >= 0")
def feature_vectorizer(inputs: list[Array], *, inputdimensions: Ints) -> Any:
    """Each input is cut to its count of columns, or filled up with zeros."""
    require_lengths(len(inputs), inputdimensions=inputdimensions)
    parts = []
    for x, width in zip(inputs, inputdimensions, strict=True):
        rows = xp.reshape(x, (x.shape[0], math.prod(x.shape[1:]))) if x.ndim > 1 else as_rows(x)
        part = cast(rows[:, :width], FLOAT32)
        parts.append(xp.pad(part, (0, 0, 0, width - part.shape[1])))
    return xp.concat(parts, axis=1)


@adapts("ai.onnx.ml.OneHotEncoder")
def one_hot_encoder(x: Array, cats_int64s: Array, *, zeros: int = 1) -> Any:
    """A float loses its fraction, and NaN is in no category."""
    is_on = cast(x, INT64)[..., None] == cats_int64s
    if kind_of(x.dtype) == "f":
        is_on = is_on & (abs(x) < 2.0**63)[..., None]
    if not zeros:
        xp.require(xp.any(is_on, axis=-1), "A value is in none of the encoder's categories.")
    return cast(is_on, FLOAT32)


@adapts("ai.onnx.ml.LabelEncoder", to="searchsorted")
def label_encoder(
    x: Array,
    keys_tensor: Array | None = None,
    keys_int64s: Array | None = None,
    keys_floats: Array | None = None,
    values_tensor: Array | None = None,
    values_int64s: Array | None = None,
    values_floats: Array | None = None,
    default_tensor: Array | None = None,
    *,
    default_int64: int = -1,
    default_float: float = -0.0,
    default_string: str = "",
) -> Any:
    """NaN may be a key. Of equal keys, the last counts."""
    keys = _only("keys", keys_tensor, keys_int64s, keys_floats)
    values = _only("values", values_tensor, values_int64s, values_floats)
    if keys.ndim != 1 or not keys.size or values.shape != keys.shape:
        raise InvalidValue(f"It needs a value for each key, and has {values.size} for {keys.size}.")
    if default_tensor is None:
        default: Any = np.array(default_float if kind_of(values.dtype) == "f" else default_int64)
    else:
        default = default_tensor.reshape(())
    order = xp.argsort(keys, stable=True)
    keys, values = xp.take(keys, order), xp.take(values, order)
    at = xp.searchsorted(keys, x, side="right") - 1
    key = xp.take(keys, at)
    is_known = (key == x) | ((key != key) & (x != x))
    return xp.where(is_known, xp.take(values, at), cast(default, values.dtype))


def _only(name: str, *forms: Array | None) -> Array:
    given = [each for each in forms if each is not None]
    if len(given) != 1:
        raise InvalidValue(f"It needs one list of {name}, and has {len(given)}.")
    return given[0]


@adapts("ai.onnx.ml.ZipMap")
def zip_map(x: Array, *, classlabels_int64s: Ints = (), classlabels_strings: Strs = ()) -> Any:
    """In place of a map for each row, it gives the matrix, whose columns are in the keys' order."""
    rows = as_rows(x)
    require_lengths(rows.shape[1], classlabels=classlabels_int64s or classlabels_strings)
    return rows
