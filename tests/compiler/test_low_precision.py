"""The products that reach narrow factors: dequantized ones, 16-bit weights, and by the option."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import opyard
from benchmarks.onnx_peer import session
from support.ops_values import assert_same

pytestmark = [pytest.mark.cpu, pytest.mark.heavy]

HEADER = '<ir_version: 10, opset_import: ["" : 21]>'
RNG = np.random.default_rng(0)


def model_of(text, **weights):
    model = onnx.parser.parse_model(HEADER + text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in weights.items())
    return model


def profiled(yard, function, *args):
    with yard.profile() as steps:
        return np.asarray(function(*args)), steps


def powers_of_two(*shape):
    """With these scales, float32 computes what the model spells with no rounding."""
    return np.asarray(2.0 ** RNG.integers(-9, -6, shape), np.float32)


def test_a_qdq_model_multiplies_bytes_and_gives_what_onnx_runtime_does(yard):
    model = model_of(
        """qdq (float[n, 8, 20, 20] x) => (float[n, 400, 70] y) {
            q = QuantizeLinear(x, s, z)             d = DequantizeLinear(q, s, z)
            filters = DequantizeLinear<axis = 0>(w, ws, wz)
            c = Conv<pads = [1, 1, 1, 1]>(d, filters, b)
            cq = QuantizeLinear(c, s, z)            cd = DequantizeLinear(cq, s, z)
            p = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(cd)
            pq = QuantizeLinear(p, s, z)            pd = DequantizeLinear(pq, s, z)
            r = Reshape(pd, rows)                   t = Transpose<perm = [0, 2, 1]>(r)
            matrix = DequantizeLinear<axis = 0>(m, ms)
            turned = Transpose(matrix)              y = MatMul(t, turned)
        }""",
        s=np.float32(0.0625),
        z=np.uint8(120),
        w=RNG.integers(0, 256, (40, 8, 3, 3), np.uint8),
        ws=powers_of_two(40),
        wz=RNG.integers(120, 136, 40, np.uint8),
        b=RNG.integers(-8, 8, 40).astype(np.float32) / 8,
        rows=np.array([0, 40, 400]),
        m=RNG.integers(-63, 64, (70, 40), np.int8),
        ms=powers_of_two(70),
    )
    ours, theirs = yard.load_onnx(model, "team.qdq"), session(model.SerializeToString(), 1)
    for batch in (2, 3):
        x = RNG.standard_normal((batch, 8, 20, 20), np.float32)
        y, steps = profiled(yard, ours, x)
        np.testing.assert_array_equal(y, theirs.run(None, {"x": x})[0], strict=True)
        products = [(x.op, "multiply" in x.ops) for x in steps if x.kernel == "packed"]
        assert products == [("quantized_conv", True), ("quantized_matmul", True)]
        assert sum("saturate" in step.ops for step in steps) == 2, "the pool takes the bytes"
    yard.remove_op("team.qdq")


@pytest.mark.parametrize(("scale", "again"), [(0.1, 0.1), (0.1, 0.3), (-0.1, -0.1)])
def test_a_pool_between_quantizers_gives_what_its_separate_steps_do(yard, unfused, scale, again):
    def pooled(ops, x):
        return ops.quantize(ops.max_pool(ops.dequantize(x, scale, 7), 2), again, 7)

    x = RNG.integers(0, 256, (1, 2, 300), np.uint8)
    assert_same(yard.jit(lambda x: pooled(yard.ops, x), out="numpy")(x), pooled(unfused.ops, x))


def test_an_epilogue_on_bytes_keeps_within_rows_of_any_length(yard):
    def layer(x, w, residual):
        return yard.ops.quantize(x @ w + residual, 0.5, 3, "int8")

    function = yard.jit(layer, out="numpy")
    for n in (17, 63, 64, 65, 200):
        x, w = (RNG.integers(-5, 6, shape).astype(np.float32) for shape in ((3, 9), (9, n)))
        x[1, 0], residual = np.nan, RNG.integers(0, 99, n, np.uint8)
        expected = np.nan_to_num((2 * (x @ w + residual) + 3).clip(-128, 127)).astype(np.int8)
        assert_same(function(x, w, residual), expected)


@pytest.mark.parametrize(
    ("k", "scales"), [(40_000, ()), (8, (8, 1))], ids=["a sum that would wrap", "scales along k"]
)
def test_dequantized_factors_stay_floats_where_bytes_would_be_wrong(yard, k, scales):
    a, b = np.full((2, k), 255, np.uint8), np.full((k, 5), 255, np.uint8)
    dequantize, scale = yard.ops.dequantize, powers_of_two(*scales)
    product = yard.jit(lambda a, b, scale: dequantize(a, 1.0) @ dequantize(b, scale))
    np.testing.assert_allclose(product(a, b, scale), a @ (b * scale.astype(float)), 1e-5)


@pytest.mark.parametrize("op", ["matmul", "conv"])
def test_scales_whose_product_is_outside_float32_give_what_the_floats_do(yard, unfused, op):
    def layer(ops, a, b, first, second):
        return ops[op](ops.dequantize(a, first), ops.dequantize(b, second))

    a, b = RNG.integers(128, 256, (2, 16, 16, 16), np.uint8)
    a[0] = 0
    function = yard.jit(lambda *arrays: layer(yard.ops, *arrays), out="numpy")
    for pair in [(1e-21, -1e-21), (1e20, 1e20), (1e35, 1e-35), (1e-35, -1e35)]:
        scales = [np.asarray(each, np.float32) for each in pair]
        y, steps = profiled(yard, function, a, b, *scales)
        assert f"quantized_{op}" in [step.op for step in steps]
        np.testing.assert_allclose(y, layer(unfused.ops, a, b, *scales), 1e-5)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_weights_are_read_as_stored_and_round_nothing_else(yard, dtype):
    x, w = RNG.standard_normal((7, 400), np.float32), RNG.standard_normal((70, 400)).astype(dtype)
    w[0, :3], w[1] = [np.inf, 1, 2], ml_dtypes.finfo(dtype).smallest_subnormal
    layer = yard.jit(lambda x, w: x @ w.T + 1e-44, out="numpy")
    y, steps = profiled(yard, layer, x, yard.put(w))
    assert [x.op for x in steps] == ["matmul"]
    assert_same(y, layer(x, w.astype(np.float32)))


def test_16_bit_filters_are_read_as_stored_too(yard):
    x, bias = (RNG.standard_normal(shape, np.float32) for shape in ((2, 50, 9, 9), 13))
    w = RNG.standard_normal((13, 50, 3, 3)).astype(np.float16)
    layer = yard.jit(lambda *arrays: yard.ops.conv(*arrays, padding=1) * 2, out="numpy")
    y, steps = profiled(yard, layer, x, yard.put(w), bias)
    assert [x.op for x in steps] == ["conv"]
    assert_same(y, layer(x, w.astype(np.float32), bias))


def test_a_model_keeps_no_widened_copy_of_a_16_bit_weight(yard):
    w = RNG.integers(-3, 4, (600, 600)).astype(np.float16)
    text = "cast (float[3, 600] x) => (float[3, 600] y) "
    text += "{ wide = Cast<to = 1>(w)  y = Gemm<transB = 1>(x, wide) }"
    model, x = yard.load_onnx(model_of(text, w=w), "team.cast"), np.ones((3, 600), np.float32)
    y, (step,) = profiled(yard, model, x)
    assert "float16[600,600]" in step.inputs[1]
    assert_same(y, x @ w.T.astype(np.float32))
    yard.remove_op("team.cast")


def test_a_precision_that_is_unknown_is_refused(yard):
    with pytest.raises(opyard.InvalidCall, match=r"precision.*bfloat16"):
        yard.using(precision="half").ops.add(np.ones(2), 1)
