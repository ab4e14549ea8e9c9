"""An exported sentence encoder with its real weights, beside ONNX Runtime."""

import numpy as np
import pytest

from benchmarks.onnx_encoder import OnnxEncoder, model_path
from benchmarks.onnx_peer import session
from benchmarks.precision import MOST_ERROR_RATIO, error_of, sentences
from support.devices import OF_AN_ENCODER

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def minilm(yard):
    yield yard.load_onnx(model_path(), name="team.minilm")
    yard.remove_op("team.minilm")


def test_it_matches_onnx_runtime_at_several_sizes(minilm):
    oracle, rng = OnnxEncoder(threads=1), np.random.default_rng(0)
    for batch, length in ((1, 1), (1, 16), (3, 41), (8, 128), (1, 512)):
        ids = rng.integers(0, 30522, (batch, length))
        mask = (np.arange(length) < rng.integers(1, length + 1, (batch, 1))).astype(np.int64)
        states = minilm(input_ids=ids, attention_mask=mask, token_type_ids=np.zeros_like(ids))
        np.testing.assert_allclose(states, oracle.states(ids, mask), 0, 1e-4, strict=True)


@pytest.mark.cpu
def test_in_int8_it_is_as_near_to_the_original_as_on_onnx_runtime(yard):
    path, inputs = model_path("model_quantized"), sentences(4, 64)
    exact, theirs = (session(each, 1).run(None, inputs)[0] for each in (model_path(), path))
    with yard.profile() as steps:
        ours = yard.load_onnx(path, name="team.int8")(**inputs)
    yard.remove_op("team.int8")
    assert error_of(ours, exact) <= MOST_ERROR_RATIO * error_of(theirs, exact)
    assert sum(step.op == "quantized_matmul" for step in steps) == 36


@pytest.mark.cpu
def test_every_step_is_generated_code_that_serves_any_length(yard, minilm):
    def steps(*shape):
        return yard.explain("team.minilm", *[np.ones(shape, np.int64)] * 3).steps

    assert {step.kernel for step in steps(1, 16)} == OF_AN_ENCODER
    known = {step.source for step in steps(1, 16)}
    for shape in ((1, 7), (1, 100), (8, 128), (3, 41)):
        assert {step.source for step in steps(*shape)} == known
