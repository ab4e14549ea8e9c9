"""MiniLM on traffic as it really comes: each sentence has a length that no earlier one had."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import httpx
import numpy as np

import opyard
from benchmarks.encoder import load_imported, tokens
from benchmarks.method import (
    Bench,
    Comparison,
    Timing,
    megabytes,
    seconds,
    speed_at_least,
    time_at_most,
)
from benchmarks.onnx_encoder import OnnxEncoder, pooled
from examples.embed_text import load_encoder

Model = Callable[[np.ndarray, np.ndarray], np.ndarray]
Load = Callable[[opyard.Client], Model]

SENTENCES = [tokens(1, n) for n in np.random.default_rng(0).permutation(range(5, 201))[:150]]
_FIRST_SHAPES = [(1, 201), (1, 202)]
"""What a model has been called on before it is timed."""
_WAYS: dict[str, Load] = {"MiniLM from ONNX": load_imported, "MiniLM": load_encoder}
_MANY_SHAPES = 1000


def run(bench: Bench) -> None:
    bench.uses("onnxruntime")
    if bench.wants(workload := f"{len(SENTENCES)} sentences of new lengths"):
        _sentences(bench, workload)
    for label, load in _WAYS.items():
        if bench.wants(f"{label}, a new length"):
            _new_lengths(bench, label, load)


def _warmed(model: Model, shapes: Sequence[tuple[int, int]] = _FIRST_SHAPES) -> Model:
    for shape in shapes:
        model(*tokens(*shape))
    return model


@contextmanager
def _fresh(bench: Bench, load: Load) -> Iterator[tuple[Model, str, int]]:
    """On a new server, with its URL and its process id."""
    with bench.server("encoder") as (url, pid), opyard.connect(url) as yard:
        yield _warmed(load(yard)), url, pid


def _sentences(bench: Bench, workload: str) -> None:
    """A length is new only once, so each block has new servers and a new session."""

    def timed(model: Model, times: list[float]) -> list[np.ndarray]:
        results: list[np.ndarray] = []
        times.append(seconds(lambda: results.extend(itertools.starmap(model, SENTENCES))))
        return results

    imported, jitted, peer = times = [], [], []
    for _ in range(bench.blocks):
        with _fresh(bench, load_imported) as (model, *_):
            states = timed(model, imported)
        with _fresh(bench, load_encoder) as (model, *_):
            embeddings = timed(model, jitted)
        wanted = timed(_warmed(OnnxEncoder(bench.meter.threads).states), peer)
    for (_, mask), ours, embedding, theirs in zip(
        SENTENCES, states, embeddings, wanted, strict=True
    ):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4)
        np.testing.assert_allclose(embedding, pooled(theirs, mask), rtol=0, atol=1e-4)
    of_onnx, of_jit, of_peer = (Timing.of(each, each[0]) for each in times)
    bench.comparisons += [
        Comparison(
            f"MiniLM from ONNX, {workload}", "ONNX Runtime", of_onnx, of_peer, speed_at_least(1.15)
        ),
        Comparison(f"MiniLM, {workload}", "MiniLM from ONNX", of_jit, of_onnx, time_at_most(1.1)),
    ]


def _new_lengths(bench: Bench, label: str, load: Load) -> None:
    with _fresh(bench, load) as (model, url, pid):
        extra, compiled = [], _compiles(url)
        for sentence in SENTENCES:
            call = partial(model, *sentence)
            extra.append(seconds(call) - statistics.median(seconds(call) for _ in range(3)))
        name = f"{label}, a new length beside a repeated one"
        bench.record(f"{name}: extra time", 1e3 * statistics.median(extra), "ms", most=0.5)
        bench.record(f"{name}: kernels compiled", _compiles(url) - compiled, "", most=0)

        # The model takes 512 tokens at most, so the batch varies too. These have the fewest tokens.
        every = itertools.product(range(1, 65), range(4, 513))
        shapes = sorted(every, key=lambda shape: shape[0] * shape[1])[:_MANY_SHAPES]
        _warmed(model, [(1, 512), (2, 128), (3, 64), (16, 16)])
        compiled, before = _compiles(url), _idle_megabytes(pid)
        _warmed(model, shapes)
        name = f"{label} at {len(shapes):,} shapes"
        bench.record(f"{name}: kernels compiled", _compiles(url) - compiled, "")
        bench.record(f"{name}: the server's growth", _idle_megabytes(pid) - before, "MB", most=10)


def _idle_megabytes(pid: int) -> float:
    """Once its pool has given back the memory that no call uses."""
    time.sleep(7)
    return megabytes(pid)


def _compiles(url: str) -> int:
    return httpx.get(f"{url}/v1/server", trust_env=False).json()["compilers"][0]["compiles"]
