"""A remote add on Triton Inference Server: its Python back end, over HTTP, with binary tensors.

NVIDIA's nvidia-pytriton wheel carries the server. It needs NumPy 1, and so has a venv of its own.
"""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from tritonclient import http

_PYTHON = sysconfig.get_python_version()
_VENV = Path(sys.prefix, "triton")
PACKAGES = _VENV / f"lib/python{_PYTHON}/site-packages"
_HOME = PACKAGES / "pytriton/tritonserver"
_STUB = "triton_python_backend_stub"
_START_SECONDS = 60
_CONFIG = """
backend: "python"
input [
  { name: "a", data_type: TYPE_FP32, dims: [-1] },
  { name: "b", data_type: TYPE_FP32, dims: [-1] }
]
output [{ name: "sum", data_type: TYPE_FP32, dims: [-1] }]
instance_group [{ kind: KIND_CPU }]
"""


class Triton:
    def __init__(self, client: http.InferenceServerClient) -> None:
        self._client = client
        self.version = client.get_server_metadata()["version"]

    def add(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        inputs = [
            http.InferInput(name, array.shape, "FP32").set_data_from_numpy(array, binary_data=True)
            for name, array in (("a", a), ("b", b))
        ]
        return self._client.infer("add", inputs).as_numpy("sum")


@contextlib.contextmanager
def serving(folder: Path) -> Iterator[Triton]:
    if not (stub := _HOME / "backends/python" / _STUB).exists():  # there is one for each Python
        shutil.copy(_HOME / "python_backend_stubs" / _PYTHON / _STUB, stub)
    _write_model(folder / "models/add")
    port, log = _free_port(), folder / "log"
    command = [
        _HOME / "bin/tritonserver",
        f"--model-repository={folder / 'models'}",
        f"--backend-directory={_HOME / 'backends'}",
        "--http-address=127.0.0.1",
        f"--http-port={port}",
        "--allow-grpc=false",
        "--allow-metrics=false",
    ]
    environment = os.environ | {
        "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"),
        # The back end takes its packages from the first Python on the path.
        "PATH": f"{_VENV / 'bin'}{os.pathsep}{os.environ['PATH']}",
    }
    with (
        log.open("w") as output,
        subprocess.Popen(command, env=environment, stdout=output, stderr=output) as server,
    ):
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _listens(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"Triton did not start:\n{log.read_text()}")
                time.sleep(0.1)
            with http.InferenceServerClient(f"127.0.0.1:{port}") as client:
                yield Triton(client)
        finally:
            server.terminate()


def _write_model(folder: Path) -> None:
    (folder / "1").mkdir(parents=True)
    (folder / "config.pbtxt").write_text(_CONFIG)
    shutil.copy(Path(__file__).with_name("triton_model.py"), folder / "1/model.py")


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
