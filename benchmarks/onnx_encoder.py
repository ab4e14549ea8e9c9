"""all-MiniLM-L6-v2 on ONNX Runtime: the encoder's peer, and its oracle."""

import numpy as np
from huggingface_hub import hf_hub_download

from benchmarks.onnx_peer import session


def model_path(name: str = "model") -> str:
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx")


class OnnxEncoder:
    def __init__(self, threads: int) -> None:
        self._session = session(model_path(), threads)

    def states(self, ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        return self._session.run(["last_hidden_state"], inputs)[0]


def pooled(states: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """The exported model stops short of the sentence embedding."""
    total = (states.astype(np.float64) * mask[..., None]).sum(axis=1)
    return total / np.linalg.norm(total, axis=-1, keepdims=True)
