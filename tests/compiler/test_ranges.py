"""Ranges, which are made from a loop's index, against NumPy."""

import numpy as np
import pytest

from compiler.checks import generated
from support.devices import LOOPS, REFERENCE
from support.ops_values import BFLOAT16, assert_same
from support.ops_ways import run_function, traced

heavy = pytest.mark.heavy

RANGES = [
    (0.1, 300, 0.7, "float32"),
    (5, -4000, -3, "int64"),
    *(
        pytest.param(*each, marks=heavy)
        for each in [
            (-0.0, 1, 1e-5, "float64"),
            (1e-9, 900, 0.3, "float64"),
            (0.3, 70, 0.1, "float16"),
            (1, 200, 0.5, BFLOAT16),
            (100, 1000, 3, "int8"),
            (2**63 - 500, 2**63 - 1, 2, "uint64"),
            (0.5, 300, 1.7, "int32"),
            (0.1, 99, 0.3, "complex64"),
        ]
    ),
]


@pytest.mark.parametrize("way", ["fused", REFERENCE])
@pytest.mark.parametrize(("start", "stop", "step", "dtype"), RANGES)
def test_a_range_has_exactly_numpys_values(yard, way, start, stop, step, dtype):
    found = run_function(yard, way, lambda: yard.ops.arange(start, stop, step, dtype))
    assert_same(found, np.arange(start, stop, step, dtype))


POSITIONS = {
    "triangle": lambda xp, x: xp.tril(x, k=2) + xp.eye(*x.shape),
    "distances": lambda xp, x: x * abs((i := xp.arange(x.shape[0]))[:, None] - i),
    "weighted": lambda xp, x: (x * xp.arange(x.shape[1])).sum(1),
    "weighted columns": lambda xp, x: (x * xp.arange(x.shape[0])[:, None]).sum(0),
    "spaced": lambda xp, x: xp.linspace(-1, 2, x.shape[0]) * x[0],
    "counted": lambda xp, x: xp.arange(x.size).sum(),
}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[heavy] * (at > 1)) for at, x in enumerate(POSITIONS)]
)
def test_positions_are_made_inside_their_reader(yard, name):
    def function(x):
        return POSITIONS[name](x.__array_namespace__(), x)

    x = np.random.default_rng(0).integers(-5, 6, (131, 131)).astype(float)
    found, steps = generated(yard, function, x)
    assert len(steps) == 1
    assert_same(found, function(x))


def test_bounds_and_lengths_may_be_symbolic(yard):
    def function(x, first):
        return x * x.__array_namespace__().arange(first, first + 2 * x.shape[0], 2)

    jitted = yard.jit(function)
    for length, first in [(100, 3), (200, 5), (333, -7), (1000, 2**40)]:
        x = np.full(length, 3)
        with yard.profile() as steps:
            assert_same(jitted(x, first), function(x, first))
        assert {step.kernel for step in steps} == {LOOPS}


def test_a_range_that_is_also_a_result_or_a_table(yard):
    def function(x, at):
        i = x.__array_namespace__().arange(3, 3 + x.shape[0])
        return i, x + i, (x * i).sum(), i[at]

    x, at = np.arange(100.0), np.array([4, -1])
    for found, expected in zip(traced(yard, function, x, at), function(x, at), strict=True):
        assert_same(found, expected)


def test_a_negative_zero_that_fills_keeps_its_sign(yard):
    ops, x = yard.using(kernel=REFERENCE).ops, np.ones(2)
    assert_same(ops.full(3, -0.0), np.full(3, -0.0))
    assert_same(ops.pad(x, 1, constant_values=-0.0), np.array([-0.0, 1, 1, -0.0]))
