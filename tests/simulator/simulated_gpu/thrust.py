"""The sorts that CuPy ships precompiled, by NumPy."""

import math
from importlib.metadata import version

import numpy as np
from packaging.version import Version

from . import memory, streams
from .state import Handle, Int, Long, Pointer, Size, log

# In the order of CuPy's type numbers.
DTYPES = [np.dtype(code) for code in "bBhHiIlLefdFD?"]
INDEX = np.dtype("i8")


def _rows(vector: int) -> tuple[tuple[int, int], bool]:
    """Read a shape from a `std::vector`. Return it as rows, and whether it has just one axis."""
    start, end = (Pointer * 2).from_address(vector)
    *leading, length = (Long * ((end - start) // 8)).from_address(start)
    return (math.prod(leading), length), not leading


def _order(values: np.ndarray, *, one_axis: bool) -> np.ndarray:
    if not (one_axis and values.dtype.char in "fd"):
        return np.argsort(values, kind="stable")
    # Thrust takes a radix sort here, which puts a NaN whose sign bit is set before everything.
    bits = np.where(values == 0, 0, values).view(f"i{values.itemsize}")
    return np.argsort(np.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits), kind="stable")


def argsort(
    kind: Int, indices: Pointer, data: Pointer, keys: Pointer, vector: Pointer, handle: Handle
) -> None:
    (shape, one_axis), stream = _rows(vector), streams.local_stream(handle)

    def run() -> None:
        values = memory.view(data, DTYPES[kind], shape, (shape[1], 1), stream.device)
        order = _order(values, one_axis=one_axis)
        values[...] = np.take_along_axis(values, order, axis=1)
        if indices:
            memory.view(indices, INDEX, shape, (shape[1], 1), stream.device)[...] = order

    stream.submit(run)
    log("sort", shape=shape, stream=stream.handle, captured=bool(stream.capture))


def sort(kind: Int, data: Pointer, keys: Pointer, vector: Pointer, handle: Handle) -> None:
    argsort(kind, 0, data, keys, vector, handle)


def lexsort(kind: Int, indices: Pointer, keys: Pointer, k: Size, n: Size, handle: Handle) -> None:
    stream = streams.local_stream(handle)

    def run() -> None:
        order = np.lexsort(memory.view(keys, DTYPES[kind], (k, n), (n, 1), stream.device))
        memory.view(indices, INDEX, (n,), (1,), stream.device)[...] = order

    stream.submit(run)


# From CuPy 14.3 on, the two take a last argument `descending`, which the server leaves false.
_FLAG = "b" * (Version(version("cupy-cuda13x")) >= Version("14.3"))
BY_SYMBOL = {
    f"_Z11thrust_sortiPvPmRKSt6vectorIlSaIlEElS_{_FLAG}": sort,
    f"_Z14thrust_argsortiPmPvS0_RKSt6vectorIlSaIlEElS0_{_FLAG}": argsort,
    "_Z14thrust_lexsortiPmPvmmlS0_": lexsort,
}
