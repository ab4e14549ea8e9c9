"""The example's sentence encoder, with its real weights, against ONNX Runtime."""

import subprocess
import sys

import numpy as np
import pytest

from benchmarks.onnx_encoder import OnnxEncoder, pooled
from examples import embed_text
from support.devices import OF_AN_ENCODER

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def encoder(yard):
    return embed_text.load_encoder(yard)


@pytest.fixture(scope="module")
def oracle():
    return OnnxEncoder(threads=1)


@pytest.mark.parametrize(
    "texts",
    [
        ["Hello."],
        embed_text.SENTENCES,
        ["", "Déjà vu, 你好!", " ".join(embed_text.SENTENCES * 5)],
    ],
    ids=["one", "padded", "empty-and-truncated"],
)
def test_embeddings_match_onnx_runtime(encoder, oracle, texts):
    ids, mask = embed_text.tokenize(texts)
    embeddings = encoder(ids, mask)
    assert embeddings.dtype == np.float32
    np.testing.assert_allclose(embeddings, pooled(oracle.states(ids, mask), mask), 0, 1e-4)


def test_the_encoder_is_plain_numpy(encoder):
    tokens = embed_text.tokenize(embed_text.SENTENCES)
    local = embed_text.encode(embed_text.load_weights(), *tokens)
    np.testing.assert_allclose(encoder(*tokens), local, 0, 1e-5, strict=True)


@pytest.mark.cpu
def test_no_step_is_left_to_a_reference_kernel(encoder):
    ids = np.ones((3, 41), np.int64)
    assert {step.kernel for step in encoder.explain(ids, ids).steps} == OF_AN_ENCODER


@pytest.mark.cpu  # a GPU sizes its groups of threads by the row's length
def test_every_step_is_generated_code_that_serves_any_length(encoder):
    def sources(batch, length):
        ids = np.ones((batch, length), np.int64)
        return {step.source for step in encoder.explain(ids, ids).steps}

    known = sources(1, 16)
    assert None not in known
    for batch, length in ((1, 7), (1, 12), (1, 32), (1, embed_text.MAX_TOKENS), (8, 128), (3, 41)):
        assert sources(batch, length) == known


def test_the_script_ranks_the_sentences_about_bread_first(server):
    command = [sys.executable, embed_text.__file__, "--url", server.url]
    _, first, second, *others = subprocess.check_output(command, text=True).splitlines()
    assert "loaf" in first
    assert "Sourdough" in second
    assert len(others) == len(embed_text.SENTENCES) - 2


def test_a_sentence_of_a_new_length_is_one_round_trip(yard, encoder, oracle):
    for length in (201, 202, 6, 37, 120):
        ids = np.random.default_rng(length).integers(1000, 30000, (1, length))
        mask, before = np.ones_like(ids), yard.traffic.round_trips
        embeddings = encoder(ids, mask)
        assert length > 200 or yard.traffic.round_trips == before + 1
        np.testing.assert_allclose(embeddings, pooled(oracle.states(ids, mask), mask), 0, 1e-4)
