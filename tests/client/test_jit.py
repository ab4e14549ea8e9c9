"""`yard.jit`: what is traced, what is sent, and what comes back."""

import collections
import contextlib
import warnings

import numpy as np
import pytest

import opyard
from support.traces import Traces

X = np.arange(6, dtype=np.float32).reshape(2, 3)
Pair = collections.namedtuple("Pair", "first second")


@contextlib.contextmanager
def round_trips(yard, expected):
    before = yard.traffic.round_trips
    yield
    assert yard.traffic.round_trips - before == expected


def counting(yard, function):
    """The function under jit, and the count of its traces."""
    traces = Traces()
    return yard.jit(lambda *args: traces.note() or function(*args)), traces


def layer(x, w):
    """A projection and a norm."""
    h = x @ w
    return h / np.sqrt((h * h).mean(axis=-1, keepdims=True) + 1e-6)


def test_a_call_is_one_round_trip(any_yard, assert_same):
    function = any_yard.jit(layer)
    assert (function.__name__, function.__doc__) == ("layer", layer.__doc__)
    function(X, X.T)
    with round_trips(any_yard, 1):
        result = function(X + 1, X.T)
    assert_same(result, layer(X + 1, X.T))


def test_each_call_uses_its_own_weights(yard, assert_same):
    function = yard.jit(layer)
    for w in (X.T, 1 - X.T):
        assert_same(function(X, yard.put(w)).numpy(), layer(X, w))


@pytest.mark.parametrize(
    ("out", "from_numpy", "from_resident"),
    [
        (None, np.ndarray, opyard.Array),
        ("numpy", np.ndarray, np.ndarray),
        ("resident", opyard.Array, opyard.Array),
    ],
)
def test_results_are_resident_if_an_argument_is_or_out_says_so(
    unfused, out, from_numpy, from_resident
):
    function = unfused.jit(out=out)(lambda x, more: x + more["y"])
    for y, expected in ((X, from_numpy), (unfused.put(X), from_resident)):
        result = function(X, {"y": y})
        assert (type(result), result.tolist()) == (expected, (2 * X).tolist())


def test_arguments_and_results_nest(unfused):
    @unfused.jit
    def function(params, *, pair):
        total = params["layers"][1][0] + pair.second
        return {"sum": total, "rest": [Pair(pair.first, None), ("text", 3, 0.5, total.shape)]}

    result = function({"layers": [(), (X, "unused")]}, pair=Pair(-X, X))
    assert result["sum"].tolist() == (2 * X).tolist()
    assert result["rest"][0].first.tolist() == (-X).tolist()
    assert result["rest"][0].second is None
    assert result["rest"][1] == ("text", 3, 0.5, (2, 3))


def test_a_function_may_return_an_argument_a_constant_or_nothing(unfused, assert_same):
    resident = unfused.put(X)
    function = unfused.jit(lambda x, step: (x, resident, np.eye(2), np.int8(3), step))
    assert_same(function(X, 0.5), (X, X, np.eye(2), np.int8(3), np.float64(0.5)))
    assert unfused.jit(lambda x: None)(X) is None


def test_ops_and_other_jit_functions_join_the_trace(unfused, assert_same):
    inner = unfused.jit(lambda x: unfused.ops.topk(x, 2))
    outer = unfused.jit(lambda x: inner(unfused.ops.relu(x - 2))[0] + unfused.ops.arange(2))
    outer(X)
    with round_trips(unfused, 1):
        assert_same(outer(X), np.array([[0.0, 1], [3, 3]]))


@pytest.mark.parametrize("dtype", ["float16", "float32", "int8"])
def test_a_float_is_a_run_time_input_that_widens_nothing(unfused, assert_same, dtype):
    def step(x, rate):
        decayed = rate
        decayed *= 0.5
        return x - rate * x, x * (1 - decayed**2) / -rate, np.clip(x, -rate, 4 * rate), x > rate

    function, traces = counting(unfused, step)
    for rate in (0.5, 0.25, 2.0):
        assert_same(function(X.astype(dtype), rate), step(X.astype(dtype), rate))
    assert len(traces) == 1


def test_a_float_widens_nothing_in_a_fused_kernel(yard, assert_same):
    function = yard.jit(lambda x, rate: x - rate * 2 * x)
    for rate in (0.1, float("inf")):
        assert_same(function(X + 1, rate), X + 1 - rate * 2 * (X + 1))


def test_a_numpy_scalar_is_a_0d_array(unfused, assert_same):
    function, traces = counting(unfused, lambda x, scale: x * scale)
    for scale in (np.float64(2), np.float64(3), np.int64(2), np.int64(3)):
        assert_same(function(X, scale), X * scale)
    assert len(traces) == 2


def test_static_arguments_are_keyed_by_type_and_value(unfused):
    function, traces = counting(unfused, lambda x, static: (x, repr(static)))
    statics = [1, True, 0, False, "1", None, np.float32]
    assert [function(X, each)[1] for each in statics * 2] == [repr(each) for each in statics * 2]
    assert len(traces) == len(statics)


def test_a_new_shape_or_dtype_is_traced_again(unfused):
    function = unfused.jit(lambda x: x.sum() / len(x) * x.itemsize)
    assert [function(x) for x in (X, X.T, X.astype(np.int8))] == [30, 20, 7.5]


def test_repeated_retracing_warns_once_and_names_the_argument(unfused):
    function = unfused.jit(lambda x, options: x + len(str(options["step"])))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        for step in range(25):
            function(X, {"step": step, "mode": "fixed"})
    (warning,) = caught
    assert "options['step']" in str(warning.message)
    assert warning.filename == __file__


def test_a_captured_array_is_used_in_place(unfused):
    weights, before = unfused.put(np.ones(10_000)), unfused.traffic
    assert unfused.jit(lambda x: (x * weights.T).sum())(2.0) == 20_000
    assert unfused.traffic.bytes_sent - before.bytes_sent < 4000
    assert unfused.traffic.bytes_received - before.bytes_received < 4000


def test_a_captured_value_is_uploaded_once(unfused):
    table, before = np.arange(10_000.0), unfused.traffic.bytes_sent
    function = unfused.jit(lambda ids: unfused.ops.take(table, ids) + (ids[0] * table).max())
    assert function(np.array([1])).tolist() == [10_000]
    assert function(np.array([0, 5])).tolist() == [0, 5]
    assert function(np.array([0, 7])).tolist() == [0, 7]
    assert table.nbytes < unfused.traffic.bytes_sent - before < 1.2 * table.nbytes


def test_a_buffer_that_changes_during_the_trace_is_seen_as_it_was(unfused, assert_same):
    def function(x):
        buffer = np.zeros(3)
        before = x + buffer
        buffer += 1
        return before, x + buffer

    assert_same(unfused.jit(function)(X), function(X))


def test_tracing_asks_nothing_until_a_shape_is_read(unfused):
    upload_and_run = 2
    with round_trips(unfused, upload_and_run):
        unfused.jit(lambda x: layer(x.reshape(x.shape[::-1]), x)[1:].T)(X)
    with round_trips(unfused, upload_and_run + 1):

        @unfused.jit
        def function(x):
            a, b = np.exp(x).sum(0), x > 1
            return a, a.shape, b.dtype, a.dtype

        assert function(X)[1:] == ((3,), bool, np.float32)


def test_tracing_remembers_the_answers(unfused):
    @unfused.jit
    def function(x, layers):
        for _ in range(layers):
            x = np.tanh(x)
            assert x.shape == (2, 3)
        return x

    with round_trips(unfused, 3):
        function(X, 10)
    with round_trips(unfused, 2):
        function(X, 11)


def test_explain_gives_the_plan_without_running_it(yard, unfused):
    plan = yard.jit(layer).explain(opyard.Spec((64, 512), "float32"), yard.put(np.ones((512, 9))))
    fused = plan.steps[-1]
    assert "matmul" in [step.op for step in plan.steps]
    assert {"multiply", "sqrt", "divide"} <= set(fused.ops)
    assert (fused.device, fused.seconds) == ("cpu", None)
    assert "sqrt" in fused.source
    assert fused.kernel in str(plan)
    assert "sqrt" in [step.op for step in unfused.jit(layer).explain(X, X.T).steps]


def test_a_deep_plan_is_explained_without_repeating_each_layers_source(yard):
    @yard.jit
    def deep(x, w):
        for each in [w] * 300:
            x = np.tanh(x @ each)
        return x

    spec, before = opyard.Spec((64, 64), "float32"), yard.traffic.bytes_received
    sources = [step.source for step in deep.explain(spec, spec).steps]
    assert all(sources)
    assert yard.traffic.bytes_received - before < sum(map(len, sources))


def test_a_profile_shows_the_steps_that_explain_promised(unfused):
    function = unfused.jit(layer)
    with unfused.profile() as steps:
        function(X, X.T)
    planned = function.explain(X, X.T).steps
    assert [(s.op, s.kernel) for s in steps] == [(s.op, s.kernel) for s in planned] != []


def test_a_method_captures_its_own_object(yard):
    class Scaler:
        def __init__(self, factor):
            self.factor = yard.put(np.float64(factor))

        @yard.jit
        def apply(self, x):
            return x * self.factor

    double, triple = Scaler(2), Scaler(3)
    assert [each.apply(np.ones(1)).item() for each in (double, triple, double)] == [2, 3, 2]
    assert double.apply is double.apply


def test_a_captured_array_that_is_lost_can_be_put_again(yard):
    w = yard.put(np.ones(2))
    function = yard.jit(lambda x: x + w)
    function(np.ones(2))
    w.free()
    with pytest.raises(opyard.ArrayLost):
        function(np.ones(2))
    w = yard.put(np.full(2, 4.0))
    assert function(np.ones(2)).tolist() == [5, 5]
