"""Forests and boosted trees as skl2onnx exports them, beside ONNX Runtime."""

from functools import partial

import numpy as np
from skl2onnx import to_onnx
from sklearn.datasets import make_classification
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier

import opyard
from benchmarks.method import Bench, Peer, speed_at_least
from benchmarks.onnx_peer import session

_FITTED_ROWS, _ROWS, _FEATURES = 5000, 10_000, 20
_MODELS = {
    "A forest of 100 trees": RandomForestClassifier(100, random_state=0),
    "100 boosted trees": HistGradientBoostingClassifier(max_iter=100, random_state=0),
}


def run(bench: Bench) -> None:
    bench.uses("onnxruntime", "scikit-learn", "skl2onnx")
    x, y = make_classification(_FITTED_ROWS + _ROWS, _FEATURES, n_informative=10, random_state=0)
    known, new = np.split(x.astype(np.float32), [_FITTED_ROWS])
    with bench.server() as (url, _), opyard.connect(url) as yard:
        for number, (label, estimator) in enumerate(_MODELS.items()):
            fitted = estimator.fit(known, y[:_FITTED_ROWS])
            file = to_onnx(fitted, known[:1], options={"zipmap": False}).SerializeToString()
            model = yard.load_onnx(file, f"bench.forest{number}")
            peer = session(file, bench.meter.threads)
            for size, rows, target in (
                (f"{_ROWS:,} rows", new, speed_at_least(1)),
                ("1 row", new[:1], None),
            ):
                bench.compare(
                    f"{label}, {size}",
                    partial(model, rows),
                    Peer("ONNX Runtime", partial(peer.run, None, {"X": rows}), target),
                    check=lambda ours, theirs: np.testing.assert_allclose(
                        ours[1], theirs[1], 0, 1e-5
                    ),
                )
