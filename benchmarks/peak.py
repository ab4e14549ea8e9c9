"""The machine's multiply-add rate on one thread and on all, which shows when a core is taken."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from opyard_service.devices.compiling.cache import DiskCache
from opyard_service.devices.cpu.toolchain import Toolchain
from opyard_service.devices.queue.call_context import CallContext

_CHAINS = 12  # enough independent sums to fill the multiply-add pipelines
_STEPS = 4_000_000
_SOURCE = """
#pragma GCC optimize("fp-contract=fast")
typedef float vector __attribute__((vector_size(%d)));
float spin(long steps, float scale) {
  vector sums[%d], total = {0};
  for (int i = 0; i < sizeof sums / sizeof *sums; i++) sums[i] = total + scale + (float)i;
  while (steps--)
    for (int i = 0; i < sizeof sums / sizeof *sums; i++) sums[i] = sums[i] * scale + scale;
  for (int i = 0; i < sizeof sums / sizeof *sums; i++) total += sums[i];
  return total[0];
}
"""


class Peak(NamedTuple):
    """In GFLOP/s."""

    one: float
    all: float


class PeakMeter:
    def __init__(self, cache: Path, threads: int) -> None:
        toolchain = Toolchain("cc", DiskCache(cache), jobs=1)
        source = _SOURCE % (toolchain.registers.nbytes, _CHAINS)
        self._spin = toolchain.load([source], CallContext())[source].spin
        self._spin.argtypes = (ctypes.c_long, ctypes.c_float)
        self._flops = 2 * _STEPS * _CHAINS * toolchain.registers.nbytes // 4
        self._pool = ThreadPoolExecutor(threads)
        self.threads = threads
        self.compiler = toolchain.description
        self.readings: list[Peak] = []

    def measure(self) -> Peak:
        self.readings.append(Peak(self._rate(1), self._rate(self.threads)))
        return self.readings[-1]

    def has_every_core(self) -> bool:
        peak = self.measure()
        return peak.all >= 0.9 * self.threads * peak.one

    def _rate(self, threads: int) -> float:
        start = time.perf_counter()
        list(self._pool.map(self._spin, [_STEPS] * threads, [0.5] * threads))
        return threads * self._flops / (time.perf_counter() - start) / 1e9
