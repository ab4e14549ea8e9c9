"""Random single-node ONNX models of the op types for vision, scatters and quantization.

Each function draws one from a generator. Where it holds back, ONNX Runtime is the reason.
"""

import math
from typing import NamedTuple

import numpy as np
from onnx import helper, numpy_helper

DRAWS = []


class Model(NamedTuple):
    proto: object
    feeds: dict


class Stored(NamedTuple):
    """An input that is an initializer."""

    values: object
    dtype: object = np.int64


def node(op_type, opset, *inputs, outputs=1, **attributes):
    """An input or an attribute that is None is left out."""
    names = ["" if x is None else f"x{at}" for at, x in enumerate(inputs)]
    given = {name: x for name, x in zip(names, inputs, strict=True) if name}
    feeds = {name: np.asarray(x) for name, x in given.items() if not isinstance(x, Stored)}
    results = [f"y{at}" for at in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, **attributes)],
        op_type,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ],
        list(map(helper.make_empty_tensor_value_info, results)),
        [numpy_helper.from_array(np.array(*x), n) for n, x in given.items() if n not in feeds],
    )
    imports = [helper.make_opsetid("", opset)]
    return Model(helper.make_model(graph, opset_imports=imports, ir_version=10), feeds)


def draws(function):
    DRAWS.append(function)
    return function


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def ints(rng, low, high, count):
    return rng.integers(low, high, count, endpoint=True).tolist()


def floats(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def levels(rng, dtype, *shape):
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def scales(rng, *shape):
    return rng.uniform(0.01, 0.05, shape).astype(np.float32)


def image(rng, rank, least=3):
    return floats(rng, *ints(rng, 1, 3, 2), *ints(rng, least, least + 5, rank))


def _windows(rng, *, ceils, dilates):
    """An image, and the attributes that slide windows over it. A few are too long to unroll."""
    rank = pick(rng, 1, 2, 2, 3)
    sizes = [pick(rng, 1, 2, 3, 3, 4, 9) for _ in range(rank)]
    attributes = {"kernel_shape": sizes, "strides": pick(rng, None, ints(rng, 1, 3, rank))}
    if rng.random() < 0.25:
        attributes["auto_pad"] = pick(rng, "VALID", "SAME_UPPER", "SAME_LOWER")
        attributes["strides"] = [int(rng.integers(size)) + 1 for size in sizes]
    else:
        attributes["pads"] = [int(rng.integers(size)) for size in sizes * 2]
        attributes["ceil_mode"] = pick(rng, 0, 1) if ceils else None
        attributes["dilations"] = ints(rng, 1, 2, rank) if dilates else None
    return floats(
        rng, *ints(rng, 1, 3, 2), *(2 * n + pick(rng, 0, 1, 2) for n in sizes)
    ), attributes


@draws
def max_pool(rng):
    opset = pick(rng, 7, 8, 10, 12, 22)
    x, attributes = _windows(rng, ceils=opset >= 22, dilates=opset >= 10)
    x = x.astype(np.int8) if opset >= 12 and pick(rng, True, False) else x
    return node("MaxPool", opset, x, **attributes)


@draws
def max_pool_with_indices(rng):
    x, attributes = _windows(rng, ceils=True, dilates=True)
    with_ties = x.round()
    return node("MaxPool", 22, with_ties, outputs=2, storage_order=pick(rng, 0, 1), **attributes)


@draws
def average_pool(rng):
    opset, with_pads = pick(rng, 7, 11, 19, 22), pick(rng, 0, 1)
    x, attributes = _windows(rng, ceils=opset >= 22, dilates=opset >= 19 and not with_pads)
    return node("AveragePool", opset, x, count_include_pad=with_pads, **attributes)


@draws
def lp_pool(rng):
    opset = pick(rng, 7, 11, 18, 22)
    x, attributes = _windows(rng, ceils=opset >= 22, dilates=opset >= 18)
    return node("LpPool", opset, x, p=pick(rng, None, 1, 3), **attributes)


@draws
def pool_with_a_long_window(rng):
    size = pick(rng, 16, 63, 64, 100, 700)
    x = floats(rng, 2, 2, size + pick(rng, 0, 17, 2500))
    window = {"kernel_shape": [size], "strides": [pick(rng, 1, 4, 7, size)], "pads": [size // 3, 1]}
    return node(pick(rng, "MaxPool", "AveragePool"), 11, x, **window)


@draws
def global_pool(rng):
    op_type = pick(rng, "GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
    p = pick(rng, None, 1, 3) if op_type == "GlobalLpPool" else None
    return node(op_type, pick(rng, 7, 21), image(rng, pick(rng, 1, 2, 3)), p=p)


@draws
def max_unpool(rng):
    x = image(rng, 2)
    indices = rng.permutation(2 * x.size)[: x.size].reshape(x.shape)
    window = {
        "kernel_shape": ints(rng, 2, 3, 2),
        "strides": [2, 2],
        "pads": [*ints(rng, 0, 1, 2), 0, 0],
    }
    return node("MaxUnpool", pick(rng, 9, 11), x, indices, **window)


@draws
def local_response_norm(rng):
    x, size = floats(rng, 2, *ints(rng, 1, 12, 3)), pick(rng, 1, 3, 5, 11)
    return node(
        "LRN", pick(rng, 7, 13), x, size=size, alpha=0.3, beta=pick(rng, 0.75, 0.4), bias=2.0
    )


@draws
def instance_norm(rng):
    x = image(rng, pick(rng, 1, 2, 3))
    scale, bias = (Stored(each, np.float32) for each in floats(rng, 2, x.shape[1]))
    return node("InstanceNormalization", pick(rng, 7, 22), x, scale, bias, epsilon=0.01)


@draws
def group_norm(rng):
    groups, each = ints(rng, 1, 3, 2)
    x = floats(rng, 2, groups * each, *ints(rng, 2, 5, pick(rng, 1, 2)))
    scale, bias = (Stored(each, np.float32) for each in floats(rng, 2, x.shape[1]))
    return node("GroupNormalization", 21, x, scale, bias, num_groups=groups)


@draws
def lp_norm(rng):
    x = np.maximum(image(rng, 1), 0)
    return node("LpNormalization", 7, x, axis=pick(rng, None, 1, -2), p=pick(rng, None, 1))


@draws
def pad(rng):
    opset, x = pick(rng, 7, 11, 18, 21), image(rng, 2, least=5)
    mode = pick(rng, "constant", "constant", "edge", "reflect", *["wrap"] * (opset >= 19))
    widths = ints(rng, -1, 2, 4)
    pads = [0, 0, *widths[:2], 0, 0, *widths[2:]]
    if opset < 11:
        return node("Pad", opset, x, pads=pads, mode=mode, value=pick(rng, None, 1.5))
    value = pick(rng, None, Stored(-2, np.float32), Stored([3], np.float32), floats(rng))
    if opset < 18:
        return node("Pad", opset, x, Stored(pads), value, mode=mode)
    return node("Pad", opset, x, Stored(widths), value, Stored([-1, 2]), mode=mode)


def _factors(rng, *choices):
    return [1.0, 1.0, pick(rng, *choices), pick(rng, *choices)]


@draws
def upsample(rng):
    opset, x, mode = pick(rng, 7, 9, 10), image(rng, 2), pick(rng, "nearest", "linear")
    factors = _factors(rng, 1.0, 1.5, 2.0, 3.0, *[0.5, 0.75] * (opset == 10))
    if opset == 7:
        return node("Upsample", opset, x, scales=factors, mode=mode)
    op_type = "Resize" if opset == 10 else "Upsample"
    return node(op_type, opset, x, Stored(factors, np.float32), mode=mode)


_CONVENTIONS = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")


@draws
def resize_to_nearest(rng):
    opset, x = pick(rng, 11, 13, 19), floats(rng, 2, 2, pick(rng, 5, 9), pick(rng, 6, 7))
    conventions = (*_CONVENTIONS[:3], *["tf_half_pixel_for_nn"] * (opset == 11))
    return node(
        "Resize",
        opset,
        x.astype(pick(rng, np.float32, np.int32)),
        Stored([], np.float32),
        Stored(_factors(rng, 0.25, 0.5, 1, 2, 4, 2 / 3, 12 / 7), np.float32),
        coordinate_transformation_mode=pick(rng, *conventions),
        nearest_mode=pick(rng, None, "round_prefer_ceil", "floor", "ceil"),
    )


@draws
def resize_smoothly(rng):
    x, mode = image(rng, 2, least=5), pick(rng, "linear", "cubic")
    factors = Stored(_factors(rng, 0.3, 0.7, 1.25, 2, 2.6)[2:], np.float32)
    by_size = pick(rng, True, False)
    return node(
        "Resize",
        19,
        x,
        None,
        *([None, Stored(ints(rng, 2, 14, 2))] if by_size else [factors]),
        mode=mode,
        axes=pick(rng, [2, 3], [3, 2]),
        coordinate_transformation_mode=pick(rng, *_CONVENTIONS, "half_pixel_symmetric"),
        keep_aspect_ratio_policy=pick(rng, None, "not_smaller") if by_size else None,
        antialias=pick(rng, 0, 1),
        **({"cubic_coeff_a": -0.5, "exclude_outside": pick(rng, 0, 1)} if mode == "cubic" else {}),
    )


@draws
def resize_a_long_axis(rng):
    x, factors = floats(rng, 2, 1, 5000), Stored([1, 1, pick(rng, 0.5, 2)], np.float32)
    return node("Resize", 13, x, None, factors, mode=pick(rng, "nearest", "linear"))


@draws
def crop_and_resize(rng):
    x, (top, left), (bottom, right) = image(rng, 2), *(rng.random((2, 2)) / 2 + [[-0.2], [0.7]])
    return node(
        "Resize",
        13,
        x,
        Stored([0, 0, top, left, 1, 1, bottom, right], np.float32),
        None,
        Stored([*x.shape[:2], pick(rng, 1, 2, 11), pick(rng, 2, 12)]),
        mode="linear",
        coordinate_transformation_mode="tf_crop_and_resize",
        extrapolation_value=7.0,
    )


@draws
def grid_sample(rng):
    opset, rank = pick(rng, (16, 2), (20, 2), (20, 3))
    x, prefix = image(rng, rank), "bi" * (opset == 16)
    return node(
        "GridSample",
        opset,
        x,
        1.5 * floats(rng, len(x), *ints(rng, 1, 5, rank), rank),
        mode=pick(rng, "nearest", f"{prefix}linear", *[f"{prefix}cubic"] * (rank == 2)),
        padding_mode=pick(rng, None, "border", "reflection"),
        align_corners=pick(rng, 0, 1),
    )


@draws
def roi_align(rng):
    opset, x = pick(rng, 10, 16), image(rng, 2, least=6)
    corners = np.sort(rng.uniform(-4, 24, (5, 2, 2)).astype(np.float32), axis=1)
    convention = pick(rng, None, "output_half_pixel") if opset >= 16 else None
    return node(
        "RoiAlign",
        opset,
        x,
        corners.reshape(5, 4),
        rng.integers(len(x), size=5),
        mode=pick(rng, "avg", "max"),
        output_height=pick(rng, None, 2),
        output_width=3,
        sampling_ratio=pick(rng, 0, 1, 2, 3),
        spatial_scale=0.5,
        coordinate_transformation_mode=convention,
    )


@draws
def gather_nd(rng):
    x, batch_dims, depth = floats(rng, 2, 4, 4, 4), pick(rng, 0, 1), pick(rng, 1, 2)
    indices = rng.integers(-2, 2, (2, *ints(rng, 1, 3, pick(rng, 0, 1, 2)), depth))
    return node("GatherND", pick(rng, 12, 13), x, indices, batch_dims=batch_dims)


def _reduction(rng, opset):
    return pick(rng, None, *["add", "mul"] * (opset >= 16), *["max", "min"] * (opset >= 18))


@draws
def scatter_elements(rng):
    opset, x, axis = pick(rng, 9, 11, 16, 18, 18), floats(rng, 3, 4, 5), pick(rng, 0, 1, -1)
    shape, reduction = [pick(rng, n, n, 1, 2) for n in x.shape], _reduction(rng, opset)
    indices = rng.integers(-3, 3, shape) if reduction else rng.random(shape).argsort(axis)
    op_type = "Scatter" if opset < 11 else "ScatterElements"
    return node(op_type, opset, x, indices, floats(rng, *shape), axis=axis, reduction=reduction)


@draws
def scatter_nd(rng):
    opset, x, depth = pick(rng, 11, 16, 18, 18), floats(rng, 4, 3, 5), pick(rng, 1, 2, 3)
    reduction, lengths = _reduction(rng, opset), x.shape[:depth]
    rows = rng.choice(math.prod(lengths), (2, 2), replace=bool(reduction))
    indices = np.stack(np.unravel_index(rows, lengths), -1) - pick(rng, 0, lengths)
    updates = floats(rng, 2, 2, *x.shape[depth:])
    return node("ScatterND", opset, x, indices, updates, reduction=reduction)


@draws
def tensor_scatter(rng):
    cache, axis, mode = floats(rng, 2, 6, 6, 3), pick(rng, 1, -2), pick(rng, "linear", "circular")
    update = -cache.take(range(pick(rng, 1, 3)), axis)
    starts = pick(rng, None, rng.integers(4 if mode == "linear" else 20, size=2))
    return node("TensorScatter", 24, cache, update, starts, axis=axis, mode=mode)


@draws
def einsum(rng):
    equation = pick(
        rng, "bij, bjk -> bik", "...ij,...kj", "bhid,bhjd->bhij", "bii->bi", "bi,ij,bj->b"
    )
    lengths = dict(zip("bdhijk.", ints(rng, 2, 4, 7), strict=True))
    terms = equation.split("->")[0].replace("...", ".").replace(" ", "").split(",")
    operands = [floats(rng, *map(lengths.get, term)) for term in terms]
    return node("Einsum", 12, *operands, equation=equation)


def _granularity(rng, opset, shape):
    """The shape of the scales for a tensor, and the attributes that say what they mean."""
    axis = pick(rng, 0, 1, -1)
    blocks = list(shape)
    blocks[axis] = -(-shape[axis] // 2)
    by_axis, by_block = ([shape[axis]], {"axis": axis}), (blocks, {"axis": axis, "block_size": 2})
    return pick(rng, ([], {}), *[by_axis] * (opset >= 13), *[by_block] * (opset >= 21))


def _level_dtype(rng, opset):
    return pick(rng, np.int8, np.uint8, *[np.int16, np.uint16] * (opset >= 21))


@draws
def quantize(rng):
    opset, x = pick(rng, 10, 13, 21, 21), floats(rng, *ints(rng, 3, 6, 3))
    shape, attributes = _granularity(rng, opset, x.shape)
    zero_point = pick(rng, None, levels(rng, _level_dtype(rng, opset), *shape))
    return node("QuantizeLinear", opset, x, scales(rng, *shape), zero_point, **attributes)


@draws
def dequantize(rng):
    opset = pick(rng, 10, 13, 21, 21)
    x = levels(rng, _level_dtype(rng, opset), *ints(rng, 3, 6, 3))
    shape, attributes = _granularity(rng, opset, x.shape)
    zero_point = pick(rng, None, levels(rng, x.dtype, *shape))
    return node("DequantizeLinear", opset, x, scales(rng, *shape), zero_point, **attributes)


@draws
def quantize_dynamically(rng):
    return node("DynamicQuantizeLinear", 11, image(rng, 1) + pick(rng, -9, 0, 9), outputs=3)


@draws
def matmul_integer(rng):
    """The longest rows have sums that float32 would round."""
    depth, columns = pick(rng, 3, 40, 3000), pick(rng, 1, 7)
    a, b = levels(rng, np.uint8, 2, 3, depth), levels(rng, np.uint8, depth, columns)
    zero_points = levels(rng, np.uint8), levels(rng, np.uint8, *pick(rng, [], [columns]))
    return node("MatMulInteger", 10, a, b, *zero_points[: pick(rng, 0, 1, 2, 2)])


@draws
def quantized_matmul(rng):
    dtype, per_column = pick(rng, np.uint8, np.int8), pick(rng, [], [5])
    a = levels(rng, dtype, 2, 3, 8), scales(rng), levels(rng, dtype)
    b = levels(rng, dtype, 8, 5) // 2, scales(rng, *per_column), levels(rng, dtype, *per_column)
    return node("QLinearMatMul", pick(rng, 10, 21), *a, *b, scales(rng) * 20, levels(rng, dtype))
