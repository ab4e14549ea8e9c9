"""A client's kernel gets a batch only if it would take a lone call of that shape."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opyard

X = np.arange(16, dtype=np.float32).reshape(4, 1, 4)
DOUBLE = """
#include <opyard.h>
int kernel(const Tensor *in, const Tensor *out, const Attrs *attrs, void *scratch) {
    const in0_t *x = in[0].data;
    for (int64_t i = 0; i < in[0].size; i++) {
        if (x[i] == -12345) return 7;
        if (x[i] == -54321 && in[0].size == 16) __builtin_trap();
        ((out0_t *)out[0].data)[i] = x[i] == -4321 && in[0].shape[0] == 4 ? 0 : 2 * x[i];
    }
    return 0;
}
"""


@pytest.fixture(scope="module")
def double(queue):
    if queue.device()["name"] != "cpu":
        pytest.skip("The kernel is for the CPU.")
    queue.yard.register_op("batching.double", lambda x: 2 * x, signature="(n)->(n)")
    when = "dtype == 'float32' and ndim == 2 and size <= 2000"
    queue.yard.register_kernel("batching.double", "twice", DOUBLE, when=when, priority="optimized")
    return queue.yard.using(kernel="twice").ops["batching.double"]


@pytest.mark.parametrize(("width", "size"), [(4, 4), (1000, 2), (2000, 1)])
def test_a_pinned_kernel_gets_no_more_rows_than_its_condition_allows(queue, double, width, size):
    xs = np.arange(4 * width, dtype=np.float32).reshape(4, 1, width)
    values, sizes = queue.together(double, zip(xs))
    assert sizes == [size] * 4
    assert_array_equal(values, 2 * xs)


def test_a_kernel_that_fails_on_one_call_serves_the_others(queue, double):
    bad, *others = queue.futures(double, zip([np.full_like(X[0], -12345), *X[1:]]))
    assert isinstance(bad.exception(), opyard.KernelFailed)
    assert_array_equal([each.result().value for each in others], 2 * X[1:])


def test_a_kernel_that_dies_only_on_a_batch_is_not_disabled(queue, double):
    xs = np.full_like(X, -54321)
    values, sizes = queue.together(double, zip(xs))
    assert sizes == [1] * 4
    assert_array_equal(values, 2 * xs)
    assert_array_equal(double(X[0]), 2 * X[0])


def test_a_kernel_that_is_wrong_only_on_a_batch_gives_no_caller_its_result(queue, double):
    xs = np.full((4, 1, 6), -4321, np.float32)
    values, sizes = queue.together(double, zip(xs))
    assert sizes == [4] * 4
    assert_array_equal(values, 2 * xs)
