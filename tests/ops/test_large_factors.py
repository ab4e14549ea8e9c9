"""A large Cholesky factor is computed in the result's own memory, and a Gram matrix by half."""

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


@pytest.mark.parametrize("part", [lambda x: x, np.transpose, lambda x: x[::2, 1:]])
def test_a_table_by_its_transpose_is_a_symmetric_product(yard, part):
    def products(x, other):
        table = part(x)
        return table @ table.T / 3, table.mT @ table, table @ part(other).T

    x, other = np.random.default_rng(0).standard_normal((2, 1030, 600))
    for ours, theirs in zip(yard.jit(products)(x, other), products(x, other), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-11, strict=True)
    for client, count in ((yard, 2), (yard.using(kernel="numpy"), 0)):
        assert [step.op for step in client.jit(products).explain(x, other).steps].count(
            "gram"
        ) == count
