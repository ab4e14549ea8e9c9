"""The KServe door, through Triton's own client. Requests that it would not send go by httpx."""

import contextlib
import gzip
import json
import tracemalloc
import zlib
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
import scipy.special
import tritonclient.http as triton
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from onnx import TensorProto, helper, numpy_helper, parser
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import opyard
from opyard._core.limits import LIMITS
from server.doors import connect, head, open_door, read_response
from server.gate import Gated
from support.servers import server_thread
from support.sweeps import slow
from support.waiting import eventually

TOKEN = "the-admin-token"
LENGTH = "Inference-Header-Content-Length"
DTYPES = ["bool", "float16", "float32", "float64"]
DTYPES += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
X = np.random.default_rng(0).standard_normal((3, 5)).astype(np.float32)
ONE = {"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}


def client_of(url, **options):
    return triton.InferenceServerClient(url.removeprefix("http://"), **options)


def bearer(token=TOKEN):
    return {"Authorization": f"Bearer {token}"}


@pytest.fixture(scope="module")
def client(server):
    with client_of(server.url, concurrency=4) as opened:
        yield opened


@pytest.fixture(scope="module")
def own(data_dir):
    """A server with a token, little memory, and an op that waits."""
    own = Gated(bearer())
    limits = {"token": TOKEN, "memory_limit": 2**26}
    with (
        server_thread(data_dir, own.library, **limits) as (own.url, own.engine),
        opyard.connect(own.url, token=TOKEN) as own.yard,
        client_of(own.url) as own.client,
        open_door("json", own.url, bearer()) as own.door,
    ):
        yield own


def tensors(inputs, binary=True):
    """`binary` may list the names of those that go as bytes."""
    return [
        triton.InferInput(name, list(x.shape), np_to_triton_dtype(x.dtype)).set_data_from_numpy(
            x, binary if isinstance(binary, bool) else name in binary
        )
        for name, x in inputs.items()
    ]


def infer(client, model, parameters=None, **inputs):
    return client.infer(model, tensors(inputs), parameters=parameters).as_numpy("out")


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


@contextlib.contextmanager
def refused(status, cause):
    with pytest.raises(InferenceServerException, match=cause) as caught:
        yield
    assert caught.value.status() == str(status)


def error_of(response, status=400):
    assert response.status_code == status, response.text
    assert response.headers["Content-Type"] == "application/json"
    assert response.json().keys() == {"error"}
    return response.json()["error"]


def binary_request(size, data=b"", **changes):
    """The keywords for httpx to send one binary input."""
    tensor = {"name": "x", "datatype": "UINT8", "shape": [size]}
    tensor |= {"parameters": {"binary_data_size": size}, **changes}
    text = json.dumps({"inputs": [tensor]}).encode()
    return {"content": text + data, "headers": {LENGTH: str(len(text))}}


def test_the_server_is_live_and_describes_itself(client):
    assert client.is_server_live() and client.is_server_ready()
    metadata = client.get_server_metadata(query_params={"for": "a proxy"})
    assert (metadata["name"], metadata["version"]) == ("opyard", opyard.__version__)
    assert "binary_tensor_data" in metadata["extensions"]


def test_every_op_is_a_ready_model(client, yard):
    built_in = [name for name in yard.ops if "." not in name]
    index = [each for each in client.get_model_repository_index() if "." not in each["name"]]
    assert index == [{"name": name, "version": "1", "state": "READY"} for name in built_in]
    for name in built_in:
        assert client.is_model_ready(name, "1")
        assert client.get_model_metadata(name)["versions"] == ["1"]
    assert not client.is_model_ready("add", "2")
    assert not client.is_model_ready("absent")


def test_a_built_in_op_claims_no_datatype_or_rank(client):
    def described(name, **traits):
        parameters = {"any_rank": True, **traits}
        return {"name": name, "datatype": "ANY", "shape": [-1], "parameters": parameters}

    inputs = client.get_model_metadata("rms_norm")["inputs"]
    assert inputs == [described("x"), described("weight", optional=True)]
    assert client.get_model_metadata("split")["outputs"] == [described("out_0", variadic=True)]
    config = client.get_model_config("rms_norm", "1")
    assert [each["optional"] for each in config["input"]] == [False, True]
    assert config["output"] == [{"name": "out", "data_type": "TYPE_INVALID", "dims": [-1]}]


@settings(max_examples=60)
@given(
    x=arrays.arrays(st.sampled_from(DTYPES), arrays.array_shapes(min_dims=0, min_side=0)),
    binary_in=st.booleans(),
    binary_out=st.booleans(),
    coding=st.sampled_from([None, "gzip", "deflate"]),
)
def test_any_tensor_comes_back_as_it_went(client, x, binary_in, binary_out, coding):
    result = client.infer(
        "copy",
        tensors({"x": x}, binary_in),
        outputs=[triton.InferRequestedOutput("out", binary_out)],
        request_compression_algorithm=coding,
        response_compression_algorithm=coding,
    )
    assert ("data" in result.get_output("out")) != binary_out
    assert result.get_output("out")["datatype"] == np_to_triton_dtype(x.dtype)
    # Triton's client gives every empty binary tensor as float64.
    assert_same(result.as_numpy("out"), x if x.size or not binary_out else np.empty(x.shape))


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_datatype_keeps_its_extremes(client, dtype, binary):
    if dtype == "bool":
        x = np.array([True, False])
    elif "int" in dtype:
        x = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    else:
        x = np.array([np.finfo(dtype).max, np.finfo(dtype).tiny, np.nan, np.inf, -np.inf], dtype)
    outputs = [triton.InferRequestedOutput("out", binary)]
    assert_same(client.infer("copy", tensors({"x": x}, binary), outputs=outputs).as_numpy("out"), x)


def test_bfloat16(client):
    x = X.astype(ml_dtypes.bfloat16).astype(np.float32)
    given = triton.InferInput("x", list(x.shape), "BF16").set_data_from_numpy(x)
    for binary in (True, False):
        result = client.infer("copy", [given], outputs=[triton.InferRequestedOutput("out", binary)])
        assert result.get_output("out")["datatype"] == "BF16"
        assert_same(result.as_numpy("out"), x)


def test_any_byte_but_zero_is_true(rest):
    request = binary_request(3, bytes([0, 2, 255]), datatype="BOOL")
    reply = rest.post("/v2/models/sum/infer", **request).json()
    assert reply["outputs"] == [{"name": "out", "datatype": "INT64", "shape": [], "data": [2]}]


@pytest.mark.parametrize("coding", [None, "deflate", *slow(["gzip"])])
@pytest.mark.parametrize("binary", [["condition", "x1", "x2"], ["condition", "x2"], []])
def test_large_inputs_in_any_order_and_mix(client, binary, coding):
    x1, x2 = np.random.default_rng(1).integers(0, 999, (2, 150_001))
    result = client.infer(
        "where",
        tensors({"x2": x2, "condition": x1 % 3 == 0, "x1": x1}, binary),
        request_compression_algorithm=coding,
        response_compression_algorithm=coding,
    )
    assert_same(result.as_numpy("out"), np.where(x1 % 3 == 0, x1, x2))


def test_the_reply_has_the_id_and_the_outputs_that_were_asked_for(client):
    def topk(*outputs):
        wanted = [triton.InferRequestedOutput(*each) for each in outputs]
        options = {"request_id": 'é"1', "parameters": {"k": 2}}
        return client.infer("topk", tensors({"x": X}), outputs=wanted, **options)

    mixed = topk(("indices", False), ("values", True))
    assert_same(mixed.as_numpy("indices"), np.argsort(-X)[:, :2])
    assert_same(mixed.as_numpy("values"), -np.sort(-X)[:, :2])
    reply = mixed.get_response()
    assert [each["name"] for each in reply.pop("outputs")] == ["indices", "values"]
    assert reply == {"id": 'é"1', "model_name": "topk", "model_version": "1"}
    assert topk(("indices",)).as_numpy("values") is None


def test_a_repeated_call_has_its_own_results_in_the_order_asked_for(client):
    wanted = [triton.InferRequestedOutput(name) for name in ("indices", "values")]
    for x in (X, -X, X + 1):
        result = client.infer("topk", tensors({"x": x}), outputs=wanted, parameters={"k": 1})
        assert_same(result.as_numpy("values"), x.max(-1, keepdims=True))
        assert_same(result.as_numpy("indices"), x.argmax(-1, keepdims=True))


def test_an_output_may_decline_binary_data_output(rest):
    outputs = [{"name": "values", "parameters": {"binary_data": False}}, {"name": "indices"}]
    body = {"inputs": [ONE], "outputs": outputs, "parameters": {"k": 1, "binary_data_output": True}}
    response = rest.post("/v2/models/topk/infer", json=body)
    values, indices = json.loads(response.content[: int(response.headers[LENGTH])])["outputs"]
    assert (values["data"], indices["parameters"]) == ([1], {"binary_data_size": 8})
    assert response.content[int(response.headers[LENGTH]) :] == bytes(8)


def test_nested_data_and_the_keys_that_kserves_own_client_sends(rest):
    tensor = {**ONE, "shape": [2, 2], "data": [[1, 2], [3, 4]], "parameters": None}
    body = {"model_name": "sum", "inputs": [tensor], "outputs": None, "parameters": {"axis": [0]}}
    assert rest.post("/v2/models/sum/infer", json=body).json()["outputs"][0]["data"] == [4, 6]


def test_asynchronous_calls_each_get_their_own_result(client):
    calls = [client.async_infer("softmax", tensors({"x": X * n})) for n in range(8)]
    for n, call in enumerate(calls):
        expected = scipy.special.softmax(X * n, axis=-1)
        np.testing.assert_allclose(call.get_result().as_numpy("out"), expected, rtol=1e-5)


def test_parameters_are_attributes(client):
    assert_same(infer(client, "max", {"axis": 0, "keepdims": True}, x=X), X.max(0, keepdims=True))
    assert_same(infer(client, "reshape", {"shape": "[5, -1]"}, x=X), X.reshape(5, 3))
    assert_same(infer(client, "slice", {"key": '["...", [null, null, 2]]'}, x=X), X[..., ::2])
    assert_same(infer(client, "astype", {"dtype": "int8"}, x=X), X.astype(np.int8))
    assert_same(infer(client, "ones", {"shape": "[2]"}), np.ones(2))
    assert_same(infer(client, "multiply", {"x2": 0.5}, x1=X), X * 0.5)
    with refused(400, "side must be 'left' or 'right'"):
        infer(client, "searchsorted", {"side": "[0]"}, x1=X[0], x2=X[0])


def test_optional_and_variadic_operands(client):
    assert_same(infer(client, "clip", x=X, max=X[0]), np.minimum(X, X[0]))
    parts = {f"arrays_{n}": X[:1] + n for n in range(12)}
    backwards = dict(reversed(parts.items()))
    assert_same(infer(client, "concat", **backwards), np.concatenate([*parts.values()]))
    result = client.infer("split", tensors({"x": X}), parameters={"sections": 3})
    assert_same(result.as_numpy("out_2"), X[2:])


def test_a_priority_changes_nothing_and_a_sequence_is_refused(client):
    result = client.infer("negative", tensors({"x": X}), priority=2, timeout=0)
    assert_same(result.as_numpy("out"), -X)
    for sequence in (7, "seven"):
        with refused(400, "no state is kept"):
            client.infer("negative", tensors({"x": X}), sequence_id=sequence)


@pytest.mark.parametrize("binary", [True, False])
def test_classification(client, binary):
    def classes(x, count):
        outputs = [triton.InferRequestedOutput("out", binary, class_count=count)]
        found = client.infer("copy", tensors({"x": x}), outputs=outputs).as_numpy("out")
        return found.astype(str).tolist()

    assert classes(np.array([1, 5, 10, 4]), 2) == ["10:2", "5:1"]
    rows = np.array([[0.25, 0.5], [2, -1]], np.float16)
    assert classes(rows, 9) == [["0.500000:1", "0.250000:0"], ["2.000000:0", "-1.000000:1"]]
    small = np.array([0.1, 3e-8, 13651969, 0.66524094], np.float32)
    assert classes(small, 4) == ["13651969.000000:2", "0.66524094:3", "0.100000:0", "0.00000003:1"]
    with refused(413, "at most 1,048,576 entries"):
        classes(np.zeros(2**20 + 1, np.int8), 2**30)


def test_a_registered_op_has_its_versions(own):
    own.yard.register_op("team.scale", lambda x: x * 2)
    own.yard.register_op("team.scale", lambda x: x * 3, replace=True)
    client = own.client
    assert client.get_model_metadata("team.scale", headers=bearer())["versions"] == ["1", "2"]
    for asked, ran, factor in (("", "2", 3), ("1", "1", 2), ("2", "2", 3)):
        result = client.infer("team.scale", tensors({"x": X}), asked, headers=bearer())
        assert result.get_response()["model_version"] == ran
        assert_same(result.as_numpy("out"), X * factor)
    with refused(404, "no version '3', only 1, 2"):
        client.get_model_config("team.scale", "3", headers=bearer())


@pytest.fixture(scope="module")
def oracle(own):
    """ONNX Runtime, on the model that the server has as team.classifier."""
    nodes = [
        helper.make_node("MatMul", ["input.1", "w"], ["h"]),
        helper.make_node("Div", ["h", "temperature"], ["logits"]),
        helper.make_node("Softmax", ["logits"], ["probs:0"]),
        helper.make_node("ArgMax", ["logits"], ["class"], axis=1, keepdims=0),
        helper.make_node("Relu", ["w"], ["fixed"]),
    ]
    tensor, real = helper.make_tensor_value_info, TensorProto.FLOAT
    inputs = [tensor("input.1", real, ["batch", 5]), tensor("temperature", real, [])]
    outputs = [
        tensor("probs:0", real, ["batch", 3]),
        tensor("class", TensorProto.INT64, ["batch"]),
        tensor("fixed", real, [5, 3]),
    ]
    graph = helper.make_graph(nodes, "g", inputs, outputs, [numpy_helper.from_array(X.T, "w")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    own.yard.load_onnx(model, name="team.classifier")
    return onnxruntime.InferenceSession(model.SerializeToString())


def test_a_model_has_its_own_names_datatypes_and_shapes(own, oracle):
    assert own.client.is_model_ready("team.classifier", headers=bearer())
    metadata = own.client.get_model_metadata("team.classifier", headers=bearer())
    config = own.client.get_model_config("team.classifier", headers=bearer())
    assert config["max_batch_size"] == 0
    for side, tensors in (("input", oracle.get_inputs()), ("output", oracle.get_outputs())):
        for true, told, set_up in zip(tensors, metadata[f"{side}s"], config[side], strict=True):
            datatype = {"tensor(float)": "FP32", "tensor(int64)": "INT64"}[true.type]
            shape = [-1 if length == "batch" else length for length in true.shape]
            assert told == {"name": true.name, "datatype": datatype, "shape": shape}
            assert (set_up["name"], set_up["dims"]) == (true.name, shape)
            assert set_up["data_type"] == f"TYPE_{datatype}"


@pytest.mark.parametrize(("rows", "scalar"), [(1, ()), (3, (1,))])
def test_a_model_matches_onnx_runtime(own, oracle, rows, scalar):
    feed = {"input.1": X[:rows], "temperature": np.array(2, np.float32)}
    sent = tensors({**feed, "temperature": feed["temperature"].reshape(scalar)})
    result = own.client.infer("team.classifier", sent, headers=bearer())
    expected = oracle.run(None, feed)
    for output, value in zip(oracle.get_outputs(), expected, strict=True):
        np.testing.assert_allclose(result.as_numpy(output.name), value, rtol=1e-5, strict=True)

    wanted = [triton.InferRequestedOutput(name, class_count=1) for name in ("probs:0", "fixed")]
    result = own.client.infer("team.classifier", sent, outputs=wanted, headers=bearer())
    assert [int(row[0].split(b":")[1]) for row in result.as_numpy("probs:0")] == [*expected[1]]
    assert result.as_numpy("fixed").tolist() == [b"%f:%d" % (X.max(), X.T.argmax())]


def test_a_model_ignores_other_parameters_and_an_op_does_not(own, oracle):
    extra = {"content_type": "np", "tenant": {"id": 7}}
    x = {"name": "input.1", "datatype": "FP32", "shape": [3, 5], "data": X.tolist()}
    outputs = [{"name": "class", "parameters": extra}]
    body = {"inputs": [x | {"parameters": extra}], "parameters": extra | {"temperature": 2}}
    reply = own.door("POST /v2/models/classifier/infer", **body, outputs=outputs)
    assert reply["outputs"][0]["data"] == (X @ X.T).argmax(1).tolist()
    with refused(400, "no parameter 'tenant'"):
        own.client.infer("sum", tensors({"x": X}), parameters={"tenant": "a"}, headers=bearer())


def test_a_model_refuses_other_tensors_by_their_own_names(own, oracle):
    scalar = {"temperature": np.array(2, np.float32)}
    for wrong in ({}, {"input.1": X.astype(np.int8)}, {"input.1": X.T}):
        with refused(400, r"input\.1"):
            own.client.infer("team.classifier", tensors(wrong | scalar), headers=bearer())


def test_any_names_of_tensors_stay_apart(own):
    names = ["a/b", "a_b", "a.b", "0", "lambda", "timeout", "größe [m]"]
    results = [f"/{name}/Neg_output_0" for name in names]
    nodes = [helper.make_node("Neg", [x], [y]) for x, y in zip(names, results, strict=True)]
    inputs, outputs = (
        [helper.make_tensor_value_info(name, TensorProto.INT64, [1]) for name in side]
        for side in (names, [*results, "a_b"])
    )
    own.yard.load_onnx(
        helper.make_model(helper.make_graph(nodes, "g", inputs, outputs)), name="team.names"
    )
    metadata = own.client.get_model_metadata("team.names", headers=bearer())
    assert [each["name"] for each in metadata["inputs"]] == names
    feed = {name: np.array([at]) for at, name in reversed([*enumerate(names)])}
    result = own.client.infer("team.names", tensors(feed), headers=bearer())
    assert [result.as_numpy(each.name).item() for each in outputs] == [0, -1, -2, -3, -4, -5, -6, 1]


def test_an_input_may_decide_a_shape(own):
    text = "(float[3, 5] x, int64[2] shape) => (float[a, b] y) { y = Reshape(x, shape) }"
    model = parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g {text}')
    own.yard.load_onnx(model, name="team.reshaper")
    for shape, binary in (([5, 3], True), ([1, -1], False)):
        sent = tensors({"x": X, "shape": np.array(shape)}, binary)
        result = own.client.infer("team.reshaper", sent, headers=bearer())
        assert_same(result.as_numpy("y"), X.reshape(shape))


def test_a_namespace_may_be_left_out(own):
    def ran(model, version=""):
        result = own.client.infer(model, tensors({"x": X}), version, headers=bearer())
        return result.get_response()["model_name"]

    for name in ("team.res-net_50", "team.negative"):
        own.yard.register_op(name, lambda x: x + 1)
    assert own.client.is_model_ready("res-net_50", headers=bearer())
    assert (ran("res-net_50"), ran("res-net_50", "1")) == ("team.res-net_50",) * 2
    assert ran("negative") == "negative"
    with refused(404, "no op named 'net_50'"):
        ran("net_50")
    own.yard.register_op("other.res-net_50", lambda x: x + 2)
    assert ran("res-net_50") == "team.res-net_50"


def test_an_op_with_no_kernel_is_not_ready(own):
    own.yard.register_op("team.bare", signature="(n)->()")
    assert not own.client.is_model_ready("team.bare", headers=bearer())
    states = {x["name"]: x["state"] for x in own.client.get_model_repository_index(bearer())}
    assert (states["team.bare"], states["add"]) == ("UNAVAILABLE", "READY")
    ready = own.door.client.post("/v2/repository/index", json={"ready": True}).json()
    assert {each["name"] for each in ready} == {k for k, v in states.items() if v == "READY"}


def test_only_health_needs_no_token(own):
    client = own.client
    assert client.is_server_live({"Host": "box.test"}) and client.is_server_ready()
    assert not client.is_model_ready("add")
    for ask in (client.get_server_metadata, client.get_log_settings):
        with refused(401, "needs a token"):
            ask()
    with refused(401, "needs a token"):
        infer(client, "copy", x=np.zeros(2**20))


def test_inference_needs_the_scope_run(own):
    reader, runner = (
        own.door("POST /v1/tokens", name=scope, scopes=[scope])["token"]
        for scope in ("read", "run")
    )
    assert own.client.is_model_ready("copy", headers=bearer(reader))
    with refused(403, "lacks the scope run"):
        own.client.infer("copy", tensors({"x": X}), headers=bearer(reader))
    result = own.client.infer("copy", tensors({"x": X}), headers=bearer(runner))
    assert_same(result.as_numpy("out"), X)


def test_a_foreign_page_is_refused(rest):
    assert "Origin" in error_of(rest.get("/v2", headers={"Origin": "http://page.test"}), 403)
    assert rest.get("/v2/health/ready", headers={"Host": "page.test"}).json() == {"ready": True}


def test_a_timeout_or_a_hang_up_drops_a_queued_call(own):
    route = "POST /v2/models/test.gate/infer"
    with own.busy("json"), ThreadPoolExecutor(1) as pool:
        with refused(504, "timeout passed"):
            own.client.infer(
                "test.gate", tensors({"x": X[0, :1]}), timeout=50_000, headers=bearer()
            )
        content = json.dumps({"inputs": [ONE]}).encode()
        with connect(own.url) as connection:
            connection.sendall(head(route, {**bearer(), "Content-Length": len(content)}) + content)
            own.wait_for(1)
        own.wait_for(0)
        patient = pool.submit(own.door, route, inputs=[{**ONE, "data": [2]}])
        own.wait_for(1)
        own.open.set()
    assert patient.result()["outputs"][0]["data"] == [2]
    assert own.ran == [0, 2]


def test_tensors_come_from_the_pool_and_go_back(own):
    pool, size = own.engine.host_pool, 2**23
    request = binary_request(size)
    headers = {**request["headers"], "Content-Length": len(request["content"]) + size}
    with connect(own.url) as connection:
        start = head("POST /v2/models/max/infer", {**bearer(), **headers})
        connection.sendall(start + request["content"] + b"half")
        eventually(lambda: pool.used >= size)
    eventually(lambda: pool.used < size)


def test_a_size_past_a_limit_is_refused_before_its_bytes_come(own):
    def answer(headers, content=b""):
        with connect(own.url) as connection:
            headers = {**bearer(), "Content-Length": 2**40, **headers}
            connection.sendall(head("POST /v2/models/copy/infer", headers) + content)
            return error_of(read_response(connection), 413)

    assert "--memory-limit" in answer(**binary_request(2**27))
    assert "binary data" in answer({})
    assert "binary data" in answer({LENGTH: LIMITS.json_bytes + 1})
    assert "uncompressed" in answer({"Content-Encoding": "gzip"})


@pytest.mark.parametrize(
    ("start", "status", "cause"),
    [
        ({"content": b"", "headers": {}}, 413, "at most 134,217,728 bytes"),
        (binary_request(4), 400, "goes on after"),
        (binary_request(2**28), 413, "--memory-limit"),
    ],
)
def test_a_body_that_inflates_too_far_costs_no_memory(own, start, status, cause):
    body = gzip.compress(start["content"]) + gzip.compress(bytes(2**20)) * 256
    headers = {**start["headers"], "Content-Encoding": "gzip"}
    tracemalloc.start()
    try:
        response = own.door.client.post("/v2/models/copy/infer", content=body, headers=headers)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert cause in error_of(response, status)
    assert peak < 2**24


@pytest.mark.parametrize(
    ("accepted", "coding"),
    [
        ("gzip, deflate, br", "gzip"),
        ("gzip;q=0.5, DEFLATE", "deflate"),
        ("gzip;q=0", None),
        ("identity, gzip;q=0.5", None),
        ("br", None),
    ],
)
def test_the_reply_has_the_best_coding_that_is_accepted(rest, accepted, coding):
    headers = {"Accept-Encoding": accepted}
    response = rest.post("/v2/models/copy/infer", json={"inputs": [ONE]}, headers=headers)
    assert response.headers.get("Content-Encoding") == coding
    assert response.json()["outputs"][0]["data"] == [1]


def test_a_binary_body_may_come_in_chunks(rest):
    request = binary_request(3, b"abc")
    request["content"] = (bytes([each]) for each in request["content"])
    assert rest.post("/v2/models/copy/infer", **request).json()["outputs"][0]["data"] == [*b"abc"]


def test_what_is_not_offered_says_so(client):
    for ask in (
        client.get_trace_settings,
        client.get_log_settings,
        client.get_system_shared_memory_status,
        client.unregister_cuda_shared_memory,
        lambda: client.update_trace_settings("add", {}),
        lambda: client.register_system_shared_memory("a", "/a", 4),
    ):
        with refused(404, "not offered"):
            ask()
    with refused(400, "'x': The datatype 'BYTES' is not offered"):
        infer(client, "copy", x=np.array([b"text"], object))
    shared = triton.InferInput("x", [1], "FP32").set_shared_memory("a", 4)
    with refused(400, "Shared memory is not offered"):
        client.infer("copy", [shared])
    (output := triton.InferRequestedOutput("out")).set_shared_memory("a", 4)
    with refused(400, "Shared memory is not offered"):
        client.infer("copy", tensors({"x": X}), outputs=[output])
    with refused(400, "'out': It is complex64"):
        infer(client, "astype", {"dtype": "complex64"}, x=X)


def test_unknown_paths_and_methods(rest):
    assert "Did you mean softmax" in error_of(rest.get("/v2/models/softmaks"), 404)
    assert "no route" in error_of(rest.get("/v2/nothing"), 404)
    assert "no route" in error_of(response := rest.get("/v2/models/add/infer"), 405)
    assert response.headers["Allow"] == "POST"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ([], "should be an object"),
        ({}, "lacks the key 'inputs'"),
        ({"inputs": []}, "sum needs 'x'"),
        ({"inputs": [ONE, ONE]}, "'x' is given twice"),
        ({"inputs": [{**ONE, "name": "y"}]}, "no input 'y'. Its inputs are: x."),
        ({"inputs": [{**ONE, "name": "x\u200b"}]}, r"no input 'x\u200b'"),
        ({"inputs": [{**ONE, "dtype": "a"}]}, "'inputs.0.dtype'. The keys are: name, datatype"),
        ({"inputs": [{**ONE, "datatype": "float32"}]}, "Use one of BOOL"),
        ({"inputs": [{**ONE, "shape": [-1]}]}, "'x': The shape (-1,) has a negative length"),
        ({"inputs": [{**ONE, "shape": [2]}]}, "takes 2 values, but its data has 1"),
        ({"inputs": [{**ONE, "data": None}]}, "neither data nor"),
        ({"inputs": [{**ONE, "data": ["one"]}]}, "'one' is not a number"),
        ({"inputs": [{**ONE, "datatype": "INT8", "data": [200]}]}, "200 does not fit in int8"),
        ({"inputs": [{**ONE, "parameters": {"binary_data_size": 4}}]}, LENGTH),
        ({"inputs": [ONE], "outputs": [{"name": "y"}]}, "no output 'y', only out"),
        ({"inputs": [ONE], "outputs": [{"name": "out"}] * 2}, "requested twice"),
        ({"inputs": [ONE], "parameters": {"axes": 0}}, "no parameter 'axes'"),
        ({"inputs": [ONE], "parameters": {"axis": 3}}, "axis 3"),
        ({"inputs": [ONE], "parameters": {"axis": "[0"}}, "'axis': The JSON does not parse"),
        ({"inputs": [ONE], "parameters": {"x": 1}}, "also given as an input"),
        ({"inputs": [], "parameters": {"x": {"id": "team.a"}}}, "Expected a number"),
        ({"inputs": [ONE], "parameters": {"timeout": -1}}, "parameters.timeout"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_bad_request_is_told_the_cause(rest, body, cause):
    assert cause in error_of(rest.post("/v2/models/sum/infer", json=body))


def test_a_gap_among_variadic_inputs_is_refused(client):
    with refused(400, "no input 'arrays_2'.*no gap"):
        infer(client, "concat", arrays_0=X, arrays_2=X)


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        (binary_request(4, b"abc"), "truncated: 1 or more"),
        (binary_request(4, b"abcde"), "goes on after"),
        (binary_request(4, b"abcd", datatype="FP32"), "takes 16 bytes, not 4"),
        (binary_request(1, b"a", shape=[2**40]), "bytes, not 1"),
        ({"content": b"{}", "headers": {LENGTH: "9"}}, "truncated"),
        ({"content": b"{}", "headers": {LENGTH: str(2**40)}}, "shorter than its"),
        ({"content": b"{}", "headers": {LENGTH: "1"}}, "does not parse"),
        ({"content": b"{}", "headers": {LENGTH: "-2"}}, "a number of bytes"),
        ({"content": b"{}", "headers": {LENGTH: "0"}}, "not offered"),
        ({"content": b"{}", "headers": {"Content-Encoding": "br"}}, "'br' is not supported"),
        ({"content": b"{}", "headers": {"Content-Encoding": "gzip"}}, "not valid gzip"),
        ({"content": zlib.compress(b"{}")[:-1], "headers": {"Content-Encoding": "deflate"}}, "end"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_bad_body_is_told_the_cause(rest, request_, cause):
    assert cause in error_of(rest.post("/v2/models/copy/infer", **request_))


def test_binary_data_and_json_data_exclude_each_other(rest):
    tensor = {**ONE, "parameters": {"binary_data_size": 4}}
    text = json.dumps({"inputs": [tensor]}).encode()
    request = {"content": text + bytes(4), "headers": {LENGTH: str(len(text))}}
    assert "both data and" in error_of(rest.post("/v2/models/copy/infer", **request))


anything = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 3)
    | st.sampled_from([2**64, 1.5, "", "x", "out", "[", "[[]]", "FP16", "BOOL", "\ud800"]),
    lambda each: st.lists(each, max_size=3) | st.dictionaries(st.just("name"), each),
    max_leaves=4,
)


def some_of(*keys):
    return st.dictionaries(st.sampled_from(keys), anything, max_size=1)


@settings(max_examples=150)
@given(
    tensor=some_of(*ONE, "parameters"),
    wishes=some_of("classification", "binary_data", "\ud800"),
    parameters=some_of("axis", "x", "timeout", "sequence_id", "binary_data_output", "\ud800"),
    others=some_of("id", "inputs", "outputs", "parameters"),
)
def test_no_request_gets_a_500(rest, tensor, wishes, parameters, others):
    outputs = [{"name": "out", "parameters": wishes}]
    body = {"inputs": [ONE | tensor], "outputs": outputs, "parameters": parameters, **others}
    response = rest.post("/v2/models/sum/infer", content=json.dumps(body))
    assert response.status_code == 200 or error_of(response)
