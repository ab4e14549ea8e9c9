"""What a model's graph may hold, and how a model is called."""

import numpy as np
import pytest
from onnx import helper

import opyard
from support.models import assert_matches, load, model, normal

HEADS = """(float[batch, length, 12] x) => (float[batch, 3, length, 4] y)
<int64[1] zero = {0}, int64[1] two = {2}, int64[1] heads = {3}, int64 last = {2}> {
    shape = Shape(x)
    leading = Slice(shape, zero, two)
    width = Gather(shape, last)
    each = Div(width, heads)
    wanted = Concat<axis = 0>(leading, heads, each)
    split = Reshape(x, wanted)
    moved = Transpose<perm = [0, 2, 1, 3]>(split)
    y = Relu(moved)
}"""
BY_LENGTH = """(float[n] x) => (float[n] y) <int64 three = {3}> {
    size = Size(x)
    is_short = Less(size, three)
    y = If(is_short) <
        then_branch = short () => (float[n] a) { a = Neg(x) },
        else_branch = long () => (float[n] b) { squared = Mul(x, x) b = Add(squared, w) }
    >
}"""
FUNCTIONS = """(float[n] x) => (float[n] y) {
    once = own.Leaky<slope = 0.5>(x)
    y = own.Twice(once)
}
<domain: "own", opset_import: ["": 18]>
Leaky<slope: float = 0.25>(x) => (y) { y = LeakyRelu<alpha: float = @slope>(x) }
<domain: "own", opset_import: ["": 18, "own": 1]>
Twice(x) => (y) { t = own.Leaky(x) y = Add(t, t) }"""
RESHAPE = "(float[6] x, int64[2] shape) => (float[a, b] y) { y = Reshape(x, shape) }"


def ops_of(yard, op, *inputs):
    return [name for step in yard.explain(op.schema.name, *inputs).steps for name in step.ops]


def test_shape_arithmetic_folds_away_at_every_size(yard):
    op = load(yard, proto := model(HEADS))
    for shape in ((1, 1, 12), (2, 7, 12), (5, 0, 12)):
        assert_matches(op, proto, normal(*shape))
    assert ops_of(yard, op, opyard.Spec((2, 7, 12), "float32")) == ["maximum"]


def test_a_shape_may_come_by_way_of_large_tensors(yard):
    text = """(float[n] x) => (a, b) <int64 zero = {0}, int64 one = {1}, int64[1] start = {0}> {
        n = Size(x)
        positions = Range(zero, n, one)
        last = ReduceMax(positions)
        middle = ReduceMean(positions)
        a = Slice(x, start, last)
        b = Slice(x, start, middle)
    }"""
    op = load(yard, proto := model(text))
    for length in (5, 101, 3001):
        assert_matches(op, proto, normal(length))
    with pytest.raises(opyard.LimitExceeded, match="Shapes are computed from at most"):
        yard.infer(op.schema.name, opyard.Spec((2**30,), "float32"))


@pytest.mark.parametrize("size", [4096, 4097])
def test_a_weight_may_decide_a_shape(yard, size):
    text = """(float[n] x) => (y, z) <int64[1] start = {0}> {
        n = Shape(x)
        end = Gather(table, n)
        y = Slice(x, start, end)
        first = Cast<to = 7>(x)
        z = Gather(table, first)
    }"""
    proto = model(text, table=np.arange(size) // 2)
    assert_matches(load(yard, proto), proto, 100 * normal(90))


@pytest.mark.parametrize("text", [HEADS, BY_LENGTH.replace("Neg(x)", "Neg(v)")])
def test_nodes_may_come_in_any_order(yard, text):
    proto = model(text.replace("> {\n", "> { v = Abs(x)\n", 1), w=normal(1))
    shuffled = helper.make_model(proto.graph, opset_imports=proto.opset_import)
    shuffled.graph.node.reverse()
    assert_matches(load(yard, shuffled), proto, normal(2, 7, 12) if text == HEADS else normal(2))


def test_nodes_that_feed_no_output_are_ignored(yard):
    text = "(float[n] x) => (y) { y = Neg(x) found = NonZero(y) z = Reshape(x, found) }"
    assert load(yard, model(text))([1, 2]).tolist() == [-1, -2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(y) { t = Neg(x) y = Abs(t) t = Exp(x) }", "Two of the model's nodes produce 't'"),
        ("(y) { t = Neg(y) y = Abs(t) }", "before any node produces it"),
        ("() { y = Neg(x) }", "has no outputs"),
    ],
)
def test_a_graph_that_is_badly_wired_is_called_so(yard, text, message):
    with pytest.raises(opyard.InvalidCall, match=message):
        load(yard, model(f"(float[n] x) => {text}"))


def test_an_if_takes_the_branch_that_shapes_decide(yard):
    op = load(yard, proto := model(BY_LENGTH, w=normal(1)))
    for length in (2, 5):
        assert_matches(op, proto, normal(length))
    assert ops_of(yard, op, normal(2)) == ["negative"]


def test_a_models_own_functions_are_inlined(yard):
    assert_matches(load(yard, proto := model(FUNCTIONS)), proto, normal(9))


def test_a_function_that_calls_itself_is_refused(yard):
    with pytest.raises(opyard.LimitExceeded, match="Twice is deeper, or calls itself"):
        load(yard, model(FUNCTIONS.replace("t = own.Leaky", "t = own.Twice")))


def test_an_op_type_with_no_adaptation_runs_by_the_standards_body(yard, rest):
    listed = {each["op"] for each in rest.get("/v1/adaptations").json()["adaptations"]}
    assert {"onnx.Conv", "onnx.Softmax", "onnx.If"} <= listed
    assert "onnx.CenterCropPad" not in listed
    text = "(float[h, w] x) => (float[4, 4] y) { y = CenterCropPad(x, size) }"
    proto = model(text, size=np.array([4, 4]))
    assert_matches(load(yard, proto), proto, normal(7, 3))


@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        (7, "y = Softmax(x)"),
        (12, "y = LogSoftmax<axis = 0>(x)"),
        (13, "y = Softmax(x)"),
        (11, "y = Hardmax(x)"),
        (7, "y = Clip<min = -0.5>(x)"),
        (7, "y, mask = Dropout<ratio = 0.5>(x)"),
        (9, "y = Slice<starts = [1, -3], ends = [9, -1], axes = [0, 2]>(x)"),
        (9, "y, indices = TopK<k = 2, axis = 1>(x)"),
        (11, "t = Unsqueeze<axes = [0, -1]>(x) y = Squeeze<axes = [0]>(t)"),
        (11, "first, y = Split<split = [1, 2], axis = 1>(x)"),
        (12, "y = ReduceSum<axes = [0, 2], keepdims = 0>(x)"),
        (17, "y = ReduceLogSumExp<axes = [1]>(x)"),
        (7, "t = Flatten<axis = 2>(x) y = Gemm<transB = 1, alpha = 0.5>(t, t, c)"),
    ],
)
def test_an_old_opset_keeps_its_own_meaning(yard, opset, nodes):
    proto = model(f"(float[2, 3, 4] x) => (y) {{ {nodes} }}", opset, c=normal(6))
    assert_matches(load(yard, proto), proto, normal(2, 3, 4))


@pytest.mark.parametrize("end", [-(2**63), 1, 9, 2**31 - 1, 2**63 - 1])
def test_a_backward_slice_ends_where_onnx_runtime_ends_it(yard, end):
    text = "(float[n] x) => (y) <int64[1] back = {-1}> { y = Slice(x, back, end, back, back) }"
    proto = model(text, end=np.array([end]))
    assert_matches(load(yard, proto), proto, normal(5))


def test_integer_division_truncates(yard):
    op = load(yard, model("(int32[n] a, int32[n] b) => (int32[n] y) { y = Div(a, b) }"))
    assert op([-7, 7, -7, 7], [2, 2, -2, -2]).tolist() == [-3, 3, 3, -3]


def test_a_list_takes_the_declared_dtype_if_it_fits(yard):
    op = load(yard, model("(int32[n] x) => (int32[n] y) { y = Neg(x) }"))
    assert op([1, 2]).tolist() == yard.jit(lambda: op([1, 2]))().tolist() == [-1, -2]
    with pytest.raises(opyard.InvalidCall, match=r"1\.5 does not fit in int32"):
        op([1.5])


def test_all_that_is_unsupported_is_named_at_once_and_nothing_is_registered(yard):
    text = """(float[2, 2] x, int64 count, bool go) => (float[2, 2] y) {
        d = own.Unknown(x)
        strange = own.Mystery(d)
        y = Loop(count, go, strange) <
            body = step (int64 i, bool c, float[2, 2] v) => (bool c, w) { w = own.Inner(v) }
        >
    }"""
    with pytest.raises(opyard.Rejected) as caught:
        yard.load_onnx(model(text), "graphs.refused")
    reasons = str(caught.value).split("\n  ")[1:]
    assert reasons == ["own.Inner", "own.Mystery", "own.Unknown"]
    assert "graphs.refused" not in yard.ops


@pytest.mark.parametrize(
    ("text", "opset", "reason"),
    [
        ("(string[2] x) => (string[2] y) { y = Identity(x) }", 18, "tensors of string"),
        ("(float[2] x) => (float[2] y) { y = Add(x, x) }", 6, "opset 6 is older than 7"),
        ("(float[2] x) => (float[2] y) { y = Add(x, x) }", 99, "opset 99 is newer"),
    ],
    ids=["strings", "too-old", "too-new"],
)
def test_a_refusal_gives_its_reason(yard, text, opset, reason):
    with pytest.raises(opyard.Rejected, match=reason):
        load(yard, model(text, opset))


def test_inputs_go_by_position_or_by_the_models_names_and_outputs_in_order(yard):
    values = {n: helper.make_tensor_value_info(n, 1, ["n"]) for n in ("input.1", "in", "z", "a/b")}
    first, second, *outputs = values
    nodes = [
        helper.make_node(op, [first, second], [y])
        for op, y in zip(("Sub", "Div"), outputs, strict=True)
    ]
    declared = list(values.values())
    op = load(yard, helper.make_model(helper.make_graph(nodes, "g", declared[:2], declared[2:])))
    a, b = normal(2, 5)
    for results in (op(a, b), op(**{"in": b, "input.1": a}), op(in_=b, input_1=a)):
        np.testing.assert_array_equal(results, (a - b, a / b), strict=True)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.ones((2, 7, 12)), r"takes x as float32\[batch,length,12\], not float64"),
        (normal(2, 7, 13), r"takes x as float32\[batch,length,12\], not float32\[2,7,13\]"),
        (normal(7, 12), r"not float32\[7,12\]"),
    ],
)
def test_a_call_is_held_to_what_the_model_declares(yard, x, message):
    with pytest.raises(opyard.InvalidCall, match=message):
        load(yard, model(HEADS))(x)


def test_an_input_may_decide_a_shape(yard):
    op, x = load(yard, model(RESHAPE)), normal(6)
    for shape in ([2, 3], [-1, 2]):
        np.testing.assert_array_equal(op(x, np.array(shape)), x.reshape(shape), strict=True)
        np.testing.assert_array_equal(op(x, yard.put(np.array(shape))), x.reshape(shape))
        assert yard.infer(op.schema.name, x, shape).shape == x.reshape(shape).shape
    assert str(yard.infer(op.schema.name, x, opyard.Spec((2,), "int64"))) == "float32[?,?]"
    assert yard.jit(op)(x, np.array([6, 1])).shape == (6, 1)
    doubled = yard.jit(lambda x: 2 * op(x, np.array([3, 2])))(x)
    np.testing.assert_array_equal(doubled, 2 * x.reshape(3, 2), strict=True)
    with pytest.raises(opyard.InvalidCall, match=r"Its node 'Reshape' \(onnx.Reshape\)"):
        op(x, np.array([4, 2]))


def test_a_model_fuses_with_its_neighbours_and_may_be_part_of_another_op(yard):
    op, x = load(yard, model("(float[n] x) => (float[n] y) { y = Sigmoid(x) }")), normal(9)
    function = yard.jit(lambda x: op(x + 1) * x)
    assert [step.ops[0] for step in function.explain(x).steps] == ["add"]
    outer = yard.register_op("graphs.outer", lambda x: op(x + 1) * x)
    for call in (function, outer):
        np.testing.assert_allclose(call(x), x / (1 + np.exp(-x - 1)), rtol=1e-6)


def test_what_depends_only_on_weights_is_computed_once(yard):
    text = """(float[n, 20] x) => (float[n, 30] y) {
        scale = Sqrt(variance)
        w = Cast<to = 1>(levels)
        scaled = Div(w, scale)
        y = MatMul(x, scaled)
    }"""
    for seed in (1, 2):  # which must not share what they compute
        variance = np.abs(normal(20, 30, seed=seed)) + 1
        proto = model(text, levels=(4 * normal(20, 30)).astype(np.int8), variance=variance)
        op = load(yard, proto)
        for rows in (1, 4):
            assert_matches(op, proto, normal(rows, 20))
            assert ops_of(yard, op, normal(rows, 20)) == ["matmul"]
