"""The onnx package's own cases, through `onnx.backend` and a real server."""

import functools
import io
import unittest

import numpy as np
import onnx.backend.test
import pytest

import opyard
from benchmarks import conformance
from opyard import onnx_backend
from support.devices import KIND, gpu_environment
from support.metrics import growth
from support.servers import ServerProcess

SHARES = 16
"""Of the cases, so that workers can run them side by side."""
ROUNDED_BY_NUMPY = ("test_dft_inverse", "test_dft_inverse_opset19")
"""Their stored outputs have the rounding of NumPy's FFT, so even the exact result fails them."""


@pytest.fixture(scope="module")
def own(data_dir):
    """A server whose catalog no other test reads while thousands of ops come and go."""
    environment = gpu_environment(data_dir) if KIND == "cuda" else {}
    with ServerProcess(data_dir, env=environment) as server, opyard.connect(server.url) as yard:
        yield yard


@pytest.fixture(scope="module")
def run_share(own):
    @functools.cache
    def run(share):
        cases, grown = conformance.node_cases()[share::SHARES], growth(own.url)
        cases = [each for each in cases if KIND == "cpu" or each.name not in ROUNDED_BY_NUMPY]
        outcomes = [conformance.run_case(own, case, KIND) for case in cases]
        return cases, outcomes, grown("calls_total", device={"cuda": "cuda:0"}.get(KIND, KIND))

    return run


@pytest.fixture(scope="module")
def outcomes(run_share):
    return [outcome for share in range(SHARES) for outcome in run_share(share)[1]]


@pytest.mark.heavy
@pytest.mark.parametrize("share", range(SHARES))
def test_a_case_passes_on_the_device_unless_the_cpu_refuses_it_too(own, run_share, share):
    cases, outcomes, calls = run_share(share)
    others = [
        (x, y) for x, y in zip(cases, outcomes, strict=True) if y.verdict != conformance.PASSED
    ]
    assert [outcome for _, outcome in others if outcome.verdict == conformance.WRONG] == []
    for case, outcome in others:
        assert conformance.run_case(own, case, "CPU").verdict == conformance.REFUSED, outcome
    assert calls >= len(cases) - len(others) > 0


@pytest.mark.heavy
@pytest.mark.parametrize("name", ROUNDED_BY_NUMPY)
def test_an_inverse_dft_is_within_an_ulp_of_the_exact_one(own, name):
    (case,) = [each for each in conformance.node_cases() if each.name == name]
    ((inputs, (stored,)),) = case.data_sets
    signal = np.fft.ifft(inputs[0].astype(float) @ [1, 1j], axis=1)
    exact = np.stack([signal.real, signal.imag], axis=-1)
    assert not np.allclose(exact, stored, case.rtol, case.atol)
    (found,) = onnx_backend.run_model(case.model, inputs, KIND, client=own)
    np.testing.assert_allclose(found, exact, 0, np.spacing(abs(stored).max()))


@pytest.mark.heavy
@pytest.mark.cpu
def test_most_cases_pass(outcomes):
    passed = [each.verdict == conformance.PASSED for each in outcomes if each.is_eligible]
    assert len(passed) > 1000
    assert np.mean(passed) >= 0.98


@pytest.mark.heavy
@pytest.mark.cpu
def test_the_docs_give_the_counts_of_this_run(outcomes, own):
    """The page names its version of onnx. With another, it is the next thing to rewrite."""
    page, written = conformance.page(outcomes, own), conformance.PAGE.read_text()
    assert page == written or f"onnx {onnx.__version__}," not in written


@pytest.mark.heavy
def test_the_stock_runner_takes_the_backend(own, monkeypatch):
    monkeypatch.setattr(onnx_backend, "_default_client", lambda: own)
    runner = onnx.backend.test.BackendTest(onnx_backend, __name__)
    runner.include(rf"^test_(matmul_3d|softmax_axis_0|single_relu_model|Conv2d_groups)_{KIND}$")
    result = unittest.TextTestRunner(io.StringIO()).run(runner.test_suite)
    assert result.wasSuccessful()
    assert result.testsRun - len(result.skipped) >= 3
