"""Four memory-bound functions of resident arrays, beside NumPy, ONNX Runtime and torch.compile."""

import inspect
from functools import partial
from typing import Any

import numpy as np

import opyard
from benchmarks import onnx_peer
from benchmarks.functions import FUNCTIONS
from benchmarks.method import Bench, Peer, fastest, speed_at_least

SHAPE = (4096, 1024)


def _check(ours: opyard.Array, theirs: Any) -> None:
    np.testing.assert_allclose(ours.numpy(), np.asarray(theirs), rtol=1e-5, atol=1e-5, strict=True)


def run(bench: Bench) -> None:
    normal = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    arrays = [normal(SHAPE), normal(SHAPE), normal(SHAPE[-1]), normal(SHAPE[-1])]
    threads = bench.meter.threads
    bench.uses("onnxruntime")
    if has_torch := bench.has("torch", "torch.compile, for the fused functions"):
        from benchmarks import torch_peer
    with bench.server() as (url, _), opyard.connect(url) as yard:
        resident = [yard.put(array) for array in arrays]
        for label, function in FUNCTIONS.items():
            workload = f"{label}, {SHAPE[0]} × {SHAPE[1]}"
            if not bench.wants(workload):
                continue
            given = arrays[: len(inspect.signature(function).parameters)]
            forms = (onnx_peer.bound(nodes, given, threads) for nodes in onnx_peer.FORMS[label])
            peers = [
                Peer("NumPy", partial(function, *given), speed_at_least(4)),
                Peer("ONNX Runtime", fastest(forms), speed_at_least(1)),
            ]
            if has_torch:
                forms = torch_peer.compiled_forms(label, given, threads)
                peers.append(Peer("torch.compile", fastest(forms), speed_at_least(1)))
            ours = partial(yard.using(wait=True).jit(function), *resident[: len(given)])
            bench.compare(workload, ours, *peers, check=_check)
