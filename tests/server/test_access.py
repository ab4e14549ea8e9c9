"""Who may call, through either door."""

import pytest

import opyard
from server.doors import (
    UPGRADE,
    connect,
    frame,
    head,
    open_door,
    read_response,
    refused,
    run,
)
from support.servers import server_thread

TOKEN = "open-sesame"


@pytest.fixture(scope="module")
def guarded(data_dir):
    with server_thread(data_dir, token=TOKEN) as (url, _):
        yield url


def call(way, url, **headers):
    with open_door(way, url, headers) as door:
        assert run(door, "add", 1, 2)["dtype"] == "int64"


@pytest.mark.parametrize(
    ("headers", "cause"),
    [
        ({}, "needs a token"),
        ({"Authorization": TOKEN}, "needs a token"),
        ({"Authorization": f"Basic {TOKEN}"}, "needs a token"),
        ({"Authorization": "Bearer"}, "wrong"),
        ({"Authorization": f"Bearer {TOKEN[:-1]}"}, "wrong"),
        ({"Authorization": f"Bearer {TOKEN.upper()}"}, "wrong"),
    ],
)
def test_a_missing_or_wrong_token_is_refused(guarded, way, headers, cause):
    with refused(401, cause, opyard.Unauthorized):
        call(way, guarded, **headers)


def test_the_token_admits_any_host_and_origin(guarded, way):
    call(way, guarded, Authorization=f"bearer {TOKEN}", Host="box.test", Origin="http://app.test")


def test_only_the_health_routes_need_no_token(guarded):
    with open_door("json", guarded, {"Host": "box.test"}) as door:
        assert door("GET /healthz") == door("GET /readyz") == {"status": "ok"}
        for path in ("/v1/server", "/v1/tensors", "/openapi.json", "/healthz/x", "/nothing"):
            response = door.client.get(path)
            assert (response.status_code, response.headers["WWW-Authenticate"]) == (401, "Bearer")
        headers = {"Authorization": f"Bearer {TOKEN}"}
        assert door.client.get("/openapi.json", headers=headers).json()["security"]


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:1", "127.0.0.1:8470", "[::1]:8470"])
def test_a_loopback_host_and_its_own_pages_need_no_token(server, way, host):
    call(way, server.url, Host=host)
    call(way, server.url, Host=host, Origin=f"http://{host}")


@pytest.mark.parametrize(
    "host", ["page.test", "localhost.page.test", "127.0.0.1.page.test:80", "192.0.2.1", "[::2]", ""]
)
def test_a_foreign_host_is_refused(server, way, host):
    with refused(403, "Host", opyard.Unauthorized):
        call(way, server.url, Host=host)


@pytest.mark.parametrize("origin", ["http://page.test", "null", "http://localhost:3000", ""])
def test_a_foreign_origin_is_refused(server, way, origin):
    with refused(403, "Origin", opyard.Unauthorized):
        call(way, server.url, Host="localhost:8470", Origin=origin)


@pytest.mark.parametrize("path", ["/healthz", "/readyz"])
def test_the_health_routes_accept_any_host(rest, path):
    assert rest.get(path, headers={"Host": "page.test"}).status_code == 200


def test_an_upgrade_may_follow_other_requests(server):
    with connect(server.url) as connection:
        connection.sendall(head("GET /healthz", {}))
        read_response(connection)
        connection.sendall(head("GET /v1/stream", UPGRADE))
        assert read_response(connection).status_code == 101
        connection.sendall(frame({"route": "DELETE /v1/leases/none"}))
        assert connection.recv(100) == frame({})


def test_an_upgrade_to_another_protocol_is_told_the_right_one(server):
    with refused(400, UPGRADE["Upgrade"]):
        call("stream", server.url, Upgrade="websocket")


def test_an_upgrade_may_come_in_pieces_with_its_first_frame_behind_it(server):
    request = head("GET /v1/stream", UPGRADE)
    with connect(server.url) as connection, open_door("json", server.url) as other:
        for piece in (request[:3], request[3:20], request[20:-1]):
            connection.sendall(piece)
            other("GET /healthz")  # by now the server has read the piece
        connection.sendall(request[-1:] + frame({"route": "DELETE /v1/leases/none"}))
        with connection.makefile("rb") as reply:
            assert b" 101 " in reply.readline()
            while reply.readline().strip():
                pass
            assert reply.read(len(frame({}))) == frame({})
