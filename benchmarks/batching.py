"""MiniLM from many connections at once, with batching and without."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

import opyard
from benchmarks.method import Bench, Peer, speed_at_least
from examples.embed_text import encode, load_weights

CONNECTIONS, LENGTH = 32, 16
_CALLS_EACH = 8  # in a row, so that most of a round is neither its start nor its end

Encoder = Callable[[np.ndarray, np.ndarray], np.ndarray]


def _check(ours: np.ndarray, theirs: np.ndarray) -> None:
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5)


def _round(threads: ThreadPoolExecutor, encoder: Encoder, ids: np.ndarray) -> np.ndarray:
    """Each thread has a connection, and makes its next call as soon as it has an answer."""

    def calls(own: np.ndarray) -> list[np.ndarray]:
        return [encoder(each, np.ones_like(each)) for each in own]

    return np.array(list(threads.map(calls, ids)))


def run(bench: Bench) -> None:
    ids = np.random.default_rng(0).integers(1000, 30000, (CONNECTIONS, _CALLS_EACH, 1, LENGTH))
    first = ids[0, 0], np.ones_like(ids[0, 0])
    with (
        bench.server("encoder") as (url, _),
        opyard.connect(url) as yard,
        ThreadPoolExecutor(CONNECTIONS) as threads,
    ):
        model = partial(encode, {name: yard.put(array) for name, array in load_weights().items()})
        batched, unbatched = (yard.using(batch=batch).jit(model) for batch in (True, False))
        bench.compare(
            f"MiniLM, 1 × {LENGTH} tokens, a lone call",
            partial(batched, *first),
            Peer("batch=False", partial(unbatched, *first), speed_at_least(0.95)),
            check=_check,
        )
        bench.compare(
            f"MiniLM, {_CALLS_EACH} such calls on each of {CONNECTIONS} connections",
            partial(_round, threads, batched, ids),
            Peer("batch=False", partial(_round, threads, unbatched, ids), speed_at_least(1.5)),
            check=_check,
        )
