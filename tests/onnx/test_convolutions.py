"""Seeded random nodes of ONNX's convolution family, beside ONNX Runtime."""

import numpy as np
import pytest

import opyard
from support.models import assert_matches, load
from support.random_nodes import floats, ints, levels, node, pick, scales


def geometry(rng):
    """The shapes of x and of the weight, and a convolution's attributes."""
    rank, group, channels, rows = ints(rng, 1, 3, 4)
    sizes, strides, dilations = rng.integers(1, 4, (3, rank))
    auto_pad = pick(rng, None, None, "VALID", "SAME_UPPER", "SAME_LOWER")
    attributes = {"group": group, "strides": strides, "auto_pad": auto_pad}
    if auto_pad is None:
        attributes |= {"pads": ints(rng, 0, 2, 2 * rank), "kernel_shape": sizes}
    # ONNX Runtime has no dilation with automatic padding.
    if auto_pad in (None, "VALID"):
        attributes["dilations"] = dilations
    lengths = (sizes - 1) * dilations + ints(rng, 5, 8, rank)
    return (2, group * channels, *lengths), (group * rows, channels, *sizes), attributes


def whole_numbers(rng, *shapes):
    """Sums of their products are exact in any order."""
    return [(2 * floats(rng, *shape)).round() for shape in shapes]


def conv(rng):
    x, w, attributes = geometry(rng)
    arrays = whole_numbers(rng, x, w, w[:1])[: pick(rng, 2, 3)]
    return node("Conv", pick(rng, 7, 11, 22), *arrays, **attributes)


def conv_transpose(rng):
    (batch, outputs, *lengths), w, attributes = geometry(rng)
    strides = attributes["strides"]
    if attributes["auto_pad"] in ("SAME_UPPER", "SAME_LOWER"):
        # With a longer stride, ONNX Runtime's result is shorter than the standard says.
        attributes["strides"] = np.minimum(strides, w[2:])
    elif pick(rng, True, False):
        spans = np.subtract(w[2:], 1) * attributes["dilations"] + 1
        whole = np.subtract(lengths, 1) * strides + spans
        attributes |= {"output_shape": whole + rng.integers(-3, strides), "pads": None}
    else:
        attributes["output_padding"] = rng.integers(strides)
    arrays = whole_numbers(rng, (batch, w[0], *lengths), w, [outputs])[: pick(rng, 2, 3)]
    return node("ConvTranspose", pick(rng, 7, 11, 22), *arrays, **attributes)


def conv_integer(rng):
    """The deepest have sums that float32 would round."""
    x, w, attributes = pick(rng, geometry(rng), ((1, 9000, 3), (4, 9000, 3), {}))
    arrays = [levels(rng, np.uint8, *shape) for shape in (x, w, (), ())]
    return node("ConvInteger", 10, *arrays[: pick(rng, 2, 3, 4)], **attributes)


def qlinear_conv(rng):
    *shapes, attributes = geometry(rng)
    x, w, x_zero, w_zero, y_zero = (levels(rng, np.uint8, *each) for each in (*shapes, (), (), ()))
    w_scale = scales(rng, *pick(rng, [], [len(w)]))
    bias = pick(rng, None, rng.integers(-9000, 9000, len(w), np.int32))
    inputs = x, scales(rng), x_zero, w, w_scale, w_zero, 10 * scales(rng), y_zero, bias
    return node("QLinearConv", 10, *inputs, **attributes)


def batch_norm(rng):
    x = floats(rng, *ints(rng, 3, 5, pick(rng, 2, 3, 4)))
    opset, outputs, attributes = pick(
        rng,
        (7, 1, {"spatial": 0}),
        (9, 1, {"epsilon": 0.1}),
        (15, 1, {}),
        (15, 3, {"training_mode": 1, "momentum": 0.7}),
    )
    *vectors, var = floats(rng, 4, *(x.shape[1:] if "spatial" in attributes else x.shape[1:2]))
    return node("BatchNormalization", opset, x, *vectors, var**2 + 1, outputs=outputs, **attributes)


@pytest.mark.parametrize(
    ("draw", "count"),
    [(conv, 30), (conv_transpose, 40), (conv_integer, 10), (qlinear_conv, 10), (batch_norm, 12)],
)
def test_a_random_node_matches_onnx_runtime(yard, draw, count):
    for seed in range(count):
        proto, feeds = draw(np.random.default_rng(seed))
        assert_matches(load(yard.using(fuse=False), proto), proto, *feeds.values())


@pytest.mark.parametrize(
    ("op_type", "attributes", "error", "message"),
    [
        ("Conv", {"auto_pad": "SAME"}, opyard.Rejected, "auto_pad"),
        ("Conv", {"kernel_shape": [2, 2]}, opyard.InvalidCall, r"kernel_shape is \(2, 2\)"),
        ("Conv", {"strides": [0, 1], "auto_pad": "SAME_UPPER"}, opyard.InvalidCall, "at least 1"),
        ("ConvTranspose", {"output_shape": [9]}, opyard.InvalidCall, "output_shape has 1 entries"),
    ],
)
def test_a_bad_node_names_its_cause(yard, op_type, attributes, error, message):
    x, w = np.ones((1, 2, 5, 5), np.float32), np.ones((2, 2, 3, 3), np.float32)
    with pytest.raises(error, match=message):
        load(yard, node(op_type, 22, x, w, **attributes).proto)(x, w)
