"""For each op, the function of NumPy, SciPy or PyTorch that does the same work."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import special

NOT_TIMED = {
    name: reason
    for reason, names in {
        "A view moves no data.": "broadcast_to expand_dims matrix_transpose permute_dims reshape "
        "slice split squeeze",
        "It only steers the compiler.": "as_weak length stop_gradient watch",
        "The suites `recurrent` and `training` time it.": "assign cond gradient scan while_loop",
        "The suite `cluster` times it.": "join_shards shard_of to_sbp",
        "The suite `precision` times it.": "quantized_conv quantized_matmul",
        "It only checks.": "require",
        "It has no namesake. The random ops time its code.": "threefry",
    }.items()
    for name in names.split()
}


class Namesake(NamedTuple):
    library: str
    function: Callable[..., Any]
    """It takes the op's arguments, as NumPy arrays."""


def namesake_of(op: str) -> Namesake | None:
    if op in _IN_TORCH:
        return Namesake("PyTorch", partial(_by_torch, _IN_TORCH[op]))
    if op in _SPELLED:
        return Namesake("NumPy", _SPELLED[op])
    for library, module in (("NumPy", np), ("NumPy", np.linalg), ("NumPy", np.fft)):
        if callable(function := getattr(module, op, None)):
            return Namesake(library, function)
    return Namesake("SciPy", getattr(special, op)) if hasattr(special, op) else None


def _by_torch(function: str | Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    import torch

    given = [torch.from_numpy(x) if isinstance(x, np.ndarray) else x for x in args]
    if isinstance(function, str):
        return getattr(torch.nn.functional, function)(*given, **kwargs)
    return function(torch.nn.functional, *given, **kwargs)


def _written(x: np.ndarray, key: Any, values: Any, reduce: str | None = None) -> np.ndarray:
    x = x.copy()
    if reduce:
        {"add": np.add, "max": np.maximum}[reduce].at(x, key, values)
    else:
        x[key] = values
    return x


def _topk(x: np.ndarray, k: int, axis: int) -> np.ndarray:
    places = np.argpartition(x, -k, axis).take(range(-k, 0), axis)
    return np.flip(np.sort(np.take_along_axis(x, places, axis), axis), axis)


def _quantize(x: np.ndarray, scale: np.ndarray, dtype: str) -> np.ndarray:
    return np.clip(np.rint(x / scale), np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


_RNG = np.random.default_rng(0)
_SPELLED: dict[str, Callable[..., Any]] = {
    "as_float": lambda x: x.astype(np.result_type(x, np.float16)),
    "bitcast": lambda x, dtype: x.copy().view(dtype),
    "dequantize": lambda x, scale: x * scale,
    "einsum": lambda operands, subscripts: np.einsum(subscripts, *operands, optimize=True),
    "gather_nd": lambda x, indices: x[tuple(indices.T)],
    "imag": lambda x: x.imag.copy(),
    "pad": lambda x, widths, mode: np.pad(x, np.reshape(widths, (-1, 2)), mode),
    "quantize": _quantize,
    "random_integers": lambda _, shape, low, high: _RNG.integers(low, high, shape),
    "random_normal": lambda _, shape, dtype: _RNG.standard_normal(shape, dtype),
    "random_uniform": lambda _, shape, dtype: _RNG.random(shape, dtype),
    "real": lambda x: x.real.copy(),
    "relu": lambda x: np.maximum(x, 0),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "scatter_along_axis": lambda x, at, values, reduce: _written(x, at, values, reduce),
    "scatter_nd": lambda x, at, values, reduce: _written(x, tuple(at.T), values, reduce),
    "sum_by_index": lambda values, at, shape: np.bincount(at, values, *shape),
    "topk": _topk,
    "unique_consecutive": lambda x: x[np.concatenate([[True], x[1:] != x[:-1]])],
    "update_at": _written,
    "update_slice": lambda x, values, key: _written(x, tuple(key), values),
}
_MODES = {"nearest": "nearest-exact", "linear": "bilinear", "cubic": "bicubic"}
_IN_TORCH: dict[str, str | Callable[..., Any]] = {
    **{name: name for name in ("batch_norm", "fold", "gelu", "sigmoid", "silu", "unfold")},
    **{name: f"{name}2d" for name in ("avg_pool", "conv", "conv_transpose", "max_pool")},
    "attention": "scaled_dot_product_attention",
    "group_norm": "group_norm",
    "instance_norm": "instance_norm",
    "layer_norm": lambda f, x: f.layer_norm(x, x.shape[-1:]),
    "resize": lambda f, x, size, mode: f.interpolate(x, size, mode=_MODES[mode]),
    "rms_norm": lambda f, x, eps: f.rms_norm(x, x.shape[-1:], eps=eps),
}
