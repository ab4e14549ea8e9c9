"""Symbolic lengths and ints under `jit`, and traced slice bounds, with NumPy as the oracle."""

import asyncio
import json
import math
import queue
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opyard
from support.traces import Traces

RNG = np.random.default_rng(0)
W = RNG.standard_normal((4, 4))
LENGTHS = (7, 9, 12, 5, 4, 1, 0, 2, 3, 31, 16, 8, 9)


def rows(n, dtype=np.float64):
    return np.random.default_rng(n).standard_normal((n, 4)).astype(dtype)


class Counted:
    """A jit function that counts its traces."""

    def __init__(self, yard, function, **options):
        self._traces = Traces()

        def counting(*args):
            self._traces.note()
            return function(*args)

        self.jitted = yard.jit(counting, **options)

    @property
    def traces(self):
        return len(self._traces)

    def __call__(self, *args):
        return self.jitted(*args)


def space(x):
    return x.__array_namespace__()


def written(x, key, value):
    y = x.copy()
    y[key] = value
    return y


SYMBOLIC = {
    "elementwise": lambda x: np.tanh(x @ W) + 1,
    "reshape": lambda x: x.reshape(x.shape[0], 2, 2).transpose(1, 0, 2).reshape(2, x.size // 2),
    "mean by hand": lambda x: x.sum(axis=0) / (x.shape[0] + 1),
    "float arithmetic": lambda x: x * (1 / (x.shape[0] + 1) ** 0.5 - x.shape[0] * 0.25),
    "slices": lambda x: (x[1:] - x[:-1], x[: x.shape[0] // 2], x[::-2]),
    "lengths as results": lambda x: (x.shape, x.size % 3, x.shape[0] / 2, np.size(x, 0), x),
    "creation": lambda x: space(x).arange(x.shape[0])[:, None] + space(x).ones(x.shape),
    "causal mask": lambda x: np.tril(x @ x.T) + space(x).eye(x.shape[0]),
    "beside NumPy's arrays": lambda x: (
        (x.shape[0] + np.arange(3, dtype=np.int16), np.arange(9) < x.shape[0], W * (x.size / 3)),
        (np.minimum(W, x.shape[0]), np.where(W > 0, x.shape[0], 0), np.clip(W, -1, x.size)),
    ),
    "joins": lambda x: np.concatenate([x, np.tile(x, (2, 1)), np.repeat(x, 2, axis=0)]),
    "splits": lambda x: np.array_split(x, 3) + np.array_split(x, [1, x.shape[0] // 2]),
    "roll and pad": lambda x: np.pad(np.roll(x, 1, axis=0), ((1, x.shape[0]), (0, 0))),
    "one of each row": lambda x: x[space(x).arange(x.shape[0]), x.argmax(axis=1)],
    "advanced write": lambda x: written(x, np.s_[1:, [0, 2]], x.shape[0]),
    "mask write": lambda x: written(x, x < 0, 0.5 * x.shape[0]),
    "gradient": lambda x: (
        x * 2 if type(x) is np.ndarray else opyard.grad(lambda x: (x * x).sum())(x)
    ),
    "branch": lambda x: x + 1 if x.shape[0] > 6 else x - 1,
    "empty or single": lambda x: (x.squeeze(), x.shape[0] > 1, bool(x.size), x[:2].shape),
    "loop": lambda x: opyard.scan(lambda s, row: (s + row / x.shape[0], s), np.zeros(4), x),
    "counted loop": lambda x: opyard.scan(lambda s, _: (s / 2, None), x, length=x.shape[0])[0],
}


@pytest.mark.parametrize("name", SYMBOLIC)
def test_new_lengths_cost_a_few_traces(unfused, assert_same, name):
    function = SYMBOLIC[name]
    jitted = Counted(unfused, function)
    for n in LENGTHS:
        assert_same(jitted(rows(n, np.float32)), function(rows(n, np.float32)))
    before = jitted.traces, unfused.traffic.round_trips
    for n in range(40, 45):
        assert_same(jitted(rows(n, np.float32)), function(rows(n, np.float32)))
    assert (jitted.traces, unfused.traffic.round_trips) == (before[0], before[1] + 5)


def _caught(x):
    try:
        return x * (1 / (x.shape[0] - 12))
    except ZeroDivisionError:
        return x


FIXING = {
    "len": lambda x: x / (len(x) + 1),
    "range": lambda x: sum(x[at] * at for at in range(x.shape[0])) + x,
    "sqrt": lambda x: x * math.sqrt(x.shape[0]) * np.sqrt(x.shape[0]),
    "NumPy's arrays": lambda x: x + np.arange(x.shape[0])[:, None] + W[: x.shape[0]].sum(),
    "text": lambda x: (x, f"{x.shape}", str(x.shape[0] / 4), repr(x.size)),
    "key": lambda x: x * {9: 2.0, 12: 3.0}.get(x.shape[0], 1.0),
    "floats": lambda x: (x[: math.ceil(x.shape[0] / 3)], int(x.shape[0] * 0.7), x.size / 8 > 5),
    "bits": lambda x: x * (x.shape[0] & 3) + x.shape[0].bit_length() + 2 ** x.shape[0],
    "a Spec": lambda x: opyard.Spec.of(x) == opyard.Spec((9, 4), "float64"),
    "only real ints": lambda x: (x, json.dumps(x.shape)),
    "caught error": _caught,
}


@pytest.mark.filterwarnings("ignore:.*traced again")
@pytest.mark.parametrize("name", FIXING)
def test_whatever_python_does_with_a_length_stays_right(unfused, assert_same, name):
    jitted = unfused.jit(FIXING[name])
    for n in LENGTHS:
        assert_same(jitted(rows(n)), FIXING[name](rows(n)))


def test_the_warning_names_the_line_that_fixes_a_length(unfused):
    jitted = unfused.jit(lambda x: x / len(str(len(x))))
    with pytest.warns(UserWarning, match=r"'x' changed\. .*test_lengths.py:\d+ needs the value"):
        for n in range(2, 12):
            jitted(rows(n))


def test_lengths_that_happen_to_be_equal_may_later_differ(unfused, assert_same):
    def function(a, b):
        return a @ b.T, a.shape == b.shape, a.shape[0] * 100 + b.shape[0]

    jitted = Counted(unfused, function)
    for m, n in ((3, 3), (5, 5), (6, 6), (6, 7), (9, 4), (8, 8), (2, 11)):
        assert_same(jitted(rows(m), rows(n)), function(rows(m), rows(n)))
    assert jitted.traces == 3


def test_a_bad_length_gets_the_error_that_a_first_call_would(unfused):
    jitted = Counted(unfused, lambda x: x.reshape(3, -1).shape)
    assert [jitted(rows(n)) for n in (3, 6, 9)] == [(3, 4), (3, 8), (3, 12)]
    with pytest.raises(ValueError, match=r"test_lengths.py:\d+: .*size 28"):
        jitted(rows(7))
    traces = jitted.traces
    assert (jitted(rows(12)), jitted.traces) == ((3, 16), traces)


def test_a_length_that_outlives_its_trace_keeps_its_value(unfused, assert_same):
    leak = queue.SimpleQueue()
    jitted = Counted(unfused, lambda x: leak.put([x.shape[0], x.shape[0] / 2]) or x * 2)
    for n in (3, 5, 8):
        jitted(rows(n))
    kept = [*leak.get(), *leak.get()]
    length, half = kept[2:]
    assert (kept, f"{kept}", length + 1, half * 2) == ([3, 1.5, 5, 2.5], "[3, 1.5, 5, 2.5]", 6, 5)
    assert_same(unfused.ops.multiply(rows(2, "f"), length), rows(2, "f") * 5)
    assert unfused.infer("exp", opyard.Spec((length,), "float32")).shape == (5,)
    other = unfused.jit(lambda x, n: (x[:length] * half + n, x.shape[0] - length))
    for n in (6, 7, 9):
        assert_same(other(rows(n), length), (rows(n)[:5] * 2.5 + 5, n - 5))
    assert_same(jitted(rows(20)), rows(20) * 2)
    assert jitted.traces == 2


def test_a_function_may_ask_about_its_traced_arrays(unfused):
    jitted = Counted(unfused, lambda x: unfused.infer("concat", [x, x]).shape)
    assert ([jitted(rows(n)) for n in (3, 4, 5)], jitted.traces) == ([(6, 4), (8, 4), (10, 4)], 3)


def test_tasks_may_trace_at_once(server, assert_same):
    def function(x, n):
        return opyard.scan(lambda total, row: (total + row / x.shape[0], None), 0, x[:n])[0]

    async def main():
        async with opyard.AsyncClient(server.url) as yard:
            jitted = yard.using(fuse=False).jit(function)
            return await asyncio.gather(*(jitted(rows(n), n - 1) for n in range(3, 9)))

    assert_same(asyncio.run(main()), [function(rows(n), n - 1) for n in range(3, 9)])


def test_another_thread_may_read_a_length(unfused):
    def function(x):
        found = []
        thread = threading.Thread(target=lambda: found.append(x.shape[0] > 6))
        thread.start()
        thread.join()
        return found[0]

    jitted = unfused.jit(function)
    assert [jitted(rows(n)) for n in (3, 4, 9, 5)] == [False, False, True, False]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x * n + 2.0**-n,
        lambda x, n: (x[:n], x[n:], x[n : n + 3], n * n),
        lambda x, n: written(written(x, np.s_[: n + 1], n), n, -1.0),
        lambda x, n: (x.astype(np.int8) < n * 50, x.astype(np.int32) + n),
        lambda x, n: opyard.while_loop(lambda s: s[0] < n, lambda s: (s[0] + 1, s[1] * 2), (0, x))[
            1
        ],
    ],
)
def test_new_ints_cost_a_few_traces(unfused, assert_same, function):
    jitted, x = Counted(unfused, function), rows(24, np.float32)
    for n in (3, 4, 0, 1, -1, -2, -7, 23, 21, 22, 2):
        assert_same(jitted(x, n), function(x, n))
    traces = jitted.traces
    for n in (*range(5, 20), -9):
        assert_same(jitted(x, n), function(x, n))
    assert jitted.traces == traces


@pytest.mark.filterwarnings("ignore:.*traced again")
def test_an_int_may_be_an_axis_or_too_large_for_the_server(unfused, assert_same):
    def function(x, axis, n):
        return x.sum(axis=axis), np.stack([x, x], axis), x * float(n * n), n * n, x[: n * n]

    jitted, x = unfused.jit(function), rows(5)
    for axis, n in ((0, 1), (1, 2), (-1, 2**31), (0, 3), (-2, 2**31 + 1)):
        assert_same(jitted(x, axis, n), function(x, axis, n))
    huge = unfused.jit(lambda x, n: (x * (n * n % 7), n * n))
    for n in (3, 4, 2**40, 2**70, 5):
        assert_same(huge(x, n), (x * (n * n % 7), n * n))


def test_a_small_power_is_as_cheap_and_as_exact_as_a_constant_one(unfused):
    jitted, x = Counted(unfused, lambda x, k: x**k), rows(24, np.float32)
    for k in (7, 8, 2, 3):
        np.testing.assert_array_equal(jitted(x, k), unfused.jit(lambda x, k=k: x**k)(x))
        assert ("pow" in [step.op for step in jitted.jitted.explain(x, k).steps]) == (k > 4)
    traces = jitted.traces
    jitted(x, 9)
    assert jitted.traces == traces


def test_a_bound_of_clip_may_leave_the_dtype(unfused, assert_same):
    jitted, x = unfused.jit(lambda x, k: np.clip(x, -k, k)), np.array([-128, 3, 127], np.int8)
    for k in (1, 2, 128, 300, 5):
        assert_same(jitted(x, k), np.clip(x, -k, k))


@pytest.mark.cpu
def test_a_cache_that_grows_needs_no_new_trace_upload_or_plan(yard, rest):
    cache, expected = yard.put(np.zeros((2, 40, 4))), np.zeros((2, 40, 4))

    def step(cache, k, n):
        cache[:, n] = k
        return (cache[:, : n + 1] @ k[..., None]).sum(axis=1)

    jitted = Counted(yard, step, out="numpy")
    for n in range(39):
        if n == 8:
            before = jitted.traces, rest.get("/v1/server").json()["cached_plans"]
            trips = yard.traffic.round_trips
        k = rows(n + 2)[:2]
        np.testing.assert_allclose(jitted(cache, k, n), step(expected, k, n))
    assert yard.traffic.round_trips == trips + 31
    assert (jitted.traces, rest.get("/v1/server").json()["cached_plans"]) == before
    np.testing.assert_array_equal(cache, expected)


def test_the_plan_is_symbolic_from_the_second_length(unfused):
    jitted = unfused.jit(lambda x: x[:6].sum() / x.shape[0])
    assert jitted.explain(rows(7)).guards == ["x0 is float64[7,4]"]
    assert any("n0 >= 6" in guard for guard in jitted.explain(rows(9)).guards)


def test_micro_batches_see_the_length_of_the_whole_batch(unfused, assert_same):
    jitted = unfused.jit(lambda x, n: x.sum(axis=0) / x.shape[0] * n, micro_batches=2, batch_args=0)
    for n in (4, 7, 10):
        assert_same(jitted(rows(n), n), rows(n).sum(axis=0))


@pytest.mark.filterwarnings("ignore:.*traced again")
@pytest.mark.parametrize(
    "view", [lambda y: y[:, :5].reshape(-1), lambda y: y.T.reshape(4, -1), lambda y: y[1:].ravel()]
)
def test_a_write_reaches_the_base_only_at_the_lengths_where_numpy_has_a_view(
    unfused, assert_same, view
):
    def function(x):
        y = x.copy()
        view(y)[0] = 100
        return y

    jitted = unfused.jit(function)
    for n in (7, 6, 5, 4, 8, 3):
        assert_same(jitted(x := rows(n).T.copy()), function(x))
        assert_same(jitted(rows(n)), function(rows(n)))


def test_the_traces_of_a_function_are_bounded(unfused):
    jitted = Counted(unfused, lambda n: len("." * n))
    with pytest.warns(UserWarning, match="traced again"):
        assert [jitted(n) for n in range(300)] == list(range(300))
    assert (jitted(299), jitted(200), jitted.traces) == (299, 200, 300)
    assert (jitted(5), jitted.traces) == (5, 301)


BOUNDS = [
    lambda x, n: x[:n],
    lambda x, n: x[n : n + 3].sum(axis=0) * x[n : n + 3].shape[1],
    lambda x, n: x[n:, ::-1][:, [0, 2]].T,
    lambda x, n: x[-n::2, [3, 1]],
    lambda x, n: x[:n].reshape(-1)[: x[:n].shape[0]],
    lambda x, n: written(x, np.s_[: n + 1], x[0]),
    lambda x, n: written(x, np.s_[n:, [1, 2]], 7),
    lambda x, n: written(x, np.s_[:, n % 4], x[:, 0]),
    lambda x, n: (np.split(y := x.copy(), [1, n])[1].fill(3), np.roll(y, n, axis=0))[1],
]


@pytest.mark.parametrize("function", BOUNDS)
def test_a_slice_takes_bounds_from_data(run, assert_same, function):
    x = rows(6)
    for n in map(np.array, (2, 0, 5, -2, 9)):
        assert_same(run(function, x, n), function(x, n))


def test_a_view_keeps_the_bounds_that_it_was_taken_with(run, assert_same):
    def function(x, n):
        y, n = x.copy(), n.copy()
        head = y[:n]
        n += 2
        y *= 2
        head[1:] += 1
        head.reshape(-1)[0] = 5
        return y, head

    assert_same(run(function, rows(6), np.array(3)), function(rows(6), np.array(3)))


def test_a_captured_bound_is_read_in_each_call(unfused, assert_same):
    n = unfused.put(np.array(1))

    @unfused.jit
    def more(x):
        n[...] += 1
        return x[:n]

    assert_same([more(rows(6)) for _ in range(3)], [rows(6)[:count] for count in (2, 3, 4)])


def test_a_loops_index_is_a_bound(unfused, assert_same):
    def function(x):
        def step(state, _):
            at, y = state
            y[at : at + 2] += x[: at + 1].mean(axis=0)
            return (at + 1, y), x[at : at + 2]

        (_, y), windows = opyard.scan(step, (0, np.zeros_like(x)), length=x.shape[0] - 1)
        return y, windows

    jitted = unfused.jit(function)
    for n in (5, 8, 6):
        assert_same(jitted(rows(n)), function(rows(n)))


def test_the_body_of_an_op_reads_lengths_and_slices_by_them(unfused, assert_same):
    def body(x, n):
        return x[:n].sum(axis=0) / x.shape[0], x.reshape(x.shape[-1], -1)[: x.shape[-1] // 2]

    op = unfused.register_op("lengths.head", body=body)
    for count, n in ((5, 2), (8, 3), (3, 9)):
        assert_same(op(rows(count, "f"), np.array(n)), body(rows(count, "f"), n))


_STEPS = [
    lambda x, k: x[k % 5 :],
    lambda x, k: x[: x.shape[0] * 2 // 3 + k % 2],
    lambda x, k: np.concatenate([x, x[::2]]),
    lambda x, k: x + x.shape[0] % 3 - k,
    lambda x, k: x[::-1] if x.shape[0] % 2 or k > x.shape[0] else x * 2,
    lambda x, k: x[-min(x.shape[0], 4) :] / max(x.size / 3, 1),
    lambda x, k: x.reshape(-1)[: x.size // 8 * 4].reshape(x.size // 8, 4),
]


@pytest.mark.filterwarnings("ignore:.*traced again")
@settings(max_examples=15)
@given(
    st.lists(st.sampled_from(_STEPS), min_size=2, max_size=4),
    st.lists(st.tuples(st.integers(0, 14), st.integers(-3, 9)), min_size=6, max_size=8),
)
def test_random_functions_agree_with_numpy_at_any_lengths(unfused, assert_same, steps, calls):
    def function(x, k):
        for step in steps:
            x = step(x, k)
        return x, x.shape

    jitted = unfused.jit(function)
    for n, k in calls:
        assert_same(jitted(rows(n), k), function(rows(n), k))


def _question(rest, args, symbols, *nodes):
    inputs = [{"name": f"x{at}", "op": "input"} for at in range(len(args))]
    body = {"graph": {"nodes": [*inputs, *nodes]}, "args": args, "symbols": symbols}
    return rest.post("/v1/infer", json=body)


def test_infer_takes_symbols_and_gives_expressions_and_guards(rest):
    args = [{"dtype": "float32", "shape": [["*", 2, "n"], None]}, {"length": ["+", "k", 1]}]
    key = [[{"ref": "x1/out"}, None, None]]
    node = {"name": "y", "op": "slice", "args": [{"ref": "x0/out"}, key]}
    reply = _question(rest, args, {"n": 10, "k": 3}, node).json()
    assert reply["nodes"]["y"][0]["shape"] == [["+", ["*", 2, "n"], ["*", -1, "k"], -1], None]
    assert [each["min"] for each in reply["guards"] if each["length"] == "k"] == [-1]


@pytest.mark.parametrize(
    ("length", "message"),
    [
        ("m", "not a length"),
        (["**", 2, 2], "not a length"),
        (["+", 1], "not a length"),
        (1.5, "not a length"),
        (True, "not a length"),
        (["//", 4, ["+", "n", -3]], "divides by zero"),
        (["*", -1, "n"], "negative length"),
        (["*", *["n"] * 100], "too large"),
        (["+", *["n"] * 200], "at most 128 items"),
    ],
)
def test_infer_refuses_a_malformed_length(rest, length, message):
    reply = _question(rest, [{"dtype": "int8", "shape": [length]}], {"n": 3})
    assert reply.status_code in (413, 422)
    assert message in reply.json()["detail"]
