"""Opening an ONNX model with its external data, and taking its large tensors out of it."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from opyard._core import onnx as _onnx
from opyard._core.dtypes import NDArray, bytes_of
from opyard._core.errors import InvalidType, InvalidValue
from opyard._core.onnx import onnx

_MOST_FILE_BYTES = 2**31 - 1  # protobuf's limit
_DATA_FIELDS = ("raw_data", "float_data", "int32_data", "int64_data", "double_data", "uint64_data")


def detached(source: Any) -> tuple[onnx.ModelProto, dict[str, NDArray]]:
    """A model from a path, bytes or a ModelProto, and its large tensors by their new locations."""
    model, folder = _opened(source)
    return model, _detach_large_tensors(model, folder)


def _opened(source: Any) -> tuple[onnx.ModelProto, Path | None]:
    """A model that is ours to change, and the folder of its external data."""
    if isinstance(source, onnx.ModelProto):
        model = onnx.ModelProto()
        model.CopyFrom(source)
        return model, None
    if isinstance(source, bytes):
        return _onnx.parse_model(source, "The model"), None
    if not isinstance(source, str | os.PathLike):
        raise InvalidType(
            f"A model is a path, bytes or a ModelProto, not a {type(source).__name__}."
        )
    path = Path(source).expanduser()
    if path.stat().st_size > _MOST_FILE_BYTES:
        raise InvalidValue(
            f"{path} is over 2 GiB, which no ONNX file can be. "
            "Export the model with its weights as external data."
        )
    return _onnx.parse_model(path.read_bytes(), str(path)), path.parent


def _detach_large_tensors(model: onnx.ModelProto, folder: Path | None) -> dict[str, NDArray]:
    """Each is left with a key for its location. Small external tensors move into the model."""
    large: dict[str, NDArray] = {}
    for tensor, domain in _onnx.tensors_of(model):
        is_large = math.prod(tensor.dims) > _onnx.MOST_INLINE_ELEMENTS and domain != _onnx.ML
        is_external = _onnx.is_external(tensor)
        if _onnx.dtype_of(tensor.data_type) is None or not (is_large or is_external):
            continue
        array = _mapped(tensor, folder) if is_external else _onnx.array_of(tensor)
        for field in (*_DATA_FIELDS, "external_data", "data_location"):
            tensor.ClearField(field)
        if is_large:
            large[key := str(len(large))] = array
            tensor.data_location = onnx.TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value=key)
        else:
            tensor.raw_data = bytes_of(array).tobytes()
    return large


def _mapped(tensor: onnx.TensorProto, folder: Path | None) -> NDArray:
    place, dtype = _onnx.placement(tensor), _onnx.dtype_of(tensor.data_type)
    assert dtype is not None
    location, what = Path(place.get("location", "")), f"The tensor {tensor.name[:100]!r}"
    if folder is None:
        raise InvalidValue(f"{what} is in the file {location}. Load the model by its path.")
    # Links are followed, since a model hub's cache is made of them.
    if location.is_absolute() or ".." in location.parts:
        raise InvalidValue(f"{what} is in {location}, which is outside the model's folder.")
    if not (path := folder / location).is_file():
        raise InvalidValue(f"{what} is in {path}, which is missing. It belongs beside the model.")
    offset, nbytes = place.get("offset") or "0", math.prod(tensor.dims) * dtype.itemsize
    if not offset.isdecimal() or place.get("length") not in (None, "", str(nbytes)):
        raise InvalidValue(
            f"{what} is damaged: it has {nbytes:,} bytes, and is said to be {place}."
        )
    with path.open("rb") as file:
        _onnx.check_not_a_pointer(file.read(64), str(path))
    if (size := path.stat().st_size) < (end := int(offset) + nbytes):
        raise InvalidValue(f"{path} is truncated: it has {size:,} bytes, and needs {end:,}.")
    data = np.memmap(path, np.uint8, "r", int(offset), nbytes) if nbytes else np.empty(0, np.uint8)
    return np.asarray(data).view(dtype).reshape(tensor.dims)
