"""Calls with loops and branches merge if every call takes the same steps."""

import numpy as np
import pytest

import opyard
from support.loops import (
    MIXING,
    ROWS_APART,
    SUMMING,
    W,
    assert_close,
    random_loops,
    recurrent,
    sequences,
    until_small,
)


def check_together(queue, function, rows, size):
    xs = [sequences(rows, seed=seed) for seed in range(2)]
    values, sizes = queue.together(queue.yard.using(fuse=False).jit(function), zip(xs))
    assert sizes == [size] * 2
    assert_close(values, list(map(function, xs)))


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("name", ROWS_APART)
def test_a_loop_whose_rows_stay_apart_merges(queue, name, rows):
    check_together(queue, ROWS_APART[name], rows, 2)


@pytest.mark.parametrize("name", MIXING | SUMMING)
def test_a_loop_that_mixes_rows_never_merges(queue, name):
    check_together(queue, (MIXING | SUMMING)[name], 1, 1)


def test_explain_says_why_a_loop_does_not_merge(queue):
    def growing(x):
        return opyard.scan(lambda y, n: (y + x[:, :n].sum(axis=1), None), x[:, 0], np.arange(3))[0]

    for function, why in (
        (until_small, "while_loop(float64[1,3,4]), has a condition that depends on the batch's"),
        (MIXING["a flag"], "sum(float64[1,3,4]), does not keep the rows apart"),
        (MIXING["a step"], "sum(float64[1,3,4]), does not keep the rows apart"),
        (growing, "has shapes that depend on its own data"),
    ):
        verdict = queue.yard.jit(function).explain(sequences(1)).batching
        assert verdict.max_size == 1
        assert why in verdict.note


def test_only_calls_that_agree_in_a_loops_weights_and_count_merge(queue):
    def function(w, x, steps):
        def step(state):
            return state[0] + 1, state[1] + recurrent(state[1], w)[0][:, None]

        return opyard.while_loop(lambda state: state[0] < steps, step, (0, x))[1]

    others = [(W, 1), (W, 1), (W, 2), (W, 2), (-W, 2)]
    calls = [(w, sequences(1, seed=at), np.int64(n)) for at, (w, n) in enumerate(others)]
    values, sizes = queue.together(queue.yard.using(fuse=False).jit(function), calls)
    assert sizes == [2, 2, 2, 2, 1]
    assert_close(values, [function(*args) for args in calls])


def test_merged_random_loops_give_each_call_its_own_result(queue):
    merged = 0
    for seed in range(16):
        function, x = random_loops(seed), sequences(1 + seed % 3)
        if queue.yard.using(fuse=False).jit(function).explain(x).batching.max_size > 1:
            check_together(queue, function, len(x), 2)
            merged += 1
    assert 4 <= merged < 16
