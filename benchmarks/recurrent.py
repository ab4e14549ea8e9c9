"""Recurrent layers as PyTorch exports them, over many steps, beside ONNX Runtime."""

import statistics
from functools import partial

import numpy as np
import onnx
from onnx import numpy_helper

import opyard
from benchmarks.method import Bench, Peer, normal, seconds, speed_at_least
from benchmarks.onnx_peer import session

STEPS = (100, 2000)
_FEATURES, _HIDDEN = 80, 128
_GATES = {"LSTM": 4, "GRU": 3}
_MODELS = {"two-layer bidirectional LSTM": ("LSTM", 2, 2), "GRU": ("GRU", 1, 1)}
"""The op, the layers and the directions of each."""
_PLANNINGS = 5


def stacked(op: str, layers: int, directions: int, steps: int | str = "steps") -> bytes:
    """It takes `x` as [steps, 1, features], and gives the last layer's state at every step."""
    rng, rows = np.random.default_rng(0), _GATES[op] * _HIDDEN
    direction = "bidirectional" if directions == 2 else "forward"
    attributes = f'hidden_size = {_HIDDEN}, direction = "{direction}"'
    attributes += ", linear_before_reset = 1" * (op == "GRU")
    lines, weights = ["x0 = Identity(x)"], {"flat": np.array([0, 0, -1])}
    for at in range(layers):
        width = directions * _HIDDEN if at else _FEATURES
        for name, shape in (("w", (rows, width)), ("r", (rows, _HIDDEN)), ("b", (2 * rows,))):
            values = rng.uniform(-1, 1, (directions, *shape)) / np.sqrt(_HIDDEN)
            weights[f"{name}{at}"] = values.astype(np.float32)
        lines += [
            f"y{at} = {op}<{attributes}>(x{at}, w{at}, r{at}, b{at})",
            f"t{at} = Transpose<perm = [0, 2, 1, 3]>(y{at})",
            f"x{at + 1} = Reshape(t{at}, flat)",
        ]
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["" : 21]>'
        f"layers (float[{steps}, 1, {_FEATURES}] x) => "
        f"(float[{steps}, 1, {directions * _HIDDEN}] x{layers}) {{ {' '.join(lines)} }}"
    )
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return model.SerializeToString()


def run(bench: Bench) -> None:
    bench.uses("onnxruntime")
    with bench.server() as (url, _), opyard.connect(url) as yard:
        for number, (label, form) in enumerate(_MODELS.items()):
            model = yard.load_onnx(stacked(*form), f"bench.recurrent{number}")
            peer = session(stacked(*form), bench.meter.threads)
            for steps in STEPS:
                x = normal(steps, 1, _FEATURES)
                bench.compare(
                    f"A {label}, {steps:,} steps",
                    partial(model, x),
                    Peer("ONNX Runtime", partial(peer.run, None, {"x": x}), speed_at_least(1)),
                    check=lambda ours, theirs: np.testing.assert_allclose(ours, *theirs, 0, 1e-5),
                )
            if bench.wants(name := f"A {label}: planning for {STEPS[1]:,} steps, over {STEPS[0]}"):
                few, many = (_planning(yard, form, steps) for steps in STEPS)
                bench.record(name, many / few, "×", most=1.5)


def _planning(yard: opyard.Client, form: tuple[str, int, int], steps: int) -> float:
    """Of a model that is fixed to that many steps. `explain` plans afresh each time."""
    yard.load_onnx(stacked(*form, steps), name := f"bench.{form[0].lower()}{steps}")
    explain = partial(yard.explain, name, normal(steps, 1, _FEATURES))
    return statistics.median(seconds(explain) for _ in range(_PLANNINGS))
