"""What the installed onnx package says of a node: its schema, its types and its function body."""

import contextlib
import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opyard._core import onnx as _onnx
from opyard._core.errors import InvalidType
from opyard._core.onnx import onnx
from opyard_service.ir.constants import MAX_FOLDED_ELEMENTS

OLDEST_OPSET, NEWEST_OPSET = 7, 29

Schema = onnx.defs.OpSchema
_CONSTANTS = {"value_float": "f4", "value_floats": "f4", "value_int": "i8", "value_ints": "i8"}


def opsets(imported: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(each.domain): each.version for each in imported}


def _domain(spelled: str) -> str:
    return "" if spelled == "ai.onnx" else spelled


def label(node: onnx.NodeProto) -> str:
    return f"{domain}.{node.op_type}" if (domain := _domain(node.domain)) else node.op_type


def schema_of(node: onnx.NodeProto, versions: Mapping[str, int]) -> Schema | None:
    domain = _domain(node.domain)
    with contextlib.suppress(onnx.defs.SchemaError, TypeError):
        return onnx.defs.get_schema(node.op_type, versions.get(domain, 1), domain)
    return None


def why_unknown(schema: Schema, versions: Mapping[str, int]) -> str:
    """Why this version of an op type may not mean what the table takes it to, if it may not."""
    if schema.domain:
        return ""
    if (opset := versions.get("", 1)) < OLDEST_OPSET:
        oldest = onnx.defs.get_schema(schema.name, OLDEST_OPSET)
        is_same = oldest.since_version == schema.since_version
        return "" if is_same else f"opset {opset} is older than {OLDEST_OPSET}"
    if opset > (installed := onnx.defs.onnx_opset_version()):
        return f"opset {opset} is newer than the server's onnx package, which has {installed}"
    is_newer = schema.since_version > NEWEST_OPSET
    return f"opset {schema.since_version} is newer than {NEWEST_OPSET}" if is_newer else ""


def takes_only_tensors(schema: Schema, at: int) -> bool:
    formals = schema.inputs[: at + 1][-1:]
    return all(each.startswith("tensor") for formal in formals for each in formal.types)


def gives_container(schema: Schema, containers: Container[int]) -> bool:
    """Whether it must give a sequence or an optional, if the inputs at `containers` are such."""
    output = schema.outputs[0]
    if schema.name == "ZipMap":  # which here gives its matrix
        return False
    if 0 in containers and output.type_str == schema.inputs[0].type_str:
        return True
    return not any(each.startswith("tensor") for each in output.types)


def resolved(node: onnx.NodeProto, given: Mapping[str, onnx.AttributeProto]) -> onnx.NodeProto:
    """With the enclosing function's attributes filled in, and no absent last inputs or outputs."""
    is_open = any(each.ref_attr_name for each in node.attribute)
    if not (is_open or "" in (*node.input[-1:], *node.output[-1:])):
        return node
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    has_graph = any(each.HasField("g") for each in node.attribute)  # whose outputs match the node's
    for names in () if has_graph else (copy.input, copy.output):
        while names and not names[-1]:
            names.pop()
    del copy.attribute[:]
    for each in node.attribute:
        if (value := given.get(each.ref_attr_name) if each.ref_attr_name else each) is not None:
            copy.attribute.append(value)
            copy.attribute[-1].name = each.name
    return copy


def without(absent: Container[str], nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """A function's nodes, for a call that leaves out some of its inputs."""
    for node in nodes:
        if any(name in absent for name in node.input):
            inputs = ["" if name in absent else name for name in node.input]
            node, original = onnx.NodeProto(), node
            node.CopyFrom(original)
            node.input[:] = inputs
        yield node


def literal(attribute: onnx.AttributeProto) -> Any:
    kinds = onnx.AttributeProto
    match attribute.type:
        case kinds.STRING:
            return attribute.s.decode(errors="replace")
        case kinds.STRINGS:
            return [each.decode(errors="replace") for each in attribute.strings]
        case kinds.INT | kinds.INTS | kinds.FLOAT | kinds.FLOATS:
            return onnx.helper.get_attribute_value(attribute)
        case kinds.TYPE_PROTO:
            return attribute.tp.WhichOneof("value") or ""
    raise InvalidType(f"its attribute {attribute.name[:100]!r} is neither numbers nor text")


def constant(node: onnx.NodeProto) -> onnx.TensorProto | None:
    for each in node.attribute:
        if each.name in _CONSTANTS:
            return onnx.numpy_helper.from_array(np.array(literal(each), _CONSTANTS[each.name]))
        if each.name == "value":
            return each.t
    return None


@dataclass
class Typed:
    """What is known of a value before any call. `Types` fills it in when that is needed."""

    type: onnx.TypeProto | None = None
    data: onnx.TensorProto | None = None

    @classmethod
    def of(cls, tensor: onnx.TensorProto) -> "Typed":
        is_small = math.prod(tensor.dims) <= MAX_FOLDED_ELEMENTS and not _onnx.is_external(tensor)
        type = onnx.helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        return cls(type, tensor if is_small else None)


class Types:
    """Some function bodies depend on their inputs' types. Few models have one, so inference is
    put off until then."""

    def __init__(self) -> None:
        self._pending: list[Any] = []

    def of_outputs(
        self,
        schema: Schema | None,
        node: onnx.NodeProto,
        inputs: Sequence[Typed | None],
        versions: Mapping[str, int],
    ) -> list[Typed]:
        outputs = [Typed() for _ in node.output]

        def infer() -> None:
            given = {name: each for name, each in zip(node.input, inputs, strict=True) if each}
            types = {name: each.type for name, each in given.items() if each.type}
            data = {name: each.data for name, each in given.items() if each.data}
            imported = [onnx.helper.make_opsetid(*each) for each in versions.items()]
            if schema and len(types) == len(given):
                found = onnx.shape_inference.infer_node_outputs(
                    schema, node, types, data, opset_imports=imported
                )
                for name, typed in zip(node.output, outputs, strict=True):
                    typed.type = found.get(name)

        self._pending.append(infer)
        return outputs

    def of_any_shape(self, like: Typed) -> Typed:
        typed = Typed()

        def infer() -> None:
            typed.type = like.type
            if like.type and like.type.HasField("tensor_type"):
                typed.type = onnx.helper.make_tensor_type_proto(
                    like.type.tensor_type.elem_type, None
                )

        self._pending.append(infer)
        return typed

    def body(
        self,
        schema: Schema,
        node: onnx.NodeProto,
        inputs: Sequence[Typed | None],
        versions: Mapping[str, int],
    ) -> onnx.FunctionProto | None:
        """The standard's function for this node, if it has one."""
        known: Any = schema
        depends = known.has_context_dependent_function
        offered = (
            known.context_dependent_function_opset_versions
            if depends
            else known.function_opset_versions
        )
        if not offered:
            return None
        opset = versions.get(schema.domain, 1)
        version = max((each for each in offered if each <= opset), default=min(offered))
        if depends:
            self._catch_up()
            types = [((x and x.type) or onnx.TypeProto()).SerializeToString() for x in inputs]
            try:
                serialized = known.get_context_dependent_function_with_opset_version(
                    version, node.SerializeToString(), types
                )
            except Exception:  # its C++ raises many kinds
                return None
        else:
            serialized = known.get_function_with_opset_version(version)
        function = onnx.FunctionProto.FromString(serialized)
        defaults = (each.default_value for each in schema.attributes.values())
        function.attribute_proto.extend(each for each in defaults if each.name)
        return function if function.node else None

    def _catch_up(self) -> None:
        for infer in self._pending:
            with contextlib.suppress(Exception):  # the type stays unknown, and a call will say why
                infer()
        self._pending.clear()
