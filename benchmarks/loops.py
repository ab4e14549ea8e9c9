"""Loops of scalar and small array steps on resident arrays, beside the same loops under Numba."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import opyard
from benchmarks.method import Bench, Peer, speed_at_least

STEPS, ROWS = 4_000_000, 4096


def recurrence(a: Any, b: Any) -> Any:
    def step(y: Any, row: Any) -> Any:
        y = row[0] * y + row[1]
        return y, y

    return opyard.scan(step, 0.0, (a, b))[1]


def plain_recurrence(a: Any, b: Any) -> Any:
    ys, y = np.empty_like(b), 0.0
    for i in range(len(b)):
        ys[i] = y = a[i] * y + b[i]
    return ys


def substitution(lower: Any, b: Any) -> Any:
    def solve(state: Any) -> Any:
        i, x = state
        x[i] = (b[i] - lower[i, :i] @ x[:i]) / lower[i, i]
        return i + 1, x

    return opyard.while_loop(lambda state: state[0] < len(b), solve, (0, np.zeros_like(b)))[1]


def plain_substitution(lower: Any, b: Any) -> Any:
    x = np.zeros_like(b)
    for i in range(len(b)):
        x[i] = (b[i] - lower[i, :i] @ x[:i]) / lower[i, i]
    return x


def run(bench: Bench) -> None:
    if not bench.has("numba", "Loops beside Numba"):
        return
    import numba

    rng = np.random.default_rng(0)
    workloads: dict[str, tuple[Callable[..., Any], Callable[..., Any], list[Any]]] = {
        f"A scalar recurrence, {STEPS:,} steps": (
            recurrence,
            plain_recurrence,
            [rng.random(STEPS), rng.random(STEPS)],
        ),
        f"A triangular solve by rows, {ROWS:,} of them": (
            substitution,
            plain_substitution,
            [np.tril(rng.random((ROWS, ROWS))) / ROWS + np.eye(ROWS), rng.random(ROWS)],
        ),
    }
    with bench.server() as (url, _), opyard.connect(url) as yard:
        for name, (ours, plain, arrays) in workloads.items():
            bench.compare(
                name,
                partial(yard.jit(ours), *map(yard.put, arrays)),
                Peer("Numba", partial(numba.njit(plain), *arrays), speed_at_least(0.9)),
                check=lambda x, y: np.testing.assert_allclose(np.asarray(x), y, 1e-9, 1e-12),
            )
