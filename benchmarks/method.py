"""Timing two things fairly: in one run, in alternating blocks, with a pause between."""

import contextlib
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.peak import PeakMeter

_BLOCKS = 7
_BLOCK_SECONDS = 0.4
_LEAST_CALLS = 3
_PAUSE_SECONDS = 0.25  # idle thread pools spin for a while
_TRIES = 4

Clock = Callable[[Callable[[], Any]], float]
"""Makes a call, and gives its seconds."""


class Timing(NamedTuple):
    """In seconds. The spread runs from the first quartile to the third."""

    median: float
    low: float
    high: float
    first: float


class Comparison(NamedTuple):
    workload: str
    peer: str
    ours: Timing
    theirs: Timing
    least_speedup: float
    """The target: the peer's time over ours."""

    @property
    def speedup(self) -> float:
        return self.theirs.median / self.ours.median

    @property
    def met(self) -> bool:
        return self.speedup >= self.least_speedup


class Figure(NamedTuple):
    """A measurement with no peer."""

    name: str
    value: float
    unit: str
    most: float | None = None

    @property
    def met(self) -> bool:
        return self.most is None or self.value <= self.most


def seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


@dataclass
class Bench:
    data_dir: Path
    meter: PeakMeter
    comparisons: list[Comparison] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)
    not_run: list[str] = field(default_factory=list)
    gpu: str | None = None
    """The card and its software, once there are figures from one."""
    repeated_blocks: int = 0
    contended_blocks: int = 0

    def compare(
        self,
        workload: str,
        peer: str,
        ours: Callable[[], Any],
        theirs: Callable[[], Any],
        *,
        check: Callable[[Any, Any], None],
        least_speedup: float,
        clocks: tuple[Clock, Clock] = (seconds, seconds),
        needs_cores: bool = True,
    ) -> Comparison:
        print(f"{workload}, beside {peer}", file=sys.stderr)
        firsts = [seconds(ours), seconds(theirs)]
        check(ours(), theirs())
        times: tuple[list[float], list[float]] = [], []
        for _ in range(_BLOCKS):
            for side, clock, call in zip(times, clocks, (ours, theirs), strict=True):
                side += self._block(partial(clock, call), needs_cores)
        timings = []
        for side, first in zip(times, firsts, strict=True):
            low, median, high = statistics.quantiles(side, n=4)
            timings.append(Timing(median, low, high, first))
        self.comparisons.append(Comparison(workload, peer, *timings, least_speedup))
        return self.comparisons[-1]

    def _block(self, timed: Callable[[], float], needs_cores: bool) -> list[float]:
        """A block is run again if, just after it, the machine does not give us all its cores."""
        for _ in range(_TRIES):
            times, end = [], time.perf_counter() + _BLOCK_SECONDS
            while len(times) < _LEAST_CALLS or time.perf_counter() < end:
                times.append(timed())
            time.sleep(_PAUSE_SECONDS)
            if not needs_cores or self.meter.has_every_core():
                return times
            self.repeated_blocks += 1
        self.contended_blocks += 1
        return times

    def record(self, name: str, value: float, unit: str, most: float | None = None) -> None:
        self.figures.append(Figure(name, value, unit, most))

    @contextlib.contextmanager
    def server(
        self, cache: str = "shared", device: str = "cpu", extra: Sequence[str] = ()
    ) -> Iterator[tuple[str, int]]:
        """A real server on loopback. Gives its URL and its process id."""
        flags = ["--host", "127.0.0.1", "--port", "0", "--threads", str(self.meter.threads)]
        flags += ["--data-dir", str(self.data_dir / cache), "--device", device, "--exit-with-stdin"]
        with child("-m", "opyard_service", "serve", *flags, *extra) as (line, pid):
            yield line.split()[-1], pid


@contextlib.contextmanager
def child(*arguments: str) -> Iterator[tuple[str, int]]:
    """Run Python until the block ends. Gives its first line of output and its process id."""
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, *arguments], stdin=pipe, stdout=pipe) as process:
        try:
            yield process.stdout.readline().decode(), process.pid
        finally:
            process.terminate()
