"""Spectra. The last axis of a signal holds the real part, and the imaginary one if there is any."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import FLOAT32, DType, widened
from opyard._core.errors import InvalidValue
from opyard_service.onnx.table.common import adapts
from opyard_service.ops.common import cast

MAX_BANDS = 8192


def _transformed(x: Array, length: int, *, inverse: bool, onesided: bool) -> Any:
    """Along the last axis but one."""
    if x.shape[-1] not in (1, 2):
        raise InvalidValue(f"The last axis has the length 1 or 2, not {x.shape[-1]}.")
    parts = cast(x, widened(x.dtype))
    signal = parts[..., 0] + parts[..., 1] * 1j if x.shape[-1] == 2 else parts[..., 0]
    if inverse and onesided:
        return cast(xp.irfft(signal, length)[..., None], x.dtype)
    bins = (xp.ifft if inverse else xp.fft)(signal, length)
    bins = bins[..., : length // 2 + 1] if onesided else bins
    return cast(xp.stack([xp.real(bins), xp.imag(bins)], axis=-1), x.dtype)


@adapts("DFT", to="fft")
def dft(
    x: Array,
    length: int | None = None,
    axis: int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    opset: int,
) -> Any:
    axis = normalize_axis_index((-2 if opset >= 20 else 1) if axis is None else axis, x.ndim)
    if axis == x.ndim - 1:
        raise InvalidValue("The last axis holds the parts of a complex number, and no signal.")
    if length is None:
        length = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    rows = x.swapaxes(axis, -2)
    result = _transformed(rows, length, inverse=bool(inverse), onesided=bool(onesided))
    return result.swapaxes(axis, -2)


@adapts("STFT", to="fft")
def stft(
    signal: Array,
    step: int,
    window: Array | None = None,
    length: int | None = None,
    *,
    onesided: int = 1,
) -> Any:
    signal = signal[..., None] if signal.ndim == 2 else signal  # as ONNX Runtime allows
    length = length or (signal.shape[1] if window is None else window.shape[0])
    if step < 1:
        raise InvalidValue(f"The step between frames is {step}.")
    starts = xp.arange(0, signal.shape[1] - length + 1, step)
    frames = xp.take(signal, starts[:, None] + xp.arange(length), axis=1)
    frames = frames if window is None else frames * window[:, None]
    return _transformed(frames, length, inverse=False, onesided=bool(onesided))


@adapts("MelWeightMatrix")
def mel_weights(
    bands: int,
    length: int,
    sample_rate: int,
    lowest: float,
    highest: float,
    *,
    output_datatype: DType = FLOAT32,
) -> Any:
    """A triangle for each band, between bins whose frequencies are evenly spaced in mels."""
    if not 0 < bands <= MAX_BANDS:
        raise InvalidValue(f"There are 1 to {MAX_BANDS:,} bands, not {bands:,}.")
    low, high = (2595 * math.log10(1 + hertz / 700) for hertz in (lowest, highest))
    mels = np.linspace(low, high, bands + 2, endpoint=False)
    edges = (length + 1) * 700 * (10 ** (mels / 2595) - 1) // sample_rate
    left, peak, right = edges[:-2], edges[1:-1], edges[2:]
    bins = xp.arange(length // 2 + 1)[:, None]
    slopes = xp.where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    return cast(xp.where(bins == peak, 1, xp.maximum(slopes, 0)), output_datatype)
