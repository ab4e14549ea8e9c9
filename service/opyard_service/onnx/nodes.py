"""From ONNX's nodes to ours.

Each node becomes a call of the adaptation for its type. Functions, the model's and the standard's,
are inlined. Nothing here knows what any op type computes.
"""

import itertools
import re
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from opyard._core import onnx as _onnx
from opyard._core.dtypes import NDArray, name_of
from opyard._core.errors import InvalidCall, InvalidValue, Rejected, within
from opyard._core.graph import INPUT, OUTPUT, VARIABLE, Node, Ref
from opyard._core.limits import LIMITS, exceeded, set_by
from opyard._core.onnx import onnx
from opyard_service.ir import imports
from opyard_service.ir.bodies import Inlining
from opyard_service.ir.constants import MAX_FOLDED_ELEMENTS
from opyard_service.onnx import standard, subgraphs
from opyard_service.onnx.ml.attributes import prepared
from opyard_service.onnx.order import needed_nodes
from opyard_service.onnx.standard import Typed
from opyard_service.registry.declarations import Import
from opyard_service.registry.snapshot import Snapshot

_MOST_NESTED = 8
"""A loop's body is traced several times for each trace of the body around it."""

_NOWHERE = Ref("")
"""The output of a node that is refused."""


@dataclass
class _Value:
    source: Ref | onnx.TensorProto
    """A tensor becomes a node when it is first read."""
    typed: Typed = field(default_factory=Typed)
    is_container: bool = False
    """It is known to be a sequence or an optional."""


@dataclass(frozen=True)
class _Scope:
    """A graph, or one call of a function."""

    values: ChainMap[str, _Value]
    opsets: Mapping[str, int]
    attributes: Mapping[str, onnx.AttributeProto] = field(default_factory=dict)
    caller: str = ""
    """The node of the model that this is the body of."""
    calls: int = 0
    depth: int = 0
    """How many graphs are around it."""

    def __getitem__(self, name: str) -> _Value:
        if name not in self.values:
            raise InvalidValue(f"The model reads {name[:100]!r} before any node produces it.")
        return self.values[name]


class Conversion:
    def __init__(self, model: onnx.ModelProto, snapshot: Snapshot) -> None:
        self._model, self._snapshot = model, snapshot
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._types = standard.Types()
        self._counts: dict[str, int] = {}
        self._visits = itertools.count()
        self._inlining = Inlining(sum(each.ByteSize() for each in model.functions))
        self._refusals: dict[str, None] = {}
        self.sources: dict[str, Node] = {}
        """Constants and weights, which belong to the outermost graph."""
        self.weights: dict[str, NDArray | onnx.TensorProto] = {}

    def outermost(self, declared: Sequence[onnx.ValueInfoProto]) -> tuple[list[Node], list[Node]]:
        """A node for each of the model's inputs, and then its calls and output nodes."""
        scope = _Scope(ChainMap(), standard.opsets(self._model.opset_import))
        inputs = [Node(self._fresh(each.name), INPUT) for each in declared]
        for each, node in zip(declared, inputs, strict=True):
            scope.values[each.name] = _Value(Ref(node.name), Typed(each.type))
        nodes, results = self._graph(self._model.graph, scope)
        for each, result in zip(self._model.graph.output, results, strict=True):
            if result.is_container and each.type.WhichOneof("value") in ("tensor_type", None):
                self.refuse("an output that is a sequence or an optional")
        return inputs, nodes

    def refuse(self, reason: str) -> None:
        self._refusals[reason] = None

    def raise_refusals(self) -> None:
        if self._refusals:
            listed = "".join(f"\n  {reason[:300]}" for reason in sorted(self._refusals)[:200])
            raise Rejected(f"This model cannot run here. What is not supported:{listed}")

    def _fresh(self, wanted: str) -> str:
        """A name that a node may have, as near to the model's own as it can be."""
        name = base = re.sub(r"[^\w.:-]+", ".", wanted, flags=re.ASCII).strip(".")[-100:] or "node"
        while name in self._counts:
            self._counts[base] += 1
            name = f"{base}:{self._counts[base]}"
        self._counts[name] = 0
        return name

    def _graph(self, graph: onnx.GraphProto, scope: _Scope) -> tuple[list[Node], list[_Value]]:
        """The calls and the output nodes of a graph."""
        if graph.sparse_initializer:
            self.refuse("sparse initializers")
            scope.values.update({x.values.name: _Value(_NOWHERE) for x in graph.sparse_initializer})
        scope.values.update({tensor.name: _stored(tensor) for tensor in graph.initializer})
        nodes = self._nodes(needed_nodes(graph), scope)
        results = [scope[each.name] for each in graph.output]
        nodes += [Node(self._fresh("output"), OUTPUT, [self._ref(each)]) for each in results]
        return nodes, results

    def _nodes(self, protos: Iterable[onnx.NodeProto], scope: _Scope) -> list[Node]:
        nodes: list[Node] = []
        for proto in protos:
            if next(self._visits) == (most := LIMITS.graph_nodes):
                detail = f"A model has at most {most:,} nodes, with its functions'."
                raise exceeded("graph_nodes", detail)
            for each in proto.attribute:
                if given := scope.attributes.get(each.ref_attr_name):
                    self._inlining.add(given.ByteSize())
            node = standard.resolved(proto, scope.attributes)
            outputs = self._node(node, scope, nodes) or [_Value(_NOWHERE) for _ in node.output]
            scope.values.update({n: x for n, x in zip(node.output, outputs, strict=False) if n})
        return nodes

    def _node(self, node: onnx.NodeProto, scope: _Scope, nodes: list[Node]) -> list[_Value] | None:
        """Add what stands for it to `nodes`, and give its outputs, or None if it is refused."""
        inputs = [scope[name] if name else None for name in node.input]
        name, label = scope.caller or node.name or node.op_type, standard.label(node)
        if function := self._functions.get((node.domain, node.op_type, node.overload)):
            return self._inlined(function, node, inputs, replace(scope, caller=name), nodes)
        if label == "Constant":
            tensor = standard.constant(node)
            return [_stored(tensor)] if tensor else self._refused("Constant, sparse or of strings")
        schema, why = standard.schema_of(node, scope.opsets), ""
        foreign = self._snapshot.adaptations.get((f"onnx.{label}", None, None))
        if schema and (why := standard.why_unknown(schema, scope.opsets)):
            return self._refused(f"{label}: {why}")
        typed = [each.typed if each else None for each in inputs]
        if isinstance(foreign, Import) and label in subgraphs.FORMS:
            return self._control(node, foreign, inputs, name, scope, nodes)
        containers = [at for at, each in enumerate(inputs) if each and each.is_container]
        if schema and any(standard.takes_only_tensors(schema, at) for at in containers):
            raise InvalidValue(f"The {label} {name[:100]!r} is given no tensor, but needs one.")
        if isinstance(foreign, Import):
            try:
                kwargs = self._attributes(node, foreign)
                imports.check_attributes(foreign, kwargs)
                imports.parameters_for(foreign, len(inputs))
            except InvalidCall as error:
                why = f": {error}"
            else:
                version = schema.since_version if schema else scope.opsets.get(node.domain, 1)
                kwargs[imports.OPSET] = version
                args = [each and self._ref(each) for each in inputs]
                nodes.append(Node(self._fresh(name), foreign.op, args, kwargs))
                types = self._types.of_outputs(schema, node, typed, scope.opsets)
                is_container = bool(schema and standard.gives_container(schema, containers))
                return _outputs(nodes[-1], types, is_container=is_container)
        if schema and (function := self._types.body(schema, node, typed, scope.opsets)):
            return self._inlined(function, node, inputs, replace(scope, caller=name), nodes)
        for inner in (each.g for each in node.attribute if each.HasField("g")):
            self._survey(inner, scope)
        return self._refused(label + why)

    def _refused(self, reason: str) -> list[_Value] | None:
        self.refuse(reason)
        return None

    def _survey(self, graph: onnx.GraphProto, scope: _Scope) -> None:
        """Find what else would be refused, inside a node that is."""
        given = {each.name: _Value(_NOWHERE, Typed(each.type)) for each in graph.input}
        self._graph(graph, replace(scope, values=scope.values.new_child(given)))

    def _attributes(self, node: onnx.NodeProto, foreign: Import) -> dict[str, Any]:
        kinds = {each.name: each.type for each in foreign.signature.parameters}
        kwargs: dict[str, Any] = (
            {imports.OUTPUTS: len(node.output)} if len(node.output) != 1 else {}
        )
        tensors = [each.name for each in foreign.signature.inputs]
        for each in prepared(node, tensors) if node.domain == _onnx.ML else node.attribute:
            if each.HasField("g") and kinds.get(each.name) == "Graph":
                continue
            if each.HasField("t"):
                kwargs[each.name] = self._ref(_stored(each.t))
            elif kinds.get(each.name) != "DType":
                kwargs[each.name] = standard.literal(each)
            elif each.i and _onnx.dtype_of(each.i) is None:
                raise InvalidValue(f"it has {each.name}={_onnx.type_name(each.i)}")
            elif each.i:
                kwargs[each.name] = _onnx.type_name(each.i)
        return kwargs

    def _inlined(
        self,
        function: onnx.FunctionProto,
        node: onnx.NodeProto,
        inputs: Sequence[_Value | None],
        outer: _Scope,
        nodes: list[Node],
    ) -> list[_Value]:
        if outer.calls == LIMITS.function_nesting:
            raise exceeded(
                "function_nesting",
                f"Functions call one another at most {outer.calls} deep, "
                f"and {function.name[:100]} is deeper, or calls itself.",
            )
        self._inlining.add(function.ByteSize())
        given = {name: x for name, x in zip(function.input, inputs, strict=False) if x}
        scope = replace(
            outer,
            values=ChainMap(given),
            opsets={**outer.opsets, **standard.opsets(function.opset_import)},
            attributes={each.name: each for each in (*function.attribute_proto, *node.attribute)},
            calls=outer.calls + 1,
        )
        absent = set(function.input) - given.keys()
        nodes += self._nodes(standard.without(absent, function.node), scope)
        wanted = zip(function.output, node.output, strict=False)
        return [scope[inner] if outer_name else _Value(_NOWHERE) for inner, outer_name in wanted]

    def _control(
        self,
        node: onnx.NodeProto,
        foreign: Import,
        inputs: Sequence[_Value | None],
        name: str,
        scope: _Scope,
        nodes: list[Node],
    ) -> list[_Value] | None:
        """For a node that holds graphs. What they read from outside becomes its last inputs."""
        version = scope.opsets.get("", 1)
        form = subgraphs.form_of(node.op_type, version)
        graphs = subgraphs.graphs_of(node, form, name)
        if scope.depth == (most := min(LIMITS.graph_nesting, _MOST_NESTED)):
            flag = f" {set_by('graph_nesting')}" if most < _MOST_NESTED else ""
            return self._refused(f"{node.op_type}, nested more than {most} deep.{flag}")
        inputs = [*inputs, *[None] * (form.least_inputs - len(inputs))]
        bodies: dict[str, list[Node]] = {}
        for key, graph in graphs.items():
            try:
                bodies[key], results = self._inner(graph, inputs[form.unseen_inputs :], scope)
            except InvalidCall as error:
                raise within(f"The {key} of the {node.op_type} {name[:100]!r}", error) from None
        inside = [each for body in bodies.values() for each in body]
        own = {each.name for each in inside}
        outside = dict.fromkeys(r for each in inside for r in each.refs() if r.node not in own)
        captured = {ref: Ref(self._fresh("captured")) for ref in outside}
        ranks = [len(x.type.tensor_type.shape.dim) for x in subgraphs.declared_inputs(graph)]
        facts = {"captured": len(captured), "ranks": ranks}
        try:
            kwargs = self._attributes(node, foreign)
            kwargs |= {key: each for key, each in facts.items() if key in foreign.signature.names}
            imports.check_attributes(foreign, kwargs)
        except InvalidCall as error:
            return self._refused(f"{node.op_type}: {error}")
        kwargs |= {key: subgraphs.closed(each, captured) for key, each in bodies.items()}
        args = [*(each and self._ref(each) for each in inputs), *captured]
        nodes.append(Node(self._fresh(name), foreign.op, args, kwargs | {imports.OPSET: version}))
        results = results[form.unseen_outputs :]
        outputs = _outputs(nodes[-1], [self._types.of_any_shape(each.typed) for each in results])
        for output, result in zip(outputs, results, strict=True):
            output.is_container = result.is_container or node.op_type == "SequenceMap"
        return outputs

    def _inner(
        self, graph: onnx.GraphProto, operands: Sequence[_Value | None], outer: _Scope
    ) -> tuple[list[Node], list[_Value]]:
        """The nodes and the results of a graph inside a node. It has an input for each operand."""
        scope = replace(outer, values=outer.values.new_child(), depth=outer.depth + 1)
        inputs = []
        for each, operand in zip(subgraphs.declared_inputs(graph), operands, strict=True):
            inputs.append(Node(self._fresh(each.name), INPUT))
            kind, typed = each.type.WhichOneof("value"), Typed(each.type)
            if operand and not kind:
                typed = self._types.of_any_shape(operand.typed)
            is_container = kind in ("sequence_type", "optional_type")
            scope.values[each.name] = _Value(Ref(inputs[-1].name), typed, is_container)
        nodes, results = self._graph(graph, scope)
        return [*inputs, *nodes], results

    def _ref(self, value: _Value) -> Ref:
        if not isinstance(value.source, Ref):
            value.source = self._source(value.source)
        return value.source

    def _source(self, tensor: onnx.TensorProto) -> Ref:
        if _onnx.dtype_of(tensor.data_type) is None:
            self.refuse(f"tensors of {_onnx.type_name(tensor.data_type)}")
            return _NOWHERE
        name = self._fresh(tensor.name or "constant")
        data = tensor if _onnx.is_external(tensor) else _onnx.array_of(tensor)
        if isinstance(data, onnx.TensorProto) or data.size > MAX_FOLDED_ELEMENTS:
            self.weights[name] = data
            self.sources[name] = Node(name, VARIABLE, kwargs={"id": name})
        else:
            self.sources[name] = constant_node(name, data)
        return Ref(name)


def constant_node(name: str, data: NDArray) -> Node:
    spec = {"dtype": name_of(data.dtype), "shape": list(data.shape)}
    return Node(name, "onnx.Constant", (), {**spec, "values": data.ravel().tolist()})


def _stored(tensor: onnx.TensorProto) -> _Value:
    return _Value(tensor, Typed.of(tensor))


def _outputs(node: Node, types: Sequence[Typed], *, is_container: bool = False) -> list[_Value]:
    names = ["out"] if len(types) == 1 else [f"out_{at}" for at in range(len(types))]
    pairs = zip(names, types, strict=True)
    return [_Value(Ref(node.name, name), typed, is_container) for name, typed in pairs]
