"""Op types that few models use, at settings that the standard's cases leave out."""

import numpy as np
import pytest

import opyard
from support.models import assert_matches, load, model, normal


def test_a_bit_cast_keeps_every_bit(yard):
    text = "(int32[n] x) => (f, y) { f = BitCast<to = 1>(x) y = BitCast<to = 12>(f) }"
    x = np.array([0x7F800001, -(2**31), -1, 1], np.int32)
    for result, dtype in zip(load(yard, model(text, 26))(x), ("f4", "u4"), strict=True):
        assert (result.dtype, result.tobytes()) == (dtype, x.tobytes())
    with pytest.raises(opyard.InvalidCall, match="int32 and int64 differ in width"):
        load(yard, model("(int32[2] x) => (y) { y = BitCast<to = 7>(x) }", 26))


def test_determinants_of_a_stack(yard):
    proto = model("(float[a, n, n] x) => (y) { y = Det(x) }")
    assert_matches(load(yard, proto), proto, normal(5, 3, 3))


@pytest.mark.parametrize(("mode", "least"), [("TF", 1), ("IDF", 2), ("TFIDF", 1)])
@pytest.mark.slow
def test_n_grams_are_counted_with_skips_and_weights(yard, mode, least):
    text = f"""(int64[b, n] x) => (y) {{ y = TfIdfVectorizer<
        mode = "{mode}", min_gram_length = {least}, max_gram_length = 3, max_skip_count = 2,
        pool_int64s = [3, 0, 1, 2, 2, 1, 0, 0, 1, 2, 3, 3, 3, 0], ngram_counts = [0, 2, 8],
        ngram_indexes = [4, 1, 0, 6, 2, 5, 3], weights = [0.5, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0]
    >(x) }}"""
    op = load(yard, proto := model(text))
    for length in (2, 6, 90):
        assert_matches(op, proto, np.random.default_rng(length).integers(5, size=(3, length)))


def test_a_deformable_convolution_with_groups_strides_and_a_mask(yard):
    text = """(float[n, 4, h, w] x, float[n, 24, a, b] offset, float[n, 12, a, b] mask) => (y) {
        y = DeformConv<group = 2, offset_group = 2, strides = [2, 1], dilations = [1, 2],
                       pads = [1, 2, 1, 2]>(x, weight, offset, bias, mask)
    }"""
    proto = model(text, 19, weight=normal(6, 2, 2, 3), bias=normal(6))
    op, x = load(yard, proto), normal(2, 4, 5, 6)
    offset, mask = 2 * normal(2, 24, 3, 6, seed=1), normal(2, 12, 3, 6, seed=2)
    assert_matches(op, proto, x, offset, mask)
    with pytest.raises(opyard.InvalidCall, match=r"mask must have the shape \(2, 12, 3, 6\)"):
        op(x, offset, mask[..., :5])


def test_a_real_signal_needs_no_last_axis_for_its_spectrogram(yard):
    text = "(float[b, n] x) => (y) <int64 step = {5}> { y = STFT(x, step, window) }"
    x, window = normal(2, 64), np.hanning(20).astype(np.float32)
    bins = np.fft.rfft(np.lib.stride_tricks.sliding_window_view(x, 20, axis=1)[:, ::5] * window)
    found = load(yard, model(text, window=window))(x)
    np.testing.assert_allclose(found, np.stack([bins.real, bins.imag], -1), 0, 1e-5, strict=True)
