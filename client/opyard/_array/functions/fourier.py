"""`numpy.fft`, which is the standard's extension with positional options."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from opyard._array.functions.table import FUNCTIONS
from opyard._array.namespace import fft

Transform: TypeAlias = Callable[..., Any]


def _one_axis(transform: Transform, a: Any, n: Any = None, axis: int = -1, norm: Any = None) -> Any:
    return transform(a, n=n, axis=axis, norm=norm or "backward")


def _axes(transform: Transform, a: Any, s: Any = None, axes: Any = None, norm: Any = None) -> Any:
    return transform(a, s=s, axes=axes, norm=norm or "backward")


def _two_axes(
    transform: Transform, a: Any, s: Any = None, axes: Any = (-2, -1), norm: Any = None
) -> Any:
    return _axes(transform, a, s, axes, norm)


for _name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
    FUNCTIONS[getattr(np.fft, _name)] = functools.partial(_one_axis, getattr(fft, _name))
for _name in ("fft", "ifft", "rfft", "irfft"):
    _transform = getattr(fft, f"{_name}n")
    FUNCTIONS[getattr(np.fft, f"{_name}n")] = functools.partial(_axes, _transform)
    FUNCTIONS[getattr(np.fft, f"{_name}2")] = functools.partial(_two_axes, _transform)
FUNCTIONS[np.fft.fftshift] = lambda x, axes=None: fft.fftshift(x, axes=axes)
FUNCTIONS[np.fft.ifftshift] = lambda x, axes=None: fft.ifftshift(x, axes=axes)
