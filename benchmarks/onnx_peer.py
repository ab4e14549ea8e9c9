"""ONNX Runtime in this process, and the fused functions on its own fused ops."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

FORMS = {
    "SwiGLU": ["gate = com.microsoft.QuickGelu<alpha = 1.0>(x) out = Mul(gate, y)"],
    "GELU": ["out = Gelu(x)", "out = com.microsoft.Gelu(x)"],
    "softmax": ["out = Softmax<axis = -1>(x)"],
    "add + layer norm": [
        "out = com.microsoft.SkipLayerNormalization<epsilon = 1e-5>(x, y, weight, bias)",
        "total = Add(x, y) out = LayerNormalization<epsilon = 1e-5>(total, weight, bias)",
    ],
}
"""The ways to write each function, in ONNX's text format."""


def session(model: str | Path | bytes, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def bound(nodes: str, arrays: Sequence[np.ndarray], threads: int) -> Callable[[], np.ndarray]:
    """Its inputs and its output are bound once, so that a call copies and allocates nothing."""
    inputs = dict(zip(("x", "y", "weight", "bias"), arrays, strict=False))
    out = np.empty_like(inputs["x"])
    declared = ", ".join(f"float{list(array.shape)} {name}" for name, array in inputs.items())
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>'
        f"fused ({declared}) => (float{list(out.shape)} out) {{ {nodes} }}"
    )
    runner = session(model.SerializeToString(), threads)
    binding = runner.io_binding()
    for name, array in inputs.items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("out", "cpu", 0, out.dtype, out.shape, out.ctypes.data)

    def call() -> np.ndarray:
        runner.run_with_iobinding(binding)
        return out

    return call
