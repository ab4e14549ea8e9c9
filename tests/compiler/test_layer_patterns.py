"""Activations and norms that are spelled out reach a kernel, and give what NumPy gives."""

import math

import ml_dtypes
import numpy as np
import pytest
from scipy import special

import opyard
from opyard_service.registry.declarations import OPTIMIZED, Library
from registry.declaring import serving
from support.metrics import growth
from support.models import assert_matches, load, model, normal
from support.native import F32, c_kernel, each
from support.ops_values import assert_close

pytestmark = pytest.mark.cpu

X, W, B = normal(3, 6, 6), normal(6, seed=1), normal(6, seed=2)
ODD = X.copy()
ODD[0, :3, 1], ODD[1, :4] = (np.nan, np.inf, -np.inf), np.c_[[0, -np.inf, 200, -200]]
ROOT = math.sqrt(2 / math.pi)
LIBRARY = Library()


def mean(x):
    return x.mean(-1, keepdims=True)


def own_kernel(function):
    """In NumPy, so that a plan which is only this step compiles nothing."""

    def own(*arrays, out, **attributes):
        out[...] = function(*(x if x is None else x.astype(float) for x in arrays), **attributes)

    LIBRARY.kernel(function.__name__, priority=OPTIMIZED)(own)
    return function


@own_kernel
def gelu(x, approximate):
    inner = ROOT * (x + 0.044715 * x**3)
    return x * (special.expit(2 * inner) if approximate == "tanh" else special.ndtr(x))


@own_kernel
def silu(x):
    return x * special.expit(x)


@own_kernel
def softmax(x, axis=-1):
    terms = np.exp(x - x.max(axis, keepdims=True))
    return terms / terms.sum(axis, keepdims=True)


@own_kernel
def rms_norm(x, weight, eps):
    return x / np.sqrt(mean(x * x) + eps) * (1 if weight is None else weight)


@own_kernel
def layer_norm(x, weight, bias, eps):
    return rms_norm(x - mean(x), weight, eps) + (0 if bias is None else bias)


SPELLINGS = {
    "gelu": [
        lambda x: 0.5 * x * (1 + special.erf(x / math.sqrt(2))),
        lambda x: (special.erf(0.70710678 * x) + 1.0) * x / 2,
        lambda x: x * (0.5 + 0.5 * special.erf(x / 2**0.5)),
        lambda x: x / 2 * special.erfc(-x / math.sqrt(2)),
        lambda x: 0.5 * x * (1 + np.tanh(ROOT * (x + 0.044715 * x**3))),
        lambda x: x * 0.5 * (np.tanh((x * x * x * 0.044715 + x) * 0.7978845608) + 1),
        lambda x: 0.5 * x * (1 + np.tanh(x * ROOT * (1 + 0.044715 * x * x))),
        lambda x: (0.5 * x * (1 + special.erf(x.astype("f8") / math.sqrt(2)))).astype("f4"),
        lambda x: (x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))).astype("f4"),
    ],
    "silu": [
        lambda x: x / (1 + np.exp(-x)),
        lambda x: 1 / (np.exp(-1.0 * x) + 1) * x,
        lambda x: x * np.reciprocal(1 + np.exp(-x)),
    ],
    "softmax": [
        softmax,
        lambda x: softmax(x, 0),
        lambda x: (e := np.exp(x - x.max(-1)[..., None])) * (1 / e.sum(2))[:, :, None],
        lambda x: np.exp(x - x.max(0)) / np.expand_dims(np.exp(x - x.max(0)).sum(0), 0),
    ],
    "rms_norm": [
        lambda x: rms_norm(x, W, np.finfo(x.dtype).eps),
        lambda x: W * x / np.sqrt(1e-5 + mean(x**2)),
        lambda x: x * (mean(np.square(x)) + 1e-6) ** -0.5,
        lambda x: x / np.sqrt((x * x).sum(-1) / x.shape[-1] + 1e-6)[..., None],
        lambda x: x * (1 / np.sqrt((x * x).sum(-1, keepdims=True) * (1 / 6))) * W[None, None],
    ],
    "layer_norm": [
        lambda x: layer_norm(x, W, B, 1e-5),
        lambda x: B + W * (x - mean(x)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5),
        lambda x: (x - x.mean(-1)[..., None]) * (x.var(-1)[..., None] + 1e-12) ** -0.5 + B,
        lambda x: (x - mean(x)) / x.std(-1, keepdims=True),
    ],
}
LOOKALIKES = [
    lambda x: 0.5 * x * (1 + special.erf(x / 1.4)),
    lambda x: 0.5 * x * (1 + special.erf(x[::-1] / math.sqrt(2))),
    lambda x: 0.5 * x * (1 + np.tanh(ROOT * (x + 0.044715 * x**2))),
    lambda x: x / (1 + np.exp(-1.702 * x)),
    lambda x: x / (1 + np.exp(x)),
    lambda x: x * (gate := 1 / (1 + np.exp(-x))) + gate,
    lambda x: (h := x.astype(np.float16)) / (1 + np.exp(-h)),
    lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True),
    lambda x: (e := np.exp(x - x.max(-1, keepdims=True))) / e.sum(1, keepdims=True),
    lambda x: (e := np.exp(x[0] - x[0].max(-1))) / e.sum(-1),
    lambda x: x / np.sqrt((x * x).mean(-1) + 1e-6)[:, None],
    lambda x: x / np.sqrt(mean(x * x) + 1e-6)[::-1],
    lambda x: x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-6),
    lambda x: x / np.sqrt((x * x).sum(-1, keepdims=True) / 5),
    lambda x: (centred := x - mean(x)) / np.sqrt(mean(centred**2)) + centred,
    lambda x: (x - mean(x)) / (x.std(-1, keepdims=True) + 1e-5),
    lambda x: (x - mean(x)) / np.sqrt(x.var(-1, ddof=1, keepdims=True) + 1e-5),
]


@pytest.fixture(scope="module")
def own(data_dir):
    with serving(data_dir, LIBRARY) as yard:
        yield yard


def reached(plan):
    return [step.op for step in plan.steps if step.kernel == "own"]


def check(actual, function, x):
    with np.errstate(all="ignore"):
        expected = function(x)
    assert_close(actual, expected, expected.dtype, ulps=32, scale=1)


@pytest.mark.parametrize(
    ("op", "function"), [(op, each) for op, group in SPELLINGS.items() for each in group]
)
def test_a_spelling_is_one_call_of_the_kernel(own, op, function):
    jitted = own.jit(function)
    assert [x.op for x in jitted.explain(X).steps if x.kernel != "view"] == [op]
    for x in (X, ODD, X[:2, :5]):
        check(jitted(x), function, x)


@pytest.mark.parametrize("function", LOOKALIKES)
def test_a_lookalike_stays_as_it_is(own, function):
    assert not reached(own.jit(function).explain(X))


def test_it_takes_in_only_what_the_op_can(own):
    def block(x):
        plain = layer_norm(2 * x, None, None, 1e-5)
        return plain * W + B, silu_of(rms_norm(x, x[0], 1e-6)), rms_norm(x + 1, W, 0.5) + plain

    silu_of, jitted = SPELLINGS["silu"][0], own.jit(block)
    assert sorted(reached(jitted.explain(X))) == ["layer_norm", "rms_norm", "rms_norm", "silu"]
    for at, result in enumerate(jitted(X)):
        check(result, lambda x, at=at: block(x)[at], X)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_code_that_casts_to_float32_and_back_calls_the_op_on_its_own_dtype(own, dtype):
    def widened(x):
        return rms_norm(x.astype(np.float32), None, 1e-6).astype(x.dtype)

    jitted, x = own.jit(widened), (300 * X).astype(dtype)
    assert [step.op for step in jitted.explain(x).steps] == ["rms_norm"]
    check(jitted(x), widened, x)


def test_one_plan_serves_every_length_of_a_loop_in_a_registered_op(own):
    def twice(x):
        for _ in range(x.shape[0]):
            x = rms_norm(rms_norm(x, None, 1e-6), None, 0.5)
        return x

    op = own.register_op("t.twice", twice)
    plannings = growth(own.url)
    for x in (normal(n, n + 3) for n in range(2, 7)):
        with own.profile() as steps:
            check(op(x), twice, x)
        assert {step.op for step in steps if step.kernel == "own"} == {"rms_norm"}
    assert plannings("plannings_total") == 2


EXPORTS = {
    "gelu": [
        "y = Gelu(x)",
        'y = Gelu<approximate = "tanh">(x)',
        "a = Div(x, root) b = Erf(a) c = Add(b, one) d = Mul(x, c) y = Mul(d, half)",
        """a = Pow(x, three) b = Mul(a, cubic) c = Add(x, b) d = Mul(c, scale) e = Tanh(d)
           f = Add(e, one) g = Mul(x, half) y = Mul(g, f)""",
    ],
    "silu": ["a = Sigmoid(x) y = Mul(x, a)", "y = Swish(x)"],
    "softmax": [
        "y = Softmax<axis = 1>(x)",
        "a = ReduceMax(x, last) b = Sub(x, a) c = Exp(b) d = ReduceSum(c, last) y = Div(c, d)",
    ],
    "rms_norm": [
        "y = RMSNormalization(x, w)",
        """a = Pow(x, two) b = ReduceMean(a, last) c = Add(b, eps) d = Sqrt(c) e = Div(one, d)
           f = Mul(x, e) y = Mul(w, f)""",
    ],
    "layer_norm": [
        "y = LayerNormalization(x, w, bias)",
        "y, a, b = LayerNormalization(x, w, bias)",
        """a = ReduceMean(x, last) b = Sub(x, a) c = Pow(b, two) d = ReduceMean(c, last)
           e = Add(d, eps) f = Sqrt(e) g = Div(b, f) h = Mul(g, w) y = Add(h, bias)""",
    ],
}
NUMBERS = {"root": 2**0.5, "one": [1], "half": 0.5, "two": [2], "three": 3, "eps": 1e-5}
NUMBERS |= {"cubic": 0.044715, "scale": ROOT, "w": normal(80), "bias": normal(80, seed=1)}


def exported(nodes):
    weights = {name: np.float32(x) for name, x in NUMBERS.items()} | {"last": np.array([-1])}
    used = {name: x for name, x in weights.items() if f"{name})" in nodes or f"{name}," in nodes}
    return model(f"(float[n, m, 80] x) => (float[n, m, 80] y) {{ {nodes} }}", 24, **used)


@pytest.mark.parametrize(
    ("op", "nodes"), [(op, each) for op, group in EXPORTS.items() for each in group]
)
def test_an_export_is_one_call_of_the_kernel(own, op, nodes):
    proto = exported(nodes)
    loaded, x = load(own, proto), normal(2, 3, 80)
    assert [step.op for step in own.explain(loaded.schema.name, x).steps] == [op]
    assert_matches(loaded, proto, x)


def test_a_published_kernel_takes_over_calls_that_were_planned_without_it(open_server):
    function, x = SPELLINGS["silu"][0], normal(7, 9)
    with opyard.connect(open_server.url) as yard:
        jitted = yard.jit(function)
        jitted(x)
        source, when = c_kernel(each("y[i] = x[i] / (1 + expf(-x[i]))")), f"{F32} and size == 63"
        yard.register_kernel("silu", "spelled", source, when=when, priority="optimized")
        with yard.profile() as steps:
            check(jitted(x), function, x)
        assert [step.kernel for step in steps] == ["spelled"]
        assert yard.using(kernel="spelled").jit(function).explain(x).steps[0].kernel == "spelled"
        for plan in (jitted.explain(x[1:]), yard.using(kernel="expansion").explain("silu", x)):
            assert "silu" not in [step.op for step in plan.steps]
        yard.remove_kernel("silu", "spelled")


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("op", "when", "body"),
    [
        (
            "gelu",
            "approximate == 'none'",
            each("y[i] = x[i] / 2 * erfcf(-x[i] * 0.70710678f)"),
        ),
        (
            "rms_norm",
            "inputs == 2",
            each("""const float *row = x + i / 80 * 80, *weight = in[1].data; float sum = 0;
              for (int j = 0; j < 80; j++) sum += row[j] * row[j];
              y[i] = x[i] / sqrtf(sum / 80 + attrs->eps) * weight[i % 80]"""),
        ),
    ],
    ids=["gelu", "rms_norm"],
)
def test_code_and_an_export_that_spell_an_op_out_run_its_kernel_in_c(open_server, op, when, body):
    def function(x):
        return rms_norm(x, NUMBERS["w"], 1e-5) if op == "rms_norm" else SPELLINGS[op][0](x)

    x, proto = normal(2, 3, 80), exported(EXPORTS[op][2 if op == "gelu" else 1])
    when = f"{F32} and x.shape[-1] == 80 and size < 999 and {when}"
    with opyard.connect(open_server.url) as yard:
        loaded = load(yard, proto)
        yard.register_kernel(op, "spelled", c_kernel(body), when=when, priority="optimized")
        with yard.profile() as steps:
            check(yard.jit(function)(x), function, x)
            assert_matches(loaded, proto, x)
        yard.remove_kernel(op, "spelled")
    assert [step.kernel for step in steps] == ["spelled"] * 2
