"""The routes from which the page learns what runs, how to call it, and how it was verified."""

import httpx
import jsonschema
import numpy as np
import onnx.parser
import pytest

import opyard
from opyard_service.api.routes.search import OTHER_NAMES
from support.native import DOUBLE, c_kernel, new_op

MODEL = (
    '<ir_version: 8, opset_import: ["": 17]> g (float[{0}] x) => (float[{0}] y) {{ y = Relu(x) }}'
)


@pytest.fixture(scope="module")
def writer(open_server):
    with opyard.connect(open_server.url) as yard:
        yield yard


@pytest.fixture(scope="module")
def ask(open_server):
    """Gives a route's reply, which must be what the OpenAPI document says."""
    with httpx.Client(base_url=open_server.url, timeout=60, trust_env=False) as client:
        document = client.get("/openapi.json").json()

        def ask(route, body=None, params=None, **path):
            method, template = route.split()
            response = client.request(method, template.format(**path), json=body, params=params)
            assert response.status_code == 200, f"{path}: {response.text}"
            content = document["paths"][template][method.lower()]["responses"]["200"]["content"]
            schema = {**content["application/json"]["schema"], "components": document["components"]}
            jsonschema.Draft202012Validator(schema).validate(response.json())
            return response.json()

        yield ask


def example_of(ask, op):
    return ask("GET /v1/ops/{op}/example", op=op)["example"]


def test_support_agrees_with_has_kernel(ask, writer):
    names = ["bitwise_and", "cholesky", "softmax"]
    reply = ask("GET /v1/support", params={"ops": ",".join([*names, "absent", "fused"])})
    assert list(reply["ops"]) == names
    for name in names:
        runs = [d for d in reply["dtypes"] if writer.has_kernel(name, dtype=d, device="cpu")]
        assert reply["ops"][name]["cpu"] == runs
    assert "float32" not in reply["ops"]["bitwise_and"]["cpu"]


@pytest.mark.heavy
def test_support_follows_a_kernel_that_is_disabled(ask, writer):
    op, x = new_op(writer, None, signature="(n)->(n)"), np.ones(5, np.float32)

    def dtypes():
        return ask("GET /v1/support", params={"ops": op})["ops"][op]["cpu"]

    assert dtypes() == []
    assert example_of(ask, op)["action"] == "infer"
    when = "dtype == 'float32' and ndim == 1 and n == 5"
    writer.register_kernel(op, "five", c_kernel(DOUBLE), when=when, cases=[((x,), 2 * x)])
    assert dtypes() == ["float32"]
    example = example_of(ask, op)
    assert example["action"] == "run"
    assert ask("POST /v1/ops/{op}/run", example["call"], op=op)["outputs"][0]["shape"] == [5]
    writer.disable_kernel(op, "five")
    assert dtypes() == []


@pytest.mark.heavy
def test_every_op_has_a_short_example_that_runs(rest):
    for op in (
        each["name"] for each in rest.get("/v1/ops").json()["ops"] if "." not in each["name"]
    ):
        example = rest.get(f"/v1/ops/{op}/example").json()["example"]
        assert example["action"] == ("infer" if op == "assign" else "run"), op
        assert len(str(example["call"])) < 1000, op
        reply = rest.post(f"/v1/ops/{op}/{example['action']}", json=example["call"])
        assert reply.is_success, f"{op}: {reply.text}"


def test_a_large_example_fuses(ask):
    plan = ask("POST /v1/ops/{op}/explain", example_of(ask, "softmax")["large"], op="softmax")
    assert [step["op"] for step in plan["steps"]] == ["fused"]


@pytest.mark.parametrize(
    ("text", "op"),
    [
        ("layernorm", "layer_norm"),
        ("Layer normalisation", "layer_norm"),
        ("convolution", "conv"),
        ("torch.nn.Conv2d", "conv"),
        ("ConvTranspose2d", "conv_transpose"),
        ("concatenate", "concat"),
        ("transpose", "permute_dims"),
        ("np.linalg.norm", "vector_norm"),
        ("matrix multiplication", "matmul"),
        ("ReduceSum", "sum"),
        ("cumsum", "cumulative_sum"),
        ("top-k", "topk"),
        ("sofmax", "softmax"),
        ("square root", "sqrt"),
    ],
)
def test_an_op_is_found_by_the_names_that_people_know(rest, text, op):
    assert rest.get("/v1/ops", params={"q": text}).json()["ops"][0]["name"] == op


def test_each_of_numpys_names_for_a_ufunc_finds_its_op(rest, yard):
    assert OTHER_NAMES.keys() <= set(yard.ops)
    ufuncs = {name: each for name, each in vars(np).items() if isinstance(each, np.ufunc)}
    ops = {ufunc: name for name, ufunc in ufuncs.items() if name in yard.ops}
    for name, ufunc in ufuncs.items():
        if ufunc in ops and name not in yard.ops:
            assert rest.get("/v1/ops", params={"q": name}).json()["ops"][0]["name"] == ops[ufunc]
    assert rest.get("/v1/ops", params={"q": "zzzz"}).json()["ops"] == []


def test_an_example_is_long_enough_for_the_elements_that_a_body_names(ask, writer):
    op = new_op(writer, lambda x: x[30] - x[-40])
    assert ask("POST /v1/ops/{op}/run", example_of(ask, op)["call"], op=op)["outputs"]


def test_an_op_whose_calls_cannot_be_guessed_has_no_example(ask, writer):
    assert example_of(ask, new_op(writer, lambda x: x[10**7, 10**7])) is None


@pytest.mark.parametrize(("shape", "action"), [("n, 3", "run"), ("3, 224, 224", "infer")])
def test_a_models_example_has_values_unless_they_are_too_many(ask, writer, shape, action):
    op = f"survey.{action}"
    writer.load_onnx(onnx.parser.parse_model(MODEL.format(shape)), name=op)
    example = example_of(ask, op)
    assert (example["action"], "data" in example["call"]["args"][0]) == (action, action == "run")
    assert ask(f"POST /v1/ops/{{op}}/{action}", example["call"], op=op)["outputs"][0]["name"] == "y"


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("absent/example", 404),
        ("add/kernels/numpy/report", 404),
        ("add/kernels/absent@x/report", 404),
    ],
)
def test_bad_questions_are_refused(rest, path, status):
    assert rest.get(f"/v1/ops/{path}").status_code == status
