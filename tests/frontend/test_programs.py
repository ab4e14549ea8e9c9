"""Plain Python under `jit` gives NumPy's results and writes, in one round trip."""

import numpy as np
import pytest

from frontend.programs import PROGRAMS, oscillator


def assert_like(ours, theirs):
    if isinstance(theirs, tuple | list | dict):
        assert (type(ours), len(ours)) == (type(theirs), len(theirs))
        for key in theirs if isinstance(theirs, dict) else range(len(theirs)):
            assert_like(ours[key], theirs[key])
    elif isinstance(theirs, np.ndarray | np.generic | float):
        np.testing.assert_allclose(ours, theirs, rtol=1e-9, atol=1e-12, strict=True)
    else:
        assert (type(ours), ours) == (type(theirs), theirs)


def arguments(seed):
    rng = np.random.default_rng(seed)
    return rng.standard_normal(12), rng.standard_normal((12, 12))


def check(yard, function):
    jitted = yard.jit(function)
    for seed in range(6):
        ours, theirs, before = arguments(seed), arguments(seed), yard.traffic.round_trips
        assert_like((jitted(*ours), ours), (function(*theirs), theirs))
        assert seed == 0 or yard.traffic.round_trips == before + 1


@pytest.mark.parametrize("function", PROGRAMS)
def test_a_program_agrees_with_numpy(unfused, function):
    check(unfused, function)


@pytest.mark.heavy
@pytest.mark.parametrize("function", PROGRAMS)
def test_a_compiled_program_agrees_with_numpy(yard, function):
    check(yard, function)


def test_a_long_loop_is_as_small_as_its_body(unfused):
    assert len(unfused.jit(oscillator).explain(*arguments(0)).steps) < 100
