"""The sentence encoder of examples/, beside ONNX Runtime in this process."""

import statistics
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import httpx
import numpy as np

import opyard
from benchmarks.method import Bench, seconds
from benchmarks.onnx_encoder import OnnxEncoder, model_path, pooled
from examples.embed_text import load_encoder

SHAPES = ((1, 16), (8, 128))
NEW_LENGTHS = range(17, 128, 6)
_FEED_FORWARD = (1024, 384, 1536)  # the largest product at 8 × 128


def _tokens(batch: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    ids = np.random.default_rng(0).integers(1000, 30000, (batch, length))
    return ids, np.ones_like(ids)


def _check(mask: np.ndarray, ours: np.ndarray, theirs: np.ndarray) -> None:
    np.testing.assert_allclose(ours, pooled(theirs, mask), rtol=0, atol=1e-4)


def _compiles(url: str) -> int:
    return httpx.get(f"{url}/v1/server", trust_env=False).json()["compilers"][0]["compiles"]


def run(bench: Bench) -> None:
    peer = OnnxEncoder(bench.meter.threads)
    for cache in ("an empty", "a warm"):
        with bench.server("encoder") as (url, _), opyard.connect(url) as yard:
            first = seconds(partial(load_encoder(yard), *_tokens(*SHAPES[0])))
        bench.record(f"MiniLM's first call, with {cache} kernel cache", first, "s")

    with bench.server("encoder") as (url, _), opyard.connect(url) as yard:
        encoder = load_encoder(yard)
        for batch, length in SHAPES:
            ids, mask = _tokens(batch, length)
            bench.compare(
                f"MiniLM, {batch} × {length} tokens",
                "ONNX Runtime",
                partial(encoder, ids, mask),
                partial(peer.states, ids, mask),
                check=partial(_check, mask),
                least_speedup=0.6,
            )

        _new_lengths(bench, yard, "MiniLM", encoder)
        _imported(bench, yard, encoder)
        _matmul_share(bench, yard)


def _imported(bench: Bench, yard: opyard.Client, encoder: Callable[..., np.ndarray]) -> None:
    model = yard.load_onnx(model_path(), "bench.minilm")

    def states(ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
        return model(ids, mask, np.zeros_like(ids))

    for batch, length in SHAPES:
        ids, mask = _tokens(batch, length)
        bench.compare(
            f"MiniLM from ONNX, {batch} × {length} tokens",
            "the encoder in examples/",
            partial(states, ids, mask),
            partial(encoder, ids, mask),
            check=lambda ours, theirs, mask=mask: _check(mask, theirs, ours),
            least_speedup=1 / 1.15,
        )
    _new_lengths(bench, yard, "MiniLM from ONNX", states)


def _new_lengths(bench: Bench, yard: opyard.Client, label: str, model: Callable[..., Any]) -> None:
    compiled, extra = _compiles(yard.url), []
    with warnings.catch_warnings(action="ignore"):  # that it is traced again and again
        for length in NEW_LENGTHS:
            call = partial(model, *_tokens(1, length))
            extra.append(seconds(call) - statistics.median(seconds(call) for _ in range(3)))
    name = f"{label} at {len(extra)} new lengths"
    bench.record(f"{name}: extra time, median", 1e3 * statistics.median(extra), "ms", most=150)
    bench.record(f"{name}: extra time, worst", 1e3 * max(extra), "ms")
    bench.record(f"{name}: kernels compiled", _compiles(yard.url) - compiled, "", most=0)


def _matmul_share(bench: Bench, yard: opyard.Client) -> None:
    m, k, n = _FEED_FORWARD
    normal = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    a, b = yard.put(normal((m, k))), yard.put(normal((k, n)))
    with yard.profile() as steps:
        for _ in range(50):
            yard.ops.matmul(a, b)
    rate = 2 * m * k * n / statistics.median(step.seconds for step in steps) / 1e9
    peak = max(reading.all for reading in bench.meter.readings)
    bench.record(f"matmul {m} × {k} × {n}, as a share of the FMA peak", 100 * rate / peak, "%")
