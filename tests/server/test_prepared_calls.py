"""A call like one that was seen before is not prepared again, and is answered as if it were."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opyard
from opyard._core.wire import frames
from opyard_service.api.routes import calls
from opyard_service.api.transports import prepared_calls
from server.doors import array_of, frame, graph_of, open_door, ref, refused, run
from support.servers import server_thread

ADMIN = "open-sesame"
X = np.arange(6, dtype="float32")


@pytest.fixture(scope="module")
def served(data_dir):
    with server_thread(data_dir, token=ADMIN, memory_limit=2**22) as url_and_engine:
        yield url_and_engine


def stream_of(url, token):
    return open_door("stream", url, {"Authorization": f"Bearer {token}"})


@pytest.fixture
def stream(served):
    with stream_of(served[0], ADMIN) as door:
        yield door


@pytest.fixture
def prepared(monkeypatch):
    """The action of each call that is checked and bound afresh."""
    actions, prepare = [], calls._Call.__init__

    def counted(call, action, *request):
        actions.append(action.__name__)
        prepare(call, action, *request)

    monkeypatch.setattr(calls._Call, "__init__", counted)
    return actions


def test_a_repeated_header_is_prepared_once_and_runs_on_its_own_data(stream, prepared):
    for step in range(4):
        mask = (np.arange(6) * step % 3).astype("uint8").view(bool)  # some of whose bytes are 2
        found = run(stream, "where", mask, 0.5, X + step)
        assert_array_equal(found["data"], np.where(mask.view("uint8") > 0, 0.5, X + step))
        assert (found["name"], found["dtype"], found["shape"]) == ("out", "float32", [6])
    assert len(prepared) == 1


def test_a_header_that_differs_only_in_its_tensors_is_prepared_once(stream, prepared):
    for x in (X, X[:4], X.reshape(2, 3), X.astype("int8"), X[:4]):
        assert_array_equal(run(stream, "subtract", x, 2 * x)["data"], -x, strict=True)
    with refused(422, "broadcast"):
        run(stream, "subtract", X, X[:4])
    assert len(prepared) == 1


@pytest.mark.parametrize("way", ["json", "msgpack", "frames", "stream"])
def test_a_call_on_resident_arrays_is_prepared_once(served, way, prepared):
    keeping = {"options": {"keep": True}, "lease": f"by-{way}"}
    with open_door(way, served[0], {"Authorization": f"Bearer {ADMIN}"}) as door:
        ids = [door("POST /v1/tensors", dtype="int8", data=[1, 2])["id"]]
        for step in range(4):
            joined = [{"id": ids[-1]}, {"dtype": "int8", "data": [step]}]
            request = {**keeping, "request_id": step, "free": ids[-2:-1]}
            ids.append(run(door, "concat", joined, **request)["id"])
            assert run(door, "concat", joined, **request)["id"] == ids[-1]
        assert array_of(door(f"GET /v1/tensors/{ids[-1]}")).tolist() == [1, 2, 0, 1, 2, 3]
        with refused(404, "is lost"):
            run(door, "concat", [{"id": ids[2]}, joined[1]], **keeping)
        for key, bad in (("free", [1]), ("free", "id"), ("request_id", True), ("request_id", "")):
            with refused(422, key):
                run(door, "concat", joined, **keeping, **{key: bad})
        door(f"DELETE /v1/leases/by-{way}")
    assert len(prepared) == 1


def test_a_prepared_write_is_made_once_for_each_request_id(stream, prepared):
    nodes = [
        {"name": "x", "op": "input"},
        {"name": "more", "op": "add", "args": [ref("x"), 1]},
        {"name": "write", "op": "assign", "args": [ref("x"), ref("more")]},
    ]
    graph, held = stream("POST /v1/graphs", nodes=nodes), stream("POST /v1/tensors", data=X)
    for id in ("a", 2, 2, "c", "a"):
        stream(f"POST /v1/graphs/{graph['id']}/run", args=[{"id": held["id"]}], request_id=id)
    assert_array_equal(stream(f"GET /v1/tensors/{held['id']}")["data"], X + 3)
    assert len(prepared) == 1


@pytest.mark.parametrize("way", ["json", "msgpack"])
def test_plain_calls_share_an_outline_only_where_they_differ_in_tensors(served, way, prepared):
    def tensor(*data):
        return {"dtype": "int8", "data": data}

    with open_door(way, served[0], {"Authorization": f"Bearer {ADMIN}"}) as door:
        for data in ([1, 2], [3, 4], [5]):
            found = run(door, "subtract", tensor(*data), tensor(0), lease=way)
            assert array_of(found).tolist() == data
        assert len(prepared) == 1
        for other, dtype in ((1, "int8"), (1.0, "float64"), ({"complex": [1, 0]}, "complex128")):
            assert run(door, "subtract", tensor(1), other)["dtype"] == dtype
        with refused(422, "does not fit"):
            run(door, "subtract", tensor(1), tensor(300))


def test_an_extension_is_not_taken_for_the_place_of_a_tensor(served):
    tensor = {"dtype": "int8", "data": [1]}
    with open_door("msgpack", served[0], {"Authorization": f"Bearer {ADMIN}"}) as door:
        run(door, "add", tensor, tensor)
        with pytest.raises(opyard.InvalidCall):
            run(door, "add", tensor, prepared_calls._ANY_TENSOR)


def test_a_question_is_prepared_for_each_shape_since_it_may_read_small_tensors(stream, prepared):
    for length in (5000, 3):
        reply = stream("POST /v1/ops/negative/infer", args=[np.ones(length)])
        assert reply["outputs"][0]["shape"] == [length]
    assert len(prepared) == 2


def test_a_tensor_with_no_data_is_refused_by_a_plan_that_another_call_made(stream):
    id = stream("POST /v1/graphs", nodes=graph_of("negative", ref("x")))["id"]
    for length in (5, 6):
        stream(f"POST /v1/graphs/{id}/run", args=[X[:length]])
    for length in (5, 6, 7):
        with refused(422, "lacks the key 'data'"):
            stream(f"POST /v1/graphs/{id}/run", args=[{"dtype": "float32", "shape": [length]}])


def test_a_tensor_that_is_wrapped_is_not_taken_from_an_earlier_frame(stream):
    for step in range(3):
        wrapped = {"dtype": "float32", "shape": [6], "data": X * step}
        assert_array_equal(run(stream, "add", wrapped, X + step)["data"], X * step + X + step)


def test_a_known_header_with_another_length_of_tensors_is_refused(stream):
    whole = frame({"route": "POST /v1/ops/negative/run", "args": [X]})
    stream.raw(whole)
    magic, header, payload = frames.PREFIX.unpack_from(whole)
    longer = frames.PREFIX.pack(magic, header, payload + 4) + whole[frames.PREFIX.size :] + bytes(4)
    with refused(400, "4 more bytes"):
        stream.raw(longer)
    assert_array_equal(stream.raw(whole)["outputs"][0]["data"], -X)


def test_a_known_header_is_refused_while_memory_is_short(stream):
    large = np.ones(7 * 2**16, "float32")
    assert run(stream, "max", large)["data"] == 1
    held = [stream("POST /v1/tensors", data=large[: 5 * 2**16])["id"] for _ in range(2)]
    with refused(413, "memory"):
        run(stream, "max", large)
    stream("POST /v1/leases/none", free=held)
    assert run(stream, "max", large * 2)["data"] == 2


def test_a_replaced_or_removed_op_is_noticed(served, stream):
    with opyard.connect(served[0], ADMIN) as yard:
        for factor in (2, 3):
            yard.register_op("team.scaled", lambda x, by=factor: x * by, inputs=["x"], replace=True)
            for _ in range(2):
                assert_array_equal(run(stream, "team.scaled", X)["data"], X * factor)
        yard.remove_op("team.scaled")
    with refused(404, "team.scaled"):
        run(stream, "team.scaled", X)


def test_a_forgotten_graph_is_noticed(served, stream):
    id = stream("POST /v1/graphs", nodes=graph_of("negative", ref("x")))["id"]
    for _ in range(2):
        assert_array_equal(stream(f"POST /v1/graphs/{id}/run", args=[X])["outputs"][0]["data"], -X)
    served[1].planner.graphs.discard_if(lambda _: True)
    with refused(404, "no graph"):
        stream(f"POST /v1/graphs/{id}/run", args=[X])


def test_a_resident_array_is_looked_up_each_time_and_not_held(served, stream):
    quota = served[1].hardware.cpu.quota
    before = quota.used
    held = {"id": stream("POST /v1/tensors", data=X)["id"]}
    for _ in range(2):
        assert_array_equal(run(stream, "add", held, X)["data"], 2 * X)
    run(stream, "assign", held, X + 1)
    assert_array_equal(run(stream, "add", held, X)["data"], 2 * X + 1)
    stream(f"DELETE /v1/tensors/{held['id']}")
    assert quota.used == before
    with refused(404, "is lost"):
        run(stream, "add", held, X)


def test_each_repeat_that_keeps_its_result_gets_a_new_one(stream):
    kept = [run(stream, "negative", X + step, options={"keep": True}) for step in range(3)]
    for step, each in enumerate(kept):
        assert_array_equal(stream(f"GET /v1/tensors/{each['id']}")["data"], -X - step)


def test_another_token_gains_nothing_from_a_known_header(served, stream):
    held = {"id": stream("POST /v1/tensors", data=X)["id"]}
    run(stream, "add", held, X)
    for scope, cause in (("read", "lacks the scope run"), ("run", "another token")):
        token = stream("POST /v1/tokens", name=f"may-{scope}", scopes=[scope])["token"]
        with stream_of(served[0], token) as other:
            run(stream, "add", held, X)
            with refused(403, cause):
                run(other, "add", held, X)


def test_only_so_many_headers_are_remembered(stream, prepared):
    def ask(number):
        stream("POST /v1/ops/add/infer", args=[X, number], lease="long" * 64)

    count = prepared_calls.CAPACITY // 512
    for number in [*range(count), count - 1]:
        ask(number)
    assert len(prepared) == count
    ask(0)
    assert len(prepared) == count + 1


def test_a_long_header_is_not_remembered(stream, prepared):
    for _ in range(2):
        assert run(stream, "sum", [1] * prepared_calls.LONGEST_HEADER)["data"] == 2**12
    assert len(prepared) == 2
