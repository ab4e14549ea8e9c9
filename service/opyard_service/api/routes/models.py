"""The route that registers an ONNX model."""

import base64
import binascii
from typing import Any

import numpy as np

from opyard._core.dtypes import NDArray
from opyard._core.errors import InvalidType, InvalidValue
from opyard._core.wire.unpacking import Reserve
from opyard_service.api import replies
from opyard_service.api.requests import ModelUpload
from opyard_service.api.routes.ops import registered
from opyard_service.api.routes.tensors import host_array
from opyard_service.api.routing import Context, Reply, Routes
from opyard_service.devices.memory.pool import Reservation
from opyard_service.registry.definitions import check_name

_COPIES = 3
"""Of a file's weights at once: in the parsed message, as bytes, and as arrays."""

routes = Routes()


@routes.add("PUT /v1/models/{op}", ModelUpload, replies.Model, "write")
def register_model(context: Context, upload: ModelUpload, op: str) -> Reply:
    """Convert an ONNX model, and register it as an op. Doing so again changes nothing."""
    with Reservation(context.engine.host_pool) as room:
        return _register(context, upload, op, room.grow)


def _register(context: Context, upload: ModelUpload, op: str, reserve: Reserve) -> Reply:
    from opyard._core.onnx import parse_model
    from opyard_service.onnx.convert import convert
    from opyard_service.onnx.footprint import reserve_parsed

    author = context.writer_of(op)
    check_name(op, "a model")
    data = _bytes(context, upload.model, reserve)
    reserve_parsed(data, reserve)
    model = parse_model(data, "The model")
    del data
    converted = convert(model, context.engine.registry.snapshot)
    if upload.dry_run:
        return {"op": None}

    def external(location: str) -> NDArray:
        if location not in upload.tensors:
            raise InvalidValue(
                f"The model has external data at {location[:200]!r}, and the server opens no "
                "files. Give it in tensors, or send the model with load_onnx or opyard push."
            )
        return host_array(context, upload.tensors[location])

    definition, weights = converted.definition, converted.arrays(external)
    return {"op": registered(context, author, op, definition, weights, replace=upload.replace)}


def _bytes(context: Context, written: Any, reserve: Reserve) -> bytes:
    if isinstance(written, str):
        reserve(_COPIES * len(written) * 3 // 4)
        try:
            return base64.b64decode(written)
        except (binascii.Error, ValueError) as error:
            raise InvalidValue(f"model is not valid base64: {error}.") from None
    if isinstance(written, bytes | memoryview):
        reserve(_COPIES * len(written))
        return bytes(written)
    if (array := host_array(context, written)).dtype != np.uint8:
        raise InvalidType("model is the file's bytes: base64 text, a bin or a tensor of uint8.")
    reserve(_COPIES * array.nbytes)
    return array.tobytes()
