"""The compiler works at the start, then fails, and then works again."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opyard
from opyard_service.devices.cpu import toolchain
from server.doors import open_door, refused
from support.compilers import FAULTS, BreakableCompiler
from support.models import model
from support.servers import ServerProcess, server_thread
from support.stores import DOT
from support.waiting import eventually

X = np.arange(2**18, dtype="float32")
SQUARE = np.random.default_rng(0).integers(-4, 5, (256, 256)).astype("float32")


def compiler_of(url):
    with open_door("json", url) as door:
        return door("GET /v1/server")["compilers"][0]


def kernels_of(yard, function, expected):
    with yard.profile() as steps:
        assert_array_equal(function(X), expected)
    return [step.kernel for step in steps]


@pytest.mark.slow
def test_numpy_serves_until_the_compiler_works_again(tmp_path):
    compiler = BreakableCompiler(tmp_path)
    with (
        (tmp_path / "log").open("w") as log,
        ServerProcess(tmp_path / "data", env={"CC": compiler.command}, stderr=log) as server,
        opyard.connect(server.url) as yard,
    ):
        old, new = yard.jit(lambda x: x * 2 + 1), yard.jit(lambda x: abs(x - 2) * 3)
        assert kernels_of(yard, old, X * 2 + 1) == ["loops"]

        compiler.fail()
        assert_array_equal(yard.ops.add(X, X), X + X)
        assert kernels_of(yard, new, abs(X - 2) * 3) == ["numpy"] * 3
        assert kernels_of(yard, old, X * 2 + 1) == ["loops"]
        assert_array_equal(yard.ops.matmul(SQUARE, yard.put(SQUARE)).numpy(), SQUARE @ SQUARE)
        assert_array_equal(yard.jit(lambda x: (x[x > 5] - 1) * 2)(X), (X[6:] - 1) * 2)
        text = "(float[n, 256] x) => (float[n, 256] y) { p = MatMul(x, w) y = Softmax(p) }"
        powers = np.exp((logits := SQUARE @ SQUARE / 256) - logits.max(-1, keepdims=True))
        scores = yard.load_onnx(model(text, w=SQUARE / 256), "team.model")(SQUARE)
        assert_allclose(scores, powers / powers.sum(-1, keepdims=True), rtol=1e-5)
        with pytest.raises(opyard.NoKernel, match="out of order"):
            yard.using(kernel="loops").ops.subtract(X, X)
        assert "out of order" in str(new.explain(X))
        report = compiler_of(server.url)
        assert (report["available"], "out of order" in report["detail"]) == (False, True)

        compiler.mend()
        eventually(lambda: compiler_of(server.url)["available"])
        eventually(lambda: kernels_of(yard, new, abs(X - 2) * 3) == ["loops"])
        assert "out of order" not in str(new.explain(X))
        eventually(lambda: "works again" in (tmp_path / "log").read_text())
    lines = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    failure, recovery = (line["message"] for line in lines if line["level"] == "warning")
    assert ("out of order" in failure, "works again" in recovery) == (True, True)


@pytest.mark.heavy
def test_a_clusters_worker_serves_too(tmp_path):
    compiler = BreakableCompiler(tmp_path)
    server = ServerProcess(tmp_path / "data", "--cluster=local:1", env={"CC": compiler.command})
    with server, opyard.connect(server.url) as yard:
        sharded = yard.put(X, sbp="S(0)")
        compiler.fail()
        assert_array_equal(yard.jit(lambda x: abs(x - 2) * 3)(sharded).numpy(), abs(X - 2) * 3)


@pytest.fixture(scope="module")
def breakable(tmp_path_factory):
    compiler = BreakableCompiler(folder := tmp_path_factory.mktemp("breakable"))
    settings = {"compiler": compiler.command, "allow_native_kernels": True, "token": "secret"}
    with (
        server_thread(folder, **settings) as (url, engine),
        opyard.connect(url, "secret", retry_seconds=0) as yard,
    ):
        yield compiler, yard, engine.hardware.cpu
        compiler.mend()


@pytest.mark.parametrize(("number", "fault"), list(enumerate(FAULTS, 2)))
def test_however_it_fails(breakable, number, fault):
    compiler, yard, cpu = breakable
    compiler.fail(fault)
    assert_array_equal(yard.ops.add(X[number:], X[number:]), 2 * X[number:])
    assert not cpu.compiler().available


@pytest.mark.heavy
def test_no_later_call_waits_for_a_compiler_that_hangs(breakable, monkeypatch):
    compiler, yard, cpu = breakable
    compiler.mend()
    eventually(lambda: cpu.compiler().available)
    with monkeypatch.context() as impatient:
        impatient.setattr(toolchain, "_USUAL_SECONDS", 0.1)
        impatient.setattr(toolchain, "_TRIVIAL_SECONDS", 0.1)
        compiler.delay(1000, unless="no source has this")
        assert kernels_of(yard, yard.jit(lambda x: x * 3 - 1), X * 3 - 1) == ["numpy"] * 2
    assert "did not finish" in cpu.compiler().detail
    assert kernels_of(yard, yard.using(timeout=15).ops.negative, -X) == ["numpy"]
    compiler.mend()
    eventually(lambda: cpu.compiler().available)


@pytest.mark.heavy
def test_a_compile_that_is_only_slow_is_waited_for(breakable, monkeypatch):
    compiler, yard, cpu = breakable
    compiler.delay(1, unless="opyard_probe")
    eventually(lambda: cpu.compiler().available)
    monkeypatch.setattr(toolchain, "_USUAL_SECONDS", 0.1)
    assert kernels_of(yard, yard.jit(lambda x: -abs(x) + 5), 5 - X) == ["loops"]


def test_a_clients_kernel_is_not_blamed(breakable):
    compiler, yard, _ = breakable
    yard.register_op("team.dot", lambda a, b: (a * b).sum(-1), signature="(n),(n)->()")
    compiler.fail()
    with refused(503, "cannot compile kernels now.*out of order", opyard.Unavailable):
        yard.register_kernel("team.dot", "plain", DOT, when="dtype == 'float32' and ndim == 1")
