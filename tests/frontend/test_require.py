"""An error that depends on data is raised by the call that reaches it, and by no other."""

import math

import numpy as np
import pytest
from numpy.linalg import LinAlgError

import opyard

X = np.arange(1.0, 5.0)


class Diverged(Exception):
    def __init__(self, step, *, why):
        super().__init__(f"at {step}")
        self.why = why


def require(flag, error):
    if not flag:
        raise error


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
        for i in range(n):
            if x[i] > limit:
                raise KeyError("found")

    search(X, np.array(2), 2.5)
    search(X, np.array(0), 0.0)
    with pytest.raises(KeyError, match="found"):
        search(X, np.array(3), 2.5)
    with pytest.raises(IndexError):
        search(X, np.array(9), 9.0)


def test_a_loop_with_no_state_still_checks(unfused):
    @unfused.jit
    def check(x):
        opyard.scan(lambda _, value: ((), require(value > 0, EOFError())), (), x)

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


@pytest.mark.parametrize(
    ("code", "kind"),
    [
        (lambda x, i, t: x[i], IndexError),
        (lambda x, i, t: 1 / t, ZeroDivisionError),
        (lambda x, i, t: math.sqrt(t), ValueError),
        (lambda x, i, t: np.linalg.solve(np.eye(4) * t, x), LinAlgError),
        (lambda x, i, t: require(t > 0, KeyError()), KeyError),
    ],
)
def test_a_try_that_would_catch_it_is_refused(unfused, code, kind):
    def function(x, i, t, code):
        try:
            return code(x, i, float(t))
        except kind:
            return None

    def harmless(x, i, t):
        return x[1] + x[:2] / x[2] + int(i) * 2 + t / 2

    given = X, np.array(1), np.array(2.0)
    np.testing.assert_array_equal(unfused.jit(function)(*given, harmless), harmless(*given))
    with pytest.raises(TypeError, match=f"would catch the {kind.__name__}"):
        unfused.jit(function)(*given, code)


def test_an_error_of_plain_python_waits_for_a_call_that_reaches_it(unfused):
    def function(x, n, divisor):
        for _ in range(n):
            x = x + {}["missing"]
        return x + (1 // divisor if x[0] < 0 else math.sqrt(divisor - 1) if x[0] > 5 else 0)

    jitted = unfused.jit(function)
    np.testing.assert_array_equal(jitted(X, np.int64(0), 0), X)
    for x, n, kind in ((X, 1, KeyError), (-X, 0, ZeroDivisionError), (X + 5, 0, ValueError)):
        with pytest.raises(kind):
            jitted(x, np.int64(n), 0)
