"""Seeded random recurrent layers beside ONNX Runtime, and spectra beside NumPy."""

import numpy as np
import pytest

import opyard
from support.devices import KIND
from support.models import assert_matches, load, model, normal
from support.random_nodes import Stored, floats, ints, node, pick


def recurrent(rng):
    op_type, gates, functions = pick(rng, ("RNN", 1, 1), ("GRU", 3, 2), ("LSTM", 4, 3))
    direction, ways = pick(rng, ("forward", 1), ("reverse", 1), ("bidirectional", 2))
    steps, batch, size, width = ints(rng, 1, 4, 4)
    shapes = [(steps, batch, size), (ways, gates * width, size), (ways, gates * width, width)]
    optional = [
        floats(rng, ways, 2 * gates * width),
        rng.integers(1, steps + 1, batch, np.int32),
        floats(rng, ways, batch, width),
        *[floats(rng, ways, batch, width), floats(rng, ways, 3 * width)] * (op_type == "LSTM"),
    ]
    own = {"GRU": "linear_before_reset", "LSTM": "input_forget"}.get(op_type)
    return node(
        op_type,
        pick(rng, 7, 14),
        *(floats(rng, *shape) for shape in shapes),
        *(pick(rng, None, each) for each in optional),
        outputs=2 + (op_type == "LSTM"),
        direction=direction,
        hidden_size=width,
        clip=pick(rng, None, 0.75),
        activations=pick(rng, None, ["Softsign", "Tanh", "Sigmoid"][:functions] * ways),
        **({own: pick(rng, 0, 1)} if own else {}),
    )


@pytest.mark.slow
def test_recurrent_layers_match_onnx_runtime(yard):
    for seed in range(30):
        proto, feeds = recurrent(np.random.default_rng(seed))
        assert_matches(load(yard.using(fuse=False), proto), proto, *feeds.values())


TWO_LAYERS = """(float[steps, 1, 8] x) => (y, h) <int64[3] flat = {0, 0, -1}> {
    both = LSTM<hidden_size = 4, direction = "bidirectional">(x, w, r, b)
    moved = Transpose<perm = [0, 2, 1, 3]>(both)
    joined = Reshape(moved, flat)
    y, h = GRU<hidden_size = 4, linear_before_reset = 1>(joined, gru_w, gru_r, gru_b)
}"""


def test_one_plan_of_native_loops_serves_every_count_of_steps(yard):
    shapes = {"w": (2, 16, 8), "r": (2, 16, 4), "b": (2, 32)}
    shapes |= {"gru_w": (1, 12, 8), "gru_r": (1, 12, 4), "gru_b": (1, 24)}
    op = load(yard, proto := model(TWO_LAYERS, **{k: normal(*x) / 3 for k, x in shapes.items()}))
    plans = []
    for steps in (2, 37, 20_000):
        assert_matches(op, proto, x := normal(steps, 1, 8))
        plans.append(yard.explain(op.schema.name, x))
    assert plans[0].guards == plans[1].guards == plans[2].guards
    if KIND == "cpu":
        inner = [step for step in plans[0].steps if step.depth]
        assert {step.kernel for step in inner} == {"loops", "packed"}
        assert "copy" not in {step.op for step in inner}


def test_no_steps_leave_the_first_state(yard):
    rng = np.random.default_rng(0)
    x, weights, h = floats(rng, 0, 3, 2), floats(rng, 2, 1, 2, 2), floats(rng, 1, 3, 2)
    proto, feeds = node("RNN", 14, x, *weights, None, None, h, outputs=2)
    y, last = load(yard, proto)(*feeds.values())
    assert y.shape == (0, 1, 3, 2)
    np.testing.assert_array_equal(last, h, strict=True)


@pytest.mark.slow
def test_a_gradient_passes_through_the_steps(yard):
    rng = np.random.default_rng(0)
    x, direction = rng.standard_normal((2, 5, 1, 2))
    weights = (Stored(each, float) for each in floats(rng, 2, 2, 8, 2))
    op = load(yard, node("LSTM", 14, x, *weights, direction="bidirectional").proto)

    def loss(x):
        return (op(x) ** 2).sum()

    slope = (loss(x + 1e-6 * direction) - loss(x - 1e-6 * direction)) / 2e-6
    assert (yard.jit(opyard.grad(loss))(x) * direction).sum() == pytest.approx(slope, rel=1e-6)


def test_a_batch_may_come_first(yard):
    """ONNX Runtime lacks this layout."""
    rng = np.random.default_rng(0)
    x, weights, h = floats(rng, 5, 3, 2), floats(rng, 2, 2, 6, 2), floats(rng, 2, 3, 2)
    lengths, options = np.array([5, 0, 2], np.int32), {"direction": "bidirectional", "outputs": 2}
    usual = node("GRU", 14, x, *weights, None, lengths, h, hidden_size=2, **options)
    assert_matches(op := load(yard, usual.proto), usual.proto, *usual.feeds.values())
    y, last = op(*usual.feeds.values())
    x, h = x.swapaxes(0, 1), h.swapaxes(0, 1)
    proto, feeds = node("GRU", 14, x, *weights, None, lengths, h, layout=1, **options)
    expected = (y.transpose(2, 0, 1, 3), last.swapaxes(0, 1))
    for pair in zip(load(yard, proto)(*feeds.values()), expected, strict=True):
        np.testing.assert_allclose(*pair, rtol=0, atol=1e-6, strict=True)


def assert_has_parts(yard, drawn, expected):
    parts = [expected.real, expected.imag] if np.iscomplexobj(expected) else [expected]
    actual = load(yard, drawn.proto)(*drawn.feeds.values())
    np.testing.assert_allclose(actual, np.stack(parts, -1), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("transform", "parts", "inverse", "onesided"),
    [
        (np.fft.fft, 2, 0, 0),
        (np.fft.ifft, 2, 1, 0),
        (np.fft.rfft, 1, 0, 1),
        (np.fft.irfft, 2, 1, 1),
    ],
)
def test_a_transform_cuts_or_pads_to_its_length(yard, transform, parts, inverse, onesided):
    x = floats(np.random.default_rng(0), 2, 5, 6, parts)
    signal = x @ [1, 1j] if parts == 2 else x[..., 0].astype(float)
    for axis, length in ((1, None), (2, None), (1, 1), (2, 4), (1, 7), (2, 13)):
        given = length and np.int64(length)
        drawn = node("DFT", 17, x, given, axis=axis, inverse=inverse, onesided=onesided)
        assert_has_parts(yard, drawn, transform(signal, length, axis))


def test_a_short_time_transform_windows_each_frame(yard):
    rng = np.random.default_rng(0)
    signal, window = floats(rng, 2, 40, 1), floats(rng, 11)
    frames = np.lib.stride_tricks.sliding_window_view(signal[..., 0].astype(float), 11, axis=1)
    drawn = node("STFT", 17, signal, np.int64(3), window)
    assert_has_parts(yard, drawn, np.fft.rfft(frames[:, ::3] * window))
