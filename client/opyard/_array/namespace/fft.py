"""The `fft` extension, spelled with the four transforms along one axis."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from opyard._array.namespace.creation import Device, arange
from opyard._array.namespace.module import Namespace
from opyard._array.namespace.tables import FFT
from opyard._array.symbol import xp
from opyard._core.dtypes import FLOAT64, as_dtype, kind_of
from opyard._core.errors import InvalidType, InvalidValue
from opyard._core.lengths import as_int

Ints: TypeAlias = Sequence[int] | None

_OPPOSITE_NORMS = {"backward": "forward", "forward": "backward"}


@FFT.function
def fft(x: Any, /, *, n: int | None = None, axis: int = -1, norm: str = "backward") -> Any:
    """The Fourier transform of `x`, cut or padded to `n` points."""
    return xp.fft(x, n, axis, norm)


@FFT.function
def ifft(x: Any, /, *, n: int | None = None, axis: int = -1, norm: str = "backward") -> Any:
    """The inverse of `fft`."""
    return xp.ifft(x, n, axis, norm)


@FFT.function
def rfft(x: Any, /, *, n: int | None = None, axis: int = -1, norm: str = "backward") -> Any:
    """The first `n // 2 + 1` terms of the transform of a real `x`."""
    return xp.rfft(x, n, axis, norm)


@FFT.function
def irfft(x: Any, /, *, n: int | None = None, axis: int = -1, norm: str = "backward") -> Any:
    """The real signal of `n` points whose `rfft` is `x`."""
    return xp.irfft(x, n, axis, norm)


@FFT.function
def hfft(x: Any, /, *, n: int | None = None, axis: int = -1, norm: str = "backward") -> Any:
    """The real transform of a Hermitian signal of `n` points, given its first half."""
    return xp.irfft(xp.conj(x), n, axis, _OPPOSITE_NORMS.get(norm, norm))


@FFT.function
def ihfft(x: Any, /, *, n: int | None = None, axis: int = -1, norm: str = "backward") -> Any:
    """The inverse of `hfft`."""
    return xp.conj(xp.rfft(x, n, axis, _OPPOSITE_NORMS.get(norm, norm)))


def _over_axes(x: Any, s: Ints, axes: Ints, norm: str, *, last: str, others: str) -> Any:
    if axes is None:
        axes = range(-x.ndim if s is None else -len(s), 0)
    if s is not None and len(s) != len(axes):
        raise InvalidValue(f"s has {len(s)} lengths, for {len(axes)} axes.")
    if last != others and not len(axes):
        raise InvalidValue("A real transform needs at least one axis.")
    steps = []
    for at, axis in enumerate(normalize_axis_index(each, x.ndim) for each in axes):
        n = None if s is None else x.shape[axis] if s[at] == -1 else s[at]
        steps.append((last if at == len(axes) - 1 else others, n, axis))
    # A real signal is the output of the last step, or the input of the first.
    for op, n, axis in steps if last == "irfft" else reversed(steps):
        x = xp[op](x, n, axis, norm)
    return x


@FFT.function
def fftn(x: Any, /, *, s: Ints = None, axes: Ints = None, norm: str = "backward") -> Any:
    """`fft` along each of `axes`, with the lengths `s`."""
    return _over_axes(x, s, axes, norm, last="fft", others="fft")


@FFT.function
def ifftn(x: Any, /, *, s: Ints = None, axes: Ints = None, norm: str = "backward") -> Any:
    """The inverse of `fftn`."""
    return _over_axes(x, s, axes, norm, last="ifft", others="ifft")


@FFT.function
def rfftn(x: Any, /, *, s: Ints = None, axes: Ints = None, norm: str = "backward") -> Any:
    """`rfft` along the last of `axes`, and `fft` along the others."""
    return _over_axes(x, s, axes, norm, last="rfft", others="fft")


@FFT.function
def irfftn(x: Any, /, *, s: Ints = None, axes: Ints = None, norm: str = "backward") -> Any:
    """The inverse of `rfftn`."""
    return _over_axes(x, s, axes, norm, last="irfft", others="ifft")


def _shifted(x: Any, axes: Any, direction: int) -> Any:
    axes = normalize_axis_tuple(range(x.ndim) if axes is None else axes, x.ndim)
    shifts = [direction * (x.shape[axis] // 2) for axis in axes]
    return np.roll(x, shifts, axes) if axes else xp.copy(x)


@FFT.function
def fftshift(x: Any, /, *, axes: int | Ints = None) -> Any:
    """Move the term of frequency zero to the middle."""
    return _shifted(x, axes, 1)


@FFT.function
def ifftshift(x: Any, /, *, axes: int | Ints = None) -> Any:
    """The inverse of `fftshift`."""
    return _shifted(x, axes, -1)


def _frequencies(cycles: Any, n: int, d: float, dtype: Any) -> Any:
    dtype = FLOAT64 if dtype is None else as_dtype(dtype)
    if kind_of(dtype) != "f":
        raise InvalidType(f"Frequencies are real floats, not {dtype}.")
    if as_int(n) < 1:
        raise InvalidValue(f"A transform has at least one point, not {n}.")
    return xp.astype(cycles / (n * float(d)), dtype)


@FFT.method
def fftfreq(
    namespace: Namespace, n: int, /, *, d: float = 1.0, dtype: Any = None, device: Device = None
) -> Any:
    """The frequency of each term of `fft`, for `n` points that are `d` apart."""
    cycles = arange(namespace, n, device=device)
    return _frequencies(xp.where(2 * cycles < n, cycles, cycles - n), n, d, dtype)


@FFT.method
def rfftfreq(
    namespace: Namespace, n: int, /, *, d: float = 1.0, dtype: Any = None, device: Device = None
) -> Any:
    """The frequency of each term of `rfft`, for `n` points that are `d` apart."""
    return _frequencies(arange(namespace, n // 2 + 1, device=device), n, d, dtype)
