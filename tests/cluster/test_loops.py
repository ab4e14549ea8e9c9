"""Loops and branches on sharded arrays."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opyard
from support.clusters import boxings, normal
from support.loops import (
    MIXING,
    ROWS_APART,
    SUMMING,
    W,
    assert_close,
    random_loops,
    recurrent,
    sequences,
)
from support.native import DOUBLE, SMALL, c_kernel, new_op

pytestmark = pytest.mark.heavy

X = sequences(7, steps=2)


@pytest.fixture(scope="module")
def unfused(yard):
    return yard.using(fuse=False)


def moved(plan):
    return [(name, nbytes) for name, nbytes in boxings(plan) if nbytes]


@pytest.mark.parametrize("name", ROWS_APART | SUMMING)
def test_a_loop_whose_rows_stay_apart_stays_split(unfused, name):
    function, a = (ROWS_APART | SUMMING)[name], unfused.put(X, sbp="S(0)")
    plan = unfused.jit(function).explain(a)
    assert (moved(plan), plan.tasks) == ([], 3)
    assert_close(unfused.jit(function)(a), function(X))


@pytest.mark.parametrize("sbp", ["S(0)", "S(2)", "B"])
@pytest.mark.parametrize("name", MIXING)
def test_any_other_loop_gives_what_numpy_does(unfused, name, sbp):
    x = sequences(7)
    assert_close(unfused.jit(MIXING[name])(unfused.put(x, sbp=sbp)), MIXING[name](x))


def k_means(x, centres):
    def step(state):
        nearest = ((x[:, None] - state[0]) ** 2).sum(axis=2).argmin(axis=1)
        members = (nearest[:, None] == np.arange(len(centres))).astype(x.dtype)
        new = members.T @ x / members.sum(axis=0)[:, None]
        return new, np.abs(new - state[0]).max()

    return opyard.while_loop(lambda state: state[1] > 1e-9, step, (centres, 1.0))[0]


def test_k_means_runs_until_it_settles(yard):
    x = normal(60, 2) + 4 * (np.arange(60) % 3)[:, None]
    a, jitted = yard.put(x, sbp="S(0)"), yard.jit(k_means)
    assert_close(jitted(a, x[:3]), k_means(x, x[:3]))
    assert "has no operand that stays split, so it runs broadcast" in str(jitted.explain(a, x[:3]))


def test_a_recurrent_network_trains_on_a_split_batch(yard):
    def gradient(x, w):
        return opyard.grad(lambda w: recurrent(x, w)[1].mean())(w)

    x = sequences(100)
    a, jitted = yard.put(x, sbp="S(0)"), yard.jit(gradient, out="numpy")
    assert_close(jitted(a, W), jitted(x, W))
    assert jitted.explain(a, W).bytes_moved <= 4 * W.nbytes
    in_pieces = yard.using(fuse=False).jit(gradient, micro_batches=2, batch_args=0)
    assert_close(in_pieces(a, W), jitted(x, W))


def test_random_loops_give_what_numpy_does(unfused):
    a, split = unfused.put(X, sbp="S(0)"), 0
    for seed in range(24):
        jitted = unfused.jit(function := random_loops(seed))
        assert_close(jitted(a), function(X), f"seed {seed}")
        split += not moved(jitted.explain(a))
    assert 8 <= split < 24


def test_workers_have_the_published_ops_that_only_a_loop_calls(yard):
    op, x = new_op(yard), normal(6, 4).astype(np.float32)
    yard.register_kernel(op, "c", c_kernel(DOUBLE), when=SMALL, priority="optimized")
    jitted = yard.jit(lambda x: opyard.scan(lambda y, _: (yard.ops[op](y), None), x, length=3)[0])
    with yard.profile() as steps:
        result = jitted(yard.put(x, sbp="S(0)"))
    assert "c" in [step.kernel for step in steps]
    assert result.sbp == "S(0)"
    assert_array_equal(result.numpy(), 8 * x)


@pytest.mark.parametrize("fuse", [False, True])
def test_an_endless_loop_leaves_the_workers_at_its_timeout(yard, fuse):
    def counting(x, step):
        return opyard.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + step, -s[1]), (0, x))[1]

    a, yard = yard.put(X, sbp="S(0)"), yard.using(fuse=fuse)
    assert_array_equal(yard.jit(counting)(a, np.int64(1)).numpy(), -X)
    with pytest.raises(opyard.Timeout):
        yard.using(timeout=0.5).jit(counting)(a, np.int64(0))
    assert_array_equal(yard.using(timeout=30).jit(counting)(a, np.int64(1)).numpy(), -X)


def test_a_loop_with_shapes_from_its_own_data_is_refused_with_its_line(yard):
    def growing(x):
        return opyard.scan(lambda y, n: (y + x[:n].sum(), None), 0.0, np.arange(3))[0]

    with pytest.raises(opyard.Rejected, match=r"test_loops\.py:\d+: .* cannot run on a cluster"):
        yard.jit(growing)(yard.put(X, sbp="S(0)"))


def test_shapes_may_depend_on_sharded_data(unfused):
    def function(x):
        kept = x[x[:, 0, 0] > 0]
        total, _ = opyard.scan(lambda y, _: (y / 2 + kept.sum(axis=0), None), x[0], length=2)
        return kept, np.unique(np.round(x)), total

    jitted = unfused.jit(function)
    for x in (X, -X, np.abs(X), -np.abs(X), X):
        a = unfused.put(x, sbp="S(0)")
        assert_close(jitted(a), function(x))
        assert_allclose(a[a > 0].numpy(), x[x > 0])


def test_a_requirement_is_checked_though_no_result_needs_it(unfused):
    @unfused.jit
    def checked(x, y, t):
        unfused.ops.require(x > 0, "A row is not positive.")
        unfused.ops.require(x.sum() < 100, "The sum is too large.")
        opyard.cond(t > 5, lambda: [unfused.ops.require(False, "Too late."), None][1], lambda: None)
        return y * (1 / t)

    x = np.arange(1.0, 8.0)
    assert checked(unfused.put(x, sbp="S(0)"), np.ones(()), 2.0) == 0.5
    for bad, t, message in (
        (x[::-1] - 1, 1.0, "not positive"),
        (x * 9, 1.0, "too large"),
        (x, 6.0, "Too late"),
        (x, 0.0, "division by zero"),
    ):
        with pytest.raises(opyard.InvalidCall, match=rf"test_loops\.py:\d+: .*{message}"):
            checked(unfused.put(bad, sbp="S(0)"), np.ones(()), t)
