"""The attributes that the adaptations of `ai.onnx.ml` take, from those that a node has."""

from collections.abc import Container
from typing import Any

import numpy as np

from opyard._core import onnx as _onnx
from opyard._core.errors import InvalidValue
from opyard._core.onnx import onnx
from opyard_service.onnx import standard
from opyard_service.onnx.ml.ensembles import READERS


def prepared(node: onnx.NodeProto, tensors: Container[str]) -> list[onnx.AttributeProto]:
    """The lists that `tensors` names become tensors, and so are stored as weights are. Trees become
    tables. An error completes "The op type is refused, as"."""
    given = [each for each in node.attribute if not _is_empty(each)]
    if node.op_type != "ZipMap" and any(map(_is_text, given)):
        raise InvalidValue(
            "it has text labels or categories, and tensors here hold only numbers. Encode them as "
            "integers before you fit the model, as scikit-learn's LabelEncoder and OrdinalEncoder "
            "do, and export it again."
        )
    if read := READERS.get(node.op_type):
        return [_attribute(*each) for each in read({x.name: _value(x) for x in given}).items()]
    return [
        _attribute(x.name, _value(x)) if x.name in tensors and not x.HasField("t") else x
        for x in given
    ]


def _is_empty(attribute: onnx.AttributeProto) -> bool:
    is_list = attribute.type in (attribute.INTS, attribute.FLOATS, attribute.STRINGS)
    return is_list and not (attribute.ints or attribute.floats or attribute.strings)


def _is_text(attribute: onnx.AttributeProto) -> bool:
    return attribute.name.endswith("_strings") or attribute.t.data_type == onnx.TensorProto.STRING


def _value(attribute: onnx.AttributeProto) -> Any:
    match attribute.type:
        case attribute.INTS:
            return np.array(attribute.ints, np.int64)
        case attribute.FLOATS:
            return np.array(attribute.floats, np.float32)
        case attribute.STRINGS:
            return list(attribute.strings)
        case attribute.TENSOR if _onnx.is_external(attribute.t):
            raise InvalidValue(f"its {attribute.name[:100]} is external. Send it with load_onnx.")
        case attribute.TENSOR:
            return _onnx.array_of(attribute.t).ravel()
    return standard.literal(attribute)


def _attribute(name: str, value: Any) -> onnx.AttributeProto:
    is_array = isinstance(value, np.ndarray)
    return onnx.helper.make_attribute(
        name, onnx.numpy_helper.from_array(value) if is_array else value
    )
