"""Two text-to-speech models with their real weights, beside ONNX Runtime. How long their sound is
depends on their data."""

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download

from benchmarks.onnx_peer import session
from benchmarks.speech import TOLERANCE, piper_path, sentence
from support.metrics import growth

pytestmark = pytest.mark.heavy

PHONEMES = [50, 83, 54, 156, 57, 135, 16, 65, 156, 87, 158, 54, 46, 4]
"""Kokoro's ids for "Hello world."."""
SPECTRUM, PHASE = (f"/decoder/decoder/generator/{name}_output_0" for name in ("STFT", "Where_1"))


@pytest.fixture(scope="module")
def piper(yard):
    yield yard.load_onnx(piper_path(), name="team.piper")
    yard.remove_op("team.piper")


@pytest.fixture(scope="module")
def assert_speaks_alike(piper):
    oracle = session(piper_path(), threads=1)

    def check(feed):
        (expected,) = oracle.run(None, feed)
        np.testing.assert_allclose(piper(**feed), expected, 0, TOLERANCE, strict=True)

    return check


def test_piper_matches_onnx_runtime_at_new_lengths_with_no_new_plan(yard, assert_speaks_alike):
    assert_speaks_alike(sentence(6))
    grown = growth(yard.url)
    for words in (2, 3, 11, 25):
        assert_speaks_alike(sentence(words))
    assert_speaks_alike(sentence(4) | {"scales": np.float32([0, 1.4, 0])})
    assert grown("plannings_total") == 0


@pytest.mark.parametrize("length", [1, 3])
def test_piper_takes_the_shortest_inputs(assert_speaks_alike, length):
    feed = sentence(2)
    assert_speaks_alike(feed | {"input": feed["input"][:, :length], "input_lengths": [length]})


def test_piper_takes_a_padded_batch(assert_speaks_alike):
    short, long = sentence(2)["input"], sentence(5)["input"]
    ids = np.concatenate([np.pad(short, ((0, 0), (0, long.size - short.size))), long])
    assert_speaks_alike(sentence(2) | {"input": ids, "input_lengths": [short.size, long.size]})


def test_piper_with_noise_speaks_differently_each_time_and_about_as_loudly(piper):
    feed = sentence(8) | {"scales": np.float32([0.667, 1, 0.333])}
    (theirs,) = session(piper_path(), threads=1).run(None, feed)
    sounds = [piper(**feed) for _ in range(3)]
    assert len({each.tobytes() for each in sounds}) == 3
    for each in sounds:
        np.testing.assert_allclose((each.size, each.std()), (theirs.size, theirs.std()), rtol=0.4)


def kokoro_feed(count):
    ids, style = np.array([[0, *PHONEMES[:count], 0]]), np.zeros((1, 256), np.float32)
    return {"input_ids": ids, "style": style, "speed": np.float32([1])}


def test_kokoro_runs_and_matches_onnx_runtime_on_each_side_of_its_phases(yard):
    """It takes the phase of a real signal's first bin, which is π or -π by the sign of a rounding
    error. So the sound is compared with one runtime's phases given to both."""
    path = hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx")
    proto = onnx.load(path)
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in (SPECTRUM, PHASE))
    oracle = session(proto.SerializeToString(), threads=1)
    del proto.graph.output[-1]
    proto.graph.node.remove(next(node for node in proto.graph.node if PHASE in node.output))
    proto.graph.input.append(onnx.helper.make_tensor_value_info(PHASE, 1, [1, 11, "frames"]))
    whole, cut = yard.load_onnx(path, "team.kokoro"), yard.load_onnx(proto, "team.kokoro_cut")

    for count in (14, 9, 11):
        sound, spectrum, phases = oracle.run(None, feed := kokoro_feed(count))
        grown = growth(yard.url)
        ours = whole(**feed)
        assert (ours.shape, np.isfinite(ours).all()) == (sound.shape, True)
        assert grown("plannings_total") == 0 or count == 14
        for found, wanted in zip(cut(**feed, **{PHASE: phases}), (sound, spectrum), strict=True):
            # Its oscillators take sines of about 10,000, where a float32 has steps of 0.001.
            np.testing.assert_allclose(found, wanted, 0, 0.01 * abs(wanted).max(), strict=True)
    for name in ("team.kokoro", "team.kokoro_cut"):
        yard.remove_op(name)
