"""The one declaration on the contributor's page gives all that the page says it does."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
from scipy import special

import opyard
from opyard_service.devices.compiling.cache import DiskCache
from support.ops_values import FLOATS, assert_close, edges, wide
from support.oracles import FORMULA_ULPS
from support.plugins import with_plugins
from support.servers import ServerProcess

PAGE = Path(__file__).parents[2] / "docs/contributing.md"
X, Y = np.random.default_rng(0).uniform(0.5, 2, (2, 6, 40))

WITH_A_HELPER = """
elementwise(
    "logit",
    "log(x / (1 - x)).",
    lambda xp, x: xp.log(x / (1 - x)),
    {"f": "log{f}(odds{f}({0}))"},
    helpers="INLINE {real} odds{f}({real} x) { return x / (1 - x); }",
    library=library,
)
"""


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugins")
    (example,) = re.findall(r"^```python\n(.*?)^```$", PAGE.read_text(), re.MULTILINE | re.DOTALL)
    (folder / "example.py").write_text(example + WITH_A_HELPER)
    return with_plugins(folder, os.environ, example="example:library")


@pytest.fixture(scope="module")
def extended(data_dir, environment):
    with ServerProcess(data_dir, env=environment) as server, opyard.connect(server.url) as yard:
        yield yard


def entropy(p):
    return -special.xlogy(p, p).sum(axis=-1)


def in_both_widths(x):
    return special.logit(x) + special.logit(x / 2) + special.logit(x.astype(np.float32))


def test_a_server_without_the_declaration_lacks_the_op(yard):
    with pytest.raises(TypeError, match="ufunc xlogy is not supported"):
        special.xlogy(yard.put(X), Y)
    with pytest.raises(TypeError, match="ufunc xlogy is not supported"):
        yard.jit(entropy)(X)


@pytest.mark.parametrize("kernel", ["numpy", "loops"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_its_values_are_scipys(extended, kernel, dtype):
    x = np.concat([edges(dtype), X[0].astype(dtype)])
    with np.errstate(all="ignore"):
        expected = special.xlogy(wide(x)[:, None], wide(x))
    actual = extended.using(kernel=kernel).ops.xlogy(x[:, None], x)
    assert_close(actual, expected, dtype, ulps=FORMULA_ULPS)


def test_scipys_ufunc_calls_it_and_it_promotes_as_an_op_of_floats(extended):
    counts = np.arange(40)
    result = special.xlogy(counts, extended.put(Y))
    assert isinstance(result, opyard.Array)
    np.testing.assert_allclose(result.numpy(), special.xlogy(counts, Y), 1e-14, strict=True)
    assert extended.infer("xlogy", X.astype(np.float32), 2).dtype == np.float32
    with pytest.raises(TypeError, match="xlogy does not take complex128"):
        extended.ops.xlogy(1j * X, Y)


def test_its_gradient_undoes_broadcasting(extended):
    both = opyard.grad(lambda x, y: special.xlogy(x, y).sum(), argnums=(0, 1))
    of_x, of_y = extended.jit(both)(X, Y[0])
    np.testing.assert_allclose(of_x, np.broadcast_to(np.log(Y[0]), X.shape), 1e-14)
    np.testing.assert_allclose(of_y, X.sum(axis=0) / Y[0], 1e-14)


def test_it_fuses_into_one_step_on_both_devices(extended):
    for device, kernel, mark in (
        ("cpu", "loops", "omp simd"),
        ("cuda", "cuda_loops", "__global__"),
    ):
        (step,) = extended.using(device=device).jit(entropy).explain(X).steps
        assert (step.kernel, step.ops) == (kernel, ["xlogy", "sum", "negative"])
        assert mark in step.source
        assert "? 0 : v0 * log(v0)" in step.source
    np.testing.assert_allclose(extended.jit(entropy)(X), entropy(X), 1e-13)


def test_a_helper_is_defined_once_for_each_width_that_a_kernel_uses(extended):
    function = extended.jit(in_both_widths)
    (step,) = function.explain(X / 3).steps
    assert re.findall(r"INLINE (\w+ odds\w*)", step.source) == ["double odds", "float oddsf"]
    np.testing.assert_allclose(function(X / 3), in_both_widths(X / 3), atol=1e-6)


@pytest.mark.cuda
@pytest.mark.parametrize("function", [entropy, in_both_widths])
def test_nvrtc_compiles_it(extended, tmp_path, function):
    from opyard_service.devices.cuda.compiler import Compiler

    (step,) = extended.using(device="cuda").jit(function).explain(X).steps
    assert Compiler(90, DiskCache(tmp_path)).build(step.source).startswith(b"\x7fELF")


@pytest.mark.slow
def test_it_runs_on_shards_that_stay_where_they_are(data_dir, environment):
    cluster = ServerProcess(data_dir, "--cluster", "local:2", env=environment)
    with cluster as server, opyard.connect(server.url) as yard:
        xlogy = yard.jit(lambda x, y: special.xlogy(x, y))
        rows, columns = (yard.put(X, sbp=sbp) for sbp in ("S(0)", "S(1)"))
        for x, y, whole, sbp in (
            (rows, yard.put(Y, sbp="S(0)"), (X, Y), "S(0)"),
            (rows, yard.put(Y[0], sbp="B"), (X, Y[0]), "S(0)"),
            (columns, yard.put(Y[0], sbp="S(0)"), (X, Y[0]), "S(1)"),
        ):
            result = xlogy(x, y)
            assert (result.sbp, xlogy.explain(x, y).bytes_moved) == (sbp, 0)
            np.testing.assert_allclose(result.numpy(), special.xlogy(*whole), 1e-13)
