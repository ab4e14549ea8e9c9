"""One symbolic trace on sharded arrays of many lengths."""

import numpy as np
import pytest

import opyard
from support.traces import Traces

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize("sbp", ["S(0)", "B"])
def test_a_trace_serves_sharded_arrays_of_any_length(yard, sbp):
    traces = Traces()

    def function(x, n):
        return x[:, :n].sum(axis=0) / x.shape[0] * n

    jitted = yard.using(fuse=False).jit(lambda x, n: traces.note() or function(x, n))
    for rows, n in ((6, 2), (8, 3), (13, 4), (7, 5)):
        x = np.random.default_rng(rows).standard_normal((rows, 6))
        found = jitted(yard.using(device="cluster", sbp=sbp).put(x), n)
        np.testing.assert_allclose(found, function(x, n))
    assert len(traces) == 2


def test_per_shard_sees_the_lengths_of_each_call(yard):
    scaled = yard.using(fuse=False).jit(opyard.per_shard(lambda x: x * x.shape[0]))
    for rows, counts in ((6, [2, 2, 2]), (7, [3, 2, 2]), (11, [4, 4, 3]), (12, [4, 4, 4])):
        x = yard.using(device="cluster", sbp="S(0)").put(np.ones(rows))
        np.testing.assert_array_equal(scaled(x), np.repeat(counts, counts))
