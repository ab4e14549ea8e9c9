"""Right C kernels of many kinds, and the wrong ones that small edits make of them."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import NamedTuple

import ml_dtypes
import numpy as np
from scipy import special

from support.native import F32, c_kernel

PRELUDE = """#include <omp.h>
#include <string.h>
#define LEAST(a, b) ((a) < (b) ? (a) : (b))
"""
LENGTHS = """const int64_t width = in[0].shape[in[0].ndim - 1];
  int64_t rows = 1;
  for (int axis = 0; axis < in[0].ndim - 1; axis++) rows *= in[0].shape[axis];
"""
ROWS = "for (int64_t r = 0; r < rows; r++)"
ROW = "for (int64_t i = 0; i < width; i++)"
PARALLEL = "\n#pragma omp parallel for\n"


def normal(rng, shape):
    return [rng.standard_normal(shape, np.float32)]


def spread(rng, shape):
    return [4 * rng.standard_normal(shape, np.float32)]


def two(rng, shape):
    return list(rng.standard_normal((2, *shape), np.float32))


def halves(rng, shape):
    """With many ties. In turn, a row's largest is at its start, at its end, and at both."""
    x = (rng.integers(-20, -4, shape) / 2).astype(np.float32)
    x[..., 0::3, 0] = x[..., 1::3, -1] = x[..., 2::3, 0] = x[..., 2::3, -1] = -0.5
    return [x]


def with_vectors(count, dtype=np.float32):
    def inputs(rng, shape):
        vectors = rng.standard_normal((count, shape[-1]))
        return [each.astype(dtype) for each in (rng.normal(0.1, 0.05, shape), *vectors)]

    return inputs


def integers(dtype, count=1):
    info = np.iinfo(dtype)
    return lambda rng, shape: list(rng.integers(info.min, info.max, (count, *shape), dtype))


class Kernel(NamedTuple):
    """In `body`, the first input x has `rows` of `width`, and the first output y has n elements."""

    oracle: Callable
    """NumPy code, which is also the op's body unless the op is `built_in`."""
    body: str
    edits: dict[str, tuple[str, str]]
    """By kind of fault: some text, and what takes its place."""
    inputs: Callable = normal
    """Gives realistic ones, for a shape of the first."""
    when: str = F32
    built_in: str | None = None
    attrs: Mapping = MappingProxyType({})
    scratch: str = "0"
    shape: tuple[int, int] = (9, 37)
    """Of a first input. A wrong kernel is wrong on it."""

    @property
    def source(self):
        return c_kernel(LENGTHS + self.body, PRELUDE)

    @property
    def condition(self):
        """The bound keeps verification short."""
        return f"{self.when} and ndim >= 1 and size <= 40000"


def elementwise(formula):
    return f"{ROWS} {ROW} {{ const float v = x[r * width + i]; y[r * width + i] = {formula}; }}"


def by_rows(code, *, reduces=False, threads=False):
    to = "r" if reduces else "r * width"
    pointers = f"const in0_t *row = x + r * width; out0_t *to = y + {to};"
    return f"{PARALLEL * threads}{ROWS} {{ {pointers}\n{code} }}"


def gelu(x, approximate="none"):
    inner = math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)
    return x * (special.expit(inner) if approximate == "tanh" else special.ndtr(x))


def rms_norm(x, weight):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight


def layer_norm(x, weight, bias):
    deviation = np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    return (x - x.mean(-1, keepdims=True)) / deviation * weight + bias


def axpy(x, other, *, a=1.5):
    return a * x + other


def margin(x):
    ordered = np.sort(x, axis=-1)
    return ordered[..., -1] - ordered[..., -2]


def attention(q, k, v):
    return special.softmax(q @ k.mT / math.sqrt(q.shape[-1]), -1) @ v


HALF_RMS_NORM = Kernel(
    rms_norm,
    by_rows(f"""const in1_t *weight = in[1].data; float sum = 0;
      {ROW} sum += load_in0(row[i]) * load_in0(row[i]);
      const float scale = 1 / sqrtf(sum / width + attrs->eps);
      {ROW} to[i] = store_out0(load_in0(row[i]) * scale * load_in1(weight[i]));"""),
    {"accumulator": ("sum +=", "sum ="), "constant": ("load_in1(weight[i])", "weight[i]")},
    with_vectors(1, np.float16),
    "dtype == 'float16' and inputs == 2",
    "rms_norm",
)
SCALE_AND_SHIFT = f"""const in0_t *weight = in[1].data, *bias = in[2].data;
  {ROW} to[i] = (row[i] - mean) / sqrt(squares / width + attrs->eps) * weight[i] + bias[i];"""
LAST_AXIS = f"{F32} and axis == -1"
SAME_SHAPES = "x.shape == other.shape and other.dtype == dtype"

KERNELS = {
    "silu": Kernel(
        lambda x: x * special.expit(x),
        elementwise("v / (1 + opyard_expf(-v))"),
        {"constant": ("(1 +", "(1.001f +")},
        built_in="silu",
    ),
    "gelu by erf": Kernel(
        gelu,
        elementwise("0.5f * v * (1 + opyard_erff(v * 0.70710678f))"),
        {"constant": ("0.70710678f", "0.7f")},
        when=f"{F32} and approximate == 'none'",
        built_in="gelu",
    ),
    "gelu by tanh": Kernel(
        gelu,
        elementwise("0.5f * v * (1 + tanhf(0.79788456f * (v + 0.044715f * v * v * v)))"),
        {"constant": ("0.044715f", "0.047415f")},
        when=f"{F32} and approximate == 'tanh'",
        built_in="gelu",
        attrs={"approximate": "tanh"},
    ),
    "hardswish": Kernel(
        lambda x: x * np.clip(x + 3, 0, 6) / 6,
        elementwise("v * (v < -3 ? 0 : v > 3 ? 6 : v + 3) / 6"),
        {"comparison": ("v < -3", "v < 0"), "constant": ("v > 3 ?", "v > 6 ?")},
        spread,
    ),
    "a stable softplus": Kernel(
        lambda x: np.log(1 + np.exp(x)),
        elementwise("v > 20 ? v : log1pf(expf(v))"),
        {"comparison": ("v > 20", "v < 20"), "constant": ("20", "4")},
        spread,
    ),
    "rounding": Kernel(
        lambda x: np.round(x + 1),
        elementwise("rintf(v + 1)"),
        {"comparison": ("rintf", "roundf")},
        halves,
    ),
    "axpy in vectors": Kernel(
        axpy,
        by_rows("""typedef float Eight __attribute__((vector_size(32), aligned(4)));
          const float *other = (const float *)in[1].data + r * width, a = attrs->a;
          int64_t i = 0;
          for (; i + 8 <= width; i += 8)
            *(Eight *)(to + i) = a * *(const Eight *)(row + i) + *(const Eight *)(other + i);
          for (; i < width; i++) to[i] = a * row[i] + other[i];"""),
        {
            "tail": ("a * row[i] + other[i]", "row[i] + other[i]"),
            "bound": ("i + 8 <= width", "i + 1 <= width"),
            "constant": ("attrs->a", "1.5f"),
        },
        two,
        f"{F32} and {SAME_SHAPES}",
        attrs={"a": -0.5},
    ),
    "rms_norm of float16": HALF_RMS_NORM,
    "rms_norm of bfloat16": HALF_RMS_NORM._replace(
        inputs=with_vectors(1, ml_dtypes.bfloat16), when="dtype == 'bfloat16' and inputs == 2"
    ),
    "layer_norm in threads": Kernel(
        layer_norm,
        by_rows(
            f"""float mean = 0, squares = 0;
              {ROW} mean += row[i];
              mean /= width;
              {ROW} squares += (row[i] - mean) * (row[i] - mean);
              {SCALE_AND_SHIFT}""",
            threads=True,
        ),
        {
            "constant": ("squares / width", "squares / (width - 1)"),
            "another constant": ("attrs->eps", "1e-6"),
            "accumulator": ("float mean = 0,", "static float mean = 0; float"),
        },
        with_vectors(2),
        f"{F32} and inputs == 3",
        "layer_norm",
    ),
    "layer_norm of float64 by Welford": Kernel(
        layer_norm,
        by_rows(f"""double mean = 0, squares = 0;
          {ROW} {{
            const double step = row[i] - mean;
            mean += step / (i + 1), squares += step * (row[i] - mean);
          }}
          {SCALE_AND_SHIFT}"""),
        {"accumulator": ("double mean", "float mean"), "constant": ("(i + 1)", "(i + 2)")},
        with_vectors(2, np.float64),
        "dtype == 'float64' and inputs == 3",
        "layer_norm",
    ),
    "softmax": Kernel(
        lambda x: special.softmax(x, -1),
        by_rows(f"""float most = -INFINITY, sum = 0;
          {ROW} most = row[i] > most ? row[i] : most;
          {ROW} sum += to[i] = opyard_expf(row[i] - most);
          {ROW} to[i] /= sum;"""),
        {
            "accumulator": ("-INFINITY", "0"),
            "another accumulator": ("sum = 0", "sum = 0.1f"),
            "comparison": ("> most", "< most"),
        },
        lambda rng, shape: [normal(rng, shape)[0] - 200],
        LAST_AXIS,
        "softmax",
    ),
    "log_softmax with a running maximum": Kernel(
        lambda x: special.log_softmax(x, -1),
        by_rows(f"""float most = -INFINITY; double sum = 0;
          {ROW} {{
            if (row[i] > most) sum *= exp((double)most - row[i]), most = row[i];
            if (row[i] != -INFINITY) sum += expf(row[i] - most);
          }}
          {ROW} to[i] = row[i] - most - log(sum);"""),
        {"accumulator": ("sum *=", "sum +="), "comparison": ("!= -INFINITY", "> 0")},
        when=LAST_AXIS,
        built_in="log_softmax",
    ),
    "sum in eight lanes": Kernel(
        lambda x, axis: x.sum(axis),
        by_rows(
            """float lanes[8] = {0}, sum = 0;
              int64_t i = 0;
              for (; i + 8 <= width; i += 8) for (int j = 0; j < 8; j++) lanes[j] += row[i + j];
              for (; i < width; i++) sum += row[i];
              for (int k = 0; k < 8; k++) sum += lanes[k];
              *to = sum;""",
            reduces=True,
        ),
        {
            "tail": ("sum += row[i]", "sum = row[i]"),
            "bound": ("k < 8", "k < 7"),
            "accumulator": ("{0}", "{1}"),
        },
        when=f"{LAST_AXIS} and out.dtype == 'float32'",
        built_in="sum",
        attrs={"axis": -1},
    ),
    "a total in threads": Kernel(
        lambda x: (x * x).sum(),
        f"""double sum = 0;\n#pragma omp parallel for reduction(+: sum)
          {ROWS} {ROW} sum += x[r * width + i] * x[r * width + i];
          *y = sum;""",
        {"accumulator": ("reduction(+: sum)", "firstprivate(sum) lastprivate(sum)")},
    ),
    "a dot product from the end": Kernel(
        lambda x, other: (x * other).sum(-1),
        by_rows(
            f"""const float *other = (const float *)in[1].data + r * width; float sum = 0;
              {ROW} sum += row[width - 1 - i] * other[width - 1 - i];
              *to = sum;""",
            reduces=True,
        ),
        {"accumulator": ("float sum", "int sum"), "bound": ("other[width - 1 - i]", "other[i]")},
        two,
        f"{F32} and {SAME_SHAPES}",
    ),
    "max": Kernel(
        lambda x: x.max(-1),
        by_rows(
            f"*to = -INFINITY; {ROW} if (row[i] > *to || isnan(row[i])) *to = row[i];", reduces=True
        ),
        {"accumulator": ("-INFINITY", "0"), "comparison": ("> *to", "< *to")},
        halves,
    ),
    "argmax": Kernel(
        lambda x: x.argmax(-1),
        by_rows(
            f"""*to = 0;
              {ROW} if (!isnan(row[*to]) && (row[i] > row[*to] || isnan(row[i]))) *to = i;""",
            reduces=True,
        ),
        {"comparison": ("] > row", "] >= row")},
        halves,
    ),
    "the lead of the best": Kernel(
        margin,
        by_rows(
            f"""float best = -INFINITY, next = -INFINITY;
              {ROW} {{
                if (isnan(row[i])) {{ best = NAN; break; }}
                if (row[i] > best) next = best, best = row[i];
                else if (row[i] > next) next = row[i];
              }}
              *to = best - next;""",
            reduces=True,
        ),
        {"comparison": ("> next)", "> next && row[i] < best)")},
        halves,
    ),
    "matmul in tiles": Kernel(
        np.matmul,
        f"""const int64_t columns = in[1].shape[1]; const float *b = in[1].data;
          float *panel = scratch;
          for (int64_t left = 0; left < columns; left += 8) {{
            const int64_t wide = LEAST(8, columns - left);
            for (int64_t k = 0; k < width; k++) for (int j = 0; j < 8; j++)
              panel[8 * k + j] = j < wide ? b[k * columns + left + j] : 0;
            for (int64_t top = 0; top < rows; top += 4) {{
              const int64_t high = LEAST(4, rows - top);
              float sums[4][8] = {{0}};
              {ROW} for (int r = 0; r < high; r++) for (int j = 0; j < 8; j++)
                sums[r][j] += x[(top + r) * width + i] * panel[8 * i + j];
              for (int r = 0; r < high; r++)
                memcpy(y + (top + r) * columns + left, sums[r], wide * sizeof *y);
            }}
          }}""",
        {
            "tail": ("left < columns", "left + 8 <= columns"),
            "another tail": ("top < rows", "top + 4 <= rows"),
            "a wide tail": ("wide * sizeof", "8 * sizeof"),
            "accumulator": ("float sums", "static float sums"),
        },
        lambda rng, shape: normal(rng, shape) + normal(rng, (shape[-1], 13)),
        f"{F32} and x1.ndim == 2 and x2.ndim == 2",
        "matmul",
        scratch="32 * x1.shape[1]",
    ),
    "attention": Kernel(
        attention,
        f"""const int64_t keys = in[1].shape[0], values = in[2].shape[1];
          const float *k = in[1].data, *v = in[2].data, scale = 1 / sqrt(width ? width : 1);
          {PARALLEL}{ROWS} {{
            float *scores = (float *)scratch + r * keys, most = -INFINITY, sum = 0;
            for (int64_t key = 0; key < keys; key++) {{
              float score = 0;
              {ROW} score += x[r * width + i] * k[key * width + i];
              scores[key] = score * scale;
              if (scores[key] > most || isnan(score)) most = scores[key];
            }}
            if (most == -INFINITY) most = 0, sum = 1;
            for (int64_t j = 0; j < keys; j++) sum += scores[j] = expf(scores[j] - most);
            for (int64_t c = 0; c < values; c++) {{
              float mixed = 0;
              for (int64_t j = 0; j < keys; j++) mixed += scores[j] * v[j * values + c];
              y[r * values + c] = mixed / sum;
            }}
          }}""",
        {"constant": ("sqrt(width ?", "sqrt(keys ? keys : width ?")},
        lambda rng, shape: normal(rng, shape) + two(rng, (11, shape[-1])),
        f"{F32} and inputs == 3 and max(q.ndim, k.ndim, v.ndim) == 2 and not causal"
        " and scale is None and queries * keys <= 40000",
        "attention",
        scratch="4 * queries * keys",
    ),
    "a running sum": Kernel(
        lambda x: np.cumsum(x, axis=-1),
        by_rows(f"double sum = 0; {ROW} to[i] = sum += row[i];"),
        {"accumulator": ("double sum", "static double sum")},
    ),
    "second differences": Kernel(
        lambda x: x[..., 2:] - 2 * x[..., 1:-1] + x[..., :-2],
        f"""{ROWS} for (int64_t i = 2; i < width; i++) {{
          const float *at = x + r * width + i;
          *y++ = at[0] - 2 * at[-1] + at[-2];
        }}""",
        {"constant": ("at[-2]", "at[-1]"), "bound": ("i = 2", "i = 3")},
    ),
    "a transpose in blocks": Kernel(
        lambda x: x.mT,
        """for (int64_t top = 0; top < rows; top += 8)
          for (int64_t left = 0; left < width; left += 8)
            for (int64_t r = top; r < LEAST(top + 8, rows); r++)
              for (int64_t i = left; i < width && i < left + 8; i++)
                y[i * rows + r] = x[r * width + i];""",
        {"tail": ("left < width", "left + 8 <= width"), "bound": ("top + 8,", "top + 7,")},
        when=f"{F32} and ndim == 2",
    ),
    "embeddings": Kernel(
        lambda table, ids: np.take(table, ids, axis=0),
        f"""const int64_t *ids = in[1].data;
          for (int64_t j = 0; j < in[1].size; j++) {{
            if (ids[j] < -rows || ids[j] >= rows) return 1;
            const int64_t r = ids[j] < 0 ? ids[j] + rows : ids[j];
            {ROW} y[j * width + i] = x[r * width + i];
          }}""",
        {"comparison": ("ids[j] < 0", "ids[j] < -1"), "constant": ("ids[j] + rows", "-ids[j] - 1")},
        lambda rng, shape: [*normal(rng, shape), np.r_[-1, rng.integers(0, shape[0], 11)]],
        f"{F32} and ndim == 2 and ids.dtype == 'int64'",
    ),
    "a hash of int32": Kernel(
        lambda x: (x * 40503 + 7) ^ (x >> 13),
        by_rows(f"{ROW} to[i] = (row[i] * 40503 + 7) ^ (row[i] >> 13);"),
        {"constant": ("40503", "40530"), "comparison": ("(row[i] >>", "((uint32_t)row[i] >>")},
        integers(np.int32),
        "dtype == 'int32'",
    ),
    "a remainder of int64": Kernel(
        lambda x: x % 10,
        by_rows(f"{ROW} to[i] = row[i] % 10 + (row[i] % 10 < 0 ? 10 : 0);"),
        {"comparison": ("10 < 0", "10 <= 0")},
        integers(np.int64),
        "dtype == 'int64'",
    ),
    "a saturating sum of int8": Kernel(
        lambda x, other: np.clip(x.astype(np.int16) + other, -128, 127).astype(np.int8),
        by_rows(f"""const int8_t *other = (const int8_t *)in[1].data + r * width;
          {ROW} {{
            const int sum = row[i] + other[i];
            to[i] = sum > 127 ? 127 : sum < -128 ? -128 : sum;
          }}"""),
        {"accumulator": ("const int sum", "const int8_t sum"), "constant": ("? -128", "? -127")},
        integers(np.int8, 2),
        f"dtype == 'int8' and {SAME_SHAPES}",
    ),
}


def _mutants(kernel: Kernel) -> Iterator[tuple[str, str]]:
    """Wrong bodies, by kind of fault."""
    for kind, (old, new) in kernel.edits.items():
        yield kind, kernel.body.replace(old, new, 1)
    *_, last = re.finditer(r"\bi < width\b", kernel.body)
    yield "one short", f"{kernel.body[: last.end()]} - 1{kernel.body[last.end() :]}"


def _at_one_width(right: Kernel, wrong: Kernel, width: int) -> Kernel:
    """As a float, the width is not among the integers of the source, which verification tries."""
    body = f"if (width == {width}.0) {{ {wrong.body} }} else {{ {right.body} }}"
    return right._replace(body=body, shape=(right.shape[0], width))


WRONG = {
    f"{name}: {kind}": kernel._replace(body=body)
    for name, kernel in KERNELS.items()
    for kind, body in _mutants(kernel)
}
# A new kernel is tried on the shapes of recent calls, so each has a width of its own.
WRONG_AT_ONE_WIDTH = {
    name: _at_one_width(KERNELS[name.partition(":")[0]], wrong, 601 + 2 * number)
    for number, (name, wrong) in enumerate(WRONG.items())
}
