"""The calls with which each op is timed. Most follow from its schema."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from opyard_service.registry.op import Op


class Given(NamedTuple):
    """Stands for an array of the dtype that is being timed, unless it has its own."""

    shape: tuple[int, ...]
    below: int | None = None
    """It holds indices below this."""
    prepare: Callable[[np.ndarray], np.ndarray] = np.asarray

    def array(self, rng: np.random.Generator, dtype: np.dtype) -> np.ndarray:
        if self.below is not None:
            return rng.integers(0, self.below, self.shape)
        if dtype.kind in "bi":
            return self.prepare(rng.integers(0, 2 if dtype.kind == "b" else 30, self.shape, dtype))
        values = rng.uniform(0.1, 0.9, self.shape)
        values = values + 1j * rng.random(self.shape) if dtype.kind == "c" else values
        return self.prepare(values).astype(dtype)


class OpCall(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def call(*args: Any, **kwargs: Any) -> OpCall:
    return OpCall(args, kwargs)


def calls_of(op: Op, side: int) -> list[OpCall]:
    """Each has about `side` squared elements."""
    if op.name in _CALLS:
        return list(_CALLS[op.name](side))
    if any(each.name == "axis" for each in op.schema.attributes):
        return list(_along_each_axis(side))
    required = [each for each in op.schema.inputs if each.arity == "single"]
    return [call(*[Given((side, side))] * len(required))]


def dtypes_of(op: Op) -> list[str]:
    if op.name.startswith(("bitwise", "gcd")):
        return ["int32", "int64"]
    return [each for each in _DTYPES.get(op.name, _MAIN_DTYPES) if each in op.dtypes]


def _along_each_axis(n: int, *args: Any) -> Iterator[OpCall]:
    for shape in ((n * n,), (n, n), (n * n // 32, 32)):
        yield from (call(Given(shape), *args, axis=axis) for axis in range(len(shape)))


def _definite(x: np.ndarray) -> np.ndarray:
    return (x + x.mT.conj()) / x.shape[-1] / 4 + np.eye(x.shape[-1])


def _matrices(n: int, **kwargs: Any) -> Iterator[OpCall]:
    for shape in ((n // 8, n // 8), (n // 16, 32, 32), (4 * n, 4, 4)):
        yield call(Given(shape, prepare=_definite), **kwargs)


def _products(n: int) -> Iterator[OpCall]:
    side, rows = n // 8, n * n // 32
    for shapes in (
        ((side, side), (side, side)),
        ((n, n), (n,)),
        ((n,), (n, n)),
        ((n * n,), (n * n,)),
        ((rows, 32), (32,)),
        ((rows, 32), (32, 2)),
        ((8 * rows, 3), (3, 3)),
        ((rows, 4, 4), (rows, 4, 4)),
        ((n, 16, 16), (n, 16, 16)),
    ):
        yield call(*map(Given, shapes))


def _takes(n: int) -> Iterator[OpCall]:
    yield call(Given((n * n,)), Given((n * n,), n * n), axis=0)
    yield from (call(Given((n, n)), Given((n,), n), axis=axis) for axis in (0, 1))


def _scatters(n: int, *index_axis: int) -> Iterator[OpCall]:
    for places in (256, n * n):
        for reduce in (None, "add", "max"):
            indices = Given((n * n, *index_axis), places)
            yield call(Given((places,)), indices, Given((n * n,)), reduce=reduce)


def _images(n: int, channels: int = 16) -> Given:
    return Given((4, channels, n // 8, n // 8))


def _pools(n: int) -> list[OpCall]:
    return [call(_images(n), 2), call(_images(n), 3, 2, 1), call(_images(n), 5, 1, 2)]


def _resizes(n: int) -> Iterator[OpCall]:
    for side in (n // 20, n // 5):
        yield from (call(_images(n), (side, side), mode) for mode in ("nearest", "linear", "cubic"))


def _joins(n: int) -> list[OpCall]:
    return [call([Given((n, n))] * 2, axis=axis) for axis in (0, 1)]


_SCALE, _SEED = np.array(0.01, np.float32), np.array(0)
_CALLS: dict[str, Callable[[int], Any]] = {
    **dict.fromkeys(("cholesky", "det", "eig", "eigh", "eigvals", "eigvalsh"), _matrices),
    **dict.fromkeys(("inv", "qr", "slogdet", "svdvals"), _matrices),
    **dict.fromkeys(("avg_pool", "max_pool"), _pools),
    **dict.fromkeys(("concat", "stack"), _joins),
    **dict.fromkeys(("zeros", "ones"), lambda n: [call((n, n), dtype="float32")]),
    **dict.fromkeys(
        ("random_normal", "random_uniform"), lambda n: [call(_SEED, (n, n), "float32")]
    ),
    "arange": lambda n: [call(0, n * n)],
    "astype": lambda n: [call(Given((n, n)), to) for to in ("float16", "int16", "float64")],
    "attention": lambda n: [call(*[Given((1, 8, n // 4, 64))] * 3)],
    "batch_norm": lambda n: [call(_images(n), *[Given((16,))] * 4)],
    "bitcast": lambda n: [call(Given((n, n)), "uint8")],
    "clip": lambda n: [call(Given((n, n)), 0, 1)],
    "conv": lambda n: [call(_images(n), Given((16, 16, k, k))) for k in (1, 3)],
    "conv_transpose": lambda n: [call(_images(n // 2), Given((16, 16, 4, 4)), stride=2)],
    "dequantize": lambda n: [call(Given((n, n)), _SCALE)],
    "einsum": lambda n: [call([Given((n, n))] * 2, subscripts=s) for s in ("ij,ij->i", "ij,ji->")],
    "fold": lambda n: [call(Given((4, 36, (n // 8 - 2) ** 2)), (n // 8, n // 8), (3, 3))],
    "full": lambda n: [call((n, n), 2.5)],
    "full_like": lambda n: [call(Given((n, n)), 2)],
    "gather_nd": lambda n: [call(Given((n, n)), Given(s, n)) for s in ((n * n // 4, 2), (n, 1))],
    "group_norm": lambda n: [call(_images(n), num_groups=4)],
    "instance_norm": lambda n: [call(_images(n))],
    "matmul": _products,
    "pad": lambda n: [call(Given((n, n)), (2,) * 4, mode) for mode in ("constant", "reflect")],
    "quantize": lambda n: [call(Given((n, n)), _SCALE, dtype="int8")],
    "random_integers": lambda n: [call(_SEED, (n, n), 0, 1000)],
    "resize": _resizes,
    "rms_norm": lambda n: [call(Given((n, n)), eps=1e-5)],
    "scatter_along_axis": _scatters,
    "scatter_nd": lambda n: _scatters(n, 1),
    "searchsorted": lambda n: [
        call(Given((length,), prepare=np.sort), Given((n * n // 4,))) for length in (64, n * n // 4)
    ],
    "solve": lambda n: [call(x, x._replace(prepare=np.asarray)) for (x,), _ in _matrices(n)],
    "sum_by_index": lambda n: [call(Given((n * n,)), Given((n * n,), n), (n,))],
    "svd": partial(_matrices, full_matrices=False),
    "take": _takes,
    "take_along_axis": lambda n: [call(Given((n, n)), Given((n, n), n), axis=a) for a in (0, 1)],
    "topk": lambda n: _along_each_axis(n, 10),
    "unfold": lambda n: [call(_images(n, 4), (3, 3))],
    "unique_all": lambda n: [call(Given((n * n // 4,)))],
    "unique_consecutive": lambda n: [call(Given((n * n,), prepare=np.sort))],
    "update_at": lambda n: [call(Given((n * n,)), Given((n * n,), n * n), Given((n * n,)))],
    "update_slice": lambda n: [call(Given((n, n)), Given((n - 1, n)), [slice(1, None)])],
    "where": lambda n: [call(Given((n, n), 2), Given((n, n)), Given((n, n)))],
}
_MAIN_DTYPES = ("float32", "float64", "int32")
_FLOATS = _MAIN_DTYPES[:2]
_DTYPES = {
    **dict.fromkeys(("fft", "ifft", "irfft"), ("complex64", "complex128")),
    **dict.fromkeys(("real", "imag", "conj"), ("complex64",)),
    **dict.fromkeys(("abs", "multiply", "divide", "exp", "sum"), (*_MAIN_DTYPES, "complex64")),
    **dict.fromkeys(("all", "any", "nonzero"), ("bool", "float32")),
    **dict.fromkeys(("logical_and", "logical_or", "logical_xor", "logical_not"), ("bool",)),
    **dict.fromkeys(("zeros", "ones", "full", "quantize"), ("float32",)),
    **dict.fromkeys(("random_normal", "random_uniform", "random_integers", "arange"), ("int64",)),
    **dict.fromkeys(("max_pool", "resize", "fold", "unfold", "conv", "conv_transpose"), _FLOATS),
    "dequantize": ("int8",),
    "reciprocal": _FLOATS,
}
