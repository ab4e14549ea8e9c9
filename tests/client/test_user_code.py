"""Whole functions as people write them in NumPy."""

import math

import numpy as np
import pytest
from scipy.special import erf, expit

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape)


def softmax(x):
    e = np.exp(x - np.max(x, axis=-1, keepdims=True))
    e /= e.sum(axis=-1, keepdims=True)
    return e


def mlp(x, w1, b1, w2):
    h = np.dot(x, w1) + b1
    h = 0.5 * h * (1 + erf(h / math.sqrt(2)))
    h = (h - h.mean(-1, keepdims=True)) / np.sqrt(h.var(-1, keepdims=True) + 1e-5)
    return expit(np.maximum(h, 0) @ w2)


def attention(x, w):
    batch, length, width = x.shape
    q, k, v = (
        part.reshape(batch, length, 2, -1).transpose(0, 2, 1, 3)
        for part in np.split(x @ w, 3, axis=-1)
    )
    scores = np.einsum("bhqd,bhkd->bhqk", q, k) / np.sqrt(q.shape[-1])
    scores = np.where(np.tril(np.ones((length, length), bool)), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    weights = weights / weights.sum(-1, keepdims=True)
    return (weights @ v).swapaxes(1, 2).reshape(batch, length, width)


def rotary(x, positions):
    angles = np.outer(positions, 10000.0 ** (-np.arange(0, x.shape[-1], 2) / x.shape[-1]))
    cos, sin = np.cos(angles), np.sin(angles)
    even, odd = x[..., ::2], x[..., 1::2]
    return np.stack([even * cos - odd * sin, even * sin + odd * cos], -1).reshape(x.shape)


def k_means_step(points, centres):
    distances = np.linalg.norm(points[:, None] - centres[np.newaxis], axis=2)
    labels = distances.argmin(1)
    members = (labels[:, None] == np.arange(len(centres))).astype(points.dtype)
    return labels, members.T @ points / np.maximum(members.sum(0), 1)[:, None]


def cosine_top_k(queries, corpus):
    corpus = corpus / np.linalg.norm(corpus, axis=1, keepdims=True)
    scores = queries @ corpus.T / np.linalg.norm(queries, axis=1)[:, None]
    best = np.argpartition(-scores, 3, axis=1)[:, :3]
    best = np.take_along_axis(best, np.argsort(-np.take_along_axis(scores, best, 1)), 1)
    return best, scores[np.arange(len(scores))[:, None], best], np.argsort(scores)[:, ::-1][:, :3]


def cross_entropy(logits, labels):
    shifted = logits - logits.max(axis=1, keepdims=True)
    log_p = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return -log_p[np.arange(labels.size), labels].mean(), np.mean(logits.argmax(1) == labels)


def convolution(image, weights):
    padded, (height, width) = np.pad(image, 1), image.shape
    return sum(weights[i, j] * padded[i : i + height, j : j + width] for i, j in np.ndindex(3, 3))


def cross_entropy_gradient(logits, labels):
    gradient = softmax(logits)
    gradient[np.arange(len(labels)), labels] -= 1
    gradient /= len(labels)
    return gradient


def rotary_in_place(x, angles):
    out = np.empty_like(x)
    out[..., 0::2] = x[..., 0::2] * np.cos(angles) - x[..., 1::2] * np.sin(angles)
    out[..., 1::2] = x[..., 0::2] * np.sin(angles) + x[..., 1::2] * np.cos(angles)
    return out


def nucleus(logits):
    p = softmax(logits)
    order = np.argsort(p)[::-1]
    p[order] = np.where(np.cumsum(p[order]) - p[order] < 0.8, p[order], 0)
    return p / p.sum()


READING = {
    mlp: (normal(5, 8), normal(8, 16), normal(16), normal(16, 3)),
    attention: (normal(2, 5, 8), normal(8, 24) / 3),
    rotary: (normal(2, 5, 8), np.arange(5)),
    k_means_step: (normal(30, 4), normal(3, 4)),
    cosine_top_k: (normal(4, 8), normal(20, 8)),
    cross_entropy: (normal(6, 5), RNG.integers(5, size=6)),
    convolution: (normal(5, 6), normal(3, 3)),
}
WRITING = {
    cross_entropy_gradient: (normal(6, 5), RNG.integers(5, size=6)),
    rotary_in_place: (normal(2, 5, 8), normal(5, 4)),
    nucleus: (normal(11),),
}


@pytest.mark.parametrize("function", READING)
def test_a_function_matches_numpy_op_by_op(run, assert_same, function):
    assert_same(run(function, *READING[function]), function(*READING[function]))


@pytest.mark.parametrize("function", READING | WRITING)
def test_a_function_matches_numpy_when_fused(yard, assert_same, function):
    args = (READING | WRITING)[function]
    assert_same(yard.jit(function)(*args), function(*args))
