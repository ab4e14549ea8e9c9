"""Models in 8 and 16 bits, beside ONNX Runtime and OpenVINO in this process.

An error is the root mean square of a result's difference from that of the float32 model, as a share
of that model's own.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from onnxruntime import quantization

import opyard
from benchmarks import exported, onnx_peer, openvino_peer
from benchmarks.encoder import SHAPES, tokens
from benchmarks.method import Bench, Peer, normal, speed_at_least
from benchmarks.onnx_encoder import model_path

Inputs = Mapping[str, np.ndarray]

MOST_ERROR_RATIO = 1.1
"""Of a quantized model's error here to its error on ONNX Runtime."""
_MOST_BFLOAT16_ERROR = 0.02


class _Model(NamedTuple):
    name: str
    original: Path
    quantized: Path
    inputs: dict[str, Inputs]
    """By a description of their size."""
    has_bfloat16_targets: bool


def run(bench: Bench) -> None:
    bench.uses("onnxruntime")
    with bench.server() as (url, _), opyard.connect(url) as yard:
        for model in _models(bench):
            _in_int8(bench, yard, model)
            _in_bfloat16(bench, yard, model)


def error_of(result: np.ndarray, exact: np.ndarray) -> float:
    return float(np.linalg.norm(result.astype(float) - exact) / np.linalg.norm(exact))


def sentences(batch: int, length: int) -> Inputs:
    ids, mask = tokens(batch, length)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def _models(bench: Bench) -> Iterator[_Model]:
    inputs = {f"{batch} × {length} tokens": sentences(batch, length) for batch, length in SHAPES}
    yield _Model("MiniLM", Path(model_path()), Path(model_path("model_quantized")), inputs, True)
    if path := exported.export_of(bench, "resnet50"):
        sizes = {"1 image": 1, "8 images": 8}
        inputs = {size: {"x": normal(count, 3, 224, 224)} for size, count in sizes.items()}
        yield _Model("ResNet-50", path, _as_qdq(path), inputs, False)


class _Calibration(quantization.CalibrationDataReader):
    def __init__(self) -> None:
        self._images = iter(np.random.default_rng(1).standard_normal((2, 2, 3, 224, 224), "f4"))

    def get_next(self) -> Inputs | None:
        return next(({"x": images} for images in self._images), None)


def _as_qdq(path: Path) -> Path:
    """With unsigned activations, which are ONNX Runtime's fastest on x86."""
    if not (quantized := path.with_stem(f"{path.stem}_qdq")).exists():
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(
            path, quantized, _Calibration(), per_channel=True, activation_type=unsigned
        )
    return quantized


def _wanted(bench: Bench, model: _Model, form: str) -> dict[str, Inputs]:
    named = {f"{model.name} in {form}, {size}": x for size, x in model.inputs.items()}
    return {workload: inputs for workload, inputs in named.items() if bench.wants(workload)}


def _in_int8(bench: Bench, yard: opyard.Client, model: _Model) -> None:
    if not (workloads := _wanted(bench, model, "int8")):
        return
    paths = model.original, model.quantized
    original, theirs = (onnx_peer.session(path, bench.meter.threads) for path in paths)
    ours = yard.load_onnx(model.quantized, "bench.int8", replace=True)
    for workload, inputs in workloads.items():
        (exact,) = original.run(None, inputs)

        def check(found: np.ndarray, outputs: list[np.ndarray], exact: np.ndarray = exact) -> None:
            ratio = error_of(found, exact) / error_of(outputs[0], exact)
            assert ratio <= MOST_ERROR_RATIO, f"its error is {ratio:.2f} times ONNX Runtime's"

        peer = Peer("ONNX Runtime", partial(theirs.run, None, inputs), speed_at_least(1.25))
        bench.compare(workload, partial(ours, **inputs), peer, check=check)
        for side, result in (("", ours(**inputs)), (" on ONNX Runtime", peer.call()[0])):
            bench.record(f"{workload}: error{side}", 100 * error_of(result, exact), "%")


def _in_bfloat16(bench: Bench, yard: opyard.Client, model: _Model) -> None:
    if not (workloads := _wanted(bench, model, "bfloat16")):
        return
    if not next(x for x in yard.kernels("matmul") if x.name == "bfloat16").available:
        bench.not_run.append(f"{model.name} in bfloat16. This CPU cannot multiply it.")
        return
    threads, has_targets = bench.meter.threads, model.has_bfloat16_targets
    session = onnx_peer.session(model.original, threads)
    in_float32 = yard.load_onnx(model.original, "bench.float32", replace=True)
    ours = yard.using(precision="bfloat16").ops["bench.float32"]
    peers = {
        "opyard in float32": (lambda inputs: in_float32(**inputs), None),
        "ONNX Runtime in float32": (lambda inputs: session.run(None, inputs)[0], speed_at_least(2)),
    }
    if bench.has("openvino", f"{model.name} beside OpenVINO"):
        peers["OpenVINO"] = openvino_peer.compiled(model.original, threads), speed_at_least(1.1)
    for workload, inputs in workloads.items():
        sides = (
            Peer(name, partial(call, inputs), target if has_targets else None)
            for name, (call, target) in peers.items()
        )
        bench.compare(workload, partial(ours, **inputs), *sides, check=_check_bfloat16)
        (exact,) = session.run(None, inputs)
        bench.record(f"{workload}: error", 100 * error_of(ours(**inputs), exact), "%")
        if "OpenVINO" in peers:
            error = error_of(peers["OpenVINO"][0](inputs), exact)
            bench.record(f"{workload}: error on OpenVINO", 100 * error, "%")


def _check_bfloat16(ours: np.ndarray, theirs: np.ndarray) -> None:
    assert (error := error_of(ours, theirs)) <= _MOST_BFLOAT16_ERROR, f"they differ by {error:.1%}"
