"""Oracles for padding, pools, norms, resizing, scatters and quantization: one element at a time."""

import itertools
import operator
from fractions import Fraction

import numpy as np

from support.ops_values import HALVES, kind, rounded


def pad(x, pad_width, mode="constant", **options):
    widths = np.reshape(pad_width, (-1, 2)) if np.size(pad_width) > 1 else pad_width
    return np.pad(x, widths, mode, **options) if x.ndim else x


def _pool(x, fold, kernel_size, stride=None, padding=0, dilation=1, ceil_mode=False):
    """`fold` gets a window's elements of `x`, and how many it has with those of the padding."""
    rank = x.ndim - 2
    befores, afters = np.resize(padding, (2, rank))
    columns = (np.resize(each, rank) for each in (kernel_size, stride or kernel_size, dilation))
    axes = []
    for length, before, after, size, step, gap in zip(
        x.shape[2:], befores, afters, *columns, strict=True
    ):
        last = length + after - (size - 1) * gap - 1
        starts = list(range(-before, last + 1 + (step - 1) * ceil_mode, step))
        if ceil_mode and starts[-1] >= length:
            starts.pop()
        axes.append([range(at, min(at + size * gap, length + after), gap) for at in starts])
    result = np.zeros((*x.shape[:2], *map(len, axes)), x.dtype)
    for at in np.ndindex(result.shape[2:]):
        places = list(itertools.product(*map(operator.getitem, axes, at)))
        inside = [p for p in places if all(0 <= i < n for i, n in zip(p, x.shape[2:], strict=True))]
        elements = np.array([x[:, :, *p] for p in inside], x.dtype)
        result[:, :, *at] = fold(elements.reshape(len(inside), *x.shape[:2]), len(places))
    return result


def max_pool(x, *geometry, **options):
    lowest = np.iinfo(x.dtype).min if kind(x.dtype) in "iu" else -np.inf
    return _pool(x, lambda elements, _: elements.max(0, initial=lowest), *geometry, **options)


def avg_pool(x, *geometry, count_include_pad=True, **options):
    def mean(elements, count):
        return elements.sum(0) / (count if count_include_pad else len(elements))

    dtype = np.result_type(np.float16, x)
    return _pool(x.astype(np.float64), mean, *geometry, **options).astype(dtype)


def _by_groups(statistic, x, num_groups):
    groups = np.split(x, num_groups or 1, axis=1)
    axes = tuple(range(1, x.ndim))
    return np.concat(
        [np.broadcast_to(statistic(g, axes, keepdims=True), g.shape) for g in groups], 1
    )


def _by_channels(parameter, x):
    return np.reshape(parameter, (-1, *[1] * (x.ndim - 2)))


def group_norm(x, weight=1.0, bias=0.0, eps=1e-5, num_groups=None):
    """With no `num_groups`, it is the instance norm."""
    mean, var = (_by_groups(each, x, num_groups or x.shape[1]) for each in (np.mean, np.var))
    return (x - mean) / np.sqrt(var + eps) * _by_channels(weight, x) + _by_channels(bias, x)


def group_norm_terms(x, weight=1.0, bias=0.0, eps=1e-5, num_groups=None):
    groups = num_groups or x.shape[1]
    terms = np.abs(x) + _by_groups(np.mean, np.abs(x), groups)
    spread = np.sqrt(_by_groups(np.var, x, groups) + eps)
    return terms / spread * np.abs(_by_channels(weight, x)) + np.abs(_by_channels(bias, x))


def _keys(distance, a):
    if distance <= 1:
        return (a + 2) * distance**3 - (a + 3) * distance**2 + 1
    return a * (distance**3 - 5 * distance**2 + 8 * distance - 4) if distance < 2 else 0


def _resampling(old, new, mode, coordinates, antialias):
    """For each new element, the old ones and their weights, in exact fractions."""
    half = Fraction(1, 2)
    for at in range(new):
        place = {
            "half_pixel": (at + half) * old / new - half,
            "align_corners": Fraction(at * (old - 1), max(new - 1, 1)),
            "asymmetric": Fraction(at * old, new),
        }[coordinates]
        if mode == "nearest":
            yield [(int(place + half * (coordinates != "asymmetric")), 1)]
            continue
        width = max(Fraction(old, new), 1) if antialias else 1
        distances = {i: abs(i - place) / width for i in range(-2, old + 3)}
        if antialias:
            distances = {i: distances[i] for i in range(old)}
        a = Fraction(-2 if antialias else -3, 4)
        weights = {
            i: max(1 - d, 0) if mode == "linear" else _keys(d, a) for i, d in distances.items()
        }
        total = sum(weights.values())
        yield [(min(max(i, 0), old - 1), w / total) for i, w in weights.items() if w]


def resize(x, size, mode="nearest", coordinates="half_pixel", antialias=False):
    dtype = x.dtype if mode == "nearest" else np.result_type(np.float16, x)
    for axis, new in enumerate(np.atleast_1d(size).tolist(), -np.size(size)):
        rows = list(_resampling(x.shape[axis], new, mode, coordinates, antialias))
        if mode == "nearest" or not rows:
            x = x.take([row[0][0] for row in rows], axis)
        else:
            sums = [sum(float(w) * x.take(i, axis).astype(float) for i, w in row) for row in rows]
            x = np.stack(sums, axis)
    return x.astype(dtype)


def gather_nd(x, indices, batch_dims=0):
    shape = indices.shape[:-1]
    result = np.zeros(shape + x.shape[batch_dims + indices.shape[-1] :], x.dtype)
    for at in np.ndindex(shape):
        result[at] = x[(*at[:batch_dims], *indices[at].tolist())]
    return result


_COMBINED = {
    None: lambda _, new: new,
    "add": np.add,
    "multiply": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


def scatter_nd(x, indices, values, reduce=None):
    x, shape = x.copy(), indices.shape[:-1]
    values = np.broadcast_to(np.asarray(values, x.dtype), shape + x.shape[indices.shape[-1] :])
    for at in np.ndindex(shape):
        place = tuple(indices[at].tolist())
        x[place] = _COMBINED[reduce](x[place], values[at])
    return x


def scatter_along_axis(x, indices, values, axis=-1, reduce=None):
    x, shape = x.copy(), list(x.shape)
    shape[axis] = indices.shape[axis]
    indices, values = (np.broadcast_to(a, shape) for a in (indices, np.asarray(values, x.dtype)))
    for at in np.ndindex(*shape):
        place = list(at)
        place[axis] = int(indices[at])
        x[*place] = _COMBINED[reduce](x[*place], values[at])
    return x


def sum_by_index(values, indices, shape, axis=-1):
    totals, indices = np.zeros(shape, values.dtype), np.broadcast_to(indices, values.shape)
    for at in np.ndindex(values.shape):
        place = [0 if length == 1 else index for index, length in zip(at, shape, strict=True)]
        place[axis] = int(indices[at])
        totals[*place] += values[at]
    return totals


def scatter_terms(scatter):
    return lambda x, indices, values, *args, **options: scatter(
        np.abs(x), indices, np.abs(values), *args, **options
    )


def _unblocked(parameter, x, axis, block_size):
    if not (block_size and np.ndim(parameter)):
        return parameter
    return np.repeat(parameter, block_size, axis).take(range(x.shape[axis]), axis, mode="wrap")


def quantize(x, scale, zero_point=0, dtype=None, axis=-1, block_size=None):
    """The quotient is rounded as the op promises: to float32, unless the floats are doubles."""
    limits = np.iinfo(dtype or getattr(zero_point, "dtype", np.uint8))
    floats = x.dtype if x.dtype in HALVES else np.result_type(np.float16, x)
    working = np.promote_types(floats, np.float32)
    floats = working if isinstance(scale, float) else floats
    scale, zero_point = (_unblocked(each, x, axis, block_size) for each in (scale, zero_point))
    quotient = x.astype(working) / rounded(scale, floats).astype(working)
    levels = np.rint(quotient).astype(np.float64) + zero_point
    return np.nan_to_num(levels.clip(limits.min, limits.max)).astype(limits.dtype)


def dequantize(x, scale, zero_point=0, axis=-1, block_size=None):
    scale = np.float32(scale) if isinstance(scale, float) else scale
    scale, zero_point = (_unblocked(each, x, axis, block_size) for each in (scale, zero_point))
    return ((x.astype(np.float64) - zero_point) * scale).astype(scale.dtype)


def centred(x, zero_point):
    if x.dtype not in (np.int8, np.uint8):
        raise TypeError(x.dtype)
    return x.astype(np.int64) - (0 if zero_point is None else zero_point)


def quantized_matmul(x1, x2, x1_zero_point=None, x2_zero_point=None):
    return np.matmul(centred(x1, x1_zero_point), centred(x2, x2_zero_point)).astype(np.int32)


def einsum(operands, subscripts):
    return np.einsum(subscripts, *operands)
