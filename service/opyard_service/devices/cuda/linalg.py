"""The `linalg` of the GPU's namespace: CuPy's, made to compute and to fail as NumPy's does."""

import functools
from typing import Any

import cupy
import cupyx
import numpy as np

from opyard._dtypes import FLOAT64


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    return functools.partial(_in_doubles, getattr(cupy.linalg, name))


def _in_doubles(function: Any, *matrices: Any, **options: Any) -> Any:
    """Unless it is told to raise, CuPy ignores cuSOLVER's status, and gives what was left."""
    wide = [x.astype(np.promote_types(x.dtype, FLOAT64), copy=False) for x in matrices]
    with cupyx.errstate(linalg="raise"):
        return function(*wide, **options)


def solve(a: Any, b: Any) -> Any:
    """CuPy's does not broadcast."""
    if b.ndim == 1:
        return solve(a, b[:, None])[..., 0]
    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (cupy.broadcast_to(x, (*stack, *x.shape[-2:])) for x in (a, b))
    return _in_doubles(cupy.linalg.solve, a, b)


def inv(a: Any) -> Any:
    return solve(a, cupy.eye(a.shape[-1], dtype=a.dtype))
