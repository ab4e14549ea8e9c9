"""Real models, exported from PyTorch, beside ONNX Runtime in this process.

Each is called at sizes other than its export's. Those with no target show whether tuning carries
over to models that it was not done on.
"""

import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import opyard
from benchmarks import onnx_peer
from benchmarks.method import Bench, Peer, Target, normal, speed_at_least

EXPORTS = Path("build/exported")
"""They are kept from one run to the next."""
_EXPORTER_PACKAGES = Path(sys.prefix, "exporter")
_TOLERANCE = 1e-4  # as a share of the largest value


def _images(batch: int) -> np.ndarray:
    return normal(batch, 3, 224, 224)


class Model(NamedTuple):
    repository: str
    loader: str
    """The class in transformers."""
    sample: Callable[..., np.ndarray]
    """Takes a size: the lengths of the leading axes."""
    exported_size: tuple[int, ...]
    workloads: dict[str, tuple[int, ...]]
    target: Target | None = None
    part: str = ""
    opts_in: bool = False
    """It is also timed with the experimental kernels, and then has no target."""


MODELS = {
    "resnet50": Model(
        "microsoft/resnet-50",
        "AutoModelForImageClassification",
        _images,
        (2,),
        {"ResNet-50, 1 image": (1,), "ResNet-50, 8 images": (8,)},
        speed_at_least(1),
        opts_in=True,
    ),
    "distilgpt2": Model(
        "distilbert/distilgpt2",
        "AutoModelForCausalLM",
        lambda *shape: np.random.default_rng(0).integers(0, 50257, shape),
        (2, 8),
        {"distilgpt2, 1 × 16 tokens": (1, 16), "distilgpt2, 4 × 128 tokens": (4, 128)},
        speed_at_least(1),
    ),
    "dinov2": Model(
        "facebook/dinov2-small", "AutoModel", _images, (2,), {"DINOv2 small, 1 image": (1,)}
    ),
    "wav2vec2": Model(
        "facebook/wav2vec2-base-960h",
        "AutoModelForCTC",
        normal,
        (2, 8000),
        {"wav2vec2 base, 1 s of sound": (1, 16000)},
    ),
    "whisper_encoder": Model(
        "openai/whisper-tiny",
        "AutoModel",
        lambda batch: normal(batch, 80, 3000),
        (2,),
        {"Whisper tiny's encoder, 30 s of sound": (1,)},
        part="encoder",
    ),
}


def run(bench: Bench) -> None:
    bench.uses("onnxruntime")
    for name, model in MODELS.items():
        if any(map(bench.wants, model.workloads)) and (path := export_of(bench, name)):
            _compare(bench, model, path)


def export_of(bench: Bench, name: str) -> Path | None:
    path, purpose = EXPORTS / f"{name}_{bench.exporter}.onnx", f"The export of {name}"
    if not path.exists():
        if not (
            bench.has("torch", purpose) and bench.has("transformers", purpose, _EXPORTER_PACKAGES)
        ):
            return None
        command = [sys.executable, "-m", "benchmarks.export", name, bench.exporter, path]
        environment = os.environ | {"PYTHONPATH": str(_EXPORTER_PACKAGES)}
        subprocess.run(command, env=environment, stdout=sys.stderr, check=True)
    return path


def _compare(bench: Bench, model: Model, path: Path) -> None:
    theirs = onnx_peer.session(path, bench.meter.threads)
    with bench.server() as (url, _), opyard.connect(url) as yard:
        ours = yard.load_onnx(path, f"bench.{path.stem}")
        for workload, size in model.workloads.items():
            x = model.sample(*size)
            peer = Peer("ONNX Runtime", partial(theirs.run, None, {"x": x}), model.target)
            bench.compare(workload, partial(ours, x), peer, check=_check)
            if model.opts_in:
                eager = partial(yard.using(experimental=True).ops[ours.schema.name], x)
                peer = peer._replace(target=None)
                bench.compare(f"{workload}, experimental=True", eager, peer, check=_check)
        yard.remove_op(ours.schema.name)


def _check(ours: np.ndarray, outputs: list[np.ndarray]) -> None:
    (theirs,) = outputs
    np.testing.assert_allclose(ours, theirs, 0, _TOLERANCE * np.abs(theirs).max(), strict=True)
