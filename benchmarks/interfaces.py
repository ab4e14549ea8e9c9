"""A remote add by each way in: HTTP, gRPC, and the stream. And how often eager code waits."""

import asyncio
import contextlib
import http.client
import json
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import msgpack
import numpy as np
import tritonclient.grpc
import tritonclient.http
import trustme

import opyard
from benchmarks import eager, triton_peer
from benchmarks.floor import Floor
from benchmarks.method import Bench, Call, Peer, child, normal, speed_at_least, time_at_most

SIZES = {"16 floats": (16, 1.2), "1 MiB a side": (2**18, 2)}
"""Elements, and the least that our speed may be as a multiple of Triton's."""
JSON_ELEMENTS = 200_000
_BLOCKS = 4  # so that the suite takes under two minutes
_CALLS_IN_A_ROW = 100
_HTTP_FLOOR, _GRPC_FLOOR = "benchmarks.http_floor", "benchmarks.grpc_floor"
_SAME = np.testing.assert_array_equal


class Request(NamedTuple):
    """It is encoded once, so that only the exchange is timed."""

    path: str
    headers: dict[str, str]
    body: bytes
    result: Callable[[bytes], np.ndarray]
    """From the body of its reply."""

    def send(self, connection: http.client.HTTPConnection) -> bytes:
        connection.request("POST", self.path, self.body, self.headers)
        return connection.getresponse().read()


def in_msgpack(a: np.ndarray, b: np.ndarray) -> Request:
    args = [{"dtype": "float32", "shape": x.shape, "data": x.tobytes()} for x in (a, b)]
    return Request(
        "/v1/ops/add/run",
        {"Content-Type": "application/msgpack"},
        msgpack.packb({"args": args}),
        lambda reply: np.frombuffer(msgpack.unpackb(reply)["outputs"][0]["data"], np.float32),
    )


def in_kserve(a: np.ndarray, b: np.ndarray) -> Request:
    described = {"datatype": "FP32", "shape": a.shape, "parameters": {"binary_data_size": a.nbytes}}
    inputs = [{"name": name, **described} for name in ("x1", "x2")]
    text = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    return Request(
        "/v2/models/add/infer",
        {"Inference-Header-Content-Length": str(len(text))},
        text + a.tobytes() + b.tobytes(),
        lambda reply: np.frombuffer(reply[-a.nbytes :], np.float32),
    )


def in_json(a: np.ndarray, b: np.ndarray) -> Request:
    args = [{"dtype": "float32", "shape": x.shape, "data": x.tolist()} for x in (a, b)]
    return Request(
        "/v1/ops/add/run",
        {"Content-Type": "application/json"},
        json.dumps({"args": args}).encode(),
        lambda reply: np.array(json.loads(reply)["outputs"][0]["data"], np.float32),
    )


def connected(address: str) -> contextlib.closing[http.client.HTTPConnection]:
    return contextlib.closing(http.client.HTTPConnection(address.removeprefix("http://")))


def run(bench: Bench) -> None:
    with bench.server(extra=["--grpc-port", "0"]) as (url, _):
        for part in (
            beside_the_floor,
            through_tritonclient,
            beside_parsing,
            on_the_stream,
            eager.count_waits,
        ):
            part(bench, url)


def compare(bench: Bench, workload: str, ours: Call, *peers: Peer, **options: Any) -> None:
    bench.compare(workload, ours, *peers, most_blocks=_BLOCKS, **{"check": _SAME, **options})


def has_sum(request: Request, a: np.ndarray, b: np.ndarray) -> Callable[[bytes, object], None]:
    """For a peer that computes nothing."""
    return lambda reply, _: _SAME(request.result(reply), a + b)


def store(floor: http.client.HTTPConnection, body: bytes, header: bytes = b"") -> None:
    reply = b"HTTP/1.1 200 OK\r\n%bContent-Length: %d\r\n\r\n%b" % (header, len(body), body)
    floor.request("PUT", "/", reply)
    floor.getresponse().read()


def beside_the_floor(bench: Bench, url: str) -> None:
    with (
        child("-m", _HTTP_FLOOR) as (port, _),
        connected(f"127.0.0.1:{int(port)}") as floor,
        connected(url) as ours,
    ):
        for name, encode in (("msgpack", in_msgpack), ("KServe", in_kserve)):
            for label, (size, _) in SIZES.items():
                request = encode(*(pair := normal(2, size)))
                store(floor, request.send(ours))
                compare(
                    bench,
                    f"add over HTTP, {name}, {label}",
                    partial(request.send, ours),
                    Peer("the HTTP floor", partial(request.send, floor), time_at_most(2)),
                    check=has_sum(request, *pair),
                )


def through_tritonclient(bench: Bench, url: str) -> None:
    rows = {x: [f"add through tritonclient, {by}, {x}" for by in ("HTTP", "gRPC")] for x in SIZES}
    if not any(bench.wants(name) for names in rows.values() for name in names):
        return
    bench.uses("tritonclient", "grpcio")
    with contextlib.ExitStack() as stack:

        def caller(protocol: ModuleType, port: int | str) -> triton_peer.Caller:
            made = triton_peer.Caller(protocol, f"127.0.0.1:{int(port)}")
            return stack.enter_context(contextlib.closing(made))

        triton = None
        if bench.has("nvidia-pytriton", "Triton, through tritonclient", triton_peer.PACKAGES):
            triton = stack.enter_context(triton_peer.serving(bench))
        floor = caller(tritonclient.grpc, stack.enter_context(child("-m", _GRPC_FLOOR))[0])
        by_http = caller(tritonclient.http, url.rpartition(":")[2])
        by_grpc = caller(tritonclient.grpc, grpc_port(url))
        for label, (size, least) in SIZES.items():
            (over_http, over_grpc), (a, b) = rows[label], normal(2, size)
            peers = [Peer("a bare grpcio server", partial(floor.add, a, b), time_at_most(1.5))]
            if triton:
                peer = Peer("Triton", partial(triton.by_http.add, a, b), speed_at_least(least))
                with floor_for_tritonclient(url, a, b) as stored:
                    limit = Peer("the HTTP floor", partial(stored.add, a, b), None)
                    compare(bench, over_http, partial(by_http.add, a, b), peer, limit)
                peers.append(Peer("Triton", partial(triton.by_grpc.add, a, b), None))
            compare(bench, over_grpc, partial(by_grpc.add, a, b), *peers)


@contextlib.contextmanager
def floor_for_tritonclient(url: str, a: np.ndarray, b: np.ndarray) -> Iterator[triton_peer.Caller]:
    """It shows how much of a call is the client's own work."""
    with child("-m", _HTTP_FLOOR) as (port, _):
        with connected(url) as ours, connected(address := f"127.0.0.1:{int(port)}") as floor:
            body = in_kserve(a, b).send(ours)
            store(floor, body, b"Inference-Header-Content-Length: %d\r\n" % (len(body) - a.nbytes))
        with contextlib.closing(triton_peer.Caller(tritonclient.http, address)) as caller:
            yield caller


def grpc_port(url: str) -> int:
    with connected(url) as connection:
        connection.request("GET", "/v1/server")
        return json.load(connection.getresponse())["grpc_port"]


def beside_parsing(bench: Bench, url: str) -> None:
    request = in_json(*(pair := normal(2, JSON_ELEMENTS)))
    with connected(url) as ours:
        compare(
            bench,
            f"add over HTTP, JSON, {JSON_ELEMENTS:,} floats a side",
            partial(request.send, ours),
            Peer("json.loads of the request", partial(json.loads, request.body), time_at_most(0.5)),
            check=has_sum(request, *pair),
        )


def on_the_stream(bench: Bench, url: str) -> None:
    a, b = normal(2, 16)
    with opyard.connect(url, transport="stream") as yard:
        add = partial(yard.ops.add, a, b)
        with child("-m", "benchmarks.floor") as (port, _):
            bare = Peer("a bare socket", partial(Floor(int(port)).add, a, b), time_at_most(2))
            compare(bench, "add on the stream, 16 floats", add, bare)
        plain = Peer("the plain stream", add, time_at_most(1.5))
        if bench.wants(name := "add on the stream over TLS, 16 floats"):
            with client_over_tls(bench) as secure:
                compare(bench, name, partial(secure.ops.add, a, b), plain)
        with asyncio.Runner() as runner:
            client = runner.run(opyard.AsyncClient(url, transport="stream").__aenter__())
            awaited = partial(client.ops.add, a, b)
            compare(
                bench,
                "add on the stream from AsyncClient, 16 floats",
                lambda: runner.run(awaited()),
                plain,
                clock=lambda _: runner.run(awaited_seconds(awaited)),
            )
            runner.run(client.close())


@contextlib.contextmanager
def client_over_tls(bench: Bench) -> Iterator[opyard.Client]:
    authority, both = trustme.CA(), bench.data_dir / "key-and-certificate.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(both)
    with (
        bench.server("secure", extra=["--tls-cert", str(both)]) as (url, _),
        authority.cert_pem.tempfile() as trusted,
        opyard.connect(url, transport="stream", verify=trusted) as client,
    ):
        yield client


async def awaited_seconds(call: Call) -> float:
    """Within a running loop, as a program's calls are."""
    times = []
    for _ in range(_CALLS_IN_A_ROW):
        start = time.perf_counter()
        await call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
