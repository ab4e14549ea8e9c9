"""Small writes to a large resident array, beside the same writes to a small one."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

import opyard
from benchmarks.method import Bench, Call, Peer, normal, time_at_most

_WIDTH = 1024
_SMALL_ROWS, _LARGE_ROWS = 32, 65536
"""Which make 128 KiB and 256 MiB."""
_PLACES = range(2, _SMALL_ROWS - 1)
_ROW = normal(_WIDTH)
_MOST = time_at_most(1.5)


def _set_row(x: Any, row: Any, i: int) -> None:
    x[i] = row


def _add_to_row(x: Any, row: Any, i: int) -> None:
    x[i] += row


def _append(x: Any, row: Any, i: int) -> Any:
    x[i] = row
    return x[: i + 1].max(axis=0)


def _set_rows(x: Any, row: Any, i: int) -> None:
    x[[i, 0]] = row


def run(bench: Bench) -> None:
    with bench.server() as (url, _), opyard.connect(url) as yard:
        for name, write, ours in (
            ("setting one row of 256 MiB", _set_row, _set_row),
            ("setting one row of 256 MiB, under jit", _set_row, yard.jit(_set_row)),
            ("adding to one row of 256 MiB", _add_to_row, _add_to_row),
            ("setting two listed rows of 256 MiB", _set_rows, _set_rows),
            ("appending to a cache of 256 MiB, and reading it", _append, yard.jit(_append)),
        ):
            if bench.wants(name):
                large, small = (_checked(yard, n, write, ours) for n in (_LARGE_ROWS, _SMALL_ROWS))
                peer = Peer("one row of 128 KiB" if write is _set_row else "128 KiB", small, _MOST)
                bench.compare(name, large, peer, check=np.testing.assert_array_equal)


def _checked(
    yard: opyard.Client, rows: int, write: Callable[..., Any], ours: Callable[..., Any]
) -> Call:
    """Each call writes at another place than the one before."""
    x, expected = yard.xp.zeros((rows, _WIDTH), dtype=np.float32), np.zeros((_SMALL_ROWS, _WIDTH))
    for i in _PLACES:
        ours(x, _ROW, i), write(expected, _ROW, i)
    np.testing.assert_array_equal(x[:_SMALL_ROWS], expected)
    places = itertools.cycle(_PLACES)

    def call() -> Any:
        result = ours(x, _ROW, next(places))
        x.wait()  # for an eager write, which is queued
        return result

    return call
