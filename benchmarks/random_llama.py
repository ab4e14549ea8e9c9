"""Random weights for the model of examples/generate_text.py, of SmolLM2-135M's shapes or others."""

from typing import Any

import numpy as np
from ml_dtypes import bfloat16

SMOLLM2 = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100000,
    "eos_token_id": 2,
}


def random_weights(config: dict[str, Any]) -> dict[str, np.ndarray]:
    """Scaled so that each layer's output is about as large as its input."""
    rng = np.random.default_rng(0)
    width, hidden = config["hidden_size"], config["intermediate_size"]
    shared = width // config["num_attention_heads"] * config["num_key_value_heads"]
    of_a_layer = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (shared, width),
        "self_attn.v_proj": (shared, width),
        "self_attn.o_proj": (width, width),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (hidden, width),
        "mlp.up_proj": (hidden, width),
        "mlp.down_proj": (width, hidden),
    }
    shapes = {"embed_tokens": (config["vocab_size"], width), "norm": (width,)}
    for number in range(config["num_hidden_layers"]):
        shapes |= {f"layers.{number}.{name}": shape for name, shape in of_a_layer.items()}

    def drawn(shape: tuple[int, ...]) -> np.ndarray:
        normal = rng.standard_normal(shape, np.float32)
        return (normal * shape[1] ** -0.5 if len(shape) == 2 else 1 + normal / 10).astype(bfloat16)

    return {f"model.{name}.weight": drawn(shape) for name, shape in shapes.items()}
