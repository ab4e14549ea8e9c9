"""The onnx package's own cases, through `onnx.backend` and a real server."""

import io
import unittest

import numpy as np
import onnx.backend.test
import pytest
from onnx import helper

import opyard
from benchmarks import conformance
from opyard import onnx_backend
from support.models import model, normal
from support.servers import ServerProcess


@pytest.fixture(scope="module")
def own(data_dir):
    """A server whose catalog no other test reads while thousands of ops come and go."""
    with ServerProcess(data_dir) as server, opyard.connect(server.url) as yard:
        yield yard


@pytest.fixture(scope="module")
def outcomes(own):
    return [conformance.run_case(own, case) for case in conformance.node_cases()]


@pytest.mark.heavy
def test_most_cases_pass_and_the_rest_are_refused(outcomes):
    assert [each for each in outcomes if each.verdict == conformance.WRONG] == []
    passed = [each.verdict == conformance.PASSED for each in outcomes if each.is_eligible]
    assert len(passed) > 1000
    assert np.mean(passed) >= 0.85


@pytest.mark.heavy
def test_the_docs_give_the_counts_of_this_run(outcomes, own):
    """The page names its version of onnx. With another, it is the next thing to rewrite."""
    page, written = conformance.page(outcomes, own), conformance.PAGE.read_text()
    assert page == written or f"onnx {onnx.__version__}," not in written


@pytest.mark.heavy
def test_the_stock_runner_takes_the_backend(own, monkeypatch):
    monkeypatch.setattr(onnx_backend, "_default_client", lambda: own)
    runner = onnx.backend.test.BackendTest(onnx_backend, __name__)
    runner.include(r"^test_(matmul_3d|softmax_axis_0|single_relu_model|Conv2d_groups)_cpu$")
    result = unittest.TextTestRunner(io.StringIO()).run(runner.test_suite)
    assert result.wasSuccessful()
    assert result.testsRun - len(result.skipped) >= 3


def test_the_backend_runs_models_and_nodes_and_leaves_nothing_behind(yard):
    x = normal(3)
    proto = model("(float[n] x) => (float[n] y, float[n] z) { y = Neg(x) z = Abs(x) }")
    for inputs in (x, [x], {"x": x}):
        results = onnx_backend.run_model(proto, inputs, client=yard)
        np.testing.assert_array_equal((results[0], results["z"]), (-x, abs(x)), strict=True)
    node = helper.make_node("Sub", ["a", "b"], ["c"])
    np.testing.assert_array_equal(onnx_backend.run_node(node, [x, -x], client=yard)[0], 2 * x)
    assert onnx_backend.is_compatible(proto, client=yard)
    assert not onnx_backend.is_compatible(
        model("(float[2, 2] x) => (y) { y = Det(x) }"), client=yard
    )
    assert [name for name in yard.ops if name.startswith("onnx_backend.")] == []
