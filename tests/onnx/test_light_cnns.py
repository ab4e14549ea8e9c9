"""The nine CNNs of the onnx package, with seeded weights, beside ONNX Runtime."""

import math
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

from support.models import load

pytestmark = pytest.mark.heavy

FOLDER = Path(onnx.__file__).parent / "backend/test/data/light"
NAMES = [
    "bvlc_alexnet",
    "densenet121",
    "inception_v1",
    "inception_v2",
    "resnet50",
    "shufflenet",
    "squeezenet",
    "vgg19",
    "zfnet512",
]
IMAGE = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
TOLERANCE = 1e-4  # of the scores' standard deviation


def seeded(rng, shape, *, is_factor):
    """Scaled so that the image's signal lasts through all the layers."""
    values = rng.random(shape, np.float32)
    if is_factor:
        return 0.75 + values / 2
    values -= 0.5
    fan_in = math.prod([length for length in shape if length > 1][1:])
    values *= math.sqrt(24 / fan_in) if fan_in > 1 else 0.2
    return values


def light_cnn(name):
    """As shipped, each weight is one number repeated, so all the scores are equal."""
    model, rng = onnx.load(FOLDER / f"light_{name}.onnx"), np.random.default_rng(0)
    graph = model.graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    shapes = {key: each.dims for key, each in stored.items() if each.data_type == each.FLOAT}
    nodes, factors = [], set()
    for node in reversed(graph.node):
        if node.op_type == "ConstantOfShape":
            shapes[node.output[0]] = numpy_helper.to_array(stored[node.input[0]]).tolist()
        elif node.op_type != "Softmax":
            nodes.insert(0, node)
        if node.op_type in ("BatchNormalization", "Mul"):
            factors.update(node.input[1::3])
        elif node.op_type == "Unsqueeze" and node.output[0] in factors:
            factors.add(node.input[0])
    image = next(each for each in graph.input if each.name not in stored)
    for key, shape in shapes.items():
        stored[key] = numpy_helper.from_array(seeded(rng, shape, is_factor=key in factors), key)
    read = {key for node in nodes for key in node.input}
    scores = helper.make_tensor_value_info(nodes[-1].output[0], onnx.TensorProto.FLOAT, None)
    graph = helper.make_graph(nodes, name, [image], [scores])
    model = helper.make_model(graph, opset_imports=model.opset_import, ir_version=4)
    model.graph.initializer.extend(tensor for key, tensor in stored.items() if key in read)
    return model


def by_onnx_runtime(model, *images):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return [session.run(None, {model.graph.input[0].name: image})[0] for image in images]


@pytest.mark.parametrize("name", NAMES)
def test_the_scores_match_onnx_runtime(yard, name):
    model = light_cnn(name)
    expected, mirrored = by_onnx_runtime(model, IMAGE, IMAGE[..., ::-1].copy())
    tolerance = TOLERANCE * expected.std()
    assert np.abs(expected - mirrored).max() > 100 * tolerance, "the image hardly matters"
    actual = load(yard, model)(IMAGE)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, strict=True)


@pytest.mark.cpu
def test_no_batch_norm_sum_or_relu_of_a_resnet_is_a_step_of_its_own(yard):
    yard.load_onnx(light_cnn("resnet50"), "light.explained")
    steps = yard.explain("light.explained", IMAGE).steps
    first, *blocks = (at for at, step in enumerate(steps) if step.op == "conv")
    assert steps[first].ops[-1] == "maximum"
    assert blocks == list(range(blocks[0], blocks[0] + 52))
    assert sum(steps[at].ops[-1] == "maximum" for at in blocks) == 48
    assert not any("sqrt" in step.ops for step in steps), "the scales are computed once"
