"""Reading ONNX's messages, for the client and the server. This needs the extra `onnx`."""

from collections.abc import Iterator

from opyard._core.dtypes import NAMES, DType, NDArray, as_dtype
from opyard._core.errors import InvalidValue, Unavailable

try:
    import onnx as onnx
except ImportError as error:
    raise Unavailable(
        f"Loading a model needs the onnx package, in the client and in the server ({error}). "
        'Install "opyard[onnx]", or for a client alone "opyard-client[onnx]".'
    ) from None

from google.protobuf.message import DecodeError, Message

MOST_INLINE_ELEMENTS = 4096
"""A larger tensor travels apart from its model, and so cannot decide a shape."""
ML = "ai.onnx.ml"
"""The server reads the tensors of this domain's nodes as it loads, so they never travel apart."""
_LFS_POINTER = b"version https://git-lfs"
_SPELLINGS = {"FLOAT": "float32", "DOUBLE": "float64"}


def check_not_a_pointer(start: bytes, what: str) -> None:
    if start.startswith(_LFS_POINTER):
        raise InvalidValue(
            f"{what} is a Git LFS pointer, and not the file that it stands for. "
            "Run `git lfs pull`, or download the file itself."
        )


def parse_model(data: bytes, what: str) -> onnx.ModelProto:
    check_not_a_pointer(data, what)
    try:
        model = onnx.ModelProto.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        model = onnx.ModelProto()
    # A file that was cut between two fields still parses. The opsets come after the graph.
    if not (model.HasField("graph") and model.opset_import):
        raise InvalidValue(f"{what} is truncated, or is not an ONNX model ({len(data):,} bytes).")
    _mend_text(model)
    return model


def _mend_text(message: Message) -> None:
    """Protobuf gives bytes for text that is not UTF-8, such as a name in a Windows code page."""
    for field, value in message.ListFields():
        if field.type == field.TYPE_MESSAGE:
            for each in [value] if isinstance(value, Message) else value:
                _mend_text(each)
        elif field.type == field.TYPE_STRING and isinstance(value, bytes):
            setattr(message, field.name, _text(value))
        elif field.type == field.TYPE_STRING and not isinstance(value, str):
            value[:] = list(map(_text, value))


def _text(value: str | bytes) -> str:
    return value if isinstance(value, str) else value.decode(errors="backslashreplace")


def type_name(code: int) -> str:
    """Our name for an element type, or else ONNX's."""
    known = onnx.TensorProto.DataType
    name = known.Name(code) if code in known.values() else f"type {code}"
    return _SPELLINGS.get(name, name.lower())


def dtype_of(code: int) -> DType | None:
    return as_dtype(name) if (name := type_name(code)) in NAMES else None


def is_external(tensor: onnx.TensorProto) -> bool:
    return tensor.data_location == onnx.TensorProto.EXTERNAL


def placement(tensor: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def array_of(tensor: onnx.TensorProto) -> NDArray:
    assert not is_external(tensor), "onnx would open the path"
    try:
        return onnx.numpy_helper.to_array(tensor)
    except (ValueError, TypeError, OverflowError) as error:
        raise InvalidValue(f"The tensor {tensor.name[:100]!r} is damaged: {error}") from None


def tensors_of(model: onnx.ModelProto) -> Iterator[tuple[onnx.TensorProto, str]]:
    """Each with the domain of the node whose attribute it is, if it is one."""
    yield from _tensors_in(model.graph)
    for function in model.functions:
        yield from _tensors_in(function)


def _tensors_in(
    holder: onnx.GraphProto | onnx.FunctionProto,
) -> Iterator[tuple[onnx.TensorProto, str]]:
    """Its initializers and its nodes' attributes, and those of the graphs inside it."""
    yield from ((each, "") for each in getattr(holder, "initializer", ()))
    attributes = [(each, "") for each in getattr(holder, "attribute_proto", ())]
    attributes += ((each, node.domain) for node in holder.node for each in node.attribute)
    for attribute, domain in attributes:
        if attribute.HasField("t"):
            yield attribute.t, domain
        if attribute.HasField("g"):
            yield from _tensors_in(attribute.g)
