"""The CPU's ways with a table of many rows: sums down its columns, and products by BLAS."""

import numpy as np
import pytest
import threadpoolctl

from opyard import Spec
from opyard_service.devices.cpu.blas import with_threads
from opyard_service.registry.call import Call
from support.ops_values import assert_close
from support.ops_ways import OPS

pytestmark = pytest.mark.cpu

LAYOUTS = {
    "plain": lambda x: x,
    "transposed": lambda x: x.T,
    "stepped": lambda x: x[::-2, 1::3],
    "broadcast": lambda x: np.broadcast_to(x[0], x.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("shape", [(2, 2), (257, 9), (3, 4100), (40_001, 31)], ids=str)
def test_column_sums_are_rounded_once_on_every_layout(yard, shape, layout):
    x = np.random.default_rng(0).uniform(1, 2, shape).astype(np.float32)
    sums = yard.using(kernel="columns").ops.sum(layout(yard.put(x)), axis=0)
    assert_close(sums.numpy(), layout(x).sum(axis=0, dtype=np.float64), np.float32)


def test_a_long_table_is_not_packed_for_its_gram_matrix(yard):
    x = np.random.default_rng(0).integers(-3, 4, (20_000, 64)).astype(np.float32)
    table = yard.put(x)
    with yard.profile() as steps:
        gram = table.T @ table
    assert [step.kernel for step in steps if step.op == "matmul"] == ["numpy"]
    np.testing.assert_array_equal(gram.numpy(), x.T @ x, strict=True)


@pytest.mark.parametrize(("rows", "expected"), [(10, 1), (1000, 2)])
def test_only_a_long_step_gets_threads_for_blas(rows, expected):
    def threads():
        found = threadpoolctl.ThreadpoolController().select(user_api="blas").info()
        return max(each["num_threads"] for each in found)

    seen, call = [], Call(OPS["inv"], [Spec((rows, rows), "float64")], {})
    with threadpoolctl.threadpool_limits(1, user_api="blas"):
        with_threads(lambda: seen.append(threads()), call, 2)()
        assert [*seen, threads()] == [expected, 1]
