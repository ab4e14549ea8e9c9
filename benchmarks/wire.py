"""A remote add, NumPy in and out, beside the floor."""

from functools import partial

import numpy as np

import opyard
from benchmarks.floor import Floor
from benchmarks.method import Bench, child

SIZES = {"16 floats": (16, 3), "1 MiB a side": (2**18, 1.5), "64 MiB a side": (2**24, 1.5)}
"""Elements, and the most that our time may be as a multiple of the floor's."""


def run(bench: Bench) -> None:
    with (
        bench.server() as (url, _),
        opyard.connect(url, transport="stream") as yard,
        child("-m", "benchmarks.floor") as (port, _),
    ):
        floor = Floor(int(port))
        for label, (size, most) in SIZES.items():
            a, b = np.random.default_rng(0).standard_normal((2, size), dtype=np.float32)
            bench.compare(
                f"add, {label}",
                "a bare socket",
                partial(yard.ops.add, a, b),
                partial(floor.add, a, b),
                check=np.testing.assert_array_equal,
                least_speedup=1 / most,
            )
