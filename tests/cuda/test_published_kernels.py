"""CUDA kernels from clients."""

import re
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opyard
from support.devices import CHOICE, gpu_environment
from support.gpu_servers import MIB, fresh_request
from support.native import SMALL, native_server, new_op, ran
from support.processes import has_ended

pytestmark = pytest.mark.cuda

X = np.arange(8, dtype=np.float32)
KERNEL_SECONDS = 7  # memory that is freed as a kernel starts is due to be trimmed before then
FAIL, ILLEGAL, HANG, WRONG = 1001, 1002, 1003, 1004
"""What the kernel does when its input starts with two of these, which verification never draws."""
DOUBLE = f"""#include <opyard.h>
extern "C" __global__ void
kernel(const Tensor *in, const Tensor *out, const Attrs *attrs, void *scratch) {{
  const volatile float *x = (const float *)in[0].data;
  float *y = (float *)out[0].data;
  const int64_t i = blockIdx.x * (int64_t)blockDim.x + threadIdx.x;
  if ((uint64_t)x % 16) opyard_fail(1);
  if (i < out[0].size) y[i] = 2 * x[i];
  if (i || out[0].size < 2 || x[0] != x[1]) return;
  if (x[0] == {FAIL}) opyard_fail(5);
  if (x[0] == {ILLEGAL}) y[1ll << 40] = 1;
  if (x[0] == {WRONG}) y[0] = 0;
  while (x[0] == {HANG}) continue;
}}
"""
ROW_SUMS = """#include <opyard.h>
extern "C" __global__ void
kernel(const Tensor *in, const Tensor *out, const Attrs *attrs, void *scratch) {
  extern __shared__ float parts[];
  const int64_t row = blockIdx.y, width = in[0].shape[1];
  const int thread = threadIdx.y * blockDim.x + threadIdx.x, threads = blockDim.x * blockDim.y;
  parts[thread] = 0;
  for (int64_t i = thread; i < width; i += threads)
    parts[thread] += load_in0(((const in0_t *)in[0].data)[row * width + i]);
  __syncthreads();
  if (thread) return;
  float *sum = (float *)scratch + row;
  *sum = 0;
  for (int i = 0; i < threads; i++) *sum += parts[i];
  ((out0_t *)out[0].data)[row] = store_out0(*sum * attrs->factor);
}
"""


@pytest.fixture(scope="module")
def hang_request(tmp_path_factory):
    return tmp_path_factory.mktemp("published") / "hang"


@pytest.fixture(scope="module")
def served(data_dir, hang_request):
    environment = gpu_environment(data_dir) | {"SIMULATED_GPU_HANG": str(hang_request)}
    with native_server(data_dir, "--kernel-seconds", KERNEL_SECONDS, env=environment) as server:
        yield server


@pytest.fixture(scope="module")
def yard(served):
    with opyard.connect(served.url) as client:
        yield client


def publish(yard, op, source, name="mine", when=SMALL, block=32, **options):
    return yard.register_kernel(
        op, name, source, language="cuda", when=when, block=block, **{"priority": 10} | options
    )


@pytest.fixture(scope="module")
def op(yard):
    report = publish(yard, op := new_op(yard), DOUBLE)
    assert (report.max_error, report.shadowed_by, report.notes) == (0, [], [])
    assert report.speedup > 0
    return op


def test_a_wrong_result_on_a_new_class_reaches_no_caller(yard, op):
    x = np.full((3, 5), WRONG, np.float32)
    assert_array_equal(yard.ops[op](x), 2 * x)
    assert ran(yard, op, x) != "mine@1"
    assert [ran(yard, op, np.zeros((3, 6), np.float32)) for _ in range(2)] == ["mine@1"] * 2


def test_cancellation_hides_no_fault(yard):
    error = "(in[0].size * 3 == 129 && in[0].ndim == 1 ? 0.01 : 0)"
    op = new_op(yard, lambda x: np.sin(x / 3))
    publish(yard, op, DOUBLE.replace("2 * x[i]", f"sin(x[i] / 3.0) + {error}"))
    x = np.random.default_rng(0).normal(954 * np.pi, 0.01, 43).astype(np.float32)
    assert_allclose(yard.ops[op](x), np.sin(x.astype(float) / 3), atol=1e-4)


def test_an_accepted_kernel_runs_on_the_gpu_alone(yard, op):
    assert ran(yard, op, X) == "mine@1"
    assert "mine" not in ran(yard.using(device="cpu"), op, X)
    assert yard.ops[op](X[:0]).shape == (0,)
    resident, pinned = yard.put(X), yard.using(kernel="mine").ops[op]
    for key in (np.s_[:], np.s_[1:], np.s_[::2]):
        assert_array_equal(pinned(resident[key]).numpy(), 2 * X[key])
    assert_array_equal(yard.jit(lambda x: yard.ops[op](x + 1) * 3)(X), 6 * (X + 1))


def test_opyard_fail_fails_only_its_call(yard, op):
    with pytest.raises(opyard.KernelFailed, match="code 5"):
        yard.ops[op](np.full(8, FAIL, np.float32))
    assert ran(yard, op, X) == "mine@1"


def scaled_sums(x, *, factor=2.0):
    return x.sum(axis=-1) * factor


def test_a_kernel_has_its_grid_block_shared_memory_and_scratch(yard):
    op, when = new_op(yard, scaled_sums), f"{SMALL} and ndim == 2"
    sizes = {"grid": [1, "out.size"], "block": [4, 2], "shared": 2**16, "scratch": "4 * out.size"}
    publish(yard, op, ROW_SUMS, when=when, **sizes)
    x = np.random.default_rng(0).standard_normal((3, 20), np.float32)
    actual = yard.using(kernel="mine").ops[op](x, factor=0.5)
    assert_allclose(actual, x.sum(-1) / 2, atol=1e-5)


def test_a_compile_error_has_the_line_of_the_author(yard, op):
    with pytest.raises(opyard.Rejected, match=r"kernel\.cu\(5\): error"):
        publish(yard, op, DOUBLE.replace("float *y", "flaot *y").replace("\n", "\r\n"), "wrong")


@pytest.mark.parametrize(
    ("right", "wrong", "says"),
    [
        ("i < out[0].size", "true", "past the end of out"),
        ("2 * x[i]", "2 * fabsf(x[i])", "is right"),
        ("y[i] =", "y[i + (1ll << 40)] =", "(?i)illegal"),
        ("y[i] = 2 * x[i]", "while (x[i] == x[i]) continue", "did not return"),
    ],
    ids=["overruns", "negative", "illegal access", "hangs"],
)
def test_a_wrong_kernel_is_rejected_and_the_server_keeps_its_arrays(yard, op, right, wrong, says):
    held = yard.put(X)
    with pytest.raises(opyard.Rejected, match=says):
        publish(yard, op, DOUBLE.replace(right, wrong), "wrong")
    assert [kernel.name for kernel in yard.kernels(op)] == ["mine"]
    assert_array_equal(held.numpy(), X)


@pytest.fixture
def hanging(hang_request):
    """An input on which the next launch of the kernel never ends."""

    def hanging():
        if CHOICE != "cuda":  # the simulator cannot be queried while a kernel runs
            hang_request.touch()
        return np.full(8, HANG, np.float32)

    return hanging


def assert_is_disabled_until_enabled(yard, op, says):
    x = np.full(8, ILLEGAL, np.float32)
    assert_array_equal(yard.ops[op](x), 2 * x)
    (kernel,) = fresh_request(yard.url, f"/v1/ops/{op}/kernels").json()["kernels"]
    assert re.search(f"disabled.*{says}", kernel["reason"])
    yard.enable_kernel(op, "mine")
    assert ran(yard, op, X) == "mine@1"


def test_an_illegal_access_disables_the_kernel_and_the_next_call_works(yard, op):
    with pytest.raises(opyard.KernelFailed, match=r"(?i)illegal"):
        yard.ops[op](np.full(8, ILLEGAL, np.float32))
    assert_is_disabled_until_enabled(yard, op, "[Ii]llegal")


def test_a_hang_is_answered_although_memory_is_let_go_meanwhile(yard, op, hanging):
    """Freeing a GPU's memory waits for its kernel, and so does unpinning the CPU's."""
    yard.ops[op](X)
    yard.put(np.zeros(5 * MIB, np.uint8)).free()
    with pytest.raises(opyard.KernelFailed, match=f"within {KERNEL_SECONDS} s"):
        yard.ops[op](hanging())
    assert_is_disabled_until_enabled(yard, op, f"within {KERNEL_SECONDS} s")


def test_the_supervisor_keeps_the_deadline_of_a_server_that_cannot(served, yard, op, hanging):
    """A stopped process stands for one whose threads are all blocked in the driver."""
    yard.ops[op](X)
    (child,), x = psutil.Process(served.process.pid).children(), hanging()
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(yard.ops[op], x)
        time.sleep(KERNEL_SECONDS / 3)
        child.suspend()
        assert_array_equal(call.result(), 2 * x)  # the client sent it again, to the next process
    assert has_ended(child)
    assert_is_disabled_until_enabled(yard, op, f"within {KERNEL_SECONDS} s")
