"""The tests of generated CUDA kernels, on a server that runs under NVIDIA's compute-sanitizer.

It needs a real card, so pytest collects it only by name.
"""

import contextlib

import numpy as np
import psutil
import pytest

import opyard
from compiler.test_random_graphs import check as check_random_graph
from cuda.test_generated_kernels import *  # noqa: F403
from support.plugins import with_plugins
from support.servers import ServerProcess
from support.waiting import eventually

# Its kernels are cuBLAS's, and racecheck takes over five minutes for one of them.
del test_a_long_product_is_summed_in_parts_and_rounded_once  # noqa: F821

TOOLS = ("memcheck", "racecheck")


@contextlib.contextmanager
def sanitized(tool, data_dir, folder):
    """Gives a client, and a function that reads what has been reported so far."""
    log = folder / "sanitizer.log"
    command = ["compute-sanitizer", "--tool", tool, "--log-file", str(log), "--show-backtrace=no"]
    command += ["--report-api-errors=no", "--target-processes=all"]
    plugins = {"exact": "sanitizer.exact_allocations:library"}
    environment = with_plugins(folder, {"OPYARD_DEVICE": "cuda"}, **plugins)
    with (
        ServerProcess(data_dir, "--threads", 2, env=environment, within=command) as server,
        opyard.connect(server.url) as yard,
    ):
        try:
            yield yard, lambda: log.read_text().removeprefix("========= COMPUTE-SANITIZER\n")
        finally:
            yard.close()
            # A server that starts again after a fault would wait for ever for a dead sanitizer.
            for child in psutil.Process(server.process.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()


@pytest.fixture(scope="module", params=TOOLS)
def watched(request, data_dir, tmp_path_factory):
    with sanitized(request.param, data_dir, tmp_path_factory.mktemp("sanitizer")) as pair:
        yield pair


@pytest.fixture
def gpu(watched):
    yard, reports = watched
    before = reports()
    yield yard
    assert reports().removeprefix(before) == ""


@pytest.mark.parametrize("seed", range(30))
def test_a_random_graph_stays_in_bounds(gpu, seed):
    check_random_graph(gpu, seed)


@pytest.mark.parametrize(
    ("tool", "fault", "says"),
    [
        ("memcheck", {"source": 3}, "Invalid __global__ read of size 4"),
        ("racecheck", {"races": True}, "Race reported"),
    ],
    ids=TOOLS,
)
def test_a_planted_fault_in_a_temporary_is_reported(data_dir, tmp_path, tool, fault, says):
    with sanitized(tool, data_dir, tmp_path) as (yard, reports):
        faulty, x = yard.ops["sanitizer.faulty"], np.ones(3, np.float32)
        assert yard.jit(lambda x: faulty(-x, source=2))(x)[0] == -1
        assert reports() == ""
        with contextlib.suppress(opyard.KernelFailed):
            yard.jit(lambda x: faulty(-x, **fault))(x)
        eventually(lambda: says in reports())
