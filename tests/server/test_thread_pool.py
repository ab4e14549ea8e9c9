"""Native steps give the same bits however many threads share them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opyard
from support.servers import server_thread

pytestmark = [pytest.mark.heavy, pytest.mark.cpu]


def layer(x, w):
    h = np.tanh(x @ w)
    weights = np.exp(h - h.max(axis=-1, keepdims=True))
    return h, weights / weights.sum(axis=-1, keepdims=True), x.T * 2 + 1


def test_one_two_and_five_threads_agree(data_dir):
    """No length is a multiple of the threads, so their shares are uneven."""
    rng, results = np.random.default_rng(0), []
    x, w = (rng.standard_normal(shape, np.float32) / 8 for shape in ((1031, 259), (259, 523)))
    for threads in (1, 2, 5):
        with server_thread(data_dir, threads=threads) as (url, _), opyard.connect(url) as yard:
            function, resident = yard.jit(layer), (yard.put(x), yard.put(w))
            for _ in range(3):  # before the reply, and behind it
                results += [function(x, w), [each.numpy() for each in function(*resident)]]
    for actual, expected in zip(results[0], layer(x.astype(float), w.astype(float)), strict=True):
        assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)
    for result in results:
        for actual, first in zip(result, results[0], strict=True):
            assert_array_equal(actual, first)
