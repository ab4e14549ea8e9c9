"""Sequences and optionals inside a model, beside ONNX Runtime."""

import numpy as np
import pytest

import opyard
from support.models import assert_matches, load, model, normal

NUMBERS = {"zero": 0, "one": 1, "two": 2, "back": -1, "first": [0], "sizes": [1, 0, 3], "yes": True}


def loaded(yard, nodes, inputs="float[n, m] x", outputs="y"):
    numbers = {name: np.array(each) for name, each in NUMBERS.items()}
    proto = model(f"({inputs}) => ({outputs}) {{ {nodes} }}", **numbers)
    return load(yard, proto), proto


@pytest.mark.parametrize(
    "nodes",
    [
        "s = SplitToSequence(x) y = ConcatFromSequence<axis = 1>(s)",
        "s = SplitToSequence<axis = 1, keepdims = 0>(x) y = ConcatFromSequence<axis = 0>(s)",
        "s = SplitToSequence<keepdims = 0>(x) y = ConcatFromSequence<axis = -1, new_axis = 1>(s)",
        "s = SplitToSequence(x, two) y = SequenceAt(s, back)",
        "s = SplitToSequence(x, two) y = SequenceLength(s)",
        "s = SplitToSequence<axis = -1>(x, sizes) y = SequenceAt(s, one)",
        "s = SplitToSequence(x, two) t = SequenceInsert(s, x, one)"
        "y = ConcatFromSequence<axis = 0>(t)",
        "s = SplitToSequence(x) t = SequenceInsert(s, x, back) u = SequenceErase(t, zero)"
        "y = ConcatFromSequence<axis = 0>(u)",
        "z = Neg(x) s = SequenceConstruct(x, z, x) t = SequenceErase(s) u = Identity(t)"
        "y = ConcatFromSequence<axis = 1, new_axis = 1>(u)",
        "s = SequenceEmpty() t = SequenceInsert(s, x) y = SequenceAt(t, zero)",
        "s = SplitToSequence(x, two) t = SequenceMap(s, s, x) <body = b (float[a, b] p, "
        "float[a, b] q, float[c, d] r) => (float[e, f] o)"
        "{ k = Mul(p, q) o = Concat<axis = 0>(k, r) }>"
        "y = ConcatFromSequence<axis = 0>(t)",
        "o = Optional(x) has = OptionalHasElement(o) y = If(has) <then_branch = t () => (a) "
        "{ a = OptionalGetElement(o) }, else_branch = e () => (b) { b = Neg(x) }>",
        "o = Optional<type = float[2]>() y = OptionalHasElement(o)",
    ],
)
def test_a_container_matches_at_every_length(yard, nodes):
    op, proto = loaded(yard.using(fuse=False), nodes)
    for rows in (1, 2, 5, 6):
        assert_matches(op, proto, normal(rows, 4))


@pytest.mark.parametrize("split", ["x", "x, two"])
def test_a_position_may_be_data(yard, split):
    nodes = f"s = SplitToSequence({split}) at = ArgMax<keepdims = 0>(k) y = SequenceAt(s, at)"
    op, proto = loaded(yard, nodes, "float[n, m] x, float[c] k")
    picks = np.eye(100, dtype=np.float32)
    for at in range(3):
        assert_matches(op, proto, normal(5, 4), picks[at])
    with pytest.raises(opyard.InvalidCall, match=r"out of bounds|has no position 9"):
        op(normal(5, 4), picks[9])


APPENDING = """
    rows = SplitToSequence<keepdims = 0>(x)
    count = SequenceLength(rows)
    start = ReduceMax<keepdims = 0>(x, first)
    empty = SequenceEmpty()
    last, all = Loop(count, yes, start, empty) <body = b (int64 i, bool go, h, s) => (on, new, t) {
        row = SequenceAt(rows, i)
        sum = Add(h, row)
        new = Tanh(sum)
        %s
    }>
    y = ConcatFromSequence<axis = 0, new_axis = %d>(all)
"""


@pytest.mark.parametrize(
    "step",
    [
        "on = Identity(go) t = SequenceInsert(s, new)",
        "on = Identity(go) u = SequenceInsert(s, h) t = SequenceInsert(u, new)",
        "top = ReduceMax<keepdims = 0>(row) sign = Cast<to = 7>(top) on = Less(sign, two)"
        "t = SequenceInsert(s, new)",
        "on = Identity(go) t = Loop(two, yes, s) <body = c (int64 j, bool g, u) => (g2, v)"
        "{ g2 = Identity(g) k = Cast<to = 1>(j) scaled = Mul(new, k)"
        "v = SequenceInsert(u, scaled) }>",
    ],
    ids=["once", "twice", "until", "nested"],
)
@pytest.mark.slow
def test_a_loop_that_appends_is_not_unrolled(yard, step):
    op, proto = loaded(yard, APPENDING % (step, 1))
    for rows in (1, 2, 9, 1500):
        assert_matches(op, proto, normal(rows, 4))
    guards = yard.explain(op.schema.name, normal(9, 4)).guards
    assert [each for each in guards if each.startswith(("n0 ==", "n1 =="))] == []


@pytest.mark.parametrize(
    "step",
    [
        "t = SequenceInsert(s, new, zero)",
        "u = SequenceInsert(s, new) old = SequenceAt(u, zero) t = SequenceInsert(u, old)",
        "end = Unsqueeze(i, first) part = Slice(new, first, end) t = SequenceInsert(s, part)",
        "at = Unsqueeze(i, first) end = Add(at, two) part = Slice(new, at, end)"
        "t = SequenceInsert(s, part)",
        "keep = Less(h, new) part = Compress(new, keep) t = SequenceInsert(s, part)",
        "top = ReduceMax<keepdims = 0>(row) low = ReduceMax<keepdims = 0>(start) c = Less(top, low)"
        "u = SequenceInsert(s, h) t = If(c) <"
        "then_branch = p () => (a) { a = SequenceInsert(u, new) },"
        "else_branch = q () => (b) { b = Identity(u) }>",
    ],
    ids=["prepends", "reads", "ragged", "windows", "masked", "sometimes"],
)
def test_a_loop_may_do_anything_else_with_a_sequence(yard, step):
    op, proto = loaded(yard.using(fuse=False), APPENDING % (f"on = Identity(go) {step}", 0))
    for rows in (1, 2, 5):
        assert_matches(op, proto, normal(rows, 4))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("[culprit] y = SequenceAt(x, zero)", r"takes a sequence, not the tensor float32\[2,3\]"),
        ("s = SequenceConstruct(x) [culprit] y = Shape(s)", "is given no tensor"),
        ("s = SequenceConstruct(x) [culprit] y = SequenceAt(s, one)", "has no position 1"),
        ("[culprit] s = SequenceConstruct(x, one) y = SequenceLength(s)", "float32 and int64"),
        (
            "s = SequenceEmpty() y = Loop(two, yes, s) <body = b (i, go, seq(float) t) => (go, u) "
            "{ [culprit] u = Neg(t) }>",
            "is given no tensor",
        ),
        ("s = SequenceEmpty() [culprit] y = ConcatFromSequence<axis = 0>(s)", "is empty"),
        ("s = SequenceEmpty() [culprit] t = SequenceErase(s) y = SequenceLength(t)", "position -1"),
        ("[culprit] s = SplitToSequence(x, sizes) y = SequenceLength(s)", "does not cut"),
        ("[culprit] s = SplitToSequence(x, zero) y = SequenceLength(s)", "at least 1, not 0"),
        ("o = Optional<type = float>() [culprit] y = OptionalGetElement(o)", "optional is empty"),
    ],
)
def test_a_misused_container_gets_an_error_that_names_the_node(yard, nodes, message):
    with pytest.raises(opyard.InvalidCall, match=f"'culprit'.*{message}"):
        loaded(yard, nodes)[0](normal(2, 3))


@pytest.mark.parametrize("outputs", ["y", "seq(float[n, m]) y"])
def test_a_model_cannot_give_a_sequence(yard, outputs):
    with pytest.raises(opyard.Rejected, match=r"an output .* sequence"):
        loaded(yard, "y = SequenceConstruct(x)", outputs=outputs)
