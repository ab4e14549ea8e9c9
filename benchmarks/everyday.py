"""Everyday expressions of resident arrays, the round trip included: beside NumPy, the faster of
JAX and torch.compile, and for some the time that it takes only to move their bytes."""

import inspect
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import numpy as np

import opyard
from benchmarks.expressions import EXPRESSIONS, inputs
from benchmarks.method import Bench, Call, Peer, fastest, seconds, speed_at_least

SIDE = 4096
_PREFIX, _COMPILERS = "everyday: ", "JAX or torch.compile"
_LONG_SECONDS = 0.005  # for NumPy, from which we must keep up with it
_READS = (
    *("sum of squares", "largest of each row", "column sums", "means of 32 columns"),
    *("argmax of rows", "argmax of all", "matrix × vector", "vector × matrix"),
)
_COPIES = ("five-point stencil", "periodic stencil", "pad", "gather of rows")
"""These read `x` once, and those also write as much."""
_OF_ANY_SHAPE = ("mean under a mask", "elements under a mask", "unique", "bincount")
"""JAX compiles no shape that depends on data, and torch.compile leaves it to eager code."""


def run(bench: Bench) -> None:
    if not (wanted := [label for label in EXPRESSIONS if bench.wants(_PREFIX + label)]):
        return
    jax.config.update("jax_enable_x64", True)
    bench.uses("jax")
    arrays, has_torch = inputs(SIDE), bench.has("torch", "torch.compile, for everyday expressions")
    with (
        bench.server() as (url, _),
        opyard.connect(url) as yard,
        ThreadPoolExecutor(bench.meter.threads) as threads,
    ):
        resident = {name: yard.put(array) for name, array in arrays.items()}
        for label in wanted:
            function = EXPRESSIONS[label]
            _, *names = inspect.signature(function).parameters
            given = [arrays[name] for name in names]
            local = partial(function, np, *given)
            target = speed_at_least(0.9) if seconds(local) >= _LONG_SECONDS else None
            peers = [Peer("NumPy", local, target)]
            if label not in _OF_ANY_SHAPE:
                forms = _compiled(function, given, bench.meter.threads if has_torch else 0)
                peers.append(Peer(_COMPILERS, fastest(forms), None))
            if label in (*_READS, *_COPIES):
                floor = _moving(arrays["x"], threads, bench.meter.threads, copies=label in _COPIES)
                peers.append(Peer("moving its bytes", floor, speed_at_least(0.85)))
            jitted = yard.using(wait=True).jit(partial(function, np))
            ours = partial(jitted, *map(resident.get, names))
            bench.compare(_PREFIX + label, ours, *peers, check=_check)
    for peer, least in (("NumPy", 3), (_COMPILERS, 1.3)):
        rows = [x for x in bench.comparisons if x.workload.startswith(_PREFIX) and x.peer == peer]
        if rows:
            mean = statistics.geometric_mean(row.speedup for row in rows)
            name = f"{len(rows)} everyday expressions: mean speed beside {peer}"
            bench.record(name, mean, "×", least=least)


def _compiled(
    function: Callable[..., Any], given: list[np.ndarray], torch_threads: int
) -> Iterator[Call]:
    by_jax, on_device = jax.jit(partial(function, jax.numpy)), jax.device_put(given)
    yield lambda: by_jax(*on_device).block_until_ready()
    if torch_threads:
        import torch

        torch.set_num_threads(torch_threads)
        torch.compiler.reset()  # after eight partials it would run them uncompiled
        yield partial(torch.compile(partial(function, np), dynamic=False), *given)


def _moving(x: np.ndarray, pool: ThreadPoolExecutor, threads: int, *, copies: bool) -> Call:
    """Each thread reads or copies its share, by NumPy's vector loops, into pages that it has."""
    shares, targets = np.array_split(x, threads), np.array_split(x.copy(), threads)

    def move() -> None:
        list(pool.map(np.copyto, targets, shares) if copies else pool.map(np.max, shares))

    return move


def _check(ours: opyard.Array, theirs: Any) -> None:
    """NumPy's own float32 sums down columns drift by this much."""
    if theirs is not None:
        expected = np.asarray(theirs)
        error = abs(ours.numpy() - expected).max()
        assert error <= 1e-3 * max(abs(expected).max(), 1e-3), error
