"""Folds down the columns of a table of doubles that no cache holds, against NumPy."""

import numpy as np
import pytest

pytestmark = pytest.mark.heavy

FOLDS = {
    "product": lambda x, rows: x[:, 0] @ x,
    "extreme": lambda x, rows: x[::-1, 1:].max(axis=0),
    "two sweeps": lambda x, rows: ((x - x.min(axis=0)) ** 2).sum(axis=0),
    "gathered": lambda x, rows: x[rows].sum(axis=0),
}


@pytest.mark.parametrize("name", FOLDS)
def test_lines_that_are_left_over_count_too(yard, name):
    rng = np.random.default_rng(0)
    x, rows = rng.integers(-9, 9, (301, 2101)).astype(float), rng.integers(-301, 301, 283)
    np.testing.assert_array_equal(yard.jit(FOLDS[name])(x, rows), FOLDS[name](x, rows), strict=True)


def test_a_bad_row_is_reported(yard):
    rows = np.arange(300)
    rows[11] = 301
    with pytest.raises(IndexError, match="length 301"):
        yard.jit(FOLDS["gathered"])(np.ones((301, 2101)), rows)
