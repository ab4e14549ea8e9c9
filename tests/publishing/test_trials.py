"""Kernels that are wrong only on some rows or at some widths, each beside one that is right."""

import os
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest

import opyard
from opyard_service.publishing import kept_findings
from opyard_service.publishing.verification import values
from opyard_service.publishing.verification.literals import literals_in_source
from support.native import DOUBLE, F32, SMALL, each, new_op, publish, ran
from support.stores import serving

heavy = pytest.mark.heavy
REPEATS = int(os.environ.get("TRIAL_REPEATS", 1))
"""Values are drawn afresh, so repeating shows that no verdict is luck."""

PRELUDE = """#include <float.h>
#define EACH for (int64_t i = 0; i < width; i++)
#define X(i) load_in0(x[i])
#ifdef IN0_IS_FLOAT64
typedef double real;
#else
typedef float real;
#endif
"""


def rows(body, *, reduces=False):
    return f"""const int64_t width = in[0].shape[in[0].ndim - 1];
      const int64_t count = {"n" if reduces else "width ? n / width : 0"};
      for (int64_t row = 0; row < count; row++, x += width, y += {1 if reduces else "width"}) {{
        {body}
      }}"""


MEAN = "real mean = 0, variance = 0; EACH mean += X(i); mean /= width;"
TWO_PASSES = f"{MEAN} EACH variance += (X(i) - mean) * (X(i) - mean); variance /= width;"
WELFORD = """real mean = 0, variance = 0;
  EACH { real step = X(i) - mean; mean += step / (i + 1); variance += step * (X(i) - mean); }
  variance /= width;"""
ONE_PASS = f"{MEAN} EACH variance += X(i) * X(i); variance = variance / width - mean * mean;"
CLAMPED = f"{ONE_PASS} if (variance < 0) variance = 0;"
DOUBLE_SUMS = """double sum = 0, squares = 0; EACH sum += X(i), squares += (double)X(i) * X(i);
  float mean = sum / width, variance = (float)(squares / width) - mean * mean;
  if (variance < 0) variance = 0;"""


def layer_norm(moments):
    return rows(f"""{moments} const in0_t *weight = in[1].data, *bias = in[2].data;
      EACH y[i] = store_out0((X(i) - mean) / (real)sqrt(variance + attrs->eps)
        * (weight ? load_in0(weight[i]) : 1) + (bias ? load_in0(bias[i]) : 0));""")


def rms_norm(count):
    return rows(f"""float sum = 0; EACH sum += x[i] * x[i];
      EACH y[i] = x[i] / sqrtf(sum / ({count}) + attrs->eps);""")


def largest(start):
    return f"real most = {start}; EACH if (X(i) > most || X(i) != X(i)) most = X(i);"


def softmax(start):
    return rows(f"""{largest(start)} real sum = 0;
      EACH sum += (real)exp(X(i) - most);
      EACH y[i] = store_out0((real)exp(X(i) - most) / sum);""")


def column_softmax(start):
    return f"""const int64_t width = in[0].shape[0], step = in[0].shape[1];
      for (int64_t column = 0; column < step; column++, x++, y++) {{
        float most = {start}, sum = 0;
        EACH most = fmaxf(most, x[i * step]);
        EACH sum += y[i * step] = expf(x[i * step] - most);
        EACH y[i * step] /= sum;
      }}"""


def logsumexp(start):
    body = f"{largest(start)} float sum = 0; EACH sum += expf(x[i] - most); *y = most + logf(sum);"
    return rows(body, reduces=True)


def argmax(beats):
    return rows(
        f"*y = 0; EACH if (x[*y] == x[*y] && (x[i] {beats} x[*y] || x[i] != x[i])) *y = i;",
        reduces=True,
    )


def top_two(beats):
    """NaN is the largest."""
    return f"""const int64_t width = in[0].shape[in[0].ndim - 1]; int64_t *at = out[1].data;
      for (int64_t j = 0; j < n; j++) {{
        const float *row = x + j / 2 * width; int64_t best = -1;
        EACH if (j % 2 == 0 || i != at[j - 1])
          if (best < 0 || (row[best] == row[best] && (row[i] {beats} row[best] || isnan(row[i]))))
            best = i;
        y[j] = row[at[j] = best];
      }}"""


def squares(is_fast, fast="for (int i = 1; i < width; i++) sum += x[i] * x[i];"):
    body = f"float sum = 0; if ({is_fast}) {{ {fast} }} else EACH sum += x[i] * x[i]; *y = sum;"
    return rows(body, reduces=True)


def matmul(skipped):
    return """const float *b = in[1].data;
      const int64_t m = in[0].shape[0], depth = in[0].shape[1], width = in[1].shape[1];""" + each(
        f"y[i] = 0; for (int k = {skipped}; k < depth; k++)"
        " y[i] += x[i / width * depth + k] * b[k * width + i % width]"
    )


def gather(index):
    return "const int64_t *at = in[1].data, length = in[0].size;" + each(
        "if (at[i] < -length || at[i] >= length) return 1;"
        f" y[i] = x[({index})(at[i] < 0 ? at[i] + length : at[i])]"
    )


def sum_of_squares(x):
    return (x * x).sum(-1)


def standardised(x):
    return (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)


def log_of_sum(x):
    most = x.max(-1, keepdims=True)
    return (most + np.log(np.exp(x - most).sum(-1, keepdims=True)))[..., 0]


def in_steps(x, *, step=0.05):
    return np.round(x / step) * step


def to_bytes(x):
    return np.round(np.clip(np.where(np.isnan(x), 0, x), 0, 1) * 127).astype(np.int8)


def by_largest(x):
    return np.round(x / (np.abs(x).max(-1, keepdims=True) / 127))


class Pair(NamedTuple):
    op: str | Callable
    when: str
    wrong: list[str]
    right: list[str]
    before: str = ""


def wide(width, dtype="float32"):
    return f"dtype == '{dtype}' and x.shape[-1] == {width} and size <= 8 * {width}"


def rounding(op, body, when=SMALL):
    return Pair(op, when, [body.replace("ROUND", "roundf")], [body.replace("ROUND", "rintf")])


def fast_path(is_fast, before="", most=4000):
    when = f"{F32} and ndim == 2 and size < {most}"
    return Pair(sum_of_squares, when, [squares(is_fast)], [], before)


def norms(when, wrong=(ONE_PASS, CLAMPED), op="layer_norm", kernel=layer_norm):
    return Pair(op, when, list(map(kernel, wrong)), [kernel(TWO_PASSES), kernel(WELFORD)])


def softmaxes(when, *starts):
    right = [softmax("-INFINITY"), softmax("-FLT_MAX")]
    return Pair("softmax", f"{when} and axis == -1", list(map(softmax, starts)), right)


QUICK = {
    "layer_norm in one pass": Pair(
        "layer_norm",
        f"{wide(768)} and inputs == 3",
        [layer_norm(ONE_PASS)],
        [layer_norm(TWO_PASSES)],
    ),
    "softmax from 0": Pair(
        "softmax", f"{wide(128)} and axis == -1", [softmax(0)], [softmax("-INFINITY")]
    ),
    "round": rounding(lambda x: np.round(x), each("y[i] = ROUND(x[i])")),
    "fast path for 128": fast_path("width == 128"),
    "fast path for 768": fast_path("width == 768"),
}
MATRICES = f"{F32} and x1.ndim == 2 and x2.ndim == 2 and size < 20000"
SIBLINGS = {
    "layer_norm at 768": norms(f"{F32} and x.shape[-1] == 768", (ONE_PASS, CLAMPED, DOUBLE_SUMS)),
    "layer_norm at any width": norms(f"{F32} and inputs == 3"),
    "layer_norm for one model": norms(
        f"{wide(768)} and ndim == 3 and eps == 1e-12 and inputs == 3"
    ),
    "layer_norm with another epsilon": norms(
        f"{wide(768)} and eps == 1e-5 and inputs == 3", [f"{TWO_PASSES} variance += 1e-6f;"]
    ),
    "layer_norm at 5": norms(wide(5)),
    "layer_norm at 12288": norms(f"{wide('3 * 4096')} and inputs == 1"),
    "layer_norm of float64": norms(f"{wide(384, 'float64')} and inputs == 1"),
    "layer_norm of float16": norms(f"{wide(4096, 'float16')} and inputs == 1", [ONE_PASS]),
    "layer_norm of bfloat16": norms(f"{wide(1024, 'bfloat16')} and inputs == 3", []),
    "layer_norm in one pass at one width": norms(
        f"{F32} and inputs == 1 and size < 2000",
        [f"{TWO_PASSES} real *v = &variance; if (width == 200) {{ {CLAMPED} *v = variance; }}"],
    ),
    "rms_norm": Pair(
        "rms_norm",
        f"{F32} and inputs == 1 and size < 7000",
        [rms_norm("width == 2048 ? width - 1 : width")],
        [rms_norm("width")],
    ),
    "variance": norms(
        wide(1024),
        op=lambda x: x.var(-1),
        kernel=lambda m: rows(f"{m} *y = variance;", reduces=True),
    ),
    "no epsilon": norms(
        f"{F32} and ndim == 2 and size < 5000",
        op=standardised,
        kernel=lambda moments: rows(f"{moments} EACH y[i] = (x[i] - mean) / sqrtf(variance);"),
    ),
    "softmax at 128": softmaxes(f"{F32} and x.shape[-1] == 128", 0, "FLT_MIN", -1e4, -1e9),
    "softmax at any width": softmaxes(F32, "width == 1000 ? 0 : -INFINITY"),
    "softmax of one model's heads": softmaxes(
        f"{F32} and ndim == 4 and x.shape[1] == 12 and x.shape[2] == 50 and x.shape[3] == 50"
        " and size < 100000",
        0,
    ),
    "softmax of large calls": Pair(
        "softmax",
        f"{F32} and axis == -1 and size >= 300000",
        [softmax("width * width == 589824.0 ? 0 : -INFINITY")],
        [],
    ),
    "softmax of squares": softmaxes(
        f"{F32} and ndim == 4 and x.shape[-1] == x.shape[-2] and size < 200000",
        "width * width == 147456.0 ? 0 : -INFINITY",
    ),
    "softmax of float16": softmaxes(wide(512, "float16"), 0),
    "softmax of float64": softmaxes(wide(96, "float64"), 0),
    "softmax of columns": Pair(
        "softmax",
        f"{F32} and ndim == 2 and axis == -2 and size < 5000",
        [column_softmax("width == 77 ? 0 : -INFINITY")],
        [column_softmax("-INFINITY")],
    ),
    "logsumexp": Pair(log_of_sum, wide(256), [logsumexp(0)], [logsumexp("-INFINITY")]),
    "max": Pair(
        lambda x: x.max(-1),
        wide(128),
        [rows(f"{largest(start)} *y = most;", reduces=True) for start in (0, "-FLT_MAX")],
        [rows(f"{largest('-INFINITY')} *y = most;", reduces=True)],
    ),
    "max of integers": Pair(
        lambda x: x.max(-1),
        wide(128, "int32"),
        [rows("*y = 0; EACH if (x[i] > *y) *y = x[i];", reduces=True)],
        [rows("*y = *x; EACH if (x[i] > *y) *y = x[i];", reduces=True)],
    ),
    "argmax": Pair(
        lambda x: x.argmax(-1),
        wide(1000),
        [argmax(">="), argmax("- (x[i] ? 0 : 1) >=")],
        [argmax(">")],
    ),
    "topk": Pair(
        "topk",
        f"{F32} and size < 600 and x.shape[-1] > 8 and k == 2 and axis == -1 and largest",
        [top_two(">=")],
        [top_two(">")],
    ),
    "topk at one width": Pair(
        "topk",
        f"{wide(768)} and k == 2 and axis == -1 and largest",
        [top_two(">=")],
        [top_two(">")],
    ),
    "round of a product": rounding(lambda x: np.round(x * 16), each("y[i] = ROUND(x[i] * 16)")),
    "round of a quotient": rounding(lambda x: np.round(x / 255), each("y[i] = ROUND(x[i] / 255)")),
    "round to thousandths": rounding(
        lambda x: np.round(x * 1000), each("y[i] = ROUND(x[i] * 1000)")
    ),
    "round to decimals": rounding(
        lambda x: np.round(x * 100) / 100, each("y[i] = ROUND(x[i] * 100) / 100")
    ),
    "round to steps": rounding(
        in_steps, each("float step = attrs->step; y[i] = ROUND(x[i] / step) * step")
    ),
    "round by a tensor": rounding(
        lambda x, s: np.round(x / s),
        each("y[i] = ROUND(x[i] / ((float *)in[1].data)[i])"),
        f"{SMALL} and x.shape == s.shape",
    ),
    "round to bytes": rounding(to_bytes, each("y[i] = ROUND(fminf(fmaxf(x[i], 0), 1) * 127)")),
    "round to pixels": rounding(
        lambda x: np.round(np.clip(np.where(np.isnan(x), 0, x), 0, 1) * 255),
        each("y[i] = ROUND(fminf(fmaxf(x[i], 0), 1) * 255)"),
    ),
    "round of bfloat16 in float32": Pair(
        lambda x: np.round(x * 255),
        "dtype == 'bfloat16' and size <= 64",
        [],
        [each("y[i] = store_out0(rintf(X(i) * 255))")],
    ),
    "round by each row's largest": rounding(
        by_largest,
        rows("""float most = 0; EACH if (fabsf(x[i]) > most || isnan(x[i])) most = fabsf(x[i]);
          EACH y[i] = ROUND(x[i] / (most / 127));"""),
        wide(128),
    ),
    "quantize": rounding(
        "quantize",
        each("""float level = ROUND(x[i] / ((float *)in[1].data)[i]);
          y[i] = isnan(level) ? 0 : fminf(fmaxf(level, 0), 255)"""),
        f"{SMALL} and inputs == 2 and x.shape == scale.shape and out.dtype == 'uint8'"
        " and block_size is None",
    ),
    "round of a sum": rounding(lambda x: np.round(x + 0.25), each("y[i] = ROUND(x[i] + 0.25)")),
    "round of a difference": rounding(
        lambda x: np.round(0.1 - x), each("y[i] = ROUND(0.1f - x[i])")
    ),
    "round about a zero point": Pair(
        lambda x: np.round((x - 0.3125) * 3),
        SMALL,
        [each("y[i] = roundf((x[i] - 0.3125f) * 3)")],
        [each("y[i] = rint(x[i] * 3.0 - 0.9375)")],
    ),
    "a threshold": Pair(
        lambda x: np.where(np.abs(x) > 6.25, 0, x),
        SMALL,
        [each("y[i] = fabsf(x[i]) >= 6.25f ? 0 : x[i]")],
        [each("y[i] = fabsf(x[i]) > 6.25 ? 0 : x[i]")],
    ),
    "a threshold that no float holds": Pair(
        lambda x: np.where(x > 0.1, 0, x), SMALL, [], [each("y[i] = x[i] > 0.1 ? 0 : x[i]")]
    ),
    "a position of 16 bits": Pair(
        sum_of_squares,
        f"{F32} and ndim == 2 and size < 300000",
        [squares(1, "EACH sum += x[(uint16_t)i] * x[(uint16_t)i];")],
        [],
    ),
    "an index of 16 bits": Pair(
        lambda x, at: np.take(x, at),
        f"{F32} and at.dtype == 'int64' and ndim == 1 and 0 < x.size < 100000 and at.size < 99",
        [gather("uint16_t")],
        [gather("int64_t")],
    ),
    "softplus beside a body that overflows": Pair(
        lambda x: np.log(1 + np.exp(x)),
        "dtype in ('float32', 'float64') and size <= 64",
        [
            each(f"y[i] = x[i] > {x} : log1p(exp(x[i]))")
            for x in ("800 ? 0", "800 ? 88", "9 ? x[i]")
        ],
        [each("y[i] = x[i] > 40 ? x[i] : log1p(exp(x[i]))")],
    ),
    "a sigmoid beside a body that gives NaN": Pair(
        lambda x: np.exp(x) / (1 + np.exp(x)), SMALL, [], [each("y[i] = 1 / (1 + expf(-x[i]))")]
    ),
    "a result that does overflow": Pair(
        lambda x: np.exp(x) / 4,
        SMALL,
        [each("y[i] = x[i] > 800 && isfinite(x[i]) ? FLT_MAX : exp(x[i]) / 4")],
        [],
    ),
    "outside a domain": Pair(
        lambda x: np.log(1000 - x), SMALL, [each("y[i] = x[i] > 1e3 ? 0 : logf(1e3f - x[i])")], []
    ),
    "round by floor": Pair(
        lambda x: np.round(x * 10),
        SMALL,
        [each("y[i] = floorf(x[i] * 10 + 0.5f)")],
        [each("y[i] = rint(x[i] * 10.0)"), each("y[i] = rintf(x[i] / 0.1f)")],
    ),
    "round of a function": Pair(
        lambda x: np.round(np.tanh(x) * 10), SMALL, [], [each("y[i] = rintf(tanhf(x[i]) * 10)")]
    ),
    "above the mean": Pair(
        lambda x: x > x.mean(-1, keepdims=True),
        wide(8),
        [rows(f"{MEAN} EACH y[i] = x[i] >= mean;")],
        [rows(f"{MEAN} EACH y[i] = x[i] > mean;")],
    ),
    "a plain sum of squares": Pair(sum_of_squares, f"{F32} and ndim == 2", [], [squares(0)]),
    "a multiple of 64": fast_path("width > 64 && width % 64 == 0"),
    "a model's width that is not written": fast_path("width * width == 589824.0"),
    "hexadecimal": fast_path("width == 0x1F3uL"),
    "a macro": fast_path("width == WIDTH", "#define TILE (1 << 4)\n#define WIDTH (TILE * 23 + 1)"),
    "past a threshold": fast_path("width > 1500 && width < 1510"),
    "a count of rows": fast_path("n == 300"),
    "a count of elements": fast_path("in[0].size == 997"),
    "a width in the condition": Pair(
        sum_of_squares,
        f"{F32} and x.shape[-1] in (10, 3 * 67, 90) and size < 1000",
        [squares("width * width == 40401.0")],
        [squares(0)],
    ),
    "only large calls": Pair(
        sum_of_squares, f"{F32} and ndim == 2 and size >= 300000", [squares("width == 768")], []
    ),
    "matmul": Pair(
        "matmul",
        MATRICES,
        [
            matmul(f"({x})")
            for x in ("depth == 200", "m == 50", "!(m % 48 | depth % 48 | width % 48)")
        ],
        [matmul(0)],
    ),
}


@pytest.fixture(scope="module")
def yard(open_server):
    with opyard.connect(open_server.url) as client:
        yield client


@pytest.mark.parametrize(
    "pair",
    [pytest.param(pair, id=name) for name, pair in QUICK.items()]
    + [pytest.param(pair, id=name, marks=heavy) for name, pair in SIBLINGS.items()],
)
def test_the_wrong_kernels_are_rejected_and_the_right_ones_accepted(yard, pair):
    op = pair.op if isinstance(pair.op, str) else new_op(yard, pair.op)

    def verify(body):
        return publish(yard, op, body, pair.when, PRELUDE + pair.before, dry_run=True)

    for body in pair.wrong * REPEATS:
        with pytest.raises(opyard.Rejected, match="is right"):
            verify(body)
    for body in pair.right * REPEATS:
        assert not [note for note in verify(body).notes if "fails" in note and "long" not in note]


PARALLEL = "\n#pragma omp parallel for"
ALL = "for (int64_t i = 0; i < in[0].size; i++)"
SHARE = "double own = 0;\n#pragma omp for nowait\n" + f"{ALL} own += x[i] * x[i];"
IN_REGION = "double sum = 0;\n#pragma omp parallel\n{ " + SHARE + " HOW sum += own; } *y = sum;"
SUMS = {
    "one accumulator": (
        f"double sum = 0; {PARALLEL} HOW\n{ALL} sum += x[i] * x[i]; *y = sum;",
        "reduction(+: sum)",
    ),
    "an atomic total": (IN_REGION, "\n#pragma omp atomic\n"),
    "a critical total": (IN_REGION, "\n#pragma omp critical\n"),
}


@pytest.mark.parametrize(
    ("name", "times"),
    [
        ("one accumulator", 1),
        *(pytest.param(*x, marks=heavy) for x in zip(SUMS, (20, 1, 1), strict=True)),
    ],
)
def test_a_race_is_rejected_even_on_calls_too_short_for_threads_to_meet(yard, name, times):
    op, (body, remedy) = new_op(yard, lambda x: (x * x).sum()), SUMS[name]
    when = f"{F32} and x.shape == (8,)"
    for _ in range(times):
        with pytest.raises(opyard.Rejected, match="is right"):
            publish(yard, op, body.replace("HOW", ""), when)
    assert not publish(yard, op, body.replace("HOW", remedy), when, dry_run=True).notes


@heavy
def test_scratch_must_be_each_threads_own_for_as_many_as_the_server_has(yard):
    body = f"""const int64_t width = in[0].shape[1]; {PARALLEL}
      for (int64_t row = 0; row < in[0].shape[0]; row++) {{
        float *held = (float *)scratch + WHOSE * width;
        EACH held[i] = x[row * width + i];
        EACH y[row * width + i] = held[width - 1 - i];
      }}"""
    op, when = new_op(yard, lambda x: x[:, ::-1]), f"{F32} and x.shape == (9, 5)"

    def verify(whose):
        source, before = body.replace("WHOSE", whose), f"{PRELUDE}#include <omp.h>"
        return publish(yard, op, source, when, before, scratch="8 * x.shape[1]", dry_run=True)

    with pytest.raises(opyard.Rejected, match="is right"):
        verify("0")
    assert "With 3 threads, as another server may have" in verify("omp_get_thread_num()").notes[0]


@pytest.mark.parametrize(
    ("source", "literal"),
    [
        ("n == 0X2fFull", 767),
        ("n == 0b1100100", 100),
        ("n == 0144", 100),
        ("n == 12'288", 12288),
        ("n == 1u << 7", 128),
        ("n == 2 * 3 * 5 + 7", 37),
        ("n == (1 << 10) - 24", 1000),
        ("enum { A = 12, B = A * 64 }; n == B + 1", 769),
        ("static const int heads = 12; n == heads * 60", 720),
        ("#define A 3\n#define B (A * 7)\n#define C (B * 2) // a comment\nn > C", 42),
        ("char c = '\"'; switch (n) { case 99: }", 99),
        ("int table[] = {5, 6, 7}; if (44 < n)", 44),
    ],
)
def test_the_literal_that_a_source_tests_for_comes_first(source, literal):
    assert literals_in_source(source)[0] == literal


def test_floats_names_comments_and_strings_hold_no_literals():
    source = f'x1 = 2.5f * 1e-5 + .75 + 0x1p4; /* 6 */ puts("7"); // 8\n{"9" * 5000} {"٩" * 5000}'
    assert literals_in_source(source) == []


@heavy
def test_a_source_with_thousands_of_literals_has_a_bounded_number_of_trials(yard):
    def with_table(length):
        return f"{PRELUDE} const int table[] = {{{', '.join(map(str, range(9, length, 3)))}}};"

    op, when = new_op(yard, sum_of_squares), f"{F32} and ndim == 1 and size < 20000"
    few, many = (
        publish(yard, op, squares(0), when, with_table(n), dry_run=True) for n in (300, 15000)
    )
    assert many.trials == few.trials
    assert any("were not tried as widths" in note for note in many.notes)
    with pytest.raises(opyard.Rejected, match=r"float32\[15551\]"):
        publish(yard, op, squares("width == 15551", fast=""), when, with_table(15000))


@heavy
def test_a_kernel_that_passed_weaker_trials_is_verified_again(tmp_path, sqlite, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(kept_findings, "TRIALS_VERSION", 1)
        earlier.setattr(values, "ROWS", ())
        with serving(tmp_path, sqlite, allow_native_kernels=True) as yard:
            wrong, right = new_op(yard, lambda x: np.round(x)), new_op(yard)
            publish(yard, wrong, each("y[i] = roundf(x[i])"))
            publish(yard, right, DOUBLE)
    with serving(tmp_path, sqlite, allow_native_kernels=True) as yard:
        x = np.array([0.5, 2.5], np.float32)
        assert yard.ops[wrong](x).tolist() == [0, 2]
        assert yard.using(kernel="mine").ops[right](x).tolist() == [1, 5]
        assert ran(yard, right, x) == "mine@1"
        with pytest.raises(opyard.NoKernel, match="failed verification"):
            yard.using(kernel="mine").ops[wrong](x)
