"""Random numbers and micro-batches on a GPU, beside the same server's CPU."""

import numpy as np
import pytest

import opyard

pytestmark = pytest.mark.cuda


def test_a_seed_gives_the_numbers_that_it_gives_on_the_cpu(gpu):
    def draws(seed, ops=gpu.ops, shape=(50, 67)):
        return (
            ops.random_uniform(seed, shape, "float32"),
            ops.random_integers(seed, shape, -5, 2**62, stream=1),
            ops.random_normal(seed, shape, stream=2),
        )

    *exact, normal = gpu.jit(draws)(np.int64(11))
    *expected, expected_normal = draws(11, gpu.using(device="cpu").ops)
    np.testing.assert_equal(exact, expected)
    np.testing.assert_array_max_ulp(normal, expected_normal, 8)


def test_micro_batches_with_dropout_give_the_whole_batchs_gradient(gpu):
    def loss(w, x, seed):
        kept = gpu.ops.random_uniform(seed, (len(x), 8), "float32") < 0.5
        return ((x @ w * kept) ** 2).mean()

    rng, function = np.random.default_rng(0), opyard.value_and_grad(loss)
    args = rng.standard_normal((5, 8)), rng.standard_normal((11, 5)), np.int64(3)
    actual = gpu.jit(function, micro_batches=3, batch_args=1)(*args)
    expected = gpu.using(device="cpu", fuse=False).jit(function)(*args)
    for found, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(found, wanted, 1e-12)
