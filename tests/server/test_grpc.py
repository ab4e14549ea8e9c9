"""KServe over gRPC, through Triton's own client. What that would not send goes by a channel."""

import contextlib
import json
import logging
import queue
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import grpc
import numpy as np
import psutil
import pytest
import trustme
from tritonclient.grpc import service_pb2
from tritonclient.utils import np_to_triton_dtype

import opyard
from opyard_service.api.transports.grpc import schema, threads
from opyard_service.api.transports.grpc.server import GrpcServer
from opyard_service.runtime.bounds import Bounds
from server.doors import open_door
from server.gate import Gated
from support.kserve import DIRECT, INFER, Triton, grpc_address, raw_request
from support.metrics import Scrape
from support.servers import ServerProcess, server_thread
from support.waiting import PATIENCE, eventually

TOKEN = "the-admin-token"
BEARER = (("authorization", f"Bearer {TOKEN}"),)
X = np.random.default_rng(0).standard_normal((3, 5)).astype(np.float32)
CONTENTS = {"bool": "bool", "float32": "fp32", "float64": "fp64", "int64": "int64"}
CONTENTS |= {"int8": "int", "int32": "int", "uint16": "uint", "uint64": "uint64"}
Code = grpc.StatusCode


@contextlib.contextmanager
def serving(data_dir, **bounds):
    own = Gated(dict(BEARER))
    settings = {"token": TOKEN, "memory_limit": 2**26, "grpc_port": 0, "bounds": Bounds(**bounds)}
    with server_thread(data_dir, own.library, **settings) as (own.url, own.engine):
        own.address = grpc_address(own.url, TOKEN)
        with (
            Triton("grpc", own.address, TOKEN) as own.triton,
            grpc.insecure_channel(own.address, DIRECT) as own.channel,
            open_door("json", own.url, dict(BEARER)) as own.door,
        ):
            yield own


@pytest.fixture(scope="module")
def own(data_dir):
    with serving(data_dir) as own:
        yield own


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def send(own, request, **options):
    data = request if isinstance(request, bytes) else request.SerializeToString()
    reply = own.channel.unary_unary(INFER)(data, metadata=BEARER, timeout=PATIENCE, **options)
    return service_pb2.ModelInferResponse.FromString(reply)


@contextlib.contextmanager
def failing(code, cause=""):
    with pytest.raises(grpc.RpcError) as caught:
        yield caught
    assert (caught.value.code(), cause in caught.value.details()) == (code, True), caught.value


def metric(own, name, **labels):
    return Scrape(own.url, own.door.client)(name, door="grpc", **labels)


def test_our_messages_are_tritons_on_the_wire():
    def compare(ours, theirs):
        for field in ours.fields:
            same = theirs.fields_by_name[field.name]
            traits = ("number", "type", "is_repeated", "has_presence")
            assert [getattr(field, x) for x in traits] == [getattr(same, x) for x in traits]
            if field.message_type:
                compare(field.message_type, same.message_type)
            for value in field.enum_type.values if field.enum_type else ():
                assert same.enum_type.values_by_name[value.name].number == value.number

    (service,) = service_pb2.DESCRIPTOR.services_by_name.values()
    assert f"/{service.full_name}/" == schema.SERVICE
    offered = {x.name for x in service.methods if not x.name.endswith(("Setting", "Settings"))}
    assert schema.SIGNATURES.keys() == {name for name in offered if "SharedMemory" not in name}
    for name, (takes, gives) in schema.SIGNATURES.items():
        compare(takes.DESCRIPTOR, service.methods_by_name[name].input_type)
        compare(gives.DESCRIPTOR, service.methods_by_name[name].output_type)


def test_it_describes_itself_and_says_what_it_does_not_offer(own):
    triton = own.triton
    assert triton.get_server_metadata()["version"] == opyard.__version__
    assert triton.get_model_metadata("softmax", "1")["inputs"][0]["name"] == "x"
    assert (triton.is_model_ready("add"), triton.is_model_ready("add", "2")) == (True, False)
    for ask in (triton.get_log_settings, triton.get_system_shared_memory_status):
        with triton.refused(501, "not offered"):
            ask()
    with triton.refused(400, "Shared memory is not offered"):
        shared = triton.module.InferInput("x", [1], "FP32").set_shared_memory("a", 4)
        triton.infer("copy", [shared])
    with triton.refused(400, "no state is kept"):
        triton.run("copy", {"x": X}, sequence_id=7)


@pytest.mark.parametrize("dtype", [*CONTENTS, "float16"])
def test_a_tensor_comes_back_as_it_went_raw_or_as_contents(own, dtype):
    kind = np.dtype(dtype).kind
    info = {"f": np.finfo, "b": lambda _: mock.Mock(min=0, max=1)}.get(kind, np.iinfo)(dtype)
    x = np.array([[info.min, info.max, 1]], dtype)
    for each in (x, x[:, ::-1], x[0, :1].reshape(())):
        assert_same(own.triton.run("copy", {"x": each}).as_numpy("out"), each)
    if dtype in CONTENTS:
        tensor = {"name": "x", "datatype": np_to_triton_dtype(x.dtype), "shape": x.shape}
        tensor["contents"] = {f"{CONTENTS[dtype]}_contents": x[0].tolist()}
        reply = send(own, service_pb2.ModelInferRequest(model_name="copy", inputs=[tensor]))
        assert reply.raw_output_contents == [x.tobytes()]


def test_a_call_that_is_known_gets_its_own_id_and_data(own):
    wanted = [own.triton.module.InferRequestedOutput("values")]
    for id, x in (("é", X), ("b" * 300, -X), ("", 2 * X)):
        options = {"request_id": id, "parameters": {"k": 2}, "compression_algorithm": "gzip"}
        result = own.triton.run("topk", {"x": x}, outputs=wanted, **options)
        assert (result.get_response().id, result.as_numpy("indices")) == (id, None)
        assert_same(result.as_numpy("values"), -np.sort(-x)[:, :2])
    x, empty = np.arange(2**21, dtype=np.float32), np.empty(0, np.float32)
    joined = own.triton.run("concat", {"arrays_1": x, "arrays_0": empty}).as_numpy("out")
    assert_same(joined, x)
    flags = raw_request("sum", x=np.uint8([0, 2, 255]).view(bool))
    assert send(own, flags).raw_output_contents == [np.int64(2).tobytes()]


def test_a_stream_answers_in_order_and_outlives_an_error_but_not_its_token(own):
    token = own.door("POST /v1/tokens", name="streamer", scopes=["run"])["token"]
    replies = queue.SimpleQueue()
    with Triton("grpc", own.address, token) as triton:

        def ask(model, id):
            options = {"request_id": id, "enable_empty_final_response": True}
            triton.client.async_stream_infer(model, triton.inputs(x=X), **options)

        triton.start_stream(lambda result, error: replies.put(error or result))
        for model, id in (("copy", "a"), ("absent", "b"), ("copy", "c")):
            ask(model, id)
        first, error, last = (replies.get(timeout=PATIENCE) for _ in range(3))
        assert (first.get_response().id, last.get_response().id) == ("a", "c")
        assert last.get_response().parameters["triton_final_response"].bool_param
        assert_same(last.as_numpy("out"), X)
        assert "no op named 'absent'" in str(error)
        own.door("DELETE /v1/tokens/streamer")
        ask("copy", "d")
        assert replies.get(timeout=PATIENCE).status() == "StatusCode.UNAUTHENTICATED"


def test_each_method_but_health_needs_a_token_and_its_scope(own):
    def refusal(method, token=None):
        metadata = [("authorization", f"Bearer {token}")] if token else []
        try:
            list(own.channel.stream_stream(method)(iter([b""]), metadata=metadata))
        except grpc.RpcError as error:
            return error.code()
        return None

    tokens = {
        scope: own.door("POST /v1/tokens", name=scope, scopes=[scope])["token"]
        for scope in ("read", "run", "write")
    }
    needs = dict.fromkeys(("ModelInfer", "ModelStreamInfer"), "run")
    needs |= dict.fromkeys(("RepositoryModelLoad", "RepositoryModelUnload"), "write")
    for name in schema.SIGNATURES:
        method, is_open = schema.SERVICE + name, name in ("ServerLive", "ServerReady")
        for token in (None, "wrong"):
            assert refusal(method, token) == (None if is_open else Code.UNAUTHENTICATED), name
        denied = {x for x in tokens if refusal(method, tokens[x]) == Code.PERMISSION_DENIED}
        assert denied == (tokens.keys() - {needs[name]} if name in needs else set()), name
    assert own.channel.unary_unary("/grpc.health.v1.Health/Check")(b"") == b"\x08\x01"


def test_a_token_learns_nothing_of_another_namespace_from_a_call_that_is_remembered(own):
    with opyard.connect(own.url, TOKEN) as yard:
        yard.register_op("closed.same", lambda x: x)
    made = own.door("POST /v1/tokens", name="ann", scopes=["run"], read_namespaces=["team"])
    for way in (("grpc", own.address), ("http", own.url)):
        with Triton(*way, TOKEN) as admin, Triton(*way, made["token"]) as ann:
            assert_same(admin.run("same", {"x": X}).as_numpy("out"), X)
            with ann.refused(404, "no op named 'same'"):
                ann.run("same", {"x": X})
    (counts,) = own.triton.get_inference_statistics("same")["model_stats"]
    assert not counts["inference_stats"]["fail"].get("count")
    for door in ("stream", "json"):
        with (
            open_door(door, own.url, dict(BEARER)) as admin,
            open_door(door, own.url, {"authorization": f"Bearer {made['token']}"}) as ann,
        ):
            admin("POST /v1/ops/closed.same/run", args=[[1.0]])
            with pytest.raises(opyard.NotFound, match=r"no op named 'closed\.same'"):
                ann("POST /v1/ops/closed.same/run", args=[[1.0]])


def spoiled(raw=None, **changes):
    request = raw_request("sum", x=np.float32([1, 2]))
    tensor = {"name": "x", "datatype": "FP32", "shape": [2], **changes}
    request.inputs[0].CopyFrom(service_pb2.ModelInferRequest.InferInputTensor(**tensor))
    request.raw_input_contents[:] = request.raw_input_contents[:] if raw is None else raw
    return request.SerializeToString()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (spoiled()[:-1], "truncated"),
        (b"\x0b", "not this method's protobuf"),
        (b"\x0a\x01\xff", "not this method's protobuf"),
        (spoiled() + b"\x1a\x01\xff", "id is not UTF-8"),
        (spoiled([b"1234567"]), "takes 8 bytes, not 7"),
        (spoiled([bytes(8)] * 2), "1 inputs, and 2 raw_input_contents"),
        (spoiled([]), "takes 2 values, but its data has 0"),
        (spoiled(shape=[2**40]), "bytes, not 8"),
        (spoiled(shape=[-2]), "negative length"),
        (spoiled(datatype="BYTES"), "'BYTES' is not offered"),
        (spoiled(name="y" * 10_000), "has no input"),
        (spoiled(contents={"fp32_contents": [1, 2]}), "both contents and"),
        (spoiled([], contents={"int_contents": [1, 2]}), "goes in fp32_contents"),
        (spoiled([], datatype="INT8", contents={"int_contents": [1, 200]}), "200 does not fit"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_bad_message_is_told_the_cause_even_after_a_good_one_like_it(own, data, cause):
    send(own, spoiled())
    with failing(Code.INVALID_ARGUMENT, cause):
        send(own, data)


def test_a_failure_is_logged_and_counted_under_its_id(own, caplog):
    before = metric(own, "door_errors_total", status="404")
    with caplog.at_level(logging.INFO, "opyard"), failing(Code.NOT_FOUND) as caught:
        send(own, raw_request("softmax", "7", x=X))
    (fields,) = (record.fields for record in caplog.records)
    assert fields["request_id"] == dict(caught.value.trailing_metadata())["x-request-id"]
    assert (fields["door"], fields["caller"], fields["op"]) == ("grpc", "admin", "softmax")
    assert fields["peer"].startswith("127.0.0.1:")
    assert metric(own, "door_errors_total", status="404") == before + 1
    assert metric(own, "door_bytes_total", direction="received") > X.nbytes


def test_a_timeout_or_a_cancel_drops_a_queued_call(own):
    call = own.channel.unary_unary(INFER)
    requests = [raw_request("test.gate", x=np.array([n])).SerializeToString() for n in (1, 2)]
    with own.busy("json"):
        with own.triton.refused(504, "timeout passed"):
            own.triton.run("test.gate", {"x": np.array([3])}, timeout=10_000)
        abandoned, patient = (call.future(each, metadata=BEARER) for each in requests)
        own.wait_for(2)
        abandoned.cancel()
        own.wait_for(1)
    assert np.int64(2).tobytes() in patient.result()
    assert own.ran == [0, 2]


@pytest.mark.heavy
def test_slow_and_abandoned_calls_end_and_leave_nothing_behind(data_dir):
    def silence():
        done.wait(PATIENCE)
        yield from ()

    def ours():
        return {each for each in threading.enumerate() if each.name == "opyard-grpc"} - others

    done, others = threading.Event(), set(threading.enumerate())
    with (
        mock.patch.object(threads, "SPARE_SECONDS", 0.2),
        serving(data_dir, stall_seconds=1, idle_seconds=1, connections=3) as own,
        socket.create_connection(own.address.split(":"), PATIENCE) as mute,
        # It takes no more of a reply than it has asked for, and it asks for none.
        grpc.insecure_channel(own.address, [*DIRECT, ("grpc.http2.bdp_probe", 0)]) as deaf,
    ):
        large = raw_request("ones")
        large.parameters["shape"].string_param = f"[{2**20}]"
        unread = deaf.unary_stream(INFER)(large.SerializeToString(), metadata=BEARER)
        stream = own.channel.stream_stream(f"{schema.SERVICE}ModelStreamInfer")
        slow = own.channel.stream_unary(INFER).future(silence(), metadata=BEARER)
        eventually(lambda: own.engine.host_pool.used >= 2**23)
        eventually(lambda: metric(own, "connections") == 2)
        with own.triton.refused(503, "--max-connections"):
            own.triton.run("copy", {"x": X})
        assert own.triton.is_server_ready()

        assert slow.exception(PATIENCE).code() == Code.CANCELLED
        eventually(lambda: own.engine.host_pool.used < 2**20)
        with failing(Code.CANCELLED):
            list(stream(silence(), metadata=BEARER))
        done.set()
        unread.cancel()
        states = ("receiving", "sending", "idle")
        assert [metric(own, "door_timeouts_total", state=each) for each in states] == [1, 1, 1]
        with contextlib.suppress(ConnectionResetError):
            while mute.recv(4096):
                pass
        eventually(lambda: not ours())
        assert_same(own.triton.run("copy", {"x": X}).as_numpy("out"), X)


@pytest.mark.heavy
def test_a_real_server_keeps_to_its_limits_its_tls_and_its_log(data_dir, tmp_path):
    authority, ca, both = trustme.CA(), tmp_path / "ca", tmp_path / "both"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(both)
    flags = ("--grpc-port=0", "--tls-cert", both, "--memory-limit=64MiB", "--max-kserve-bytes=4MiB")
    with (
        (tmp_path / "log").open("w") as log,
        ServerProcess(data_dir, *flags, stderr=log) as server,
    ):
        address = grpc_address(server.url, verify=False)
        with Triton("grpc", address) as plain, plain.refused(503, None):
            plain.is_server_live()
        with Triton("grpc", address, ssl=True, root_certificates=str(ca)) as triton:
            assert_same(triton.run("softmax", {"x": X * 0}).as_numpy("out"), X * 0 + 0.2)
            with triton.refused(401, "through a proxy"):
                triton.client.get_server_metadata(headers={"x-forwarded-for": "192.0.2.1"})

        def peak():
            status = Path(f"/proc/{server.process.pid}/status").read_text()
            return int(status.partition("VmHWM:")[2].split()[0]) * 1024

        before, credentials = peak(), grpc.ssl_channel_credentials(ca.read_bytes())
        outputs, numbers = b"\x32\x00" * 2**20, raw_request("sum")
        numbers.inputs.add(name="x", datatype="INT64").contents.int64_contents.extend([1] * 2**21)
        with grpc.secure_channel(address, credentials, DIRECT) as channel:
            for data, compression, cause in (
                (bytes(2**27), grpc.Compression.NoCompression, "larger than max"),
                (bytes(2**27), grpc.Compression.Gzip, "larger than max"),
                (outputs, None, "fewer than 131,072 fields"),
                (numbers.SerializeToString(), None, "--memory-limit"),
            ):
                with failing(Code.RESOURCE_EXHAUSTED, cause):
                    channel.unary_unary(INFER)(data, compression=compression)
        assert peak() - before < 2**25

        sockets = psutil.Process(server.process.pid).net_connections()
        assert {each.laddr.ip.removeprefix("::ffff:") for each in sockets} == {"127.0.0.1"}
        assert server.stop(signal.SIGTERM) == 0
    lines = list(map(json.loads, (tmp_path / "log").read_text().splitlines()))
    assert {each["level"] for each in lines} == {"info"}


@pytest.mark.heavy
def test_a_port_that_is_taken_is_refused_and_no_port_imports_nothing(own):
    dispatcher = mock.Mock(engine=own.engine, **{"connections.bounds": Bounds()})
    with pytest.raises(opyard.Unavailable, match="another --grpc-port"):
        GrpcServer(dispatcher, "127.0.0.1", int(own.address.rpartition(":")[2]), None)
    script = "import sys, opyard_service.cli.startup; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"grpc", "google.protobuf", "onnx"} & set(loaded)
