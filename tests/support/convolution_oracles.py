"""Convolutions from their definitions, one element of a kernel at a time."""

import math

import numpy as np

from support.model_oracles import centred


def _each(value, rank):
    return np.broadcast_to(value, rank)


def _sides(padding, rank):
    return np.resize(padding, (2, rank))


def _places(tap, counts, stride, dilation):
    """Where a kernel's element falls in the padded axes, for every window."""
    stride, dilation = _each(stride, len(tap)), _each(dilation, len(tap))
    along = zip(tap, counts, stride, dilation, strict=True)
    return (..., *np.ix_(*(at * d + np.arange(count) * s for at, count, s, d in along)))


def _counts(lengths, sizes, stride, dilation):
    return (np.array(lengths) - (np.array(sizes) - 1) * dilation - 1) // stride + 1


def _padded(x, padding):
    return np.pad(x, [(0, 0), (0, 0), *_sides(padding, x.ndim - 2).T])


def _cropped(x, padding):
    sides = zip(x.shape[2:], *_sides(padding, x.ndim - 2), strict=True)
    return x[(..., *(slice(before, length - after) for length, before, after in sides))]


def _per_channel(vector, x):
    return np.reshape(vector, (-1, *[1] * (x.ndim - 2)))


def _group(group, length, groups):
    return slice(group * length // groups, (group + 1) * length // groups)


def unfold(x, kernel_size, dilation=1, padding=0, stride=1):
    x, sizes = _padded(x, padding), _each(kernel_size, x.ndim - 2)
    counts = _counts(x.shape[2:], sizes, stride, dilation)
    taken = [x[_places(tap, counts, stride, dilation)] for tap in np.ndindex(*sizes)]
    return np.stack(taken, 2).reshape(len(x), x.shape[1] * len(taken), math.prod(counts))


def fold(x, output_size, kernel_size, dilation=1, padding=0, stride=1):
    lengths = np.atleast_1d(output_size)
    sizes = _each(kernel_size, len(lengths))
    y = _padded(np.zeros((len(x), x.shape[1] // math.prod(sizes), *lengths), x.dtype), padding)
    counts = _counts(y.shape[2:], sizes, stride, dilation)
    for index, tap in enumerate(np.ndindex(*sizes)):
        rows = x[:, index :: math.prod(sizes)]
        y[_places(tap, counts, stride, dilation)] += rows.reshape(*y.shape[:2], *counts)
    return _cropped(y, padding)


def conv(x, weight, bias=None, stride=1, padding=0, dilation=1, groups=1):
    x = _padded(x, padding)
    counts = _counts(x.shape[2:], weight.shape[2:], stride, dilation)
    y = np.zeros((len(x), len(weight), *counts), x.dtype)
    for group, *tap in np.ndindex(groups, *weight.shape[2:]):
        inputs, outputs = _group(group, x.shape[1], groups), _group(group, len(weight), groups)
        seen = x[:, inputs][_places(tap, counts, stride, dilation)]
        y[:, outputs] += np.einsum("nc...,oc->no...", seen, weight[(outputs, ..., *tap)])
    return y if bias is None else y + _per_channel(bias, y)


def quantized_conv(x, weight, x_zero_point=None, weight_zero_point=None, **options):
    if weight_zero_point is not None:
        weight_zero_point = _per_channel(weight_zero_point, weight)[:, None]
    exact = conv(centred(x, x_zero_point), centred(weight, weight_zero_point), **options)
    return exact.astype(np.int32)


def conv_transpose(
    x, weight, bias=None, stride=1, padding=0, output_padding=0, groups=1, dilation=1
):
    counts, sizes = np.array(x.shape[2:]), np.array(weight.shape[2:])
    lengths = (counts - 1) * stride + (sizes - 1) * dilation + 1 + output_padding
    y = np.zeros((len(x), weight.shape[1] * groups, *lengths), x.dtype)
    for group, *tap in np.ndindex(groups, *sizes):
        inputs, outputs = _group(group, x.shape[1], groups), _group(group, y.shape[1], groups)
        spread = np.einsum("nc...,co->no...", x[:, inputs], weight[(inputs, ..., *tap)])
        y[:, outputs][_places(tap, counts, stride, dilation)] += spread
    y = _cropped(y, padding)
    return y if bias is None else y + _per_channel(bias, y)


def batch_norm(x, mean, var, weight=1, bias=0, eps=1e-5):
    mean, var, weight, bias = (_per_channel(each, x) for each in (mean, var, weight, bias))
    return ((x - mean) / np.sqrt(var + eps) * weight + bias).astype(x.dtype)


def batch_norm_terms(x, mean, var, weight=1, bias=0, eps=1e-5):
    return batch_norm(np.abs(x), -np.abs(mean), var, np.abs(weight), np.abs(bias), eps)
