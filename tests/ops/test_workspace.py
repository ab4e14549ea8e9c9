"""Every reference kernel takes no more memory than is reserved for it, and a call that is run in
pieces gives what it would have given whole."""

import numpy as np
import pytest
import scipy.special  # noqa: F401  (kernels import it at their first call, which takes memory)

from opyard import InvalidCall
from opyard_service.devices.cpu.kernels import pieces
from opyard_service.ops import lapack
from support.kernel_memory import ReferenceCall, growth_during
from support.large_calls import DTYPES, LARGE_CALLS, binary, unary
from support.ops_values import filled, ordinary
from support.ops_ways import OPS

pytestmark = pytest.mark.cpu

COMPUTED = [name for name, op in OPS.items() if op.reference_kernel and not op.view]
UNCOUNTED = 2 * pieces.PIECE_BYTES
"""A piece's workspace, and what malloc and BLAS keep for themselves."""


def taken(name, calls, **options):
    """Those whose dtypes the op takes."""
    for args, kwargs in calls:
        try:
            yield ReferenceCall(name, args, kwargs, **options)
        except InvalidCall as error:
            assert "does not take" in str(error)


@pytest.mark.heavy
@pytest.mark.parametrize("name", COMPUTED)
def test_a_reference_kernel_stays_within_its_workspace(name):
    op, measured = OPS[name], 0
    calls = LARGE_CALLS.get(name, unary if len(op.schema.inputs) == 1 else binary)
    for number, dtype in enumerate(DTYPES):
        is_strided = op.non_contiguous and number % 2 == 1
        for each in taken(name, calls(dtype), is_strided=is_strided):
            growth = growth_during(each.run)
            assert growth <= each.launch.workspace + UNCOUNTED, (str(each.call), each.call.attrs)
            measured += 1
    assert measured


@pytest.mark.parametrize("name", [name for name in COMPUTED if OPS[name].workspace_rule])
def test_pieces_give_what_the_whole_call_gives(name, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 600)
    for dtype in map(np.dtype, ("int8", "float16", "float64")):
        samples = [filled(tuple(each), ordinary) for each in OPS[name].sample_rule(dtype)]
        for each in taken(name, samples):
            each.run()
            for found, whole in zip(each.outputs, each.call.computed(each.inputs), strict=True):
                np.testing.assert_allclose(found, whole, rtol=1e-12, err_msg=str(each.call))


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32"])
@pytest.mark.parametrize("largest", [True, False])
def test_topk_of_long_rows_keeps_ties_and_nans_in_order(yard, dtype, largest):
    x = np.random.default_rng(0).integers(0, 250, (2, 200_000)).astype(dtype)
    if dtype != "uint8":
        x[1, 70_000::9000] = np.nan
    ranks = np.nan_to_num(x.astype(float), nan=1000)
    order = np.argsort(-ranks if largest else ranks, stable=True)[:, :2000]
    values, indices = yard.ops.topk(x, 2000, largest=largest)
    np.testing.assert_array_equal(indices, order)
    np.testing.assert_array_equal(values, np.take_along_axis(x, order, -1))


@pytest.mark.parametrize(("shape", "axis"), [(200_000, 0), ((50_000, 3), 0), ((3, 200_000), 0)])
def test_a_long_scan_carries_its_totals(yard, shape, axis):
    x = np.random.default_rng(0).integers(-99, 99, shape).astype("int8")
    assert np.array_equal(yard.ops.cumulative_sum(x, axis=axis), np.cumsum(x, axis))
    assert np.array_equal(yard.ops.cumulative_prod(x | 1, axis=axis), np.cumprod(x | 1, axis))


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64"])
def test_a_long_product_of_integers_wraps_as_numpys_does(yard, dtype):
    x = np.random.default_rng(0).integers(-99, 99, (3, 10_000)).astype(dtype)
    x[2] = 0
    assert np.array_equal(yard.ops.matmul(x, x.T), x @ x.T)


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_factorings_by_way_of_scipy_are_numpys(dtype, monkeypatch):
    monkeypatch.setattr(lapack, "_BRIEF_WORK", 0)
    rng = np.random.default_rng(0)

    def assert_as_numpy(name, x, **attrs):
        call = ReferenceCall(name, (x,), attrs)
        call.run()
        expected = getattr(np.linalg, name)(x, **attrs)
        wholes = expected if isinstance(expected, tuple) else [expected]
        for found, whole in zip(call.outputs, wholes, strict=True):
            np.testing.assert_allclose(found, whole, rtol=1e-10, atol=1e-12, err_msg=name)

    squares = ordinary(rng, (6, 7, 7), np.dtype(dtype))
    squares[1, :, 2] = 0
    assert_as_numpy("det", squares)
    assert_as_numpy("slogdet", squares)
    for shape in ((2, 9, 4), (4, 9)):
        x = ordinary(rng, shape, np.dtype(dtype))
        assert_as_numpy("svdvals", x)
        assert_as_numpy("qr", x, mode="reduced")
        assert_as_numpy("qr", x, mode="complete")
