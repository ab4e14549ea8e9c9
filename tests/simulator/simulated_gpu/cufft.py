"""cuFFT's batched transforms of one axis, by NumPy. Each `cufft*` function joins libcufft."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from . import memory, streams
from .state import Handle, Int, Pointer, Size, destroy, log, look_up, new_handle, put, require

INVALID_VALUE, EXECUTION_FAILED, NOT_SUPPORTED = 4, 6, 16
FORWARD = -1
WORK_BYTES = 4096


@dataclass
class Plan:
    points: int = 0
    batch: int = 0
    stream: int = 0
    work: int = 0


def cufftGetVersion(out: Pointer) -> None:
    put(out, Int, 12000)


def cufftCreate(out: Pointer) -> None:
    streams.check_unsafe("cufftCreate")
    put(out, Int, new_handle(Plan()))


def cufftDestroy(plan: Int) -> None:
    destroy(plan, Plan)


def cufftSetAutoAllocation(plan: Int, allocates: Int) -> None:
    require(not allocates, NOT_SUPPORTED, "a work area of cuFFT's own is not simulated")


def cufftMakePlan1d(plan: Int, points: Int, kind: Int, batch: Int, work_bytes: Pointer) -> None:
    require(points > 0 and batch > 0, INVALID_VALUE, f"{batch} transforms of {points} points")
    look_up(plan, Plan).points, look_up(plan, Plan).batch = points, batch
    put(work_bytes, Size, WORK_BYTES)


def cufftSetWorkArea(plan: Int, address: Pointer) -> None:
    look_up(plan, Plan).work = address


def cufftSetStream(plan: Int, stream: Handle) -> None:
    look_up(plan, Plan).stream = stream


def _execute(
    handle: int, source: int, target: int, dtypes: str, transform: Callable[..., np.ndarray]
) -> None:
    """`dtypes` are the input's and the output's. Beside a real side, the other holds a half."""
    plan, (given, made) = look_up(handle, Plan), map(np.dtype, dtypes)
    stream, n = streams.local_stream(plan.stream), plan.points
    pair = max(given.itemsize, made.itemsize)
    require(not (source % pair or target % pair), INVALID_VALUE, "the data is misaligned")

    def rows(address: int, dtype: np.dtype) -> np.ndarray:
        length = n // 2 + 1 if given != made and dtype.kind == "c" else n
        return memory.view(address, dtype, (plan.batch, length), (length, 1), stream.device)

    @np.errstate(all="ignore")
    def run() -> None:
        memory.view(plan.work, np.dtype("u1"), (WORK_BYTES,), (1,), stream.device)
        rows(target, made)[...] = transform(rows(source, given), n)

    stream.submit(run)
    log("fft", points=n, batch=plan.batch, stream=stream.handle)


def _unscaled_inverse(x: np.ndarray, n: int) -> np.ndarray:
    return np.fft.ifft(x, n, norm="forward")


def _from_half(x: np.ndarray, n: int) -> np.ndarray:
    """The result is undefined unless the input is Hermitian, and the input is not kept."""
    signal = np.fft.irfft(x, n, norm="forward")
    signal[x[:, [0] if n % 2 else [0, -1]].imag.any(axis=1)] = np.nan
    x[...] = np.nan
    return signal


def cufftExecC2C(plan: Int, source: Pointer, target: Pointer, direction: Int) -> None:
    _execute(plan, source, target, "FF", np.fft.fft if direction == FORWARD else _unscaled_inverse)


def cufftExecZ2Z(plan: Int, source: Pointer, target: Pointer, direction: Int) -> None:
    _execute(plan, source, target, "DD", np.fft.fft if direction == FORWARD else _unscaled_inverse)


def cufftExecR2C(plan: Int, source: Pointer, target: Pointer) -> None:
    _execute(plan, source, target, "fF", np.fft.rfft)


def cufftExecD2Z(plan: Int, source: Pointer, target: Pointer) -> None:
    _execute(plan, source, target, "dD", np.fft.rfft)


def cufftExecC2R(plan: Int, source: Pointer, target: Pointer) -> None:
    _execute(plan, source, target, "Ff", _from_half)


def cufftExecZ2D(plan: Int, source: Pointer, target: Pointer) -> None:
    _execute(plan, source, target, "Dd", _from_half)
