"""What differs from path to path, or from call to call, is not fixed when it is traced."""

import types

import numpy as np
import pytest

from frontend.test_programs import assert_like

X = np.array([1.0, -2.0, 3.0])


def test_a_store_of_the_value_that_is_already_there_is_made_again(unfused):
    state = types.SimpleNamespace(count=0, best=0)

    @unfused.jit
    def reset(x):
        state.count = 0
        if x[0] > 0:
            state.best = 0

    reset(X)
    for x, best in ((X, 0), (-X, 7)):
        state.count = state.best = 7
        reset(x)
        assert (state.count, state.best) == (0, best)


def test_is_follows_each_calls_own_arrays(unfused):
    captured, other = X.copy(), X.copy()
    jitted = unfused.jit(lambda a, b: (a is b, a is captured))
    calls = [(X, other), (X, X), (captured, X), (X, other)]
    assert [jitted(*each) for each in calls] == [(a is b, a is captured) for a, b in calls]


@pytest.mark.parametrize("is_resident", [False, True])
def test_what_is_stored_still_shares_memory_with_the_callers_array(unfused, is_resident):
    state = types.SimpleNamespace(picked=X, row=None, tail=None)

    @unfused.jit
    def pick(m, at):
        if m[0, 0] > 0:
            state.picked = m.T[1]
        state.row, state.tail = m[at], m[1:, ::-1]

    m = np.arange(6.0).reshape(2, 3)
    m = unfused.put(m) if is_resident else m
    pick(m, np.int64(1))
    assert state.picked is X
    m[0, 0] = 1
    pick(m, np.int64(0))
    m[...] = 9
    assert [np.asarray(each).min() for each in vars(state).values()] == [9, 9, 9]


def test_a_python_number_that_starts_a_loop_widens_no_array(unfused):
    def function(x, rates, steps):
        scale = 0.5
        for at in range(steps):
            x = x * (scale + 1)
            scale = rates[at]
        return x

    jitted = unfused.jit(function)
    for steps in np.arange(3):
        assert_like(
            jitted(X.astype(np.float32), X, steps), function(X.astype(np.float32), X, steps)
        )


def test_a_list_of_numbers_whose_kinds_depend_on_data_is_an_array(unfused):
    def function(x, n):
        rolled = [max(0.0, x[at % 3]) for at in range(n)]
        return (
            np.array([max(0, each) for each in x]),
            np.sum([min(x[0], 1.0), 2.0]),
            np.array(rolled),
        )

    jitted = unfused.jit(function)
    for x in (X, -abs(X)):
        assert_like(jitted(x, 40), function(x, 40))


def test_such_numbers_bound_a_range_and_add_up(unfused):
    def function(k):
        total = 0
        for at in range(max(0, k[0]), min(k[1], 20)):
            total += at
        return int(total), int(sum([max(0, k[0]), 1]))

    jitted = unfused.jit(function)
    for k in np.array([[-3, 5], [2, 30]]):
        assert jitted(k) == function(k)


def test_a_loop_that_appends_runs_inside_another(unfused):
    def function(x, n):
        total = 0.0
        for step in range(n):
            seen, at = [x[0]], 0
            while at < step:
                seen.append(x[at % 3] + total)
                at += 1
            total += np.array(seen).sum()
        return total

    assert_like(unfused.jit(function)(X, np.int64(4)), function(X, 4))
