"""What goes wrong in a traced function says where, and what to do."""

import heapq
import inspect
import itertools
import queue
import time

import numpy as np
import pytest
import scipy.linalg

import opyard

X = np.arange(6, dtype=np.float32).reshape(2, 3)
IDS = np.array([1, 5])
BYTES = bytearray()
COUNTER = itertools.count()


def bad_shapes(x, ids):
    y = np.exp(x)
    z = y @ y  # here
    return z + 1


def bad_shapes_then_a_question(x, ids):
    z = np.concatenate([x, x.T])  # here
    return (z + 1).reshape(z.shape[0], -1)


def bad_dtype_in_a_method(x, ids):
    y = x + 1
    z = y.take(y)  # here
    return z + 1


def bad_index_at_run_time(x, ids):
    y = x * 2
    z = y[ids]  # here
    return np.exp(z) + 1


def bad_index_at_run_time_after_a_good_one(x, ids):
    y = x[ids % 2]
    z = x[ids]  # here
    return y + z


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize(
    ("function", "error"),
    [
        (bad_shapes, ValueError),
        (bad_shapes_then_a_question, ValueError),
        (bad_dtype_in_a_method, IndexError),
        (bad_index_at_run_time, IndexError),
        (bad_index_at_run_time_after_a_good_one, IndexError),
    ],
)
def test_an_error_names_the_users_line(yard, function, error, fuse):
    lines, first = inspect.getsourcelines(function)
    line = first + next(at for at, text in enumerate(lines) if "# here" in text)
    jitted = yard.using(fuse=fuse).jit(function)
    for _ in range(2):
        with pytest.raises(error) as raised:
            jitted(X, IDS)
        assert str(raised.value).startswith(f"{__file__}:{line}: ")


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (lambda x, ids: f"{x.sum():.2f}", "Return the value"),
        (lambda x, ids: x.numpy(), "Return it"),
        (lambda x, ids: x[: x[0, 0]], "pass an int"),
        (lambda x, ids: range(ids[0]), "np.arange"),
        (lambda x, ids: {1: x}[ids[0]], "Use an array"),
        (lambda x, ids: heapq.nsmallest(2, x[0]), "np.sort"),
        (lambda x, ids: scipy.linalg.toeplitz(x[0]), "outside the function"),
        (lambda x, ids: x + time.time(), "pass its result"),
        (lambda x, ids: x + next(COUNTER), "pass them as arguments"),
        (lambda x, ids: BYTES.append(1), "Use a list"),
        (lambda x, ids: {x.shape}, "cannot return a set"),
    ],
)
def test_what_needs_data_says_what_to_do(unfused, function, advice):
    with pytest.raises(opyard.InvalidCall, match=advice):
        unfused.jit(function)(X, IDS)
    assert unfused.ops.add(1, 2) == 3, "the failed trace is still recording"


def test_a_traced_array_prints_its_spec(unfused):
    assert unfused.jit(lambda x: repr(x.T))(X) == "Array(float32[3,2], traced)"


def test_an_argument_that_cannot_be_sent_is_named(unfused):
    with pytest.raises(TypeError, match=r"options\['act'\] is a set"):
        unfused.jit(lambda x, options: x)(X, {"act": {"tanh"}})
    with pytest.raises(TypeError, match="has no data"):
        unfused.jit(np.exp)(opyard.Spec((2,), "float32"))


def test_a_traced_array_cannot_be_used_after_its_trace(unfused):
    leaked = queue.SimpleQueue()
    unfused.jit(lambda x: leaked.put(x) or x)(X)
    array = leaked.get()
    for use in (np.exp, unfused.ops.exp, unfused.jit(np.exp), unfused.put(X).__add__):
        with pytest.raises(opyard.InvalidCall, match="outside that trace"):
            use(array)


def test_options_cannot_change_inside_a_trace(yard):
    with pytest.raises(opyard.InvalidCall, match="whole function"):
        yard.jit(lambda x: yard.using(kernel="numpy").ops.exp(x))(X)


def test_an_unknown_out_is_refused(yard):
    with pytest.raises(opyard.InvalidCall, match="'host'"):
        yard.jit(np.exp, out="host")
