# ruff: noqa: E501
"""Code for NumPy's less common functions and keywords. In each line, `x` is float32[2, 3, 4], `n` is
int32[3, 4], `g` is float64[3, 4] with NaNs, and `v` is float64[7]. Capitals are NumPy's arrays."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from client.test_functions import GAPS, N, X

G = np.array([[1.5, np.nan, -2, 8], [np.nan] * 4, [4, 0.25, np.nan, -1]])
V = np.array([0.5, -1.25, 3, 0, 7.5, 3, -4])
ARGUMENTS = X, N, G, V
METHODS = """linear lower higher nearest midpoint inverted_cdf averaged_inverted_cdf hazen weibull
closest_observation interpolated_inverted_cdf median_unbiased normal_unbiased""".split()  # noqa: SIM905


def after(a, change):
    """A copy of `a`, once it has been changed in place."""
    change(a := a.copy("K"))
    return a


def as_function(expression):
    names = {"np": np, "sliding_window_view": sliding_window_view, "GAPS": GAPS}
    return eval(f"lambda x, n, g, v: ({expression})", globals() | names)


def _lines(text):
    return [line.strip() for line in text.strip().splitlines()]


KEYWORDS = _lines("""
    np.sum(x, where=x > 0), x.sum(1, where=[True, False, True, True], initial=2), n.prod(where=n > 9)
    np.max(x, 1, where=x < 0, initial=-9), n.min(0, None, True, 3, n > 0), x.max(initial=v[4])
    np.any(n, where=n < 0), np.all(n > 0, 1, where=n > 5), np.sum(n, None, None, None, True, 0.5)
    np.mean(x, 2, where=x > 0), np.var(n, 0, where=n > 2), np.std(x, where=x < 1, ddof=1)
    np.var(x, 1, mean=x.mean(1, keepdims=True)), np.std(x * 1j, 0, where=X < 1)
    np.sum(x, 0, out=np.zeros_like(g)), x.mean(0, None, np.zeros_like(n)), np.max(N, 0, n[0].copy())
    np.dot(g, N.T, out=np.ones_like(g[:, :3], order="C")), np.clip(x[0], 0, 1, np.ones_like(x))
    np.clip(n, 2, 9, out=np.zeros_like(g), where=n != 0), np.clip(n, 2, 9, dtype=np.float32)
    np.cumsum(n, 1, out=g.copy()), np.argmax(x, 0, np.zeros_like(n, int)), x.round(1, x.copy())
    np.concatenate([n, n], 0, np.ones_like(g, shape=(6, 4))), np.take(v, [1, 2], out=v[:2].copy())
    np.einsum("ij->j", g, out=g[0].copy()), np.outer(v, v[:2], np.zeros_like(v, shape=(7, 2)))
    np.concatenate([n, n], dtype=float), np.stack([x, x], dtype=int, casting="unsafe")
    np.vstack([n, n], dtype=np.int8), np.hstack([n, g], casting="safe"), n.astype(float, "F", "safe")
    np.copy(x, "F"), np.zeros_like(n, None, "F", False), np.broadcast_to(n, (1, 3, 4), True)
    x.T.ravel("K"), x.T.flatten("A"), x.transpose(1, 0, 2).ravel("K"), n.T.reshape(2, 6, order="A")
    np.add(x, 1, order="F"), np.add(n, 0.5, dtype=int, casting="unsafe"), np.add(n, n, signature="dd->d")
    np.divmod(x, 2, out=(x.copy(), None)), np.modf(g, g.copy(), g.copy()), np.exp(N, out=g.copy())
    np.multiply(x[0], 9, out=n.copy(), casting="unsafe"), np.negative(n, n.copy(), where=[1, 0, 0, 1])
    np.vecdot(x, n, axis=-2, keepdims=True), np.matmul(x, n, axes=[(1, 2), (1, 0), (0, 1)])
    np.take(v, n, mode="wrap"), np.take(x, [-9, 9], 2, mode="clip"), np.sort(x, 0, "heapsort")
    np.average(x, (2, 0), X[:, 0].T ** 2, True), np.average(n, 0, returned=True)
    np.meshgrid(v, n[0], sparse=True), np.meshgrid(v, [1, 2], copy=False), np.atleast_1d(v[0], n)
    np.einsum(x, [0, 1, 2], n, [1, 2]), np.einsum(x, [..., 30], [30, ...]), np.einsum("ij,ij", n, n, dtype=float)
    np.zeros(3, like=v), np.arange(2, 9, 3, like=v), np.eye(2, 3, 1, like=v), np.identity(2, like=v)
    np.array([1, 2], like=v), np.asfortranarray(x, like=v), np.array(n, float, ndmin=3, like=v)
""")

UFUNC_METHODS = _lines("""
    np.add.reduce(x, (0, 2), where=x > 0, initial=1), np.maximum.reduce(n, 1, float), np.fmin.reduce(g, 1)
    np.bitwise_or.reduce(n, None), np.bitwise_and.reduce(n, 1, where=n > 3), np.gcd.reduce(n[:1] * 6)
    np.subtract.reduce(n, 1), np.divide.reduce(v[:3], initial=9), np.logaddexp.reduce(x, -1, keepdims=True)
    np.logical_xor.reduce(n > 3), np.hypot.reduce(n[:, :0], 1), np.subtract.reduce(v, initial=1, where=v > 0)
    np.add.accumulate(n), np.multiply.accumulate(x, 2), np.maximum.accumulate(v), np.fmax.accumulate(g)
    np.minimum.accumulate(x, 1), np.subtract.accumulate(v), np.power.accumulate(abs(n[:, :2]) % 4, 1)
    np.logical_or.accumulate(n > 9, 1), np.bitwise_xor.accumulate(n.ravel()), np.maximum.accumulate(v[:0])
    np.add.reduceat(v, [0, 4, 1, 5]), np.maximum.reduceat(x, [0, 2], 2), np.add.reduceat(v, n[0] % 7)
    np.bitwise_or.reduceat(n, [0, 1], 1), np.subtract.reduceat(v, [1, 5]), np.add.reduceat(n > 2, [1])
    np.hypot.outer(v, n[0]), np.less.outer(n[0], [1, 9]), np.add.outer(v, v, out=np.outer(v, v))
    after(v, lambda a: np.add.at(a, n % 7, 1)), after(x, lambda a: np.add.at(a, (1, [0, 0, 2]), g))
    after(n, lambda a: np.subtract.at(a, ([0, 0], [-1, 3]), [1, 2])), after(v, lambda a: np.add.at(a, 2, 1))
    after(v, lambda a: np.maximum.at(a, n % 3, n)), after(g, lambda a: np.multiply.at(a, n > 3, 2))
    after(n, lambda a: np.bitwise_or.at(a[0], n % 2, n)), after(v, lambda a: np.fmin.at(a, n % 3, g))
    after(v, lambda a: np.negative.at(a, [0, 1, 0])), after(n, lambda a: np.add.at(a, [0, 0], 0.75))
    after(v, lambda a: np.power.at(a, [2, 2, 4], [2, 3, 1])), after(x, lambda a: np.add.at(a.T, 1, 1))
""")

STATISTICS = _lines("""
    np.nanmax(g), np.nanmin(g, 1), np.nanmax(n, 0), np.nanmin(g, 1, initial=0), np.nanprod(g, 0)
    np.nanargmax(g), np.nanargmin(g, 0, keepdims=True), np.nancumsum(g, 1), np.nancumprod(g)
    np.nanvar(g), np.nanstd(g, 1, ddof=1), np.nanvar(g, 0, ddof=2), np.nanmean(g, 0, np.float32)
    np.nanmedian(g), np.nanmedian(g, 1), np.nanmedian(g, 0, keepdims=True), np.nanmedian(n, 1)
    np.quantile(x, 0.3), np.quantile(n, [0, 0.5, 1], 1), np.percentile(x, [[10], [95]], (0, 2))
    np.percentile(g, 40, 0, keepdims=True), np.quantile(V, abs(v) / 9), np.quantile(n, 1)
    [np.quantile(v, [0, 0.1, 2 / 7, 0.25, 0.5, 0.9, 1], method=each) for each in METHODS]
    np.nanquantile(g, 0.3), np.nanpercentile(g, [20, 70], 1), np.nanquantile(g, 0.5, 0, method="lower")
    np.quantile(x, [0, 0.6], 1, method="inverted_cdf", weights=[0, 3, 1]), np.median(+v, None, None, True)
    np.nanquantile(g[::2], 0.5, 1, method="inverted_cdf", weights=n[::2] + 6), np.percentile(v[v > 0], 30)
    np.histogram(x), np.histogram(v, 4, weights=v), np.histogram(n, 5, density=True), np.histogram(v[:1])
    np.histogram(g, 3, (-1, 4)), np.histogram(v, [-2, 0, 3]), np.histogram(V, np.sort(v)), np.histogram(v[:0])
    np.histogram(v[v > 0], 3), np.histogram(v[v > 9], 2), np.histogram(x, 2, (v[1], v[0]))
    [np.histogram_bin_edges(x, each) for each in ("auto", "fd", "doane", "scott", "rice", "sqrt")]
    np.histogram(n, "sturges"), np.histogram(v, "auto", (0, 4))
    np.histogram2d(x.ravel()[:7], v, (2, 3)), np.histogram2d(v, v * v, [0, 1, 5, 9], density=True)
    np.histogramdd(n.T, 2, weights=g[2] > 0), np.histogramdd([v, V], [2, [0, 1, 9]], [(0, 3), None])
    np.digitize(x, [-1, 0, 1]), np.digitize(v, [3, 0], right=True), np.digitize(V, -np.sort(v))
    np.cov(n), np.cov(x[0], rowvar=False), np.cov(v, v * v, bias=True), np.cov(v), np.cov(n + 1j * N[::-1])
    np.cov(n, fweights=[1, 2, 0, 3]), np.cov(n, aweights=v[:4] ** 2, ddof=2, fweights=abs(n[0]))
    np.corrcoef(n), np.corrcoef(v, v * v), np.corrcoef(v), np.corrcoef(x[0], dtype=np.float32)
""")

ANALYSIS = _lines("""
    np.gradient(v), np.gradient(n), np.gradient(x, 0.5, axis=-1, edge_order=2), np.gradient(v, v[4])
    np.gradient(v, np.cumsum(abs(V) + 1), edge_order=2), np.gradient(n, 2, np.cumsum(abs(v[:4]) + 1))
    np.trapezoid(v), np.trapezoid(x, v[:3], axis=1), np.trapezoid(n, dx=0.5, axis=0), np.trapezoid(N, n)
    np.ediff1d(n), np.ediff1d(v, [1, 2], 0), np.unwrap(v * 2), np.unwrap(n, axis=0, period=6)
    np.interp(x, [-1, 0, 1], [5, 2, 4]), np.interp(V, np.sort(v[:5]), v[:5], -9, 9), np.interp(g, [1], [2])[0, 0]
    np.interp(v, [0, 1, 2], [1j, 2, 4], period=3), np.interp(v, [0, 3, 9], [1, np.inf, 2])
    [np.convolve(v, x[0, 0], mode) for mode in ("full", "same", "valid")], np.convolve([1, 2], n[0])
    [np.correlate(x[0, 0], v, mode) for mode in ("full", "same", "valid")], np.convolve(v, g[2])
    np.correlate(v + 1j, v[:2] * 1j, "full"), np.convolve(v[:4], v, "same"), np.convolve(v > 0, v[:2] > 0)
    np.linspace(v[0], v[4], 5), np.linspace(0, x[0, 0], 3, False, axis=1), np.linspace(n[0], 9, 4, dtype=int)
    np.linspace(v[0], 2, 4, retstep=True), np.linspace(v[0], 2, 1), np.linspace(0, v[2], abs(n[0, 0]))
    np.logspace(v[0], 2, 4), np.logspace(0, v[:2], 3, base=[2, 3]), np.geomspace(v[1], -80, 4)
    np.geomspace(1, abs(n[0]) + 1, 3, False, axis=1), np.geomspace(v[0], 9, 1)
    np.polyval([1, -2, 3], x), np.polyval(v, 2), np.polyadd(v, [1, 2]), np.polysub([1], n[0])
    np.polymul(v[3:], [0, 1, 2]), np.polydiv(v, [2, 1, 1]), np.polyder(v, 2), np.polyint(n[0], 2, [1, 2])
    np.polyfit(v, v**3, 2), np.polyfit(V, v * v, 1, w=abs(v) + 1, cov=True), np.vander(v, 3)
    np.polyfit(v[:3], n, 1, full=True)[:4], np.vander(n[0], increasing=True), v[0] * np.poly(v[:4]), np.poly(n[:, 1:] / 9)
    v[0] * np.sort(abs(np.roots(v[3:] + 0j))), np.linalg.lstsq(n.T, v[:4]), np.linalg.lstsq(n.T * 0, v[:4])[1]
    np.linalg.tensorinv(np.kron(n[:2, :2], n[1:, 2:]).reshape(4, 2, 2), 1), np.kron(v[:2], n), np.kron(2, n)
    np.linalg.tensorsolve((np.eye(4) * 9 + v[:4]).reshape(2, 2, 4), n[:2, :2])
    np.cross(n[:, :3], [1, 2, 3]), np.cross(n, n[::-1].T, 0, 1, 0)
""")

ELEMENTWISE = _lines("""
    np.angle(x + 1j), np.angle(v, True), np.sinc(x), np.sinc(n), np.fix(v), np.i0(v), np.i0(n * 30)
    np.isposinf(x * GAPS), np.isneginf(x * GAPS), np.iscomplex(v * 1j), np.isreal(v * 1j), np.isreal(n)
    np.nan_to_num(g * 1j), after(g, lambda a: np.nan_to_num(a, copy=False)), np.real_if_close(v)
    np.array_equiv(n[:1], n[0]), np.array_equiv(n, v), np.select([x < 0, x > 1], [-x, 7], 0.5)
    np.select([N > 5], [n]), np.choose(n % 3, [n, 7, g]), (n % 2).choose(x), np.choose(n, [1, 2], mode="clip")
    np.piecewise(v, [v < 0, v > 3], [lambda t: -t, 9, lambda t: t - t.mean()]), np.piecewise(n, [n > 2], [1])
    np.emath.sqrt(v + 0j), np.emath.log(v + 1j), np.emath.log2(v + 1j), np.emath.log10(v + 1j)
    np.emath.logn(2, v + 1j), np.emath.power(v + 1j, 2), np.emath.arccos(v + 1j), np.emath.arcsin(v + 1j)
    np.emath.arctanh(v + 1j), np.packbits(n > 3), np.packbits(n, 0, "little")
    np.unpackbits(n.astype(np.uint8), 1, 11), np.unpackbits(n[0].astype(np.uint8), count=-3, bitorder="little")
    np.can_cast(x, float), np.common_type(x, n), np.min_scalar_type(n), np.einsum_path("ij,kj", n, n)[0]
    np.shares_memory(v[::2], v[1::2]), np.shares_memory(x.T[1], x[0]), np.shares_memory(v, n)
""")

SHAPES = _lines("""
    np.atleast_3d(v), np.atleast_3d(n), np.dstack([n, g]), np.fliplr(x), np.flipud(n), np.diagflat(n[:1], 1)
    np.hsplit(n, 2), np.hsplit(v, [2]), np.vsplit(n, 3), np.dsplit(x, [1]), np.rollaxis(x, 2, 1)
    [np.rot90(x, k, (2, 0)) for k in range(-1, 4)], np.resize(v, (2, 5)), np.resize(n[:0], 2)
    np.block([[n, g], [N[0], 1, 2, 3, v[0]]]), np.block([v, 1]), np.block([[[n]], [[g]]])
    sliding_window_view(v, 3), sliding_window_view(x, (2, 2), (1, 2)), sliding_window_view(n, (3, 1))
    np.delete(v, -2), np.delete(x, [0, 2], 2), np.delete(n, np.s_[::2], 0), np.delete(v, v > 0)
    np.delete(v, v.argmax()), np.delete(V, n[0] % 7), np.delete(n, 5), np.insert(v, -1, 9.5)
    np.insert(n, 1, [7, 8, 9], 1), np.insert(n, [1], [[7], [8], [9]], 1), np.insert(v, [5, 0, 5], [1, 2, 3])
    np.insert(v, v.argmin(), v[:2]), np.insert(n, np.s_[1:3], 0.5, 0), np.insert(V, n[0] % 8, 1)
    [np.pad(n, (2, 1), mode) for mode in ("maximum", "minimum", "mean", "median", "linear_ramp")]
    np.pad(v, 3, "mean", stat_length=(1, 2)), np.pad(g, 2, "linear_ramp", end_values=(1, -1))
    [np.pad(n, (7, 2), mode, reflect_type="odd") for mode in ("reflect", "symmetric")]
    np.pad(n, 1, constant_values=((1, 2), (3, 4))), np.pad(v, 2, constant_values=v[0]), np.pad(v, 1, "empty")[1:-1]
    np.apply_along_axis(np.sum, 1, x), np.apply_along_axis(lambda r, k: r[:2] * k, 0, n, 3)
    np.apply_along_axis(np.diag, 0, n[:, :2]), np.apply_over_axes(np.sum, x, [0, 2])
""")

SELECTIONS = _lines("""
    np.unique(n % 2, True, True, True, 1), np.unique(x > 0, axis=0), np.unique(np.vstack([g, g]), axis=0)
    np.union1d(n, [1.5]), np.intersect1d(n, v), np.intersect1d(v, n % 4, return_indices=True)
    np.setdiff1d(v, [3]), np.setdiff1d(n[0], n[1], True), np.setxor1d(n, v), np.isin(n, v[v > 9], kind="sort")
    np.compress([0, 1, 1], x, 1), np.compress(v > 0, V), n.compress(v[:3] > 0, 0), np.extract(x > 0, x)
    np.trim_zeros(np.pad(v, 2)), np.trim_zeros(np.pad(v, 1), "b"), np.trim_zeros(v * 0), np.trim_zeros(np.pad(n, 1))
    np.lexsort((v, v > 0)), np.lexsort(n % 3), np.lexsort((g, n % 2), 0), np.sort_complex(v)
    np.ix_(n[0], [1, 2]), n[np.ix_(v[:3] > 0, n[0] % 4)], np.unravel_index(x.argmax(), x.shape)
    np.unravel_index(n % 6, (2, 3), "F"), np.ravel_multi_index(n[:2] % 3, (3, 5))
    np.ravel_multi_index((n, 9), (3, 5), ("wrap", "clip"), "F"), np.diag_indices_from(n[:, 1:])
    np.tril_indices_from(n), np.triu_indices_from(n, 1)
""")

WRITES = _lines("""
    after(n, lambda a: np.put(a, [0, -1, 5], [7, 8])), after(v, lambda a: a.put(n[0], 0.5, "wrap"))
    after(v, lambda a: np.putmask(a, v > 0, [1, 2])), after(g, lambda a: np.putmask(a.T, n.T > 3, n.T))
    after(n, lambda a: np.place(a, g > 0, [7, 8, 9])), after(g, lambda a: np.copyto(a, v[:4], where=n > 3))
    after(n, lambda a: np.copyto(a, 2.5, "unsafe")), after(x, lambda a: np.copyto(a[0], 1))
    after(x, lambda a: np.put_along_axis(a, x.argmax(1, keepdims=True), 9, 1))
    after(v, lambda a: np.put_along_axis(a, n[0] % 3 * 0, 5, None)), after(n, lambda a: np.fill_diagonal(a, 0))
    after(x, lambda a: np.fill_diagonal(a.reshape(12, 2), v, True)), after(x[:, :2, :2], lambda a: np.fill_diagonal(a, 1))
    after(v, lambda a: a.sort(kind="stable")), after(x, lambda a: a.partition(1, 1))[:, 1]
    x.flat[5], x.T.flat[::5], n.flat[[[1], [2]]], n.flat.copy(), len(x.flat), n.flat > 3, n.flat == n.T.flat
    after(g, lambda a: a.flat.__setitem__(np.s_[::5], [1, 2])), after(n, lambda a: setattr(a.T, "flat", v))
    after(n, lambda a: a.flat.__setitem__(3, 9)), after(v, lambda a: a.flat.__setitem__(v > 0, 1))
    after(x.copy(), lambda a: setattr(a, "shape", (4, -1))), after(n.copy(), lambda a: setattr(a, "shape", 12))
    after(v, lambda a: a.resize(3, 3, refcheck=False)), after(v, lambda a: a.resize((2, 2), refcheck=False))
    after(v + 1j, lambda a: setattr(a, "imag", np.inf)).real, after(v, lambda a: setattr(a, "real", 2))
    x.view(np.int32), v.view(np.uint8), (v + 1j).view(float), n.view(), n.byteswap(), (v + 1j).byteswap().view(int)
    after(v, lambda a: a.view(np.uint64).__iand__(2**63 - 1)), after(v + 1j, lambda a: a.view(float)[::2].fill(0))
    x.strides, x.T[1:, ::2].strides, x[..., ::2].flags.c_contiguous, x.T.flags["F"], x[0].flags.owndata
""")

EXPRESSIONS = [
    *KEYWORDS,
    *UFUNC_METHODS,
    *STATISTICS,
    *ANALYSIS,
    *ELEMENTWISE,
    *SHAPES,
    *SELECTIONS,
    *WRITES,
]

ERRORS = _lines("""
    np.max(x, where=x > 0)
    np.sum(x, where=n)
    np.sum(n, where=x > 0)
    np.sum(x, 0, out=v.copy())
    np.clip(x, 0, 1, out=np.ones_like(x, int))
    np.add(x, 1, out=x.copy(), where=x)
    np.add(n, g, casting="no")
    np.concatenate([x, x], dtype=int)
    x.astype(int, casting="safe")
    x.reshape(-1, order="K")
    np.sort(x, kind="nimble")
    np.subtract.reduce(x, None)
    np.subtract.reduce(v[:0])
    np.add.reduceat(v, [7])
    np.add.reduceat(v, n[0] - 99)
    after(v, lambda a: np.add.at(a, n + 99, 1))
    np.nanargmax(g, 1)
    np.nanmean(g, dtype=int)
    np.quantile(x, 1.5)
    np.percentile(x, v * 99)
    np.quantile(x, 0.5, method="middling")
    np.quantile(x + 1j, 0.5)
    np.quantile(v, 0.5, weights=V)
    np.average(v, weights=v * 0)
    np.average(n, weights=v)
    np.histogram(g)
    np.histogram(v, 0)
    np.histogram(v, v)
    np.histogram(v, 3, (1, 0))
    np.histogram(v, 2.5)
    np.digitize(n, v)
    np.cov(x)
    np.cov(n, aweights=v[:4])
    np.gradient(v[:1])
    np.gradient(n, 1, 2, 3)
    np.interp(x, v, v[1:])
    np.convolve(v, v[:0])
    np.linspace(v[0], 1, -1)
    np.geomspace(v, 1)
    np.select([n], [n])
    np.choose(n, [1, 2])
    np.delete(v, 7)
    np.delete(v, n + 99)
    np.insert(v, [8, 0], 1)
    np.block([[n], n])
    np.pad(n, 1, "edge", constant_values=1)
    sliding_window_view(v, 8)
    np.compress(v != 9, n, 0)
    np.unravel_index(n, (2, 2))
    after(n, lambda a: np.copyto(a, 0.5))
    after(n, lambda a: np.putmask(a, n > 0, g))
    after(v, lambda a: np.fill_diagonal(a, 0))
    after(x.copy(), lambda a: setattr(a.T, "shape", -1))
    after(v, lambda a: (a.setflags(write=False), a.fill(0)))
    x.copy().T.view(np.uint8)
    np.gcd(v, v)
""")
