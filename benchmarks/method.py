"""Timing things fairly: in one run, in alternating blocks, with a pause between."""

import contextlib
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from benchmarks.peak import PeakMeter

BLOCKS = 7
_BLOCK_SECONDS = 0.3
_GPU_BLOCK_SECONDS = 0.05
_PAUSE_SECONDS = 0.25  # idle thread pools spin for a while
_TRIES = 4
_TRIAL_CALLS = 5

Call = Callable[[], Any]
Clock = Callable[[Call], float]
"""Makes a call, and gives its seconds."""


def normal(*shape: int) -> np.ndarray:
    """The same float32 values in every run."""
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def seconds(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def fastest(forms: Iterable[Call]) -> Call:
    """Of several ways for a peer to do the same work, the one that suits this machine best."""

    def trial(form: Call) -> float:
        time.sleep(_PAUSE_SECONDS)
        return statistics.median(seconds(form) for _ in range(_TRIAL_CALLS))

    return min(forms, key=trial)


class Target(NamedTuple):
    """The least that our speed may be, as a multiple of a peer's."""

    speedup: float
    is_of_time: bool = False
    """Beside a floor, the question is how much slower we are."""


def speed_at_least(multiple: float) -> Target:
    return Target(multiple)


def time_at_most(multiple: float) -> Target:
    return Target(1 / multiple, is_of_time=True)


class Peer(NamedTuple):
    name: str
    call: Call
    target: Target | None
    clock: Clock = seconds


class Timing(NamedTuple):
    """In seconds. The spread runs from the first quartile to the third."""

    median: float
    low: float
    high: float
    first: float

    @classmethod
    def of(cls, times: Sequence[float], first: float) -> "Timing":
        if len(times) == 1:
            return cls(times[0], times[0], times[0], first)
        low, median, high = statistics.quantiles(times, n=4, method="inclusive")
        return cls(median, low, high, first)


class Comparison(NamedTuple):
    workload: str
    peer: str
    ours: Timing
    theirs: Timing
    target: Target | None

    @property
    def speedup(self) -> float:
        return self.theirs.median / self.ours.median

    @property
    def met(self) -> bool:
        return self.target is None or self.speedup >= self.target.speedup


class Figure(NamedTuple):
    """A measurement with no peer."""

    name: str
    value: float
    unit: str
    most: float | None = None
    least: float | None = None

    @property
    def target(self) -> str:
        bounds = (("≥", self.least), ("≤", self.most))
        return ", ".join(f"{sign} {bound:g}" for sign, bound in bounds if bound is not None)

    @property
    def met(self) -> bool:
        is_under = self.least is not None and self.value < self.least
        return not is_under and (self.most is None or self.value <= self.most)


@dataclass
class Bench:
    data_dir: Path
    meter: PeakMeter
    blocks: int = BLOCKS
    keyword: str = ""
    """Only the workloads whose names hold it are compared."""
    without: Collection[str] = ()
    """Peers' packages to treat as not installed."""
    exporter: str = "dynamo"

    comparisons: list[Comparison] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)
    tables: list[str] = field(default_factory=list)
    """Those that a suite has laid out itself."""
    versions: dict[str, str] = field(default_factory=dict)
    not_run: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    gpu: str | None = None
    """The card and its software, once there are figures from one."""
    repeated_blocks: int = 0
    contended_blocks: int = 0

    def wants(self, workload: str) -> bool:
        return self.keyword.lower() in workload.lower()

    def uses(self, *packages: str) -> None:
        """Name these in the report, with their versions."""
        self.versions.update((package, metadata.version(package)) for package in packages)

    def has(self, package: str, purpose: str, folder: Path | None = None) -> bool:
        """Whether a peer is installed, here or in a folder of its own. The report tells which."""
        path = [str(folder)] if folder else sys.path
        found = next(iter(metadata.distributions(name=package, path=path)), None)
        if found is None or package in self.without:
            reason = "was left out" if found else "is not installed; `make bench-peers` gets it"
            self.not_run.append(f"{purpose}: {package} {reason}.")
            return False
        self.versions[package] = found.version
        return True

    def compare(
        self,
        workload: str,
        ours: Call,
        *peers: Peer,
        check: Callable[[Any, Any], None],
        clock: Clock = seconds,
        needs_cores: bool = True,
        most_blocks: int = sys.maxsize,
    ) -> None:
        """`check` is given our result and each peer's, before anything is timed."""
        if not self.wants(workload):
            return
        sides = [Peer("opyard", ours, None, clock), *peers]
        firsts = [seconds(side.call) for side in sides]
        try:
            for peer in peers:
                check(ours(), peer.call())
        except AssertionError as error:
            self.failures.append(f"{workload}: {' '.join(str(error).split())[:300]}")
            return
        times: list[list[float]] = [[] for _ in sides]
        time.sleep(_PAUSE_SECONDS * needs_cores)
        for _ in range(min(self.blocks, most_blocks)):
            for own, side in zip(times, sides, strict=True):
                own += self._block(partial(side.clock, side.call), needs_cores)
        our_timing, *timings = map(Timing.of, times, firsts)
        for peer, theirs in zip(peers, timings, strict=True):
            self.comparisons.append(
                Comparison(workload, peer.name, our_timing, theirs, peer.target)
            )
            medians = f"{1e3 * our_timing.median:.4g} ms, and {1e3 * theirs.median:.4g}"
            print(f"{workload}: {medians} for {peer.name}", file=sys.stderr)

    def _block(self, timed: Callable[[], float], needs_cores: bool) -> list[float]:
        """A block is run again if, just after it, the machine does not give us all its cores."""
        for _ in range(_TRIES):
            times = []
            end = time.perf_counter() + (_BLOCK_SECONDS if needs_cores else _GPU_BLOCK_SECONDS)
            while time.perf_counter() < end:
                times.append(timed())
            if not needs_cores:
                return times
            time.sleep(_PAUSE_SECONDS)
            if self.meter.has_every_core():
                return times
            self.repeated_blocks += 1
        self.contended_blocks += 1
        return times

    def record(
        self,
        name: str,
        value: float,
        unit: str,
        most: float | None = None,
        least: float | None = None,
    ) -> None:
        self.figures.append(Figure(name, value, unit, most, least))

    @contextlib.contextmanager
    def server(
        self, cache: str = "shared", device: str = "cpu", extra: Sequence[str] = ()
    ) -> Iterator[tuple[str, int]]:
        """A real server on loopback. Gives its URL and its process id."""
        flags = ["--host", "127.0.0.1", "--port", "0", "--threads", str(self.meter.threads)]
        flags += ["--data-dir", str(self.data_dir / cache), "--device", device, "--exit-with-stdin"]
        with child("-m", "opyard_service", "serve", *flags, *extra) as (line, pid):
            yield line.split()[-1], pid


def megabytes(pid: int) -> float:
    """The memory that a process has resident."""
    return psutil.Process(pid).memory_info().rss / 1e6


@contextlib.contextmanager
def child(*arguments: str) -> Iterator[tuple[str, int]]:
    """Run Python until the block ends. Gives its first line of output and its process id."""
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, *arguments], stdin=pipe, stdout=pipe) as process:
        try:
            yield process.stdout.readline().decode(), process.pid
        finally:
            process.terminate()
