"""Factors, eigenvalues and singular values. A vector's sign is the device's choice."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from opyard._array.array import Array
from opyard._core.dtypes import DType, as_dtype, result_type
from opyard._core.errors import Rejected
from opyard._core.spec import Spec
from opyard_service.ops import lapack
from opyard_service.ops.common import one_of
from opyard_service.ops.matrices import (
    converging,
    definite,
    definite_samples,
    deliver,
    fails_as,
    invertible,
    lapack_workspace,
    matrices,
    matrix_op,
    real_dtype,
    square_matrices,
)
from opyard_service.ops.tall_skinny import is_tall_skinny, tall_skinny_svd, tall_skinny_workspace
from opyard_service.registry.op import Call, Layout, Sample, sample


def _halved_below(x: Any) -> Any:
    """The lower triangle, with half of the diagonal."""
    return (np.tril(x) + np.tril(x, -1)) / 2


def _as_read(g: Any) -> Any:
    """A symmetric matrix's gradient, for the lower triangle that stood for all of it."""
    return _halved_below(g + g.mT)


def _over(pull: Any, gap: Any) -> Any:
    """Vectors with no gap between their values have no derivative, which matters only if used."""
    return pull / np.where((gap == 0) & (pull == 0), 1, gap)


def _turning(vectors: Any, g: Any, values: Any) -> Any:
    """What the gradient `g` of eigenvectors adds to that of their matrix, in their own basis."""
    overlaps = vectors.mT @ g
    return _over(overlaps - overlaps.mT, values[..., None, :] - values[..., None])


def _oblong_samples(dtype: DType, **other_form: Any) -> Iterator[Sample]:
    whole = invertible((3, 7, 7), dtype)
    for x in (whole[0, :, :4], whole[0, 1:4], whole[..., :3], whole[:, 1:3], whole[0, :3, :0]):
        yield sample(x.copy())
        if other_form:
            yield sample(x.copy(), **other_form)


@matrix_op(workspace_rule=lapack_workspace(copies=1))
def cholesky(x: Spec, *, upper: bool = False) -> Spec:
    """The triangular factor of a positive definite matrix, of which it reads that triangle."""
    square_matrices(x)
    return Spec.of(x)


@cholesky.reference
def cholesky_reference(xp: Any, x: Any, *, out: Any, upper: bool) -> None:
    if upper:
        x, out = x.swapaxes(-2, -1), out.swapaxes(-2, -1)
    with fails_as("Matrix is not positive definite."):
        if lapack.is_factored_in_place(xp, out):
            lapack.cholesky(x, out)
        else:
            out[...] = xp.linalg.cholesky(x)


@cholesky.gradient
def cholesky_gradient(g: Array, out: Array, x: Array, *, upper: bool) -> Any:
    if upper:
        return cholesky_gradient(g.mT, out.mT, x.mT, upper=False).mT
    inverse = np.linalg.inv(out)
    return _as_read(inverse.mT @ _halved_below(out.mT @ g) @ inverse)


@cholesky.samples
def cholesky_samples(dtype: DType) -> Iterator[Sample]:
    yield from definite_samples(dtype)
    yield sample(definite((2, 5, 5), dtype), upper=True)


@matrix_op(outputs=("Q", "R"), workspace_rule=lapack_workspace(copies=3))
def qr(x: Spec, *, mode: str = "reduced") -> tuple[Spec, Spec]:
    """Orthonormal columns and an upper triangle, whose product is x. A "complete" Q is square."""
    one_of("mode", mode, ("reduced", "complete"))
    stack, m, n = matrices(x)
    k = m if mode == "complete" else min(m, n)
    return Spec((*stack, m, k), x.dtype), Spec((*stack, k, n), x.dtype)


@qr.reference
def qr_reference(xp: Any, x: Any, *, out: Any, mode: str) -> None:
    if lapack.would_hold_lock(xp, x, math.prod(x.shape[:-2]) * min(x.shape[-2:])):
        lapack.qr(x, out, is_complete=mode == "complete")
    else:
        deliver(xp.linalg.qr(x, mode=mode), out)


@qr.samples
def qr_samples(dtype: DType) -> Iterator[Sample]:
    return _oblong_samples(dtype, mode="complete")


def _svd_workspace(call: Call, layout: Layout) -> int:
    if is_tall_skinny(call[0]) and not call.attrs["full_matrices"]:
        return tall_skinny_workspace(*call[0].shape)
    return lapack_workspace(copies=3, squares=5)(call, layout)


@matrix_op(outputs=("U", "S", "Vh"), workspace_rule=_svd_workspace)
def svd(x: Spec, *, full_matrices: bool = True) -> tuple[Spec, Spec, Spec]:
    """The singular value decomposition, with the largest value first."""
    stack, m, n = matrices(x)
    k = min(m, n)
    left, right = ((m, m), (n, n)) if full_matrices else ((m, k), (k, n))
    values = Spec((*stack, k), real_dtype(x))
    return Spec((*stack, *left), x.dtype), values, Spec((*stack, *right), x.dtype)


@svd.reference
def svd_reference(xp: Any, x: Any, *, out: Any, full_matrices: bool) -> None:
    if is_tall_skinny(x) and not full_matrices:
        tall_skinny_svd(xp, x, out)
    else:
        with converging(xp, x, "SVD"):
            deliver(xp.linalg.svd(x, full_matrices=full_matrices), out)


@svd.gradient
def svd_gradient(g: list[Array], out: list[Array], x: Array, *, full_matrices: bool) -> Any:
    (of_u, of_values, of_vh), (u, values, vh), (m, n) = g, out, x.shape[-2:]
    if full_matrices and m != n:
        raise Rejected(
            "The op svd has no gradient rule for the full matrices of an oblong one, since they "
            "are not unique. Pass full_matrices=False, or use svdvals."
        )
    squares, row = values * values, values[..., None, :]
    core = _turning(u, of_u, squares) * row + row.mT * _turning(vh.mT, of_vh.mT, squares)
    within = (u * of_values[..., None, :] + u @ core) @ vh
    if m > n:
        return within + _over(of_u - u @ (u.mT @ of_u), row) @ vh
    return within + u @ _over(of_vh - of_vh @ vh.mT @ vh, row.mT) if m < n else within


@svd.samples
def svd_samples(dtype: DType) -> Iterator[Sample]:
    return _oblong_samples(dtype, full_matrices=False)


@matrix_op(sample_rule=_oblong_samples, workspace_rule=lapack_workspace(copies=1))
def svdvals(x: Spec) -> Spec:
    """The singular values, with the largest first."""
    stack, m, n = matrices(x)
    return Spec((*stack, min(m, n)), real_dtype(x))


@svdvals.reference
def svdvals_reference(xp: Any, x: Any, *, out: Any) -> None:
    with converging(xp, x, "SVD"):
        if lapack.would_hold_lock(xp, x, out.size):
            lapack.svdvals(x, out)
        else:
            out[...] = xp.linalg.svd(x, compute_uv=False)


@svdvals.gradient
def svdvals_gradient(g: Array, out: Array, x: Array) -> Any:
    u, _, vh = np.linalg.svd(x, full_matrices=False)
    return u * g[..., None, :] @ vh


@matrix_op(
    outputs=("eigenvalues", "eigenvectors"),
    sample_rule=definite_samples,
    workspace_rule=lapack_workspace(copies=4),
)
def eigh(x: Spec) -> tuple[Spec, Spec]:
    """A Hermitian matrix's eigenvalues, ascending, and its eigenvectors as columns.

    Only the lower triangle is read.
    """
    return eigvalsh.infer(x), Spec.of(x)


@eigh.reference
def eigh_reference(xp: Any, x: Any, *, out: Any) -> None:
    with converging(xp, x, "Eigenvalues", is_lower=True):
        deliver(xp.linalg.eigh(x), out)


@eigh.gradient
def eigh_gradient(g: list[Array], out: list[Array], x: Array) -> Any:
    (of_values, of_vectors), (values, vectors) = g, out
    turned = vectors @ _turning(vectors, of_vectors, values) / 2
    return _as_read((vectors * of_values[..., None, :] + turned) @ vectors.mT)


@matrix_op(sample_rule=definite_samples, workspace_rule=lapack_workspace(copies=2))
def eigvalsh(x: Spec) -> Spec:
    """A Hermitian matrix's eigenvalues, ascending. Only the lower triangle is read."""
    stack, n = square_matrices(x)
    return Spec((*stack, n), real_dtype(x))


@eigvalsh.reference
def eigvalsh_reference(xp: Any, x: Any, *, out: Any) -> None:
    with converging(xp, x, "Eigenvalues", is_lower=True):
        out[...] = xp.linalg.eigvalsh(x)


@eigvalsh.gradient
def eigvalsh_gradient(g: Array, out: Array, x: Array) -> Any:
    _, vectors = np.linalg.eigh(x)
    return _as_read(vectors * g[..., None, :] @ vectors.mT)


def _general_samples(dtype: DType) -> Iterator[Sample]:
    for shape in ((5, 5), (3, 4, 4), (2, 0, 0)):
        yield sample(invertible(shape, dtype))


@matrix_op(
    outputs=("eigenvalues", "eigenvectors"),
    sample_rule=_general_samples,
    workspace_rule=lapack_workspace(copies=3),
)
def eig(x: Spec) -> tuple[Spec, Spec]:
    """Eigenvalues in any order, and eigenvectors as columns. Both are always complex."""
    values = eigvals.infer(x)
    return values, Spec(x.shape, values.dtype)


@eig.reference
def eig_reference(xp: Any, x: Any, *, out: Any) -> None:
    with converging(xp, x, "Eigenvalues"):
        deliver(xp.linalg.eig(x), out)


@matrix_op(sample_rule=_general_samples, workspace_rule=lapack_workspace(copies=1))
def eigvals(x: Spec) -> Spec:
    """Eigenvalues in any order. They are always complex."""
    stack, n = square_matrices(x)
    return Spec((*stack, n), result_type(x.dtype, as_dtype("complex64")))


@eigvals.reference
def eigvals_reference(xp: Any, x: Any, *, out: Any) -> None:
    with converging(xp, x, "Eigenvalues"):
        out[...] = xp.linalg.eigvals(x)
