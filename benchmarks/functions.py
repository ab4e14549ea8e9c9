"""Four memory-bound functions, as a NumPy user would write them."""

import math

import numpy as np
from scipy.special import erf


def swiglu(x, y):
    return x / (1 + np.exp(-x)) * y


def gelu(x):
    return gelu_by(erf, x)


def gelu_by(erf, x):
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
