"""Calls of every reference kernel that are large enough to show the memory that it takes."""

import numpy as np

from opyard import Spec
from support.ops_values import kind

N = 2**22
PRIME = 1_000_003
DTYPES = [np.dtype(name) for name in ("bool", "int8", "float16", "float32", "complex128")]


def indices(shape, length, dtype="int32"):
    return np.random.default_rng(0).integers(0, length, shape).astype(dtype)


def definite(shape, dtype):
    noise = np.random.default_rng(0).random(shape)
    return (noise + noise.mT + 2 * shape[-1] * np.eye(shape[-1])).astype(dtype)


def call(*args, **kwargs):
    return args, kwargs


def unary(dtype):
    yield call(Spec((N,), dtype))


def binary(dtype):
    yield call(Spec((N // 64, 64), dtype), np.ones(64, dtype))


def along_axes(dtype, *args, **kwargs):
    yield call(Spec((N,), dtype), *args, axis=0, **kwargs)
    yield call(Spec((N // 64, 64), dtype), *args, axis=1, **kwargs)
    yield call(Spec((4, N // 4), dtype), *args, axis=0, **kwargs)
    yield call(Spec((N // 4, 4), dtype), *args, axis=0, **kwargs)


def reductions(dtype):
    yield from along_axes(dtype)
    yield call(Spec((N // 64, 64), dtype))


def sorts(dtype):
    yield from along_axes(dtype)
    yield call(Spec((N,), dtype), descending=True)


def topk(dtype):
    yield from along_axes(dtype, 3)
    yield call(Spec((N,), dtype), N // 4, largest=False)


def transforms(dtype):
    if kind(dtype) in "fc":
        for length in (2**20, PRIME):
            yield call(Spec((length,), dtype), n=length)
            yield call(Spec((length // 2, 5), dtype), n=length // 2, axis=0, norm="ortho")
        yield call(Spec((4096, 257), dtype))
        yield call(Spec((3,), dtype), n=PRIME)


def squares(dtype):
    if dtype.itemsize >= 4:
        yield call(definite((900, 900), dtype))
        yield call(definite((2**15, 4, 4), dtype))


def oblongs(dtype, **other_form):
    yield from squares(dtype)
    if dtype.itemsize >= 4:
        for shape in ((40_000, 50), (50, 40_000), (1200, 600)):
            yield call(Spec(shape, dtype), **other_form)
        yield call(Spec((1500, 20), dtype))


def qr(dtype):
    yield from oblongs(dtype)
    if dtype.itemsize >= 4:
        yield call(Spec((1500, 20), dtype), mode="complete")


def solve(dtype):
    for (x,), _ in squares(dtype):
        yield call(x, Spec(x.shape, dtype))
        yield call(definite((4, 4), dtype), Spec((4, N // 8), dtype))


def matmul(dtype):
    for m, k, n in ((N // 8, 8, 4), (2, N // 2, 2), (1024, 2, 2048), (1, 2048, 2048)):
        yield call(Spec((m, k), dtype), Spec((k, n), dtype))
    if kind(dtype) in "fc":
        yield call(Spec((700, 4100), dtype), Spec((4100, 700), dtype))


def take(dtype):
    yield call(Spec((N // 64, 64), dtype), indices(5, 64), axis=0)
    yield call(Spec((N // 64, 64), dtype), indices(N, N))
    yield call(Spec((4, 64), dtype), indices(N // 4, 64), axis=1)


def take_along_axis(dtype):
    yield call(Spec((N,), dtype), indices(N, N), axis=0)
    yield call(Spec((N, 1), dtype), indices((1, 1), 1), axis=1)


def gather_nd(dtype):
    yield call(Spec((N // 64, 64), dtype), indices((N // 2, 2), 64))
    yield call(Spec((N // 4, 4), dtype), indices((N // 4, 1), 4), batch_dims=1)


def scatter_nd(dtype):
    for reduce in (None, "add"):
        yield call(Spec((N,), dtype), indices((N, 1), N), Spec((N,), dtype), reduce=reduce)
        yield call(Spec((2, N), dtype), indices((1, 1), 2), Spec((N,), dtype), reduce=reduce)


def scatter_along_axis(dtype):
    for reduce in (None, "add"):
        yield call(Spec((N,), dtype), indices(N, N), Spec((N,), dtype), 0, reduce=reduce)
        yield call(Spec((N, 1), dtype), indices((1, 1), 1), Spec((1, 1), dtype), 1, reduce=reduce)


def sum_by_index(dtype):
    yield call(Spec((N,), dtype), indices(N, N), (N,), axis=0)
    yield call(Spec((N // 2, 1), dtype), indices((1, 1), 2), (N // 2, 2), axis=1)


def pad(dtype):
    yield call(Spec((N // 64, 64), dtype), (1, 1, 2, 2))
    yield call(Spec((9,), dtype), (N, N), mode="reflect")
    yield call(Spec((2048, 2), dtype), (0, 0, 0, 2048), mode="wrap")


def unique_all(dtype):
    x = indices(N, 2**15).astype(dtype)
    yield call(x, size=len(np.unique(x)))


def unique_consecutive(dtype):
    yield call((np.arange(N) % 2).astype(dtype), size=N)


def made(*args):
    return lambda dtype: [call(*args, dtype=dtype)]


LARGE_CALLS = {
    "require": lambda dtype: [call(np.ones(N, dtype))],
    **dict.fromkeys(("sum", "prod", "max", "min", "argmax", "argmin", "any", "all"), reductions),
    **dict.fromkeys(("cumulative_sum", "cumulative_prod"), along_axes),
    **dict.fromkeys(("sort", "argsort"), sorts),
    **dict.fromkeys(("fft", "ifft", "rfft", "irfft"), transforms),
    **dict.fromkeys(("cholesky", "eigh", "eigvalsh", "eig", "eigvals"), squares),
    **dict.fromkeys(("inv", "det", "slogdet"), squares),
    **{each.__name__: each for each in (topk, qr, solve, matmul, take, take_along_axis, gather_nd)},
    **{each.__name__: each for each in (scatter_nd, scatter_along_axis, sum_by_index)},
    **{each.__name__: each for each in (pad, unique_all, unique_consecutive)},
    **dict.fromkeys(("zeros", "ones"), made((N,))),
    "full": made((N,), 1),
    "arange": lambda dtype: [call(N, dtype=dtype)] * (dtype == "float32"),
    "svd": lambda dtype: oblongs(dtype, full_matrices=False),
    "svdvals": oblongs,
    "astype": lambda dtype: [call(Spec((N,), dtype), to) for to in ("int16", "bfloat16")],
    "bitcast": lambda dtype: [call(Spec((N,), dtype), to) for to in ("int32", "bool")],
    "where": lambda dtype: [call(Spec((N,), "bool"), *[Spec((N,), dtype)] * 2)],
    "concat": lambda dtype: [call([Spec((N // 64, 64), dtype)] * 2, axis=1)],
    "update_slice": lambda dtype: [call(Spec((N,), dtype), Spec((N - 1,), dtype), [slice(1, N)])],
    "update_at": lambda dtype: [call(Spec((N,), dtype), indices(N, N), Spec((), dtype))],
    "searchsorted": lambda dtype: [
        call(np.ones(n, dtype), Spec((N + 5 - n,), dtype)) for n in (5, N)
    ],
    "nonzero": lambda dtype: [call(np.ones((N // 64, 64), dtype), size=N)],
    "unfold": lambda dtype: [call(Spec((1, 1, N // 2), dtype), (2,))],
    "fold": lambda dtype: [call(Spec((1, 2, N // 2), dtype), (N // 2 + 1,), (2,))],
    "to_sbp": lambda dtype: [call(Spec((N,), dtype), "B")],
}
"""By op. One that is not here has only a tensor or two as its arguments."""
