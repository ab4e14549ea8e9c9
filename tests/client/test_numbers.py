"""A Python number gives what it gives in NumPy, whether it is a literal or a traced argument."""

import numpy as np
import pytest

X = np.array([0.1, np.nan, -2], np.float32)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, s: np.dot(x, s),
        lambda x, s: np.add.outer(x, s),
        lambda x, s: np.einsum(",i", s, x),
        lambda x, s: np.stack([x[0], s]),
        lambda x, s: np.isin(x, s),
        lambda x, s: np.fmax(x, s),
        lambda x, s: np.fmin(s, x),
        lambda x, s: np.fmax(x, [np.nan, 1, 2]),
        lambda x, s: x * np.size(x[None], (0, 1)),
    ],
)
def test_a_number_promotes_as_in_numpy(unfused, function):
    for attempt in (function, unfused.jit(function)):
        found = attempt(unfused.put(X), 0.1).numpy()
        np.testing.assert_array_equal(found, function(X, 0.1), strict=True)


def test_the_standards_isin_takes_a_number_as_weak(unfused):
    for attempt in (unfused.xp.isin, unfused.jit(unfused.xp.isin)):
        assert attempt(unfused.put(X), 0.1).tolist() == [True, False, False]


def test_linspace_refuses_ends_that_have_axes(yard):
    with pytest.raises(ValueError, match="no axes"):
        yard.xp.linspace(0, yard.put(X), 3, endpoint=False)
