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
        int(values.shape[0])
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
        lambda x, y: (
            x[x > 0].sum() / x[x > 0].shape[0] + np.sqrt(x[y == 1].size) - 1 / x[y > 0].size
        ),
        lambda x, y: (x[x > 0].shape[0], x[x > 0][:10].size, x[y == 1].shape, x[x > 9].size // 2),
        lambda x, y: x.ravel()[: x[x > 0].shape[0] // 2 + 1],
        lambda x, y: (z := x[y > 0]).reshape(2 * z.shape[0], 2).T.copy()[0] * 2,
        lambda x, y: (z := x[x > 0])[z > 1],
        lambda x, y: x[y > 0][y[y > 0] == 2],
        lambda x, y: np.zeros_like(x, shape=(x[x > 0].shape[0], 2)),
        lambda x, y: np.where(x[x > 1].shape[0] > 5, x, -x),
        lambda x, y: opyard.cond(
            x[x > 9].size == 0, lambda: x[x > 0].max(), lambda: x[x > 9].max()
        ),
        lambda x, y: opyard.scan(lambda s, row: (s + row, s), np.zeros(4), x[y > 0]),
        lambda x, y: opyard.scan(lambda s, row: (s + row[row > 0].size, None), 0, x)[0],
    ],
)
def test_one_trace_serves_any_lengths_that_data_gives(unfused, assert_same, function):
    jitted = unfused.jit(function)
    for x, y in ((X, LABELS), (-X, 2 - LABELS)):
        assert_same(jitted(x, y), function(x, y))


@pytest.mark.parametrize(
    "use",
    [len, lambda y: 1 if y.size > 3 else y, lambda y: np.ones(y.shape), lambda y: X[: y.size]],
)
def test_python_computes_with_such_a_length(unfused, assert_same, use):
    jitted = unfused.jit(lambda x: use(x[x > 0]))
    for x in (X, X - 1):
        assert_same(jitted(x), use(x[x > 0]))


@pytest.mark.parametrize("use", [list, lambda y: str(y.size), lambda y: [0] * y.size])
def test_python_cannot_have_the_value_of_such_a_length(unfused, use):
    with pytest.raises(opyard.InvalidCall, match=r"test_open_shapes.py:\d+: .* data"):
        unfused.jit(lambda x: use(x[x > 0]))(X)


def test_lengths_that_differ_only_in_the_call_are_checked_there(unfused):
    masked = unfused.jit(lambda x, bar: x[x > 0][x[x > bar] > 1])
    np.testing.assert_array_equal(masked(X, 0.0), X[X > 1])
    for bar in (0.5, np.sort(X, None)[-2].item()):
        with pytest.raises(opyard.InvalidCall, match=r"test_open_shapes\.py"):
            masked(X, bar)


def test_writes_go_through_views_of_such_an_array(unfused, assert_same):
    def function(x):
        rows = x[x[:, 0] > 0]
        rows[rows < 0] = 0
        rows.T[1] += 1
        rows.reshape(-1)[1:] *= 2
        return rows

    assert_same(unfused.jit(function)(X), function(X))
    with pytest.raises(ValueError, match="depends on data"):  # whether it is a view does too
        unfused.jit(lambda x: x[x[:, 0] > 0].T.reshape(-1).fill(0))(X)


def test_numbers_views_and_pins_hold_past_such_a_shape(yard, unfused, assert_same):
    def function(x, rate):
        half, flipped = rate / 2, x.T[::-1]
        return flipped[flipped > 0] * half, flipped, x[0] * half

    x = X.astype(np.float32)
    assert_same(unfused.jit(function)(x, 3.0), function(x, 3.0))
    pinned = yard.using(kernel=yard.kernels("nonzero", device=yard.put(x).device)[0].name)
    assert_same(pinned.ops.nonzero(x > 0), np.nonzero(x > 0))


def test_micro_batches_refuse_such_a_shape(unfused):
    with pytest.raises(opyard.Rejected, match="depends on data"):
        unfused.jit(lambda x: x[x > 0].sum(), micro_batches=3, batch_args=(0,))(X)


BODIES = {
    "mask": lambda x, y: x[x > 0],
    "rows": lambda x, y: (z := x[~(y == 1) & (y >= 0)]).sum(axis=0) / z.shape[0],
    "indices": lambda x, y: (np.nonzero(x > 0)[1], np.where(y)[0], np.flatnonzero(x < 0)),
    "unique": lambda x, y: np.unique(y, return_counts=True),
}


@pytest.mark.parametrize("name", BODIES)
def test_the_body_of_an_op_has_such_shapes(unfused, assert_same, name):
    op = unfused.register_op(f"open.{name}", body=BODIES[name])
    calling = unfused.jit(lambda x, y: op(x * 2, y))
    for x, y in ((X, LABELS), (-X, 2 - LABELS), (X[2:], LABELS[2:])):
        assert_same(op(x, y), BODIES[name](x, y))
        assert_same(calling(x, y), BODIES[name](x * 2, y))


def test_such_an_op_can_have_no_kernel(open_server):
    with opyard.connect(open_server.url) as yard:
        yard.register_op("open.positive", body=lambda x: x[x > 0].sum())
        for cases in ([], [([X], [X[X > 0].sum()])]):
            with pytest.raises(opyard.Rejected, match="can have no kernel"):
                yard.register_kernel("open.positive", "mine", "", cases=cases)


def test_each_node_runs_once_and_a_profile_has_every_step(unfused):
    with unfused.profile() as steps:
        unfused.jit(lambda x: (y := np.exp(x))[y > 1].sum() + y)(X)
    ops = [step.op for step in steps]
    assert [ops.count(each) for each in ("exp", "greater", "nonzero", "take")] == [1, 1, 1, 1]


def test_a_gradient_flows_through_a_mask(unfused, assert_same):
    gradient = opyard.grad(lambda x, scale: ((y := x * scale)[y > 0] ** 2).sum())
    assert_same(unfused.jit(gradient)(X, 3.0), 18 * np.maximum(X, 0))
    selected = unfused.jit(lambda x: (g := gradient(x, 3.0))[g > 5])
    assert_same(selected(X), 18 * X[18 * X > 5])


def test_writes_around_such_a_shape_are_all_made_or_none(unfused, assert_same):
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


def test_a_graph_with_no_inputs_gives_a_length_that_it_measures(yard):
    def collatz(n):
        seen = []
        while n != 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            seen.append(n)
        return len(seen)

    assert yard.jit(collatz)(6) == 8
