"""Past the bound on connections, callers get a 503 and the health routes still answer."""

import contextlib
import threading
import time
from unittest import mock

import numpy as np
import pytest

import opyard
from opyard_service.api.transports.connections import SPARE_CONNECTIONS, Connection, Connections
from opyard_service.runtime.bounds import Bounds
from server.doors import UPGRADE, answer_in, connect, head, open_door, read_response, refused, run
from server.gate import Gated
from server.peers import figure, message, rest_of
from support.servers import server_thread
from support.waiting import PATIENCE, eventually

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def small(data_dir):
    with server_thread(data_dir, bounds=Bounds(connections=2, stall_seconds=1000)) as (url, _):
        yield url


@pytest.fixture
def full(small):
    """The two connections that it has room for."""

    def admitted(way):
        """The connection that last read a figure holds a place until its thread sees it close."""
        while True:
            with contextlib.suppress(opyard.Unavailable), contextlib.ExitStack() as opened:
                run(door := opened.enter_context(open_door(way, small)), "add", 1, 2)
                doors.push(opened.pop_all())
                return door
            assert time.monotonic() < deadline

    eventually(lambda: figure(small, "opyard_connections") == 1)
    deadline = time.monotonic() + PATIENCE
    with contextlib.ExitStack() as doors:
        yield admitted("json"), admitted("stream")


def assert_is_turned_away(connection):
    response = read_response(connection)
    assert response.headers["Retry-After"] == "1"
    with refused(503, "2 connections, its --max-connections", opyard.Unavailable):
        answer_in(response)
    assert rest_of(connection) == b""


@pytest.mark.parametrize(
    "sent",
    [
        head("GET /v1/server", {}),
        head("GET /v1/stream", UPGRADE),
        message("http", "POST /v1/ops/negative/run", args=[np.ones(2**21)]),
    ],
    ids=["query", "upgrade", "upload"],
)
def test_one_connection_too_many_gets_a_503_and_the_others_go_on(small, full, sent):
    before = figure(small, "opyard_door_refusals_total", reason="full")
    with connect(small) as extra:
        extra.sendall(sent)
        assert_is_turned_away(extra)
    assert all(run(door, "add", 1, 2) for door in full)
    assert figure(small, "opyard_door_refusals_total", reason="full") == before + 1


def test_a_place_that_frees_is_taken(small, full):
    with connect(small) as extra:
        full[1].close()
        eventually(lambda: figure(small, "opyard_connections", door="stream") == 0)
        extra.sendall(head("GET /v1/server", {}))
        assert answer_in(read_response(extra))["limits"]["connections"] == 2


def test_idle_connections_give_up_their_places_sooner_once_all_are_taken():
    connections = Connections(Bounds(connections=2))
    peers = [mock.Mock(Connection, id="", address="", transport_name="http") for _ in range(2)]
    for peer in peers:
        peer.waiting.return_value, peer.waited.return_value = "idle", Bounds.stall_seconds
        connections.add(peer)
        connections.drop_overdue()
        assert peers[0].drop.called == (peer is peers[1])


@pytest.mark.parametrize("transport", ["stream", "http"])
def test_a_client_that_is_kept_out_still_attends_to_its_lease(small, transport):
    eventually(lambda: figure(small, "opyard_connections") == 1)
    with opyard.connect(small, transport=transport) as yard, contextlib.ExitStack() as crowd:
        arrays = [yard.put(np.ones(1)), yard.put(np.ones(2))]
        yard._connection._transport.close()
        yard._connection._http.close()
        yard._connection._http.forget_sockets()
        eventually(lambda: figure(small, "opyard_connections") == 1)
        crowd.enter_context(connect(small))
        eventually(lambda: figure(small, "opyard_connections") == 2)
        crowd.enter_context(connect(small))
        arrays.pop()
        eventually(lambda: figure(small, "opyard_resident_arrays") == 1)
        yard.close()
        assert figure(small, "opyard_resident_arrays") == 0


def test_silent_peers_past_the_bound_cannot_keep_a_health_probe_out(small, full):
    with contextlib.ExitStack() as crowd:
        first, *_ = (crowd.enter_context(connect(small)) for _ in range(SPARE_CONNECTIONS + 1))
        assert_is_turned_away(first)
        with open_door("json", small) as probe:
            assert probe("GET /healthz") == probe("GET /readyz") == {"status": "ok"}
            assert probe("GET /v2/health/ready") == {"ready": True}
        assert figure(small, "opyard_connections") <= 2 + SPARE_CONNECTIONS


def test_the_threads_of_a_burst_end_with_its_connections(data_dir):
    gated, others = Gated(), set(threading.enumerate())

    def count():
        return sum(x.name == "opyard-connection" for x in set(threading.enumerate()) - others)

    with server_thread(data_dir, gated.library, bounds=Bounds(running_calls=1)) as (
        gated.url,
        gated.engine,
    ):
        with gated.busy("json") as later:
            queued = later(1)
            gated.wait_for(1)
            assert count() == 2
        assert queued.result()["data"] == [1]
        eventually(lambda: count() == 0)


@pytest.mark.parametrize(("way", "door"), [("frames", "http"), ("stream", "stream")])
def test_metrics_count_each_doors_bytes_and_errors(small, way, door):
    def counts():
        moved = ({"direction": each} for each in ("received", "sent"))
        return np.array(
            [
                *(figure(small, "opyard_door_bytes_total", door=door, **each) for each in moved),
                figure(small, "opyard_door_errors_total", door=door, status="404"),
            ]
        )

    before = counts()
    with open_door(way, small) as opened:
        run(opened, "astype", np.ones(10**6, np.int8), "int16")
        with refused(404, "nothing"):
            run(opened, "nothing")
    eventually(lambda: figure(small, "opyard_connections") == 1)
    np.testing.assert_allclose(counts() - before, [10**6, 2 * 10**6, 1], rtol=0.1)
    assert figure(small, "process_open_fds") > 0  # the engine's are there too
