"""Pools, norms, resizing, scatters and quantization, as single nodes beside ONNX Runtime."""

import itertools

import numpy as np
import pytest

import opyard
from support import models, random_nodes
from support.models import session_of
from support.random_nodes import DRAWS, Stored, node
from support.sweeps import slow

QUICK_SEEDS, MORE_SEEDS = range(3), range(3, 12)
IMAGE = np.arange(32, dtype=np.float32).reshape(1, 2, 4, 4)
_NUMBERS = itertools.count()


def loaded(yard, model):
    name = f"vision.m{next(_NUMBERS)}"
    yard.load_onnx(model.proto, name)
    return name


def run(yard, model):
    outputs = yard.ops[loaded(yard, model)](**model.feeds)
    return outputs if isinstance(outputs, tuple) else (outputs,)


def explain(yard, model):
    return yard.explain(loaded(yard, model), *model.feeds.values())


def assert_matches_onnx_runtime(yard, model):
    expected = session_of(model.proto).run(None, model.feeds)
    for ours, theirs in zip(run(yard, model), expected, strict=True):
        tolerance = 1e-5 if theirs.dtype.kind == "f" else 0
        described = str(model.proto.graph.node[0])
        np.testing.assert_allclose(
            ours, theirs, tolerance, tolerance, err_msg=described, strict=True
        )


@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize(
    "seeds", [QUICK_SEEDS, pytest.param(MORE_SEEDS, marks=pytest.mark.heavy)], ids=["quick", "more"]
)
def test_random_nodes_match_onnx_runtime(yard, draw, seeds):
    for seed in seeds:
        assert_matches_onnx_runtime(yard, draw(np.random.default_rng(seed)))


@pytest.mark.parametrize(
    ("draw", "merges"),
    [
        (random_nodes.max_pool, True),
        (random_nodes.average_pool, True),
        (random_nodes.global_pool, True),
        (random_nodes.local_response_norm, True),
        (random_nodes.instance_norm, True),
        (random_nodes.group_norm, True),
        (random_nodes.pad, True),
        (random_nodes.resize_to_nearest, True),
        (random_nodes.resize_smoothly, True),
        (random_nodes.grid_sample, True),
        (random_nodes.tensor_scatter, True),
        (random_nodes.einsum, True),
        (random_nodes.quantized_matmul, True),
        (random_nodes.max_unpool, False),
        (random_nodes.scatter_nd, False),
        (random_nodes.quantize_dynamically, False),
    ],
)
def test_calls_merge_where_the_batch_is_kept_apart(yard, draw, merges):
    batching = explain(yard, draw(np.random.default_rng(0))).batching
    assert (batching.max_size > 1) == merges, batching.note


def test_memory_is_not_proportional_to_the_length_of_a_window(yard):
    x = np.zeros((1, 2, 100_000), np.float32)
    assert explain(yard, node("MaxPool", 22, x, kernel_shape=[5000])).peak_bytes < 8 * x.nbytes


def test_an_old_group_norm_scales_whole_groups(yard):
    x = np.random.default_rng(0).standard_normal((2, 6, 5), np.float32)
    scale, bias = np.float32([[2, -1], [0.5, 3]])
    groups = x.reshape(2, 2, 15).astype(np.float64)
    normal = (groups - groups.mean(-1, keepdims=True)) / np.sqrt(
        groups.var(-1, keepdims=True) + 1e-5
    )
    (y,) = run(yard, node("GroupNormalization", 18, x, scale, bias, num_groups=2))
    expected = normal * scale[:, None] + bias[:, None]
    np.testing.assert_allclose(y, expected.reshape(x.shape), atol=1e-5)


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.uint64])
def test_a_scattered_mean_does_not_overflow(yard, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    data, updates = np.array([[high, low, 5], [high, high - 1, low + 1]], dtype)
    (y,) = run(yard, node("ScatterElements", 29, data, [0, 0, 1], updates, reduction="mean"))
    assert y.tolist() == [high - 1, low, 5]


def test_resized_integers_are_rounded_and_saturate(yard):
    x = np.uint8([0, 0, 255, 255]).reshape(1, 1, 1, 4)
    exact, rounded = (
        run(yard, node("Resize", 19, each, None, None, Stored([1, 1, 1, 9]), mode="cubic"))[0]
        for each in (x.astype(np.float64), x)
    )
    assert exact.max() > 256
    np.testing.assert_array_equal(rounded, exact.round().clip(0, 255).astype(np.uint8), strict=True)


@pytest.mark.parametrize(
    "model",
    [
        node("Conv", 22, IMAGE, IMAGE[:, :, :3, :3], auto_pad="", pads=[1, 0, 1, 0]),
        node("ConvTranspose", 22, IMAGE[:, :1], IMAGE, auto_pad=""),
        node("MaxPool", 22, IMAGE, kernel_shape=[2, 2], auto_pad="", pads=[1, 0, 1, 0]),
        node("ReduceSum", 18, IMAGE, Stored([1, -3, 2])),
        node("ReduceMean", 13, IMAGE, axes=[2, 2], keepdims=0),
        node("Squeeze", 13, IMAGE, Stored([0, -4])),
    ],
    ids=lambda model: model.proto.graph.name,
)
def test_loose_attributes_mean_what_they_do_to_onnx_runtime(unfused, model):
    assert_matches_onnx_runtime(unfused, model)


@pytest.mark.parametrize("is_symbolic", [False, pytest.param(True, marks=pytest.mark.heavy)])
@pytest.mark.parametrize(
    "modes",
    [
        ("half_pixel", "round_prefer_floor"),
        ("asymmetric", "floor"),
        *slow([("asymmetric", "round_prefer_ceil"), ("half_pixel_symmetric", "ceil")]),
        *slow([("pytorch_half_pixel", "floor"), ("align_corners", "round_prefer_ceil")]),
    ],
)
def test_the_nearest_pixel_is_found_in_float32(unfused, modes, is_symbolic):
    attributes = 'coordinate_transformation_mode="{}", nearest_mode="{}"'.format(*modes)
    lengths = "h, w" if is_symbolic else "49, 49"
    x = np.arange(49 * 49, dtype=np.float32).reshape(49, 49)
    for inputs, given in (
        ("x, , s", np.float32([224 / 49, 1 / 3])),
        ("x, , s", np.float32([0.7, 27 / 49])),
        ("x, , , s", np.array([224, 130])),
    ):
        text = f"(float[{lengths}] x) => (float[a, b] y) {{ y = Resize<{attributes}>({inputs}) }}"
        op = models.load(unfused, proto := models.model(text, 19, s=given))
        for image in (x, x[:10, :21]) if is_symbolic else [x]:
            models.assert_matches(op, proto, image, atol=0)


def test_a_grid_far_outside_an_infinite_image_reads_zeros(yard):
    grid = np.float32([[3, 0], [0, -1e30], [np.inf, 0]]).reshape(1, 1, 3, 2)
    (y,) = run(yard, node("GridSample", 20, np.full_like(IMAGE, np.inf), grid))
    np.testing.assert_array_equal(y, np.zeros((1, 2, 1, 3)))


def resize(*inputs, **attributes):
    return node("Resize", 19, IMAGE, None, *inputs, **attributes)


def roi_align(batch_index, **attributes):
    return node("RoiAlign", 16, IMAGE, np.float32([[0, 0, 2, 2]]), [batch_index], **attributes)


OVERHANGING = {"kernel_shape": [2, 2], "dilations": [2, 2], "strides": [2, 2], "ceil_mode": 1}


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (node("MaxPool", 22, IMAGE, kernel_shape=[5, 5]), "spans 5 along axis 2"),
        (node("MaxPool", 22, IMAGE, kernel_shape=[2, 2], strides=[0, 1]), "stride is at least 1"),
        (node("MaxPool", 22, IMAGE[0, 0], kernel_shape=[2]), "batch, channels, length"),
        (node("AveragePool", 22, IMAGE, count_include_pad=1, **OVERHANGING), "disagree"),
        (node("MaxUnpool", 22, IMAGE, np.full(IMAGE.shape, 50), kernel_shape=[2, 2]), "of bounds"),
        (node("Pad", 21, IMAGE, Stored([1, 1])), "pads has 2 entries, where 8"),
        (node("Pad", 21, IMAGE, Stored([0, 0, 0, -3] * 2)), "crop more than the 4"),
        (resize(), "either scales or sizes"),
        (resize(Stored([1, 1, 2, np.nan], np.float32)), "positive number, not nan"),
        (resize(None, Stored([1, 2, 4, -1])), "cannot be resized"),
        (node("GridSample", 20, IMAGE, IMAGE), "does not fit"),
        (roi_align(1, sampling_ratio=2), "out of bounds"),
        (node("ScatterND", 18, IMAGE, [[0, 2]], IMAGE[0, :1]), "out of bounds"),
        (node("ScatterElements", 18, IMAGE, [0], np.float32([1])), "one shape, of 4 axes"),
        (node("TensorScatter", 24, IMAGE, IMAGE[:, :, :2], [3]), "out of bounds"),
        (node("QuantizeLinear", 21, IMAGE, np.float32([1, 2, 3])), "scale must broadcast"),
    ],
    ids=lambda each: each if isinstance(each, str) else each.proto.graph.name,
)
def test_a_bad_call_is_told_the_cause(yard, model, message):
    with pytest.raises(opyard.InvalidCall, match=message):
        run(yard, model)


@pytest.mark.parametrize(
    "model",
    [
        resize(Stored([1, 1, 1e9, 1e9], np.float32)),
        node("Pad", 21, IMAGE, Stored([0, 0, 10**6, 10**6] * 2)),
        node("AveragePool", 22, IMAGE, kernel_shape=[2**20] * 2, pads=[2**19] * 4),
        roi_align(0, sampling_ratio=2**20),
    ],
    ids=lambda model: model.proto.graph.name,
)
def test_a_vast_result_is_refused(yard, model):
    with pytest.raises(opyard.LimitExceeded):
        run(yard, model)


@pytest.mark.parametrize(
    ("model", "message"),
    [(roi_align(0, sampling_ratio=-1), "sampling_ratio >= 0"), (resize(mode="lanczos"), "mode in")],
    ids=["RoiAlign", "Resize"],
)
def test_an_attribute_that_cannot_run_is_refused_at_load(yard, model, message):
    with pytest.raises(opyard.Rejected, match=message):
        loaded(yard, model)
