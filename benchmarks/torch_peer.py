"""The workloads, as a PyTorch user would write them."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch.nn import functional

from examples.embed_text import EPSILON, HEADS, LAYERS

FUNCTIONS = {
    "SwiGLU": lambda x, y: functional.silu(x) * y,
    "GELU": lambda x: functional.gelu(x),
    "softmax": lambda x: functional.softmax(x, dim=-1),
    "add + layer norm": lambda x, y, w, b: functional.layer_norm(x + y, w.shape, w, b),
}


def has_gpu() -> bool:
    return torch.cuda.is_available()


def _tensor(array: np.ndarray, device: str) -> torch.Tensor:
    """By way of float32, since torch does not take NumPy's bfloat16."""
    return torch.from_numpy(array.astype(np.float32)).to(device, getattr(torch, array.dtype.name))


def last_rows(result: torch.Tensor, count: int) -> np.ndarray:
    return result[..., -count:, :].float().cpu().numpy()


def compiled(label: str, arrays: Sequence[np.ndarray], device: str) -> Callable[[], torch.Tensor]:
    tensors = (_tensor(array, device) for array in arrays)
    return partial(torch.compile(FUNCTIONS[label], dynamic=False), *tensors)


def compiled_forms(
    label: str, arrays: Sequence[np.ndarray], threads: int
) -> list[Callable[[], torch.Tensor]]:
    """On the CPU, a new result can cost page faults, so the second form writes over an old one."""
    torch.set_num_threads(threads)
    function, tensors = FUNCTIONS[label], [_tensor(array, "cpu") for array in arrays]
    into = torch.compile(lambda out, *given: out.copy_(function(*given)), dynamic=False)
    return [compiled(label, arrays, "cpu"), partial(into, torch.empty_like(tensors[0]), *tensors)]


def product(a: np.ndarray, b: np.ndarray, device: str) -> Callable[[], torch.Tensor]:
    return partial(torch.matmul, _tensor(a, device), _tensor(b, device))


def attention(arrays: Sequence[np.ndarray], causal: bool) -> Callable[[], torch.Tensor]:
    tensors = (_tensor(array, "cuda") for array in arrays)
    return partial(functional.scaled_dot_product_attention, *tensors, is_causal=causal)


def encoder(
    arrays: Mapping[str, np.ndarray], device: str, *, compiles: bool = False
) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """MiniLM on PyTorch's own fused ops. As ours does, it takes and gives NumPy arrays."""
    weights = {name: _tensor(array, device) for name, array in arrays.items()}

    def dense(x: torch.Tensor, name: str) -> torch.Tensor:
        return functional.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def norm(x: torch.Tensor, name: str) -> torch.Tensor:
        weight, bias = weights[f"{name}.LayerNorm.weight"], weights[f"{name}.LayerNorm.bias"]
        return functional.layer_norm(x, weight.shape, weight, bias, EPSILON)

    def forward(ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        keeps = mask[:, None, None, :].bool()
        x = functional.embedding(ids, weights["embeddings.word_embeddings.weight"])
        x = x + weights["embeddings.token_type_embeddings.weight"][0]
        x = norm(x + weights["embeddings.position_embeddings.weight"][: ids.shape[1]], "embeddings")
        for layer in (f"encoder.layer.{number}" for number in range(LAYERS)):
            q, k, v = (
                dense(x, f"{layer}.attention.self.{part}").unflatten(2, (HEADS, -1)).transpose(1, 2)
                for part in ("query", "key", "value")
            )
            heads = functional.scaled_dot_product_attention(q, k, v, keeps)
            attended = dense(heads.transpose(1, 2).flatten(2), f"{layer}.attention.output.dense")
            x = norm(x + attended, f"{layer}.attention.output")
            hidden = functional.gelu(dense(x, f"{layer}.intermediate.dense"))
            x = norm(x + dense(hidden, f"{layer}.output.dense"), f"{layer}.output")
        return functional.normalize((x * mask[..., None]).sum(1), dim=-1)

    model = torch.compile(forward, dynamic=False) if compiles else forward

    @torch.inference_mode()
    def encode(ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
        return model(*(torch.from_numpy(each).to(device) for each in (ids, mask))).cpu().numpy()

    return encode
