"""Loops and branches over a batch of sequences, `x[row, step, feature]`. On NumPy's arrays they are
plain Python loops, which is what the server's results are compared with."""

import numpy as np
from numpy.testing import assert_allclose

import opyard

W = np.random.default_rng(0).standard_normal((4, 4)) / 2
POSITIONS = np.random.default_rng(1).standard_normal((64, 4))


def sequences(rows, steps=3, seed=0):
    return np.random.default_rng(seed).standard_normal((rows, steps, 4))


def assert_close(actual, expected, context=""):
    if isinstance(expected, tuple | list):
        for found, wanted in zip(actual, expected, strict=True):
            assert_close(found, wanted, context)
    else:
        assert_allclose(np.asarray(actual), expected, 1e-10, 1e-12, err_msg=context, strict=True)


def by_step(x):
    return x.transpose(1, 0, 2)


def recurrent(x, w=W, reverse=False):
    def step(state, row):
        return (new := np.tanh(row + state @ w)), new.sum(axis=1)

    return opyard.scan(step, np.zeros((len(x), 4)), by_step(x), reverse=reverse)


def counted(x):
    def step(state):
        count, scale, y = state
        return count + 1, scale / 2, y + scale * np.sin(y)

    count, scale, y = opyard.while_loop(lambda state: state[0] < 3, step, (0, np.ones(4), x))
    return y * count + scale, scale + 1


def branching(x):
    def step(state, at):
        return opyard.cond(at % 2 == 0, lambda y: y @ W, np.ones_like, state) + x[:, 0], None

    return opyard.scan(step, x[:, 1], np.arange(3))[0]


def nested(x):
    return opyard.scan(lambda y, _: (y + recurrent(y)[0][:, None], y[:, 0]), x, length=2)


def beside_a_table(x):
    return opyard.scan(lambda y, row: (y * POSITIONS[: len(y)] + row, y), x[:, 0], by_step(x))


def independent(x):
    return opyard.scan(lambda ys, _: ((ys[0] * 2, ys[1] - 1), None), (x, x.T), length=2)[0]


def swapped(x):
    return opyard.scan(lambda ys, _: (ys[::-1], ys[0]), (x, np.zeros(x.shape)), length=3)


ROWS_APART = {
    "recurrent": recurrent,
    "reversed": lambda x: recurrent(x, reverse=True),
    "no steps": lambda x: opyard.while_loop(lambda s: s[0] < 0, lambda s: (1, -s[1]), (0, x))[1],
    **{each.__name__: each for each in (counted, branching, nested, beside_a_table)},
    **{each.__name__: each for each in (independent, swapped)},
}


def running_sums(x):
    def step(state, row):
        hidden, total, gram = state
        hidden = np.tanh(row + hidden)
        return (hidden, total + hidden.mean() + 1, gram - hidden.T @ row), (hidden**2).sum(axis=0)

    return opyard.scan(step, (x[:, 0], 10.0, W), by_step(x))


def sum_or_constant(x):
    def step(total, at):
        return total + opyard.cond(at > 0, lambda: x.sum(axis=(0, 1)), lambda: W[0]), None

    return opyard.scan(step, np.ones(4), np.arange(3))[0]


SUMMING = {each.__name__: each for each in (running_sums, sum_or_constant)}


def until_small(x):
    return opyard.while_loop(lambda y: np.abs(y).max() > 0.1, lambda y: y / 2, x)


MIXING = {
    "a condition": until_small,
    "a flag": lambda x: opyard.cond(x.sum() > 0, np.exp, np.negative, x),
    "a step": lambda x: opyard.scan(lambda y, _: (y - y.mean(axis=0), None), x, length=2)[0],
    "a step for each row": lambda x: opyard.scan(lambda y, row: (y + row, y), W[:3], x)[1],
}

_STEPS = [
    lambda a, b: np.tanh(a @ W + b),
    lambda a, b: a * POSITIONS[: len(a)],
    lambda a, b: b,
    lambda a, b: np.ones_like(a),
    lambda a, b: (a.T.reshape(-1) / 2).reshape(4, -1).T,
    lambda a, b: np.cumsum(a, axis=1) - b.max(axis=1, keepdims=True),
    lambda a, b: np.where(a > b, a, W[1]),
]
_MIXING_STEPS = [
    lambda a, b: a - b.mean(axis=0),
    lambda a, b: a[::-1],
    lambda a, b: a @ b.T @ a / 9,
    lambda a, b: a.T.reshape(a.shape),
]


def random_loops(seed):
    """A function of nested loops and branches, some of which mix the rows or sum over them."""

    def block(rng, state, depth):
        for _ in range(rng.integers(1, 4)):
            a, b, total = state
            inner = int(rng.integers(2**30))

            def body(state, offset=0, inner=inner):
                return block(np.random.default_rng(inner + offset), state, depth + 1)

            match rng.integers(7):
                case 0 | 1 if depth < 2:
                    state, ys = opyard.scan(lambda s, _: (body(s), s[0]), state, length=2)
                    state = state[0] + ys[1], *state[1:]
                case 2 if depth < 2:
                    flag = state[2] > 0 if rng.random() < 0.2 else rng.random() < 0.5
                    state = opyard.cond(flag, body, lambda s: body(s, 1), state)
                case 3 if rng.random() < 0.3:
                    state = a, b, total + (a * b).sum()
                case _:
                    steps = _MIXING_STEPS if rng.random() < 0.08 else _STEPS
                    state = b, steps[rng.integers(len(steps))](a, b), total
        return state

    def function(x):
        start = x[:, 0], x[:, 1] if seed % 2 else np.zeros((len(x), 4)), np.float64(1)

        def step(state, _):
            return block(np.random.default_rng(seed), state, 0), None

        return opyard.scan(step, start, length=2)[0]

    return function
