"""A remote add on Triton Inference Server: its Python back end, with binary tensors.

NVIDIA's nvidia-pytriton wheel carries the server. It needs NumPy 1, and so has a venv of its own.
"""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import numpy as np
from tritonclient import grpc, http

from benchmarks.method import Bench

_PYTHON = sysconfig.get_python_version()
_VENV = Path(sys.prefix, "triton")
PACKAGES = _VENV / f"lib/python{_PYTHON}/site-packages"
_HOME = PACKAGES / "pytriton/tritonserver"
_STUB = "triton_python_backend_stub"
_START_SECONDS = 60
_CONFIG = """
backend: "python"
input [
  { name: "x1", data_type: TYPE_FP32, dims: [-1] },
  { name: "x2", data_type: TYPE_FP32, dims: [-1] }
]
output [{ name: "out", data_type: TYPE_FP32, dims: [-1] }]
instance_group [{ kind: KIND_CPU }]
"""


class Caller:
    """Triton's own client. The peer's model has the names of our add, so this calls either."""

    def __init__(self, protocol: ModuleType, address: str) -> None:
        """`protocol` is tritonclient's module for HTTP or for gRPC."""
        self._input, self._client = protocol.InferInput, protocol.InferenceServerClient(address)
        self.close = self._client.close

    def add(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        inputs = [
            self._input(name, array.shape, "FP32").set_data_from_numpy(array)
            for name, array in (("x1", a), ("x2", b))
        ]
        return self._client.infer("add", inputs).as_numpy("out")


class Triton(NamedTuple):
    by_http: Caller
    by_grpc: Caller


@contextlib.contextmanager
def serving(bench: Bench) -> Iterator[Triton]:
    if not (stub := _HOME / "backends/python" / _STUB).exists():  # there is one for each Python
        shutil.copy(_HOME / "python_backend_stubs" / _PYTHON / _STUB, stub)
    folder = Path(tempfile.mkdtemp(dir=bench.data_dir))
    _write_model(folder / "models/add")
    (port, grpc_port), log = _free_ports(2), folder / "log"
    command = [
        _HOME / "bin/tritonserver",
        f"--model-repository={folder / 'models'}",
        f"--backend-directory={_HOME / 'backends'}",
        "--http-address=127.0.0.1",
        f"--http-port={port}",
        "--grpc-address=127.0.0.1",
        f"--grpc-port={grpc_port}",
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
            while not (_listens(port) and _listens(grpc_port)):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"Triton did not start:\n{log.read_text()}")
                time.sleep(0.1)
            with http.InferenceServerClient(f"127.0.0.1:{port}") as client:
                bench.versions["Triton Inference Server"] = client.get_server_metadata()["version"]
            bench.uses("tritonclient")
            with (
                contextlib.closing(Caller(http, f"127.0.0.1:{port}")) as by_http,
                contextlib.closing(Caller(grpc, f"127.0.0.1:{grpc_port}")) as by_grpc,
            ):
                yield Triton(by_http, by_grpc)
        finally:
            server.terminate()


def _write_model(folder: Path) -> None:
    (folder / "1").mkdir(parents=True)
    (folder / "config.pbtxt").write_text(_CONFIG)
    shutil.copy(Path(__file__).with_name("triton_model.py"), folder / "1/model.py")


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as held:
        listeners = (socket.create_server(("127.0.0.1", 0)) for _ in range(count))
        return [held.enter_context(each).getsockname()[1] for each in listeners]


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
