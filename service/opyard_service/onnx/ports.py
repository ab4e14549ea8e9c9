"""A model's inputs and outputs, as the operands of an op."""

import keyword
import re
from collections.abc import Callable, Iterable

from opyard._core import onnx as _onnx
from opyard._core.errors import InvalidValue
from opyard._core.onnx import onnx
from opyard._core.schema import Operand
from opyard_service.registry.interface import Interface


def interface_of(
    inputs: Iterable[onnx.ValueInfoProto],
    outputs: Iterable[onnx.ValueInfoProto],
    refuse: Callable[[str], None],
) -> Interface:
    taken: set[str] = set()

    def operand(declared: onnx.ValueInfoProto, side: str) -> Operand:
        type = _as_matrix(declared.type) if side == "output" else declared.type
        kind, tensor = type.WhichOneof("value"), type.tensor_type
        dtype = _onnx.type_name(tensor.elem_type) if tensor.elem_type else None
        if kind not in ("tensor_type", None):
            refuse(f"an {side} of {kind.replace('_', ' ')}")
        elif dtype and _onnx.dtype_of(tensor.elem_type) is None:
            refuse(f"tensors of {dtype}")
        elif not dtype and side == "input":
            raise InvalidValue(f"The input {declared.name[:100]!r} has no element type.")
        name = _identifier(declared.name, taken)
        shape = tuple(map(_length, tensor.shape.dim)) if tensor.HasField("shape") else None
        alias = None if name == declared.name else declared.name
        return Operand(name, dtype=dtype, shape=shape, alias=alias)

    return Interface(
        tuple(operand(each, "input") for each in inputs),
        tuple(operand(each, "output") for each in outputs),
    )


def _as_matrix(type: onnx.TypeProto) -> onnx.TypeProto:
    """Only a ZipMap makes a sequence of maps, and here it gives its matrix."""
    if type.sequence_type.elem_type.HasField("map_type"):
        return onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [None, None])
    return type


def _length(dimension: onnx.TensorShapeProto.Dimension) -> int | str | None:
    """Some exporters write -1 for any length."""
    is_fixed = dimension.HasField("dim_value") and dimension.dim_value >= 0
    return dimension.dim_value if is_fixed else dimension.dim_param or None


def _identifier(label: str, taken: set[str]) -> str:
    name = re.sub(r"\W", "_", label, flags=re.ASCII)
    name = name if name.isidentifier() else f"_{name}"
    while name in taken or keyword.iskeyword(name):
        name += "_"
    taken.add(name)
    return name
