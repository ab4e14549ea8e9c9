"""How a server with a GPU starts, outlives a lost GPU, and stops."""

import os
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal

import opyard
from support.devices import gpu_environment, simulated_environment, simulator_data
from support.gpu_servers import described, fresh_request, serving
from support.processes import has_ended
from support.servers import ServerProcess, fresh_database
from support.waiting import PATIENCE, eventually

pytestmark = pytest.mark.cuda

X = np.arange(8, dtype=np.float32)
MISMATCHED_DRIVER = {"SIMULATED_GPU_INIT_ERROR": "803"}


@pytest.fixture(scope="module")
def served(data_dir, tmp_path_factory):
    """Its limit is beyond any card."""
    folder, flags = tmp_path_factory.mktemp("lifecycle"), ["--gpu-memory-limit", "4TiB"]
    with serving(data_dir, folder, gpu_environment(data_dir), *flags) as server:
        yield server


@pytest.fixture
def on_gpu(data_dir, monkeypatch):
    for name, value in (gpu_environment(data_dir) | {"OPYARD_DEVICE": "auto"}).items():
        monkeypatch.setenv(name, value)


def child_of(server):
    (child,) = psutil.Process(server.process.pid).children()
    return child


def is_closed(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


def test_with_a_broken_driver_auto_serves_on_the_cpu_and_says_why(data_dir, capfd):
    data_dir = simulator_data(data_dir)
    environment = simulated_environment(data_dir) | MISMATCHED_DRIVER
    with (
        ServerProcess(data_dir, "--device", "auto", env=environment) as server,
        opyard.connect(server.url) as yard,
    ):
        assert yard.put(X).device == "cpu"
        assert {kernel.available for kernel in yard.kernels("add", device="cuda")} == {False}
        assert "DriverMismatch" in described(yard)["compilers"][1]["detail"]
        with pytest.raises(opyard.NoKernel, match="DriverMismatch"):
            yard.using(device="cuda").ops.add(X, X)
    note, refusal = capfd.readouterr().err.splitlines()
    assert '"code": "no_kernel"' in refusal
    assert "Running on the CPU" in note
    assert "DriverMismatch" in note


@pytest.mark.parametrize(
    ("fault", "line"),
    [({}, "ok  +driver +cuda:0 is "), (MISMATCHED_DRIVER, "failed +driver .*Mismatch")],
)
def test_doctor_checks_the_driver(data_dir, server, fault, line):
    environment = os.environ | simulated_environment(simulator_data(data_dir)) | fault
    command = [sys.executable, "-m", "opyard", "doctor", "--url", server.url]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert re.search(line, done.stdout)
    assert done.returncode == bool(fault) == ("nvidia-smi" in done.stdout)


def test_a_card_that_will_not_open_costs_only_itself(data_dir, capfd):
    data_dir = simulator_data(data_dir)
    environment = simulated_environment(data_dir, gpus=2) | {"SIMULATED_GPU_TAKEN": "0"}
    with ServerProcess(data_dir, env=environment) as server, opyard.connect(server.url) as yard:
        result = yard.put(X) + 1
        assert result.device == "cuda:1"
        assert (result.numpy() == X + 1).all()
    assert "cuda:0 is left out" in capfd.readouterr().err


def test_with_too_old_a_driver_cuda_exits_with_one_line_of_advice(data_dir):
    data_dir = simulator_data(data_dir)
    environment = os.environ | simulated_environment(data_dir) | {"SIMULATED_GPU_INIT_ERROR": "35"}
    command = [sys.executable, "-m", "opyard_service", "serve", "--port", "0", "--device", "cuda"]
    done = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=PATIENCE
    )
    assert (done.returncode, done.stdout) == (1, "")
    (line,) = done.stderr.splitlines()
    assert "needs a GPU" in line
    assert "cuda12" in line


def test_with_the_store_elsewhere_an_unusable_data_folder_costs_only_the_cache(
    data_dir, tmp_path, capfd
):
    (tmp_path / "file").touch()  # even root can make nothing under it
    environment = gpu_environment(data_dir) | {
        "HOME": str(tmp_path / "file"),
        "OPYARD_DATABASE": fresh_database(data_dir),
    }
    with (
        ServerProcess(tmp_path / "file" / "data", env=environment) as server,
        opyard.connect(server.url) as yard,
    ):
        for kernel in ("cuda_loops", "cupy"):
            assert_array_equal(yard.using(kernel=kernel).ops.add(X, X), X + X)
    assert capfd.readouterr().err.count("Kernels are not cached") == 1


def test_a_full_card_fails_one_call_with_the_sizes(served):
    with opyard.connect(served.url) as yard:
        resident, sizes = yard.put(X), f"{2**39:,} more bytes.*cuda:0.*the GPU has [0-9,]+ bytes"
        with pytest.raises(opyard.LimitExceeded, match=sizes):
            yard.jit(lambda x: np.broadcast_to(x, (2**34, 8)) + x)(resident)
        with pytest.raises(opyard.LimitExceeded, match=sizes):
            yard.ops["t.hoard"](X, 2**39, 1)
        assert_array_equal((resident + resident).numpy(), X + X)


@pytest.mark.parametrize("transport", ["stream", "http"])
def test_after_an_illegal_access_the_very_next_call_works(served, transport):
    with (
        opyard.connect(served.url, transport=transport) as yard,
        opyard.connect(served.url, transport=transport) as bystander,
    ):
        function, first = yard.jit(lambda x: x + X), child_of(served)
        with ThreadPoolExecutor(4) as threads:  # leaves several connections idle
            list(threads.map(function, [X] * 8))
        resident = bystander.put(X)
        with pytest.raises(opyard.KernelFailed, match=r"(?i)cuda:0.*illegal.*next call will work"):
            yard.ops["t.illegal"](X)
        assert_array_equal(function(X), X + X)
        assert bystander.put(X).device == "cuda:0"
        with pytest.raises(opyard.ArrayLost, match="restarted"):
            resident.numpy()
        assert has_ended(first)


def test_a_client_that_never_retries_is_served_after_an_illegal_access(served):
    failed = fresh_request(served.url, "/v1/ops/t.illegal/run", {"args": [[1.0]]})
    reply = fresh_request(served.url, "/v1/ops/add/run", {"args": [[1, 2], [3, 4]]}).json()
    assert failed.json()["code"] == "kernel_failed"
    assert (reply["devices"], reply["outputs"][0]["data"]) == (["cuda:0"], [4, 6])


def test_a_serving_process_that_dies_is_replaced(served):
    with opyard.connect(served.url) as yard:
        child = child_of(served)
        child.kill()
        eventually(lambda: has_ended(child))
        assert yard.put(X).device == "cuda:0"


@pytest.mark.parametrize(
    ("how", "status"),
    [(signal.SIGTERM, 0), (signal.SIGINT, 0), (signal.SIGKILL, -signal.SIGKILL)],
    ids=["SIGTERM", "Ctrl-C", "SIGKILL"],
)
def test_a_signal_to_the_supervisor_ends_both_processes(data_dir, capfd, how, status):
    with (
        ServerProcess(data_dir, env=gpu_environment(data_dir)) as server,
        opyard.connect(server.url) as yard,
    ):
        yard.ops.add(X, X)
        child = child_of(server)
        # Its input stays open, since the end of that would stop the child too.
        server.process.send_signal(how)
        assert server.process.wait(PATIENCE) == status
        eventually(lambda: has_ended(child) and is_closed(server.port))
        server.process.communicate()
    assert capfd.readouterr().err == ""


def test_a_local_server_uses_the_gpu_and_ends_with_its_client(on_gpu):
    others = set(psutil.Process().children(recursive=True))
    with opyard.local() as yard:
        assert yard.put(X).device == "cuda:0"
        started = set(psutil.Process().children(recursive=True)) - others
    assert len(started) == 2
    assert all(map(has_ended, started))


def test_the_demo_runs_on_the_gpu(on_gpu):
    script = "from opyard._cli import demo; demo._SHAPE = (8, 1024); demo.demo()"
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "on cuda:0 by cuda_loops" in printed
    assert "It matches NumPy" in printed
