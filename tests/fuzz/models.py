"""Random ONNX models of one node, which has about what its type's schema asks for."""

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

from fuzz.mutations import FLOATS, INTEGERS, MARK, MARKED, array
from support.ops_ways import SNAPSHOT

_OFFERED = {name.removeprefix("onnx.") for name in SNAPSHOT.functions if name.startswith("onnx.")}
SCHEMAS = sorted(
    (
        each
        for each in onnx.defs.get_all_schemas_with_history()
        if each.name in _OFFERED or each.has_function or each.has_context_dependent_function
    ),
    key=lambda each: (each.domain, each.name, each.since_version),
)
_MODES = ["linear", "cubic", "nearest", "reflect", "edge", "wrap", "add", "SAME_UPPER", "reverse"]
_DTYPES = {"tensor(float)": "f4", "tensor(int64)": "i8", "tensor(bool)": "?", "tensor(uint8)": "u1"}


def _integer(rng):
    return min(rng.choice([0, 1, 1, 1, 2, 2, -1, rng.choice(INTEGERS)]), 2**63 - 1)


def _attribute(rng, name, kind):
    def some(draw):
        return [draw(rng) for _ in range(rng.choice([1, 2, 2, 4]))]

    words = [*MARKED, *_MODES]
    inner = helper.make_graph([], MARK, [], [helper.make_empty_tensor_value_info(f"{MARK}/0")])
    return {
        AttributeProto.INT: _integer(rng),
        AttributeProto.INTS: some(_integer),
        AttributeProto.FLOAT: rng.choice(FLOATS),
        AttributeProto.FLOATS: some(lambda rng: rng.choice(FLOATS)),
        AttributeProto.STRINGS: some(lambda rng: rng.choice(words)),
        AttributeProto.TENSOR: numpy_helper.from_array(array(rng), name),
        AttributeProto.GRAPH: inner,
    }.get(int(kind), rng.choice(words))


def _operand(rng, formal, shape):
    dtype = next((np.dtype(x) for name, x in _DTYPES.items() if name in formal.types), None)
    if dtype == np.int64 and rng.random() < 0.8:
        shape = rng.choice([(), (1,), (2,), (len(shape),), (2 * len(shape),), shape])
        return np.array([_integer(rng) for _ in np.ndindex(*shape)], dtype).reshape(shape)
    shape = rng.choice([shape, shape, shape, shape[-1:], shape[1:2], (), (len(shape),), None])
    return array(rng, shape, dtype if rng.random() < 0.95 else None)


def model(rng):
    """Its bytes, and inputs for it. Each name in it is marked."""
    schema, shape = rng.choice(SCHEMAS), rng.choices([0, 1, 2, 2, 2, 2, 4], k=rng.randint(1, 4))
    formals = [*schema.inputs, *schema.inputs[-1:] * 2]
    count = rng.randint(schema.min_input, min(schema.max_input, len(formals)))
    arrays = {f"{MARK}/{at}": _operand(rng, formals[at], shape) for at in range(count)}
    given = {k: x for at, (k, x) in enumerate(arrays.items()) if not at or rng.random() < 0.2}
    count = rng.randint(max(schema.min_output, 1), min(schema.max_output, 4) or 1)
    outputs = [f"*/{MARK}{at}" for at in range(count)]
    node = helper.make_node(schema.name, arrays, outputs, rng.choice(MARKED), domain=schema.domain)
    for name, each in sorted(schema.attributes.items()):
        if rng.random() < (0.95 if each.required else 0.3):
            node.attribute.append(helper.make_attribute(name, _attribute(rng, name, each.type)))
    is_open = rng.random() < 0.6
    inputs = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(x.dtype), [MARK] * x.ndim if is_open else x.shape
        )
        for name, x in given.items()
    ]
    weights = [numpy_helper.from_array(x, name) for name, x in arrays.items() if name not in given]
    results = list(map(helper.make_empty_tensor_value_info, outputs))
    graph = helper.make_graph([node], MARK, inputs, results, weights)
    if rng.random() < 0.03:
        inner = graph.node[0]
        lists = [graph.input, graph.output, graph.initializer, inner.input, inner.output]
        repeated = rng.choice([*lists, inner.attribute])
        repeated.extend(repeated[:1] * rng.choice([1, 1000, 20_000]))
    opsets = {"": 18, schema.domain: schema.since_version}
    imported = [helper.make_opsetid(*each) for each in opsets.items()]
    return helper.make_model(graph, opset_imports=imported).SerializeToString(), [*given.values()]
