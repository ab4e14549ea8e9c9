"""Verification accepts right kernels of many kinds, and rejects wrong ones."""

import re

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

import opyard
from support.models import normal
from support.native import DOUBLE, F32, SMALL, c_kernel, each, new_op, publish, ran

heavy = pytest.mark.heavy
MODEST = f"{F32} and size <= 5000"
ROWS = """const int64_t width = in[0].shape[in[0].ndim - 1];
  for (int64_t row = 0; width && row < n / width; row++, x += width, y += width)"""
SOFTMAX = f"""{ROWS} {{
    float most = -INFINITY, sum = 0;
    for (int64_t i = 0; i < width; i++) most = fmaxf(most, x[i]);
    for (int64_t i = 0; i < width; i++) sum += y[i] = opyard_expf(x[i] - most);
    for (int64_t i = 0; i < width; i++) y[i] /= sum;
  }}"""
LAYER_NORM = f"""const float *weight = in[1].data, *bias = in[2].data;
  {ROWS} {{
    float mean = 0, variance = 0;
    for (int64_t i = 0; i < width; i++) mean += x[i];
    mean /= width;
    for (int64_t i = 0; i < width; i++) variance += (x[i] - mean) * (x[i] - mean);
    const float scale = 1 / sqrtf(variance / width + attrs->eps);
    for (int64_t i = 0; i < width; i++)
      y[i] = (x[i] - mean) * scale * (weight ? weight[i] : 1) + (bias ? bias[i] : 0);
  }}"""
GATHER = """const in1_t *at = in[1].data;
  const int64_t length = in[0].size;
  for (int64_t i = 0; i < n; i++) {
    CHECK;
    y[i] = x[at[i] < 0 ? at[i] + length : at[i]];
  }"""


@pytest.fixture(scope="module")
def yard(open_server):
    with opyard.connect(open_server.url) as client:
        yield client


def by_mine(yard, op, *args, **kwargs):
    return yard.using(kernel="mine").ops[op](*args, **kwargs)


def rejection(yard, op, body, when=SMALL, before="", **options):
    kernels = yard.kernels(op)
    with pytest.raises(opyard.Rejected) as caught:
        yard.register_kernel(op, "wrong", c_kernel(body, before), when=when, **options)
    assert yard.kernels(op) == kernels
    return str(caught.value)


# Right kernels


def test_softmax_is_accepted_and_runs_at_any_rank(yard):
    report = publish(yard, "softmax", SOFTMAX, f"{MODEST} and axis == -1")
    assert 0 < report.max_error < 3e-5
    for x in (normal(7), normal(2, 3, 4, 5)):
        assert_allclose(by_mine(yard, "softmax", x), softmax(x, -1), rtol=1e-5)


@heavy
def test_a_norm_is_verified_with_and_without_each_optional_input(yard):
    unless_both = f"if (in[1].data || in[2].data) {{ {LAYER_NORM} }}"
    assert "wrote nothing" in rejection(yard, "layer_norm", unless_both)
    publish(yard, "layer_norm", LAYER_NORM, MODEST)
    x, row = normal(3, 8), normal(8)
    plain = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    assert_allclose(by_mine(yard, "layer_norm", x), plain, atol=1e-5)
    assert_allclose(by_mine(yard, "layer_norm", x, row), plain * row, atol=1e-5)
    assert_allclose(by_mine(yard, "layer_norm", x, bias=row), plain + row, atol=1e-5)


@heavy
def test_a_plain_running_sum_is_accepted_for_the_lengths_that_it_gets_right(yard):
    op = new_op(yard, lambda x: (x * x).sum())
    body = "SUM sum = 0; for (int64_t i = 0; i < in[0].size; i++) sum += x[i] * x[i]; *y = sum;"
    when, x = f"{F32} and ndim == 1", normal(2**22)
    (note,) = publish(yard, op, body.replace("SUM", "float"), when).notes
    assert "over 100,000 long" in note
    assert ran(yard, op, x[:100_000]) == "mine@1"
    assert_allclose(yard.ops[op](x), np.square(x, dtype=float).sum(), rtol=1e-5)
    assert not publish(yard, op, body.replace("SUM", "double"), when, replace=True).notes
    assert ran(yard, op, x) == "mine@2"


@heavy
def test_the_usual_formulas_for_gelu_are_accepted_each_for_its_own_attribute(yard):
    exact = each("y[i] = x[i] / 2 * (1 + opyard_erff(x[i] * 0.70710678f))")
    tanh = each("y[i] = x[i] / 2 * (1 + tanhf(0.79788456f * (x[i] + 0.044715f * powf(x[i], 3))))")
    publish(yard, "gelu", f"if (attrs->approximate[0] == 't') {tanh} else {exact}", MODEST)
    op = new_op(yard, lambda x, *, how="none": yard.ops.gelu(x, approximate=how))
    assert "how='tanh'" in rejection(yard, op, exact)


@heavy
def test_a_plain_matmul_is_accepted(yard):
    body = """const float *b = in[1].data;
      const int64_t depth = in[0].shape[1], width = in[1].shape[1];""" + each(
        "y[i] = 0; for (int k = 0; k < depth; k++)"
        " y[i] += x[i / width * depth + k] * b[k * width + i % width]"
    )
    publish(yard, "matmul", body, f"{F32} and x1.ndim == 2 and x2.ndim == 2 and size < 70000")
    a, b = normal(5, 7), normal(7, 3)
    assert_allclose(by_mine(yard, "matmul", a, b), a @ b, atol=1e-5)


@pytest.mark.parametrize(
    "dtypes",
    [
        [np.int8, np.float16],
        pytest.param([np.uint64, ml_dtypes.bfloat16, np.complex64], marks=heavy),
    ],
)
def test_one_source_is_built_for_each_dtype(yard, dtypes):
    op, names = new_op(yard, lambda x: x + x + x), [np.dtype(each).name for each in dtypes]
    body = each("y[i] = store_out0(load_in0(x[i]) + load_in0(x[i]) + load_in0(x[i]))")
    publish(yard, op, body, f"dtype in {names} and size <= 64")
    for dtype in dtypes:
        x = np.array([1, 2, 100], dtype)
        assert_array_equal(by_mine(yard, op, x), x + x + x, strict=True)


@heavy
def test_attributes_of_each_type_reach_the_kernel(yard):
    attrs = {"flag": True, "count": 2, "default": 0.5, "mode": "a", "ints": [1], "floats": [0.5]}
    op = new_op(yard, None, signature="(n)->(8)", attrs=attrs)
    body = """const double seen[] = {attrs->flag, attrs->count, attrs->default_, attrs->mode[1],
      attrs->ints.size, attrs->ints.data[1], attrs->floats.data[0], OPYARD_ABI};"""
    x = normal(3)
    case = ((x,), np.array([1, 2, 0.5, 0, 1, 0, 0.5, 1], np.float32))
    publish(yard, op, body + each("y[i] = seen[i % 8]"), cases=[case])
    given = dict(zip(attrs, [False, -7, 2.5, "AB", [4, 5, 6], [1.5]], strict=True))
    assert yard.ops[op](x, **given).tolist() == [0, -7, 2.5, ord("B"), 3, 5, 1.5, 1]


@heavy
def test_a_kernel_has_its_scratch_and_several_outputs(yard):
    op = new_op(yard, lambda x: (x + x, x > 0))
    body = "float *held = scratch; out1_t *signs = out[1].data;" + each("held[i] = x[i]")
    body += each("y[i] = 2 * held[i], signs[i] = held[i] > 0")
    publish(yard, op, body, scratch="4 * size")
    doubled, signs = by_mine(yard, op, x := normal(9))
    assert_array_equal(doubled, x + x)
    assert_array_equal(signs, x > 0, strict=True)
    assert "past the end of scratch" in rejection(yard, op, body, scratch="2 * size")


@heavy
def test_a_variadic_op_is_verified_for_several_counts(yard):
    body = """for (int at = 0; at < OPYARD_INPUTS; y += in[at++].size)
      memcpy(y, in[at].data, sizeof *y * in[at].size);"""
    publish(yard, "concat", body, f"{SMALL} and axis == -ndim", "#include <string.h>")
    for count in (2, 4):
        parts = [normal(rows + 1, 3) for rows in range(count)]
        assert_array_equal(by_mine(yard, "concat", parts), np.concatenate(parts))


@heavy
def test_a_body_with_weights_is_a_reference(yard):
    weights = np.array([1, -2, 3], np.float32)
    op = new_op(yard, lambda x: x @ weights)
    publish(yard, op, each("y[i] = x[3 * i] - 2 * x[3 * i + 1] + 3 * x[3 * i + 2]"))
    assert_allclose(by_mine(yard, op, x := normal(4, 3)), x @ weights, atol=1e-5)


@heavy
def test_a_kernel_that_takes_indices_must_refuse_a_bad_one(yard):
    op = new_op(yard, lambda x, at: np.take(x, at))
    when = f"{SMALL} and at.dtype == 'int64' and x.size > 0"
    wrapping = GATHER.replace("CHECK", "if (at[i] < -length || at[i] >= length) continue")
    assert "must fail with a code" in rejection(yard, op, wrapping, when)
    publish(
        yard, op, GATHER.replace("CHECK", "if (at[i] < -length || at[i] >= length) return 1"), when
    )
    x = normal(5)
    assert_array_equal(by_mine(yard, op, x, np.array([4, -2])), x[[4, -2]])
    with pytest.raises(opyard.KernelFailed, match="code 1"):
        by_mine(yard, op, x, np.array([5]))


VECTORS = """typedef float Eight __attribute__((vector_size(32), aligned(32)));
  for (int64_t i = 0; i < n / 8; i++) ((Eight *)y)[i] = 2 * ((const Eight *)x)[i];"""


@heavy
@pytest.mark.parametrize(
    ("when", "body", "shape"),
    [
        ("100000 <= size < 300000", f"\n#pragma omp parallel for\n{DOUBLE}", (100_000,)),
        ("size % 8 == 0 and size < 5000", VECTORS, (3, 8)),
        ("x.shape[-1] == 768 and size < 50000", DOUBLE, (2, 768)),
        ("x.shape == (16, 48, 96)", DOUBLE, (16, 48, 96)),
        ("ndim == 7 and size < 5000", DOUBLE, (2,) * 7),
    ],
    ids=["large", "whole vectors", "one length", "one shape", "a far rank"],
)
def test_calls_are_found_for_a_narrow_condition(yard, when, body, shape):
    publish(yard, op := new_op(yard), body, f"{F32} and {when}")
    assert_array_equal(by_mine(yard, op, x := normal(*shape)), x + x)
    assert ran(yard, op, normal(3)) != "mine@1"


def test_a_kernel_that_cannot_broadcast_is_never_asked_to(yard):
    body = "const float *b = in[1].data;" + each("y[i] = x[i] - b[i]")
    assert "that broadcast" in publish(yard, "subtract", body).notes[0]
    x = normal(4, 5)
    assert ran(yard, "subtract", x, x) == "mine@1"
    for other in (x[0], 2.0):
        assert_array_equal(yard.ops.subtract(x, other), x - other)


def test_an_op_with_no_reference_needs_cases_and_its_next_kernel_inherits_them(yard):
    op = new_op(yard, None, signature="(n),(n)->()")
    dot = "const in1_t *b = in[1].data; *y = 0; for (int i = 0; i < in[0].size; i++) *y += TERM;"
    right, (a, b) = dot.replace("TERM", "x[i] * b[i]"), normal(2, 6)
    assert "Give cases=" in rejection(yard, op, right)
    assert "is right" in rejection(yard, op, right, cases=[((a, b), a @ b + 1)])
    assert "loop dimensions" in publish(yard, op, right, cases=[((a, b), a @ b)]).notes[0]
    assert_allclose(yard.ops[op](b, b), b @ b, rtol=1e-6)
    with pytest.raises(opyard.NoKernel, match="not verified on"):
        yard.ops[op](normal(2, 6), normal(2, 6))
    assert "is right" in rejection(yard, op, dot.replace("TERM", "x[i] + b[i]"))


# Wrong kernels


def wrong(name, body, says, smallest=None, *marks):
    return pytest.param(body, says, smallest, id=name, marks=marks)


STALE = """static float last[64]; static int64_t size = -1;
  if (n != size) for (size = 0; size < n; size++) last[size] = 2 * x[size];"""
TWO_AXES = "for (int64_t i = 0; i < in[0].shape[0] * in[0].shape[1]; i++) if (n) y[i] = 2 * x[i];"


@pytest.mark.parametrize(
    ("body", "says", "smallest"),
    [
        wrong("writes nothing", "", "wrote nothing", 1),
        wrong("repeats its last result", STALE + each("y[i] = last[i]"), "is right", 1),
        wrong("drops the tail", each("if (n < 8 || i < n / 8 * 8) y[i] = 2 * x[i]"), "nothing", 9),
        wrong("negative", each("y[i] = 2 * fabsf(x[i])"), "is right", 1, heavy),
        wrong("NaN", each("y[i] = isnan(x[i]) ? 0 : 2 * x[i]"), "where nan is right", 1),
        wrong("infinite", each("y[i] = isinf(x[i]) ? NAN : 2 * x[i]"), "inf is right", 1, heavy),
        wrong(
            "huge",
            each("y[i] = fabsf(x[i]) > 1e6 && isfinite(x[i]) ? 0 : 2 * x[i]"),
            "gave 0",
            None,
            heavy,
        ),
        wrong("empty", f"if (!n) return 3; {DOUBLE}", "the code 3", 0, heavy),
        wrong("assumes two axes", TWO_AXES, "wrote nothing", None, heavy),
        wrong("off by 1e-3", each("y[i] = 2.002f * x[i]"), "is right", 1),
        wrong("off by 1e-4 at 0", each("y[i] = x[i] ? 2 * x[i] : 1e-4f"), "0.0 is right", 1, heavy),
        wrong("overruns", DOUBLE + "y[n] = 0;", r"past the end of out\[0\]", 0),
        wrong("underruns", DOUBLE + "y[-1] = 0;", r"before the start of out\[0\]", 0, heavy),
        wrong("changes its input", DOUBLE + each("((float *)x)[i] = 1"), "changed its input", 1),
        wrong("reads its output", each("y[i] += 2 * x[i]"), "is right", 1, heavy),
        wrong("reads scratch", each("y[i] = 2 * x[i] + *(float *)scratch"), "is right", 1, heavy),
        wrong("crashes", "*(volatile int *)0 = 1;", "SIGSEGV"),
        wrong("exits", "exit(0);", "ended its process", None, heavy),
        wrong("hangs", "pause();", "did not return within 3 s", None, heavy),
        wrong("eats memory", "void *volatile p = malloc(3ul << 30); return p ? 0 : 9;", "code 9"),
    ],
)
def test_a_wrong_kernel_is_rejected_with_the_smallest_input(yard, body, says, smallest):
    includes = "#include <stdlib.h>\n#include <unistd.h>"
    message = rejection(yard, new_op(yard), body, before=includes, scratch=4)
    assert re.search(says, message), message
    assert "\n  x = " in message
    if smallest is not None:
        lengths = re.findall(r"\d+", re.search(r"float32\[(.*?)\]", message)[1])
        assert np.prod(list(map(int, lengths))) == smallest, message


@heavy
def test_a_kernel_that_is_wrong_only_when_large_is_rejected_at_the_first_wrong_size(yard):
    body = each("y[i] = i < 200000 ? 2 * x[i] : 0")
    assert "float32[200001]" in rejection(yard, new_op(yard), body, f"{F32} and ndim == 1")


@heavy
def test_a_kernel_that_is_wrong_for_one_dtype_is_rejected(yard):
    when = "dtype in ('float32', 'float64') and size <= 64"
    assert "float64[" in rejection(yard, new_op(yard), each("y[i] = 2 * (float)x[i]"), when)


def scaled(x, *, factor=2.0):
    return x * factor


@heavy
def test_a_kernel_that_ignores_an_attribute_is_rejected_unless_its_condition_fixes_it(yard):
    op = new_op(yard, scaled)
    assert "factor=" in rejection(yard, op, DOUBLE)
    publish(yard, op, DOUBLE, f"{SMALL} and factor == 2")
    assert_array_equal(yard.ops[op](x := normal(3), factor=3.0), 3 * x)


@heavy
def test_a_kernel_that_ignores_the_axis_is_rejected(yard):
    assert re.search(r"axis=(0|1|-2)", rejection(yard, "softmax", SOFTMAX))


@heavy
@pytest.mark.parametrize(
    ("op", "loose", "right"),
    [
        ("log1p", "logf(1 + x[i])", "log1pf(x[i])"),
        ("expm1", "expf(x[i]) - 1", "expm1f(x[i])"),
        ("exp", "x[i] < -16 ? 0 : expf(x[i])", "opyard_expf(x[i])"),
        ("round", "roundf(x[i])", "rintf(x[i])"),
        ("sin", "fabsf(x[i]) < 1e-6 ? 0 : sinf(x[i])", "sinf(x[i])"),
        ("erf", "1 - erfcf(x[i])", "opyard_erff(x[i])"),
    ],
)
def test_a_built_in_function_must_be_right_on_small_values_and_ties(yard, op, loose, right):
    assert "is right" in rejection(yard, op, each(f"y[i] = {loose}"), MODEST)
    assert publish(yard, op, each(f"y[i] = {right}"), MODEST, dry_run=True).max_error < 3e-5


def test_an_overrun_that_only_passes_poison_along_is_rejected(yard):
    blocks = "for (int64_t i = 0; i < (n + 7) / 8 * 8; i++) y[i] = x[i] + 1;"
    assert "past the end of out[0]" in rejection(yard, new_op(yard, lambda x: x + 1), blocks)


@heavy
def test_a_rejection_says_when_the_body_overflows(yard):
    op = new_op(yard, lambda x: np.log(1 + np.exp(x.astype(np.float32))))
    stable = each("y[i] = x[i] > 20 ? x[i] : log1pf(expf(x[i]))")
    assert "register a stable body" in rejection(yard, op, stable)
