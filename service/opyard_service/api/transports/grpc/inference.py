"""An inference's messages, in the terms of the route that HTTP's callers use."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from opyard._core.dtypes import NDArray
from opyard._core.errors import InvalidValue, LimitExceeded, Malformed
from opyard._core.limits import require_rank
from opyard._core.spec import Spec
from opyard._core.wire.chunked import filling
from opyard._core.wire.frames import Buffer
from opyard_service.api.kserve.app import model_route_of
from opyard_service.api.kserve.bodies import raw_bytes
from opyard_service.api.kserve.messages import blaming, spec_of
from opyard_service.api.routing import Context, Reply, reply_of
from opyard_service.api.transports.bodies import Room
from opyard_service.api.transports.grpc.schema import MESSAGES
from opyard_service.api.transports.grpc.wire import MAX_FIELDS, delimited_fields, field_head, parsed
from opyard_service.api.transports.prepared_calls import LONGEST_HEADER, PreparedCalls, key_of

MAX_MESSAGE_BYTES = 2**31 - 1  # protobuf's limit

_REQUEST, _REPLY, _STREAMED = (MESSAGES[x] for x in ("InferRequest", "InferReply", "StreamReply"))
_ID, _RAW_INPUT = (
    _REQUEST.DESCRIPTOR.fields_by_name[x].number for x in ("id", "raw_input_contents")
)
_RAW_OUTPUT = _REPLY.DESCRIPTOR.fields_by_name["raw_output_contents"].number
_INNER_REPLY = _STREAMED.DESCRIPTOR.fields_by_name["infer_response"].number
_FINAL = {"triton_final_response": {"bool_param": True}}
_CONTENTS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    **{each: f"{each.lower()}_contents" for each in ("INT64", "UINT64", "FP32", "FP64")},
}


class Inference:
    """One request. Its header is all of it but its id and its raw tensors, so that a call which
    has been seen is not parsed or checked again."""

    def __init__(self, named: dict[str, str], *, is_streamed: bool) -> None:
        """`named` is given the model's name, for the log."""
        self._named, self._is_streamed, self._id = named, is_streamed, ""

    def answer(self, context: Context, known: PreparedCalls, data: bytes, room: Room) -> bytes:
        header, raws = self._split(data)
        # What is too long to be remembered is cut, which leaves it too long.
        key = key_of(context, header[: LONGEST_HEADER + 1], len(raws))
        if (call := known.get(key)) and list(map(len, raws)) == _sizes(call.layout):
            self._named.update(call.found[1])
            reply = call.answer(context, _arrays(raws, call.layout, room))
        else:
            request = parsed(_REQUEST, header, room.grow)
            found = model_route_of("POST /infer", request.model_name, request.model_version)
            self._named.update(found[1])
            arrays = _arrays(raws, _layout(request.inputs, raws), room)
            reply = known.run(context, found, _document(request, arrays), key, arrays)
        return self._encoded(reply_of(reply), room)

    def failure(self, detail: str) -> bytes:
        """For a stream, which goes on."""
        reply = {"id": self._id, "parameters": _FINAL}
        encoded: bytes = _STREAMED(error_message=detail, infer_response=reply).SerializeToString()
        return encoded

    def _split(self, data: bytes) -> tuple[bytes, list[memoryview]]:
        view, kept, raws, last = memoryview(data), [], [], 0
        for number, start, value, end in delimited_fields(data):
            if number == _RAW_INPUT:
                raws.append(view[value:end])
            elif number == _ID:
                self._id = _text(view[value:end])
            else:
                continue
            kept.append(view[last:start])
            last = end
        return b"".join([*kept, view[last:]]), raws

    def _encoded(self, reply: Reply, room: Room) -> bytes:
        message = _REPLY(
            model_name=reply["model_name"],
            model_version=reply["model_version"],
            id=self._id,
            parameters=_FINAL if self._is_streamed else None,
        )
        tensors: list[Buffer] = []
        for output in reply["outputs"]:
            message.outputs.add(
                name=output["name"], datatype=output["datatype"], shape=output["shape"]
            )
            raw = raw_bytes(output["data"] if "data" in output else output["binary_data"])
            tensors += field_head(_RAW_OUTPUT, len(raw)), raw
        pieces = [message.SerializeToString(), *tensors]
        if self._is_streamed:
            pieces.insert(0, field_head(_INNER_REPLY, sum(map(len, pieces))))
        if (size := sum(map(len, pieces))) > MAX_MESSAGE_BYTES:
            raise LimitExceeded(f"The reply has {size:,} bytes, and gRPC carries under 2 GiB.")
        room.grow(size)
        return b"".join(pieces)


def _text(data: memoryview) -> str:
    try:
        return str(data, "utf-8")
    except UnicodeDecodeError:
        raise Malformed("The id is not UTF-8.") from None


def _sizes(layout: Iterable[Any]) -> list[int]:
    return [dtype.itemsize * math.prod(shape) for shape, dtype in layout]


def _layout(inputs: Sequence[Any], raws: Sequence[memoryview]) -> list[Any]:
    if not raws:
        return []
    if len(raws) != len(inputs):
        raise InvalidValue(f"There are {len(inputs)} inputs, and {len(raws)} raw_input_contents.")
    layout = []
    for tensor, raw in zip(inputs, raws, strict=True):
        with blaming("input", tensor.name):
            spec = _spec(tensor)
            if tensor.contents.ListFields():
                raise InvalidValue("It has both contents and raw_input_contents.")
            if len(raw) != spec.nbytes:
                raise InvalidValue(f"{spec} takes {spec.nbytes} bytes, not {len(raw)}.")
        layout.append((spec.shape, spec.dtype))
    return layout


def _spec(tensor: Any) -> Spec:
    require_rank(len(tensor.shape))
    return spec_of(tensor.datatype, list(tensor.shape))


def _arrays(raws: Sequence[memoryview], layout: Iterable[Any], room: Room) -> list[NDArray]:
    """Copies, since a tensor lies at any offset in its message."""
    arrays = list(itertools.starmap(room.pool.empty, layout))
    for target, raw in zip(filling(arrays), raws, strict=True):
        target[:] = raw
    return arrays


def _document(request: Any, arrays: Sequence[NDArray]) -> dict[str, Any]:
    inputs = []
    for tensor, array in itertools.zip_longest(request.inputs, arrays):
        with blaming("input", tensor.name):
            described = {"datatype": tensor.datatype, "shape": list(_spec(tensor).shape)}
            described["data"] = _contents(tensor) if array is None else array
        inputs.append({**_named(tensor), **described})
    outputs = list(map(_named, request.outputs))
    return {"inputs": inputs, "outputs": outputs, "parameters": values_of(request.parameters)}


def _named(tensor: Any) -> dict[str, Any]:
    return {"name": tensor.name, "parameters": values_of(tensor.parameters) or None}


def _contents(tensor: Any) -> list[Any]:
    wanted = _CONTENTS.get(tensor.datatype, "raw_input_contents")
    given = {field.name: values for field, values in tensor.contents.ListFields()}
    if given.keys() - {wanted}:
        raise InvalidValue(f"{tensor.datatype} goes in {wanted}, and not in {' or '.join(given)}.")
    return list(given.get(wanted, ()))


def values_of(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """One with no value is left out."""
    if len(parameters) > MAX_FIELDS:
        raise LimitExceeded(f"A map has at most {MAX_FIELDS:,} keys.")
    return {key: value for key, each in parameters.items() for _, value in each.ListFields()}
