"""A large Cholesky factor is computed in the result's own memory."""

import numpy as np
import pytest

pytestmark = [pytest.mark.heavy, pytest.mark.cpu]


@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize("unit", [1, 1j])
def test_only_the_named_triangle_is_read(yard, unit, upper):
    x = np.random.default_rng(0).random((1030, 1030)) * unit + 2000 * np.eye(1030)
    expected = np.linalg.cholesky(x, upper=upper)
    np.testing.assert_allclose(yard.ops.cholesky(x, upper=upper), expected, atol=1e-13, strict=True)
    x[-1, -1] = -1
    with pytest.raises(np.linalg.LinAlgError, match="not positive definite"):
        yard.ops.cholesky(x, upper=upper)
