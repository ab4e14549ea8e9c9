"""A slow or silent peer is timed out and its memory freed. A long call or transfer is not."""

import contextlib
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opyard
from opyard._core.wire.frames import PREFIX
from opyard_service.api.transports.connections import LEAST_PROGRESS
from opyard_service.api.transports.http.heads import MAX_HEAD_BYTES
from opyard_service.cli.settings import Settings
from opyard_service.cli.startup import listen
from opyard_service.runtime.bounds import Bounds
from server.doors import (
    UPGRADE,
    answer_in,
    array_of,
    connect,
    head,
    read_response,
    refused,
    unframe,
)
from server.gate import Gated
from server.peers import figure, message, negation, opened, rest_of, trickling
from support.servers import server_thread
from support.waiting import eventually

pytestmark = pytest.mark.heavy

STALL = 1
WAYS = ("http", "stream")
BINARY = ("msgpack", "kserve")
CHUNKED = {"Transfer-Encoding": "chunked"}
NEGATIVE = "POST /v1/ops/negative/run"
LARGE = np.arange(2**25, dtype=np.uint8)  # more than the sockets' own buffers hold


@pytest.fixture(scope="module")
def strict(data_dir):
    """Its idle connections outlast any test, so whatever it closes has stalled."""
    gated, bounds = Gated(), Bounds(stall_seconds=STALL)
    with server_thread(data_dir, gated.library, bounds=bounds) as (gated.url, gated.engine):
        yield gated


def test_a_peer_that_stalls_or_trickles_is_dropped_and_its_memory_freed(strict):
    starts = [
        ("http", b"GET /v1/str"),
        ("http", b"GET /v1/ops/"),
        ("http", head("GET /v1/stream", UPGRADE)[:-4]),
        ("http", head("GET /healthz", {})[:-4]),
        ("http", head("GET /healthz", {"Upgrade": "h2c"})[:-4]),
        ("http", head("GET /healthz", {}) + head("GET /healthz", {"Content-Length": 10**9})),
        ("http", head(NEGATIVE, {"Content-Length": 10**6}) + b'{"args": "'),
        ("http", head(NEGATIVE, {"Content-Length": 10**12})),  # refused, and its body awaited
        ("http", head(NEGATIVE, CHUNKED) + b"f0000\r\n"),
        ("http", head(NEGATIVE, CHUNKED) + b"1;"),
        ("http", head(NEGATIVE, CHUNKED) + b"2\r\n{}\r\n0\r\nTrailer: "),
        *(("http", negation(x, LARGE.view("float32")).whole()[: 2**20]) for x in BINARY),
        ("stream", PREFIX.pack(b"OPY1", 10**6, 0)),
        ("stream", PREFIX.pack(b"OPY1", 10, 2**60)),  # refused, and its rest skipped
        *((way, message(way, NEGATIVE, args=[LARGE])[: 2**20]) for way in WAYS),
    ]
    cases = [(*each, trickles) for each in starts for trickles in (False, True)]
    cases += [("http", b"", False), ("stream", b"OP", False)]

    def stall(way, start, trickles):
        with opened(way, strict.url) as connection:
            connection.sendall(start)
            with trickling(connection) if trickles else contextlib.nullcontext():
                try:
                    rest_of(connection)
                except TimeoutError:
                    pytest.fail(f"still open: {way}, {start[:200]}, {trickles=}")

    with ThreadPoolExecutor(len(cases)) as pool:
        list(pool.map(stall, *zip(*cases, strict=True)))
    assert figure(strict.url, "opyard_door_timeouts_total", state="receiving") == len(cases)
    eventually(lambda: strict.engine.host_pool.used == 0)


def test_a_peer_that_does_not_read_its_reply_is_dropped_and_its_memory_freed(strict):
    with opened("http", strict.url) as http, opened("stream", strict.url) as stream:
        for way, connection in zip(WAYS, (http, stream), strict=True):
            connection.sendall(message(way, NEGATIVE, args=[LARGE]))
        eventually(lambda: figure(strict.url, "opyard_door_timeouts_total", state="sending") == 2)
        eventually(lambda: strict.engine.host_pool.used == 0)
        assert all(0 < len(rest_of(each)) < LARGE.nbytes for each in (http, stream))


def test_a_call_may_take_longer_than_a_stall(strict, way):
    with strict.busy(way) as later:
        queued = later(7)
        strict.wait_for(1)
        with connect(strict.url) as silent:
            assert rest_of(silent) == b""  # so a whole stall has passed
    assert array_of(queued.result()).item() == 7


@pytest.mark.parametrize("way", WAYS)
def test_a_transfer_that_keeps_moving_may_take_many_stalls(strict, way):
    request, steps, pause = message(way, NEGATIVE, args=[LARGE]), 40, 0.04
    with opened(way, strict.url) as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**17)
        for step in range(steps):
            connection.sendall(request[step * LEAST_PROGRESS : (step + 1) * LEAST_PROGRESS])
            time.sleep(pause)
        connection.sendall(request[steps * LEAST_PROGRESS :])
        with connection.makefile("rb") as reply:
            start = b""
            for _ in range(steps):
                start += reply.read(2**19)
                time.sleep(pause)
            start = start.partition(b"\r\n\r\n")[2] if way == "http" else start
            _, header, tensors = PREFIX.unpack(start[: PREFIX.size])
            whole = start + reply.read(PREFIX.size + header + tensors - len(start))
            np.testing.assert_array_equal(unframe(whole)["outputs"][0]["data"], -LARGE)


def test_an_unused_connection_is_closed_and_its_client_goes_on(data_dir):
    with (
        server_thread(data_dir, bounds=Bounds(idle_seconds=0.3)) as (url, _),
        opyard.connect(url, transport="http") as by_http,
        opyard.connect(url, transport="stream") as by_stream,
    ):
        for _ in range(2):
            assert by_http.ops.add(1, 2) == by_stream.ops.add(1, 2) == 3
            eventually(lambda: figure(url, "opyard_connections") == 1)  # the one that asks
        for door in WAYS:
            assert figure(url, "opyard_door_timeouts_total", door=door, state="idle") >= 2


def test_every_connection_probes_for_a_peer_that_has_vanished(tmp_path):
    with (
        listen(Settings(data_dir=tmp_path, port=0)) as listener,
        socket.create_connection(listener.getsockname()),
        listener.accept()[0] as accepted,
    ):
        assert accepted.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) == 10


def test_endless_headers_are_refused(strict):
    with connect(strict.url) as connection:
        connection.sendall(head("GET /healthz", {"Cookie": "a" * 100_000}))
        assert read_response(connection).status_code == 200
        connection.sendall(head("GET /healthz", {"Cookie": "a" * MAX_HEAD_BYTES})[:-4])
        with refused(431, "headers have at most", opyard.LimitExceeded):
            answer_in(read_response(connection))
