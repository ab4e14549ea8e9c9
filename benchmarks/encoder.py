"""The sentence encoder of examples/, beside ONNX Runtime in this process."""

import statistics
from collections.abc import Callable
from functools import partial

import numpy as np

import opyard
from benchmarks.method import Bench, Peer, speed_at_least, time_at_most
from benchmarks.onnx_encoder import OnnxEncoder, model_path, pooled
from examples.embed_text import load_encoder

SHAPES = ((1, 16), (8, 128))
_FEED_FORWARD = (1024, 384, 1536)  # the largest product at 8 × 128


def tokens(batch: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    ids = np.random.default_rng(0).integers(1000, 30000, (batch, length))
    return ids, np.ones_like(ids)


def _check(mask: np.ndarray, ours: np.ndarray, theirs: np.ndarray) -> None:
    np.testing.assert_allclose(ours, pooled(theirs, mask), rtol=0, atol=1e-4)


def load_imported(yard: opyard.Client) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """The same model from its ONNX file, which stops short of the pooling."""
    model = yard.load_onnx(model_path(), "bench.minilm")
    return lambda ids, mask: model(ids, mask, np.zeros_like(ids))


def run(bench: Bench) -> None:
    bench.uses("onnxruntime")
    peer = OnnxEncoder(bench.meter.threads)
    with bench.server("encoder") as (url, _), opyard.connect(url) as yard:
        encoder, imported = load_encoder(yard), load_imported(yard)
        for batch, length in SHAPES:
            ids, mask = tokens(batch, length)
            bench.compare(
                f"MiniLM, {batch} × {length} tokens",
                partial(encoder, ids, mask),
                Peer("ONNX Runtime", partial(peer.states, ids, mask), speed_at_least(1.15)),
                check=partial(_check, mask),
            )
        for batch, length in SHAPES:
            ids, mask = tokens(batch, length)
            bench.compare(
                f"MiniLM from ONNX, {batch} × {length} tokens",
                partial(imported, ids, mask),
                Peer("the encoder in examples/", partial(encoder, ids, mask), time_at_most(1.15)),
                check=lambda ours, theirs, mask=mask: _check(mask, theirs, ours),
            )
        _matmul_share(bench, yard)


def _matmul_share(bench: Bench, yard: opyard.Client) -> None:
    m, k, n = _FEED_FORWARD
    name = f"matmul {m} × {k} × {n}, as a share of the FMA peak"
    if not bench.wants(name):
        return
    normal = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    a, b = yard.put(normal((m, k))), yard.put(normal((k, n)))
    with yard.profile() as steps:
        for _ in range(50):
            yard.ops.matmul(a, b)
    rate = 2 * m * k * n / statistics.median(step.seconds for step in steps) / 1e9
    bench.meter.measure()
    peak = max(reading.all for reading in bench.meter.readings)
    bench.record(name, 100 * rate / peak, "%")
