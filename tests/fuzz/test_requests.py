"""No request gets a 500, stops the server, or goes unanswered, and no text reaches generated C."""

import base64
import contextlib
import functools
import gzip
import json
import random
import socket

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2

from control.programs import random_arguments
from fuzz import grammars, models
from fuzz.mutations import (
    INTEGERS,
    MARK,
    MARKED,
    mutated,
    mutated_bytes,
    spliced,
    stretched,
    text,
    written,
)
from fuzz.regions import spoiled_program, symbolic_question
from fuzz.rounds import fuzz
from fuzz.target import quoted
from opyard._core.wire import frames
from opyard._core.wire.literals import as_literal
from opyard_service.api.transports.grpc.schema import SERVICE, SIGNATURES
from server.doors import JSON, MSGPACK, connect, frame, graph_of, read_response, ref
from server.peers import FORMATS, in_chunks, negation, replies_in, rest_of
from support.native import DOUBLE, SMALL, c_kernel
from support.ops_values import filled, leaves, mapped, ordinary
from support.ops_ways import OPS
from support.waiting import PATIENCE

pytestmark = [pytest.mark.heavy, pytest.mark.cpu]

X = np.ones((2, 3), np.float32)
HEADERS = [
    ("Expect", "100-continue"),
    ("Upgrade", "h2c"),
    ("Connection", "keep-alive, Upgrade"),
    ("Accept", "*/*;q=0.1"),
    ("X-Request-Id", "a"),
    ("Cookie", "a" * 20_000),
]
HTTP_PIECES = [
    *(b"\r\n", b"\n", b"\r", b"\r\n\r\n", b" ", b":", b";", b"%", b"%ff", b"?", b"\0", b"\xff"),
    *(b"-", b"0", b"f" * 16, b"9" * 20, b"Content-Length: 1\r\n", b"Content-Encoding: gzip\r\n"),
]
OPTIONS = [
    *[{}] * 8,
    {"keep": True, "wait": False},
    {"fuse": False, "profile": True, "timeout": 600},
    {"kernel": "expansion"},
    {"micro_batches": 2, "batch_inputs": [0]},
    {"sbp": "S(0)", "placement": [0]},
]
REFUSALS = ("INVALID_ARGUMENT", "NOT_FOUND", "RESOURCE_EXHAUSTED")
ON_A_GPU = {"device": "cuda", "suppose": True}
PLANS = [{}, {}, ON_A_GPU, {"kernel": "expansion"}]


def literal(value):
    if isinstance(value, list | tuple):
        return list(map(literal, value))
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    return value if isinstance(value, np.ndarray) else as_literal(value)


@functools.cache
def samples_of(name, dtype):
    found = (each for each in OPS[name].sample_rule(np.dtype(dtype)))
    small = (each for each in found if sum(x.size for x in leaves(each)) < 5000)
    return [
        {"args": literal(args), "kwargs": {key: literal(x) for key, x in kwargs.items()}}
        for args, kwargs in (filled(each, ordinary) for each in small)
    ]


def valid_call(rng):
    """One of an op's own samples."""
    while True:
        name = rng.choice(sorted(OPS))
        dtypes = [each for each in OPS[name].dtypes if each != "bfloat16"]
        if samples := samples_of(name, rng.choice(dtypes)):
            return name, rng.choice(samples)


def valid_graph(rng):
    """A call, and a second one for it to be fused with. Each node's name is marked."""
    op, call = valid_call(rng)
    arrays, names = leaves(call), iter(range(1000))
    call = mapped(lambda _: ref(f"{MARK}{next(names)}"), call)
    outputs = OPS[op].schema.output_names(1)
    after = rng.choice(["logical_not", "isnan", "sum", "abs"])
    nodes = [
        *({"name": f"{MARK}{at}", "op": "input"} for at in range(len(arrays))),
        {"name": f"{MARK}.call", "op": op, **call},
        {"name": f"{MARK}:after", "op": after, "args": [{"ref": f"{MARK}.call/{outputs[0]}"}]},
        {"name": f"{MARK}-result", "op": "output", "args": [ref(f"{MARK}:after")]},
    ]
    return nodes, arrays


def call(target, rng, path, /, **body):
    """Plans show their source with no compile, so most calls are only explained."""
    target.send(rng, f"POST {path}/infer", **body)
    target.send(rng, f"POST {path}/explain", **body, options=ON_A_GPU)
    action = "run" if rng.random() < 0.1 else "explain"
    return target.send(rng, f"POST {path}/{action}", **body, options=rng.choice(OPTIONS))


def test_calls_of_ops(target):
    def check(rng):
        op, body = valid_call(rng)
        extra = {"options": rng.choice(OPTIONS), "ttl": 0.1}
        body = mutated(rng, body) | extra if rng.random() < 0.9 else mutated(rng, body | extra)
        action = rng.choice(["run", "run", "explain"])
        return target.send(rng, f"POST /v1/ops/{op}/{action}", **body)

    fuzz(check, 300)


def test_huge_shapes(target):
    def check(rng):
        op, body = valid_call(rng)
        body = stretched(rng, mutated(rng, body) if rng.random() < 0.3 else body)
        target.send(rng, f"POST /v1/ops/{op}/run", **body)
        return target.send(rng, f"POST /v1/ops/{op}/explain", **body, options=rng.choice(PLANS))

    fuzz(check, 100)


def test_graphs(target):
    def check(rng):
        nodes, args = valid_graph(rng)
        if (how := rng.random()) < 0.6:
            nodes[-3] = mutated(rng, nodes[-3])
        elif how < 0.9:
            nodes, args = (mutated(rng, nodes), args) if how < 0.8 else (nodes, mutated(rng, args))
        target.send(rng, "POST /v1/infer", graph={"nodes": nodes}, args=args)
        graph = target.send(rng, "POST /v1/graphs", nodes=nodes)
        return graph and call(target, rng, f"/v1/graphs/{graph['id']}", args=args, ttl=0.1)

    fuzz(check, 80)


def test_regions_and_lengths(target):
    def check(rng):
        document, is_smooth = spoiled_program(rng)
        open_axes = rng.choice([[], [[0, 1]] * 7, mutated(rng, [[0], [0], [1]])])
        if not (graph := target.send(rng, "POST /v1/graphs", **document, open_axes=open_axes)):
            return False
        path, is_taken = f"/v1/graphs/{graph['id']}", False
        for _ in range(3):
            args = random_arguments(0, *rng.choices(range(5), k=2), smooth=is_smooth)
            args[-1] = rng.choice([args[-1], np.asarray(rng.choice(INTEGERS))])
            args = rng.choice([args] * 4 + [mutated(rng, args), stretched(rng, args)])
            options = rng.choice(OPTIONS) | {"fuse": False, "timeout": 0.3}  # a loop may not end
            is_taken |= bool(
                target.send(rng, f"POST {path}/run", args=args, options=options, ttl=0.1)
            )
        target.send(rng, f"POST {path}/infer", args=args)
        target.send(rng, f"POST {path}/explain", args=args, options=rng.choice(PLANS))
        return is_taken

    fuzz(check, 60)


def test_questions_about_symbolic_lengths(target):
    def check(rng):
        document, question = spoiled_program(rng)[0], symbolic_question(rng)
        question = mutated(rng, question) if rng.random() < 0.3 else question
        return target.send(rng, "POST /v1/infer", graph=document, **question)

    fuzz(check, 100)


def use_and_remove(target, rng, name, args):
    call(target, rng, path := f"/v1/ops/{name}", args=args, ttl=0.1)
    with target.blaming(path):
        target.judged(lambda: target.stream(f"GET {path}"))
        target.judged(lambda: target.stream(f"GET {path}/kernels", dtype="float32"))
        assert target.http[JSON].client.get(f"/v2/models/{name}/config").status_code < 500
        target.stream(f"DELETE {path}")


def register(target, rng, kind, args, /, **body):
    """And then import it again, from an export that is damaged."""
    name = quoted(f"{MARK}.{text(rng) if rng.random() < 0.1 else MARK}")
    if not target.send(rng, f"PUT /v1/{kind}/{name}", **body):
        return False
    with target.blaming(f"{body!a}"):
        record = target.stream("GET /v1/registry")["records"][-1]
        use_and_remove(target, rng, name, args)
    definition = json.dumps(mutated(rng, json.loads(record["definition"])), default=str)
    record |= {"name": f"{MARK}.i{rng.getrandbits(60)}", "version": 1, "definition": definition}
    if target.send(rng, "POST /v1/registry", records=[record]):
        with target.blaming(definition):
            use_and_remove(target, rng, record["name"], args)
    return True


def test_registered_ops_and_their_exports(target):
    def check(rng):
        nodes, args = valid_graph(rng)
        kwargs = nodes[-3]["kwargs"]
        attrs = {f"{MARK}_{key}": x for key, x in kwargs.items() if type(x) in (int, float, str)}
        kwargs |= {key[len(MARK) + 1 :]: {"attribute": key} for key in attrs}
        body = {"inputs": [f"{MARK}{at}" for at in range(len(args))], "body": {"nodes": nodes}}
        signature = spliced(rng, grammars.signature(rng), grammars.SIGNATURE_PIECES)
        body = rng.choice([body] * 4 + [{"signature": signature}, body | {"signature": signature}])
        body = {**body, "attrs": attrs, "doc": rng.choice(MARKED)}
        return register(target, rng, "ops", args, **rng.choice([body, mutated(rng, body)]))

    fuzz(check, 30)


def test_conditions_and_sizes_of_kernels(target):
    target.stream("PUT /v1/ops/team.double", body={"nodes": graph_of("add", ref("x"), ref("x"))})

    def check(rng):
        def spoiled(source):
            return rng.choice([source, spliced(rng, source, grammars.CONDITION_PIECES)])

        when = rng.choice([f"{SMALL} and ({spoiled(grammars.condition(rng, 1))})", SMALL])
        upload = {"when": when, "scratch": spoiled(grammars.number(rng, 1)), "priority": 1}
        upload["cases"] = [{"args": [X], "expected": [2 * X]}]
        upload = rng.choice([upload, upload, mutated(rng, upload) | {"when": when}])
        route = "PUT /v1/ops/team.double/kernels/mine"
        return target.send(rng, route, **upload | {"source": c_kernel(DOUBLE), "dry_run": True})

    fuzz(check, 12)


def test_models(target):
    def check(rng):
        data, args = models.model(rng)
        data = mutated_bytes(rng, data) if rng.random() < 0.2 else data
        args = stretched(rng, args) if rng.random() < 0.5 else args
        return register(target, rng, "models", args, model=base64.b64encode(data).decode())

    fuzz(check, 60)


def test_bytes_at_each_door(target):
    def check(rng):
        op, body = valid_call(rng)
        route = f"POST /v1/ops/{op}/infer"
        whole = frame({**body, "route": route})
        _, length, payload = frames.PREFIX.unpack_from(whole)
        header = mutated_bytes(rng, whole[frames.PREFIX.size :][:length])
        data = frames.PREFIX.pack(frames.MAGIC, len(header), payload) + header + bytes(payload)
        door, *request = rng.choice(
            [
                *[(target.stream, data)] * 3,
                (target.http[frames.MEDIA_TYPE], mutated_bytes(rng, frame(body)), route),
                (target.http[MSGPACK], header, route),
                (target.http[JSON], mutated_bytes(rng, json.dumps(written(body)).encode()), route),
            ]
        )
        with target.blaming(ascii(request)):
            return target.judged(lambda: door.raw(*request))

    fuzz(check, 200)


def test_bytes_of_http(target):
    """Several requests in a row, cut into packets anywhere. Those before any damage are right."""

    def request(rng):
        x = np.float32([rng.randrange(99) for _ in range(rng.choice([0, 3, 5000]))])
        call, headers = (
            negation(rng.choice(FORMATS), x),
            dict(rng.sample(HEADERS, rng.randrange(3))),
        )
        if rng.random() < 0.5:
            return call, x, call.head(headers | {"Content-Length": len(call.body)}), call.body
        chunks = in_chunks(call.body, rng.choice([7, 300, 10**5]), rng.choice([b"", b" ;a"]))
        return call, x, call.head(headers | {"Transfer-Encoding": "chunked"}), chunks

    def check(rng):
        *good, (_, _, start, body) = (request(rng) for _ in range(rng.randint(1, 3)))
        last = rng.choice(
            [
                mutated_bytes(rng, start) + body,
                spliced(rng, start, HTTP_PIECES) + body,
                start + spliced(rng, body[:40], HTTP_PIECES) + body[40:],
                (start + body)[: rng.randrange(len(start + body))],
            ]
        )
        with target.blaming(ascii(last)), connect(target.url) as connection:
            for call, x, *parts in good:
                cut = rng.randrange(len(data := b"".join(parts)))
                connection.sendall(data[:cut])
                connection.sendall(data[cut:])
                np.testing.assert_array_equal(call.result(read_response(connection)), -x)
            with contextlib.suppress(OSError):  # the damage may have asked it to close
                connection.sendall(last)
                connection.shutdown(socket.SHUT_WR)
            replies = replies_in(rest_of(connection))
            # A caller that has stopped sending may be taken to have left, which is a 503.
            assert all(x.status_code < 500 or b"left" in x.content for x in replies), replies
        return bool(replies) and replies[0].is_success

    fuzz(check, 150)


def test_kserve(target):
    def check(rng):
        x = {"name": "x", "datatype": "FP32", "shape": [2, 3]}
        is_binary = rng.random() < 0.5
        x |= {"parameters": {"binary_data_size": 24}} if is_binary else {"data": X.tolist()}
        wishes = {"classification": rng.randrange(3), "binary_data": rng.random() < 0.5}
        outputs = [{"name": "values", "parameters": wishes}]
        request = {"id": "a", "inputs": [x], "outputs": outputs, "parameters": {"k": 2, "axis": 1}}
        data = json.dumps(written(mutated(rng, request)), default=str).encode()
        headers = {"Inference-Header-Content-Length": str(len(data))} if is_binary else {}
        data += X.tobytes() * is_binary
        if rng.random() < 0.3:
            data, headers["Content-Encoding"] = gzip.compress(data, mtime=0), "gzip"
        data = mutated_bytes(rng, data) if rng.random() < 0.2 else data
        with target.blaming(f"{headers} {data}"):
            client = target.http[JSON].client
            response = client.post("/v2/models/topk/infer", content=data, headers=headers)
            assert response.status_code < 500 or response.status_code == 504, response.text
        return response.is_success

    fuzz(check, 100)


def test_kserve_over_grpc(target):
    def inference(rng):
        x = {"name": "x", "datatype": "FP32", "shape": [2, 3]}
        is_raw = rng.random() < 0.5
        x |= {} if is_raw else {"contents": {"fp32_contents": X.ravel().tolist()}}
        wishes = {"classification": {"int64_param": rng.randrange(3)}}
        request = {"model_name": "topk", "id": "a", "inputs": [x]}
        request["outputs"] = [{"name": "values", "parameters": wishes}]
        request["parameters"] = {"k": {"int64_param": 2}, "axis": {"int64_param": 1}}
        while True:
            with contextlib.suppress(TypeError, ValueError, OverflowError):
                fields = rng.choice([request, mutated(rng, request), mutated(rng, request)])
                raws = [X.tobytes()] * is_raw
                return service_pb2.ModelInferRequest(**fields, raw_input_contents=raws)

    def check(rng):
        if rng.random() < 0.7:
            method, message = rng.choice(["ModelInfer", "ModelStreamInfer"]), inference(rng)
            data = message.SerializeToString()
        else:
            method, names = rng.choice(sorted(SIGNATURES)), ("topk", "1", text(rng), "")
            fields = (rng.choice(names).encode(errors="surrogatepass")[:100] for _ in range(2))
            data = b"".join(bytes([8 * at + 10, len(x)]) + x for at, x in enumerate(fields))
        data = mutated_bytes(rng, data) if rng.random() < 0.5 else data
        call = target.channel.stream_stream(SERVICE + method)
        with target.blaming(f"{method} {data}"):
            try:
                (reply,) = call(iter([data]), timeout=PATIENCE)
            except grpc.RpcError as error:
                is_asked_for = "timeout passed" in error.details()
                assert error.code().name in REFUSALS or is_asked_for, error.details()
                return False
            if method != "ModelStreamInfer":
                return True
            refusal = service_pb2.ModelStreamInferResponse.FromString(reply).error_message
            assert not refusal.startswith(("The server failed", "The server ran out")), refusal
        return not refusal

    fuzz(check, 400)


def test_a_failure_and_text_in_generated_code_are_seen(target):
    rng, large = random.Random(0), np.ones(2**18, np.float32)
    with pytest.raises(AssertionError, match="failed with RuntimeError"):
        target.send(rng, "POST /v1/ops/planted.failure/run", args=[X])
    for action, options in (("explain", {}), ("explain", ON_A_GPU), ("run", {})):
        route = f"POST /v1/ops/planted.echo/{action}"
        assert target.send(rng, route, args=[large, "plain"], options=options)
        with pytest.raises(AssertionError, match="reached generated code"):
            target.send(rng, route, args=[large, MARK], options=options)
