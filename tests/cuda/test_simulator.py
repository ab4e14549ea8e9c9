"""The simulated GPU computes what NumPy does, and catches the mistakes that a card punishes.

Each test body runs in a process of its own on the simulator, because a fault is sticky.
"""

import ctypes
import functools
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib.util import find_spec
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not find_spec("cupy"), reason="CuPy is not installed"),
]

MEMORY = 1 << 28
TO_DEVICE = 1
THREAD_LOCAL_CAPTURE = 1

KERNELS = r"""
#define KERNEL extern "C" __global__ void
struct Arguments { float *x, *y; long n[2]; };
KERNEL twice(Arguments a) { a.y[threadIdx.x] = 2 * a.x[threadIdx.x]; }
KERNEL copy4(Arguments a) { *(float4 *)a.y = *(float4 *)a.x; }
KERNEL total(const __grid_constant__ Arguments a) {
    extern __shared__ float partial[];
    float sum = a.x[threadIdx.x] * a.n[threadIdx.x & 1];
    for (int lane = 16; lane; lane /= 2) sum += __shfl_xor_sync(~0u, sum, lane);
    if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = sum;
    __syncthreads();
    if (threadIdx.x == 0) {
        for (int warp = 1; warp < blockDim.x / 32; warp++) sum += partial[warp];
        *a.y = sum;
    }
}
KERNEL diverge(Arguments a) {
    if (threadIdx.x < 16) *a.y = __shfl_xor_sync(~0u, *a.x, 1);
    __syncthreads();
}
KERNEL corners(Arguments a) {
    float *x = a.x, *y = a.y;
    y[0] = __fadd_ru(x[0], x[1]), y[1] = x[1] * x[0], y[2] = fminf(x[2], x[0]);
    y[3] = (int)x[3], y[4] = (int)x[2], y[5] = (int)x[0] / (int)a.n[0];
    y[6] = __funnelshift_lc(0, 1, a.n[1]);
}
"""
CHILD_TESTS: dict[str, Callable[..., None]] = {}


@pytest.fixture(scope="module")
def environment(tmp_path_factory: pytest.TempPathFactory) -> dict[str, str]:
    from simulator.environment import simulated

    return os.environ | simulated(tmp_path_factory.mktemp("gpu"), gpus=2, memory=MEMORY)


@pytest.fixture(scope="module")
def run_in_child(environment: dict[str, str]):
    """Start this file on the simulator. It imports CuPy once, and forks for each test."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-P", __file__], env=environment, **pipes) as parent:

        def run(name: str, folder: Path) -> int:
            print(json.dumps([name, str(folder)]), file=parent.stdin, flush=True)
            return int(parent.stdout.readline())

        yield run


def on_simulator(body: Callable[[], None], *, exit_code: int = 0) -> Callable[..., None]:
    CHILD_TESTS[body.__name__] = body

    def test(run_in_child: Callable[[str, Path], int], tmp_path: Path) -> None:
        assert run_in_child(body.__name__, tmp_path) == exit_code

    return test


def fails(name: str) -> AbstractContextManager:
    return pytest.raises(Exception, match=name)


def load(source: str) -> "cp.cuda.function.Module":
    module = cp.cuda.function.Module()
    module.load(compiled(source))
    return module


@functools.cache
def compiled(source: str) -> bytes:
    program = cp.cuda.nvrtc.createProgram(source, "test.cu", [], [])
    cp.cuda.nvrtc.compileProgram(program, ["-arch=sm_90", "--fmad=false"])
    return cp.cuda.nvrtc.getCUBIN(program)


@functools.cache
def kernel(name: str) -> "cp.cuda.function.Function":
    return load(KERNELS).get_function(name)


def launch(name, x, y, n=(1, 1), *, grid=1, block=1, shared=0, stream=0) -> None:
    arguments = (ctypes.c_int64 * 4)(*(a if isinstance(a, int) else a.data.ptr for a in (x, y)), *n)
    pointer = ctypes.c_void_p(ctypes.addressof(arguments))
    shape = (grid, 1, 1, block, 1, 1)
    cp.cuda.driver.launchKernel(
        kernel(name).ptr, *shape, shared, stream, ctypes.addressof(pointer), 0
    )


def pinned(*values: float) -> tuple[int, np.ndarray]:
    address = rt.hostAlloc(4 * len(values), 0)
    array = np.ctypeslib.as_array((ctypes.c_float * len(values)).from_address(address))
    array[:] = values
    return address, array


def logged(call: str) -> list[dict]:
    lines = map(json.loads, Path(os.environ["SIMULATED_GPU_LOG"]).read_text().splitlines())
    return [line for line in lines if line["call"] == call]


def test_driver_answers_without_cupy(environment: dict[str, str]) -> None:
    code = (
        "import ctypes, sys; cuda, n = ctypes.CDLL('libcuda.so.1'), ctypes.c_int();"
        "print(cuda.cuInit(0), cuda.cuDeviceGetCount(ctypes.byref(n)), n.value,"
        " 'simulated_gpu' in sys.modules)"
    )
    run = functools.partial(subprocess.check_output, [sys.executable, "-c", code], text=True)
    assert run(env=environment) == "0 0 2 False\n"
    assert run(env=environment | {"SIMULATED_GPU_INIT_ERROR": "803"}) == "803 3 0 False\n"


@on_simulator
def test_cupy_computes_what_numpy_does() -> None:
    x = np.random.default_rng(0).normal(size=(7, 300)).astype(np.float32)
    for compute in (
        lambda xp, x: xp.exp(x).sum(axis=1),
        lambda xp, x: xp.sin(x.astype(np.float64) * 1e12),
        lambda xp, x: x.astype(np.float16),
        lambda xp, x: x.astype(ml_dtypes.bfloat16),
        lambda xp, x: x.argmax(axis=0),
        lambda xp, x: xp.cumsum(x > 0),
        lambda xp, x: xp.argsort(x),
        lambda xp, x: x @ x.T,
    ):
        actual, expected = compute(cp, cp.asarray(x)).get(), compute(np, x)
        np.testing.assert_allclose(actual.astype("f8"), expected.astype("f8"), 1e-5, 1e-5)


@on_simulator
def test_threads_of_a_block_cooperate() -> None:
    x, (address, y) = np.arange(1024, dtype=np.float32), pinned(0)
    launch("total", cp.asarray(x), address, (1, 3), block=1024, shared=128)
    rt.deviceSynchronize()
    assert y[0] == x[::2].sum() + 3 * x[1::2].sum()


@on_simulator
def test_arithmetic_keeps_the_corners_of_ptx() -> None:
    (x, _), (address, y) = pinned(1, 2**-140, np.nan, 1e30), pinned(*[9] * 7)
    launch("corners", x, address, (0, 40))
    rt.deviceSynchronize()
    assert y.tolist() == [1 + 2**-23, 2**-140, 1, 2**31, 0, -1, 0]
    with fails("INVALID_PTX"):
        load('__global__ void k() { asm volatile("pmevent 1;"); }')


@on_simulator
def test_launch_limits_hold() -> None:
    x = rt.malloc(4096)
    for wrong in ({"block": 1025}, {"grid": 0}, {"shared": 49153}):
        with fails("INVALID_VALUE"):
            launch("total", x, x, **wrong)
    cp.cuda.driver.funcSetAttribute(kernel("total").ptr, 8, 49153)
    launch("total", x, x, shared=49153)
    rt.deviceSynchronize()


@on_simulator
def test_overrun_is_sticky() -> None:
    launch("twice", rt.malloc(16), rt.malloc(20), block=5)
    for call in (rt.deviceSynchronize, rt.memGetInfo, rt.deviceSynchronize):
        with fails("IllegalAddress"):
            call()


@on_simulator
def test_misaligned_vector_faults() -> None:
    launch("copy4", rt.malloc(32) + 4, rt.malloc(16))
    with fails("MisalignedAddress"):
        rt.deviceSynchronize()


@on_simulator
def test_shuffle_that_lanes_skip_faults() -> None:
    launch("diverge", rt.malloc(4), rt.malloc(4), block=32)
    with fails("LaunchFailure"):
        rt.deviceSynchronize()


@on_simulator
def test_file_provokes_a_fault() -> None:
    trigger = Path(os.environ["SIMULATED_GPU_FAULT"])
    trigger.touch()
    launch("twice", rt.malloc(4), rt.malloc(4))
    with fails("IllegalAddress"):
        rt.deviceSynchronize()
    assert not trigger.exists()


@functools.partial(on_simulator, exit_code=-signal.SIGSEGV)
def test_host_cannot_read_device_memory() -> None:
    ctypes.string_at(rt.malloc(4), 4)


@on_simulator
def test_memory_is_finite_and_dirty() -> None:
    x = cp.empty(MEMORY // 8, np.float32)
    assert np.isnan(x[-4:].get()).all()
    assert rt.memGetInfo() == (MEMORY // 2, MEMORY)
    with fails("MemoryAllocation"):
        rt.malloc(MEMORY // 2 + 1)


@on_simulator
def test_missing_wait_gives_wrong_values() -> None:
    upload, compute = rt.streamCreateWithFlags(1), rt.streamCreateWithFlags(1)
    x, (source, staged), (target, y), event = rt.malloc(4), pinned(1), pinned(0), rt.eventCreate()
    rt.memcpyAsync(x, source, 4, TO_DEVICE, upload)
    rt.eventRecord(event, upload)
    launch("twice", x, target, stream=compute)
    rt.streamSynchronize(compute)
    assert np.isnan(y[0])
    staged[0] = 5
    rt.streamWaitEvent(compute, event)
    launch("twice", x, target, stream=compute)
    rt.streamSynchronize(compute)
    assert y[0] == 10
    assert [(c["source"], c["bytes"], c["stream"]) for c in logged("copy")] == [
        ("pinned", 4, upload)
    ]


@on_simulator
def test_capture_records_and_has_rules() -> None:
    stream, (address, y) = rt.streamCreateWithFlags(1), pinned(1)
    rt.streamBeginCapture(stream, THREAD_LOCAL_CAPTURE)
    launch("twice", address, address, stream=stream)
    graph = rt.graphInstantiate(rt.streamEndCapture(stream))
    for _ in range(3):
        rt.graphLaunch(graph, stream)
    rt.streamSynchronize(stream)
    assert (y[0], len(logged("graph_launch"))) == (8, 3)
    for forbidden in (
        lambda: rt.malloc(4),
        lambda: rt.streamSynchronize(stream),
        lambda: launch("twice", address, address),
    ):
        rt.streamBeginCapture(stream, THREAD_LOCAL_CAPTURE)
        with fails("(?i)capture"):
            forbidden()
        with fails("CaptureInvalidated"):
            rt.streamEndCapture(stream)


@on_simulator
def test_devices_are_separate() -> None:
    x, stream, seen = rt.malloc(4), rt.streamCreateWithFlags(1), []
    kernel("twice")
    rt.setDevice(1)
    other = threading.Thread(target=lambda: seen.append(rt.getDevice()))
    other.start()
    other.join()
    assert seen == [0]
    with fails("INVALID_HANDLE"):
        launch("twice", x, x)
    kernel.cache_clear()
    with fails("INVALID_HANDLE"):
        launch("twice", x, x, stream=stream)
    launch("twice", x, x)
    with fails("IllegalAddress"):
        rt.deviceSynchronize()


@on_simulator
def test_gemm_is_column_major_and_checked() -> None:
    from nvmath.bindings import cublas

    left, right = np.arange(24.0).reshape(2, 3, 4), np.arange(40.0).reshape(2, 4, 5)
    a, b = cp.asarray(left.astype("f2")), cp.asarray(right.astype("f2"))
    handle, (one, _) = cublas.create(), pinned(1, 0)
    for gemm in (cublas.gemm_strided_batched_ex, cublas.gemm_strided_batched_ex_64):
        c = cp.empty((2, 3, 5), np.float32)
        inputs = (handle, 0, 0, 5, 3, 4, one, b.data.ptr, 2, 5, 20, a.data.ptr, 2, 4, 12, one + 4)
        gemm(*inputs, c.data.ptr, 0, 5, 15, 2, cublas.ComputeType.COMPUTE_32F, -1)
        np.testing.assert_array_equal(c.get(), left @ right)
        with fails("INVALID_VALUE"):
            gemm(*inputs, c.data.ptr, 0, 4, 15, 2, cublas.ComputeType.COMPUTE_32F, -1)
        with fails("NOT_SUPPORTED"):
            gemm(*inputs, c.data.ptr, 0, 5, 15, 2, cublas.ComputeType.COMPUTE_64F, -1)


if __name__ == "__main__":
    import cupy as cp
    from cupy.cuda import runtime as rt

    compiled(KERNELS)
    for request in sys.stdin:
        test_name, test_folder = json.loads(request)
        os.environ["SIMULATED_GPU_LOG"] = f"{test_folder}/log"
        os.environ["SIMULATED_GPU_FAULT"] = f"{test_folder}/fault"
        child = multiprocessing.get_context("fork").Process(target=CHILD_TESTS[test_name])
        child.start()
        child.join()
        print(child.exitcode, flush=True)
