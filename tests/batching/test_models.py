"""Imported models merge too, though their plans have the batch's length folded into constants."""

import numpy as np
import onnx.parser
import onnxruntime
import pytest
import tritonclient.http as triton
from huggingface_hub import hf_hub_download
from numpy.testing import assert_allclose
from onnx import numpy_helper
from tritonclient.utils import InferenceServerException

import opyard
from batching.queueing import Queue
from support.gpu_servers import serving

ENCODER = """
(int64[batch, length] ids, int64[batch, length] mask) => (float[batch, tokens, 8] states)
<int64 zero = {0}, int64 one = {1}, int64[1] rest = {-1}, int64[2] heads = {2, 4},
 int64[2] ones = {1, 1}, int64[2] middle = {1, 2}, float low = {-10000}> {
    lengths = Shape(ids)
    batch = Shape<end = 1>(ids)
    length = Gather(lengths, one)
    range = Range(zero, length, one)
    positions = Expand(range, lengths)
    placed = Gather(places, positions)
    found = Gather(words, ids)
    embedded = Add(found, placed)
    first_shape = Concat<axis = 0>(batch, ones)
    firsts = Expand(first, first_shape)
    x = Concat<axis = 1>(firsts, embedded)

    column_shape = Concat<axis = 0>(batch, rest)
    column = Abs(column_shape)
    seen = ConstantOfShape<value = int64[1] {1}>(column)
    whole_mask = Concat<axis = 1>(seen, mask)
    is_seen = Cast<to = 9>(whole_mask)
    visible = Unsqueeze(is_seen, middle)

    split_shape = Concat<axis = 0>(batch, rest, heads)
    split = Reshape(x, split_shape)
    q = Transpose<perm = [0, 2, 1, 3]>(split)
    k = Transpose<perm = [0, 2, 3, 1]>(split)
    scores = MatMul(q, k)
    masked = Where(visible, scores, low)
    attention = Softmax(masked)
    mixed = MatMul(attention, q)
    joined = Transpose<perm = [0, 2, 1, 3]>(mixed)
    shape = Shape(x)
    y = Reshape(joined, shape)
    states = LayerNormalization(y, scale)
}"""
CLASSIFIER = """
(float[batch, 3, 9, 9] image) => (float[batch, 5] classes)
<float[4] variance = {1, 2, 3, 4}, int64[1] rest = {-1}> {
    features = Conv<pads = [1, 1, 1, 1]>(image, filters)
    normal = BatchNormalization(features, gain, gain, gain, variance)
    active = Relu(normal)
    small = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(active)
    means = GlobalAveragePool(small)
    batch = Shape<end = 1>(image)
    shape = Concat<axis = 0>(batch, rest)
    flat = Reshape(means, shape)
    logits = Gemm<transB = 1>(flat, dense)
    classes = Softmax(logits)
}"""
RECURRENT = """
(float[batch, length, 3] frames) => (float[1, batch, 4] last) {
    steps = Transpose<perm = [1, 0, 2]>(frames)
    all, last = LSTM<hidden_size = 4>(steps, w, r)
}"""
CENTRING = """
(float[batch, 4] x) => (float[batch, 4] y) {
    [first] active = Relu(x)
    [across] y = %s(active)
}"""

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def tokens(batch, length=6):
    mask = np.arange(length) <= RNG.integers(length, size=(batch, 1))
    return {"ids": RNG.integers(20, size=(batch, length)), "mask": mask.astype(np.int64)}


def model_of(text, **shapes):
    """With random weights of these shapes."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g {text}')
    for name, shape in shapes.items():
        model.graph.initializer.append(numpy_helper.from_array(normal(*shape), name))
    return model


MODELS = {
    "encoder": (model_of(ENCODER, words=(20, 8), places=(9, 8), first=(8,), scale=(8,)), tokens),
    "classifier": (
        model_of(CLASSIFIER, filters=(4, 3, 3, 3), gain=(4,), dense=(5, 4)),
        lambda batch: {"image": normal(batch, 3, 9, 9)},
    ),
    "recurrent": (
        model_of(RECURRENT, w=(1, 16, 3), r=(1, 16, 4)),
        lambda batch: {"frames": normal(batch, 3, 3)},
    ),
}


def loaded(queue, name):
    """The op, and ONNX Runtime on the same model."""
    model = MODELS[name][0]
    op = queue.yard.load_onnx(model, name=f"batching.{name}", replace=True)
    return op, onnxruntime.InferenceSession(model.SerializeToString())


def assert_merge(queue, op, oracle, feeds, tolerance):
    values, sizes = queue.together(op, (feed.values() for feed in feeds))
    assert sizes == [len(feeds)] * len(feeds)
    for feed, value in zip(feeds, values, strict=True):
        assert_allclose(value, oracle.run(None, feed)[0], 0, tolerance, strict=True)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("name", MODELS)
def test_calls_of_a_model_merge(queue, name, batch):
    feeds = [MODELS[name][1](batch) for _ in range(4)]
    assert_merge(queue, *loaded(queue, name), feeds, 1e-5)


@pytest.mark.parametrize("steps", [2, 5, 8])
def test_calls_of_a_recurrent_model_merge_at_any_length(queue, steps):
    feeds = [{"frames": normal(1, steps, 3)} for _ in range(2)]
    assert_merge(queue, *loaded(queue, "recurrent"), feeds, 1e-5)


@pytest.mark.parametrize("op", ["Softmax<axis = 0>", "ReduceMean<axes = [0]>"])
def test_explain_names_the_models_own_node(queue, op):
    queue.yard.load_onnx(model_of(CENTRING % op), name="batching.mixing", replace=True)
    verdict = queue.yard.explain("batching.mixing", normal(1, 4)).batching
    assert (verdict.max_size, verdict.node) == (1, "across")


def test_a_model_that_draws_fresh_numbers_never_merges(queue):
    queue.yard.load_onnx(model_of(CENTRING % "RandomNormalLike"), name="batching.noise")
    op, x = queue.yard.ops["batching.noise"], normal(1, 4)
    assert "random numbers" in queue.yard.explain("batching.noise", x).batching.note
    (first, second), sizes = queue.together(op, [(x,), (x,)])
    assert sizes == [1, 1]
    assert not np.array_equal(first, second)


@pytest.mark.parametrize("is_one_bad", [False, True])
def test_tritons_calls_merge_with_others_and_fail_alone(queue, is_one_bad):
    def infer(feed):
        inputs = [
            triton.InferInput(name, list(x.shape), "INT64").set_data_from_numpy(x)
            for name, x in reversed(feed.items())
        ]
        with triton.InferenceServerClient(queue.yard.url.removeprefix("http://")) as client:
            return client.infer("batching.encoder", inputs).as_numpy("states")

    op, oracle = loaded(queue, "encoder")
    own, *feeds = (tokens(1) for _ in range(4))
    if is_one_bad:
        feeds[1]["ids"][0, 2] = 20
    with queue.held() as threads:
        witness = threads.submit(queue.profiled, op, *own.values())
        futures = [threads.submit(infer, feed) for feed in feeds]
        queue.wait_for(4)
    assert witness.result().batch_size == (1 if is_one_bad else 4)
    for feed, future in zip(feeds, futures, strict=True):
        if feed["ids"].max() == 20:
            with pytest.raises(InferenceServerException, match=r"\[400\].*out of"):
                future.result()
        else:
            assert_allclose(future.result(), oracle.run(None, feed)[0], 0, 1e-5)


@pytest.mark.heavy
def test_calls_of_minilm_merge(data_dir, tmp_path):
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    names = ("input_ids", "attention_mask", "token_type_ids")
    sentences = (tokens(1, 16).values() for _ in range(4))
    feeds = [dict(zip(names, (ids * 999, mask, ids % 2), strict=True)) for ids, mask in sentences]
    with serving(data_dir, tmp_path, {}) as server, opyard.connect(server.url) as yard:
        op = yard.load_onnx(path, name="batching.minilm")
        assert_merge(Queue(yard, tmp_path), op, onnxruntime.InferenceSession(path), feeds, 1e-4)
