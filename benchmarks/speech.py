"""Piper, a text-to-speech model, on sentences of lengths that it has not seen.

The length of its sound depends on its data. With its noise scales at 0, both sides make the same.
"""

# ruff: noqa: RUF001

import functools
import json
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import opyard
from benchmarks import onnx_peer
from benchmarks.method import Bench, Comparison, Timing, seconds, speed_at_least

Feed = dict[str, np.ndarray]

_VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_PASSAGE = (
    "ðə mˈɔːɹnɪŋ tɹˈeɪn lˈiːvz æt sˈɛvən, ænd ɪt stˈɑːps twˈaɪs bɪfˈoːɹ ɪt ɹˈiːtʃᵻz ðə kˈoʊst. "
    "wiː pˈækt bɹˈɛd, tʃˈiːz ænd ɐ flˈæsk ʌv kˈɔfi fɔːɹ ðə dʒˈɜːni, bᵻkˈʌz ðə dˈaɪnɪŋ kˈɑːɹ "
    "ɪz juːʒuːəli klˈoʊzd. baɪ nˈuːn ðə wˈɛðɚ hæd klˈɪɹd, soʊ ˈɛvɹɪwˌʌn wˈɔːkt ɐlˈɔŋ ðə "
    "hˈɑːɹbɚ tə wˈɑːtʃ ðə fˈɪʃɪŋ bˈoʊts kˈʌm hˈoʊm."
)
"""English in the phonetic alphabet, as Piper takes it."""
_WORD_COUNTS = range(2, 32)
_FIRST_WORD_COUNTS = (33, 34)
"""What a model has been called on before it is timed."""
TOLERANCE = 1e-3
"""Of a sample, whose range is from -1 to 1."""


def piper_path() -> str:
    return hf_hub_download(*_VOICE)


@functools.cache
def _phoneme_ids() -> dict[str, list[int]]:
    path = Path(hf_hub_download(_VOICE[0], f"{_VOICE[1]}.json"))
    return json.loads(path.read_text(encoding="utf-8"))["phoneme_id_map"]


def sentence(words: int) -> Feed:
    """So many words of the passage, between Piper's marks for a start and an end, with its padding
    after each phoneme."""
    passage = _PASSAGE.split()
    start = np.random.default_rng(words).integers(len(passage))
    text = " ".join(passage[(start + at) % len(passage)] for at in range(words)).rstrip(",.")
    ids = [id for each in "_".join(f"^{text}.$") for id in _phoneme_ids()[each]]
    return {
        "input": np.array([ids]),
        "input_lengths": np.array([len(ids)]),
        "scales": np.array([0, 1, 0], np.float32),
    }


def run(bench: Bench) -> None:
    bench.uses("onnxruntime")
    feeds = map(sentence, np.random.default_rng(0).permutation(_WORD_COUNTS))
    sentences = list({each["input"].size: each for each in feeds}.values())
    if bench.wants(workload := f"Piper, {len(sentences)} sentences of new lengths"):
        _compare(bench, workload, sentences)


def _compare(bench: Bench, workload: str, sentences: Sequence[Feed]) -> None:
    """A length is new only once, so each block has a new server and a new session."""

    def timed(speak: Callable[[Feed], np.ndarray], times: list[float]) -> list[np.ndarray]:
        for words in _FIRST_WORD_COUNTS:
            speak(sentence(words))
        sounds: list[np.ndarray] = []
        times.append(seconds(lambda: sounds.extend(map(speak, sentences))))
        return sounds

    our_times, their_times = times = [], []
    for _ in range(bench.blocks):
        with bench.server("speech") as (url, _), opyard.connect(url) as yard:
            model = yard.load_onnx(piper_path(), "bench.piper")
            ours = timed(lambda feed, model=model: model(**feed), our_times)
        session = onnx_peer.session(piper_path(), bench.meter.threads)
        theirs = timed(lambda feed, session=session: session.run(None, feed)[0], their_times)
    for pair in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(*pair, rtol=0, atol=TOLERANCE, strict=True)
    timings = (Timing.of(each, each[0]) for each in times)
    bench.comparisons.append(Comparison(workload, "ONNX Runtime", *timings, speed_at_least(0.8)))
