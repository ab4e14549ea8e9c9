"""NumPy's functions and methods on an Array, with NumPy as the oracle."""

import copy

import numpy as np
import pytest

import opyard

RNG = np.random.default_rng(0)
X = RNG.standard_normal((2, 3, 4), np.float32)
N = RNG.integers(-5, 20, (3, 4), np.int32)
GAPS = np.array([np.nan, np.inf, -np.inf, 1], np.float32)

# Each is evaluated with x = X and n = N.
EXPRESSIONS = """
    np.sum(x), np.sum(n, 0), np.sum(x, (0, -1), np.float64, keepdims=True), np.sum(n > 0)
    np.prod(x, 1), np.prod(n, axis=1, dtype=float), np.count_nonzero(n, axis=0)
    np.mean(x), np.mean(n, 1), np.mean(x, 0, np.float64), np.mean(n, dtype=np.float32)
    np.mean(x * 9, dtype=int), np.mean(n * 20, 1, np.int8), np.mean(n, 0, np.uint8, keepdims=True)
    np.var(x * 9, 1, int, ddof=1), np.var(n, dtype=np.int16), np.std(x * 9, dtype=int)
    np.var(x, 1), np.var(n, ddof=1), np.std(x, -1, keepdims=True), np.std(x, correction=1)
    np.max(x), np.amax(n, 0), np.min(x, (1, 2)), np.amin(x, 1, keepdims=True), np.ptp(n, 1)
    x.max(initial=9), n.min(1, initial=2.5), x[:0].max(0, initial=-np.inf), n[n < 0].min(initial=7)
    np.linalg.solve(n[:, 1:], n), np.linalg.inv(n[:, 1:]), np.linalg.det(x[..., 1:])
    np.linalg.slogdet(n[:, 1:]).sign, np.linalg.cholesky(n @ n.T), abs(np.linalg.qr(n).R)
    np.linalg.svd(x).S, np.linalg.svdvals(n), np.linalg.pinv(n), np.linalg.matrix_rank(x)
    np.linalg.eigh(n @ n.T)[0], np.linalg.eigvalsh(n @ n.T), np.linalg.matrix_power(n[:, 1:], 2)
    abs(np.linalg.eig(n[:, 1:])[0]).max(), abs(np.linalg.eigvals(n[:, 1:])).min()
    np.linalg.lstsq(n, n[:, 0])[0], np.linalg.cond(n), np.linalg.matrix_norm(x, ord=1)
    np.linalg.cross(n[0, 1:], n.T), np.linalg.multi_dot([n, n.T, n]), np.linalg.matmul(x, n.T)
    np.fft.fft(n), np.fft.ifft(n), np.fft.rfft(n), np.fft.irfft(n), np.fft.hfft(n), np.fft.ihfft(n)
    np.fft.fft2(n), np.fft.ifft2(n), np.fft.rfft2(n), np.fft.irfft2(n), np.fft.fftshift(x)
    np.fft.fftn(n), np.fft.ifftn(n), np.fft.rfftn(n), np.fft.irfftn(n), np.fft.ifftshift(x)
    np.asarray([np.may_share_memory(x, each) for each in (x.T, n, x.copy(), GAPS)]) * n
    np.argmax(x), np.argmax(n, 1), np.argmin(x, axis=1, keepdims=True)
    np.any(n > 18), np.any(n, 0), np.all(x > -1, axis=-1, keepdims=True)
    np.nansum(x * GAPS[[0, 3, 3, 3]], 2), np.nanmean(x * GAPS[[0, 3, 3, 3]], 2), np.nanmean(n)
    np.average(x), np.average(x, 1, [1, 2, 3]), np.average(n, weights=n + 6)
    np.average(N, 1, x[0, 0] ** 2, keepdims=True)
    np.median(x), np.median(n, 0), np.median(x, (0, 2), keepdims=True), np.median(x * GAPS, 2)
    np.cumsum(x), np.cumsum(n, 0), np.cumsum(n > 0, -1), np.cumsum(x[:1], 0), np.cumsum(x[:0])
    np.cumprod(x, 2), np.cumsum(n, dtype=np.int8), np.cumprod(n.astype(np.uint8), 0)
    np.linalg.norm(x), np.linalg.norm(n, axis=1), np.linalg.norm(x, axis=-1, keepdims=True)
    [np.linalg.norm(x, order, 1) for order in (0, 1, 2, 3, np.inf, -np.inf)]
    np.linalg.norm(n, "fro"), np.linalg.vector_norm(x, ord=1), np.linalg.norm(x + 1j)
    np.where(x > 0, x, 0), np.where(n, 1.5, x), np.where(N > 3, n, -1), np.where(x > 0, 1, 0)
    np.clip(x, -0.5, 0.5), np.clip(n, None, 3), np.clip(x, min=0), np.clip(X, -1, n)
    np.round(x), np.round(x, 2), np.around(n, -1), np.round(n, 1), np.round(x * 100, -1)
    np.isclose(x, x + 1e-7), np.isclose(n, 3), np.isclose(x * GAPS, X * GAPS, equal_nan=True)
    np.allclose(x, X), np.allclose(N, n + 1), np.array_equal(n, N), np.array_equal(n, x)
    np.array_equal(x * GAPS, x * GAPS), np.array_equal(x * GAPS, x * GAPS, equal_nan=True)
    np.nan_to_num(x * GAPS), np.nan_to_num(x * GAPS, nan=1, posinf=2, neginf=-3), np.nan_to_num(n)
    np.real(x + 2j), np.imag(x + 2j), np.real(n), np.imag(n), np.iscomplexobj(x), np.isrealobj(x)
    np.astype(x, np.int8), np.astype(n, np.int32, copy=False), np.copy(x)
    np.shape(x), np.ndim(x), np.size(x), np.size(x, 1), np.result_type(x, 1.0, np.int8)
    np.reshape(x, (4, -1)), np.ravel(x.T), np.transpose(x), np.transpose(x, (1, -1, 0))
    np.matrix_transpose(x), np.swapaxes(x, 0, 2), np.swapaxes(x, -1, -2), np.swapaxes(n, 1, 1)
    np.moveaxis(x, 0, -1), np.moveaxis(x, (0, 1), (2, 0)), np.flip(x), np.flip(x, 1)
    np.expand_dims(x, (0, -1)), np.squeeze(x[:1]), np.squeeze(x[:1, :1], 1)
    np.broadcast_to(n, (2, 3, 4)), np.broadcast_arrays(x, n[0])
    np.atleast_1d(x.sum()), np.atleast_2d(n[0]), np.atleast_2d(x)
    np.concatenate([x, X], -1), np.concat((x, n), None), np.concatenate(x), np.append(n, 7)
    np.stack([n, N], 1), np.vstack([n, n[0]]), np.hstack([n, n]), np.hstack([n[0], 1])
    np.column_stack([n, n[:, 0]]), np.append(n, [[1, 2, 3, 4]], 0), np.unstack(x, axis=1)
    np.split(x, 2, -1), np.split(n, [1, 5]), np.array_split(n, 3, 1), np.array_split(n, [2])
    np.tile(n, 2), np.tile(n, (2, 1, 2)), np.repeat(n, 2), np.repeat(x, [1, 0, 2], axis=1)
    np.roll(n, 5), np.roll(x, -1, 2), np.roll(x, (1, 2), (0, 1)), np.diff(x), np.diff(n > 4, 2, 0)
    np.pad(n, 1), np.pad(x, [(0, 0), (1, 2), (0, 1)], constant_values=-1), np.pad(n > 0, (0, 2))
    [np.pad(n, (2, 5), mode) for mode in ("edge", "reflect", "symmetric", "wrap")]
    np.tril(x), np.triu(n, 1), np.tril(n > 0, -1), np.trace(n), np.trace(x, 1, 1, 2)
    np.diag(n), np.diag(n[0], 1), np.diag(x[0, 0], -2), np.diagonal(x, -1, 2, 1), np.diag(n, 9)
    np.sort(x), np.sort(n, None), np.argsort(x, 1), np.argsort(n, axis=0, kind="stable")
    np.partition(x, 1)[..., 1], np.argpartition(x, -2, axis=1)[:, -2]
    np.take(x, [5, -1]), np.take(x, n % 3, 1), np.take_along_axis(x, x.argsort(1), 1)
    np.take_along_axis(N, n.argmax(1, keepdims=True), 1), np.take_along_axis(x, n[0] % 9, None)
    [np.searchsorted(np.sort(n, None), n - 1, side) for side in ("left", "right")]
    [np.searchsorted(np.sort(GAPS), x * GAPS, side) for side in ("left", "right")]
    np.searchsorted(np.sort(x, None), 0.5), np.searchsorted(n[0, :0], n)
    np.dot(x, n.T), np.dot(n[0], n[1]), np.dot(x, 2), np.dot(n, x.mT), np.dot(N.T, n)
    np.tensordot(x, n), np.tensordot(x, x, ([0, 2], [0, 2])), np.tensordot(n, n, 0)
    np.outer(x, n[0]), np.outer([1, 2], n), np.inner(x, n), np.inner(n, 2), np.vdot(x + 1j, x)
    np.einsum("bij,bkj->bik", x, x), np.einsum("...j,kj", x, N), np.einsum("ij,ij->", n, n)
    np.einsum("ijk->ki", x), np.einsum("ii", n[:, :3]), np.einsum("i,j", n[0], x[0, 0])
    np.einsum("bij,ij,kj->kb", x, n, n, optimize=True), np.einsum("...ii->...i", x[..., 1:])
    np.einsum("...i,...i->...", x, x[0, :1]), np.einsum("ij,k->j", N, n[0]), np.einsum("ba", n)
    np.zeros_like(x), np.ones_like(n, dtype=bool), np.full_like(n, 2.5), np.empty_like(n).shape
    np.zeros_like(x, shape=(2, 5)), np.full_like(x, n[0]), np.full_like(x, np.float64(1.5))
    np.full_like(n, [1, 2, 3, 4]), np.ones_like(x.sum(), shape=3)
    np.cumulative_sum(n, axis=1, include_initial=True), np.cumulative_prod(x[0, 0], dtype=float)
    np.diff(n, prepend=0), np.diff(x, 2, 1, append=X)
    np.searchsorted(n[0], n, sorter=N[0].argsort())
    np.histogram(n, 4, (-8, 8))[0]
    np.isin(n, [1, 7, 19]), np.isin(N, n[0], invert=True), np.isin(x + 1j, x[0] + 1j), np.isin(n, 3)
    np.isin(x * GAPS, x[0] * GAPS), np.isin(n.astype(np.uint64) + 2**62, N + np.int64(2**62))
    np.nonzero(x > 0), np.flatnonzero(n % 2), np.argwhere(n > 3), (n % 2).nonzero()
    *np.unique_all(n), *np.unique_counts(n), *np.unique_inverse(n), np.sort(np.unique_values(n))
    np.where(x > 0), np.unique(n), np.linalg.vecdot(x, n), np.linalg.vecdot(x + 1j, n, axis=-2)
    np.meshgrid(n[0], x[0, 0, :2], [1, 2, 3]), np.meshgrid(n[0], n[1], indexing="ij")
    np.bincount(N[0] % 5, x[0, 0]), np.bincount(N[0] % 3, n[0], minlength=9)
    np.stack([x.sum(), 1.0]), np.tril(n[0]), np.triu(n[0], 1)
    x.sum(1), x.prod(), x.mean(axis=(0, 1)), x.var(0), x.std(ddof=1), x.max(-1), x.min()
    x.argmax(0), x.argmin(), x.argsort(), n.any(), n.all(0), x.clip(0), x.round(1), x.dot(n.T)
    x.astype("float64"), x.astype(int), x.copy(), x.ravel(), x.T.flatten(), x[:1].squeeze()
    x.reshape(6, 4), x.reshape((-1, 2)), x.reshape(-1), x.swapaxes(0, 1), x.T, x.mT
    x.transpose(), x.transpose(1, 0, 2), x.transpose((2, 0, 1)), x.take([1], 2), n.repeat(2, 0)
    (x + 1j).conj(), (x + 1j).conjugate(), (x * 1j).real, (x * 1j).imag, x.cumsum(1), n.cumprod(1)
    n.diagonal(), n.trace(), x.argpartition(0)[..., 0], np.sort(n[0]).searchsorted(n)
    x.shape, x.ndim, x.size, x.nbytes, x.itemsize, x.dtype, len(x), list(n), sum(n)
    copy.copy(x), copy.deepcopy([x, n])
""".strip().splitlines()

ERRORS = """
    x + n.T
    x @ n
    x.sum(3)
    x.reshape(5, -1)
    x[:0].max(0)
    x & 1
    -(x > 0)
    n.astype(np.uint8) + 300
    n ** -1
    np.concatenate([x, n])
    np.split(x, 3)
    np.swapaxes(x, 0, 3)
    np.tensordot(x, n.T)
    np.einsum("ij,jk", n, n)
    np.einsum("ijk", n)
    np.argpartition(n, 4)
    np.pad(n, -1)
    np.searchsorted(n[0], 1, sorter=[1, 0])
    np.cumsum(x, 3)
    np.take(x, 24)
    len(x.sum())
""".strip().splitlines()


def as_function(expression):
    return eval(f"lambda x, n: ({expression})", globals() | {"copy": copy})


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("expression", [each.strip() for each in EXPRESSIONS])
def test_an_expression_matches_numpy(run, assert_same, expression):
    function = as_function(expression)
    assert_same(run(function, X, N), function(X, N))


@pytest.mark.parametrize("expression", [each.strip() for each in ERRORS])
def test_a_mistake_raises_what_numpy_raises(run, expression):
    function = as_function(expression)
    with pytest.raises((TypeError, ValueError, IndexError, OverflowError)) as theirs:
        function(X, N)
    with pytest.raises(opyard.InvalidCall) as ours:
        run(function, X, N)
    for kind in (TypeError, ValueError, IndexError, OverflowError):
        assert isinstance(ours.value, kind) or not isinstance(theirs.value, kind)


@pytest.mark.parametrize(
    ("expression", "name"),
    [
        ("np.is_busday(n)", "numpy.is_busday"),
        ("np.isnat(n)", "isnat"),
        ("x.getfield(np.int8)", "getfield"),
    ],
)
def test_what_is_unsupported_raises_a_type_error_that_names_it(run, expression, name):
    with pytest.raises(TypeError, match=name) as raised:
        run(as_function(expression), X, N)
    assert isinstance(raised.value, opyard.Error)


def test_a_running_sum_of_halves_accumulates_in_float32(run):
    assert run(np.cumsum, np.array([40000, 40000, -40000], np.float16))[-1] == 40000
