"""The reductions of the GPU's namespace: CuPy's, made to use the whole card."""

import functools
import math
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

_RESULTS_TO_FILL_A_GPU = 2**17
_LEAST_TERMS = 16  # of a partial result
_LEAST_PARTS = 64  # below which a second round costs more than it saves


def _in_two_rounds(
    reduce: Callable[..., Any], x: Any, axis: Any = None, keepdims: bool = False, **options: Any
) -> Any:
    """CuPy gives a result to one block at most, so few results would leave most blocks idle. The
    first round then cuts the longest axis into rows of `parts`, and reduces down their columns."""
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    terms, longest = (
        math.prod(x.shape[at] for at in axes),
        max(axes, key=x.shape.__getitem__, default=0),
    )
    wanted = _RESULTS_TO_FILL_A_GPU * terms // max(x.size, 1)
    parts = min(wanted, terms // _LEAST_TERMS, x.shape[longest]) if axes else 0
    if parts < _LEAST_PARTS:
        return reduce(x, axis=axis, keepdims=keepdims, **options)
    rows, rest = cupy.split(x, [x.shape[longest] // parts * parts], longest)
    rows = rows.reshape(*x.shape[:longest], -1, parts, *x.shape[longest + 1 :])
    shifted = tuple(at + (at > longest) for at in axes)
    partials = reduce(rows, axis=shifted, keepdims=True, **options).squeeze(longest)
    if rest.size:
        others = tuple(at for at in axes if at != longest)
        rest = reduce(rest, axis=others, keepdims=True, **options)
        partials = cupy.concatenate([partials, rest], longest)
    return reduce(partials, axis=axis, keepdims=keepdims, **options)


BY_NAME: dict[str, Callable[..., Any]] = {
    name: functools.partial(_in_two_rounds, getattr(cupy, name))
    for name in ("sum", "prod", "max", "min", "any", "all")
}

_position_if_extreme = cupy.ElementwiseKernel(
    "T x, T extreme, I position, I length",
    "I found",
    "found = x == extreme || x != x ? position : length",
    "opyard_position_if_extreme",
)


def _first_extreme(name: str, x: Any, axis: int | None = None, keepdims: bool = False) -> Any:
    """Of several NaNs, CuPy gives any."""
    if axis is None:
        return _first_extreme(name, x.ravel(), 0).reshape((1,) * x.ndim * keepdims)
    length = np.promote_types(np.min_scalar_type(x.shape[axis]), np.uint32).type(x.shape[axis])
    positions = cupy.arange(length, dtype=length.dtype).reshape(-1, *[1] * (~axis % x.ndim))
    extreme = BY_NAME[name](x, axis=axis, keepdims=True)
    found = _position_if_extreme(x, extreme, positions, length)
    return BY_NAME["min"](found, axis=axis, keepdims=keepdims).astype(np.int64)


BY_NAME |= {f"arg{name}": functools.partial(_first_extreme, name) for name in ("max", "min")}
