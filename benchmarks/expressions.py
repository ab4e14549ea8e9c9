"""Expressions that array code is made of, written once for any module with NumPy's names."""

from collections.abc import Callable
from typing import Any

import numpy as np


def inputs(side: int) -> dict[str, np.ndarray]:
    """By the names that the expressions' parameters have. `x` is `side` by `side`."""
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((2, side, side), np.float32)
    return {
        "x": x,
        "y": y,
        "v": y[0].copy(),
        "table": x.reshape(-1, 32),
        "points": x.ravel()[: x.size // 3 * 3].reshape(-1, 3),
        "z": x.view(np.complex64),
        "rows": rng.permutation(side),
        "doubles": x[: side // 2].astype(np.float64),
        "image": rng.integers(0, 256, (side // 2, side, 3), np.uint8),
        "weights": np.array([0.299, 0.587, 0.114], np.float32),
        "labels": rng.integers(0, 1000, side * side // 8),
        "matrices": x[: side // 4].reshape(-1, 4, 4),
        "edges": np.sort(y[0]),
    }


EXPRESSIONS: dict[str, Callable[..., Any]] = {
    "a * x + y": lambda xp, x, y: 2.5 * x + y,
    "sin * cos": lambda xp, x, y: xp.sin(x) * xp.cos(y),
    "where": lambda xp, x, y: xp.where(x > y, x - y, 0.1 * y),
    "x + y.T": lambda xp, x, y: x + y.T,
    "sum of squares": lambda xp, x: (x * x).sum(),
    "largest of each row": lambda xp, x: x.max(axis=1),
    "column sums": lambda xp, x: x.sum(axis=0),
    "means of 32 columns": lambda xp, table: table.mean(axis=0),
    "standardised columns": lambda xp, x: (x - x.mean(axis=0)) / x.std(axis=0),
    "variance of rows": lambda xp, x: x.var(axis=1),
    "norms of 3-vectors": lambda xp, points: xp.sqrt((points * points).sum(axis=1)),
    "argmax of rows": lambda xp, x: x.argmax(axis=1),
    "argmax of all": lambda xp, x: x.argmax(),
    "cumsum of rows": lambda xp, x: xp.cumsum(x, axis=1),
    "five-point stencil": lambda xp, x: (
        x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:] - 4 * x[1:-1, 1:-1]
    ),
    "concatenate": lambda xp, x, y: xp.concatenate([x, y], axis=1),
    "gather of rows": lambda xp, x, rows: x[rows],
    "mean under a mask": lambda xp, x: x[x > 0].mean(),
    "matrix × vector": lambda xp, x, v: x @ v,
    "complex arithmetic": lambda xp, z: abs(z * z + z),
    "sort of rows": lambda xp, x: xp.sort(x, axis=1),
    "FFT of rows": lambda xp, z: xp.fft.fft(z),
    "vector × matrix": lambda xp, x, v: v @ x,
    "products of 4 × 4 matrices": lambda xp, matrices: matrices @ matrices,
    "smallest of each column": lambda xp, doubles: doubles.min(axis=0),
    "argmin of columns": lambda xp, x: x.argmin(axis=0),
    "cumsum of columns": lambda xp, doubles: xp.cumsum(doubles, axis=0),
    "log-sum-exp of rows": lambda xp, doubles: xp.log(xp.exp(doubles).sum(axis=1)),
    "count of positives": lambda xp, x: (x > 0).sum(),
    "transposed copy": lambda xp, x: x.T.copy(),
    "pad": lambda xp, x: xp.pad(x, 1),
    "periodic stencil": lambda xp, x: (
        xp.roll(x, 1, 0) + xp.roll(x, -1, 0) + xp.roll(x, 1, 1) + xp.roll(x, -1, 1) - 4 * x
    ),
    "image to grey": lambda xp, image, weights: (image * weights).sum(axis=-1),
    "image, normalised": lambda xp, image, weights: (image - weights) / 255,
    "image, halved": lambda xp, x: x.reshape(x.shape[0] // 2, 2, -1, 2).mean(axis=(1, 3)),
    "elements under a mask": lambda xp, x: x[x > 1],
    "unique": lambda xp, labels: xp.unique(labels),
    "bincount": lambda xp, labels: xp.bincount(labels),
    "searchsorted": lambda xp, edges, x: xp.searchsorted(edges, x[: x.shape[0] // 16]),
    "argsort of rows": lambda xp, x: xp.argsort(x[: x.shape[0] // 8], axis=1, stable=True),
}
