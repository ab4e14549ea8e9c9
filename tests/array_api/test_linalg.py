"""`xp.linalg` beside array-api-strict, and `np.linalg` on an Array beside NumPy."""

import math

import array_api_strict as strict
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opyard
from array_api.calls import parameters
from opyard_service.ops.tall_skinny import tall_skinny_svd
from support.ops_values import mapped, ordinary, several, wide

INEXACT = ["float32", "float64", "complex64", "complex128"]
MATRIX_ORDERS = ["fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf]
la = np.linalg


class Draws:
    """The arguments of one call, which share a dtype and a stack."""

    def __init__(self, draw):
        self.draw, self.dtype = draw, np.dtype(draw(st.sampled_from(INEXACT)))
        self.rng = np.random.default_rng(draw(st.integers(0, 2**32)))
        self.stack = self.one_of((), (), (3,), (2, 1), (0,))
        self.m, self.n = self.one_of(4, 1, 2, 5), self.one_of(3, 1, 2, 5)

    def one_of(self, *choices):
        return self.draw(st.sampled_from(choices))

    def options(self, **choices):
        return {name: self.one_of(*each) for name, each in choices.items()}

    def array(self, *shape):
        return ordinary(self.rng, shape, self.dtype)

    def matrices(self):
        return self.array(*self.stack, self.m, self.n)

    def definite(self):
        x = self.array(*self.stack, self.n, self.n)
        return x @ x.mT.conj() + np.diag(8 * np.arange(1, self.n + 1)).astype(self.dtype)

    def invertible(self):
        return np.roll(self.definite(), 1, axis=-1)

    def deficient(self):
        """The last row is the first."""
        x = self.matrices()
        return np.concat([x, x[..., :1, :]], axis=-2)

    def right_side(self):
        return self.array(*self.one_of((self.n,), (self.n, 2), (4, 1, 1, self.n, 3)))


CALLS = {
    "cholesky": lambda d: ([d.definite()], d.options(upper=[False, True])),
    "cross": lambda d: ([d.array(*d.stack, 3, 3), d.array(3, 3)], d.options(axis=[-1, -2])),
    "det": lambda d: ([d.invertible()], {}),
    "diagonal": lambda d: ([d.matrices()], d.options(offset=[0, 1, -2, 7])),
    "eig": lambda d: ([d.invertible()], {}),
    "eigh": lambda d: ([d.definite()], {}),
    "eigvals": lambda d: ([d.invertible()], {}),
    "eigvalsh": lambda d: ([d.definite()], {}),
    "inv": lambda d: ([d.invertible()], {}),
    "matmul": lambda d: ([d.matrices(), d.right_side()], {}),
    "matrix_norm": lambda d: ([d.matrices()], d.options(ord=MATRIX_ORDERS, keepdims=[False, True])),
    "matrix_power": lambda d: ([d.invertible() / 16, d.one_of(0, 1, 2, 5, 6, -1, -3)], {}),
    "matrix_rank": lambda d: ([d.deficient()], d.options(rtol=[None, 0.5, np.full(d.stack, 0.3)])),
    "matrix_transpose": lambda d: ([d.matrices()], {}),
    "outer": lambda d: ([d.array(d.m), d.array(d.n)], {}),
    "pinv": lambda d: ([d.deficient()], d.options(rtol=[1e-4, 0.5, np.full(d.stack, 0.3)])),
    "qr": lambda d: ([d.matrices()], d.options(mode=["reduced", "complete"])),
    "slogdet": lambda d: ([d.one_of(1, 0) * d.invertible()], {}),
    "solve": lambda d: ([d.invertible(), d.right_side()], {}),
    "svd": lambda d: ([d.matrices()], d.options(full_matrices=[False, True])),
    "svdvals": lambda d: ([d.matrices()], {}),
    "tensordot": lambda d: ([d.matrices(), d.array(d.m, d.n, 2)], d.options(axes=[2, 0])),
    "trace": lambda d: ([d.matrices()], d.options(offset=[0, 1, -2, 7])),
    "vecdot": lambda d: ([d.matrices(), d.array(d.m, d.n)], d.options(axis=[-1, -2])),
    "vector_norm": lambda d: (
        [d.matrices()],
        d.options(axis=[None, -1, (-2, -1)], keepdims=[False, True], ord=[2, 0, 1, 0.5, 3]),
    ),
}


def columns_up_to_phase(x, count):
    """Of a factor, only so many columns are determined, and each but for a factor of size 1."""
    x = x[..., :count]
    return x[..., :, None, :] * x.conj()[..., None, :, :]


def in_order(values, vectors=None):
    order = np.argsort(values.real + values.imag / math.pi, axis=-1)
    values = np.take_along_axis(values, order, -1)
    if vectors is None:
        return [values]
    return [values, columns_up_to_phase(np.take_along_axis(vectors, order[..., None, :], -1), None)]


DETERMINED = {
    "eig": in_order,
    "eigh": in_order,
    "eigvals": in_order,
    "qr": lambda q, r: [q @ r, abs(r), columns_up_to_phase(q, r.shape[-1])],
    "svd": lambda u, s, vh: [s, *(columns_up_to_phase(x, s.shape[-1]) for x in (u, vh.mT))],
}


def assert_agree(found, wanted, determined=None):
    assert getattr(found, "_fields", None) == getattr(wanted, "_fields", None)
    assert all(isinstance(each, opyard.Array) for each in several(found))
    found, wanted = ([np.asarray(each) for each in several(x)] for x in (found, wanted))
    assert [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in wanted]
    if determined:
        found, wanted = determined(*found), determined(*wanted)
    for ours, theirs in zip(found, wanted, strict=True):
        share = 200 * np.finfo(theirs.dtype).eps if theirs.dtype.kind in "fc" else 0
        largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=share * largest)


def called(namespace, name, call):
    args, kwargs = mapped(namespace.asarray, call)
    return getattr(namespace.linalg, name)(*args, **kwargs)


def test_the_extension_has_the_standards_functions_and_signatures(yard):
    assert yard.xp.linalg.__all__ == sorted(CALLS)
    assert len(CALLS) == 25
    for name in CALLS:
        assert parameters(getattr(yard.xp.linalg, name)) == parameters(getattr(strict.linalg, name))


@pytest.mark.parametrize("name", CALLS)
@settings(max_examples=8)
@given(data=st.data())
def test_a_function_matches_array_api_strict(yard, name, data):
    call = CALLS[name](Draws(data.draw))
    assert_agree(called(yard.xp, name, call), called(strict, name, call), DETERMINED.get(name))


RNG = np.random.default_rng(0)
SQUARE, TALL = RNG.standard_normal((2, 4, 4)), RNG.standard_normal((6, 3))
COMPLEX, WHOLE = SQUARE + 1j * SQUARE[::-1], np.array([[2, 1], [7, 4]], np.int8)
SINGULAR = np.array([[1.0, 2.0], [2.0, 4.0]])

NUMPY_SPELLINGS = {
    "svd values": (lambda x: la.svd(x, compute_uv=False), TALL),
    "svd, hermitian": (lambda x: la.svd(x, True, False, True), COMPLEX.real),
    "qr's r": (lambda x: abs(la.qr(x, "r")), TALL),
    "eigh, lower": (lambda x: la.eigh(x).eigenvalues, COMPLEX),
    "eigh, upper": (lambda x: abs(la.eigh(x, "U").eigenvectors), COMPLEX),
    "eigvalsh, upper": (lambda x: la.eigvalsh(x, UPLO="U"), SQUARE),
    "cholesky of one triangle": (lambda x: la.cholesky(x + 9 * np.eye(4), upper=True), SQUARE),
    "solve with a list": (lambda x: la.solve(x, [1, 2, 3, 4]), SQUARE),
    "solve with a NumPy matrix": (lambda x: la.solve(a=SQUARE[0], b=x), SQUARE),
    "integers": (lambda x: [la.inv(x), la.det(x), la.matrix_power(x, 3), la.norm(x, 1)], WHOLE),
    "pinv": (lambda x: [la.pinv(x), la.pinv(x, 0.6), la.pinv(x, rtol=None)], TALL),
    "pinv, hermitian": (lambda x: la.pinv(x, hermitian=True), SQUARE),
    "ranks": (lambda x: [la.matrix_rank(x), la.matrix_rank(x, 6), la.matrix_rank(x[0])], SINGULAR),
    "lstsq": (lambda x: la.lstsq(x, np.arange(6)), TALL),
    "lstsq of columns": (lambda x: la.lstsq(TALL, x**2, rcond=-1), TALL),
    "lstsq, deficient": (lambda x: la.lstsq(x[:, [0, 1, 0]], x[:, 2]), TALL),
    "lstsq, wide": (lambda x: la.lstsq(x.T, x[0]), TALL),
    "norms": (lambda x: [la.norm(x), la.norm(x, 3, 1), la.norm(x[0, 0], -np.inf)], COMPLEX),
    "matrix norms": (lambda x: [la.norm(x, o, (2, 0), True) for o in MATRIX_ORDERS], COMPLEX),
    "empty norms": (lambda x: [la.norm(x[:0], o) for o in ("fro", "nuc", 1, 2, np.inf)], TALL),
    "cond": (lambda x: [la.cond(x, p) for p in (None, -2, 1, "fro")], SQUARE),
    "cond, singular": (lambda x: [la.cond(x, 1), la.cond(0 * x)], SINGULAR),
    "multi_dot": (lambda x: la.multi_dot([x[0], x.T, x, x.T, x[:, 0]]), TALL),
    "cross": (lambda x: np.cross(x, [1, 2, 3]), TALL),
    "trace": (lambda x: [la.trace(x, offset=1), la.diagonal(x), la.vecdot(x, x)], SQUARE),
    "NaN in a system": (lambda x: [la.inv(x * np.nan), la.det(x * np.nan)], SQUARE),
}


@pytest.mark.parametrize(("function", "x"), NUMPY_SPELLINGS.values(), ids=NUMPY_SPELLINGS)
def test_numpys_spelling_matches_numpy(yard, function, x):
    with np.errstate(invalid="ignore"):
        assert_agree(function(yard.put(x)), function(x))


def test_a_traced_function_keeps_the_names_of_its_results(yard):
    def whiten(x):
        found = la.svd(x - x.mean(axis=0), full_matrices=False)
        return found.U @ found.Vh, la.slogdet(x.T @ x).logabsdet

    assert_agree(yard.using(fuse=False).jit(whiten)(yard.put(TALL)), whiten(TALL))


@pytest.mark.parametrize(
    ("function", "x", "message"),
    [
        (la.inv, SINGULAR, "Singular matrix"),
        (la.inv, np.stack([np.eye(2), SINGULAR]), "Singular matrix"),
        (lambda x: la.solve(x, x[0]), SINGULAR, "Singular matrix"),
        (la.cholesky, -np.eye(3), "not positive definite"),
        (la.cholesky, np.stack([np.eye(2), -np.eye(2)]), "not positive definite"),
        (la.svd, np.full((3, 3), np.nan), "NaN or an infinity"),
        (la.eigvals, np.full((3, 3), np.inf), "NaN or an infinity"),
        (la.eigh, np.full((3, 3), np.nan), "NaN or an infinity"),
        (la.det, TALL, "square, not 6 by 3"),
        (lambda x: la.matrix_power(x, 2), TALL, "square"),
        (la.qr, np.ones(3), "two axes"),
    ],
)
def test_a_bad_matrix_raises_numpys_error(yard, function, x, message):
    with pytest.raises(la.LinAlgError):
        function(x)
    with pytest.raises(la.LinAlgError, match=message) as caught:
        np.asarray(function(yard.put(x)))
    assert isinstance(caught.value, opyard.InvalidCall)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: la.solve(x, np.ones(3)), "vector of 4 elements"),
        (lambda x: la.qr(x, "raw"), "'reduced', 'complete'"),
        (lambda x: la.eigh(x, "both"), "UPLO"),
        (lambda x: la.norm(x, 3, (1, 2)), "no norm of the order 3"),
        (lambda x: la.norm(x, "fro", 1), "no norm of the order 'fro'"),
        (lambda x: la.norm(x, 1), "one axis or two"),
        (lambda x: la.cross(x, x), "3 elements"),
        (lambda x: la.pinv(x, 1, rtol=1), "not both"),
    ],
)
def test_a_bad_argument_is_named(yard, function, message):
    with pytest.raises(opyard.InvalidCall, match=message):
        function(yard.put(SQUARE))


def test_large_matrices_take_the_routines_for_them(yard):
    """A GPU has others than for small ones, and the CPU's BLAS gets its threads."""
    x = np.random.default_rng(0).standard_normal((410, 410)) + 60 * np.eye(410)
    stack = x[:80, :40].reshape(2, 40, 40)

    def function(x, stack):
        return [*la.slogdet(x), la.solve(x, x[0]), la.pinv(stack[:, :, :9]), la.svdvals(stack)]

    assert_agree(function(yard.put(x), yard.put(stack)), function(x, stack))


def tall_table(dtype, condition, scale=1.0):
    rng = np.random.default_rng(0)
    left, right = (la.qr(rng.standard_normal(shape)).Q for shape in ((9000, 30), (30, 30)))
    return (left * np.geomspace(scale, scale / condition, 30) @ right).astype(dtype)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("dtype", "condition", "scale"),
    [
        *(("float64", condition, 1) for condition in (1, 10, 1e6, 1e9, 1e20)),
        *(("float32", condition, 1) for condition in (10, 1e6, 1e20)),
        *(("float64", 10, scale) for scale in (1e-160, 1e200)),
    ],
)
def test_the_svd_of_a_tall_table_loses_no_digits(yard, dtype, condition, scale):
    x = tall_table(dtype, condition, scale)
    u, values, vh = (wide(each.numpy()) for each in la.svd(yard.put(x), full_matrices=False))
    allowed = 32 * np.finfo(dtype).eps
    np.testing.assert_allclose(values, la.svdvals(wide(x)), rtol=0, atol=allowed * scale)
    np.testing.assert_allclose(u * values @ vh, x, rtol=0, atol=allowed * scale)
    np.testing.assert_allclose([u.T @ u, vh @ vh.T], [np.eye(30)] * 2, rtol=0, atol=allowed)


@pytest.mark.parametrize("scale", [1, 1e200], ids=["by products", "by blocks"])
def test_the_svd_of_a_tall_table_has_numpys_signs(scale):
    x = tall_table("float64", 10, scale)
    found = np.empty_like(x), np.empty(30), np.empty((30, 30))
    with np.errstate(all="ignore"):
        tall_skinny_svd(np, x, found)
    expected = la.svd(x, full_matrices=False)
    for ours, theirs, unit in zip(found, expected, (1, scale, 1), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-12 * unit)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_the_svd_of_a_tall_table_refuses_what_is_not_finite(yard, bad):
    x = tall_table("float32", 10)
    x[-1, 17] = bad
    with pytest.raises(la.LinAlgError, match="NaN or an infinity"):
        yard.ops.svd(x, full_matrices=False)


def test_the_gradient_of_eigenvalues_exists_where_they_are_equal(yard):
    gradient = yard.using(fuse=False).jit(opyard.grad(lambda x: (la.eigh(x)[0] ** 2).sum()))
    np.testing.assert_allclose(gradient(np.eye(3)), 2 * np.eye(3), atol=1e-15)
