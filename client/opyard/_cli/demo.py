"""`opyard demo`: a short tour on a private server."""

import statistics
import textwrap
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from opyard._client.local import local
from opyard._core.spec import Spec

_SHAPE = (4096, 1024)
_REPEATS = 15


def gated_norm(gate: Any, up: Any) -> Any:
    h = gate / (1 + np.exp(-gate)) * up
    return h / np.sqrt((h * h).mean(axis=-1, keepdims=True) + 1e-6)


def demo() -> None:
    """Start a private server, and take a short tour of it."""
    with local() as yard:
        names = list(yard.ops)
        print(f"A private server is on {yard.url}, with {len(names)} ops:")
        print(textwrap.fill(" ".join(names), 96, initial_indent="  ", subsequent_indent="  "))

        for shape in ((16,), _SHAPE):
            spec = Spec(shape, "float32")
            print(f"\nHow add would run on {spec}:")
            print(textwrap.indent(str(yard.explain("add", spec, spec)), "  "))

        gate, up = np.random.default_rng(0).standard_normal((2, *_SHAPE), dtype=np.float32)
        resident = yard.put(gate), yard.put(up)
        fused = yard.using(wait=True).jit(gated_norm)
        print("\nA NumPy function (SwiGLU, then an RMS norm) under yard.jit:")
        for step in fused.explain(*resident).steps:
            print(f"  {step}")

        result, expected = fused(*resident).numpy(), gated_norm(gate, up)
        np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-5)
        print(f"\nIt matches NumPy: the largest difference is {abs(result - expected).max():.1e}.")
        theirs = _milliseconds(lambda: gated_norm(gate, up))
        ours = _milliseconds(lambda: fused(*resident))
        print(f"  NumPy  {theirs:7.2f} ms")
        print(f"  opyard {ours:7.2f} ms, round trip included ({theirs / ours:.1f} times the speed)")


def _milliseconds(call: Callable[[], object]) -> float:
    times = []
    for _ in range(_REPEATS):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3
