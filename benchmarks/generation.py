"""The language model of examples/, beside PyTorch in this process, and reading its weights."""

import dataclasses
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import opyard
from benchmarks.method import Bench, Call, Peer, fastest, seconds, speed_at_least
from examples import generate_text

TOKENS = 1000

_QUESTION = "Tell me a long story about a lighthouse keeper."
_CHECKED_TOKENS = 64  # further on, two tokens may be as likely as rounding can tell
_TORCH_DTYPES, _TRIAL_TOKENS = ("float32", "bfloat16"), 16
_MOST_BLOCKS = 3  # each of which takes PyTorch a quarter of a minute


def run(bench: Bench) -> None:
    if not bench.wants(workload := f"SmolLM2-135M, {TOKENS:,} tokens"):
        return
    config, weights = generate_text.load_weights()
    text = generate_text.CHAT.format(_QUESTION)
    prompt = np.array(generate_text.load_tokenizer().encode(text).ids, np.int64)
    generation, threads = Generation(config, weights, prompt), bench.meter.threads
    with bench.server() as (url, _), opyard.connect(url) as yard, ThreadPoolExecutor() as pool:
        read, target = _reading(weights, pool, threads), speed_at_least(0.8)
        peers = [Peer("reading the weights", read, target, lambda call: TOKENS * seconds(call))]
        if bench.has("torch", "PyTorch, for generating text"):
            import torch

            torch.set_num_threads(threads)
            peers.append(Peer("PyTorch eager", generation.in_torch("cpu"), speed_at_least(2)))
        generation.compare(bench, workload, yard, peers)


def _reading(weights: Mapping[str, np.ndarray], pool: ThreadPoolExecutor, threads: int) -> Call:
    """Each thread reads its share of as many bytes, by NumPy's vector loops."""
    floats = np.ones(sum(each.nbytes for each in weights.values()) // 4, np.float32)
    return lambda: list(pool.map(np.max, np.array_split(floats, threads)))


class Generation(NamedTuple):
    """No token stops it."""

    config: Mapping[str, Any]
    weights: Mapping[str, np.ndarray]
    prompt: np.ndarray

    def in_torch(self, device: str) -> Call:
        """In the faster of the two dtypes."""
        from benchmarks.torch_llama import TorchLlama

        models = (TorchLlama(self.config, self.weights, device, dtype) for dtype in _TORCH_DTYPES)
        trial = fastest(partial(x.generate, self.prompt, count=_TRIAL_TOKENS) for x in models)
        return partial(trial, count=TOKENS)

    def compare(self, bench: Bench, workload: str, yard: opyard.Client, peers: list[Peer]) -> None:
        """In one call, beside the peers and beside a call for each token."""
        config = {**self.config, "eos_token_id": -1}
        wide = {name: array.astype(np.float32) for name, array in self.weights.items()}
        expected = generate_text.Llama(config, wide).generate(self.prompt, _CHECKED_TOKENS)
        model = generate_text.put_model(yard, config, self.weights)
        streamer = generate_text.Streamer(yard, model)

        def check(tokens: Sequence[int], _: Any = None) -> None:
            assert len(tokens) == TOKENS
            np.testing.assert_array_equal(tokens[:_CHECKED_TOKENS], expected)

        def streamed() -> None:
            check(list(streamer.generate(self.prompt, TOKENS)))

        dataclasses.replace(bench, blocks=min(bench.blocks, _MOST_BLOCKS)).compare(
            workload,
            partial(yard.jit(model.generate, out="numpy"), self.prompt, TOKENS),
            *peers,
            Peer("a call for each token", streamed, None),
            check=check,
        )
