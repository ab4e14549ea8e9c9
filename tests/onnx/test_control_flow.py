"""`If`, `Loop` and `Scan`, beside ONNX Runtime."""

import numpy as np
import pytest

import opyard
from support.models import assert_matches, load, model, normal
from support.random_control_flow import draw

NUMBERS = {
    "zero": np.int64(0),
    "one": np.int64(1),
    "two": np.int64(2),
    "first": np.array([0]),
    "half": np.float32(0.5),
    "yes": np.bool_(True),
}


def loaded(yard, text, opset=18, **weights):
    proto = model(text, opset, **{k: np.asarray(x) for k, x in (NUMBERS | weights).items()})
    return load(yard, proto), proto


def plan_of(yard, op, *inputs):
    return yard.explain(op.schema.name, *inputs)


def ops_of(yard, op, *inputs):
    return [step.op for step in plan_of(yard, op, *inputs).steps]


BRANCH = """(float[n, 3] x) => (y) {
    total = ReduceSum<keepdims = 0>(x)
    is_large = Greater(total, half)
    y = If(is_large) <
        then_branch = t () => (a) { a = MatMul(x, w) },
        else_branch = e () => (b) { b = %s }
    >
}"""


def test_an_if_on_data_is_one_plan_if_its_branches_agree(yard):
    op, proto = loaded(yard, BRANCH % "Neg(x)", w=normal(3, 3))
    for x in (normal(4, 3), -normal(4, 3), abs(normal(9, 3)), normal(0, 3)):
        assert_matches(op, proto, x)
    assert "cond" in ops_of(yard, op, normal(4, 3))


@pytest.mark.parametrize("other", ["Concat<axis = 0>(x, x)", "ReduceMax(x)", "Compress(x, mask)"])
def test_an_if_on_data_may_give_shapes_that_differ(yard, other):
    op, proto = loaded(yard, BRANCH % other, w=normal(3, 3), mask=[True, False, True])
    for sign, rows in ((1, 4), (-1, 4), (1, 5), (-1, 2)):
        assert_matches(op, proto, sign * abs(normal(rows, 3)))


def test_a_branch_that_is_not_taken_need_not_suit_the_shapes(yard):
    op, proto = loaded(yard, BRANCH.replace("n, 3", "n, m") % "Neg(x)", w=normal(3, 3))
    assert_matches(op, proto, -abs(normal(2, 5)))
    with pytest.raises(opyard.InvalidCall, match=r"'MatMul' \(onnx.MatMul\)"):
        op(abs(normal(2, 5)))


COUNTED = """(float[n, 3] x, int64 count) => (last, all) {
    start = ConstantOfShape(three)
    last, all = Loop(count, , start) <body = b (int64 i, bool go, float[3] h)
    => (on, new, float[3] out) {
        row = Gather(x, i)
        mixed = MatMul(h, w)
        sum = Add(mixed, row)
        new = Tanh(sum)
        out = Neg(h)
        on = Identity(go)
    }>
}"""


def test_a_counted_loop_has_one_plan_for_all_counts(yard):
    op, proto = loaded(yard, COUNTED, w=normal(3, 3) / 3, three=[3])
    for rows, count in ((0, 0), (1, 1), (5, 0), (5, -3), (5, 1), (5, 5), (2000, 1500)):
        assert_matches(op, proto, normal(rows, 3), np.int64(count))
    with pytest.raises(opyard.InvalidCall, match="out of bounds"):
        op(normal(5, 3), np.int64(6))


COLLATZ = """(int64 start, int64 count, bool begins) => (last, seen) <int64 three = {3}> {
    last, seen = Loop(%s, begins, start) <body = b (int64 i, bool go, int64 n)
    => (on, new, int64 n2) {
        rest = Mod(n, two)
        is_even = Equal(rest, zero)
        new = If(is_even) <
            then_branch = t () => (a) { a = Div(n, two) },
            else_branch = e () => (b) { tripled = Mul(n, three) b = Add(tripled, one) }
        >
        on = Greater(new, one)
        n2 = Add(n, i)
    }>
}"""


@pytest.mark.parametrize("count", ["", "count"])
def test_a_loop_stops_on_its_data_and_gives_the_outputs_so_far(yard, count):
    """77,031 takes 350 steps, which is more than there is room for at first."""
    op, proto = loaded(yard, COLLATZ % count)
    for start, most in ((6, 99), (27, 2**63 - 1), (2, 9), (77_031, 999), (27, 0), (77_031, 256)):
        assert_matches(op, proto, np.int64(start), np.int64(most), np.True_)
    assert_matches(op, proto, np.int64(6), np.int64(99), np.False_)


DECODER = """(float[n, 4] prompt, float limit) => (cache, totals) {
    cache, totals = Loop(%s, yes, prompt) <body = b (int64 i, bool go, past)
    => (on, more, float total) {
        mean = ReduceMean(past, first)
        mixed = MatMul(mean, w)
        token = Sigmoid(mixed)
        more = Concat<axis = 0>(past, token)
        sizes = Abs(more)
        sum = ReduceSum<keepdims = 0>(sizes)
        total = Div(sum, scale)
        on = %s
    }>
}"""


@pytest.mark.parametrize(("count", "flag"), [("", "Less(total, limit)"), ("many", "Identity(go)")])
@pytest.mark.slow
def test_a_carried_value_may_grow_in_a_loop_that_is_not_unrolled(yard, count, flag):
    op, proto = loaded(
        yard, DECODER % (count, flag), w=normal(4, 4), many=1100, scale=np.float32(1000)
    )
    for rows, limit in ((1, 0), (3, 0.03), (2, 0.7)):
        assert_matches(op, proto, normal(rows, 4), np.float32(limit))
    assert len(ops_of(yard, op, normal(3, 4), np.float32(0.03))) < 40


CHANGING = """(float[n] x, int64 count) => (y) {
    y = Loop(count, yes, %s) <body = b (int64 i, bool go, v) => (on, new) {
        on = Identity(go)
        at = Unsqueeze(i, first)
        end = Add(at, two)
        window = Slice(x, at, end)
        %s
    }>
}"""


@pytest.mark.parametrize(
    ("start", "step"),
    [
        ("half", "new = Add(v, x)"),
        ("x", "new = Concat<axis = 0>(v, v)"),
        ("x", "new = Unsqueeze(v, first)"),
        ("x", "new = Slice(v, at, end)"),
        ("x", "keep = Less(v, half) kept = Compress(v, keep) new = Add(kept, half)"),
        ("nothing", "new = Concat<axis = 0>(v, window)"),
        ("nothing", "new = Neg(window)"),
        ("pair", "few = Min(at, two) new = ConstantOfShape(few)"),
        (
            "x",
            "is_first = Equal(i, zero) new = If(is_first) <then_branch = t () => (a) "
            "{ a = Neg(x) }, else_branch = e () => (b) { b = Concat<axis = 0>(v, x) }>",
        ),
    ],
    ids=[
        "broadcast",
        "doubled",
        "rank",
        "shrunk",
        "masked",
        "windows",
        "last-window",
        "least",
        "if",
    ],
)
@pytest.mark.slow
def test_a_carried_value_may_change_its_shape_in_any_way(yard, start, step):
    op, proto = loaded(yard, CHANGING % (start, step), nothing=normal(0), pair=normal(2))
    for count in (0, 1, 3, 5):
        assert_matches(op, proto, normal(5), np.int64(count))


def test_unrolling_has_a_limit_which_the_first_step_alone_does_not_meet(yard):
    op, proto = loaded(yard, CHANGING % ("half", "new = Max(v, x)"))
    assert_matches(op, proto, normal(5), np.int64(5000))
    op, _ = loaded(yard, CHANGING % ("wide", "new = Transpose(v)"), wide=normal(1, 2))
    with pytest.raises(
        opyard.LimitExceeded, match=r"up to 1,024 steps. A step turns float32\[2,1\]"
    ):
        op(normal(5), np.int64(2**40))


def test_the_counter_and_the_flag_are_vectors_if_the_body_declares_so(yard):
    text = """(int64[1] count, bool[1] begins) => (all) {
        all = Loop(count, begins) <body = b (int64[1] i, bool[1] go) => (on, int64[2] out) {
            on = Less(i, two)
            flag = Cast<to = 7>(go)
            out = Concat<axis = 0>(i, flag)
        }>
    }"""
    op, proto = loaded(yard, text)
    for count in (0, 2, 9):
        assert_matches(op, proto, np.array([count]), np.array([True]))


SCAN = """(float[2, 3] start, float[a, b, c] x, float[d, e, f] z) => (last, ys, zs) {
    last, ys, zs = Scan(start, x, z) <num_scan_inputs = 2, %s body = b (h, p, q) => (new, y, q2) {
        product = Mul(h, p)
        new = Add(product, q)
        y = MatMul(new, w)
        q2 = Identity(q)
    }>
}"""


@pytest.mark.parametrize(
    ("attributes", "axes"),
    [
        ("", (0, 0)),
        ("scan_input_axes = [1, -1], scan_output_axes = [-1, 1],", (1, 2)),
        ("scan_input_directions = [1, 0], scan_output_directions = [0, 1],", (0, 0)),
        ("scan_input_axes = [2, 0], scan_input_directions = [1, 1],", (2, 0)),
    ],
)
def test_a_scan_goes_along_any_axes_in_either_direction(yard, attributes, axes):
    op, proto = loaded(yard, SCAN % attributes, w=normal(3, 4))
    for steps in (1, 2, 7):
        xs = [np.moveaxis(normal(steps, 2, 3, seed=at), 0, axis) for at, axis in enumerate(axes)]
        assert_matches(op, proto, normal(2, 3), *xs)


def test_a_scan_of_no_steps_gives_its_first_state(yard):
    """ONNX Runtime has no result for this."""
    op, _ = loaded(yard, SCAN % "", w=normal(3, 4))
    last, ys, zs = op(start := normal(2, 3), normal(0, 2, 3), normal(0, 2, 3))
    np.testing.assert_array_equal(last, start, strict=True)
    assert (ys.shape, zs.shape) == ((0, 2, 4), (0, 2, 3))


@pytest.mark.parametrize("lengths", ["", "lengths"])
@pytest.mark.parametrize("direction", [0, 1])
def test_the_scan_of_opset_8_takes_a_batch(yard, lengths, direction):
    text = f"""(int64[n] lengths, float[n, 2] start, float[n, t, 2] x) => (last, ys) {{
        last, ys = Scan({lengths or '""'}, start, x) <
            num_scan_inputs = 1, directions = [{direction}],
            body = b (float[2] h, float[2] p) => (float[2] new, float[2] y) {{
                new = Sub(p, h)
                y = Neg(new)
            }}
        >
    }}"""
    op = load(yard, proto := model(text, 8))
    assert_matches(op, proto, np.array([4, 1, 3]), normal(3, 2), normal(3, 4, 2))


def test_a_model_with_a_loop_works_inside_jit(yard):
    counted, _ = loaded(yard, COUNTED, w=normal(3, 3) / 3, three=[3])
    x = normal(6, 3)
    found = yard.jit(lambda x: counted(x, 4)[1].sum(axis=0))(x)
    np.testing.assert_allclose(found, counted(x, np.int64(4))[1].sum(axis=0), atol=1e-6)
    collatz, _ = loaded(yard, COLLATZ % "")
    assert yard.jit(lambda n: collatz(n + 1, 0, True)[1].max())(np.int64(26)) == 9309


def test_each_step_draws_other_random_numbers(yard):
    text = """(int64 count) => (all) {
        all = Loop(count, yes) <body = b (int64 i, bool go) => (on, out) {
            on = Identity(go)
            out = RandomUniform<shape = [2]>()
        }>
    }"""
    drawn = loaded(yard, text)[0](np.int64(50))
    assert len(np.unique(drawn)) == 100


def assert_random_model_matches(yard, seed, depth):
    op = load(yard, proto := draw(np.random.default_rng(seed), depth))
    # ONNX Runtime divides by zero in a Scan over an empty array.
    least = 1 if '"Scan"' in str(proto) else 0
    for rows, count in ((2, 3), (least, 1), (1, 2), (4, 0)):
        assert_matches(op, proto, normal(rows, 3, seed=seed), np.int64(count), atol=1e-4)


@pytest.mark.parametrize("seed", range(4))
def test_random_loops_and_branches_match(yard, seed):
    assert_random_model_matches(yard.using(fuse=False), seed, depth=2)


@pytest.mark.heavy
@pytest.mark.parametrize("seed", [*range(200, 212), 217, 228])
def test_deeper_random_models_match_when_compiled(yard, seed):
    assert_random_model_matches(yard, seed, depth=3)


def loop(inputs="int64 i, bool go, v", outputs="on, new", nodes="new = Neg(v)", on="Identity(go)"):
    return f"Loop(two, yes, x) <body = b ({inputs}) => ({outputs}) {{ on = {on} {nodes} }}>"


def scan(attributes, inputs="x"):
    return f"Scan({inputs}) <{attributes}, body = b (p, q) => (r) {{ r = Add(p, q) }}>"


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("Loop(two, yes, x)", "needs body"),
        (loop(inputs="int64 i, bool go"), "to have 3 inputs and 2 outputs, not 2 and 2"),
        (loop(outputs="new"), "to have 3 inputs and 2 outputs, not 3 and 1"),
        (loop(nodes="new = Neg(lost)"), "reads 'lost' before any node produces it"),
        (loop(nodes="new = Neg(y)"), "reads 'y' before any node produces it"),
        (loop(nodes="new = Cast<to = 7>(v)"), "carried value 0 is float32 and then int64"),
        (loop(on="Less(v, half)"), r"A condition is one value, not bool\[3\]"),
        (loop(nodes="new = Add(v, pair)"), r"'Add' \(onnx.Add\)"),
        (loop().replace("two, yes", "half, yes"), r"one integer, not float32\[\]"),
        (scan("num_scan_inputs = 3", "x, x"), "do not suit num_scan_inputs=3"),
        (scan("num_scan_inputs = 2", "x, pair"), r"differ in length: \[3, 2\]"),
        (scan("num_scan_inputs = 2, scan_input_axes = [0]", "x, x"), "has 1 entries"),
        (scan("num_scan_inputs = 2, scan_input_axes = [0, 1]", "x, x"), "axis 1 is out of"),
        ("If(yes) <then_branch = t () => (a) { a = Neg(x) }>", "needs else_branch and then"),
        (
            "If(x) <then_branch = t () => (a) { a = Neg(x) }, else_branch = e () => (x) {}>",
            "A condition is one value",
        ),
    ],
)
def test_a_malformed_graph_gets_an_error_that_names_its_node(yard, node, message):
    text = f"(float[n] x) => (y) {{ [culprit] y = {node} }}"
    with pytest.raises(opyard.InvalidCall, match=f"'culprit'.*{message}"):
        loaded(yard, text, pair=normal(2))[0](normal(3))


def nested(depth):
    """So many loops of two steps, one inside the other."""
    nodes = "y0 = Add(x0, half)"
    for at in range(depth):
        body = f"b (i{at}, go{at}, x{at}) => (go{at}, y{at}) {{ {nodes} }}"
        nodes = f"y{at + 1} = Loop(two, yes, x{at + 1}) <body = {body}>"
    return f"(float[n] x{depth}) => (y{depth}) {{ {nodes} }}"


def test_graphs_nest_up_to_the_limit(yard):
    assert loaded(yard, nested(8))[0]([0, 1]).tolist() == [128, 129]
    with pytest.raises(opyard.Rejected, match="Loop, nested more than 8 deep"):
        loaded(yard, nested(9))
