"""The body of a registered op goes through the front end too, once, for any shape and dtype."""

import numpy as np
import pytest

import opyard


def halved_until_small(x, limit=1.0):
    steps = 0
    while abs(x).max() > limit:
        x = x / 2
        steps += 1
    return x * steps


def series(x, terms=3):
    total = np.zeros_like(x)
    for k in range(1, terms + 1):
        if k % 2:
            continue
        total = total + x**k
    return total


def first_half(x):
    return x[: len(x) // 2]


def signed(x, on=True):
    if on is True and isinstance(x, np.ndarray):
        return x if x.sum() > 0 else -x
    return x * 0


@pytest.mark.parametrize(
    ("body", "attributes"),
    [
        (halved_until_small, [{}, {"limit": 0.1}]),
        (series, [{}, {"terms": 6}, {"terms": 0}]),
        (first_half, [{}]),
        (signed, [{}, {"on": False}]),
        (lambda x, n=2: sum(x * k for k in range(n)), [{}, {"n": 4}]),
    ],
)
def test_a_body_may_loop_and_branch(unfused, body, attributes):
    op = unfused.register_op(f"bodies.{body.__name__.strip('<>')}", body)
    for x in (np.array([3.0, -8.0]), np.arange(6, dtype=np.float32).reshape(2, 3)):
        for given in attributes:
            np.testing.assert_allclose(op(x, **given), body(x, **given), rtol=1e-6, strict=True)


def test_a_body_keeps_what_it_captured_and_cannot_change_it(unfused):
    weights, seen = np.array([1.0, 2.0]), []
    op = unfused.register_op("bodies.scaled", lambda x: x * weights)
    weights[:] = 0
    assert op(np.ones(2)).tolist() == [1, 2]
    for body in (lambda x: seen.append(x) or x, lambda x: weights.fill(x) or x):
        with pytest.raises(opyard.InvalidCall, match="The body of an op cannot"):
            unfused.register_op("bodies.changing", body)
    assert (seen, weights.tolist()) == ([], [0, 0])
