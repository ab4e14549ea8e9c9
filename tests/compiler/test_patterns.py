"""Attention that is spelled out reaches the attention kernel, and gives what NumPy gives."""

import math

import numpy as np
import pytest

from opyard._array.symbol import xp
from opyard_service.ir.terms import Tensor, applied
from opyard_service.registry.declarations import OPTIMIZED, Library, Published
from opyard_service.registry.forms import Form
from opyard_service.registry.op import Match
from opyard_service.registry.timings import Timing, Timings
from registry.declaring import X, mark_of, marker, serving, unary
from support.ops_values import assert_close

pytestmark = pytest.mark.cpu

RNG = np.random.default_rng(0)
Q, K, V = RNG.standard_normal((3, 2, 3, 20, 8), np.float32)
KEEPS = (RNG.random((20, 20)) < 0.7) & (np.arange(20) != 3)[:, None]  # query 3 sees nothing
ADDS = np.where(KEEPS, 0, -np.inf).astype(np.float32)
LEAST = np.finfo(np.float32).min


def softmax(x, axis=-1):
    terms = np.exp(x - x.max(axis, keepdims=True))
    return terms / terms.sum(axis, keepdims=True)


def zeroed(weights):
    return np.where(np.isnan(weights), 0, weights)


SPELLINGS = {
    "plain": lambda q, k, v: softmax(q @ k.mT) @ v,
    "divided": lambda q, k, v: softmax(q @ k.swapaxes(-1, -2) / math.sqrt(8)) @ v,
    "scaled first": lambda q, k, v: softmax((0.5 * q) @ (k.mT * -0.7)) @ v,
    "added": lambda q, k, v: softmax(q @ k.mT * 0.3 + ADDS) @ v,
    "added first": lambda q, k, v: softmax(ADDS + q @ k.mT) @ v,
    "kept": lambda q, k, v: softmax(np.where(KEEPS, q @ k.mT, -np.inf)) @ v,
    "hidden": lambda q, k, v: softmax(np.where(~KEEPS, -np.inf, q @ k.mT)) @ v,
    "zeroed": lambda q, k, v: zeroed(softmax(q @ k.mT + ADDS)) @ v,
    "backwards": lambda q, k, v: (
        softmax(q[::-1, :, ::-1] @ k[..., ::-1, ::-1].mT + ADDS[::-1, ::-1]) @ v[..., ::-1]
    ),
    "more values": lambda q, k, v: softmax(q[0] @ k[0, :1].mT) @ v,
    "a mask of queries": lambda q, k, v: softmax(np.where(KEEPS[:, :1], q @ k.mT, -np.inf)) @ v,
    "a finite filler": lambda q, k, v: softmax(np.where(KEEPS, q @ k.mT, -1e9)) @ v,
    "the least filler": lambda q, k, v: zeroed(softmax(np.where(~KEEPS, LEAST, q @ k.mT))) @ v,
    "filled first": lambda q, k, v: softmax(np.where(KEEPS, q @ k.mT, -1e4) / 3) @ v,
    "the least added": lambda q, k, v: softmax(q @ k.mT + np.maximum(ADDS, LEAST)) @ v,
    "one query": lambda q, k, v: softmax(q[..., 5:6, :] @ k.mT) @ v,
    "three queries": lambda q, k, v: zeroed(softmax(q[..., 3:6, :] @ k.mT + ADDS[3:6])) @ v,
    "two queries": lambda q, k, v: softmax(np.where(KEEPS[3:5], q[..., 4:6, :] @ k.mT, -1e9)) @ v,
    "shared keys": lambda q, k, v: softmax(q @ k[0, 0].T) @ v[0],
}
LOOKALIKES = {
    "down columns": lambda q, k, v: softmax(q @ k.mT, -2) @ v,
    "a filler of 0": lambda q, k, v: softmax(np.where(KEEPS, q @ k.mT, 0)) @ v,
    "a larger mask": lambda q, k, v: softmax(q[0] @ k[0].mT + np.abs(q @ v.mT)) @ v,
    "weights read twice": lambda q, k, v: (w := softmax(q @ k.mT)) @ v + w[..., :8],
    "scores read twice": lambda q, k, v: softmax(s := q @ k.mT) @ v + s[..., :8],
    "another largest": lambda q, k, v: (
        (e := np.exp(q @ k.mT - q.max(-1, keepdims=True))) / e.sum(-1, keepdims=True) @ v
    ),
    "a vector of values": lambda q, k, v: softmax(q @ k.mT) @ v[0, 0, :, 0],
}


def ops_of(yard, function):
    return [step.op for step in yard.jit(function).explain(Q, K, V).steps]


def check(yard, function, *arrays):
    with np.errstate(all="ignore"):
        expected = function(*(x.astype(np.float64) for x in arrays))
    assert_close(yard.jit(function)(*arrays), expected, "float32", ulps=64, scale=1)


def check_with_odd_values(yard, function):
    check(yard, function, Q, K, V)
    for which in range(3):
        for odd in (np.nan, np.inf, -np.inf):
            arrays = [Q.copy(), K.copy(), V.copy()]
            arrays[which][0, 0, 5, 2] = odd
            check(yard, function, *arrays)
    check(yard, function, np.where(Q > 2, np.nan, Q), K, np.where(V > 2.5, np.inf, V))
    for low in (-np.inf, -(2.0**40)):  # for every score, which is then below a finite filler
        check(yard, function, np.ones_like(Q), np.where(np.arange(8), 0 * K, low), V)


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_becomes_one_step_and_keeps_its_nans(yard, name):
    ops = ops_of(yard, SPELLINGS[name])
    assert "attention" in ops and "matmul" not in ops
    check_with_odd_values(yard, SPELLINGS[name])


def repeated(x, axis):
    spread = np.broadcast_to(np.expand_dims(x, axis + 1), np.insert(x.shape, axis + 1, 2))
    return spread.reshape(*x.shape[:axis], -1, *x.shape[axis + 1 :])


@pytest.mark.parametrize(
    ("widened", "is_shared"),
    [
        (lambda x: np.repeat(x, 2, axis=1), True),
        (lambda x: repeated(x.swapaxes(1, 2), 2).swapaxes(1, 2), True),
        (lambda x: np.tile(x, (1, 2, 1, 1)), False),
    ],
    ids=["repeat", "broadcast", "tile"],
)
def test_keys_that_are_repeated_for_grouped_heads_are_not_copied(yard, widened, is_shared):
    def attend(q, k, v):
        return softmax(q.reshape(2, 6, 10, 8) @ widened(k).mT + ADDS[:10]) @ widened(v)

    assert ("copy" not in ops_of(yard, attend)) == is_shared
    check(yard, attend, Q, K, V)


def plain_attention(q, k, v, mask, *, out, causal, scale):
    """With the op's own rule for a query that sees nothing."""
    scores = q.astype(float) @ k.mT * scale
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    out[...] = np.where(scores.max(-1, keepdims=True) == -np.inf, 0, softmax(scores)) @ v


@pytest.fixture(scope="module")
def with_own_kernel(data_dir):
    library = Library()
    library.kernel("attention", priority=OPTIMIZED + 1)(plain_attention)
    with serving(data_dir, library) as yard:
        yield yard


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[] if x == "kept" else pytest.mark.heavy) for x in SPELLINGS],
)
def test_another_kernel_is_reached_and_its_result_made_the_spellings(with_own_kernel, name):
    with with_own_kernel.profile() as steps:
        with_own_kernel.jit(SPELLINGS[name])(Q, K, V)
    assert "plain_attention" in [step.kernel for step in steps]
    assert "matmul" not in [step.op for step in steps if step.seconds]
    check_with_odd_values(with_own_kernel, SPELLINGS[name])


@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_lookalike_stays_as_it_is(yard, name):
    assert "attention" not in ops_of(yard, LOOKALIKES[name])
    check(yard, LOOKALIKES[name], Q, K, V)


def test_the_softmax_op_is_a_spelling_too_and_explain_says_so(yard):
    plan = yard.jit(lambda q, k, v: yard.ops.softmax(q @ k.mT) @ v).explain(Q, K, V)
    assert [step.op for step in plan.steps] == ["attention"]
    assert "was rebuilt from the ops that spell it out" in str(plan)


@pytest.mark.parametrize("options", [{"fuse": False}, {"kernel": "packed"}], ids=str)
def test_a_caller_can_keep_the_ops_apart(yard, options):
    assert ops_of(yard.using(**options), SPELLINGS["plain"]).count("matmul") == 2


def test_a_pattern_declines_if_its_call_is_invalid_or_it_makes_no_node(data_dir):
    library = Library()
    op = unary(library, "t.marked")
    marker(library, "t.marked", "own", 99, priority=OPTIMIZED)
    op.pattern(applied("sin", Tensor("x")))(lambda x: Match(xp["t.marked"](x)))
    op.pattern(applied("cos", Tensor("x")))(lambda x: Match(xp["t.marked"](x @ x)))
    op.pattern(applied("tan", Tensor("x")))(lambda x: Match(x))
    with serving(data_dir, library) as yard:
        assert mark_of(yard.jit(lambda x: np.sin(-x))(X)) == 99
        check(yard, lambda x: np.cos(-x), X)
        check(yard, lambda x: np.tan(-x), X)


def test_a_kernel_that_is_faster_at_softmax_alone_does_not_break_up_attention(data_dir):
    wins = Timings({}, lambda call, _: Timing(str(call), call.out.size, 1, "expansion", 2))
    forms = frozenset({Form(("float32", "float32"), broadcasts=False, has_loops=False)})
    published = Published(1, 1, True, forms, timings=wins, is_measured=True)
    marker(library := Library(), "softmax", "own", 99, priority=OPTIMIZED, published=published)
    with serving(data_dir, library) as yard:
        for axis, is_attention in ((-1, True), (-2, False)):
            ops = ops_of(yard, lambda q, k, v, axis=axis: yard.ops.softmax(q @ k.mT, axis) @ v)
            assert ("attention" in ops, "softmax" in ops) == (is_attention, not is_attention)
