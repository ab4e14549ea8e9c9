"""Who may call, through either door."""

import hashlib

import pytest

import opyard
from opyard_service.cli.admission import TOKEN_FILE, build_access
from opyard_service.cli.settings import Settings
from server.doors import (
    UPGRADE,
    answer_in,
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
OUTSIDE = "0.0.0.0"  # only ever given to build_access, which binds nothing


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


def test_a_late_upgrade_is_told_why_it_failed(server):
    with connect(server.url) as connection:
        connection.sendall(head("GET /healthz", {}))
        read_response(connection)
        connection.sendall(head("GET /v1/stream", UPGRADE))
        with refused(400, "first request of a fresh connection"):
            answer_in(read_response(connection))
        connection.sendall(head("GET /healthz", {}))
        assert read_response(connection).status_code == 200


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


def test_another_address_gets_a_token_that_is_shown_once(tmp_path, capsys):
    settings = Settings(data_dir=tmp_path / "data", host=OUTSIDE)
    build_access(settings, {})
    token = capsys.readouterr().out.split()[-1]
    assert token not in (settings.data_dir / TOKEN_FILE).read_text()

    access = build_access(settings, {})
    assert capsys.readouterr().out == ""
    access.check({"authorization": f"Bearer {token}"})
    with refused(401, "needs a token"):
        access.check({"host": "localhost"})


def test_a_token_file_of_the_first_release_still_admits_its_token(tmp_path):
    (tmp_path / "admin-token.sha256").write_text(f"{hashlib.sha256(TOKEN.encode()).hexdigest()}\n")
    access = build_access(Settings(data_dir=tmp_path, host=OUTSIDE), {})
    assert "admin" in access.check({"authorization": f"Bearer {TOKEN}"}).scopes


@pytest.mark.parametrize("host", ["", "::", "192.0.2.1", "box.test"])
def test_every_address_but_loopback_needs_a_token(tmp_path, host):
    assert build_access(Settings(data_dir=tmp_path, host=host), {}).token_digest


@pytest.mark.parametrize("content", [b"", b"abcd", b"\xff"])
def test_a_damaged_token_file_admits_nobody(tmp_path, content):
    (tmp_path / TOKEN_FILE).write_bytes(content)
    with pytest.raises(opyard.Error, match="damaged"):
        build_access(Settings(data_dir=tmp_path, host=OUTSIDE), {})


def test_no_auth_still_refuses_a_web_page(tmp_path):
    settings = Settings(data_dir=tmp_path, host=OUTSIDE, no_auth=True, allowed_hosts=("Box.test",))
    access = build_access(settings, {})
    for host in ("192.0.2.1:8470", "box.test:8470"):
        access.check({"host": host})
    with refused(403, "Host"):
        access.check({"host": "page.test"})
    with refused(403, "Origin"):
        access.check({"host": "box.test", "origin": "http://page.test"})


def test_no_auth_with_a_token_is_an_error(tmp_path):
    with pytest.raises(opyard.Error, match="contradict"):
        build_access(Settings(data_dir=tmp_path, token=TOKEN, no_auth=True), {})
