"""Calls that share the CPU: a small one beside a long kernel, and MiniLM from many connections."""

import gc
import itertools
import queue
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

import opyard
from benchmarks.encoder import load_imported
from benchmarks.lengths import SENTENCES, Model
from benchmarks.method import Bench, Peer, fastest, normal, seconds, speed_at_least
from benchmarks.onnx_encoder import OnnxEncoder

CONNECTIONS = 32
_MOST_MILLISECONDS = 20
_BETWEEN_SECONDS = 0.01
_CONTEXT, _WIDTH = 1024, 512


def _recurrence(x: Any) -> Any:
    return opyard.while_loop(
        lambda s: s[1] < 10**8, lambda s: (np.sqrt(s[0] + 1), s[1] + 1), (x, 0)
    )


_LONG: dict[str, tuple[Callable[[Any], Any], tuple[int, ...]]] = {
    "matmul": (lambda x: x @ x, (6144, 6144)),
    "sort": (np.sort, (10**8,)),
    "LAPACK call": (np.linalg.inv, (3072, 3072)),
    "loop": (lambda x: _recurrence(x)[0], ()),
}


def run(bench: Bench) -> None:
    for name, (function, shape) in _LONG.items():
        if bench.wants(workload := f"a small call during a long {name}"):
            _beside(bench, workload, function, shape)
    if bench.wants(workload := f"MiniLM, natural lengths, {CONNECTIONS} connections"):
        _throughput(bench, workload)


def _beside(
    bench: Bench, workload: str, function: Callable[[Any], Any], shape: tuple[int, ...]
) -> None:
    """Another client has one long call running, and then one for every core. The small calls are
    an add, a write to one row, and a decoding step."""
    threads = bench.meter.threads
    with (
        bench.server() as (url, _),
        opyard.connect(url) as theirs,
        opyard.connect(url) as yard,
        ThreadPoolExecutor(threads) as others,
    ):
        long, x = theirs.jit(function), theirs.put(normal(*shape))
        table, row = yard.put(normal(1024, 16)), normal(16)
        small = [partial(yard.ops.add, row, row), lambda: _written(table, row), _decoder(yard)]
        for call in (*small, *small, lambda: long(x).wait()):
            call()
        gc.collect()  # or one of this process would fall in a call, and take up to 0.1 s
        times = []
        for count in (1, threads):
            running = [others.submit(lambda: long(x).wait()) for _ in range(count)]
            while not all(each.done() for each in running):
                time.sleep(_BETWEEN_SECONDS)
                times += map(seconds, small)
            for each in running:
                each.result()
    bench.record(f"{workload}: the median", 1e3 * np.median(times), "ms")
    bench.record(f"{workload}: the slowest", 1e3 * max(times), "ms", most=_MOST_MILLISECONDS)


def _written(table: Any, row: np.ndarray) -> None:
    table[7] = row
    table.wait()


def _decoder(yard: opyard.Client) -> Callable[[], np.ndarray]:
    """Each call appends a token's key and value to a resident cache, and attends over that."""
    weights = yard.put(normal(3, _WIDTH, _WIDTH) / _WIDTH)
    cache, token = yard.put(np.zeros((2, _CONTEXT, _WIDTH), np.float32)), normal(_WIDTH)

    def step(x: Any, at: int) -> Any:
        cache[:, at] = x @ weights[1:]
        scores = np.exp(cache[0, : at + 1] @ (x @ weights[0]))
        return scores @ cache[1, : at + 1] / scores.sum()

    jitted = yard.jit(step, out="numpy")
    for at in range(_CONTEXT):  # so that it has all its plans
        jitted(token, at)
    positions = itertools.cycle(range(_CONTEXT))
    return lambda: jitted(token, next(positions))


def _round(threads: ThreadPoolExecutor, models: Sequence[Model]) -> list[np.ndarray]:
    """Each model is called by a thread of its own, which takes a sentence whenever it is free."""
    left: queue.SimpleQueue[int | None] = queue.SimpleQueue()
    for at in (*range(len(SENTENCES)), *[None] * len(models)):
        left.put(at)
    results: dict[int, np.ndarray] = {}

    def calls(model: Model) -> None:
        for at in iter(left.get, None):
            results[at] = model(*SENTENCES[at])

    list(threads.map(calls, models))
    return [results[at] for at in range(len(SENTENCES))]


def _mixes(cores: int) -> list[list[Model]]:
    """Sessions that divide the cores among them, and one session that several threads call."""
    mixes: list[list[Model]] = []
    for threads in (n for n in range(1, cores + 1) if cores % n == 0):
        sessions = [OnnxEncoder(threads).states for _ in range(cores // threads)]
        mixes += [sessions, sessions[:1] * max(len(sessions), 2)]
    return mixes


def _check(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> None:
    for states, wanted in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(states, wanted, rtol=0, atol=1e-4)


def _throughput(bench: Bench, workload: str) -> None:
    bench.uses("onnxruntime")
    cores = bench.meter.threads
    with (
        bench.server("encoder") as (url, _),
        opyard.connect(url) as yard,
        ThreadPoolExecutor(max(CONNECTIONS, cores)) as threads,
    ):
        ours = partial(_round, threads, [load_imported(yard)] * CONNECTIONS)
        theirs = fastest(partial(_round, threads, mix) for mix in _mixes(cores))
        bench.compare(
            workload, ours, Peer("ONNX Runtime", theirs, speed_at_least(1.15)), check=_check
        )
