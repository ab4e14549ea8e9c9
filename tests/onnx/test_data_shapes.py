"""Models whose shapes depend on their data, beside ONNX Runtime."""

import numpy as np
import pytest

import opyard
from support.metrics import growth
from support.models import assert_matches, load, model, normal

REPEATED = """(float[batch, n] durations) => (y) <float zero = {0}, float one = {1}> {
    frames = Ceil(durations)
    total = ReduceSum<keepdims = 0>(frames)
    count = Cast<to = 7>(total)
    shape = Reshape(count, vector)
    ones = ConstantOfShape<value = float[1] {1}>(shape)
    limit = Cast<to = 1>(count)
    times = Range(zero, limit, one)
    y = Add(ones, times)
}"""
POSITIVES = """(float[n, 3] x) => (y) <float zero = {0}> {
    mask = Greater(x, zero)
    found = NonZero(mask)
    rows = Transpose(found)
    y = GatherND(x, rows)
}"""
SUPPRESSION = """(float[b, n, 4] boxes, float[b, c, n] scores, int64[1] most, float[1] least)
=> (y) <float[1] overlap = {0.3}> { y = NonMaxSuppression<center_point_box = %d>(%s) }"""


def integers(*shape, below=3, seed=0):
    return np.random.default_rng(seed).integers(below, size=shape)


def assert_one_plan_serves(yard, op, proto, calls, warm=2):
    for inputs in calls[:warm]:
        assert_matches(op, proto, *inputs)
    grown = growth(yard.url)
    for inputs in calls[warm:]:
        assert_matches(op, proto, *inputs)
    assert grown("plannings_total") == 0


def test_a_length_from_data_needs_no_new_plan(yard):
    op = load(yard, proto := model(REPEATED, vector=np.array([1])))
    calls = [[3 * abs(normal(1, n, seed=n))] for n in range(5, 12)]
    assert_one_plan_serves(yard, op, proto, calls, warm=1)
    for durations in ([[0.0]], [[0.5]]):
        assert_matches(op, proto, np.array(durations, np.float32))


def test_a_model_with_a_mask_infers_explains_and_runs_in_a_function(yard):
    op, x = load(yard, proto := model(POSITIVES)), normal(40, 3)
    assert str(yard.infer(op.schema.name, x)) == "float32[?]"
    assert any("depends on data" in note for note in yard.explain(op.schema.name, x).notes)
    assert yard.has_kernel(op.schema.name, x)
    assert_one_plan_serves(yard, op, proto, [[normal(n, 3, seed=n)] for n in range(9, 15)])
    for few in (-abs(x), np.pad(np.ones((1, 1), np.float32), ((0, 4), (0, 2))), x[:0]):
        assert_matches(op, proto, few)
    np.testing.assert_allclose(yard.jit(lambda x: op(-x).sum())(x), -x[x < 0].sum(), rtol=1e-6)


def test_such_a_model_has_an_example_and_is_called_over_kserve(yard, rest):
    name = load(yard, model(POSITIVES)).schema.name
    example = rest.get(f"/v1/ops/{name}/example").json()["example"]
    assert rest.post(f"/v1/ops/{name}/run", json=example["call"]).is_success
    for data, positives in (([1, -2, 3], [1, 3]), ([4, 5, 6], [4, 5, 6]), ([0, 0, 0], [])):
        given = {"name": "x", "datatype": "FP32", "shape": [1, 3], "data": data}
        (y,) = rest.post(f"/v2/models/{name}/infer", json={"inputs": [given]}).json()["outputs"]
        assert (y["shape"], y["data"]) == ([len(positives)], positives)


def test_each_value_of_an_input_that_decides_a_shape_needs_no_plan(yard):
    op = load(yard, proto := model("(float[n] x, int64[1] k) => (y, at) { y, at = TopK(x, k) }"))
    assert_one_plan_serves(yard, op, proto, [[normal(50), [k]] for k in range(2, 9)], warm=1)


def test_an_input_that_gives_axes_may_be_empty(yard):
    op = load(
        yard, proto := model("(float[2, 3] x, int64[n] axes) => (y) { y = ReduceSum(x, axes) }")
    )
    for axes in ([], [1], [0], [0, 1]):
        assert_matches(op, proto, normal(2, 3), np.array(axes, np.int64))


def test_a_long_vector_may_decide_a_shape(yard):
    text = "(int64[n] x) => (y) { most = ReduceMax(x) y = ConstantOfShape(most) }"
    op, x = load(yard, proto := model(text)), integers(100, below=9)
    assert_matches(op, proto, x)
    assert str(yard.infer(op.schema.name, x)) == "float32[?]"
    assert yard.infer(op.schema.name, x[:5]).shape == (x[:5].max(),)


def test_a_range_of_floats_is_counted_in_the_data(yard):
    op = load(yard, proto := model("(float a, float b, float c) => (y) { y = Range(a, b, c) }"))
    bounds = [(0.5, 4, 0.25), (3, -2.5, -0.5), (1, 9, 2), (0, 2.25, 0.5)]
    assert_one_plan_serves(yard, op, proto, list(np.array(bounds, np.float32)), warm=1)
    assert_matches(op, proto, *np.float32([2, 1, 1]))
    for bad in ((0, 1, 0), (0, np.inf, 1), (np.nan, 1, 1)):
        with pytest.raises(opyard.InvalidCall, match="must be finite, and the step"):
            op(*np.float32(bad))
    with pytest.raises(opyard.LimitExceeded):
        op(*np.float32([0, 1e30, 1]))


@pytest.mark.parametrize("shape", [(), (7,), (2, 0, 3), (3, 4, 2)])
def test_nonzero(yard, shape):
    proto = model(f"(int64{list(shape) or ''} x) => (y) {{ y = NonZero(x) }}")
    assert_matches(load(yard, proto), proto, np.asarray(integers(*shape)))


@pytest.mark.parametrize("attributes", ["", "<axis = 0>", "<axis = -1>"])
def test_compress_takes_a_condition_of_any_length(yard, attributes):
    proto = model(f"(float[4, 5] x, bool[n] c) => (y) {{ y = Compress{attributes}(x, c) }}")
    op = load(yard, proto)
    for length in (3, 5, 30):
        assert_matches(op, proto, normal(4, 5), integers(length, seed=length) > 0)


@pytest.mark.parametrize("attributes", ["sorted = 0", "axis = 0", "axis = -2, sorted = 0"])
def test_unique(yard, attributes):
    proto = model(f"(int64[a, b, c] x) => (y, i, j, n) {{ y, i, j, n = Unique<{attributes}>(x) }}")
    op = load(yard, proto)
    for shape in ((40, 3, 1), (2, 60, 2), (9, 7, 5)):
        assert_matches(op, proto, integers(*shape, below=2) - 1)


@pytest.mark.parametrize(
    ("centred", "inputs"),
    [
        (0, "boxes, scores, most, overlap, least"),
        pytest.param(1, "boxes, scores, most", marks=pytest.mark.slow),
        (0, "boxes, scores"),
    ],
)
def test_non_max_suppression(yard, centred, inputs):
    op = load(yard, proto := model(SUPPRESSION % (centred, inputs)))

    def call(n, most, least):
        boxes, scores = integers(2, n, 4, below=9, seed=n), normal(2, 3, n, seed=n).round(1)
        return boxes.astype(np.float32), scores, [most], np.float32([least])

    # Rows of under 32 elements have kernels, and so a plan, of their own.
    calls = [call(n, n // 4, -0.5) for n in range(60, 66)]
    assert_one_plan_serves(yard, op, proto, calls, warm=1)
    for edge in (call(30, 2**62, 9), call(30, 0, 0), call(30, 2**62, -9)):
        assert_matches(op, proto, *edge)


@pytest.mark.parametrize("mode", ["avg", "max"])
def test_roi_align_takes_as_many_samples_as_each_box_needs(yard, mode):
    text = f"""(float[2, 3, 12, 14] x, float[n, 4] boxes, int64[n] images) => (y) {{
        y = RoiAlign<mode = "{mode}", output_height = 2, output_width = 3>(x, boxes, images)
    }}"""
    op, x = load(yard, proto := model(text)), normal(2, 3, 12, 14)
    boxes = np.float32([[1, 1, 13, 9], [2.5, 3, 4, 4], [5, 5, 5, 8], [-3, 6, 9.5, 15]])
    for count in (4, 0):
        assert_matches(op, proto, x, boxes[:count], integers(count, below=2))


def test_sizes_that_come_from_lengths_by_way_of_floats_need_no_measure_or_plan(yard):
    text = """(float[b, 2, h, w] x) => (y) <float scale = {0.7}> {
        leading = Shape<end = 2>(x)
        lengths = Shape<start = 2>(x)
        floats = Cast<to = 1>(lengths)
        scaled = Mul(floats, scale)
        whole = Cast<to = 7>(scaled)
        sizes = Concat<axis = 0>(leading, whole)
        y = Resize<mode = "linear">(x, , , sizes)
    }"""
    op = load(yard, proto := model(text))
    calls = [[normal(1, 2, n, 2 * n + 1)] for n in range(9, 15)]
    assert_one_plan_serves(yard, op, proto, calls, warm=1)
    assert yard.explain(op.schema.name, *calls[0]).steps[-1].outputs[0].endswith("[1,2,6,13]")


@pytest.mark.parametrize("mode", ["nearest", "cubic"])
@pytest.mark.parametrize("coordinates", ["asymmetric", "align_corners", "half_pixel_symmetric"])
@pytest.mark.slow
def test_resizing_by_scales_keeps_lengths_symbolic(yard, mode, coordinates):
    text = f"""(float[1, 2, 1, n] x) => (y) <float[4] scales = {{1, 1, 1, 3}}> {{
        y = Resize<mode = "{mode}", coordinate_transformation_mode = "{coordinates}">(x, , scales)
    }}"""
    op = load(yard, proto := model(text, 19))
    assert_one_plan_serves(yard, op, proto, [[normal(1, 2, 1, n)] for n in (6, 8, 14)], warm=1)
