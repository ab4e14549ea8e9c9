"""The `onnx.backend` interface, beyond what the node cases use."""

import numpy as np
import pytest
from onnx import helper

import opyard
from opyard import onnx_backend
from support.models import model, normal

X = np.array([1, -2], np.float32)


def test_a_model_may_be_a_proto_its_bytes_or_a_path(yard, tmp_path):
    proto = model("(float[n] x) => (y) { y = Neg(x) }")
    proto.graph.output[0].name = proto.graph.node[0].output[0] = "scores:0"
    (path := tmp_path / "model.onnx").write_bytes(proto.SerializeToString())
    for source in (proto, path.read_bytes(), path):
        outputs = onnx_backend.run_model(source, [X], "CPU:0", client=yard)
        assert outputs["scores:0"].tolist() == [-1, 2]


def test_a_node_needs_an_array_for_each_input(yard):
    node = helper.make_node("Sub", ["a", "b"], ["y"])
    assert onnx_backend.run_node(node, [X, 2 * X], client=yard).y.tolist() == [-1, 2]
    with pytest.raises(opyard.InvalidCall, match="has 2 inputs, not 1"):
        onnx_backend.run_node(node, [X], client=yard)


def test_the_backend_runs_models_and_nodes_and_leaves_nothing_behind(yard):
    x = normal(3)
    proto = model("(float[n] x) => (float[n] y, float[n] z) { y = Neg(x) z = Abs(x) }")
    for inputs in (x, [x], {"x": x}):
        results = onnx_backend.run_model(proto, inputs, client=yard)
        np.testing.assert_array_equal((results[0], results["z"]), (-x, abs(x)), strict=True)
    node = helper.make_node("Sub", ["a", "b"], ["c"])
    np.testing.assert_array_equal(onnx_backend.run_node(node, [x, -x], client=yard)[0], 2 * x)
    assert onnx_backend.is_compatible(proto, client=yard)
    assert not onnx_backend.is_compatible(
        model("(float[2, 2] x) => (y) { y = own.Mystery(x) }"), client=yard
    )
    assert [name for name in yard.ops if name.startswith("onnx_backend.")] == []
