"""OpenVINO in this process. By default it multiplies in bfloat16 where the CPU can."""

import sys
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np


def compiled(model: str | Path, threads: int) -> Callable[[Mapping[str, np.ndarray]], np.ndarray]:
    """Gives the model's first output. A call copies neither that nor its inputs."""
    sys.modules["openvino_telemetry"] = None  # or importing it would report to its makers
    import openvino

    options = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    request = openvino.Core().compile_model(model, "CPU", options).create_infer_request()
    return lambda inputs: request.infer(inputs, share_inputs=True, share_outputs=True)[0]
