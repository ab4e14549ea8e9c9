"""Writes to resident arrays inside `jit`, and by graphs that come over REST."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opyard
from support.traces import Traces

X = np.arange(6.0).reshape(2, 3)


def test_a_step_updates_its_arguments_and_what_it_captures_in_one_round_trip(any_yard):
    w, count = any_yard.put(X), any_yard.put(np.int64(0))

    @any_yard.jit(out="numpy")
    def step(w, rate):
        nonlocal count
        before = w.sum()
        w -= rate * w
        count += 1
        return before, w.sum()

    assert step(w, 0.5) == (15, 7.5)
    trips = any_yard.traffic.round_trips
    assert step(w, 0.5) == (7.5, 3.75)
    assert any_yard.traffic.round_trips == trips + 1
    np.testing.assert_array_equal(w, X / 4)
    assert int(count) == 2


def test_functions_that_captured_an_array_or_its_view_see_later_writes(unfused):
    w = unfused.put(np.ones((40, 40), np.float32))
    view, x = w.T[1:], np.ones((1, 40), np.float32)
    read = unfused.jit(lambda x: ((x @ w).max(), view.max()))
    assert read(x) == (40, 1)
    w *= 2
    assert read(x) == (80, 2)


def test_a_packed_copy_of_a_weight_does_not_outlive_a_write(yard):
    w, x = yard.put(np.ones((256, 256), np.float32)), np.ones((64, 256), np.float32)
    assert float((x @ w).max()) == 256
    w[...] = 2
    assert float((x @ w).max()) == 512


def shift(a, b):
    a += 1
    total = b.sum()
    b *= 2
    return total


@pytest.mark.parametrize(
    "views",
    [
        lambda x: (x, x),
        lambda x: (x[0], x[1]),
        lambda x: (x.T, x[:, 1:]),
        lambda x: (x[1], x.copy()),
    ],
    ids=["same", "apart", "overlapping", "one-view"],
)
def test_arguments_that_share_memory_behave_as_in_numpy(unfused, views):
    function = unfused.jit(shift)
    function(*map(unfused.put, views(X)))  # a trace for arguments that share nothing comes first
    x, expected = unfused.put(X), X.copy()
    for _ in range(2):
        assert float(function(*views(x))) == shift(*views(expected))
        np.testing.assert_array_equal(x, expected)


def test_views_of_other_arrays_reuse_a_trace_which_keeps_none_alive(unfused, rest):
    traces = Traces()
    function = unfused.jit(lambda a, b: traces.note() or shift(a, b))
    for _ in range(3):
        x, expected = unfused.put(X), X.copy()
        assert float(function(x[1], x[:, 0])) == shift(expected[1], expected[:, 0])
        np.testing.assert_array_equal(x, expected)
        id = x.id
        del x
        unfused.ops.add(X, 1)  # which carries the frees
        assert rest.get(f"/v1/tensors/{id}").status_code != 200
    assert len(traces) == 2


def test_a_reshape_that_copies_does_not_keep_its_source_alive(unfused, rest):
    for flattened in (lambda x: x.T.reshape(-1), lambda x: x[0, ::2].ravel()):
        x = unfused.put(X)
        id, flat = x.id, flattened(x)
        del x
        np.testing.assert_array_equal(flat + 1, flattened(X) + 1)
        assert rest.get(f"/v1/tensors/{id}").status_code != 200


def read_only_views(z):
    views = [z.real, z.imag, z.diagonal(1), np.einsum("ij->ji", z), z.imag.T.diagonal()]
    z *= 1 + 2j
    return [each * 1 for each in views]


def masked_updates(x):
    x[x > 3] *= 2
    picked = x[x > 0]
    x += 1
    picked -= 3
    return [picked]


@pytest.mark.parametrize("function", [read_only_views, masked_updates])
def test_what_was_taken_before_a_write_is_as_in_numpy(unfused, function):
    given = X * 1j if function is read_only_views else X
    for run in (function, unfused.jit(function)):
        x, expected = unfused.put(given), given.copy()
        for ours, theirs in zip(run(x), function(expected), strict=True):
            np.testing.assert_array_equal(ours, theirs)
        np.testing.assert_array_equal(x, expected)


def test_a_diagonal_that_is_an_argument_sees_a_write_to_another(unfused):
    x = unfused.put(X)
    assert float(unfused.jit(lambda a, b: a.fill(2) or b.sum())(x, x.diagonal())) == 4


def test_a_view_stays_where_it_is_when_its_index_is_written_to(unfused):
    def rows_before(x, at):
        view, copy = x[at.sum()], x[at]
        at += 1
        x += 10
        return view, copy

    x, at = unfused.put(X), unfused.put(np.array(0))
    rest_of_rows = x[at:]
    found = [each.numpy() for each in unfused.jit(rows_before)(x, at)]
    np.testing.assert_array_equal(found, rows_before(X.copy(), np.array(0)))
    np.testing.assert_array_equal(rest_of_rows, X + 10)


def test_threads_that_write_to_different_elements_lose_nothing(unfused):
    x = unfused.put(np.zeros((4, 2)))

    @unfused.jit
    def in_one_call():
        x[0] += 1

    def count(row):
        for _ in range(10):
            if row:
                x[row] += 1
            else:
                in_one_call()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(count, range(4)))
    assert x.tolist() == [[10, 10]] * 4


@pytest.mark.parametrize("reads_first", [True, False])
def test_a_function_cannot_read_into_python_what_it_writes_to(unfused, reads_first):
    count = unfused.put(np.array(1))

    def step(x):
        before = count.numpy() if reads_first else 0
        count[...] += 1
        return x * (before or count.numpy())

    with pytest.raises(TypeError, match="both writes to a resident array and downloads it"):
        unfused.jit(step)(X)
    assert int(count) == 1


def test_a_function_that_wrote_to_a_freed_array_traces_again(unfused):
    state = {"w": unfused.put(X)}
    step = unfused.jit(lambda: state["w"].fill(7))
    step()
    state["w"].free()
    state["w"] = unfused.put(X)
    step()
    assert state["w"].tolist() == [[7] * 3] * 2


def test_specs_stand_for_arrays_that_are_written_to(unfused):
    function, spec = unfused.jit(shift), opyard.Spec.of(X)
    plans = function.explain(spec, spec), function.explain(unfused.put(X), unfused.put(X))
    assert [step.op for step in plans[0].steps] == [step.op for step in plans[1].steps]


def test_an_argument_that_is_also_captured_is_one_array(unfused):
    x, expected = unfused.put(X), X.copy()
    assert float(unfused.jit(lambda a: shift(a, x))(x)) == shift(expected, expected)
    np.testing.assert_array_equal(x, expected)


def test_two_arrays_can_swap(unfused):
    @unfused.jit
    def swap(a, b):
        a[...], b[...] = b.copy(), a.copy()

    a, b = unfused.put(X), unfused.put(-X)
    assert swap(a, b) is None
    np.testing.assert_array_equal([a, b], [-X, X])


def test_a_failed_call_leaves_every_array_as_it_was(yard):
    @yard.jit
    def step(a, b, index):
        a += 1
        b += a[index]

    a, b = yard.put(X), yard.put(X)
    with pytest.raises(IndexError):
        step(a, b, np.array([0, 2]))
    np.testing.assert_array_equal([a, b], [X, X])


def test_calls_that_write_take_turns_and_readers_see_whole_calls(unfused):
    a, b = unfused.put(np.zeros(3)), unfused.put(np.zeros(3))

    @unfused.jit
    def write():
        a[...] += 1
        b[...] -= 1

    read = unfused.jit(lambda: (a + b).any())
    with ThreadPoolExecutor(8) as threads:
        found = list(threads.map(lambda call: call(), [write, read] * 100))
    assert not any(found)
    assert a.numpy().tolist() == [100] * 3


def test_a_result_with_no_axes_is_a_scalar_and_an_array_that_was_put_is_not(yard):
    total = kept = yard.put(X).sum()
    counter = alias = yard.put(np.array(1))
    total += 1
    counter += 1
    assert (float(total), float(kept), int(alias)) == (16, 15, 2)


@pytest.mark.parametrize("copied", [copy.deepcopy, np.copy, lambda x: x.astype(np.float32)])
def test_the_copy_of_an_array_with_no_axes_takes_writes(unfused, copied):
    bias = alias = copied(unfused.put(np.array(1.0)))
    alias -= 3
    assert float(bias) == -2


def test_the_body_of_an_op_cannot_write(yard, rest):
    w = yard.put(X)
    with pytest.raises(opyard.InvalidCall, match="cannot write to an array that it captures"):
        yard.register_op("variables.body", lambda x: w.__setitem__(..., x) or x)
    nodes = [node("x", "input"), node("a", "assign", "x", "x"), node("y", "output", "a")]
    refusal = rest.put("/v1/ops/variables.body", json={"body": {"nodes": nodes}})
    assert "cannot write to an array, as assign does" in refusal.json()["detail"]


def node(name, op, *args):
    return {"name": name, "op": op, "args": [{"ref": f"{each}/out"} for each in args]}


def test_a_graphs_write_is_ordered_against_its_readers_and_made_once(yard, rest):
    nodes = [
        node("w", "input"),
        node("doubled", "add", "w", "w"),
        node("before", "sum", "w"),
        node("write", "assign", "w", "doubled"),
        node("after", "sum", "w"),
        *(node(f"{name}.result", "output", name) for name in ("before", "after")),
    ]
    path = f"/v1/graphs/{rest.post('/v1/graphs', json={'nodes': nodes}).json()['id']}/run"
    w = yard.put(X)
    for _ in range(2):
        reply = rest.post(path, json={"args": [{"id": w.id}], "request_id": "variables"}).json()
        assert [each["data"] for each in reply["outputs"]] == [[15], [30]]
    np.testing.assert_array_equal(w, 2 * X)

    yard.put(X, name="variables.named")
    for given in ([1.0, 2.0], {"id": "variables.named"}):
        refusal = rest.post(path, json={"args": [given]}).json()
        assert refusal["detail"] == "Only a resident array with no name can be written to."
