"""Every op beside its namesake, on resident arrays, with the round trip. The worst come first.

There are thousands of calls, so each side is timed a few times in a row, and not in blocks.
"""

import itertools
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import opyard
from benchmarks.method import Bench, Call, Comparison, Timing, seconds, speed_at_least
from benchmarks.namesakes import NOT_TIMED, namesake_of
from benchmarks.op_calls import Given, OpCall, calls_of, dtypes_of
from opyard_service.ops import BUILTINS
from opyard_service.registry.op import Op

SMALL, LARGE = 64, 2000
LEAST_SPEED = 0.9
LONG_SECONDS = 0.005
"""A call that takes the peer this long must have that speed. The round trip decides the others."""

_ENOUGH_SECONDS = 0.2
_SPINNING_SECONDS = 0.1  # of the idle threads of BLAS and PyTorch
_NOT_COMPARED = ("random_", "eig", "svd", "qr", "argsort")  # the library may choose their values


def timed_ops() -> list[Op]:
    ops = (each for each in BUILTINS if isinstance(each, Op) and not each.internal)
    return [op for op in ops if op.name not in NOT_TIMED]


def run(bench: Bench) -> None:
    has_torch = bench.has("torch", "The neural ops")
    rows: list[Comparison] = []
    with bench.server() as (url, _), opyard.connect(url) as yard:
        for op in timed_ops():
            if has_torch or namesake_of(op.name).library != "PyTorch":
                for side in (SMALL, LARGE):
                    rows += comparisons(bench, yard.using(wait=True), op, side)
    bench.comparisons += sorted(rows, key=lambda row: (row.target is None, row.speedup))


def comparisons(bench: Bench, yard: opyard.Client, op: Op, side: int) -> Iterator[Comparison]:
    library, function = namesake_of(op.name)
    # With no resident input, `yard.ops` would download the result.
    remote = yard.ops[op.name] if op.schema.inputs else getattr(yard.xp, op.name)
    for each, dtype in itertools.product(calls_of(op, side), dtypes_of(op)):
        has_axes = any(isinstance(x, Given) and len(x.shape) > 1 for x in each.args)
        for is_transposed in (False, True)[: 1 + has_axes]:
            name = f"{op.name}({_shown(each)}), {dtype}" + ", transposed" * is_transposed
            if not bench.wants(name):
                continue
            local = _arrays(each.args, np.dtype(dtype), is_transposed)
            resident = _mapped(partial(_put, yard), local, np.ndarray)
            try:
                ours, found = _timed(partial(remote, *resident, **each.kwargs), bench)
                with np.errstate(all="ignore"):
                    theirs, expected = _timed(partial(function, *local, **each.kwargs), bench)
                _check(op, found, expected)
            except (AssertionError, opyard.Error) as error:
                bench.failures.append(f"{name}: {' '.join(str(error).split())[:300]}")
                continue
            is_long = theirs.median >= LONG_SECONDS
            time.sleep(_SPINNING_SECONDS * (is_long and bool(op.blas_work or library == "PyTorch")))
            row = Comparison(
                name, library, ours, theirs, speed_at_least(LEAST_SPEED) if is_long else None
            )
            print(f"{name}: {row.speedup:.2f} of {1e3 * theirs.median:.3g} ms", file=sys.stderr)
            yield row


def _mapped(function: Callable[[Any], Any], args: Any, kind: type) -> Any:
    if isinstance(args, kind):
        return function(args)
    is_nested = type(args) in (list, tuple)
    return type(args)(_mapped(function, each, kind) for each in args) if is_nested else args


def _arrays(args: tuple[Any, ...], dtype: np.dtype, is_transposed: bool) -> list[Any]:
    """Only the first that has several axes is transposed, so that it differs from the others."""
    rng = np.random.default_rng(0)
    arrays = list(_mapped(lambda each: each.array(rng, dtype), args, Given))
    if is_transposed:
        at = next(at for at, x in enumerate(args) if isinstance(x, Given) and len(x.shape) > 1)
        arrays[at] = arrays[at].mT.copy().mT
    return arrays


def _put(yard: opyard.Client, x: np.ndarray) -> opyard.Array:
    return yard.put(x) if x.flags.c_contiguous else yard.put(x.mT).mT


def _timed(call: Call, bench: Bench) -> tuple[Timing, Any]:
    start = time.perf_counter()
    result = call()
    first, times = time.perf_counter() - start, [seconds(call)]
    while len(times) < bench.blocks and sum(times) < _ENOUGH_SECONDS:
        times.append(seconds(call))
    return Timing.of(times, first), result


def _check(op: Op, found: Any, expected: Any) -> None:
    """Loosely, since it only shows that both sides did the same work. The tests are strict."""
    ours, theirs = (
        np.asarray(x[0] if isinstance(x, tuple | list) else x) for x in (found, expected)
    )
    assert ours.shape == theirs.shape, f"The shape {ours.shape} is not {theirs.shape}."
    if not op.name.startswith(_NOT_COMPARED):
        ours, theirs = (x.ravel()[:: x.size // 4096 + 1] + 0.0 for x in (ours, theirs))
        scale = abs(theirs[np.isfinite(theirs)]).max(initial=0)
        np.testing.assert_allclose(ours, theirs, rtol=0.05, atol=1e-3 * scale + 1e-30)


def _shown(each: OpCall) -> str:
    args = _mapped(lambda x: list(x.shape), each.args, Given)
    return ", ".join([*map(str, args), *(f"{key}={value}" for key, value in each.kwargs.items())])
