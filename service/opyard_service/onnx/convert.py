"""From an ONNX model to the definition of an op: its interface, its body and its weights."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from opyard._core import onnx as _onnx
from opyard._core.dtypes import NDArray
from opyard._core.errors import InvalidValue
from opyard._core.graph import Graph
from opyard._core.onnx import onnx
from opyard._core.spec import Spec
from opyard_service.onnx.nodes import Conversion, constant_node
from opyard_service.onnx.ports import interface_of
from opyard_service.onnx.statics import static_sources
from opyard_service.onnx.subgraphs import declared_inputs
from opyard_service.registry.definitions import OpDefinition, check_parameters
from opyard_service.registry.snapshot import Snapshot

_MOST_DOC_LENGTH = 16_384


class Converted(NamedTuple):
    definition: OpDefinition
    weights: dict[str, NDArray | onnx.TensorProto]
    """By the id of each variable. A tensor's data is external."""

    def arrays(self, external: Callable[[str], NDArray]) -> dict[str, NDArray]:
        """`external` gives the array for a location."""

        def array(data: NDArray | onnx.TensorProto) -> NDArray:
            if not isinstance(data, onnx.TensorProto):
                return data
            found = external(_onnx.placement(data).get("location", ""))
            if Spec.of(found) != (spec := Spec(data.dims, _onnx.type_name(data.data_type))):
                raise InvalidValue(f"{data.name[:100]!r} is {spec}, and came as {Spec.of(found)}.")
            return found

        return {id: array(data) for id, data in self.weights.items()}


def convert(model: onnx.ModelProto, snapshot: Snapshot) -> Converted:
    """Raises `Rejected`, with every reason at once, for a model that cannot run."""
    if not model.graph.output:
        raise InvalidValue("The model has no outputs.")
    graph, conversion = model.graph, Conversion(model, snapshot)
    declared = declared_inputs(graph)
    check_parameters(len(declared) + len(graph.output), is_model=True)
    inputs, nodes = conversion.outermost(declared)
    interface = interface_of(declared, graph.output, conversion.refuse)
    conversion.raise_refusals()

    small = {
        name: data
        for name, data in conversion.weights.items()
        if not isinstance(data, onnx.TensorProto) and data.size <= _onnx.MOST_INLINE_ELEMENTS
    }
    ports = [(node.name, each) for node, each in zip(inputs, interface.inputs, strict=True)]
    large = [name for name, operand in ports if len(operand.shape or ()) > 1]
    large += conversion.weights.keys() - small.keys()
    static = static_sources(Graph((*inputs, *conversion.sources.values(), *nodes)), large, snapshot)
    operands = [replace(operand, static=name in static) for name, operand in ports]
    for name in static & small.keys():
        del conversion.weights[name]
        conversion.sources[name] = constant_node(name, small[name])

    doc = (model.doc_string or graph.doc_string or "An ONNX model.")[:_MOST_DOC_LENGTH]
    body = Graph((*inputs, *conversion.sources.values(), *nodes))
    interface = replace(interface, inputs=tuple(operands))
    return Converted(OpDefinition(doc=doc, body=body, interface=interface), conversion.weights)
