"""The model of examples/generate_text.py on PyTorch's fused ops, with a cache written in place."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.nn import functional


class TorchLlama:
    def __init__(
        self, config: Mapping[str, Any], arrays: Mapping[str, np.ndarray], device: str, dtype: str
    ) -> None:
        self._config, self._place = config, {"device": device, "dtype": getattr(torch, dtype)}
        self._weights = {
            name: torch.from_numpy(array.astype(np.float32)).to(**self._place)
            for name, array in arrays.items()
        }
        self._width = config["hidden_size"] // config["num_attention_heads"]

    @torch.inference_mode()
    def generate(self, prompt: np.ndarray, count: int) -> np.ndarray:
        """It reads each token, as a loop with a stop token must."""
        config, device, length = self._config, self._place["device"], len(prompt) + count
        shape = (1, config["num_key_value_heads"], length, self._width)
        caches = [
            (torch.zeros(shape, **self._place), torch.zeros(shape, **self._place))
            for _ in range(config["num_hidden_layers"])
        ]
        frequencies = 1 / config["rope_theta"] ** (torch.arange(0, self._width, 2) / self._width)
        angles = torch.outer(torch.arange(length), frequencies).repeat(1, 2)
        turns = angles.cos().to(**self._place), angles.sin().to(**self._place)
        tokens, start, answer = torch.from_numpy(prompt).to(device), 0, []
        for _ in range(count):
            token = self._logits(caches, tokens, start, turns).argmax()
            answer.append(token.item())
            tokens, start = token[None], start + len(tokens)
        return np.array(answer)

    def _logits(self, caches: list, tokens: torch.Tensor, start: int, turns: tuple) -> torch.Tensor:
        end = start + len(tokens)
        cos, sin = (each[start:end] for each in turns)

        def heads(x: torch.Tensor, name: str) -> torch.Tensor:
            return self._dense(x, name).view(1, len(tokens), -1, self._width).transpose(1, 2)

        def rotated(x: torch.Tensor) -> torch.Tensor:
            a, b = x.chunk(2, dim=-1)
            return x * cos + torch.cat([-b, a], dim=-1) * sin

        x = functional.embedding(tokens, self._weights["model.embed_tokens.weight"])
        for number, (keys, values) in enumerate(caches):
            layer = f"layers.{number}"
            normed = self._norm(x, f"{layer}.input_layernorm")
            q, k, v = (heads(normed, f"{layer}.self_attn.{part}_proj") for part in "qkv")
            keys[:, :, start:end], values[:, :, start:end] = rotated(k), v
            attended = functional.scaled_dot_product_attention(
                rotated(q),
                keys[:, :, :end],
                values[:, :, :end],
                is_causal=not start,
                enable_gqa=True,
            )
            x = x + self._dense(attended[0].transpose(0, 1).flatten(1), f"{layer}.self_attn.o_proj")
            normed = self._norm(x, f"{layer}.post_attention_layernorm")
            gate, up = (self._dense(normed, f"{layer}.mlp.{part}_proj") for part in ("gate", "up"))
            x = x + self._dense(functional.silu(gate) * up, f"{layer}.mlp.down_proj")
        return self._dense(self._norm(x[-1], "norm"), "embed_tokens")

    def _dense(self, x: torch.Tensor, name: str) -> torch.Tensor:
        return functional.linear(x, self._weights[f"model.{name}.weight"])

    def _norm(self, x: torch.Tensor, name: str) -> torch.Tensor:
        weight = self._weights[f"model.{name}.weight"]
        return functional.rms_norm(x, weight.shape, weight, self._config["rms_norm_eps"])
