"""A batch that runs in pieces gives what it gives whole, in less memory, or is refused."""

import contextlib
import inspect
import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opyard
from compiler.random_graphs import assert_same, random_graph
from opyard import Spec
from support.ops_values import HALVES, leaves, several

RNG = np.random.default_rng(0)
ROWS = 7
X, Y = RNG.standard_normal((ROWS, 4)), RNG.integers(0, 3, ROWS)
W1, W2 = RNG.standard_normal((4, 5)), RNG.standard_normal((5, 3))


def cut(yard, function, pieces=3, batch_args=0):
    return yard.jit(function, micro_batches=pieces, batch_args=batch_args, out="numpy")


def assert_close(actual, expected):
    for found, wanted in zip(leaves(actual), leaves(expected), strict=True):
        assert_allclose(found, wanted, 1e-11, 1e-12, strict=True)


def ops_of(plan):
    return [op for step in plan.steps for op in step.ops]


def cross_entropy(scores, y):
    logs = scores - np.log(np.exp(scores).sum(axis=-1, keepdims=True))
    return -logs[(*np.indices(y.shape, sparse=True), y)]


def network_loss(weights, x, y):
    return cross_entropy(np.tanh(x @ weights[0]) @ weights[1], y).mean()


def gradients_by_hand(weights, x, y):
    hidden = np.tanh(x @ weights[0])
    odds = np.exp(hidden @ weights[1])
    errors = (odds / odds.sum(axis=1, keepdims=True) - np.eye(3)[y]) / len(x)
    return x.T @ (errors @ weights[1].T * (1 - hidden**2)), hidden.T @ errors


def check_training(yard, pieces):
    weights, expected = [yard.put(W1), yard.put(W2)], [W1.copy(), W2.copy()]

    @yard.jit(micro_batches=pieces, batch_args=(0, 1))
    def step(x, y):
        loss, gradients = opyard.value_and_grad(network_loss)(weights, x, y)
        for weight, gradient in zip(weights, gradients, strict=True):
            weight -= 0.5 * gradient
        return loss

    for _ in range(3):
        assert_allclose(step(X, Y), network_loss(expected, X, Y), 1e-12)
        for weight, gradient in zip(expected, gradients_by_hand(expected, X, Y), strict=True):
            weight -= 0.5 * gradient
    assert_close([each.numpy() for each in weights], expected)


@pytest.mark.parametrize("pieces", [2, 3, ROWS, 50])
def test_training_takes_the_steps_that_the_whole_batch_gives(unfused, pieces):
    check_training(unfused, pieces)


@pytest.mark.heavy
def test_fused_training_takes_them_too(yard):
    check_training(yard, 3)


def test_explain_shows_the_loop(unfused):
    plan = cut(unfused, lambda x, w: (h := x @ w, h.sum(axis=0))).explain(X, W1)
    first, later = ["unpack", "repeat", "matmul", "sum"], ["unpack", "matmul", "sum", "acc"]
    assert ops_of(plan) == [*first, *later, *later, "pack"]
    assert "The batch of 7 rows runs as 3 micro-batches of 3 or 2." in plan.notes
    assert plan.batching.note == "Calls never merge. They run in micro-batches."


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("pieces", [4, 8])
def test_memory_falls_with_the_number_of_pieces(yard, pieces, fuse):
    def loss(weights, x, y):
        for stream, weight in enumerate(weights):
            x = np.tanh(x @ weight)
            x = x * (yard.ops.random_uniform(1, x.shape, x.dtype, stream) < 0.9)
        return cross_entropy(x, y).mean()

    function, yard = opyard.value_and_grad(loss), yard.using(fuse=fuse)
    args = [Spec((64, 64), "float32")] * 4, Spec((16_001, 64), "float32"), Spec((16_001,), "int64")
    whole = yard.jit(function).explain(*args).peak_bytes
    assert cut(yard, function, pieces, (1, 2)).explain(*args).peak_bytes < 1.2 * whole / pieces


def test_a_result_that_is_a_view_does_not_keep_its_base_alive(unfused):
    x, w = Spec((800, 4), "float64"), Spec((4, 1000), "float64")
    plan = cut(unfused, lambda x, w: (x @ w)[:, 0], 8).explain(x, w)
    assert plan.peak_bytes < 1.1 * 100 * 1000 * 8


def embedding_and_attention(ops, weights, ids):
    table, mixer = weights
    heads = (table[ids] @ mixer).reshape(ROWS, 5, 2, 3).transpose(0, 2, 1, 3)
    seen = ops.attention(heads, heads, heads, causal=True).transpose(0, 2, 1, 3)
    return cross_entropy(ops.layer_norm(seen.reshape(ROWS, 5, 6)) @ table.T, ids).mean()


def convolutions(ops, weights, x):
    filters, bias, dense = weights
    pooled = ops.max_pool(ops.relu(ops.conv(x, filters, bias, padding=1)), 2)
    return ((pooled.reshape(ROWS, -1) @ dense).squeeze() ** 2).mean()


def time_major(ops, weights, x):
    steps = np.tanh(x.transpose(1, 0, 2) @ weights[0]).reshape(-1, 4)
    return (ops.gelu(steps @ weights[0]) * np.arange(5 * ROWS)[:, None]).mean()


def with_dropout(ops, weights, x):
    kept = ops.random_uniform(np.int64(3), (ROWS, 5, 4)) < 0.5
    return ((x @ weights[0] * kept + ops.random_normal(3, x.shape, stream=1)) ** 2).mean()


def recurrent(ops, weights, x):
    state = np.zeros_like(x[:, 0])
    for step in range(x.shape[1]):
        state = np.tanh(x[:, step] + state @ weights[0].T)
    return (state**2).mean() + 0.1 * (weights[0] ** 2).sum()


def penalised_gradient(ops, weights, x):
    return (opyard.grad(lambda x: np.tanh(x @ weights[0]).sum())(x) ** 2).mean()


@pytest.mark.parametrize("pieces", [2, ROWS])
@pytest.mark.parametrize(
    ("loss", "shapes", "x"),
    [
        (embedding_and_attention, [(ROWS, 6), (6, 6)], RNG.integers(0, ROWS, (ROWS, 5))),
        (convolutions, [(3, 2, 3, 3), (3,), (12, 1)], RNG.standard_normal((ROWS, 2, 4, 4))),
        *[
            (each, [(4, 4)], RNG.standard_normal((ROWS, 5, 4)))
            for each in (time_major, with_dropout, recurrent, penalised_gradient)
        ],
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_a_model_has_the_gradients_of_its_whole_batch(unfused, loss, shapes, x, pieces):
    function = opyard.value_and_grad(lambda weights, x: loss(unfused.ops, weights, x))
    weights = [np.random.default_rng(1).standard_normal(shape) for shape in shapes]
    assert_close(cut(unfused, function, pieces, 1)(weights, x), unfused.jit(function)(weights, x))


def test_a_weight_that_is_used_many_times_has_one_total(unfused):
    gradient = opyard.grad(lambda weights, x: recurrent(unfused.ops, weights, x))
    plan = cut(unfused, gradient, 3, 1).explain([np.eye(4)], Spec((ROWS, 20, 4), "float64"))
    assert ops_of(plan).count("acc") == 2


@pytest.mark.parametrize("mask", [Y > 0, 0.5 * Y], ids=["bools", "weights"])
def test_a_masked_mean_is_scaled_by_the_count_of_the_whole_batch(unfused, mask):
    def loss(w, x, mask):
        return ((x @ w).sum(axis=1) * mask).sum() / np.maximum(mask.sum(), 1)

    gradient = cut(unfused, opyard.grad(loss), 3, (1, 2))(W1, X, mask)
    assert_close(gradient, np.outer(mask @ X, np.ones(5)) / mask.sum())


KEPT_APART = {
    "metrics": lambda x: [x.max(), x.min(axis=0), (x > 1).any(axis=0), (x > -9).all()],
    "a count": lambda x: (x.argmax(axis=1) == Y).sum(),
    "what follows a sum": lambda x: np.sqrt((x * x).mean(axis=0)) / np.abs(x).max(),
    "sums added up": lambda x: [a := X[0] + x.sum(axis=0), 1 + a + (x * x).sum(axis=0)[None] + a],
    "products over rows": lambda x: [x.T @ x, np.einsum("ij,ik,i->jk", x, x, 1.0 * Y)],
    "the batch moved": lambda x: [x.T, x, np.stack([x, -x]), x.T.reshape(-1), x.reshape(-1, 2)],
    "values beside the rows": lambda x: x + np.ones_like(x) * np.arange(ROWS)[:, None],
    "picks by a traced range": lambda x: x[x.__array_namespace__().arange(ROWS), Y % 4],
    "no use of the rows": lambda x: np.zeros_like(x).sum(axis=0),
}


@pytest.mark.parametrize("name", KEPT_APART)
def test_a_function_whose_rows_stay_apart_gives_what_numpy_does(unfused, name):
    function = KEPT_APART[name]
    for found, wanted in zip(several(cut(unfused, function)(X)), several(function(X)), strict=True):
        assert_allclose(found, wanted, 1e-12, strict=True)


MIXING = [
    ("sum", lambda x: x - x.mean(axis=0)),
    ("sum", lambda x: x / np.sqrt((x * x).sum())),
    ("max", lambda x: np.exp(x - x.max(axis=0))),
    ("matmul", lambda x: x @ x.T),
    ("subtract", lambda x: x[:, None] - x),
    ("cumulative_sum", lambda x: np.cumsum(x, axis=0)),
    ("slice", lambda x: x[1:]),
    ("take", lambda x: x[Y]),
    ("take", lambda x: x[x.__array_namespace__().arange(ROWS - 1, -1, -1), Y % 4]),
    ("reshape", lambda x: x.reshape(4, ROWS)),
    ("argmax", lambda x: x.argmax(axis=0)),
]


@pytest.mark.parametrize(("op", "function"), MIXING)
def test_a_node_that_mixes_rows_is_named_with_its_line(unfused, op, function):
    line = inspect.getsourcelines(function)[1]
    with pytest.raises(opyard.Rejected, match=rf"\.py:{line}: .* {op}\(.* mixes the batch's rows"):
        cut(unfused, function)(X)


def test_a_shape_that_depends_on_data_is_refused(unfused):
    with pytest.raises(opyard.Rejected, match=r"\.py:\d+: .* a shape that depends on data"):
        cut(unfused, lambda x: x[x > 0].sum())(X)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_sixteen_bit_parts_are_added_in_float32(unfused, dtype):
    x = np.array([2048] + [1] * 32, dtype)
    assert_array_equal(cut(unfused, np.sum, len(x))(x), np.array(2080, dtype), strict=True)


@pytest.mark.parametrize("rows", [0, 1])
def test_a_batch_that_is_too_short_runs_whole(unfused, rows):
    assert_close(cut(unfused, lambda x: x.T @ x)(X[:rows]), X[:rows].T @ X[:rows])


def test_a_piece_is_expanded_if_the_kernel_of_the_whole_declines_it(unfused):
    x, filters = np.ones((8, 8, 32, 32), np.float32), np.ones((8, 8, 3, 3), np.float32)
    function = cut(unfused, unfused.ops.conv, 8)
    assert "conv" not in ops_of(function.explain(x, filters))
    assert_array_equal(function(x, filters), np.full((8, 8, 30, 30), 72))


def test_a_failure_in_the_last_piece_changes_no_variable(unfused):
    total = unfused.put(np.zeros(3))

    def add(y):
        total[...] += unfused.ops.take(np.eye(3), y, axis=0).sum(axis=0)

    with pytest.raises(IndexError, match="out of bounds"):
        cut(unfused, add)(np.array([0, 1, 2, 3]))
    cut(unfused, add)(np.array([0, 1, 2, 2]))
    assert_array_equal(total, [1, 1, 2])


def test_batch_arguments_may_be_nested_named_resident_or_written_to(unfused):
    def function(scale, batch, *, extra):
        batch["x"] *= scale
        return (batch["x"].sum(axis=1) * batch["more"][0] * batch["more"][1] + extra).sum()

    x, jitted = unfused.put(X), cut(unfused, function, 3, (1, "extra"))
    result = jitted(extra=Y, batch={"x": x, "more": (Y, 2.0)}, scale=3)
    assert_allclose(result, (3 * X.sum(axis=1) * Y * 2 + Y).sum())
    assert_close(x.numpy(), 3 * X)
    assert ops_of(jitted.explain(3, {"x": x, "more": (Y, 2.0)}, extra=Y)).count("acc") == 2


def test_a_method_counts_its_arguments_after_self(unfused):
    class Model:
        @unfused.jit(micro_batches=2, batch_args=0)
        def total(self, x):
            return x.sum()

    assert "acc" in ops_of(Model().total.explain(X))


@pytest.mark.parametrize(
    ("pieces", "batch_args", "message"),
    [
        (0, 0, "a positive integer"),
        (2.0, 0, "a positive integer"),
        (2, (), "needs batch_args"),
        (2, 5, "names 5, but"),
        (2, "scale", "names 'scale', but"),
        (2, (0, 1), r"one length along axis 0, unlike float64\[7,4\], float64\[4,5\]"),
        (10**9, 0, "micro_batches.* 1024"),
    ],
)
def test_bad_options_are_refused(unfused, pieces, batch_args, message):
    with pytest.raises(opyard.InvalidCall, match=message):
        cut(unfused, lambda x, w, scale: x @ w * scale, pieces, batch_args)(X, W1, 2.0)


def test_a_plan_that_would_be_too_long_is_refused(unfused):
    def function(x):
        return sum(itertools.repeat(x, 60))

    with pytest.raises(opyard.LimitExceeded, match="Ask for fewer"):
        cut(unfused, function, 1000)(np.ones(1000))


def test_rest_takes_the_options(rest):
    call = {"args": [[[1, 2], [3, 4], [5, 6]]], "kwargs": {"axis": 0}}
    options = {"micro_batches": 2, "batch_inputs": [0]}
    reply = rest.post("/v1/ops/sum/run", json={**call, "options": {**options, "profile": True}})
    assert reply.json()["outputs"][0]["data"] == [9, 12]
    assert "acc" in [step["op"] for step in reply.json()["steps"]]
    for inputs in ([], [1], [-1]):
        options["batch_inputs"] = inputs
        reply = rest.post("/v1/ops/sum/run", json={**call, "options": options})
        assert "needs batch_inputs" in reply.json()["detail"]


def check_random_graphs(yard, seeds):
    """Gives how many were cut into pieces. The others were refused, or had nothing to cut."""
    count = 0
    for seed in seeds:
        graph, draw = random_graph(seed), np.random.default_rng(seed)
        shapes = [np.shape(each)[:1] for each in graph.arguments]
        alike = [at for at, shape in enumerate(shapes) if shape == max(shapes) != ()]
        if not (batch := alike[: draw.integers(1, 4)]):
            continue
        function = cut(yard, graph.function, int(draw.integers(2, 6)), batch)
        with contextlib.suppress(opyard.Rejected):
            if "unpack" in ops_of(function.explain(*graph.arguments)):
                count += 1
                assert_same(function(*graph.placed(yard)), graph.expected, f"{batch} of\n{graph}")
    return count


def test_a_random_graph_gives_what_numpy_does_or_is_refused(unfused):
    assert check_random_graphs(unfused, range(60)) > 10


@pytest.mark.heavy
def test_so_does_a_fused_one(yard):
    assert check_random_graphs(yard, range(100, 120)) > 3


@pytest.mark.parametrize(("dtype", "large"), [(np.float16, 4e4), (np.float32, 3e38)])
def test_a_piece_may_overflow_where_the_whole_batch_does_not(yard, dtype, large):
    def totals(x):
        total = x.sum(axis=0)
        return total, total[::-1] + total

    x = np.array([[large, 1], [large, 2], [-large, 3], [-large, 4]], dtype)
    found = cut(yard, totals, pieces=2)(x)
    assert_array_equal(found, np.array([[0, 10], [10, 10]], dtype), strict=True)


def test_a_pieces_share_is_not_rounded_before_the_whole(yard):
    assert cut(yard, np.sum, pieces=2)(np.float32([1e8, 1, -1e8, 0])) == 1
    column = np.float16([[4e4], [4e4], [-4e4], [-39968]])
    assert cut(yard, lambda x: x.T @ np.ones_like(x), pieces=2)(column) == 32
