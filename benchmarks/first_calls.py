"""What MiniLM's first call costs, beside torch.compile's, and what a new length does."""

import json
import os
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial

import httpx
import numpy as np

import opyard
from benchmarks.encoder import SHAPES, load_imported, tokens
from benchmarks.method import Bench, Comparison, Timing, megabytes, seconds, speed_at_least
from examples.embed_text import load_encoder

NEW_LENGTHS = range(17, 117)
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
    _new_lengths(bench, "MiniLM", load_encoder)
    _new_lengths(bench, "MiniLM from ONNX", load_imported)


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


def _new_lengths(bench: Bench, label: str, load: Callable[[opyard.Client], Callable]) -> None:
    with (
        bench.server("encoder") as (url, pid),
        opyard.connect(url) as yard,
        warnings.catch_warnings(action="ignore"),  # that it is traced again and again
    ):
        model = load(yard)
        for shape in SHAPES:
            model(*tokens(*shape))
        compiled, before, extra = _compiles(url), megabytes(pid), []
        for length in NEW_LENGTHS:
            call = partial(model, *tokens(1, length))
            extra.append(seconds(call) - statistics.median(seconds(call) for _ in range(3)))
        name = f"{label} at {len(extra)} new lengths"
        bench.record(f"{name}: extra time, median", 1e3 * statistics.median(extra), "ms", most=50)
        bench.record(f"{name}: extra time, worst", 1e3 * max(extra), "ms")
        bench.record(f"{name}: kernels compiled", _compiles(url) - compiled, "", most=0)
        bench.record(f"{name}: the server's growth", megabytes(pid) - before, "MB", most=50)


def _compiles(url: str) -> int:
    return httpx.get(f"{url}/v1/server", trust_env=False).json()["compilers"][0]["compiles"]
