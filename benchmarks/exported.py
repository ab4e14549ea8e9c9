"""Export real models from PyTorch, load them, and compare them with ONNX Runtime.

    pip install torch transformers onnxscript
    python -m benchmarks.exported [NAME ...]

Each goes through both of PyTorch's exporters, and is called at sizes other than the export's.
"""

import argparse
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime
import torch
import transformers

import opyard

TOLERANCE = 1e-4
"""Of the largest error, as a share of the largest value."""

_rng = np.random.default_rng(0)


def _normal(*shape: int) -> np.ndarray:
    return _rng.standard_normal(shape, np.float32)


class Recipe(NamedTuple):
    load: Callable[[], torch.nn.Module]
    sample: Callable[..., np.ndarray]
    sizes: list[tuple[int, ...]]
    """The lengths of the leading axes, which are left free. The export sees the first."""


def _pretrained(kind: str, name: str, **options: object) -> Callable[[], torch.nn.Module]:
    return lambda: getattr(transformers, kind).from_pretrained(name, **options)


RECIPES = {
    "resnet50": Recipe(
        _pretrained("AutoModelForImageClassification", "microsoft/resnet-50"),
        lambda batch: _normal(batch, 3, 224, 224),
        [(2,), (1,), (5,)],
    ),
    "distilgpt2": Recipe(
        _pretrained("AutoModelForCausalLM", "distilbert/distilgpt2", use_cache=False),
        lambda *shape: _rng.integers(0, 50257, shape),
        [(2, 8), (1, 16), (3, 77)],
    ),
    "dinov2": Recipe(
        _pretrained("AutoModel", "facebook/dinov2-small"),
        lambda batch: _normal(batch, 3, 224, 224),
        [(2,), (1,), (3,)],
    ),
    "wav2vec2": Recipe(
        _pretrained("AutoModelForCTC", "facebook/wav2vec2-base-960h"),
        _normal,
        [(2, 8000), (1, 16000), (2, 21345)],
    ),
    "whisper_encoder": Recipe(
        lambda: _pretrained("AutoModel", "openai/whisper-tiny")().encoder,
        lambda batch: _normal(batch, 80, 3000),
        [(2,), (1,)],
    ),
}


class _FirstOutput(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        masks = {} if x.is_floating_point() else {"attention_mask": torch.ones_like(x)}
        return self.model(x, **masks)[0]


def export(recipe: Recipe, path: Path, *, dynamo: bool) -> None:
    example = torch.from_numpy(recipe.sample(*recipe.sizes[0]))
    axes = {"x": dict(enumerate(("batch", "length")[: len(recipe.sizes[0])]))}
    free = {"dynamic_shapes" if dynamo else "dynamic_axes": axes}
    model = _FirstOutput(recipe.load()).eval()
    torch.onnx.export(model, (example,), path, input_names=["x"], dynamo=dynamo, **free)


def _best_ms(call: Callable[..., object], *args: object) -> float:
    def once() -> float:
        start = time.perf_counter()
        call(*args)
        return time.perf_counter() - start

    time.sleep(0.5)  # the other side's idle threads spin
    return 1e3 * min(once() for _ in range(5))


def compare(yard: opyard.Client, recipe: Recipe, path: Path) -> bool:
    ours, theirs = yard.load_onnx(path, f"exported.{path.stem}"), onnxruntime.InferenceSession(path)
    errors = []
    for size in recipe.sizes[1:]:
        x = recipe.sample(*size)
        (expected,) = theirs.run(None, {"x": x})
        errors.append(np.abs(ours(x) - expected).max() / np.abs(expected).max())
        times = f"{_best_ms(ours, x):.0f} | {_best_ms(theirs.run, None, {'x': x}):.0f}"
        print(f"| {path.stem} | {x.shape} | {errors[-1]:.1e} | {times} |", flush=True)
    yard.remove_op(ours.schema.name)
    return all(error <= TOLERANCE for error in errors)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.exported")
    parser.add_argument("names", nargs="*", default=RECIPES, help=", ".join(RECIPES))
    parser.add_argument("--out", type=Path, default=Path("build/exported"), help="keeps exports")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    paths = {}
    for name in args.names:
        for exporter in ("torchscript", "dynamo"):
            paths[path := args.out / f"{name}_{exporter}.onnx"] = RECIPES[name]
            if not path.exists():
                export(RECIPES[name], path, dynamo=exporter == "dynamo")
    print("| model | input | error | ms | ONNX Runtime, ms |\n| --- | --- | --- | --- | --- |")
    with opyard.local() as yard:
        matches = [compare(yard, recipe, path) for path, recipe in paths.items()]
    sys.exit(not all(matches))


if __name__ == "__main__":
    main()
