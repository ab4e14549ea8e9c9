"""A GPU's bounds and metrics, and stopping its plans."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opyard
from support.devices import gpu_environment
from support.gpu_servers import holding, serving
from support.metrics import Scrape, growth
from support.waiting import eventually

pytestmark = pytest.mark.cuda

X = np.arange(32, dtype=np.float32)
GPU = {"device": "cuda:0"}


@pytest.fixture(scope="module")
def gpu(data_dir, tmp_path_factory):
    folder, flags = (
        tmp_path_factory.mktemp("load"),
        ("--max-loaded-kernels=2", "--max-queued-calls=1"),
    )
    with (
        serving(data_dir, folder, gpu_environment(data_dir), *flags) as server,
        opyard.connect(server.url, retry_seconds=0) as yard,
    ):
        yield yard


def test_old_kernels_are_unloaded_and_come_back_and_each_run_is_counted(gpu):
    grown = growth(gpu.url)
    for name in ("negative", "abs", "square", "floor", "negative"):
        for _ in range(4):  # the later ones as a CUDA graph
            assert_array_equal(gpu.ops[name](X), getattr(np, name)(X))
    assert Scrape(gpu.url)("loaded_kernels", **GPU) == 2
    assert grown("calls_total", op="negative", **GPU) == 8
    assert grown("kernel_runs_total", **GPU) == 20
    assert grown("compute_seconds_total", **GPU) > grown("kernel_seconds_total", **GPU) > 0


def test_its_queue_is_bounded(gpu, tmp_path):
    with holding(gpu, tmp_path) as threads:
        waiting = threads.submit(gpu.ops.negative, X)
        eventually(lambda: Scrape(gpu.url)("queued_calls", **GPU) == 1)
        with pytest.raises(opyard.LimitExceeded, match="--max-queued-calls"):
            gpu.ops.abs(X)
    assert_array_equal(waiting.result(), -X)


def test_a_deadline_stops_a_plan_between_its_stages(gpu, tmp_path):
    def function(x):
        return -gpu.ops["t.hold"](x, str(tmp_path))

    (tmp_path / "released").touch()
    assert_array_equal(gpu.jit(function)(X), -X)
    (tmp_path / "released").unlink()
    grown = growth(gpu.url)
    with pytest.raises(opyard.Timeout):
        gpu.using(timeout=2).jit(function)(X)
    (tmp_path / "released").touch()
    eventually(lambda: grown("call_errors_total", op="graph", **GPU) == 1)
    assert grown("kernel_runs_total", op="t.hold") == grown("kernel_runs_total") == 1
