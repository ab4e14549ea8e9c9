"""The largest tensors, and the server's own memory."""

import numpy as np
import psutil
import pytest

import opyard
from support.servers import ServerProcess

pytestmark = pytest.mark.heavy

PIECE = 2**24


@pytest.mark.parametrize("transport", ["stream", "http"])
@pytest.mark.parametrize("nbytes", [2**31, 2**32 + 2**20], ids=["2GiB", "over-4GiB"])
def test_a_huge_tensor_travels_whole_and_right(data_dir, transport, nbytes):
    count = nbytes // 4
    with (
        ServerProcess(data_dir, "--memory-limit", "8GiB") as server,
        opyard.connect(server.url, transport=transport) as yard,
    ):
        # As bytes, so that the length of the axis also passes 31 and 32 bits.
        x = yard.put(np.arange(count, dtype="uint32").view("uint8"))
        assert x[-4:].numpy().view("uint32") == count - 1
        back = x.numpy()
    assert back.shape == (nbytes,)
    for start in range(0, count, PIECE):
        expected = np.arange(start, min(start + PIECE, count), dtype="uint32")
        assert np.array_equal(back.view("uint32")[start : start + PIECE], expected)


def test_an_idle_server_is_small(data_dir):
    with ServerProcess(data_dir) as server, opyard.connect(server.url):
        assert psutil.Process(server.process.pid).memory_info().rss < 150e6


def test_memory_is_flat_over_a_hundred_thousand_calls(data_dir):
    x = np.ones(256, "float32")
    with ServerProcess(data_dir) as server, opyard.connect(server.url) as yard:
        fused, w = yard.jit(lambda x, scale: x * scale + 1), yard.put(x)

        def memory_after(calls):
            for step in range(calls // 10):
                for _ in range(6):
                    yard.ops.add(x, x)
                fused(x, step / 2)
                yard.ops.add(w, x).numpy()
                with pytest.raises(opyard.InvalidCall):
                    yard.ops.add(x, x[:2])
            return psutil.Process(server.process.pid).memory_info().rss

        # The warm-up fills the bounded caches.
        before = memory_after(30_000)
        assert memory_after(100_000) - before < 2e6
