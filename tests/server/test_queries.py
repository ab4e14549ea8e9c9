"""The routes that describe the server and its registries."""

import pytest

import opyard
from server.doors import MSGPACK, open_door, refused
from support.servers import server_thread


def names(entries):
    return [each["name"] for each in entries]


def test_the_server_describes_itself(door):
    described = door("GET /v1/server")
    (device,) = described["devices"]
    assert described["version"] == opyard.__version__
    assert (device["name"], device["threads"]) == ("cpu", 2)
    assert 0 < device["memory"]["resident_quota"] < device["memory"]["limit"]
    assert described["compilers"][0]["available"]
    assert described["limits"]["lease_seconds"] == 600


def test_ops_are_listed_and_filtered(door):
    assert {"add", "softmax", "topk"} <= set(names(door("GET /v1/ops")["ops"]))
    found = names(door("GET /v1/ops", q="SOFTMAX")["ops"])
    assert {"softmax", "log_softmax"} <= set(found)
    assert "add" not in found
    assert door("GET /v1/ops", device="cuda")["ops"] == []
    on_complex = names(door("GET /v1/ops", dtype="complex64", device="cpu")["ops"])
    assert "add" in on_complex
    assert "softmax" not in on_complex


def test_a_blank_filter_is_no_filter(rest):
    assert rest.get("/v1/ops?device=&dtype=&q=").json() == rest.get("/v1/ops").json()


def test_an_op_has_its_schema_overloads_and_expander(door):
    op = door("GET /v1/ops/softmax")
    assert names(op["inputs"]) == ["x"]
    assert [(each["name"], each["default"]) for each in op["attributes"]] == [("axis", -1)]
    assert names(op["overloads"]) == ["softmax"]
    assert op["expander"]["op"] == "softmax"


def test_kernels_are_listed_by_device(door):
    kernels = door("GET /v1/ops/add/kernels", dtype="float32")["kernels"]
    listed = {(each["device"], each["available"]) for each in kernels}
    assert listed == {("cpu", True), ("cuda", False)}
    on_gpu = door("GET /v1/ops/add/kernels", device="cuda")
    assert (names(on_gpu["kernels"]), on_gpu["runnable"]) == (["cupy", "cuda_loops"], False)


def test_the_other_registries_are_listed(door):
    assert names(door("GET /v1/functions")["functions"]).count("add") >= 1
    assert "layer_norm" in [each["op"] for each in door("GET /v1/expanders")["expanders"]]
    assert door("GET /v1/adaptations").keys() == {"adaptations"}


@pytest.mark.parametrize(
    ("route", "query", "status", "cause"),
    [
        ("GET /v1/ops/sofmax", {}, 404, "Did you mean softmax"),
        ("GET /v1/ops/nope/kernels", {}, 404, "no op named 'nope'"),
        ("GET /v1/ops", {"dtype": "float7"}, 422, "'float7' is not a dtype"),
        ("GET /v1/ops", {"colour": "red"}, 422, "unknown key 'colour'"),
        ("GET /v1/nothing", {}, 404, "no route.*/v1/nothing"),
    ],
)
def test_a_bad_query_names_its_cause(door, route, query, status, cause):
    with refused(status, cause):
        door(route, **query)


def test_a_wrong_method_is_told_every_right_one(rest):
    response = rest.patch("/v1/tensors")
    assert (response.status_code, response.json()["code"]) == (405, "invalid_call")
    assert set(response.headers["Allow"].split(", ")) == {"GET", "HEAD", "POST"}


def test_an_etag_holds_until_the_registry_changes(data_dir):
    with server_thread(data_dir) as (url, _), open_door("json", url) as door:

        def status(etag, **headers):
            return door.client.get(
                "/v1/ops", headers={"If-None-Match": etag, **headers}
            ).status_code

        etag = door.client.get("/v1/ops").headers["ETag"]
        assert status(etag) == status(f'"other", W/{etag}') == 304
        assert status(etag, Accept=MSGPACK) == 200
        door("PUT /v1/ops/team.dist", signature="(n)->()")
        assert status(etag) == 200

        etag = door.client.get("/v1/ops").headers["ETag"]
        door("PUT /v1/ops/team.dist", signature="(n)->()")
        assert status(etag) == 304
        with refused(409, "team.dist", opyard.AlreadyExists):
            door("PUT /v1/ops/team.dist", signature="(n)->(n)")
        assert status(etag) == 304
    with server_thread(data_dir) as (url, _), open_door("json", url) as door:
        door("PUT /v1/ops/team.other", signature="(n)->()")
        assert status(etag) == 200
