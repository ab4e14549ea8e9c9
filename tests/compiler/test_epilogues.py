"""A kernel that takes an epilogue runs the elementwise ops after it, and no result changes."""

import numpy as np
import pytest

import opyard
from support import convolution_oracles as oracles
from support.ops_values import FLOATS, assert_same, ordinary, several

pytestmark = pytest.mark.cpu

FLOAT32 = np.dtype("float32")
RESULT = (2, 7, 9, 11)


def values(*shapes, dtype=FLOAT32):
    rng = np.random.default_rng(0)
    return [ordinary(rng, shape, dtype) for shape in shapes]


def steps_of(yard, function, *args):
    return [step.op for step in yard.jit(function).explain(*args).steps]


@pytest.fixture(params=["conv", "matmul"])
def head(request, yard):
    """An op's name, a function of two arrays that gives the shape RESULT, and their shapes."""
    if request.param == "matmul":
        return "matmul", np.matmul, (2, 7, 9, 400), (400, 11)
    return "conv", lambda x, w: yard.ops.conv(x, w, padding=1), (2, 50, 9, 11), (7, 50, 3, 3)


def check(yard, head, tail, *shapes, dtype=FLOAT32):
    """Compares the bits with NumPy's, on the result of the head alone. Gives the steps' ops."""
    _, function, *operands = head
    x, w, *others = values(*operands, *shapes, dtype=dtype)
    alone = yard.using(kernel="packed").jit(function)(x, w)

    def whole(x, w, *others):
        return tail(function(x, w), *others)

    pairs = zip(*map(several, (yard.jit(whole)(x, w, *others), tail(alone, *others))), strict=True)
    for actual, expected in pairs:
        assert_same(actual, expected)
    return steps_of(yard, whole, x, w, *others)


def test_a_residual_block_ends_in_one_step(yard):
    def block(x, weight, bias, mean, var, scale, shift):
        y = yard.ops.conv(x, weight, bias, padding=1)
        return yard.ops.relu(yard.ops.batch_norm(y, mean, var, scale, shift) + x)

    x, weight, bias, mean, var, *affine = values((2, 8, 9, 11), (8, 8, 3, 3), *[(8,)] * 5)
    args = (x, weight, bias, mean, np.abs(var) + 0.5, *affine)
    (step,) = yard.jit(block).explain(*args).steps
    assert (step.op, step.kernel, step.ops[0], step.ops[-1]) == (
        "conv",
        "packed",
        "conv",
        "maximum",
    )
    normalised = oracles.batch_norm(oracles.conv(x, weight, bias, padding=1), *args[3:])
    np.testing.assert_allclose(yard.jit(block)(*args), np.maximum(normalised + x, 0), atol=1e-4)


def test_any_activation_joins(yard, head):
    name, function, *operands = head
    for activation in (
        yard.ops.relu,
        yard.ops.silu,
        yard.ops.gelu,
        lambda y: np.clip(y, 0, 6),
        lambda y: y * np.clip(y / 6 + 0.5, 0, 1),
    ):
        steps = steps_of(yard, lambda x, w, f=activation: f(function(x, w)), *values(*operands))
        assert steps == [name]


@pytest.mark.parametrize("shape", [RESULT, (), (7, 1, 1), (11,), (2, 1, 9, 1)], ids=str)
def test_an_operand_may_broadcast_in_any_way(yard, head, shape):
    assert check(yard, head, lambda y, a: y * a + a, shape) == [head[0]]


@pytest.mark.parametrize(
    "dtype", [pytest.param(d, marks=pytest.mark.heavy) for d in FLOATS if d != FLOAT32], ids=str
)
def test_each_op_rounds_to_its_dtype(yard, head, dtype):
    assert check(yard, head, lambda y, a: y * a + a, RESULT, dtype=dtype) == [head[0]]


def test_there_may_be_several_results_of_other_dtypes(yard, head):
    def tail(y, a):
        return (z := y + a.T), z > 0

    assert check(yard, head, tail, RESULT[::-1]) == [head[0]]


@pytest.mark.parametrize(
    ("tail", "shape"),
    [
        (lambda y, a: y.reshape(14, 3, 33).reshape(-1, 6) * a, (6,)),
        (lambda y, a: -((y + a) * 2).reshape(2, 7, 3, 3, 11) * a, (11,)),
        (lambda y, a: -(y + a).reshape(14, 99), (7, 1, 1)),
    ],
    ids=["merged", "split-after-a-bias", "merged-across-a-bias"],
)
def test_a_reshape_parts_an_epilogue_only_if_an_operand_would_be_spread(yard, head, tail, shape):
    assert check(yard, head, tail, shape) == [head[0], *["negative"] * (len(shape) > 1)]


@pytest.mark.parametrize(
    "tail",
    [
        lambda y, a: (y, y + a),
        lambda y, a: np.max(y + a, axis=-1),
        lambda y, a: y.T + a[0],
        lambda y, a: y + a[:3, None, None, None, None],
    ],
    ids=["read-elsewhere", "reduced", "transposed", "broadcast"],
)
def test_a_result_that_is_needed_in_another_way_stays_apart(yard, head, tail):
    steps = check(yard, head, tail, (11,))
    assert steps[0] == head[0] and len(steps) > 1


def test_the_result_never_overwrites_what_the_kernel_reads(yard):
    def twice(x, w):
        x = np.negative(x)
        return np.negative(yard.ops.conv(x, w, padding=1) + x)[..., ::-1]

    x, w = (np.round(each) for each in values((1, 4, 70, 70), (4, 4, 3, 3)))
    expected = (oracles.conv(x, w, padding=1) + x)[..., ::-1]
    np.testing.assert_array_equal(yard.jit(twice)(x, w), expected)


def test_two_branches_meet_in_the_later_one(yard):
    def branches(x, v, w):
        return yard.ops.conv(x, v) * 2 + yard.ops.conv(x, w) * 3

    x, v, w = (np.round(each) for each in values((1, 4, 30), (5, 4, 3), (5, 4, 3)))
    assert steps_of(yard, branches, x, v, w) == ["conv", "conv"]
    np.testing.assert_array_equal(yard.jit(branches)(x, v, w), oracles.conv(x, 2 * v + 3 * w))


def test_an_error_in_an_epilogue_is_raised(yard, head):
    name, function, *operands = head

    def looked_up(x, w, table):
        return np.take(table, function(x, w).astype(np.int64))

    args = values(*operands, (3,))
    assert steps_of(yard, looked_up, *args) == [name]
    with pytest.raises(opyard.InvalidCall) as caught:
        yard.jit(looked_up)(*args)
    assert isinstance(caught.value, IndexError)


@pytest.mark.parametrize("failing", [0, 1])
def test_an_error_in_one_of_two_alike_layers_names_its_own_line(yard, head, failing):
    name, function, *operands = head

    def layers(x, w, v, table):
        first = np.take(table, function(x, w).astype(np.int64))
        second = np.take(table, function(x, v).astype(np.int64))
        return first, second

    x, w, table = values(*operands, (3,))
    args = (x, w * (failing == 0), w * (failing == 1), table)
    assert steps_of(yard, layers, *args) == [name, name]
    line = layers.__code__.co_firstlineno + 1 + failing
    with pytest.raises(IndexError, match=f"test_epilogues.py:{line}:"):
        yard.jit(layers)(*args)


def test_a_new_shape_needs_no_compile(yard):
    def sources(*shapes):
        layer = yard.jit(lambda x, w, b: yard.ops.relu(yard.ops.conv(x, w, stride=len(b)) + b))
        return [step.source for step in layer.explain(*values(*shapes)).steps]

    assert sources((1, 3, 9, 9), (4, 3, 3, 3), (4, 1, 1)) == sources((5, 2, 40), (2, 2, 1), (2, 1))


def test_nothing_joins_when_fusion_is_off(yard):
    tuned = yard.using(kernel="packed", fuse=False)
    steps = steps_of(tuned, lambda x, w: -tuned.ops.conv(x, w), *values((1, 3, 9), (4, 3, 3)))
    assert steps == ["conv", "negative"]
