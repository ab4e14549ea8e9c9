"""What ten times the nodes, tensors or ops cost, in time and in the server's memory."""

import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import opyard
from benchmarks.method import Bench, megabytes

FACTOR, MOST = 10, 12
_ROUNDS = 3
_WARM_UP = 20
_BALLAST = 3000
"""Tensors that fill the heap that a server's start left free, which would hide a megabyte or more
of a small run's growth."""
_NODES_IN_A_LAYER = 4

Work = Callable[[opyard.Client, int], Any]
"""Makes that many things on a server, and gives whatever keeps them there."""


def _nodes(yard: opyard.Client, count: int) -> Any:
    """Trace, upload, plan and run a graph, whose kernels are warm."""

    def network(x: Any, w: Any) -> Any:
        for each in [w] * (count // _NODES_IN_A_LAYER):  # which is unrolled, unlike a range
            x = x + np.tanh(x @ each) / 64
        return x

    x, w = np.random.default_rng(0).standard_normal((2, 8, 8))
    function = yard.jit(network)
    np.testing.assert_allclose(function(x, np.abs(w)), network(x, np.abs(w)), rtol=1e-6)
    return function


def _tensors(yard: opyard.Client, count: int) -> Any:
    """They are small, so that what the server keeps about each is a good part of the cost."""
    arrays = [yard.put(np.full(256, number, np.float32)) for number in range(count)]
    np.testing.assert_array_equal((arrays[1] + arrays[-1]).numpy(), count)
    return arrays


def _ops(yard: opyard.Client, count: int) -> Any:
    names = [f"bench.shift_{number}_of_{count}" for number in range(count)]
    for number, name in enumerate(names):
        yard.register_op(name, _shift(number))
    np.testing.assert_array_equal(yard.ops[names[-1]](np.ones(4)), count + 1)


def _shift(amount: int) -> Callable[[Any], Any]:
    return lambda x: 2 * x + amount


WORKS: dict[str, tuple[Work, int]] = {
    "nodes in a graph's first call": (_nodes, 2000),
    "resident tensors": (_tensors, 2000),
    "registered ops": (_ops, 200),
}


def run(bench: Bench) -> None:
    for label, (work, usual) in WORKS.items():
        if not bench.wants(label):
            continue
        rounds = [[_cost(bench, work, n) for n in (usual, FACTOR * usual)] for _ in range(_ROUNDS)]
        small, large = np.median(rounds, axis=0)
        units = {"time": "s", "memory": "MB"}
        for (what, unit), many, few in zip(units.items(), large, small, strict=True):
            name = f"{FACTOR * usual:,} {label} over {usual:,}: {what}"
            bench.record(f"{name}, {many:.3g} over {few:.3g} {unit}", many / few, "×", most=MOST)


def _cost(bench: Bench, work: Work, count: int) -> tuple[float, float]:
    """The seconds and the megabytes that it takes on a new server, with an empty store."""
    folder = tempfile.mkdtemp(dir=bench.data_dir)
    with bench.server(folder) as (url, pid), opyard.connect(url) as yard:
        kept = [work(yard, _WARM_UP), _tensors(yard, _BALLAST)]
        before, start = megabytes(pid), time.perf_counter()
        kept.append(work(yard, count))
        return time.perf_counter() - start, megabytes(pid) - before
