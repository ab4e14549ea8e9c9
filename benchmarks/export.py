"""Export a pretrained model from PyTorch to ONNX, with its leading axes left free.

    python -m benchmarks.export NAME EXPORTER FILE

It runs in a process of its own, since transformers needs an older tokenizers than examples/ does.
"""

import sys
import tempfile
from pathlib import Path

import torch
import transformers

from benchmarks.exported import MODELS, Model


class _FirstOutput(torch.nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        whole = getattr(transformers, model.loader).from_pretrained(model.repository)
        whole.config.use_cache = False
        self.model = whole.get_submodule(model.part)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        masks = {} if x.is_floating_point() else {"attention_mask": torch.ones_like(x)}
        return self.model(x, **masks)[0]


def export(model: Model, path: Path, *, dynamo: bool) -> None:
    example = torch.from_numpy(model.sample(*model.exported_size))
    axes = {"x": dict(enumerate(("batch", "length")[: len(model.exported_size)]))}
    free = {"dynamic_shapes" if dynamo else "dynamic_axes": axes}
    module = _FirstOutput(model).eval()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        torch.onnx.export(module, (example,), draft, input_names=["x"], dynamo=dynamo, **free)
        # The model comes after its weights, so that one that is there is whole.
        for file in sorted(Path(folder).iterdir(), key=draft.__eq__):
            file.replace(path.with_name(file.name))


if __name__ == "__main__":
    name, exporter, file = sys.argv[1:]
    export(MODELS[name], Path(file), dynamo=exporter == "dynamo")
