"""A resident array among Python's loops, `print`, NumPy's files, Matplotlib and xarray."""

import contextlib
import io

import numpy as np
import pytest

import opyard

TABLE = np.random.default_rng(0).standard_normal((6, 4))
TABLE[1, 2] = TABLE[4, 0] = np.nan
LONG = np.random.default_rng(0).standard_normal(4000)


@contextlib.contextmanager
def round_trips(yard, *, most):
    before = yard.traffic.round_trips
    yield
    assert yard.traffic.round_trips - before <= most


def test_print_shows_the_values_of_a_small_array_and_repr_downloads_nothing(yard):
    small, large = yard.put(TABLE), yard.put(LONG)
    assert str(small) == f"{small}" == str(TABLE)
    assert str(small[0].sum()) == str(TABLE[0].sum())
    with round_trips(yard, most=0):
        assert str(large) == repr(large)
        assert repr(small).startswith("Array(float64[6,4]")
    with np.printoptions(threshold=4000):
        assert str(large) == str(LONG)


@pytest.mark.parametrize(
    "write",
    [
        np.save,
        np.savetxt,
        lambda file, x: np.savez(file, x, other=x.T),
        lambda file, x: np.savez_compressed(file, x=x),
        lambda file, x: file.write(x.tobytes() + x.tobytes("F") + x.T.tobytes("A") + x.dumps()),
        lambda file, x: x.dump(file),
        lambda file, x: file.write(
            (np.array2string(x, 30) + np.array_repr(x) + np.array_str(x)).encode()
        ),
    ],
)
def test_it_is_written_out_as_numpy_writes_it(unfused, write):
    def written(x):
        write(file := io.BytesIO(), x)
        if not file.getvalue().startswith(b"PK"):
            return file.getvalue()
        return {name: each.tobytes() for name, each in np.load(io.BytesIO(file.getvalue())).items()}

    assert written(unfused.put(TABLE)) == written(TABLE)


def test_a_traced_array_cannot_be_saved(yard, tmp_path):
    with pytest.raises(opyard.InvalidCall, match="no data yet"):
        yard.jit(lambda x: np.save(tmp_path / "x", x))(TABLE)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "read",
    [
        list,
        lambda x: [*reversed(x)],
        lambda x: [*x.reshape(40, -1).T.flat],
        lambda x: [a * b for a, b in x.reshape(-1, 2)],
        lambda x: [np.asarray(row).sum() for block in x.reshape(-1, 4, 2) for row in block],
    ],
)
def test_iteration_downloads_in_blocks(unfused, read):
    x = unfused.put(LONG)
    with round_trips(unfused, most=4):
        found = read(x)
    assert found == read(LONG)
    assert {type(each) for each in found} == {np.float64}


def test_iteration_sees_the_writes_of_its_loop(unfused, assert_same):
    def function(x, table):
        for at, each in enumerate(x):
            x[(at + 1) % len(x)] += each
        rows = list(table)
        for at, row in enumerate(table):
            row += 1
            table[(at + 1) % 6] *= 2
        return [np.array(each) for each in (x, table, *rows, rows[2] - rows[1])]

    given = np.arange(9), TABLE.copy()
    assert_same(function(*map(unfused.put, given)), function(*given))


def test_a_download_of_a_row_is_a_copy(unfused, assert_same):
    first, *_ = unfused.put(TABLE)
    first.numpy().fill(0)
    assert_same(first.numpy(), TABLE[0])


@pytest.mark.heavy
@pytest.mark.parametrize("shape", [(-1,), (-1, 2)])
def test_matplotlib_downloads_it_once(yard, assert_same, shape):
    from matplotlib.figure import Figure

    axes, x = Figure().subplots(), yard.put(LONG.reshape(shape))
    with round_trips(yard, most=1):
        counts = axes.hist(x)[0]
    assert_same(counts, axes.hist(LONG.reshape(shape))[0])


OF_XARRAY = """
    a - a.mean("t"), np.sqrt(abs(a)) * a.t, a + a.isel(t=slice(2, None)), a - a.T, a.copy()
    a.sum(), a.std("s"), a.var("t", ddof=1), a.min("t"), a.max(), a.prod("s"), a.median("t")
    a.count("t"), a.cumsum("t"), a.cumprod("s"), a.sum("t", min_count=6), a.mean(skipna=False)
    a.argmax("t"), a.idxmin("t"), a.quantile([0.2, 0.5], "t"), (a > 0).any("t"), (a > 0).mean()
    np.mean(a), np.max(a, axis=0), np.any(a > 0), np.all(a > 0, axis=1), a.clip(0, 1)
    a.isel(t=[0, 2], s=1), a.sel(t=slice(1, 3), s="b"), a.sel(t=2.2, method="nearest"), a[1:, ::-1]
    a.where(a > 0), xr.where(a > 0, a, -a), a.where(a.t > 1, drop=True), a.isin([1, 2])
    a.fillna(0), a.dropna("t"), a.isnull(), a.combine_first(a.shift(t=1)), a.round(1)
    a.expand_dims(z=2), a.stack(z=("t", "s")).unstack(), xr.concat([a, a], "n"), a.roll(t=2)
    a.diff("t"), a.pad(t=1), a.sortby("t", ascending=False), a.reindex(t=[0.0, 9.0])
    a.groupby("k").mean(), a.groupby("k") - a.groupby("k").max(), a.groupby_bins("t", 2).sum()
    a.rolling(t=3).mean(), a.rolling(t=3, center=True, min_periods=1).max(), a.coarsen(t=2).mean()
    a.weighted(a.t).mean("t"), a.fillna(0).dot(a.fillna(1), dim="t"), xr.corr(a, a * a, dim="t")
    a.differentiate("t"), a.integrate("t"), a.cumulative_integrate("t"), xr.zeros_like(a)
    a.to_dataset(name="v").mean("t")["v"], xr.apply_ufunc(np.tanh, a), a.astype("f4")
""".strip().splitlines()


@pytest.mark.heavy
@pytest.mark.parametrize("expression", [each.strip() for each in OF_XARRAY])
def test_xarray_computes_on_the_server(unfused, expression):
    import xarray as xr

    def results(data):
        coords = {"t": np.arange(6.0), "s": list("abcd"), "k": ("t", [0, 1, 0, 1, 2, 2])}
        a = xr.DataArray(data, dims=("t", "s"), coords=coords)
        return eval(expression, {"a": a, "np": np, "xr": xr})

    for ours, theirs in zip(results(unfused.put(TABLE)), results(TABLE), strict=True):
        assert isinstance(ours.data, opyard.Array)
        assert ours.dtype == theirs.dtype
        xr.testing.assert_allclose(ours.as_numpy(), theirs, rtol=1e-12)
