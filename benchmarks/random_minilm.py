"""Random weights of all-MiniLM-L6-v2's shapes, for a machine that cannot download the real ones."""

import numpy as np

from examples.embed_text import LAYERS

_WIDTH, _HIDDEN = 384, 1536
_TABLES = {"word": 30522, "token_type": 2, "position": 512}
_DENSE = {
    "attention.self.query": (_WIDTH, _WIDTH),
    "attention.self.key": (_WIDTH, _WIDTH),
    "attention.self.value": (_WIDTH, _WIDTH),
    "attention.output.dense": (_WIDTH, _WIDTH),
    "intermediate.dense": (_HIDDEN, _WIDTH),
    "output.dense": (_WIDTH, _HIDDEN),
}


def random_weights() -> dict[str, np.ndarray]:
    """Scaled so that each layer's output is about as large as its input."""
    rng = np.random.default_rng(0)

    def normal(*shape: int, scale: float) -> np.ndarray:
        return rng.standard_normal(shape, np.float32) * scale

    weights, norms = {}, ["embeddings"]
    for name, rows in _TABLES.items():
        weights[f"embeddings.{name}_embeddings.weight"] = normal(rows, _WIDTH, scale=1)
    for layer in (f"encoder.layer.{number}" for number in range(LAYERS)):
        norms += [f"{layer}.attention.output", f"{layer}.output"]
        for name, (outputs, inputs) in _DENSE.items():
            weights[f"{layer}.{name}.weight"] = normal(outputs, inputs, scale=inputs**-0.5)
            weights[f"{layer}.{name}.bias"] = normal(outputs, scale=0.1)
    for name in norms:
        weights[f"{name}.LayerNorm.weight"] = 1 + normal(_WIDTH, scale=0.1)
        weights[f"{name}.LayerNorm.bias"] = normal(_WIDTH, scale=0.1)
    return weights
