"""What it costs to run a client's C kernel in a process of its own.

The kernel does the same work as the built-in one, so the cost is the difference of their times.
"""

import statistics
import time
from functools import partial

import numpy as np

import opyard
from benchmarks.method import Bench, seconds

MOST_MICROSECONDS = 150
SIZES = {"16 floats": 16, "32 KiB a side": 2**13, "1 MiB a side": 2**18, "16 MiB a side": 2**22}
ADD = """
int kernel(const Tensor *in, const Tensor *out, const Attrs *attrs, void *scratch) {
  const float *a = in[0].data, *b = in[1].data;
  float *restrict sum = out[0].data;
  const int64_t size = out[0].size;
#pragma omp parallel for simd if(parallel: size > 1 << 18)
  for (int64_t i = 0; i < size; i++) sum[i] = a[i] + b[i];
  return 0;
}
"""

_SECONDS = 3
_BLOCK_CALLS = 20
_PAUSE_SECONDS = 0.01  # each side's idle threads spin for a while


def run(bench: Bench) -> None:
    with (
        bench.server(extra=["--allow-native-kernels"]) as (url, _),
        opyard.connect(url) as yard,
    ):
        yard.register_kernel("add", "pushed", ADD, when="dtype == 'float32'", priority="fallback")
        adds = [yard.using(kernel=name, wait=True).ops.add for name in ("pushed", "loops")]
        for label, size in SIZES.items():
            a, b = np.random.default_rng(0).standard_normal((2, size), dtype=np.float32)
            resident = yard.put(a), yard.put(b)
            calls = [partial(add, *resident) for add in adds]
            for call in calls:
                np.testing.assert_array_equal(call().numpy(), a + b)
            pushed, built_in = _medians(calls)
            bench.record(f"add, {label}, resident, by the built-in kernel", built_in, "µs")
            bench.record("more by a client's C kernel", pushed - built_in, "µs", MOST_MICROSECONDS)
        yard.remove_kernel("add", "pushed")


def _medians(calls: list) -> list[float]:
    """In microseconds. The blocks are short, since a slow drift would swamp the difference."""
    times, end = [[] for _ in calls], time.perf_counter() + _SECONDS
    while time.perf_counter() < end:
        for side, call in zip(times, calls, strict=True):
            side += [seconds(call) for _ in range(_BLOCK_CALLS)]
            time.sleep(_PAUSE_SECONDS)
    return [1e6 * statistics.median(side) for side in times]
