"""Linear systems, inverses and determinants, all from a matrix's LU factors."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from opyard._array.array import Array
from opyard._core.dtypes import DType
from opyard._core.errors import InvalidValue
from opyard._core.spec import Spec, broadcast_shapes
from opyard_service.ir.rules import MIXED, AxisRule, broadcast_mappings
from opyard_service.ops import lapack
from opyard_service.ops.matrices import (
    deliver,
    fails_as,
    invertible,
    invertible_samples,
    lapack_workspace,
    matrix_op,
    real_dtype,
    square_matrices,
)
from opyard_service.registry.op import Call, Sample, sample

_SINGULAR = "Singular matrix: the system has no unique solution."


@matrix_op(workspace_rule=lapack_workspace(copies=2))
def solve(x1: Spec, x2: Spec) -> Spec:
    """The x for which x1 @ x is x2. Only an x2 with one axis is a vector."""
    stack, n = square_matrices(x1)
    if x2.shape[-2:][:1] != (n,):
        raise InvalidValue(f"x2 must be a vector of {n} elements, or matrices of {n} rows.")
    return Spec((*broadcast_shapes(stack, x2.shape[:-2]), *x2.shape[-2:]), x1.dtype)


@solve.reference
def solve_reference(xp: Any, x1: Any, x2: Any, *, out: Any) -> None:
    with fails_as(_SINGULAR):
        out[...] = xp.linalg.solve(x1, x2)


@solve.axes
def solve_axes(call: Call) -> AxisRule:
    x1, x2 = call.given
    stack = broadcast_shapes(x1.shape[:-2], x2.shape[:-2])
    of_x1, of_x2 = (broadcast_mappings(Spec(x.shape[:-2], x.dtype), stack) for x in (x1, x2))
    columns = (call.out.ndim - 1,) if x2.ndim > 1 else ()
    return AxisRule(((*of_x1, MIXED, MIXED), (*of_x2, MIXED, *columns)), linear=((1,),))


@solve.gradient
def solve_gradient(g: Array, out: Array, x1: Array, x2: Array) -> Any:
    if x2.ndim == 1:
        g, out = g[..., None], out[..., None]
    of_x2 = np.linalg.solve(x1.mT, g)
    return -of_x2 @ out.mT, of_x2[..., 0] if x2.ndim == 1 else of_x2


@solve.samples
def solve_samples(dtype: DType) -> Iterator[Sample]:
    for first, second in (
        ((6, 6), (6, 3)),
        ((5, 5), (5,)),
        ((3, 4, 4), (4,)),
        ((2, 1, 4, 4), (3, 4, 2)),
        ((0, 0), (0, 2)),
    ):
        yield sample(invertible(first, dtype), Spec(second, dtype))


@matrix_op(sample_rule=invertible_samples, workspace_rule=lapack_workspace(copies=2))
def inv(x: Spec) -> Spec:
    """The inverse of each matrix."""
    square_matrices(x)
    return Spec.of(x)


@inv.reference
def inv_reference(xp: Any, x: Any, *, out: Any) -> None:
    with fails_as("Singular matrix: it has no inverse."):
        out[...] = xp.linalg.inv(x)


@inv.gradient
def inv_gradient(g: Array, out: Array, x: Array) -> Any:
    return -out.mT @ g @ out.mT


@matrix_op(sample_rule=invertible_samples, workspace_rule=lapack_workspace(copies=1))
def det(x: Spec) -> Spec:
    """The determinant of each matrix."""
    return Spec(square_matrices(x)[0], x.dtype)


@det.reference
def det_reference(xp: Any, x: Any, *, out: Any) -> None:
    if lapack.would_hold_lock(xp, x, out.size):
        signs, logs = lapack.slogdet(x)
        out[...] = signs * np.exp(logs)
    else:
        out[...] = xp.linalg.det(x)


@det.gradient
def det_gradient(g: Array, out: Array, x: Array) -> Any:
    return (g * out)[..., None, None] * np.linalg.inv(x).mT


@matrix_op(
    outputs=("sign", "logabsdet"),
    sample_rule=invertible_samples,
    workspace_rule=lapack_workspace(copies=1),
)
def slogdet(x: Spec) -> tuple[Spec, Spec]:
    """The determinant's sign and the logarithm of its size: 0 and -inf, if x is singular."""
    stack, _ = square_matrices(x)
    return Spec(stack, x.dtype), Spec(stack, real_dtype(x))


@slogdet.reference
def slogdet_reference(xp: Any, x: Any, *, out: Any) -> None:
    by = lapack if lapack.would_hold_lock(xp, x, out[0].size) else xp.linalg
    deliver(by.slogdet(x), out)


@slogdet.gradient
def slogdet_gradient(g: list[Array], out: list[Array], x: Array) -> Any:
    return g[1][..., None, None] * np.linalg.inv(x).mT
