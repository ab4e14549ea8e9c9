"""The OpenAPI document is valid, complete, and true of real replies."""

import base64
import re

import jsonschema
import onnx.parser
import openapi_spec_validator
import pytest

from opyard._core.wire.ids import id_prefix
from opyard_service.api.kserve import app as kserve
from opyard_service.api.server import ROUTES
from opyard_service.registry.declarations import Library
from server.doors import JSON, graph_of, open_door, ref, tensor
from support.servers import server_thread

LARGE = {"dtype": "float32", "shape": [512, 512]}
MODEL = '<ir_version: 8, opset_import: ["": 17]> g (float[n] x) => (float[n] y) { y = Relu(x) }'
FIRST = """
int kernel(const Tensor *in, const Tensor *out, const Attrs *attrs, void *scratch) {
  for (int64_t row = 0; row < out->size; row++)
    ((out0_t *)out->data)[row] = ((in0_t *)in->data)[row * in->shape[in->ndim - 1]];
  return 0;
}
"""


@pytest.fixture(scope="module")
def client(data_dir):
    extra = Library()
    extra.adaptation("positive", target="copy", device="cpu", stage="import")
    with (
        server_thread(data_dir, extra, allow_native_kernels=True, no_auth=True) as (url, _),
        open_door("json", url) as door,
    ):
        yield door.client


@pytest.fixture(scope="module")
def document(client):
    return client.get("/openapi.json").json()


def operations(document):
    return {f"{m.upper()} {path}" for path, methods in document["paths"].items() for m in methods}


def closed(schema):
    """Forbid the keys that a schema does not list."""
    return {"additionalProperties": False, **schema}


def test_the_document_is_valid(document):
    openapi_spec_validator.validate(document)


def test_the_document_covers_every_route(document):
    others = {"GET /v1/stream", "GET /healthz", "GET /readyz"}
    others |= {"GET /v2/health/live", "GET /v2/health/ready"}
    routes = {f"{each.method} {each.path}" for each in (*ROUTES, *kserve.ROUTES)}
    assert operations(document) == routes | others


def test_real_requests_and_replies_of_every_route_conform(client, document):
    schemas = {name: closed(each) for name, each in document["components"]["schemas"].items()}
    called = set()

    def conform(value, content):
        schema = {**content["schema"], "components": {"schemas": schemas}}
        jsonschema.Draft202012Validator(schema).validate(value)

    def call(route, body=None, expect="200", **path):
        called.add(route)
        method, template = route.split()
        operation = document["paths"][template][method.lower()]
        if body is not None:
            conform(body, operation["requestBody"]["content"][JSON])
        response = client.request(method, template.format(**path), json=body)
        assert re.fullmatch(expect.replace("X", "."), str(response.status_code)), response.text
        content = operation["responses"][expect]["content"][response.headers["Content-Type"]]
        conform(response.json(), content)
        return response.json()

    for path in ("server", "ops", "functions", "expanders", "adaptations"):
        assert all(call(f"GET /v1/{path}").values()) or path == "server"
    for op in ("softmax", "positive", "split"):
        call("GET /v1/ops/{op}", op=op)
    call("GET /v1/ops/{op}/kernels", op="matmul")
    call("GET /v1/support")
    call("GET /v1/activity")
    example = call("GET /v1/ops/{op}/example", op="softmax")["example"]
    call("POST /v1/ops/{op}/dataflow", example["large"], op="softmax")
    declared = {"signature": "(n)->()", "inputs": ["x"], "attrs": {"p": [2.0]}, "doc": "A norm."}
    call("PUT /v1/ops/{op}", declared, op="team.norm")

    body = {"body": {"nodes": graph_of("negative", ref("x"))}, "replace": True}
    call("PUT /v1/ops/{op}", body, op="team.norm")
    call("POST /v1/ops/{op}/rollback", {"to": 1}, op="team.norm")
    kernel, named = "/v1/ops/{op}/kernels/{name}", {"op": "team.norm", "name": "first"}
    cases = [{"args": [tensor("int8", [7, 8], [2])], "expected": [7]}]
    when = "dtype == 'int8' and n > 0"
    upload = {"source": FIRST, "when": when, "scratch": "2 * n", "cases": cases}
    call(f"PUT {kernel}", upload, **named)
    assert call(f"GET {kernel}/report", **named)["report"]
    for action, body in (("disable", {}), ("enable", {}), ("rollback", {"to": 1})):
        call(f"POST {kernel}/{action}", body, **named)
    call(f"GET {kernel}", op="add", name="numpy")
    call("PUT /v1/arrays/{name}", tensor("float32", ["NaN"], [1]), name="team.a")
    call("GET /v1/arrays")
    call("GET /v1/arrays/{name}", name="team.a")
    exported = call("GET /v1/registry")
    call("GET /v1/registry/{digest}", digest=next(iter(exported["arrays"])))
    call("POST /v1/registry", {"records": exported["records"]})
    call(f"DELETE {kernel}", **named)
    call("DELETE /v1/ops/{op}", op="team.norm")
    call("DELETE /v1/arrays/{name}", name="team.a")
    model = base64.b64encode(onnx.parser.parse_model(MODEL).SerializeToString()).decode()
    for dry_run in (True, False):
        call("PUT /v1/models/{op}", {"model": model, "dry_run": dry_run}, op="team.model")
    call("POST /v1/tokens", {"name": "ci", "scopes": ["run"]})
    call("DELETE /v1/tokens/{name}", name="ci")
    call("GET /v1/tokens")

    put = call("POST /v1/tensors", {**tensor("complex64", [[1, "NaN"]], [1]), "lease": "mine"})
    call("GET /v1/tensors")
    call("GET /v1/tensors/{id}", id=put["id"])
    call("POST /v1/tensors/{id}/wait", {}, id=put["id"])
    call("GET /v1/tensors/{id}/shards/{index}", expect="4XX", id=put["id"], index=0)
    nodes = graph_of("exp", ref("x"))
    graph = call("POST /v1/graphs", {"nodes": nodes})["id"]
    call("POST /v1/infer", {"graph": {"nodes": nodes}, "args": [1.5]})
    for prefix in ("POST /v1/ops/{op}", "POST /v1/graphs/{id}"):
        for options in ({}, {"keep": True, "profile": True}):
            for x in (put, ["Infinity"], {"complex": [1, 2]}):
                call(f"{prefix}/run", {"args": [x], "options": options}, op="exp", id=graph)
        for action in ("infer", "explain"):
            call(f"{prefix}/{action}", {"args": [LARGE]}, op="softmax", id=graph)
    forms = [{"op": "exp", "args": [{}], "options": {"keep": True}}]
    calls = [{"form": 0, "args": [put], "ids": [chosen := f"{id_prefix('mine')}0"]}]
    batch = {"lease": "mine", "request_id": 0, "forms": forms, "calls": calls, "read": chosen}
    assert call("POST /v1/calls", batch)["read"]
    call("DELETE /v1/tensors/{id}", id=put["id"])
    call("POST /v1/leases/{id}", {"free": []}, id="mine")
    call("DELETE /v1/leases/{id}", id="mine")
    call("GET /healthz")
    call("GET /readyz")

    for path in ("", "/health/live", "/health/ready"):
        call(f"GET /v2{path}")
    call("POST /v2/repository/index", {"ready": False})
    x = {"name": "x", "datatype": "FP32", "shape": [2], "data": [1, "NaN"]}
    wanted = [{"name": "values"}, {"name": "indices", "parameters": {"classification": 1}}]
    inference = {"id": "a", "inputs": [x], "outputs": wanted, "parameters": {"k": 2, "priority": 1}}
    for model in ("/v2/models/{model}", "/v2/models/{model}/versions/{version}"):
        for tail in ("", "/ready", "/config", "/stats"):
            call(f"GET {model}{tail}", model="layer_norm", version=1)
        call(f"POST {model}/infer", inference, model="topk", version=1)
        call(f"POST {model}/infer", inference, "4XX", model="exp", version=1)
    assert call("GET /v2/models/stats")["model_stats"]
    for action in ("unload", "load"):
        call(f"POST /v2/repository/models/{{model}}/{action}", {}, model="team.model")

    assert "array" in call("GET /v1/tensors/{id}", expect="4XX", id=put["id"])
    assert "graph" in call("POST /v1/graphs/{id}/run", {}, "4XX", id="unknown")
    call("POST /v1/graphs/{id}/run", {}, "4XX", id=graph)
    unbound = {"graph": {"nodes": graph_of("exp")}, "args": [1]}
    assert {"node", "kind"} <= call("POST /v1/infer", unbound, "4XX").keys()
    call("GET /v1/stream", expect="4XX")
    assert called == operations(document)
