"""Discrete Fourier transforms along one axis."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from opyard._core.dtypes import COMPLEXES, FLOAT32, FLOAT64, DType, as_dtype, kind_of, result_type
from opyard._core.errors import InvalidValue
from opyard._core.spec import Spec
from opyard_service.ops.common import BUILTINS, one_of, other_axes
from opyard_service.registry.launch import VECTOR_BYTES
from opyard_service.registry.op import Call, Layout, Sample, sample
from opyard_service.registry.signatures import Axis

_COMPLEX64 = as_dtype("complex64")
_LARGEST_FACTOR_TRIED = 2**12


def _at_least(least: DType, call: Call) -> list[DType | None]:
    """As NumPy's transforms promote."""
    dtype = call[0].dtype
    return [result_type(dtype if kind_of(dtype) in "fc" else FLOAT64, least)]


def _points(x: Spec, n: int | None, axis: int, norm: str, *, halved: bool = False) -> int:
    """The length of the signal, of whose spectrum `x` may be one half."""
    one_of("norm", norm, ("backward", "ortho", "forward"))
    length = x.shape[normalize_axis_index(axis, x.ndim)]
    if n is None:
        n = 2 * (length - 1) if halved else length
    if n < 1:
        raise InvalidValue(f"A transform has at least one point, not {n}.")
    return n


def _with_length(x: Spec, axis: int, length: int, dtype: DType) -> Spec:
    shape = list(x.shape)
    shape[axis] = length
    return Spec(tuple(shape), dtype)


def _whole(x: Spec, n: int | None = None, axis: Axis = -1, norm: str = "backward") -> Spec:
    return _with_length(x, axis, _points(x, n, axis, norm), x.dtype)


def _to_half(x: Spec, n: int | None = None, axis: Axis = -1, norm: str = "backward") -> Spec:
    length = _points(x, n, axis, norm) // 2 + 1
    return _with_length(x, axis, length, result_type(x.dtype, _COMPLEX64))


def _from_half(x: Spec, n: int | None = None, axis: Axis = -1, norm: str = "backward") -> Spec:
    length = _points(x, n, axis, norm, halved=True)
    return _with_length(x, axis, length, np.finfo(x.dtype).dtype)


def _reference(name: str, xp: Any, x: Any, *, out: Any, **attributes: Any) -> None:
    if x.size:
        getattr(xp.fft, name)(x, out=out, **attributes)
    else:
        out[...] = 0


def _workspace(name: str, call: Call, _: Layout) -> int:
    """NumPy's plan is as long as a signal, and it has buffers for a vector of signals. Both are
    longer where a large prime factor calls for Bluestein's convolution."""
    x, out = call[0], call.out
    n = _points(x, **call.attrs, halved=name == "irfft")
    real = np.finfo(x.dtype).dtype
    # It does an unscaled transform in doubles, on copies of the operands.
    is_unscaled = call.attrs["norm"] == ("forward" if name.startswith("i") else "backward")
    copies = 2 * (x.nbytes + out.nbytes) if is_unscaled and real == FLOAT32 else 0
    itemsize = (FLOAT64 if is_unscaled else real).itemsize
    lanes = VECTOR_BYTES // itemsize if out.size > out.shape[call.attrs["axis"]] else 1
    if _has_large_factor(n):
        return copies + itemsize * n * (8 + 11 * lanes)
    return copies + itemsize * n * (1 + 2 * lanes) * (1 if "r" in name else 2)


def _has_large_factor(n: int) -> bool:
    """Whether a prime factor may be above its square root."""
    rest = n
    for factor in range(2, min(math.isqrt(n), _LARGEST_FACTOR_TRIED) + 1):
        while rest % factor == 0:
            rest //= factor
    return rest * rest > n


def _samples(dtype: DType) -> Iterator[Sample]:
    yield sample(Spec((5, 19), dtype))
    yield sample(Spec((16, 3), dtype), n=11, axis=0, norm="ortho")
    yield sample(Spec((2, 5, 3), dtype), n=12, axis=1, norm="forward")
    yield sample(Spec((0, 4), dtype))
    yield sample(Spec((3, 0), dtype), n=2)


for _name, _infer, _least, _doc in (
    ("fft", _whole, _COMPLEX64, "The Fourier transform of x, cut or padded to `n` points."),
    ("ifft", _whole, _COMPLEX64, "The inverse of fft."),
    ("rfft", _to_half, FLOAT32, "The first n // 2 + 1 terms of the transform of a real x."),
    ("irfft", _from_half, _COMPLEX64, "The real signal of `n` points whose rfft is x."),
):
    BUILTINS.op(
        _name,
        doc=_doc,
        dtypes=("float32", "float64") if _least == FLOAT32 else COMPLEXES,
        promote=functools.partial(_at_least, _least),
        non_contiguous=True,
        reference_kernel=functools.partial(_reference, _name),
        workspace_rule=functools.partial(_workspace, _name),
        axis_rule=functools.partial(other_axes, linear=((0,),)),
        sample_rule=_samples,
    )(_infer)
