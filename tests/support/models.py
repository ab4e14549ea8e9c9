"""ONNX models written as text, and their comparison with ONNX Runtime."""

import uuid

import numpy as np
import onnxruntime
from onnx import numpy_helper, parser

from support.ops_values import several


def model(text, opset=18, **weights):
    """`text` is a graph from its inputs on, and may be followed by functions of domain `own`."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "own": 1]>'
    parsed = parser.parse_model(f"{header} g {text}")
    parsed.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return parsed


def load(yard, source):
    return yard.load_onnx(source, f"models.m{uuid.uuid4().hex}")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def session_of(proto):
    """With no threads of its own, which would spin on the cores that the server needs."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(proto.SerializeToString(), options)


def assert_matches(op, proto, *inputs, atol=1e-5):
    session = session_of(proto)
    names = [each.name for each in session.get_inputs()]
    expected = session.run(None, dict(zip(names, map(np.asarray, inputs), strict=True)))
    for pair in zip(several(op(*inputs)), expected, strict=True):
        np.testing.assert_allclose(*pair, rtol=0, atol=atol, strict=True)
