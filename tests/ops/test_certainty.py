"""An op that the server calls certain succeeds on any data, so a client needn't wait for it."""

import numpy as np
import pytest

import opyard
from support.ops_values import extreme, filled, mapped, ordinary
from support.ops_ways import OF_GRAPHS, OPS
from support.servers import server_thread

pytestmark = pytest.mark.heavy


def test_no_data_fails_a_queued_call(data_dir):
    rng, queued, refused = np.random.default_rng(0), set(), set()
    with server_thread(data_dir, compiler="false") as (url, _), opyard.connect(url) as yard:

        def call(name, sample, make):
            args, kwargs = mapped(lambda x: yard.put(make(x)), sample)
            before = yard.traffic.round_trips
            try:
                yard.ops[name](*args, **kwargs)
            except opyard.InvalidCall:
                refused.add(name)
                return False
            if yard.traffic.round_trips == before:
                queued.add(name)
            yard._connection.queue.wait()
            return True

        for name in sorted(set(OPS) - set(OF_GRAPHS)):
            for dtype in sorted({"float32", "int32"} & set(OPS[name].dtypes)):
                for sample in list(OPS[name].sample_rule(np.dtype(dtype)))[:3]:
                    sample = filled(tuple(sample), ordinary)
                    if call(name, sample, np.copy):
                        call(name, sample, np.zeros_like)
                        call(name, sample, lambda x: extreme(rng, x.shape, x.dtype))
    assert {"add", "matmul", "sort", "softmax", "concat", "random_normal"} <= queued
    assert {"take", "pow", "cholesky", "inv", "require"} <= refused
