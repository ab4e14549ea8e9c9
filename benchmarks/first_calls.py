"""What MiniLM's first call costs, beside torch.compile's."""

import json
import os
import statistics
import subprocess
import sys
import time

import numpy as np

import opyard
from benchmarks.encoder import SHAPES, tokens
from benchmarks.method import Bench, Comparison, Timing, speed_at_least
from examples.embed_text import load_encoder

_STARTS = 3


def run(bench: Bench) -> None:
    caches = [f"first-call-{number}" for number in range(_STARTS)]
    cold, results = zip(*(_first_call(bench, cache) for cache in caches), strict=True)
    warm = [_first_call(bench, cache)[0] for cache in caches]
    bench.record("MiniLM's first call, with an empty kernel cache", statistics.median(cold), "s")
    bench.record("MiniLM's first call, with a warm kernel cache", statistics.median(warm), "s", 1)
    workload = "MiniLM's first call, with an empty cache"
    if bench.wants(workload) and bench.has("torch", "torch.compile's first call"):
        taken, result = _torch_first_call(bench)
        np.testing.assert_allclose(results[0], result, rtol=0, atol=1e-4)
        timings = Timing.of(cold, cold[0]), Timing.of([taken], taken)
        bench.comparisons.append(Comparison(workload, "torch.compile", *timings, speed_at_least(5)))


def _first_call(bench: Bench, cache: str) -> tuple[float, np.ndarray]:
    with bench.server(cache) as (url, _), opyard.connect(url) as yard:
        encoder, given = load_encoder(yard), tokens(*SHAPES[0])
        start = time.perf_counter()
        result = encoder(*given)
        return time.perf_counter() - start, result


def _torch_first_call(bench: Bench) -> tuple[float, np.ndarray]:
    """In a new process. Inductor keeps headers in the temporary folder, so that is new too."""
    (cache := bench.data_dir / "inductor").mkdir()
    environment = os.environ | dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TMPDIR"), str(cache))
    command = [sys.executable, "-m", "benchmarks.torch_first_call", str(bench.meter.threads)]
    taken, result = json.loads(subprocess.check_output(command, env=environment))
    return taken, np.array(result)
