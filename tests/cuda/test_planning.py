"""A GPU's plans, read on a server that has no GPU."""

import subprocess
import sys

import httpx
import numpy as np
import pytest

import opyard
from opyard import Spec
from support.placed_ops import library
from support.servers import ServerProcess, server_thread

X = Spec((64, 256), "float32")


@pytest.fixture(scope="module")
def served(data_dir):
    with server_thread(data_dir, library) as (url, _), opyard.connect(url) as yard:
        yield yard


@pytest.fixture(scope="module")
def gpu(served):
    return served.using(device="cuda")


def steps_of(gpu, function, *args, out=None):
    return [(s.op, s.device) for s in gpu.jit(function, out=out).explain(*args).steps]


def test_every_op_has_a_plan_for_a_gpu_that_says_it_cannot_run(gpu):
    plan = gpu.explain("softmax", X)
    assert [(s.op, s.kernel, s.device) for s in plan.steps] == [("fused", "cuda_loops", "cuda:0")]
    assert "__global__" in plan.steps[0].source
    assert not plan.runnable
    assert "cannot run this plan. The server was started with --device cpu" in str(plan)
    assert not gpu.has_kernel("softmax", X)


def test_over_rest_a_plan_for_a_missing_gpu_must_be_asked_for(served):
    def explain(**options):
        body = {"args": [[1.0]], "options": {"device": "cuda", **options}}
        return httpx.post(f"{served.url}/v1/ops/exp/explain", json=body).json()

    assert explain()["code"] == "no_kernel"
    assert explain(suppose=True)["runnable"] is False


def test_a_call_for_a_missing_gpu_names_the_reason_and_the_kernels(gpu):
    with pytest.raises(opyard.NoKernel, match=r"(?s)--device cpu.*cuda_loops \(cuda\): .*unavail"):
        gpu.ops.add(1.0, np.ones(3))
    with pytest.raises(opyard.NoKernel, match="no device 'cuda'"):
        gpu.jit(lambda x: x + np.ones(3))(np.ones(3))
    for name in ("cuda:1", "tpu"):
        with pytest.raises(opyard.NoKernel, match=f"no device '{name}'"):
            gpu.using(device=name).explain("add", X, X)


def test_captured_and_resident_arrays_do_not_keep_a_plan_from_being_read(served, gpu):
    weights = np.ones((256, 8), np.float32)
    steps = steps_of(gpu, lambda x: np.tanh(x @ weights + 1), served.put(np.ones(X.shape, "f4")))
    assert steps == [("matmul", "cuda:0"), ("fused", "cuda:0")]


def test_a_cpu_only_op_gets_a_copy_each_way(gpu):
    assert steps_of(gpu, lambda x: x - gpu.ops["t.median"](x * x), X) == [
        ("multiply", "cuda:0"),
        ("to_host", "cuda:0"),
        ("t.median", "cpu"),
        ("to_device", "cuda:0"),
        ("subtract", "cuda:0"),
    ]


def test_what_only_the_cpu_reads_or_makes_never_visits_the_gpu_unless_it_is_kept(gpu):
    median = gpu.ops["t.median"]
    assert steps_of(gpu, median, X) == [("t.median", "cpu")]
    kept = steps_of(gpu, median, X, out="resident")
    assert kept == [("t.median", "cpu"), ("to_device", "cuda:0")]


def test_a_value_is_copied_once_however_many_read_it(gpu):
    def function(x):
        middle = gpu.ops["t.median"](-x)
        return np.sort(x + middle), np.sort(x * middle)

    assert [op for op, _ in steps_of(gpu, function, X)].count("to_device") == 1


def test_a_strided_value_is_made_contiguous_where_it_lies(gpu):
    steps = steps_of(gpu, lambda x: gpu.ops["t.median"](np.sort(x)[:, ::2]), X)
    assert steps[1:] == [("copy", "cuda:0"), ("to_host", "cuda:0"), ("t.median", "cpu")]


def test_the_expansion_of_a_cpu_only_op_stays_on_the_cpu_and_fuses_there(gpu):
    plan = gpu.jit(lambda x: gpu.ops["t.host_softmax"](x + 1) * 2).explain(X)
    assert [(step.kernel, step.device) for step in plan.steps] == [
        ("cuda_loops", "cuda:0"),
        ("memcpy", "cuda:0"),
        ("loops", "cpu"),
        ("memcpy", "cuda:0"),
        ("cuda_loops", "cuda:0"),
    ]


def test_a_host_memory_input_is_copied_only_if_the_gpu_computes_it(gpu):
    roll, shift = gpu.ops["t.roll"], Spec((), "int64")
    assert roll.schema.inputs[1].host_memory
    assert steps_of(gpu, roll, X, shift) == [("t.roll", "cuda:0")]
    assert steps_of(gpu, lambda x: roll(x, 3) + 3, X) == [("t.roll", "cuda:0"), ("add", "cuda:0")]
    computed = steps_of(gpu, lambda x: roll(x, x.argmax()), X)
    assert [op for op, _ in computed] == ["argmax", "to_host", "t.roll"]


def test_a_cpu_only_op_is_listed_so(served):
    assert "cpu_only" in served.ops["t.median"].schema.flags
    assert {kernel.device for kernel in served.kernels("t.median")} == {"cpu"}


def test_tf32_runs_only_when_it_is_pinned(gpu):
    a, b = X, Spec((256, 8), "float32")
    assert gpu.using(experimental=True).explain("matmul", a, b).steps[0].kernel == "cublas"
    assert gpu.using(kernel="tf32").explain("matmul", a, b).steps[0].kernel == "tf32"


def test_cublas_reads_transposes_and_heads_where_they_lie(gpu):
    def scores(q, k):
        q, k = (x.reshape(2, 16, 4, 8).transpose(0, 2, 1, 3) for x in (q, k))
        return q @ k.mT

    spec = Spec((2, 16, 32), "bfloat16")
    assert [op for op, _ in steps_of(gpu, scores, spec, spec)] == ["matmul"]
    assert [op for op, _ in steps_of(gpu, lambda x: x[:, ::2] @ x[:, ::2].T, X)][-1:] == ["matmul"]
    assert "copy" in [op for op, _ in steps_of(gpu, lambda x: x[:, ::2] @ x[:, ::2].T, X)]


def test_sizes_are_arguments_and_only_the_tiling_is_compiled_in(gpu):
    def source(op, *shape):
        return gpu.explain(op, Spec(shape, "float32")).steps[0].source

    assert source("gelu", 8) == source("gelu", 2**20, 2**14) != source("gelu", 7)
    assert source("softmax", 3, 1000) == source("softmax", 2**32, 600)


@pytest.mark.slow
def test_the_command_prints_cuda_source(served):
    command = ["explain", "layer_norm", "bfloat16[8,4096]", "--device", "cuda", "--source"]
    printed = subprocess.check_output(
        [sys.executable, "-m", "opyard", *command, "--url", served.url], text=True
    )
    assert "across_group<Sum>" in printed
    assert "WIDTH = 8" in printed


@pytest.mark.slow
def test_with_no_gpu_auto_serves_on_the_cpu_and_says_why(data_dir, capfd):
    with (
        ServerProcess(data_dir, "--device", "auto", env={"CUDA_VISIBLE_DEVICES": ""}) as server,
        opyard.connect(server.url) as yard,
    ):
        assert yard.put(np.ones(3)).device == "cpu"
        assert [k.available for k in yard.kernels("add", device="cuda")] == [False, False]
    assert "Running on the CPU, with no GPU. " in capfd.readouterr().err


def test_long_attention_stores_the_scores_of_a_block_of_queries_at_a_time(gpu):
    x = Spec((8, 32, 4096, 128), "bfloat16")
    assert gpu.explain("attention", x, x, x, causal=True).peak_bytes < 5 * 2**30


def test_a_long_product_of_16_bit_floats_stays_with_cublas(gpu):
    a, b = Spec((64, 40_000), "bfloat16"), Spec((40_000,), "bfloat16")
    assert ("matmul", "cublas") in [(s.op, s.kernel) for s in gpu.explain("matmul", a, b).steps]
