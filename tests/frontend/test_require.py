"""An error that depends on data is raised by the call that reaches it, and by no other."""

import numpy as np
import pytest
from numpy.linalg import LinAlgError

import opyard
from opyard._array.number import converted
from opyard._array.symbol import RECORDING
from opyard._core.errors import InvalidIndex
from opyard._tracing.substitutes.values import current_trace

X = np.arange(1.0, 5.0)


class Diverged(Exception):
    def __init__(self, step, *, why):
        super().__init__(f"at {step}")
        self.why = why


def require(flag, error):
    current_trace().require(flag, error)


def test_the_call_raises_a_copy_of_the_users_error_and_writes_nothing(yard):
    original = Diverged(3, why="too large")

    @yard.jit
    def step(x):
        x[0] += 1
        require(x[0] < 3, original)
        x[1] = 0

    x = yard.put(X)
    step(x)
    x[1] = 7
    for _ in range(2):
        with pytest.raises(Diverged, match="at 3") as raised:
            step(x)
        assert raised.value is not original
        assert raised.value.why == "too large"
        (note,) = raised.value.__notes__
        assert "test_require.py:" in note
    assert x.tolist() == [2, 7, 3, 4]


@pytest.mark.parametrize("fuse", [True, False])
def test_in_a_loop_or_a_branch_it_runs_only_if_reached(yard, fuse):
    @yard.using(fuse=fuse).jit
    def search(x, n, limit):
        def step(i):
            opyard.cond(x[i] > limit, lambda: require(False, KeyError("found")), lambda: None)
            return i + 1

        opyard.while_loop(lambda i: i < n, step, 0)

    search(X, np.array(2), 2.5)
    search(X, np.array(0), 0.0)
    with pytest.raises(KeyError, match="found"):
        search(X, np.array(3), 2.5)
    with pytest.raises(IndexError):
        search(X, np.array(9), 9.0)


def test_a_loop_with_no_state_still_checks(unfused):
    check = unfused.jit(lambda x: opyard.scan(lambda _, v: ((), require(v > 0, EOFError())), (), x))
    check(X)
    with pytest.raises(EOFError):
        check(X - 2)


def test_it_comes_before_the_shape_that_it_guards(unfused):
    def largest(x, n):
        require(n > 0, AssertionError("empty"))
        return x[:n].max()

    def in_a_loop(x, n):
        return opyard.scan(lambda _, i: ((), largest(x, i)), (), np.array([3, 2]) * n)[1][1]

    for function in map(unfused.jit, (largest, in_a_loop)):
        for _ in range(2):
            with pytest.raises(AssertionError, match="empty"):
                function(X, np.array(0))
            assert function(X, np.array(9)) == 4


def test_of_two_errors_the_first_is_raised(yard):
    check = yard.jit(lambda x, i: require(x[i] > 2, ValueError()))
    with pytest.raises(IndexError):
        check(X, np.array(7))


def test_under_a_gradient(unfused):
    def loss(x):
        require((x > 0).all(), FloatingPointError())
        return (x * x).sum()

    gradient = unfused.jit(opyard.grad(loss))
    np.testing.assert_array_equal(gradient(X), 2 * X)
    with pytest.raises(FloatingPointError):
        gradient(-X)


def test_in_micro_batches(unfused):
    def loss(x):
        unfused.ops.require(x > 0, "A row is not positive.")
        require(x.sum() < 100, OverflowError())
        return x.sum()

    total = unfused.jit(loss, micro_batches=2, batch_args=("x",))
    assert total(X) == 10
    with pytest.raises(ValueError, match="A row is not positive"):
        total(X * [1, 1, 1, -1])
    with pytest.raises(OverflowError):
        total(X * 20)


def test_a_registered_op_raises_the_nearest_kind(unfused):
    def body(x):
        require(x.min() > 0, ZeroDivisionError("no mass"))
        return 1 / x

    op = unfused.register_op("numbers.checked", body)
    np.testing.assert_array_equal(op(X), 1 / X)
    unread = unfused.jit(lambda x: opyard.cond(x[0] < 9, lambda: [op(x), x][1], lambda: x))
    for function in (op, unread):
        with pytest.raises(ZeroDivisionError, match="no mass"):
            function(X - 1)


def test_the_trace_lists_what_its_nodes_can_raise(unfused):
    def function(x, i, t):
        failures = RECORDING.get().failures
        for code, wanted in (
            (lambda: x[1] + x[:2] / x[2] + converted("item", i) * 2 + t / 2, []),
            (lambda: x[i], [IndexError]),
            (lambda: 1 / t, [ZeroDivisionError]),
            (lambda: np.linalg.solve(np.eye(4) * t, x), [LinAlgError]),
            (lambda: require(t > 0, KeyError()), [KeyError]),
            (lambda: unfused.ops.require(t > 0, kind="index"), [InvalidIndex]),
        ):
            count = len(failures)
            code()
            assert failures[count:] == wanted

    unfused.jit(function)(X, np.array(1), 2.0)
