"""Generated loops call the vector forms of their functions, and those give NumPy's values."""

import platform
import re
import subprocess

import numpy as np
import pytest

from opyard import Spec
from opyard_service.codegen import c
from opyard_service.devices.cpu.toolchain import FLAGS
from opyard_service.registry.op import Call
from support.devices import LOOPS
from support.ops_values import assert_same
from support.ops_ways import OPS


def scalar_code(name, *args):
    """In float32, with the helpers that it needs."""
    specs = [Spec((8,), "bool" if each.startswith("(") else "float32") for each in args]
    rule = Call(OPS[name], specs, {}).loop
    helpers = rule.helpers.replace("{f}", "f").replace("{real}", "float")
    return rule.code.replace("{f}", "f").format(*args), helpers


@pytest.mark.skipif(
    platform.machine() != "x86_64" or platform.libc_ver() < ("glibc", "2.35"),
    reason="libmvec has these functions only there.",
)
def test_the_compiler_vectorises_calls_that_meet_in_one_loop():
    (sine, _), (cosine, _) = scalar_code("sin", "x"), scalar_code("cos", "x")
    bodies = [
        ("s * c", ""),
        scalar_code("where", "(x > 0)", "s", "x"),
        scalar_code("remainder", "s", "x"),
        scalar_code("floor_divide", "c", "x"),
    ]
    head = "\n".join([c.PRELUDE, *dict.fromkeys(helpers for _, helpers in bodies), ""])
    values = f"const float x = p[i], s = {sine}, c = {cosine};"
    loop = '_Pragma("omp simd") for (int i = 0; i < n; i++)'
    loops = [
        f"void f{at}(float *p, int n) {{ {loop} {{ {values} p[i] = {code}; }} }}"
        for at, (code, _) in enumerate(bodies)
    ]
    options = ["-march=haswell", "-fopt-info-vec-optimized", "-S", "-o", "-", "-x", "c", "-"]
    source = head + "\n".join(loops)
    done = subprocess.run(["gcc", *FLAGS, *options], input=source, capture_output=True, text=True)
    lines = re.findall(r":(\d+):\d+: optimized: loop vectorized", done.stderr)
    assert {int(line) - head.count("\n") for line in lines} >= {1, 2, 3, 4}, done.stderr


def of_every_size(rng, dtype, bits):
    """Runs of each size up to `bits`, so that whole vectors are quick, or hard, or mixed."""
    sizes = np.repeat(rng.integers(1, bits, 600), 23)
    if dtype.kind == "f":
        whole = np.ldexp(rng.standard_normal(sizes.size), sizes - 8)
        return np.where(sizes % 2, whole, np.rint(whole) / 10).astype(dtype)
    limits = np.iinfo(dtype)
    drawn = rng.integers(limits.min, limits.max, sizes.size, dtype)
    return drawn >> (limits.bits - sizes).astype(dtype)


@pytest.mark.parametrize(
    "dtype",
    ["float64", "int64", *(pytest.param(x, marks=pytest.mark.heavy) for x in ("f4", "u8", "i1"))],
)
def test_quick_and_hard_divisions_and_powers_are_exact(yard, dtype):
    def function(a, b):
        results = [a // b, a % b, a * b // b, (a * b - 1) % b]
        return np.stack(results if dtype.kind == "f" else [*results, a ** (b & 63)])

    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    a, b = (of_every_size(rng, dtype, 8 * dtype.itemsize + 1) for _ in range(2))
    with yard.profile() as steps:
        found = yard.jit(function)(a, b)
    assert {step.kernel for step in steps} == {LOOPS}
    with np.errstate(all="ignore"):
        assert_same(found, function(a, b))
