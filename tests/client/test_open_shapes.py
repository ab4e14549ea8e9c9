"""Shapes that depend on data, with NumPy as the oracle."""

import numpy as np
import pytest

import opyard

RNG = np.random.default_rng(0)
X = RNG.standard_normal((9, 4))
LABELS = RNG.integers(3, size=9)
SPECIAL = [0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 1, 2, 2]


@pytest.mark.parametrize("shape", [(31,), (3, 0), (2, 3, 4)], ids=str)
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "float64", "complex64"])
def test_nonzero_and_unique_match_numpy(run, assert_same, dtype, shape):
    values = SPECIAL if np.dtype(dtype).kind in "fc" else range(4)
    x = np.random.default_rng(1).choice(values, shape).astype(dtype)

    def function(x):
        found = [np.nonzero(x), np.where(x), np.flatnonzero(x), np.argwhere(x), np.unique(x)]
        return found + [np.unique(x, True, True, True, equal_nan=each) for each in (True, False)]

    assert_same(run(function, x), function(x))


def test_an_array_of_no_axes_has_rows_in_argwhere_and_no_indices(run, assert_same):
    for x in (np.array(0), np.array(2)):
        assert_same(run(lambda x: (np.argwhere(x), np.unique(x)), x), (np.argwhere(x), x[None]))
    with pytest.raises(ValueError, match="0-d"):
        run(np.nonzero, x)


def test_an_op_takes_one_round_trip_and_a_mask_downloads_nothing(unfused, rest):
    nonzero, x = unfused.ops.nonzero, unfused.put(np.arange(60_000) % 3)
    before = unfused.traffic
    assert nonzero(x)[0].shape == (40_000,)
    assert unfused.traffic.round_trips == before.round_trips + 1
    x[x == 1] = x[x == 2]
    assert sum(unfused.traffic[1:]) - sum(before[1:]) < 20_000
    assert x.numpy().sum() == 80_000
    reply = rest.post("/v1/ops/unique_all/run", json={"args": [[5, 2, 5]]}).json()
    assert [each["data"] for each in reply["outputs"]] == [[2, 5], [1, 0], [1, 0, 1], [1, 2]]


def test_questions_say_that_the_shape_depends_on_data(yard, rest):
    values, _, inverse, _ = yard.infer("unique_all", X)
    assert (str(values), values.ndim, inverse.shape) == ("float64[?]", 1, X.shape)
    with pytest.raises(ValueError, match="depends on data"):
        _ = values.shape
    reply = rest.post("/v1/ops/nonzero/infer", json={"args": [[1, 0]]}).json()
    assert reply["outputs"][0]["shape"] == [None]
    assert "The shape of nonzero depends on data" in yard.explain("nonzero", X).notes[0]
    assert "data_dependent" in rest.get("/v1/ops/nonzero").json()["flags"]
    assert yard.infer("nonzero", X, size=3)[0].shape == (3,)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x[x > 0].sum(),
        lambda x, y: x[y == 1].mean(axis=0) / x[y == 1].sum(axis=0).shape[0],
        lambda x, y: np.stack([x[y == k].max(axis=0) for k in range(3)]),
        lambda x, y: (x[y > 0].T @ x[y > 0], x[x > 9], x, np.unique(y)[1:]),
        lambda x, y: np.unique(np.round(x[x > 0])).astype(x[x < 0].dtype),
    ],
)
def test_a_function_runs_by_segments_for_any_lengths(unfused, assert_same, function):
    jitted = unfused.jit(function)
    for x, y in ((X, LABELS), (-X, 2 - LABELS)):
        assert_same(jitted(x, y), function(x, y))


@pytest.mark.parametrize(
    "function",
    [lambda x: len(x[x > 0]), lambda x: x[x > 0][:10].size, lambda x: x[x > 0][:1].shape[0]],
)
def test_a_traced_function_cannot_read_such_a_shape(unfused, function):
    with pytest.raises(ValueError, match=r"depends on data.*np\.where"):
        unfused.jit(function)(X)


def test_numbers_views_and_pins_hold_across_segments(yard, unfused, assert_same):
    def function(x, rate):
        half, flipped = rate / 2, x.T[::-1]
        return flipped[flipped > 0] * half, flipped, x[0] * half

    x = X.astype(np.float32)
    assert_same(unfused.jit(function)(x, 3.0), function(x, 3.0))
    pinned = yard.using(kernel=yard.kernels("nonzero", device=yard.put(x).device)[0].name)
    assert_same(pinned.ops.nonzero(x > 0), np.nonzero(x > 0))


def test_an_ops_body_and_micro_batches_refuse_such_a_shape(unfused):
    def total(x):
        return x[x > 0].sum()

    with pytest.raises(opyard.Rejected, match="depends on data"):
        unfused.jit(total, micro_batches=3, batch_args=(0,))(X)
    with pytest.raises(opyard.Error, match="depends on data"):
        unfused.register_op("open.count", body=lambda x: unfused.ops.unique_all(x)[0])(X)


def test_each_node_runs_once_and_a_profile_has_every_segment(unfused):
    with unfused.profile() as steps:
        unfused.jit(lambda x: (y := np.exp(x))[y > 1].sum() + y)(X)
    ops = [step.op for step in steps]
    assert [ops.count(each) for each in ("exp", "greater", "nonzero", "take")] == [1, 1, 1, 1]


def test_a_gradient_flows_through_a_mask(unfused, assert_same):
    gradient = opyard.grad(lambda x, scale: ((y := x * scale)[y > 0] ** 2).sum())
    assert_same(unfused.jit(gradient)(X, 3.0), 18 * np.maximum(X, 0))
    selected = unfused.jit(lambda x: (g := gradient(x, 3.0))[g > 5])
    assert_same(selected(X), 18 * X[18 * X > 5])


def test_writes_around_a_segment_are_all_made_or_none(unfused, assert_same):
    count, total = unfused.put(np.array(0)), unfused.put(np.zeros(4))

    @unfused.jit
    def step(x):
        count[...] += 1
        total[...] += x[x[:, 0] > 0].max(axis=0) * count

    step(X)
    with pytest.raises(ValueError, match="max"):
        step(-abs(X))
    assert_same([count.numpy(), total.numpy()], [np.array(1), X[X[:, 0] > 0].max(axis=0)])


@pytest.mark.cpu
def test_many_lengths_add_no_plans_to_the_cache_and_compile_nothing(yard, rest):
    function, x = yard.jit(lambda x, bar: np.exp(x[x < bar]) * 2), np.arange(100.0)

    def costs():
        server = rest.get("/v1/server").json()
        return server["cached_plans"], server["compilers"][0]["compiles"]

    function(x, 2.0)
    before = costs()
    for bar in range(3, 40):
        np.testing.assert_allclose(function(x, float(bar)), np.exp(x[:bar]) * 2)
    assert costs() == before
