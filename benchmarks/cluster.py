"""Two one-thread Dask workers: beside one of them, beside dask.array, and past their memory."""

from functools import partial
from pathlib import Path
from typing import Any

import dask.array
import distributed
import httpx
import numpy as np

import opyard
from benchmarks.method import Bench, Peer, fastest, normal, seconds, speed_at_least
from opyard_service.cluster.local import SETTINGS

_TWO_WORKERS = ("--cluster", "local:2", "--threads", "2")
ROWS, WIDTH, LAYERS = 8192, 1024, 4
CHAIN_SHAPE = (32768, 1024)
_CHUNK_ROWS = (1024, 4096, 16384)  # dask.array runs with the one that suits it best
WORKER_LIMIT, GRAM_SHAPE = 2**31, (2304 * 1024, 256)

_close = partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-3)


def _described(url: str) -> dict[str, Any]:
    return httpx.get(f"{url}/v1/server", trust_env=False).json()


def _network(x: Any, w: Any) -> Any:
    for _ in range(LAYERS):
        x = np.tanh(x @ w)
    return x.mean(axis=0)


def _chain(x: Any, y: Any) -> Any:
    return (x / (1 + np.exp(-x)) * y + np.sqrt(x * x + 1)).mean(axis=1)


def _scaling(bench: Bench, yard: opyard.Client) -> None:
    x, w, network = (
        normal(ROWS, WIDTH),
        normal(WIDTH, WIDTH) / 32,
        yard.jit(_network, out="numpy"),
    )

    def on(*placement: int) -> Any:
        put = partial(yard.put, placement=placement)
        return partial(network, put(x, sbp="S(0)"), put(w, sbp="B"))

    workload = f"{LAYERS} layers of {ROWS:,} × {WIDTH:,}, on two workers"
    bench.compare(workload, on(0, 1), Peer("one worker", on(0), speed_at_least(1.6)), check=_close)


def _beside_dask(bench: Bench, yard: opyard.Client) -> None:
    x = normal(*CHAIN_SHAPE)
    given = x, x[::-1].copy()
    ours = partial(yard.jit(_chain, out="numpy"), *(yard.put(each, sbp="S(0)") for each in given))
    # Only the server can reach its own workers, so dask.array gets two that are like them.
    with (
        dask.config.set(SETTINGS),
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        distributed.Client(cluster) as client,
    ):

        def chunked(rows: int) -> Any:
            def held(whole: np.ndarray) -> dask.array.Array:
                chunks = np.split(whole, len(whole) // rows)
                futures = client.scatter(chunks, direct=True, hash=False)
                wrap = partial(dask.array.from_delayed, shape=chunks[0].shape, dtype=whole.dtype)
                return dask.array.concatenate(list(map(wrap, futures)))

            return _chain(*map(held, given)).compute

        bench.compare(
            f"a chain and a mean, {len(x):,} × {x.shape[1]:,}, on two workers",
            ours,
            Peer("dask.array", fastest(map(chunked, _CHUNK_ROWS)), speed_at_least(1.5)),
            check=_close,
        )


def _peak_megabytes(pid: int) -> float:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) * 1024 / 1e6


def _gram(bench: Bench) -> None:
    block, path = normal(1024, GRAM_SHAPE[1]), bench.data_dir / "table.npy"
    table = np.lib.format.open_memmap(path, "w+", np.float32, GRAM_SHAPE)
    table.reshape(-1, *block.shape)[:] = block
    flags = (*_TWO_WORKERS, "--worker-memory-limit", str(WORKER_LIMIT))
    with bench.server(extra=flags) as (url, pid), opyard.connect(url) as yard:
        gram = yard.jit(lambda x: x.T @ x, out="numpy")(yard.put(table, sbp="S(0)"))
        _close(gram / len(table), block.T.astype(np.float64) @ block / len(block))
        size, limit = table.nbytes / 1e6, round(WORKER_LIMIT / 1e6)
        name = f"Gram matrix of {size:,.0f} MB: peak memory of"
        bench.record(f"{name} the server", _peak_megabytes(pid), "MB", most=round(size))
        for worker in _described(url)["workers"]:
            bench.record(
                f"{name} worker {worker['id']}", _peak_megabytes(worker["pid"]), "MB", limit
            )
    path.unlink()


def run(bench: Bench) -> None:
    bench.uses("dask")
    with bench.server(extra=_TWO_WORKERS) as (url, _), opyard.connect(url) as yard:
        a = yard.put(normal(4, 4), sbp="S(0)")
        times = sorted(seconds(lambda: a + a) for _ in range(101))
        bench.record("a small call on two workers", 1e3 * times[50], "ms")
        _scaling(bench, yard)
        _beside_dask(bench, yard)
    _gram(bench)
