"""Running a random graph on a server, beside NumPy."""

import numpy as np

from control.graphs import Uploaded, in_numpy
from control.programs import random_arguments, random_program

LENGTHS = [(2, 4), (4, 5), (5, 5), (0, 3), (3, 1), (3, 18)]
_STEP = 1e-6


def assert_agrees(door, seed, lengths=LENGTHS, **options):
    program = random_program(seed)
    run = Uploaded(door, program)
    for n, m in lengths:
        arguments = random_arguments(seed, n, m)
        pairs = zip(run(*arguments, **options), in_numpy(program, *arguments), strict=True)
        for at, (found, expected) in enumerate(pairs):
            np.testing.assert_array_equal(found, expected, f"{at} for {n=}, {m=}", strict=True)


def assert_gradients_agree(door, seed, **options):
    forward, with_gradients = random_program(seed, smooth=True, depth=2, size=2)
    run, rng = Uploaded(door, with_gradients), np.random.default_rng(seed)
    for n, m in [(2, 4), (4, 5), (0, 1)]:
        arguments = random_arguments(seed, n, m, smooth=True)
        total, *gradients = run(*arguments, **options)
        np.testing.assert_allclose(total, in_numpy(forward, *arguments)[0], rtol=1e-10)
        for at, gradient in enumerate(gradients):
            direction = rng.normal(size=gradient.shape)
            slope = _slope(forward, arguments, at, direction)
            np.testing.assert_allclose(np.sum(gradient * direction), slope, rtol=1e-5, atol=1e-6)


def _slope(program, arguments, at, direction):
    before, x, after = arguments[:at], arguments[at], arguments[at + 1 :]
    ahead, behind = (in_numpy(program, *before, x + h * direction, *after) for h in (_STEP, -_STEP))
    return (ahead[0] - behind[0]) / (2 * _STEP)
