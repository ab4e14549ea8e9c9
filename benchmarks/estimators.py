"""scikit-learn's PCA on a resident table, beside the same call on a NumPy one."""

from functools import partial
from typing import Any

import numpy as np
import sklearn
from sklearn.decomposition import PCA

import opyard
from benchmarks.method import Bench, Peer, time_at_most

ROWS, COLUMNS, COMPONENTS = 200_000, 256, 16


def _variances(table: Any) -> np.ndarray:
    """Reading them waits for the fit."""
    with sklearn.config_context(array_api_dispatch=isinstance(table, opyard.Array)):
        return np.asarray(PCA(COMPONENTS).fit(table).explained_variance_)


def run(bench: Bench) -> None:
    bench.uses("scikit-learn")
    with bench.server() as (url, _), opyard.connect(url) as yard:
        for dtype in ("float32", "float64"):
            table = np.random.default_rng(0).standard_normal((ROWS, COLUMNS), dtype)
            table *= np.linspace(1, 4, COLUMNS, dtype=dtype)
            bench.compare(
                f"PCA, {ROWS:,} × {COLUMNS}, {dtype}",
                partial(_variances, yard.put(table)),
                Peer("scikit-learn on NumPy", partial(_variances, table), time_at_most(1.2)),
                check=partial(np.testing.assert_allclose, rtol=1e-4),
            )
