"""`grad` and `value_and_grad`: what they take, what they give, and what they refuse."""

import inspect
import itertools
import threading

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opyard
from opyard import grad, value_and_grad
from support.models import load, model, normal
from support.native import F32, c_kernel, each, new_op
from support.ops_values import HALVES
from support.servers import server_thread

X = np.arange(1.0, 7.0).reshape(2, 3)
INF = np.inf


def gradient_of_sum(yard, function, *args):
    """With respect to all of `args`."""
    return yard.jit(grad(lambda args: function(*args).sum()))(list(map(np.asarray, args)))


def test_gradients_are_nested_as_the_arguments_are(unfused):
    def loss(tree):
        return (tree["a"][0] * tree["a"][1]).sum() + tree["b"][0] ** 2

    found = unfused.jit(grad(loss))({"a": [X, X[0]], "b": (np.float64(3), None), "unused": X})
    expected = {"a": [X[[0, 0]], X.sum(0)], "b": (6, None), "unused": 0 * X}
    np.testing.assert_equal(found, expected)
    assert (type(found["a"]), type(found["b"])) == (list, tuple)


def test_argnums_chooses_arguments_and_has_aux_passes_the_rest_along(unfused):
    def loss(a, b, c):
        return (a * b * c).sum(), {"doubled": 2 * a}

    (value, aux), (of_c, of_a) = unfused.jit(value_and_grad(loss, (-1, 0), has_aux=True))(X, X, 2.0)
    np.testing.assert_equal((value, aux, of_c, of_a), (182, {"doubled": 2 * X}, 91, 2 * X))
    np.testing.assert_equal(unfused.jit(grad(loss, 1, has_aux=True))(X, X, 2.0), (2 * X, aux))


def test_an_array_that_is_captured_or_passed_again_is_a_constant(unfused):
    def both(x):
        return grad(lambda w: (w * x).sum())(x), grad(lambda a, b: (a * b * b).sum())(x, x)

    assert_array_equal(unfused.jit(both)(X), (X, X * X))


def test_an_inner_gradient_does_not_see_the_outer_one(unfused):
    assert unfused.jit(grad(lambda x: x * grad(lambda y: x + y)(x)))(np.float64(5)) == 1
    assert unfused.jit(grad(lambda x: x * grad(lambda y: x * y)(x)))(np.float64(5)) == 10
    assert_allclose(unfused.jit(grad(grad(grad(np.sin))))(np.float64(1)), -np.cos(1))


def test_outside_jit_each_call_reads_what_is_captured_afresh(unfused):
    x, scales = unfused.put(X), [2.0]
    slope = grad(lambda x: (x * scales[-1]).sum())
    assert_array_equal(slope(x), np.full(X.shape, 2))
    scales.append(3.0)
    assert_array_equal(slope(x), np.full(X.shape, 3))


def test_gradients_follow_writes_through_views(unfused):
    def edited(x):
        y = x.copy()
        row = y[0]
        row *= x[1]
        y.T[2] = 0
        y[1, [0, 0]] = x[0, :2] ** 2
        return y

    assert_array_equal(gradient_of_sum(unfused, edited, X)[0], [[4, 9, 0], [1, 3, 0]])


def test_the_flow_stops_at_stop_gradient_at_flat_ops_and_at_integers(unfused):
    def stopped(x):
        return x * (unfused.ops.stop_gradient(x) + np.floor(x) + x.astype(int) + (x > 0))

    assert_array_equal(gradient_of_sum(unfused, stopped, X)[0], 3 * X + 1)
    assert "no_grad" in unfused.ops.floor.schema.flags
    assert_array_equal(unfused.jit(grad(lambda x: 1.0))(X), 0 * X)


# The expected values are PyTorch's, but for hypot, where that gives NaN.
KINKS = {
    "relu": (lambda f, x: f.relu(x), [[-1, 0, 1]], [[0, 0, 1]]),
    "abs": (lambda f, x: abs(x), [[-1, 0, 1]], [[-1, 0, 1]]),
    "maximum": (lambda f, *x: f.maximum(*x), [[0, 1, 2], [1, 1, 1]], [[0, 0.5, 1], [1, 0.5, 0]]),
    "min": (lambda f, x: x.min(), [[1, 1, 3]], [[0.5, 0.5, 0]]),
    "clip": (lambda f, x: x.clip(0, 1), [[-1, 0, 1, 2]], [[0, 1, 1, 0]]),
    "pow": (lambda f, a, b: a**b, [[0, 0, 0], [0, 1, 2]], [[0, 1, 0], [0, 0, 0]]),
    "constant powers": (lambda f, x: x**0 + x**1 + x**3 + x**5, [[0, -2]], [[1, 93]]),
    "hypot": (lambda f, *x: f.hypot(*x), [[0], [0]], [[0], [0]]),
    "atan2": (lambda f, *x: f.atan2(*x), [[0], [0]], [[0], [0]]),
    "norm": (lambda f, x: f.vector_norm(x) + f.vector_norm(x, ord=3), [[0, 0]], [[0, 0]]),
    "std": (lambda f, x: x.std(), [[2, 2]], [[0, 0]]),
    "prod": (lambda f, x: x.prod(1), [[[2, 0, 3], [0, 0, 3]]], [[[0, 6, 0], [0, 0, 0]]]),
    "cumprod": (lambda f, x: x.cumprod(), [[2, 0, 3, 0, 5]], [[1, 8, 0, 0, 0]]),
    "max_pool": (lambda f, x: f.max_pool(x[None, None], 2), [[[0, 7], [7, 7]]], [[[0, 1], [0, 0]]]),
    "sigmoid": (lambda f, x: f.sigmoid(x), [[-1000, 1000]], [[0, 0]]),
    "silu": (lambda f, x: f.silu(x), [[-1000, 1000]], [[0, 1]]),
    "gelu": (lambda f, x: f.gelu(x) + f.gelu(x, "tanh"), [[-1000, 1000]], [[0, 2]]),
    "logaddexp": (lambda f, x: f.logaddexp(x, 0), [[-1000, 0, 1000]], [[0, 0.5, 1]]),
    "softmax": (lambda f, x: f.softmax(x)[0], [[900, 900, -INF]], [[0.25, -0.25, 0]]),
    "log_softmax": (lambda f, x: f.log_softmax(x)[0], [[-900, 900, -INF]], [[1, -1, 0]]),
}


@pytest.mark.parametrize("name", KINKS)
def test_kinks_ties_zeros_and_extremes(unfused, name):
    function, inputs, expected = KINKS[name]
    found = gradient_of_sum(unfused, lambda *x: function(unfused.ops, *x), *np.float32(inputs))
    assert_array_equal(found, np.float32(expected), strict=True)


def test_a_query_that_sees_no_key_adds_nothing_to_the_gradients(unfused):
    q, k, v = normal(3, 3, 4)
    mask = np.float32([[-INF, -INF, -INF], [0, -INF, 1], [0, 0, 0]])
    whole = gradient_of_sum(unfused, unfused.ops.attention, q, k, v, mask)
    rest = gradient_of_sum(unfused, unfused.ops.attention, q[1:], k, v, mask[1:])
    for found, expected in zip(whole, rest, strict=True):
        assert_allclose(
            found, np.pad(expected, [(3 - len(expected), 0), (0, 0)]), 1e-5, 1e-6, False
        )


@pytest.mark.parametrize("dtype", [np.dtype("float32"), *HALVES], ids=str)
def test_a_gradient_has_the_dtype_of_its_argument_and_is_summed_in_float32(unfused, dtype):
    """In 16 bits, a running total of ones stops at 2,048 or sooner."""
    ones, ids = np.ones((4096, 1, 1), dtype), np.zeros(4096, int)

    def uses(bias, weight, table, wider, shared):
        parts = ones + bias, ones @ weight, table[ids], wider * X, shared, shared, shared * 4096
        return sum(part.astype(np.float32).sum() for part in (*parts, *[shared] * 30))

    found = gradient_of_sum(unfused, uses, *np.ones((5, 1, 1), dtype))
    assert_array_equal(
        found, np.reshape([4096, 4096, 4096, 21, 4128], (5, 1, 1)).astype(dtype), strict=True
    )


@pytest.mark.parametrize(
    ("function", "x", "error", "says"),
    [
        (lambda x: x * 2, X, ValueError, "one number"),
        (lambda x: (x.sum(), x), X, TypeError, "has_aux"),
        (lambda x: x.argmax(), X, TypeError, "int64"),
        (lambda x: (x * 1.5).sum(), X.astype(int), TypeError, "floats, not int64"),
        (lambda x: abs(x).sum(), X * 1j, TypeError, "floats, not complex128"),
        (lambda x: np.sign(x + 1j).real.sum(), X, TypeError, "complex numbers"),
        (lambda x: x.__imul__(2).sum(), X, ValueError, "Write to a copy"),
    ],
)
def test_what_has_no_gradient_is_refused(unfused, function, x, error, says):
    with pytest.raises(error, match=says):
        unfused.jit(grad(function))(x)


def test_an_op_with_no_rule_is_named_with_the_line_that_called_it(unfused):
    name = new_op(unfused, None, signature="(n)->(n)")
    line = inspect.currentframe().f_lineno + 2
    with pytest.raises(opyard.Rejected, match=rf"gradients\.py:{line}: The op {name} has no grad"):
        unfused.jit(grad(lambda x: unfused.ops[name](x).sum()))(X)


def test_a_registered_op_has_the_gradient_of_its_body_unless_it_is_no_grad(unfused):
    inner = unfused.ops[new_op(unfused, lambda x, *, power=2: (x**power * X, x.argmax()))]
    outer = unfused.ops[new_op(unfused, lambda x: inner(x, power=3)[0] + x)]
    flat = unfused.ops[new_op(unfused, lambda x: x * x, no_grad=True)]
    assert_array_equal(gradient_of_sum(unfused, lambda x: outer(x) + flat(x), X)[0], 3 * X**3 + 1)
    assert "no_grad" in flat.schema.flags
    with pytest.raises(opyard.AlreadyExists):
        unfused.register_op(flat.schema.name, lambda x: x * x)


def test_the_body_of_a_registered_op_may_take_a_gradient(unfused):
    def body(x):
        return grad(lambda x: (x**3).sum())(x)

    slope, flat = (unfused.ops[new_op(unfused, body, no_grad=flag)] for flag in (False, True))
    caller = unfused.ops[new_op(unfused, lambda x: slope(x) + flat(x))]
    assert_array_equal(caller(X), 6 * X**2)
    assert_array_equal(gradient_of_sum(unfused, caller, X)[0], 6 * X)


@pytest.mark.heavy
@pytest.mark.cpu
def test_an_op_with_a_published_kernel_runs_that_and_has_the_gradient_of_its_body(open_server):
    with opyard.connect(open_server.url) as yard:
        name = new_op(yard, lambda x: x * x)
        yard.register_kernel(
            name, "own", c_kernel(each("y[i] = x[i] * x[i]")), when=f"{F32} and size <= 64"
        )
        with yard.profile() as steps:
            found = gradient_of_sum(yard, lambda x: np.square(yard.ops[name](x)), np.float32(X))
        assert_array_equal(found[0], 4 * X**3)
        assert "own" in [step.kernel for step in steps]


def test_a_model_has_the_gradient_that_onnx_runtime_measures(unfused):
    proto = model(
        """(double[n, 4] x) => (double y) {
            h = Gemm<transB = 1>(x, w)  a = Tanh(h)  s = Softmax(a)  p = Mul(s, h)
            y = ReduceLogSumExp<keepdims = 0>(p)
        }""",
        w=np.float64(normal(5, 4)),
    )
    session, x = onnxruntime.InferenceSession(proto.SerializeToString()), np.float64(normal(3, 4))
    steps = 1e-6 * np.eye(12).reshape(12, 3, 4)
    ahead, behind = (
        np.array([session.run(None, {"x": x + d}) for d in s]) for s in (steps, -steps)
    )
    (found,) = gradient_of_sum(unfused, load(unfused, proto), x)
    assert_allclose(found.ravel(), (ahead - behind).ravel() / 2e-6, atol=1e-8)


@pytest.mark.parametrize(
    ("layer", "kept"), [(lambda x: (x + 1) * 0.5, 0), (lambda x: np.tanh(x + 1), 1)]
)
def test_only_what_the_backward_pass_reads_stays_alive(unfused, layer, kept):
    x = opyard.Spec((256, 1024), "float32")

    def peak(depth):
        def loss(x):
            for _ in range(depth):
                x = layer(x)
            return x.sum()

        return unfused.jit(value_and_grad(loss)).explain(x).peak_bytes

    assert round((peak(24) - peak(4)) / x.nbytes) == 20 * kept


def test_the_gradient_of_a_shared_weight_or_table_is_not_held_for_each_sample(unfused):
    def loss(weights, ids):
        table, weight = weights
        return (np.take_along_axis(table, ids, 2) @ weight).sum()

    weights = [opyard.Spec(shape, "float32") for shape in ((1, 1, 2**18), (512, 512))]
    plan = unfused.jit(grad(loss)).explain(weights, opyard.Spec((256, 2, 512), "int32"))
    assert plan.peak_bytes < 8 * 2**20


@pytest.mark.heavy
@pytest.mark.cpu
def test_planning_ten_times_the_layers_is_at_most_twelve_times_the_work(data_dir):
    """Work is counted in the server's function calls, which unlike its time do not vary."""
    calls = itertools.count()

    def work(yard, layers):
        def loss(weights, x):
            for weight in weights:
                x = x + yard.ops.layer_norm(np.tanh(x @ weight))
            return x.mean()

        square, before = opyard.Spec((8, 8), "float32"), next(calls)
        yard.jit(grad(loss)).explain([square] * layers, square)
        return next(calls) - before

    threading.setprofile(lambda *_: next(calls))
    try:
        with server_thread(data_dir) as (url, _), opyard.connect(url) as yard:
            _, small, large = (work(yard, layers) for layers in (1, 8, 80))
    finally:
        threading.setprofile(None)
    assert 5 * small < large <= 12 * small


ROW_BY_ROW = {
    "take": lambda f, h, w, ids: f.take(w, ids, axis=1).swapaxes(0, 1),
    "take_along_axis": lambda f, h, w, ids: f.take_along_axis(w[None], ids) + f.sort(h),
    "gather_nd": lambda f, h, w, ids: f.gather_nd(h, ids[..., :1], batch_dims=1),
    "scatter": lambda f, h, w, ids: f.scatter_along_axis(h, ids, h * h),
    "pools": lambda f, h, w, ids: f.max_pool(f.avg_pool(h, 2, padding=1), 2),
    "pad": lambda f, h, w, ids: f.pad(h, (0, 0, 1, 1, 2, 0), "reflect"),
    "products": lambda f, h, w, ids: h.cumprod(1).cumsum(2).prod(1),
}


@pytest.mark.parametrize("name", ROW_BY_ROW)
def test_a_backward_pass_keeps_rows_apart_where_the_forward_one_does(unfused, name):
    def step(x, ids, w):
        return grad(lambda w: np.mean(ROW_BY_ROW[name](unfused.ops, x @ w, w, ids) ** 2))(w)

    rng = np.random.default_rng(0)
    args = rng.random((6, 4, 4)), rng.integers(0, 4, (6, 4, 4)), rng.random((4, 4))
    cut = unfused.jit(step, micro_batches=2, batch_args=(0, 1))
    assert_allclose(cut(*args), unfused.jit(step)(*args), 1e-12)


@pytest.mark.parametrize(
    ("node", "x", "expected"),
    [("Elu(x)", [-1000, 1000], [0, 1]), ("ReduceL2(x)", [0, 0], [0, 0])],
)
def test_the_gradient_of_a_model_is_finite_at_extremes(unfused, node, x, expected):
    op = load(unfused, model(f"(float[2] x) => (y) {{ y = {node} }}"))
    assert_array_equal(gradient_of_sum(unfused, op, np.float32(x))[0], expected)
