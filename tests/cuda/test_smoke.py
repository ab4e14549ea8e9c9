"""One call of each kind of kernel, and a model: the first thing to run on a new machine."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

from benchmarks.functions import softmax
from benchmarks.random_minilm import random_weights
from examples.embed_text import encode

pytestmark = pytest.mark.cuda

X = np.random.default_rng(0).standard_normal((16, 16))


@pytest.mark.parametrize(
    ("function", "kernel"),
    [
        (softmax, "cuda_loops"),
        (lambda x: x @ x, "cublas"),
        (np.sort, "cupy"),
        (np.linalg.inv, "cupy"),
        (np.fft.fft, "cupy"),
    ],
    ids=["NVRTC", "cuBLAS", "Thrust", "cuSOLVER", "cuFFT"],
)
def test_each_of_cudas_libraries_gives_numpys_result(gpu, function, kernel):
    with gpu.profile() as steps:
        assert_allclose(gpu.jit(function)(X), function(X), 1e-10, 1e-12)
    assert (kernel, "cuda:0") in {(step.kernel, step.device) for step in steps}


def test_an_encoder_of_minilms_shapes_gives_numpys_result_again_and_again(gpu):
    weights, rng = random_weights(), np.random.default_rng(0)
    encoder = gpu.jit(partial(encode, {name: gpu.put(x) for name, x in weights.items()}))
    in_doubles = partial(encode, {name: x.astype(float) for name, x in weights.items()})
    for _ in range(3):  # the last is a CUDA graph
        ids = rng.integers(0, 30522, (2, 8))
        mask = (np.arange(8) < rng.integers(1, 9, (2, 1))).astype(np.int64)
        assert_allclose(encoder(ids, mask), in_doubles(ids, mask), 0, 1e-5)
