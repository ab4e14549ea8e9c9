"""What the namespace does beyond values: owners, devices, copies, views, traffic and errors."""

import contextlib

import array_api_strict as strict
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.array_api import make_strategies_namespace
from numpy.testing import assert_array_equal

import opyard
from opyard_service.ir.builder import Builder
from support.ops_ways import SNAPSHOT

LENGTH = 20_000
NO_ARRAY_TRAVELS = 10_000  # bytes, which is less than LENGTH bools


@pytest.fixture(scope="module")
def xp(yard):
    return yard.xp


@contextlib.contextmanager
def at_most(yard, *, round_trips=None, nbytes=NO_ARRAY_TRAVELS):
    before = yard.traffic
    yield
    trips, sent, received = np.subtract(yard.traffic, before)
    assert max(sent, received) <= nbytes
    assert round_trips is None or trips <= round_trips


def test_a_namespace_belongs_to_its_client(server, yard, xp):
    x, view = xp.ones(2), yard.using(device="cpu")
    found = [x.__array_namespace__(), view.xp, view.xp.ones(2).__array_namespace__()]
    yard.jit(lambda x: found.append(x.__array_namespace__()) or x)(x)
    assert {xp, *found} == {xp}
    assert x.__array_namespace__(api_version="2023.12") is xp
    with opyard.connect(server.url) as other:
        assert other.xp != xp
        taken = other.xp.asarray(x)
        assert taken.__array_namespace__() is other.xp
        assert_array_equal(taken, [1, 1])


def test_arrays_are_made_on_the_device_that_is_asked_for(yard, xp):
    info = xp.__array_namespace_info__()
    assert xp.ones(1).device == xp.asarray(1).device == info.default_device()
    for device in info.devices():
        there = yard.using(device=device.partition(":")[0]).xp
        x = xp.eye(2, device=device)
        made = [
            *(
                there.zeros(1),
                there.asarray([1]),
                there.linspace(0, 1, 3),
                there.full(2, np.int8(1)),
            ),
            *(x, xp.ones_like(x), xp.tril(x), xp.asarray(x), xp.asarray([x, x]), xp.repeat(x, 2)),
            *(xp.zeros_like(xp.ones(1), device=device), xp.asarray(xp.ones(1), device=device)),
            *(xp.astype(xp.ones(1), xp.int8, device=device), xp.ones(1).to_device(device)),
        ]
        assert {each.device for each in made} == {device}
        assert there.__array_namespace_info__().default_device() == device
    with pytest.raises(opyard.NoKernel, match="tpu"):
        xp.zeros(1, device="tpu")


def test_questions_about_dtypes_and_devices_take_no_round_trip(yard, xp):
    x, theirs = xp.ones(2, dtype=xp.float32), strict.__array_namespace_info__()
    with at_most(yard, round_trips=0):
        info = xp.__array_namespace_info__()
        assert info.capabilities() == {**theirs.capabilities(), "max dimensions": 32}
        assert info.default_dtypes(device=x.device).keys() == theirs.default_dtypes().keys()
        for kind in (None, "bool", "integral", "numeric", ("real floating", "unsigned integer")):
            assert info.dtypes(kind=kind) == {n: getattr(xp, n) for n in theirs.dtypes(kind=kind)}
        assert xp.result_type(x, 1j, xp.int8) == xp.complex64
        assert xp.can_cast(x, xp.float64) and xp.isdtype(xp.bfloat16, "real floating")
        assert (xp.finfo(xp.bfloat16).eps, xp.iinfo(xp.uint8).max) == (2**-7, 255)


@pytest.mark.parametrize(
    "expression",
    [
        "xp.full(n, 2.5) + xp.empty(n) + xp.linspace(0, 1, n) + xp.ones_like(i)",
        "xp.tril(xp.eye(200)) + xp.triu(xp.meshgrid(x[:200], x[:200])[0])",
        "xp.tile(xp.repeat(x, 2), (2,)), xp.repeat(x, i), xp.roll(x, 3), xp.diff(x, append=x)",
        "xp.unique_all(i), xp.nonzero(i), xp.isin(i, i[::2]), x[i > 1], xp.asarray([x, x])",
        "xp.median(x), xp.bincount(i, weights=x), xp.from_dlpack(x, copy=True)",
    ],
)
def test_no_array_travels(yard, xp, expression):
    x, i = xp.asarray(np.linspace(0, 1, LENGTH)), xp.asarray(np.arange(LENGTH) % 3)
    with at_most(yard):
        eval(expression, {"xp": xp, "n": LENGTH, "x": x, "i": i})


def test_elements_are_read_as_copies_that_share_one_plan(yard, xp):
    host = np.arange(12).reshape(3, 4)
    x = xp.asarray(host)
    with yard.profile() as steps:
        elements = [[x.T[i, j] for j in range(-3, 3)] for i in range(4)]
    x[...] = 0
    assert [list(map(int, row)) for row in elements] == np.tile(host.T, 2).tolist()
    assert [step.op for step in steps].count("take") == 24
    with pytest.raises(IndexError, match="out of bounds"):
        x[0, 4]


def test_integers_of_over_64_bits_make_floats(xp):
    for make in (
        lambda xp: xp.arange(2**70, 2**71, 2**68, dtype=xp.float32),
        lambda xp: xp.arange(2**70, 2**70 + 3, dtype=xp.float64),
        lambda xp: xp.full(2, -(2**70), dtype=xp.float32),
    ):
        assert_array_equal(make(xp), make(np), strict=True)
    assert_array_equal(xp.eye(2, k=2**70), np.zeros((2, 2)))


def test_the_extra_functions_are_numpys(xp):
    rng = np.random.default_rng(0)
    x, labels = rng.standard_normal((6, 5)), rng.integers(0, 4, 30)
    ours = xp.median(xp.asarray(x), axis=0, keepdims=True)
    assert_array_equal(ours, np.median(x, axis=0, keepdims=True), strict=True)
    for some, weights, minlength in (
        (labels, None, 0),
        (labels, x.ravel(), 7),
        (labels[:0], None, 2),
    ):
        ours = xp.bincount(xp.asarray(some), weights=weights, minlength=minlength)
        assert_array_equal(ours, np.bincount(some, weights, minlength), strict=True)


@pytest.mark.parametrize(
    "expression",
    """
    xp.asarray(x); xp.asarray(x, copy=True); xp.asarray(x, dtype=xp.float64, copy=False)
    xp.asarray(x, dtype=xp.float32); xp.astype(x, xp.float64); xp.astype(x, xp.float64, copy=False)
    xp.from_dlpack(x); xp.from_dlpack(x, copy=True); xp.real(x); xp.positive(x)
    xp.reshape(x, (6,)); xp.reshape(x, (6,), copy=True); xp.reshape(x.T, (6,)); x.mT
    xp.flip(x); xp.moveaxis(x, 0, 1); xp.unstack(x)[1]; xp.expand_dims(x, axis=0)
    xp.roll(x, 0); xp.roll(x, (), axis=()); xp.tile(x, (1,)); xp.repeat(x, 1); xp.concat([x])
    xp.meshgrid(x[0])[0]; xp.broadcast_arrays(x, x[0])[0]; xp.clip(x); xp.tril(x, k=9)
    """.replace("\n", ";")
    .strip("; ")
    .split(";"),
    ids=str.strip,
)
def test_a_result_shares_memory_where_numpys_does(xp, expression):
    def after_writing_to_the_result(xp):
        x = xp.asarray([[1.0, 2, 3], [4, 5, 6]])
        eval(expression.strip(), {"xp": xp, "x": x})[...] = 0
        return x

    assert_array_equal(after_writing_to_the_result(xp), after_writing_to_the_result(np))


@pytest.mark.parametrize(
    "expression",
    [
        "xp.asarray(1.0)",
        "xp.zeros(())",
        "xp.ones_like(xp.zeros(()))",
        "xp.asarray(xp.sum(xp.ones(2)), copy=True)",
        "xp.sum(xp.ones(2))",
    ],
)
def test_a_0d_array_is_updated_in_place_where_numpys_is(xp, expression):
    def alias_after_adding(xp):
        x = alias = eval(expression, {"xp": xp})
        x += 1
        return float(alias)

    assert alias_after_adding(xp) == alias_after_adding(np)


def test_other_libraries_exchange_copies_by_dlpack(xp):
    x = xp.from_dlpack(strict.asarray([[1, 2], [3, 4]], dtype=strict.int16))
    assert_array_equal(np.from_dlpack(x.T), np.array([[1, 3], [2, 4]], np.int16), strict=True)
    assert int(strict.from_dlpack(x)[1, 0]) == 3
    for shared in (
        lambda: np.from_dlpack(x, copy=False),
        lambda: xp.from_dlpack(np.ones(1), copy=False),
    ):
        with pytest.raises(BufferError, match="copy=False"):
            shared()


def portable(x):
    xp = x.__array_namespace__()
    weights = xp.asarray([1, 2, 3], dtype=x.dtype, device=x.device)
    shifted = xp.tril(x) + xp.eye(3, dtype=x.dtype, device=x.device)
    shifted[0, :] = xp.linspace(0, 1, 3, dtype=x.dtype, device=x.device)
    return xp.astype(xp.cumulative_sum(shifted * weights, axis=0, include_initial=True), xp.float64)


def test_the_same_code_runs_now_in_a_trace_and_in_the_servers_builder(yard, xp):
    x = np.arange(9, dtype=np.float32).reshape(3, 3)
    builder = Builder(SNAPSHOT)
    (built,) = builder.trace(portable, [builder.constant(x)], {})
    assert built.spec == opyard.Spec.of(portable(x))
    assert_array_equal(portable(xp.asarray(x)), portable(x), strict=True)
    assert_array_equal(yard.using(fuse=False).jit(portable)(x), portable(x), strict=True)


def test_a_run_time_float_becomes_an_array_that_widens(yard, xp):
    function = yard.jit(lambda x, rate: (x * rate, x * xp.asarray(rate), xp.full(2, rate)))
    results = function(np.ones(2, np.float32), 0.5)
    assert [each.dtype for each in results] == [xp.float32, xp.float64, xp.float64]
    assert_array_equal(results, np.full((3, 2), 0.5))


@pytest.mark.filterwarnings("error")
def test_hypothesis_draws_arrays_from_it(xp):
    """The standard's own suite does this, and each element drawn is read back."""
    strategies = make_strategies_namespace(xp)

    @settings(max_examples=8)
    @given(strategies.arrays(strategies.scalar_dtypes(), strategies.array_shapes()), st.data())
    def check(x, data):
        key = data.draw(strategies.indices(x.shape, allow_newaxis=True))
        assert_array_equal(x[key], x.numpy()[key], strict=True)

    check()


@pytest.mark.parametrize(
    ("expression", "kind", "cause"),
    [
        ("xp.asarray([1], copy=False)", ValueError, "copy=False"),
        ("xp.asarray(x, dtype=xp.int8, copy=False)", ValueError, "copy=False"),
        ("xp.reshape(x.T, (6,), copy=False)", ValueError, "copy=False"),
        ("xp.asarray(300, dtype=xp.uint8)", OverflowError, "300"),
        ("xp.asarray(['a'])", TypeError, "string"),
        ("xp.asarray(np.ma.array([1]), dtype=xp.int8)", TypeError, "masked"),
        ("xp.asarray([[1], [1, 2]])", ValueError, "inhomogeneous"),
        ("xp.zeros(-1)", ValueError, "negative"),
        ("xp.eye(-1)", ValueError, "negative"),
        ("xp.linspace(0, 1, -1)", ValueError, "negative"),
        ("xp.tile(x, (-1,))", ValueError, "-1 times"),
        ("xp.repeat(x, xp.asarray([1, -2]), axis=0)", ValueError, "-2 times"),
        ("xp.repeat(x, xp.asarray([1, 2]), axis=1)", ValueError, "3 elements"),
        ("xp.repeat(x, 1.5)", TypeError, "integers"),
        ("xp.bincount(xp.asarray([-1]))", ValueError, "negative"),
        ("xp.bincount(x[0])", TypeError, "integers"),
        ("xp.flip(x, axis=2)", IndexError, "axis 2"),
        ("xp.moveaxis(x, (0, 1), 0)", ValueError, "source"),
        ("xp.meshgrid(x[0], indexing='yx')", ValueError, "indexing"),
        ("xp.vecdot(x, x[:, :1])", ValueError, "differ"),
        ("xp.finfo(xp.int8)", TypeError, "iinfo"),
        ("xp.iinfo(x)", TypeError, "finfo"),
        ("xp.isdtype(xp.int8, 'integer')", ValueError, "integral"),
        ("xp.sum(x, 0)", TypeError, "positional"),
        ("xp.exp(1.0)", TypeError, "opyard.Array"),
        ("xp.flip([1, 2])", TypeError, "opyard.Array"),
        ("xp.__array_namespace_info__().dtypes(device='tpu')", ValueError, "tpu"),
        ("x.__array_namespace__(api_version='2020.10')", ValueError, "2025.12"),
        ("x.to_device('cpu', stream=1)", ValueError, "stream"),
    ],
)
def test_a_mistake_names_its_cause(xp, expression, kind, cause):
    with pytest.raises(kind, match=cause) as raised:
        eval(expression, {"xp": xp, "np": np, "x": xp.ones((2, 3))})
    assert isinstance(raised.value, opyard.InvalidCall)


@pytest.mark.parametrize(("own", "other"), [("int64", "uint64"), ("uint64", "int8")])
@pytest.mark.parametrize("side", ["min", "max"])
def test_clip_keeps_the_dtype_and_digits_beside_the_other_signedness(xp, own, other, side):
    x, bound = np.array([0, 2**53 + 1, 2**62 + 1], own), np.array([1, 2, 3], other)
    expected = strict.clip(strict.asarray(x), **{side: strict.asarray(bound)})
    found = xp.clip(xp.asarray(x), **{side: xp.asarray(bound)})
    assert_array_equal(found.numpy(), np.from_dlpack(expected), strict=True)
