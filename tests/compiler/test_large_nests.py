"""Nests over a table that no cache holds, which fetch ahead, against NumPy."""

import numpy as np
import pytest

pytestmark = pytest.mark.heavy

FOLDS = {
    "product": lambda x, rows: x[:, 0] @ x,
    "extreme": lambda x, rows: x[::-1, 1:].max(axis=0),
    "two sweeps": lambda x, rows: ((x - x.min(axis=0)) ** 2).sum(axis=0),
    "gathered": lambda x, rows: x[rows].sum(axis=0),
    "along rows": lambda x, rows: x[:, 3:] @ x[0, 3:],
    "positions": lambda x, rows: x.argmax(axis=1),
    "narrow": lambda x, rows: x.reshape(-1, 11).sum(axis=0),
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", FOLDS)
def test_lines_that_are_left_over_count_too(yard, name, dtype):
    rng = np.random.default_rng(0)
    x, rows = rng.integers(-3, 3, (251, 4301)).astype(dtype), rng.integers(-251, 251, 283)
    np.testing.assert_array_equal(yard.jit(FOLDS[name])(x, rows), FOLDS[name](x, rows), strict=True)


def test_a_bad_row_is_reported(yard):
    rows = np.arange(300)
    rows[11] = 301
    with pytest.raises(IndexError, match="length 301"):
        yard.jit(FOLDS["gathered"])(np.ones((301, 2101)), rows)
