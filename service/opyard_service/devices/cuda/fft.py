"""The `fft` of the GPU's namespace: CuPy's, mended where it differs from NumPy's."""

import functools
from typing import Any

import cupy

_MOST_KEPT_BYTES = 2**22  # in the work areas of cached plans, which nothing else could reclaim


def _transform(name: str, x: Any, *, out: Any, **options: Any) -> None:
    plans = cupy.fft.config.get_plan_cache()
    try:
        out[...] = getattr(cupy.fft, name)(x, **options)
    finally:
        if plans.get_curr_memsize() > _MOST_KEPT_BYTES:
            cupy.cuda.get_current_stream().synchronize()
            plans.clear()


fft = functools.partial(_transform, "fft")
ifft = functools.partial(_transform, "ifft")


def rfft(x: Any, **options: Any) -> None:
    """cuFFT reads real numbers in aligned pairs, and a view may start at any of them."""
    _transform("rfft", x.copy() if x.data.ptr % (2 * x.itemsize) else x, **options)


def irfft(x: Any, *, out: Any, axis: int, **options: Any) -> None:
    """A term that is its own mirror image must be real. NumPy ignores its imaginary part."""
    terms, points = x.swapaxes(axis, -1).copy(), out.shape[axis]
    terms.imag[..., 0] = 0
    if points % 2 == 0:
        terms.imag[..., points // 2 :] = 0
    _transform("irfft", terms, out=out.swapaxes(axis, -1), **options)
