"""What batching costs a call that has no other to merge with."""

from functools import partial

import numpy as np

import opyard
from benchmarks.encoder import tokens
from benchmarks.method import Bench, Peer, speed_at_least
from examples.embed_text import encode, load_weights

LENGTH = 16


def _check(ours: np.ndarray, theirs: np.ndarray) -> None:
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5)


def run(bench: Bench) -> None:
    with bench.server("encoder") as (url, _), opyard.connect(url) as yard:
        model = partial(encode, {name: yard.put(array) for name, array in load_weights().items()})
        batched, unbatched = (yard.using(batch=batch).jit(model) for batch in (True, False))
        bench.compare(
            f"MiniLM, 1 × {LENGTH} tokens, a lone call",
            partial(batched, *tokens(1, LENGTH)),
            Peer("batch=False", partial(unbatched, *tokens(1, LENGTH)), speed_at_least(0.95)),
            check=_check,
        )
