"""What each op should give, according to NumPy, SciPy or the textbook. None of it is our code."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from support import convolution_oracles as convolutions
from support import linalg_oracles as linalg
from support import model_oracles as models
from support import random_oracles as draws
from support import selection_oracles as selections
from support.devices import KIND
from support.ops_values import (
    BFLOAT16,
    assert_close,
    extreme,
    kind,
    leaves,
    mapped,
    ordinary,
    rounded,
    several,
    spiked,
    wide,
)
from support.ops_ways import OPS

FLOAT16 = np.dtype("float16")
LIBRARY_ULPS = 4  # what glibc promises for its vector functions, and NumPy for its own
FORMULA_ULPS = 2 * LIBRARY_ULPS + 1  # a product with such a result may have ulps of half the size
UFUNCS = {
    name: each
    for module in (special, np)
    for name, each in vars(module).items()
    if isinstance(each, np.ufunc)
}


@dataclass(frozen=True)
class Oracle:
    compute: Callable
    """Gives the dtype on the inputs as they are, and the values on those inputs in float64."""
    ulps: float = 0
    complex_ulps: float = 0
    """If more. A complex product or quotient takes several roundings."""
    double_ulps: float = 0
    """If more, for float64 and complex128, in which the oracle has no bits to spare."""
    scale: Callable | None = None
    """Where terms cancel, the size of those terms, which the error is then relative to."""
    hard: Callable = extreme
    """The fill that tests it beyond ordinary values."""
    refuses: str = ""
    """Kinds of dtype that the op does not take, beyond those that `compute` raises for."""
    signed_zeros: bool = True
    widens: bool = True
    may_overflow: bool = False
    """Its error may carry the largest floats over to infinity."""

    def takes(self, dtype, args, kwargs):
        try:
            self.dtypes(args, kwargs)
        except TypeError:
            return False
        return kind(dtype) not in self.refuses

    def fills(self, dtype):
        """A complex product with an infinite part has no one right value."""
        inexact_complex = kind(dtype) == "c" and (self.ulps or self.complex_ulps)
        return [ordinary] if inexact_complex else [ordinary, self.hard]

    def dtypes(self, args, kwargs):
        """NumPy has no rules for bfloat16, which promotes as float16 does."""
        stands_in = self.widens and any(x.dtype == BFLOAT16 for x in leaves(args))
        if stands_in:
            args = mapped(lambda x: rounded(x, FLOAT16) if x.dtype == BFLOAT16 else x, args)
        found = [x.dtype for x in _quietly(self.compute, args, kwargs)]
        return [BFLOAT16 if stands_in and dtype == FLOAT16 else dtype for dtype in found]

    def check(self, actual, args, kwargs, note=""):
        dtypes = self.dtypes(args, kwargs)
        kinds = {kind(x.dtype) for x in leaves(args[:3])}
        if self.widens:
            args = mapped(wide, args)
            if kinds <= set("biu") and kind(dtypes[0]) == "f":
                args = (*mapped(lambda x: x.astype(np.float64), args[:3]), *args[3:])
        exact = _quietly(self.compute, args, kwargs)
        is_scaled = self.scale and kind(dtypes[0]) in "fc"
        scale = _quietly(self.scale, args, kwargs)[0] if is_scaled else 0
        for found, wanted, dtype in zip(several(actual), exact, dtypes, strict=True):
            is_double = dtype in (np.float64, np.complex128)
            ulps = max(self.ulps, self.complex_ulps * ("c" in kinds), self.double_ulps * is_double)
            assert_close(
                found,
                wide(wanted),
                dtype,
                ulps=ulps,
                may_overflow=self.may_overflow,
                scale=scale,
                signed_zeros=self.signed_zeros,
                note=note,
            )


def _quietly(function, args, kwargs):
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        return [np.asarray(each) for each in several(function(*args, **kwargs))]


def _of_floats(formula):
    """The formula in float64, with the dtype that NumPy's `exp` gives for the leading inputs."""

    def compute(*args, **kwargs):
        dtype = np.result_type(np.float16, *args[:3])
        floats = mapped(lambda x: x.astype(np.float64), args[:3])
        return np.asarray(formula(*floats, *args[3:], **kwargs)).astype(dtype)

    return compute


def _on_magnitudes(function):
    return lambda *args, **kwargs: function(*mapped(lambda x: np.abs(1.0 * x), args), **kwargs)


def _reciprocal(x):
    """NumPy leaves an integer's 1 / 0 to the hardware. Integer division by zero gives 0."""
    result = np.reciprocal(x)
    return np.where(x == 0, 0, result) if result.dtype.kind in "iu" else result


def _astype(x, dtype):
    dtype = np.dtype(dtype)
    if kind(x.dtype) == "c" and kind(dtype) not in "bc":
        x = x.real
    if kind(x.dtype) == "f" and kind(dtype) in "iu":
        return np.array([_as_integer(each, dtype) for each in wide(x).flat], dtype).reshape(x.shape)
    return rounded(wide(x), dtype)


def _as_integer(number, dtype):
    """As x86-64 converts: what its register cannot hold is that register's lowest value."""
    bits = 64 if dtype.name in ("int64", "uint32", "uint64") else 32
    low, high = -(2 ** (bits - 1)), 2 ** (bits - (dtype.name != "uint64"))
    whole = int(number) if np.isfinite(number) and low <= int(number) < high else low
    least, count = np.iinfo(dtype).min, 2 ** (8 * dtype.itemsize)
    return (whole - least) % count + least


def _order(x, axis=-1, descending=False):
    """By Python's sort, which keeps equal elements in order even when it is reversed."""

    def key(number):
        parts = (number.real, number.imag)
        return [part != part for part in parts] + [part if part == part else 0 for part in parts]

    def of_row(row):
        keys = list(map(key, row.tolist()))
        return np.array(sorted(range(len(row)), key=keys.__getitem__, reverse=descending), np.int64)

    return np.apply_along_axis(of_row, axis, x) if x.size else np.zeros(x.shape, np.int64)


def _sort(x, axis=-1, descending=False):
    return np.take_along_axis(x, _order(x, axis, descending), axis)


def _topk(x, k, axis=-1, largest=True):
    indices = np.take(_order(x, axis, largest), np.arange(k), axis)
    return np.take_along_axis(x, indices, axis), indices


def _update_slice(x, values, key):
    x = x.copy()
    x[key] = values
    return x


def _update_at(x, indices, values):
    x = x.copy()
    for index, value in np.broadcast(indices, values):
        x.flat[index] = value
    return x


def _gelu(x, approximate="none"):
    if approximate == "tanh":
        return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
    return x * special.ndtr(x)


def _softmax(x, axis=-1):
    return special.softmax(x, axis) if x.size else x


def _log_softmax(x, axis=-1):
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def _rms_norm(x, weight=1.0, eps=1e-6):
    return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + eps) * weight


def _layer_norm(x, weight=1.0, bias=0.0, eps=1e-5):
    spread = np.sqrt(x.var(-1, keepdims=True) + eps)
    return (x - x.mean(-1, keepdims=True)) / spread * weight + bias


def _layer_norm_terms(x, weight=1.0, bias=0.0, eps=1e-5):
    terms = np.abs(x) + np.abs(x).mean(-1, keepdims=True)
    return terms / np.sqrt(x.var(-1, keepdims=True) + eps) * np.abs(weight) + np.abs(bias)


def _attention(q, k, v, mask=None, causal=False, scale=None):
    scores = np.einsum("...qw,...kw->...qk", q, k) * (scale or q.shape[-1] ** -0.5)
    if causal:
        scores = np.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf)
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    sees_nothing = (scores == -np.inf).all(-1, keepdims=True)
    return np.einsum("...qk,...kw->...qw", np.where(sees_nothing, 0, _softmax(scores)), v)


def _attention_terms(q, k, v, *_, **__):
    """An error in a score is a relative error in its weight."""
    q, k, v = (np.nan_to_num(np.abs(x), posinf=0) for x in (q, k, v))
    scores = (q @ k.mT).max(-1, keepdims=True) * q.shape[-1] ** -0.5
    return (1 + scores) * v.max(-2, keepdims=True)


def _power_terms(x1, x2):
    """A complex power is exp(x2 * log(x1)), where an error in the exponent becomes relative."""
    return np.abs(x1**x2) * (1 + np.abs(x2 * np.log(x1))) if np.iscomplexobj(x1) else 0


def _past_overflow(x):
    """exp(-x) overflows a little before the logistic function underflows, as in PyTorch."""
    return np.select([x < -709, (x > -110) & (x < -88)], [1e-288, 1e-28])


def _named(names, **options):
    return {name: Oracle(getattr(np, name), **options) for name in names.split()}


def _by_its_namesake(ufunc):
    """SciPy's are formulas over the library's functions, and have no 16-bit loops."""
    if ufunc is getattr(np, ufunc.__name__, None):
        return Oracle(ufunc, ulps=LIBRARY_ULPS)
    return Oracle(_of_floats(ufunc), ulps=FORMULA_ULPS, refuses="c")


_SUMS = {"hard": spiked, "signed_zeros": False}
_TRANSFORMS = {"hard": ordinary, "signed_zeros": False}
_NEURAL = {"refuses": "c"}

ORACLES = {
    # An op with the name of a ufunc is held to that, unless it has another entry below.
    **{name: _by_its_namesake(UFUNCS[name]) for name in UFUNCS.keys() & OPS.keys()},
    # These are exact, or correctly rounded.
    **_named("add subtract negative positive conj real imag floor ceil trunc round copysign"),
    **_named("equal not_equal less less_equal greater greater_equal isnan isinf isfinite signbit"),
    **_named("logical_and logical_or logical_xor logical_not where remainder"),
    **_named("bitwise_and bitwise_or bitwise_xor bitwise_invert"),
    **_named("bitwise_left_shift bitwise_right_shift"),
    **_named("multiply divide square sqrt abs sign", complex_ulps=4),
    **_named("reshape permute_dims matrix_transpose broadcast_to squeeze copy"),
    **_named("concat stack split take take_along_axis argmax argmin any all"),
    **_named("zeros ones full arange zeros_like ones_like full_like", widens=False),
    **_named("nextafter", widens=False),
    # Which of two equal zeros is the larger is left open.
    **_named("maximum minimum max min", signed_zeros=False),
    "clip": Oracle(
        lambda x, min=None, max=None: x if min is max is None else np.clip(x, min, max),
        refuses="c",
        signed_zeros=False,
    ),
    "relu": Oracle(lambda x: np.maximum(x, 0), refuses="bc", signed_zeros=False),
    "sort": Oracle(_sort, signed_zeros=False),
    "argsort": Oracle(_order),
    "topk": Oracle(_topk, refuses="c"),
    "reciprocal": Oracle(_reciprocal, complex_ulps=4),
    "astype": Oracle(_astype, widens=False),
    "bitcast": Oracle(lambda x, dtype: x.copy().view(dtype), widens=False),
    "as_weak": Oracle(np.copy),
    "require": Oracle(lambda x, *_, **__: x.astype(bool), widens=False),
    "as_float": Oracle(lambda x: x.astype(special.log1p(x).dtype), widens=False),
    "to_sbp": Oracle(lambda x, *_: np.copy(x)),
    "shard_of": Oracle(lambda x, sbp, on, index: np.array_split(x, len(on), int(sbp[2]))[index]),
    "join_shards": Oracle(lambda shards, sbp, _: np.concat(shards, int(sbp[2]))),
    "expand_dims": Oracle(lambda x, axis=0: np.expand_dims(x, axis)),
    "slice": Oracle(lambda x, key: x[key]),
    "update_slice": Oracle(_update_slice),
    "update_at": Oracle(_update_at),
    "nonzero": Oracle(selections.nonzero),
    "unique_all": Oracle(selections.unique_all),
    "unique_consecutive": Oracle(selections.unique_consecutive),
    "searchsorted": Oracle(np.searchsorted, refuses="c"),
    # A quotient too large to hold a fraction is rounded twice.
    "floor_divide": Oracle(np.floor_divide, ulps=2),
    "pow": Oracle(np.pow, ulps=LIBRARY_ULPS, scale=_power_terms),
    # NumPy rounds a complex 1 + x before it takes the logarithm.
    "log1p": Oracle(np.log1p, ulps=LIBRARY_ULPS, scale=lambda x: 1.0 * np.iscomplexobj(x)),
    "logaddexp": Oracle(np.logaddexp, ulps=LIBRARY_ULPS, scale=np.maximum),
    "rsqrt": Oracle(lambda x: 1 / np.sqrt(x), ulps=1, complex_ulps=4),
    "erf": Oracle(_of_floats(special.erf), ulps=6, refuses="c"),
    "erfc": Oracle(_of_floats(np.vectorize(math.erfc, [float])), ulps=LIBRARY_ULPS, refuses="c"),
    # Each addition rounds at the size of the terms, not at that of the result.
    "sum": Oracle(np.sum, ulps=2, scale=_on_magnitudes(np.sum), **_SUMS),
    "mean": Oracle(np.mean, ulps=3, scale=_on_magnitudes(np.mean), **_SUMS),
    "matmul": Oracle(np.matmul, ulps=4, scale=_on_magnitudes(np.matmul), **_SUMS),
    "prod": Oracle(np.prod, ulps=1, **_SUMS),
    "cumulative_sum": Oracle(
        np.cumulative_sum, ulps=2, scale=_on_magnitudes(np.cumulative_sum), **_SUMS
    ),
    "fft": Oracle(linalg.fft, 4, scale=linalg.transform_terms, **_TRANSFORMS),
    "rfft": Oracle(linalg.rfft, 4, scale=linalg.transform_terms, refuses="c", **_TRANSFORMS),
    "ifft": Oracle(linalg.ifft, 4, scale=linalg.inverse_terms, **_TRANSFORMS),
    "irfft": Oracle(linalg.irfft, 4, scale=linalg.inverse_terms, **_TRANSFORMS),
    **linalg.MATRIX_ORACLES,
    **dict.fromkeys(("watch", "stop_gradient"), Oracle(np.copy)),
    "cumulative_prod": Oracle(np.cumulative_prod, ulps=1, **_SUMS),
    **_named("var std", ulps=8, **_SUMS),
    "vector_norm": Oracle(np.linalg.vector_norm, ulps=8, **_SUMS),
    "sigmoid": Oracle(_of_floats(special.expit), 4, scale=_past_overflow, **_NEURAL),
    "silu": Oracle(_of_floats(lambda x: x * special.expit(x)), 4, scale=_past_overflow, **_NEURAL),
    "gelu": Oracle(_of_floats(_gelu), 4, scale=lambda x, **_: x, **_NEURAL),
    "softmax": Oracle(_of_floats(_softmax), 8, **_SUMS, **_NEURAL),
    "log_softmax": Oracle(
        _of_floats(_log_softmax), 4, scale=lambda *_, **__: 1.0, **_SUMS, **_NEURAL
    ),
    "rms_norm": Oracle(_of_floats(_rms_norm), 4, **_SUMS, **_NEURAL),
    "layer_norm": Oracle(_of_floats(_layer_norm), 4, scale=_layer_norm_terms, **_SUMS, **_NEURAL),
    "pad": Oracle(models.pad),
    "max_pool": Oracle(models.max_pool, refuses="bc", signed_zeros=False),
    "avg_pool": Oracle(
        models.avg_pool, 3, scale=_on_magnitudes(models.avg_pool), **_SUMS, **_NEURAL
    ),
    **dict.fromkeys(
        ["group_norm", "instance_norm"],
        Oracle(_of_floats(models.group_norm), 4, scale=models.group_norm_terms, **_SUMS, **_NEURAL),
    ),
    # A weight is the fraction of a place, which is a double of up to 21 in the samples. An
    # infinity times a weight of zero has no one right value.
    "resize": Oracle(
        models.resize,
        ulps=2,
        double_ulps=32,
        scale=lambda x, *_, **__: np.abs(x).max(),
        hard=ordinary,
        signed_zeros=False,
        refuses="c",
    ),
    "gather_nd": Oracle(models.gather_nd),
    **{
        scatter.__name__: Oracle(scatter, 0.5, 4, scale=models.scatter_terms(scatter), **_SUMS)
        for scatter in (models.scatter_nd, models.scatter_along_axis)
    },
    "sum_by_index": Oracle(
        models.sum_by_index,
        ulps=0.5,
        double_ulps=4,
        scale=lambda values, *args, **kwargs: models.sum_by_index(abs(values), *args, **kwargs),
        refuses="biuc",
        **_SUMS,
    ),
    "einsum": Oracle(
        models.einsum, 4, scale=_on_magnitudes(models.einsum), hard=ordinary, signed_zeros=False
    ),
    "quantize": Oracle(models.quantize, widens=False, refuses="c"),
    "dequantize": Oracle(models.dequantize, 1, refuses="bfc"),
    "quantized_matmul": Oracle(models.quantized_matmul, widens=False),
    "quantized_conv": Oracle(convolutions.quantized_conv, widens=False),
    "attention": Oracle(_of_floats(_attention), 4, scale=_attention_terms, **_SUMS, **_NEURAL),
    "threefry": Oracle(draws.threefry, widens=False),
    "random_uniform": Oracle(draws.random_uniform, widens=False),
    "random_normal": Oracle(draws.random_normal, 1, double_ulps=8, widens=False),
    "random_integers": Oracle(draws.random_integers, widens=False),
    "unfold": Oracle(convolutions.unfold, refuses="bc"),
    "fold": Oracle(
        convolutions.fold, 2, scale=_on_magnitudes(convolutions.fold), refuses="bc", **_SUMS
    ),
    **{
        each.__name__: Oracle(each, 4, scale=_on_magnitudes(each), refuses="biuc", **_SUMS)
        for each in (convolutions.conv, convolutions.conv_transpose)
    },
    "batch_norm": Oracle(
        convolutions.batch_norm, 4, scale=convolutions.batch_norm_terms, refuses="biuc", **_SUMS
    ),
}

# The CUDA programming guide bounds each function of its library. All others are within the above.
_ON_A_GPU = {
    "erfc": {"double_ulps": 5},
    # Theirs are 2 to 4 ulps, with no exception for an exact result such as hypot(max, 0).
    **{name: {"may_overflow": True} for name in ("hypot", "pow")},
    # expf is within 2 ulps, not 1, and that further one is up to 2 of the result's.
    **{name: {"ulps": ORACLES[name].ulps + 2} for name in ("sigmoid", "silu", "logaddexp")},
    "softmax": {"ulps": ORACLES["softmax"].ulps + 2},
    # A complex tangent squares a real tan and a real sinh, each within 2 ulps.
    **{name: {"complex_ulps": 8} for name in ("tan", "tanh")},
    # Threads multiply in another order than NumPy, so some 200 roundings fall differently.
    **{name: {"double_ulps": 32} for name in ("prod", "cumulative_prod")},
}
if KIND == "cuda":
    ORACLES |= {name: replace(ORACLES[name], **bounds) for name, bounds in _ON_A_GPU.items()}
