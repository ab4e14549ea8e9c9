"""Four memory-bound functions on resident arrays, beside the very same code in NumPy."""

import inspect
import math
from functools import partial

import numpy as np
from scipy.special import erf

import opyard
from benchmarks.method import Bench

SHAPE = (4096, 1024)


def swiglu(x, y):
    return x / (1 + np.exp(-x)) * y


def gelu(x):
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


def softmax(x):
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def add_layer_norm(x, y, weight, bias):
    total = x + y
    centred = total - total.mean(axis=-1, keepdims=True)
    variance = (centred * centred).mean(axis=-1, keepdims=True)
    return centred / np.sqrt(variance + 1e-5) * weight + bias


FUNCTIONS = {"SwiGLU": swiglu, "GELU": gelu, "softmax": softmax, "add + layer norm": add_layer_norm}


def _check(ours: opyard.Array, theirs: np.ndarray) -> None:
    np.testing.assert_allclose(ours.numpy(), theirs, rtol=1e-5, atol=1e-5, strict=True)


def run(bench: Bench) -> None:
    normal = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    arrays = [normal(SHAPE), normal(SHAPE), normal(SHAPE[-1]), normal(SHAPE[-1])]
    with bench.server() as (url, _), opyard.connect(url) as yard:
        resident = [yard.put(array) for array in arrays]
        for label, function in FUNCTIONS.items():
            count = len(inspect.signature(function).parameters)
            bench.compare(
                f"{label}, {SHAPE[0]} × {SHAPE[1]}",
                "NumPy",
                partial(yard.using(wait=True).jit(function), *resident[:count]),
                partial(function, *arrays[:count]),
                check=_check,
                least_speedup=4,
            )
