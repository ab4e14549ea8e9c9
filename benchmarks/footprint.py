"""How soon a server is ready, and how much memory it holds."""

import statistics
import time

import numpy as np

import opyard
from benchmarks.method import Bench, megabytes

STARTS = 5
WARM_UP, CALLS = 10_000, 100_000


def run(bench: Bench) -> None:
    starts = []
    for number in range(STARTS):
        began = time.perf_counter()
        with bench.server(f"start-{number}"):
            starts.append(time.perf_counter() - began)
    bench.record("start, with an empty cache", statistics.median(starts), "s", most=2)

    with bench.server() as (url, pid), opyard.connect(url) as yard:
        bench.record("memory when idle", megabytes(pid), "MB", most=150)
        x = np.ones((4, 16), np.float32)
        w, layer = yard.put(x), yard.jit(lambda x, w: np.tanh(x * w).sum(axis=-1))
        kinds = [lambda: yard.ops.add(x, x), lambda: w + x, lambda: layer(x, w), w.numpy]
        for number in range(WARM_UP + CALLS):
            if number == WARM_UP:
                before = megabytes(pid)
            kinds[number % len(kinds)]()
        bench.record(f"growth over {CALLS:,} mixed calls", megabytes(pid) - before, "MB", most=2)
