"""A loop's state and a branch's results are written in place. These are the hard cases for that."""

import numpy as np
import pytest

from control.graphs import Uploaded, graph, in_numpy, region
from support.sweeps import slow


def wrapped(g, x):
    return g.remainder(x, 7)


def turned(g, x):
    return g.matrix_transpose(x)


def by_a_branch(g, flag, if_true, if_false, *operands):
    return next(g.cond([g.greater(g.sum(flag), 90), *operands], region(if_true), region(if_false)))


def inner_loop(g, a, b, w):
    body = region(lambda g, y, w: wrapped(g, g.matmul(y, w)))
    return [next(g.scan([b, a], body, 1, length=2)), next(g.scan([a, w], body, 1, length=2))]


def copied_in_a_branch(g, a, b, w):
    """A view is copied for a kernel in one branch, in the other, and after both."""
    view = turned(g, a)
    chosen = by_a_branch(
        g, b, lambda g, x: g.sort(x, axis=0), lambda g, x: g.cumulative_sum(x, axis=1), view
    )
    return [wrapped(g, g.add(chosen, g.sort(view, axis=1))), wrapped(g, g.add(a, w))]


BODIES = {
    "swapped": lambda g, a, b, w: [b, a],
    "swapped views": lambda g, a, b, w: [turned(g, b), g.slice(a, [[None, None, -1]])],
    "its own transpose": lambda g, a, b, w: [turned(g, a), b],
    "one value twice": lambda g, a, b, w: [wrapped(g, g.add(a, b))] * 2,
    "a value and its view": lambda g, a, b, w: [y := wrapped(g, g.add(a, b)), turned(g, y)],
    "the old value too": lambda g, a, b, w: [wrapped(g, g.add(a, b)), a],
    "read after its new value": lambda g, a, b, w: [
        y := wrapped(g, g.add(a, w)),
        wrapped(g, g.add(g.sort(y, axis=0), a)),
    ],
    "beside its transpose": lambda g, a, b, w: [wrapped(g, g.add(a, turned(g, a))), b],
    "from outside": lambda g, a, b, w: [w, wrapped(g, g.add(a, w))],
    "a changing right operand": lambda g, a, b, w: [
        wrapped(g, g.matmul(w, a)),
        wrapped(g, g.matmul(b, w)),
    ],
    "changed by the outer loop only": inner_loop,
    "passed through a branch": lambda g, a, b, w: [
        by_a_branch(g, a, lambda g, a, b: b, lambda g, a, b: turned(g, a), a, b),
        wrapped(g, g.add(a, w)),
    ],
    "copied in a branch": copied_in_a_branch,
}


@pytest.mark.parametrize("name", BODIES)
@pytest.mark.parametrize("fuse", [False, *slow([True])])
def test_a_loop_gives_what_numpy_gives(door, name, fuse):
    def function(g, a, b, w, steps):
        """The loop gets temporaries, whose memory it may take, and `w` is then read again."""
        state = [wrapped(g, g.add(each, 1)) for each in (a, b, w)]
        results = g.scan(state, region(BODIES[name]), 2, length=steps)
        return [next(results), g.add(next(results), state[2])]

    run, rng = Uploaded(door, graph(function)), np.random.default_rng(0)
    for steps, length in [(3, 6), (0, 6), (4, 5), (1, 5), (5, 20)]:
        arguments = [*rng.integers(7, size=(3, length, length)).astype("f4"), np.asarray(steps)]
        expected = in_numpy(graph(function), *arguments)
        np.testing.assert_array_equal(run(*arguments, fuse=fuse), expected, f"{steps=}")
