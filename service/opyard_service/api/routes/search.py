"""Finding ops by what a person types: a name in any spelling, or words from a doc."""

import difflib
import re
from collections.abc import Iterable, Mapping

from opyard_service.registry.declarations import Adaptation
from opyard_service.registry.op import Op

OTHER_NAMES = {
    "abs": "absolute fabs",
    "acos": "arccos",
    "acosh": "arccosh",
    "add": "addition plus",
    "arange": "range iota linspace",
    "argsort": "argpartition",
    "asin": "arcsin",
    "asinh": "arcsinh",
    "astype": "convert cast",
    "atan": "arctan",
    "atan2": "arctan2",
    "atanh": "arctanh",
    "attention": "scaled_dot_product_attention sdpa flash_attention multi_head_attention",
    "avg_pool": "average_pooling pooling",
    "batch_norm": "batch_normalization",
    "bitcast": "view reinterpret",
    "bitwise_invert": "bitwise_not invert",
    "broadcast_to": "tile repeat",
    "ceil": "ceiling",
    "clip": "clamp",
    "concat": "concatenate concatenation cat hstack vstack append",
    "cond": "if branch conditional",
    "conj": "conjugate",
    "conv": "convolution convolve correlate",
    "conv_transpose": "transposed_convolution deconvolution",
    "copy": "clone contiguous identity",
    "cumulative_prod": "cumprod cumulative_product",
    "cumulative_sum": "cumsum prefix_sum",
    "divide": "division true_divide",
    "eig": "eigendecomposition",
    "einsum": "tensordot outer contraction",
    "exp": "exponential",
    "fft": "fft2 fftn fourier",
    "full": "fill",
    "gradient": "grad derivative autograd backward",
    "greater": "gt",
    "greater_equal": "ge",
    "group_norm": "group_normalization",
    "inv": "inverse",
    "layer_norm": "layer_normalization",
    "less": "lt",
    "less_equal": "le",
    "log": "ln",
    "matmul": "dot mm bmm gemm linear dense matrix_multiplication matrix_multiply vecdot matvec",
    "max": "amax",
    "max_pool": "max_pooling pooling",
    "mean": "average",
    "min": "amin",
    "multiply": "multiplication times",
    "negative": "negate",
    "nonzero": "argwhere flatnonzero",
    "not_equal": "ne",
    "pad": "padding",
    "permute_dims": "transpose permute swapaxes moveaxis",
    "pow": "power",
    "quantize": "quantization",
    "random_integers": "randint",
    "random_normal": "randn gaussian standard_normal",
    "random_uniform": "rand",
    "remainder": "mod modulo",
    "require": "assert",
    "reshape": "flatten ravel view",
    "resize": "interpolate upsample",
    "rms_norm": "rms_normalization",
    "round": "rint around",
    "scan": "for_loop fori_loop",
    "scatter_along_axis": "put_along_axis",
    "searchsorted": "digitize bucketize",
    "sigmoid": "expit logistic",
    "silu": "swish",
    "slice": "getitem index flip",
    "sort": "partition",
    "split": "chunk unstack",
    "std": "standard_deviation",
    "stop_gradient": "detach",
    "subtract": "subtraction minus",
    "sum_by_index": "bincount scatter_add index_add",
    "take": "embedding index_select",
    "trunc": "truncate fix",
    "unfold": "im2col",
    "update_slice": "setitem",
    "vector_norm": "norm",
    "where": "select masked_fill",
}
"""What NumPy, SciPy, PyTorch and textbooks call an op. ONNX's names come from its adaptations."""

_ONNX = "onnx."
_LIBRARY = re.compile(r"^(?:np|numpy|jnp|jax|xp|scipy|torch|tf|nn|f|onnx)\.(?:\w+\.)*(?=\w)")
_RANK_IN_NAME = re.compile(r"(?<=[a-z])_?[123]d$")
_SHORTEST_STEM = 3
_LEAST_LIKENESS = 0.75


def _key(text: str) -> str:
    """The same for `layer_norm`, `LayerNorm` and "layer norm", and for British spellings."""
    return re.sub(r"[\s_-]+", "", text.casefold()).replace("ise", "ize").replace("isa", "iza")


def search(text: str, ops: Mapping[str, Op], adaptations: Iterable[Adaptation]) -> list[Op]:
    """The best match first. If there is none, the ops whose names are spelt nearly so."""
    text = text.strip().casefold()
    others = {name: OTHER_NAMES.get(name, "").split() for name in ops}
    for each in adaptations:
        if each.op.startswith(_ONNX) and each.target in ops:
            others[each.target].append(each.op.removeprefix(_ONNX))
    keys = {name: set(map(_key, names)) for name, names in others.items()}
    bare = _RANK_IN_NAME.sub("", _LIBRARY.sub("", text))
    ranks = {
        name: min(ranks)
        for name, op in ops.items()
        if (ranks := [r for each in {text, bare} for r in _ranks(each, op, keys[name])])
    }
    if ranks or "." in bare:
        return [ops[name] for name in sorted(ranks, key=ranks.__getitem__)]
    owners = [(key, name) for name in ops for key in (_key(name.rpartition(".")[2]), *keys[name])]
    close = difflib.get_close_matches(_key(bare), dict(owners), cutoff=_LEAST_LIKENESS)
    return [ops[name] for name in {name: 0 for c in close for key, name in owners if key == c}]


def _ranks(text: str, op: Op, others: set[str]) -> list[tuple[int, int]]:
    """Of the ways in which the op matches. The lowest is the best. Words say more of a short doc
    than of a long one."""
    key, words, name = _key(text) or text, text.split(), _key(op.name)
    described = f"{op.name}\n{op.doc}".casefold()
    ways = (
        key == name,
        key in others,
        name.startswith(key),
        key in name or all(word in op.name.casefold() for word in words),
        len(key) >= _SHORTEST_STEM and any(each.startswith(key) for each in others),
    )
    by_doc = [(len(ways), len(op.doc))] if all(word in described for word in words) else []
    return [(rank, 0) for rank, matches in enumerate(ways) if matches] + by_doc
