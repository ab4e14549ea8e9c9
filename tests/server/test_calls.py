"""Running, inferring and explaining ops and graphs, in every format."""

import pytest
from numpy.testing import assert_array_equal

import opyard
from server.doors import array_of, graph_of, ref, refused, run, tensor

SPEC = {"dtype": "float32", "shape": [2, 3]}


def test_the_simplest_call_has_the_documented_reply(rest):
    assert rest.post("/v1/ops/add/run", json={"args": [[1, 2], [3, 4]]}).json() == {
        "op": "add",
        "devices": ["cpu"],
        "outputs": [{"name": "out", "dtype": "int64", "shape": [2], "data": [4, 6]}],
    }


def test_arguments_go_by_position_or_by_name(door):
    x = [[1, 2], [3, 4]]
    assert_array_equal(array_of(run(door, "sum", x, 0)), [4, 6])
    assert_array_equal(array_of(run(door, "sum", kwargs={"axis": 1, "x": x})), [3, 7])


def test_several_outputs_have_their_names(door):
    outputs = door("POST /v1/ops/topk/run", args=[[3, 9, 5], 2])["outputs"]
    assert {each["name"]: array_of(each).tolist() for each in outputs} == {
        "values": [9, 5],
        "indices": [1, 2],
    }


def test_a_variadic_input_is_a_list_of_tensors(door):
    joined = run(door, "concat", [tensor("int8", [1]), [2, 3]])
    assert (joined["dtype"], array_of(joined).tolist()) == ("int8", [1, 2, 3])


@pytest.mark.parametrize(
    ("args", "dtype"),
    [
        ([[1], [2]], "int64"),
        ([[1], [2.0]], "float64"),
        ([[True], [True]], "bool"),
        ([[2**63, 0], [2**63]], "uint64"),
        ([tensor("int8", [1]), [2]], "int8"),
        ([tensor("uint8", [1]), 2], "uint8"),
        ([tensor("float16", [1]), [2.5]], "float16"),
        ([tensor("int8", [1]), [2.5]], "float64"),
        ([tensor("int8", [1]), tensor("int32", 2)], "int32"),
        ([tensor("float32", [1]), {"complex": [0, 1]}], "complex64"),
    ],
)
def test_bare_numbers_are_weakly_typed(door, args, dtype):
    assert run(door, "add", *args)["dtype"] == dtype


@pytest.mark.parametrize("bare", [300, [1, 300], [-129]])
def test_a_bare_number_must_fit_the_dtype_that_it_takes(door, bare):
    run(door, "add", tensor("int8", [1, 1]), [1, 2])  # so that a plan is cached
    with refused(422, "does not fit in int8", OverflowError):
        run(door, "add", tensor("int8", [1, 1]), bare)


def test_a_cached_plan_tells_equal_numbers_of_other_types_apart(by_json):
    results = [run(by_json, "full", [1], each)["data"] for each in (1, 1.0, True, 0.0, -0.0)]
    assert repr(results) == "[[1], [1.0], [True], [0.0], [-0.0]]"


def test_infer_and_explain_need_no_data(door):
    other = {"dtype": "float64", "shape": [3, 5]}
    assert door("POST /v1/ops/matmul/infer", args=[SPEC, other])["outputs"] == [
        {"name": "out", "dtype": "float64", "shape": [2, 5]}
    ]
    (step,) = door("POST /v1/ops/add/explain", args=[SPEC, SPEC])["steps"]
    assert [each["kernel"] for each in step["candidates"] if each["chosen"]] == [step["kernel"]]


def test_a_run_needs_data_even_after_one_that_had_it(door):
    run(door, "negative", tensor("float32", [0] * 6, [2, 3]))
    with refused(422, "lacks the key 'data'"):
        run(door, "negative", SPEC)


def test_steps_are_listed_only_on_request(door):
    call = {"route": "POST /v1/ops/add/run", "args": [[1], [2]]}
    assert "steps" not in door(**call)
    (step,) = door(**call, options={"profile": True})["steps"]
    assert (step["op"], step["device"]) == ("add", "cpu")
    assert step["seconds"] > 0


def test_a_missing_device_never_gives_a_cpu_result(door):
    with refused(422, "no device 'cuda'", opyard.NoKernel):
        run(door, "add", [1], [2], options={"device": "cuda"})
    with refused(422, "no device 'cuda:0'", opyard.NoKernel):
        door("POST /v1/tensors", data=[1], device="cuda:0")


def test_a_graph_runs_infers_and_explains_under_its_hash(door):
    nodes = graph_of("subtract", ref("x"), ref("y"), inputs=("x", "y"))
    id = door("POST /v1/graphs", nodes=nodes)["id"]
    renamed = graph_of("subtract", ref("a"), ref("b"), inputs=("a", "b"))
    assert door("POST /v1/graphs", version=1, nodes=renamed)["id"] == id

    (out,) = door(f"POST /v1/graphs/{id}/run", args=[tensor("int16", [5, 7]), 2])["outputs"]
    assert (out["dtype"], array_of(out).tolist()) == ("int16", [3, 5])
    (spec,) = door(f"POST /v1/graphs/{id}/infer", args=[SPEC, 2.0])["outputs"]
    assert spec == {"name": out["name"], **SPEC}
    (step,) = door(f"POST /v1/graphs/{id}/explain", args=[SPEC, SPEC])["steps"]
    assert step["ops"] == ["subtract"]


def test_a_variable_reads_a_resident_tensor(door):
    weights = door("POST /v1/tensors", data=[10, 20])["id"]
    variable = {"name": "w", "op": "variable", "kwargs": {"id": weights}}
    id = door("POST /v1/graphs", nodes=[*graph_of("add", ref("x"), ref("w")), variable])["id"]
    assert array_of(door(f"POST /v1/graphs/{id}/run", args=[1])["outputs"][0]).tolist() == [11, 21]
    door(f"DELETE /v1/tensors/{weights}")
    with refused(404, weights, opyard.ArrayLost):
        door(f"POST /v1/graphs/{id}/run", args=[1])


def test_an_error_in_a_graph_names_its_node(door):
    id = door("POST /v1/graphs", nodes=graph_of("sum", ref("x"), axis=3))["id"]
    with refused(422, "Node 'call'.*axis", IndexError) as caught:
        door(f"POST /v1/graphs/{id}/run", args=[[1]])
    assert caught.value.context == {"node": "call"}


def test_an_unknown_graph_asks_to_be_sent(door):
    with refused(404, "POST it", opyard.NotFound) as caught:
        door("POST /v1/graphs/abc/run")
    assert caught.value.context == {"graph": "abc"}


def test_a_tensor_is_put_listed_read_and_freed(door):
    put = door("POST /v1/tensors", **tensor("int16", [[1, 2], [3, 4]]), ttl=90)
    id = put["id"]
    assert put == {"id": id, "dtype": "int16", "shape": [2, 2], "device": "cpu", "ttl": 90}
    listed = {each["id"]: each for each in door("GET /v1/tensors")["tensors"]}
    assert 0 < listed[id]["ttl"] <= 90
    copy = door("POST /v1/tensors", id=id)["id"]
    door(f"DELETE /v1/tensors/{id}")
    assert array_of(door(f"GET /v1/tensors/{copy}")).tolist() == [[1, 2], [3, 4]]
    for method in ("GET", "DELETE"):
        with refused(404, "freed", opyard.ArrayLost):
            door(f"{method} /v1/tensors/{id}")


def test_a_kept_result_is_an_argument_as_it_was_described(door):
    kept = run(door, "add", [[1, 2], [3, 4]], 1, options={"keep": True})
    assert "data" not in kept
    assert kept["ttl"] == 600
    turned = run(door, "permute_dims", kept, [1, 0], options={"keep": True}, ttl=30)
    assert turned["ttl"] == 30
    assert array_of(run(door, "add", turned, 0, free=[kept["id"]])).tolist() == [[2, 4], [3, 5]]
    assert array_of(door(f"GET /v1/tensors/{turned['id']}")).tolist() == [[2, 4], [3, 5]]
    with refused(404, "freed"):
        run(door, "negative", kept)


def test_an_id_from_another_boot_says_so(door):
    with refused(404, "restarted", opyard.ArrayLost):
        run(door, "negative", {"id": "other-0"})


def test_a_bare_list_must_fit_the_float_dtype_beside_it(by_json):
    with refused(422, "does not fit in float32"):
        run(by_json, "add", {"dtype": "float32", "data": [1, 2]}, [1e300, 1])
