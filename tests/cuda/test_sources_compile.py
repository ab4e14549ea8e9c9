"""Real NVRTC builds the CUDA source of the conformance samples and the random graphs."""

import ctypes
import itertools
import subprocess
import sys

import numpy as np
import pytest

import opyard
from compiler.random_graphs import random_graph
from opyard_service.codegen.cuda import PRELUDE
from opyard_service.devices.compiling.cache import DiskCache
from support.ops_values import FLOATS, REALS
from support.ops_ways import OPS, SNAPSHOT

pytestmark = pytest.mark.cuda

HOPPER, TURING, MAXWELL = 90, 75, 50


def program_of(plans, *others):
    """Many kernels in one program, since most of a small compile is NVRTC's start."""
    sources = sorted({step.source for plan in plans for step in plan.steps if step.source})
    assert sources
    bodies = (x.removeprefix(PRELUDE).replace('extern "C" ', "") for x in (*sources, *others))
    return PRELUDE + "".join(f"namespace k{n} {{{x}}}\n" for n, x in enumerate(bodies))


@pytest.fixture
def build(tmp_path):
    from opyard_service.devices.cuda.compiler import Compiler

    def build(plans, capability=HOPPER):
        binary = Compiler(capability, DiskCache(tmp_path)).build(program_of(plans))
        assert binary.startswith(b"\x7fELF")

    return build


def sample_plans(gpu, dtype):
    """A composite op's later samples differ in geometry, which one dtype shows."""
    for name, op in OPS.items():
        count = 1 if name in SNAPSHOT.expanders and dtype != np.float32 else None
        for args, kwargs in itertools.islice(op.sample_rule(dtype), count):
            try:
                yield gpu.explain(name, *args, **kwargs)
            except opyard.InvalidCall:
                break  # it does not take this dtype


@pytest.mark.parametrize("dtype", REALS, ids=str)
def test_every_sample_compiles(yard, build, dtype):
    build(sample_plans(yard.using(device="cuda"), dtype))


@pytest.mark.parametrize("first", range(0, 60, 15))
def test_random_graphs_compile(yard, build, first):
    gpu, graphs = yard.using(device="cuda"), map(random_graph, range(first, first + 15))
    build(gpu.jit(graph.function).explain(*graph.placed(yard)) for graph in graphs)


def test_pythons_checked_arithmetic_compiles(yard, build):
    def function(n):
        return opyard.while_loop(lambda i: i < n, lambda i: (i + 1) * i - 2 // i, 2)

    build([yard.using(device="cuda").jit(function).explain(opyard.Spec((), "int64"))])


def test_bfloat16_compiles_for_a_gpu_that_has_no_instruction_for_it(yard, build):
    build([yard.using(device="cuda").explain("gelu", opyard.Spec((8,), "bfloat16"))], TURING)


@pytest.mark.cpu  # it installs a package
def test_the_kernels_compile_for_the_oldest_cards_of_cuda_12(yard, tmp_path):
    from opyard_service.devices.cuda.compiler import FLAGS
    from opyard_service.devices.cuda.gpu import PAUSE

    install = [sys.executable, "-m", "pip", "-q", "install", "--target", tmp_path]
    subprocess.run([*install, "nvidia-cuda-nvrtc-cu12"], check=True)
    (_, nvrtc) = (
        ctypes.CDLL(next(tmp_path.rglob(name)))
        for name in ("libnvrtc-builtins.so.12*", "libnvrtc.so.12")
    )
    gpu, images = yard.using(device="cuda"), opyard.Spec((1, 2, 8, 8), "float32")
    plans = [gpu.explain("conv", images, images)]
    plans += [gpu.explain("softmax", opyard.Spec((2, 99_999), dtype)) for dtype in FLOATS]
    source, program = program_of(plans, PAUSE).encode(), ctypes.c_void_p()
    options = [each.encode() for each in (*FLAGS, f"--gpu-architecture=sm_{MAXWELL}")]
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, None, 0, None, None) == 0
    listed = (ctypes.c_char_p * len(options))(*options)
    assert nvrtc.nvrtcCompileProgram(program, len(options), listed) == 0


def test_a_gpu_newer_than_nvrtc_gets_ptx_and_an_older_one_gets_advice(yard, tmp_path):
    from opyard_service.devices.cuda.compiler import Compiler

    source = yard.using(device="cuda").explain("exp", np.ones(3)).steps[0].source
    compiler = Compiler(990, DiskCache(tmp_path))
    assert b".entry kernel" in compiler.build(source) == compiler.build(source)
    assert compiler.compiles == 1
    with pytest.raises(opyard.Unavailable, match="cuda12"):
        Compiler(35, DiskCache(tmp_path))
    with pytest.raises(opyard.KernelFailed, match="nonsense"):
        compiler.build("nonsense")
