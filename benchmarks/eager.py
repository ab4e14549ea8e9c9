"""Loops of eager ops that read no value: how often they wait, and what a statement costs."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import opyard
from benchmarks.method import Bench, Peer, normal

_SIDE, _STEPS = 64, 200
_MOST_WAITS = 0.5

Loop = Callable[[Any, Any], Iterator[int]]
"""It changes a vector in place, and after each step gives the count of that step's statements."""


def _conjugate_gradient(x: Any, a: Any) -> Iterator[int]:
    r = 1 - a @ x
    p, size = r.copy(), r @ r
    for _ in range(_STEPS):
        product = a @ p
        rate = size / (p @ product + 1e-30)
        x += rate * p
        r -= rate * product
        size, old = r @ r, size
        p = r + size / (old + 1e-30) * p
        yield 6


def _stencil(x: Any, a: Any) -> Iterator[int]:
    u = a.copy()
    for step in range(_STEPS):
        u[1:-1, 1:-1] = 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])
        u[0] = np.sin(step / 10).item()
        x[step % _SIDE] = u[step % _SIDE].mean()
        yield 3


def _adam(x: Any, a: Any) -> Iterator[int]:
    m, v = np.zeros_like(x), np.zeros_like(x)
    for t in range(1, _STEPS + 1):
        rows = a[t % 48 : t % 48 + 16]
        g = rows.T @ (rows @ x - 1)
        m = 0.9 * m + 0.1 * g
        v = 0.999 * v + 0.001 * g**2
        x -= 0.01 * (m / (1 - 0.9**t)) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
        yield 5


def _solved(loop: Loop, put: Callable[[Any], Any], a: Any) -> tuple[np.ndarray, int]:
    x = put(np.zeros(_SIDE))
    statements = sum(loop(x, a))
    return np.asarray(x), statements


def _check(ours: Any, theirs: Any) -> None:
    np.testing.assert_allclose(ours[0], theirs[0], rtol=1e-6, atol=1e-9)


def _matrix() -> np.ndarray:
    noise = normal(_SIDE, _SIDE).astype(np.float64)
    return noise @ noise.T / _SIDE + np.eye(_SIDE)


def _wanted(bench: Bench) -> dict[str, Loop]:
    loops = {"conjugate gradient": _conjugate_gradient, "a stencil": _stencil, "Adam": _adam}
    named = {f"eager: {_STEPS} steps of {name}": loop for name, loop in loops.items()}
    return {name: loop for name, loop in named.items() if bench.wants(name)}


def count_waits(bench: Bench, url: str) -> None:
    """For the suite `interfaces`. Each loop has a new client, so its ops' first calls count."""
    for name, loop in _wanted(bench).items():
        with opyard.connect(url) as yard:
            a, before = yard.put(_matrix()), yard.traffic.round_trips
            ours = _solved(loop, yard.put, a)
            waits = (yard.traffic.round_trips - before) / ours[1]
        _check(ours, _solved(loop, np.copy, _matrix()))
        bench.record(f"{name}, waits for a statement", waits, "", most=_MOST_WAITS)


def run(bench: Bench) -> None:
    for name, loop in _wanted(bench).items():
        with bench.server() as (url, _), opyard.connect(url) as yard:
            ours = partial(_solved, loop, yard.put, yard.put(a := _matrix()))
            numpy = Peer("NumPy, in process", partial(_solved, loop, np.copy, a), None)
            bench.compare(name, ours, numpy, check=_check)
