"""Bad input gets a typed error that names its cause, and the server goes on."""

import msgpack
import numpy as np
import psutil
import pytest

import opyard
from opyard._core.limits import LIMITS
from opyard._core.spec import MAX_RANK
from opyard._core.wire import frames
from server.doors import (
    ENCODE,
    FRAMES,
    JSON,
    MSGPACK,
    answer_in,
    array_of,
    connect,
    frame,
    graph_of,
    head,
    memory,
    nested,
    open_door,
    read_response,
    ref,
    refused,
    run,
    tensor,
)
from support.servers import ServerProcess
from support.waiting import eventually

ADD = "POST /v1/ops/add/run"
LIMIT = 64 * 2**20


@pytest.fixture(scope="module")
def small(data_dir):
    with ServerProcess(data_dir, "--memory-limit", LIMIT) as process:
        yield process


def goes_on(door):
    assert array_of(run(door, "add", [1], [2])).tolist() == [3]


def described(dtype, shape, code=frames.TENSOR_EXTENSION):
    return msgpack.ExtType(code, msgpack.packb([dtype, shape]))


def raw_frame(header, payload=b"", claimed=None):
    length = len(payload) if claimed is None else claimed
    return frames.PREFIX.pack(frames.MAGIC, len(header), length) + header + payload


def adding(way, *args):
    return msgpack.packb({"args": args, **({"route": ADD} if way == "stream" else {})})


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ({"arg": []}, 422, "unknown key 'arg'"),
        ({"options": {"fused": True}}, 422, "unknown key 'options.fused'.*fuse"),
        ({"options": {"keep": "yes"}}, 422, "options.keep"),
        ({"options": {"timeout": 0}}, 422, "options.timeout"),
        ({"options": {"timeout": float("nan")}}, 422, "options.timeout"),
        ({"ttl": float("inf")}, 422, "ttl"),
        ({"args": {"x": 1}}, 422, "args"),
        ({"args": [1]}, 422, "missing"),
        ({"args": [1, 2], "kwargs": {"axis": 0}}, 422, "no parameter 'axis'"),
        ({"args": [1, 2], "options": {"kernel": "nope"}}, 404, "nope"),
        ({"args": [[1, 2], [1, 2, 3]]}, 422, "broadcast"),
    ],
)
def test_a_bad_call(door, body, status, cause):
    with refused(status, cause):
        door(ADD, **body)
    goes_on(door)


@pytest.mark.parametrize(
    ("written", "status", "cause"),
    [
        ([[1, 2], [3]], 422, "lengths differ"),
        ([1, [2]], 422, "lengths differ"),
        ([[1], 2], 422, "lengths differ"),
        ([1, None], 422, "None is not a number"),
        (["1"], 422, "'1' is not a number"),
        ({"shape": [1], "data": [1]}, 422, "lacks the key 'dtype'"),
        ({**tensor("int8", [1]), "order": "F"}, 422, "unknown key 'order'"),
        ({**tensor("int8", [1]), "weak": "yes"}, 422, "weak"),
        (tensor("float128", [1]), 422, "float128"),
        (tensor("object", [1]), 422, "object"),
        (tensor("datetime64[s]", [1]), 422, "datetime"),
        (tensor("f4," * 1000, [1]), 422, r"^.{,40} is not a dtype"),
        (tensor(7, [1]), 422, "7 is not a dtype"),
        (tensor("int8", [1, 2, 3], [2, 2]), 422, r"int8\[2,2\] takes 4 values.* 3"),
        (tensor("int8", [[1, 2, 3], [4, 5, 6]], [3, 2]), 422, r"nested as \(2, 3\)"),
        (tensor("int8", [1], [-1]), 422, "negative"),
        (tensor("int8", [1], [1.0]), 422, "list of integers"),
        (tensor("int8", [1], [True]), 422, "list of integers"),
        (tensor("int8", [1], [2**50]), 422, "data has 1"),
        (tensor("int8", [], [0, 2**40, 2**40]), 413, "too large"),
        (tensor("complex64", [1, 2, 3]), 422, "pair"),
        ({"id": 7}, 422, "id is a string"),
    ],
)
def test_a_bad_tensor(door, written, status, cause):
    with refused(status, cause):
        run(door, "copy", written)
    goes_on(door)


@pytest.mark.parametrize("way", ["msgpack", "stream"])
@pytest.mark.parametrize("length", [0, 7, 9])
def test_bytes_that_do_not_match_their_shape(server, way, length):
    with open_door(way, server.url) as door, refused(422, f"takes 8 bytes.* {length}"):
        run(door, "copy", tensor("float32", bytes(length), [2]))


@pytest.mark.parametrize(
    ("nodes", "status", "cause"),
    [
        (graph_of("negative", ref("call")), 422, "cycle: call -> call"),
        (
            [{"name": a, "op": "exp", "args": [ref(b)]} for a, b in ("ab", "bc", "ca")],
            422,
            "cycle: (. -> ){3}.",
        ),
        (graph_of("negative", ref("y")), 422, "reads y/out, which no node produces"),
        (graph_of("negative", {"ref": "x/values"}), 422, "no x/values"),
        (graph_of("negative", {"ref": "x"}), 422, "not a reference"),
        (graph_of("negative", {"attribute": "p"}), 422, "Node 'call'"),
        (graph_of("negative", {"graph": {"nodes": []}}), 422, "Node 'call'"),
        (graph_of("negative", ref("x"), inputs=("x", "x")), 422, "Two nodes are named 'x'"),
        (graph_of("add", ref("x"), ref("y"), inputs=("x", "y")), 422, "takes 2 arguments, not 1"),
        (graph_of("negatve", ref("x")), 404, "Node 'call'.*Did you mean negative"),
        ([{"name": "x", "op": "input", "shape": [1]}], 422, "unknown key 'shape'"),
        ([{"name": "a/b", "op": "input"}], 422, "cannot name a node"),
        ([{"name": "r", "op": "output", "args": [1]}], 422, "one reference"),
        ({}, 422, "must be a list"),
    ],
)
def test_a_bad_graph(door, nodes, status, cause):
    with refused(status, cause):
        door(f"POST /v1/graphs/{door('POST /v1/graphs', nodes=nodes)['id']}/run", args=[[1]])
    goes_on(door)


def test_a_bad_axis_in_an_overload_that_is_array_code(by_json):
    with refused(422, "axis 3 is out of bounds", IndexError):
        run(by_json, "split", [1, 2], kwargs={"sections": 1, "axis": 3})


def test_a_graph_of_a_later_format(door):
    with refused(422, "format version 2"):
        door("POST /v1/graphs", version=2, nodes=[])


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"args=1", 400, "JSON does not parse.*line 1"),
        (b'{"args": [1, 2]} x', 400, "Extra data"),
        (b'{"args": [1, 2], "args": [3, 4]}', 400, "'args' is given twice"),
        (b'{"args": ["\xff"]}', 400, "utf-8"),
        (b"[" * 100_000, 400, "JSON does not parse"),
        (b'{"args": [1, %b]}' % (b"9" * 5000), 400, "digits"),
        (b'{"args": [1, %d]}' % 2**64, 422, "64 bits"),
        (b'{"args": [1, [%d]]}' % 2**64, 422, "64 bits"),
        (b'{"args": [1, "\\ud800"]}', 422, "not valid Unicode"),
        (b'{"args": [1, {"id": "\\ud800"}]}', 404, "lost"),
        (b'{"\\ud800": 1}', 422, "(?i)unicode|unknown key"),
        (b"[1, 2]", 422, "should be an object"),
    ],
    ids=lambda each: str(each)[:30],
)
def test_malformed_json(by_json, body, status, cause):
    with refused(status, cause):
        by_json.raw(body)


@pytest.mark.parametrize("way", ["msgpack", "frames", "stream"])
@pytest.mark.parametrize(
    "header",
    [b"\xc1", b"\x80\x80", b"\xdd\xff\xff\xff\xff", b"\x81\x01\x01", b"\xa1\xff", b"\x91" * 5000],
    ids=["reserved", "trailing", "huge-list", "int-key", "not-utf-8", "deep"],
)
def test_malformed_msgpack(server, way, header):
    with open_door(way, server.url) as door:
        with refused(400, "msgpack does not parse: [^.]"):
            door.raw(header if way == "msgpack" else raw_frame(header))
        goes_on(door)


@pytest.mark.parametrize("way", ["json", "msgpack", "frames"])
def test_a_body_cut_anywhere(server, way):
    with open_door(way, server.url) as door:
        whole = ENCODE[door.media_type]({"args": [np.arange(2) if way == "frames" else [1, 2], 1]})
        for length in range(1, len(whole)):
            with refused(400, "does not parse|truncated", opyard.InvalidCall):
                door.raw(whole[:length])
        door.raw(whole)


@pytest.mark.parametrize("way", ["frames", "stream"])
@pytest.mark.parametrize(
    ("extension", "payload", "status", "cause"),
    [
        (described("float32", [2]), 7, 400, r"too few for float32\[2\]"),
        (described("float32", [2]), 9, 400, "1 more bytes"),
        (described("float32", [2**40]), 8, 400, "too few"),
        (described("float32", [2], code=5), 8, 400, "extension 1"),
        (described("object", [1]), 8, 422, "object"),
        (described("int8", [-1]), 8, 422, "negative"),
        # Turning these into Python's numbers would take forty times their memory.
        ([described("int8", [4]), described("int8", [4])], 8, 422, "not a tensor"),
        (tensor("int16", described("int8", [8]), [8]), 8, 422, r"int16\[8\].*int8\[8\]"),
    ],
)
def test_a_frame_whose_tensors_are_wrong(server, way, extension, payload, status, cause):
    with open_door(way, server.url) as door:
        with refused(status, cause):
            door.raw(raw_frame(adding(way, extension, 1), bytes(payload)))
        goes_on(door)


def test_bytes_after_a_frame(server):
    with open_door("frames", server.url) as door, refused(400, "goes on after"):
        door.raw(frame({"args": [1, 2]}) + b"\0")


def test_a_stream_that_loses_its_framing_is_told_and_closed(server):
    with open_door("stream", server.url) as door:
        with refused(400, "starts with b'OPY1'"):
            door.raw(b"GET / HTTP/1.1\r\n")
        assert door.socket.recv(1) == b""


@pytest.mark.parametrize("message", [[], {}, {"route": 1}, {"route": np.arange(2)}])
def test_a_message_with_no_route(server, message):
    with open_door("stream", server.url) as door, refused(422, '"route"'):
        door.raw(frame(message))


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        (head("GET " + "/v1/support?ops=".ljust(65_536, "a"), {}), "maximum of 65535 bytes"),
        (head("GET /healthz", {"Content-Length": "many"}), "Content-Length"),
        (head("GET /healthz", {"Upgrade": "h2c", "Content-Length": "many"}), "Content-Length"),
        (head("POST /v1/ops/exp/run", {"Transfer-Encoding": "chunked"}) + b"zz\r\n", "chunk size"),
    ],
    ids=["a long URL", "a bad header", "a bad header with h2c", "a bad chunk"],
)
def test_a_request_that_is_not_http_is_told_why(server, request_, cause):
    with connect(server.url) as connection:
        connection.sendall(request_)
        with refused(400, cause):
            answer_in(read_response(connection))


def test_a_compressed_body_is_refused_by_name(rest):
    with refused(400, "gzip"):
        answer_in(rest.post("/v1/tensors", content=b"\x1f", headers={"Content-Encoding": "gzip"}))


def test_rank_and_nesting_stop_at_their_limits(door):
    assert run(door, "negative", nested(1, MAX_RANK))["shape"] == [1] * MAX_RANK
    for written in (
        nested(1, MAX_RANK + 1),
        nested(1, 200),
        tensor("int8", [1], [1] * (MAX_RANK + 1)),
    ):
        with refused(413, f"at most {MAX_RANK} axes", opyard.LimitExceeded):
            run(door, "negative", written)
    door("POST /v1/graphs", nodes=graph_of("f", nested(1, LIMITS.list_nesting - 1)))
    with refused(413, f"at most {LIMITS.list_nesting} deep"):
        door("POST /v1/graphs", nodes=graph_of("f", nested(1, LIMITS.list_nesting)))


def test_a_tensor_in_a_frame_is_not_taken_for_a_word_or_a_number(server):
    with open_door("stream", server.url) as door:
        with refused(422, "format version"):
            door("POST /v1/infer", graph={"nodes": [], "version": np.ones(2)})
        with refused(422, "not a tensor"):
            run(door, "copy", {b"nd": True, b"type": "u1", b"kind": np.ones(2), b"data": b"1"})


def test_a_graph_has_a_limit_on_its_nodes(door):
    with refused(422, "A node must be an object"):
        door("POST /v1/graphs", nodes=[0] * LIMITS.graph_nodes)
    with refused(413, f"at most {LIMITS.graph_nodes:,} nodes"):
        door("POST /v1/graphs", nodes=[0] * (LIMITS.graph_nodes + 1))


@pytest.mark.parametrize(
    ("media_type", "limit"), [(JSON, LIMITS.json_bytes), (MSGPACK, LIMITS.msgpack_bytes)]
)
def test_a_body_past_its_limit_is_refused_before_it_is_sent(server, media_type, limit):
    with connect(server.url) as connection:
        connection.sendall(head(ADD, {"Content-Type": media_type, "Content-Length": limit + 1}))
        with refused(413, f"at most {limit:,} bytes. Send {FRAMES}"):
            answer_in(read_response(connection))


@pytest.mark.parametrize("way", ["frames", "stream"])
def test_a_header_past_its_limit(server, way):
    with open_door(way, server.url) as door:
        with refused(413, "header has at most"):
            door.raw(raw_frame(bytes(LIMITS.frame_header_bytes + 1)))
        goes_on(door)


@pytest.mark.parametrize(
    ("op", "args"),
    [
        ("zeros", [[LIMIT + 1], "int8"]),
        ("zeros", [[2**25, 2**25]]),
        ("zeros", [[2**62, 2**62]]),
        ("arange", [1e17]),
        ("broadcast_to", [[1], [2**40]]),
        ("add", [[[1]] * 10_000, [1] * 10_000]),
    ],
)
def test_a_result_too_big_for_memory_allocates_nothing(small, way, op, args):
    process = psutil.Process(small.process.pid)
    with open_door(way, small.url) as door:
        before = process.memory_info().rss
        with refused(413, "memory", opyard.LimitExceeded):
            run(door, op, *args)
        assert process.memory_info().rss - before < LIMIT // 4
        goes_on(door)


@pytest.mark.parametrize("way", ["frames", "stream"])
@pytest.mark.parametrize(("count", "length"), [(1, LIMIT + 1), (3, LIMIT // 2), (2049, 2**15)])
def test_tensors_too_big_for_memory_are_refused_and_skipped(small, way, count, length):
    header = adding(way, [described("int8", [length])] * count)
    with open_door(way, small.url) as door:
        with refused(413, "memory", opyard.LimitExceeded):
            door.raw(raw_frame(header, bytes(count * length)))
        goes_on(door)
        eventually(lambda: memory(door)["used"] == 0)


@pytest.mark.parametrize("way", ["frames", "stream"])
def test_an_upload_that_stops_halfway_gives_its_memory_back(small, way):
    start = raw_frame(adding(way, described("int8", [2**24]), 1), bytes(100), claimed=2**24)
    with open_door("json", small.url) as watcher, open_door("stream", small.url) as stream:
        with stream.socket if way == "stream" else connect(small.url) as connection:
            opening = head(ADD, {"Content-Type": FRAMES, "Content-Length": 2**25})
            connection.sendall(start if way == "stream" else opening + start)
            eventually(lambda: memory(watcher)["used"] >= 2**24)
        eventually(lambda: memory(watcher)["used"] == 0)
