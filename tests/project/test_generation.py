"""The example's language model: a tiny one against NumPy, and the real one against PyTorch."""

import subprocess
import sys

import numpy as np
import pytest
from ml_dtypes import bfloat16

from benchmarks.random_llama import SMOLLM2, random_weights
from examples import generate_text
from examples.generate_text import Llama, Streamer, put_model

TINY = SMOLLM2 | {
    "vocab_size": 64,
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "eos_token_id": -1,
}
WEIGHTS = random_weights(TINY)
PROMPT = np.array([5, 40, 17])

# By transformers 5.27.1 on PyTorch 2.13, in float32, with do_sample=False.
SKY = (
    "The sky is blue because of a process called Rayleigh scattering. This is the scattering of "
    "light by tiny particles in the atmosphere, specifically nitrogen and oxygen molecules. When "
    "sunlight enters the Earth's atmosphere, it encounters these particles.\n\nThe light is "
    "initially scattered in all directions, but the scattered light is not completely absorbed. "
    "However, the scattered light is not completely absorbed, because some of it is reflected back "
    "into the atmosphere by the molecules.\n\nWhen the light hits a molecule of nitrogen or"
)


def test_a_token_a_call_is_one_round_trip_and_fills_the_cache_as_numpy_does(unfused):
    local, model = Llama(TINY, WEIGHTS), put_model(unfused, TINY, WEIGHTS)
    logits, expected = unfused.jit(model.logits, out="numpy"), local.new_cache(8)
    cache = unfused.put(expected)
    for start in range(2, 8):
        token, before = np.array([7 * start]), unfused.traffic.round_trips
        actual = logits(cache, token, start)
        np.testing.assert_allclose(actual, local.logits(expected, token, start), 0, 1e-5)
    assert unfused.traffic.round_trips == before + 1
    np.testing.assert_allclose(cache, expected, 0, 1e-5)


@pytest.mark.cpu
@pytest.mark.heavy
def test_a_vector_times_a_large_16_bit_matrix_goes_to_the_tile(yard):
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-9, 9, shape).astype(np.float32) for shape in (400, (200, 400)))
    resident = yard.put(w.astype(bfloat16))
    for product in (lambda x, w: x @ w.T + 1, lambda x, w: w @ x + 1):
        jitted = yard.jit(product, out="numpy")
        assert [step.kernel for step in jitted.explain(x, resident).steps] == ["packed"]
        np.testing.assert_array_equal(jitted(x, resident), product(x, w), strict=True)


@pytest.mark.heavy
def test_the_loop_gives_numpys_tokens_up_to_a_stop_token(yard):
    expected = Llama(TINY, WEIGHTS).generate(PROMPT, 80)
    model = put_model(yard, TINY, WEIGHTS)
    generate = yard.jit(model.generate, out="numpy")
    np.testing.assert_array_equal(generate(PROMPT, 80), expected, strict=True)
    _, firsts = np.unique(expected, return_index=True)
    model.stop = int(expected[firsts.max()])
    assert list(Streamer(yard, model).generate(PROMPT, 80)) == list(expected[: firsts.max()])
    np.testing.assert_array_equal(generate(PROMPT, 80), expected[: firsts.max()])


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("arguments", "answer"),
    [
        (["--tokens", "100", "--one-call"], SKY),
        (["What is the capital of France?"], "The capital of France is Paris."),
    ],
    ids=["in-one-call", "streamed"],
)
def test_the_script_says_what_pytorch_does(server, arguments, answer):
    command = [sys.executable, generate_text.__file__, "--url", server.url, *arguments]
    assert subprocess.check_output(command, text=True) == f"{answer}\n"
