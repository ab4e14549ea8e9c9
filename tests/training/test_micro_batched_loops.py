"""Loops and branches run for each micro-batch, and sums that they carry are added up after."""

import contextlib

import numpy as np
import pytest
from numpy.testing import assert_allclose

import opyard
from opyard import Spec
from support.loops import (
    MIXING,
    ROWS_APART,
    SUMMING,
    W,
    assert_close,
    by_step,
    random_loops,
    recurrent,
    sequences,
)

X = sequences(7)


def cut(yard, function, pieces=3):
    return yard.jit(function, micro_batches=pieces, batch_args=0, out="numpy")


@pytest.mark.parametrize("name", ROWS_APART | SUMMING)
def test_a_loop_in_pieces_gives_what_numpy_does(unfused, name):
    function = (ROWS_APART | SUMMING)[name]
    assert_close(cut(unfused, function, 4)(X), function(X))
    loops = [x for x in cut(unfused, function, 4).explain(X).steps if x.op == "while_loop"]
    assert sum(step.depth == 0 for step in loops) == 4  # and none for the whole batch


@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("a condition", r"while_loop\(.* has a condition that depends on the batch's rows"),
        ("a flag", r"cond\(.* has a flag that depends on the batch's rows|sum\(.* mixes"),
        ("a step", r"subtract\(.* mixes the batch's rows"),
        ("a step for each row", r"take\(.* mixes the batch's rows"),
    ],
)
def test_a_loop_that_mixes_rows_is_refused_with_its_line(unfused, name, why):
    with pytest.raises(opyard.Rejected, match=rf"loops\.py:\d+: .*({why})"):
        cut(unfused, MIXING[name])(X)


def loss(x, w):
    def step(state, row):
        hidden = np.tanh(row + state[0] @ w)
        return (hidden, state[1] + (hidden**2).mean()), None

    return opyard.scan(step, (np.zeros_like(x[:, 0]), 0.0), by_step(x))[0][1]


def training(x, w):
    return opyard.value_and_grad(lambda w: loss(x, w))(w)


def test_a_recurrent_network_has_the_gradient_of_its_whole_batch(unfused):
    value, gradient = cut(unfused, training)(X, W)
    nudges = 1e-6 * np.eye(16).reshape(16, 4, 4)
    slopes = [(loss(X, W + each) - loss(X, W - each)) / 2e-6 for each in nudges]
    assert_close(value, loss(X, W))
    assert_allclose(gradient.ravel(), slopes, atol=1e-8)


@pytest.mark.heavy
def test_so_does_a_fused_one_in_float32(yard):
    found = cut(yard, training)(X.astype(np.float32), W.astype(np.float32))
    for ours, exact in zip(found, yard.using(fuse=False).jit(training)(X, W), strict=True):
        assert_allclose(ours, np.float32(exact), atol=1e-5, strict=True)


def test_a_recurrent_networks_memory_falls_with_the_number_of_pieces(unfused):
    args = Spec((800, 100, 4), "float32"), Spec((4, 4), "float32")
    whole = unfused.jit(training).explain(*args).peak_bytes
    assert cut(unfused, training, 8).explain(*args).peak_bytes < 1.2 * whole / 8


def test_only_the_count_of_rows_is_fixed(unfused):
    function = cut(unfused, recurrent)
    for steps in (2, 5, 6):
        assert_close(function(x := sequences(7, steps)), recurrent(x))
    guards = function.explain(x).guards
    assert any("float64[7,n0,4]" in each for each in guards), guards
    assert not any("==" in each for each in guards), guards


def test_a_sum_that_a_loop_carries_is_not_rounded_before_the_whole(unfused):
    def total(x):
        return opyard.scan(lambda total, row: (total + row.sum(), None), np.float32(0), x.T)[0]

    assert cut(unfused, total, 2)(np.float32([[1e8, 1], [-1e8, 0]])) == 1


def test_a_loop_draws_the_numbers_that_the_whole_batch_gets(unfused):
    def noisy(x):
        def step(y, _):
            return y + unfused.ops.random_uniform(1, y.shape), None

        return opyard.scan(step, recurrent(x)[0], length=2)[0]

    assert_close(cut(unfused, noisy)(X), unfused.jit(noisy)(X))


def test_random_loops_give_what_numpy_does_or_are_refused(unfused):
    count = 0
    for seed in range(24):
        with contextlib.suppress(opyard.Rejected):
            function = random_loops(seed)
            assert_close(cut(unfused, function, 2 + seed % 3)(X), function(X), f"seed {seed}")
            count += 1
    assert 8 <= count < 24
