"""A server on loopback that has no token: whom it lets in, and how its first token closes it."""

import json
import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import opyard
from opyard_service.api.server import ROUTES
from opyard_service.api.socket_owners import is_from_own_user
from server.doors import bearer, open_door, refused, run
from support.native import DOUBLE, new_op, publish, ran
from support.servers import fresh_database, server_thread
from support.stores import command
from support.waiting import PATIENCE

NOBODY = 65534
PROXY_HEADERS = {
    "Forwarded": "for=192.0.2.1",
    "X-Forwarded-For": "127.0.0.1",
    "x-forwarded-host": "localhost",
    "X-Forwarded-Proto": "",
    "X-Real-IP": "192.0.2.1",
    "Via": "1.1 gateway",
    "CF-Connecting-IP": "192.0.2.1",
    "True-Client-IP": "192.0.2.1",
    "X-Envoy-External-Address": "192.0.2.1",
}
AS_ANOTHER_USER = f"""
import json, os, sys
from server.doors import open_door, run
import opyard

def status(door, route):
    try:
        door(route)
    except opyard.Error as error:
        return error.status
    return 200

url, *routes = sys.argv[1:]
with open_door("json", url) as door:
    status(door, "GET /healthz")  # which imports what the other user may be unable to read
os.setuid({NOBODY})
found = {{}}
for way in ("json", "stream"):
    with open_door(way, url) as door:
        assert run(door, "add", 1, 2)["dtype"] == "int64"
        found[way] = {{route: status(door, route) for route in routes}}
print(json.dumps(found))
"""

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="Only root can become another user.")


def call(way, url, headers=None):
    with open_door(way, url, headers) as door:
        assert run(door, "add", 1, 2)["dtype"] == "int64"


def is_closed(url):
    with open_door("json", url) as door:
        return door.client.get("/v1/server").status_code == 401


@pytest.mark.parametrize("authorization", ["Bearer opy_wrong", "Bearer", "Basic YTpi", "wrong"])
def test_a_wrong_token_is_refused(server, way, authorization):
    with refused(401, "token is wrong.*unset OPYARD_TOKEN", opyard.Unauthorized):
        call(way, server.url, {"Authorization": authorization})


@pytest.mark.parametrize("header", PROXY_HEADERS)
def test_a_request_through_a_proxy_needs_a_token(server, way, header):
    with refused(401, "through a proxy needs a token", opyard.Unauthorized):
        call(way, server.url, {header: PROXY_HEADERS[header]})


def test_a_proxy_may_still_ask_for_health(rest):
    assert rest.get("/readyz", headers=PROXY_HEADERS).status_code == 200


def test_the_first_token_closes_the_server_and_gives_its_maker_an_admin_token(data_dir, capsys):
    database = fresh_database(data_dir)
    with (
        server_thread(data_dir, database=database) as (url, _),
        server_thread(data_dir, database=database) as (replica, _),
        open_door("stream", url) as stream,
        open_door("stream", replica) as replicas_stream,
        open_door("json", url) as kept_alive,
    ):
        assert kept_alive("GET /openapi.json")["security"] == []
        (ann,) = command("token", "create", "ann", "--url", url).split()
        (admin,) = re.findall(r"^your admin token .*: (\S+)$", capsys.readouterr().err, re.M)

        for path in (
            "/v1/server",
            "/v1/tokens",
            "/metrics",
            "/openapi.json",
            "/v2",
            "/v2/models/add",
        ):
            assert kept_alive.client.get(path).status_code == 401, path
        assert kept_alive.client.post("/v2/models/add/infer", json={}).status_code == 401
        assert kept_alive.client.get("/").status_code == 200  # the page, which asks for a token
        assert kept_alive.client.get("/openapi.json", headers=bearer(ann)).json()["security"]
        for each in (stream, replicas_stream):
            assert each.socket.recv(1) == b""
        for each in (url, replica):
            with refused(401, "needs a token"):
                call("stream", each)
        assert "ann" in command("token", "list", "--url", url, "--token", admin)
        call("stream", url, bearer(ann) | PROXY_HEADERS)

        as_admin = ("--url", url, "--token", admin)
        assert not json.loads(command("token", "create", "bob", "--json", *as_admin))["admin_token"]
        for name in ("ann", "bob", "admin"):
            command("token", "revoke", name, *as_admin)
        assert is_closed(url)
    with server_thread(data_dir, database=database) as (restarted, _):
        assert is_closed(restarted)


def test_of_racing_first_tokens_only_one_is_made(data_dir):
    def create(number):
        try:
            with open_door(("json", "stream")[number // 2 % 2], urls[number % 2]) as door:
                return door("POST /v1/tokens", name=f"user{number}", scopes=["run"])
        except (opyard.Unauthorized, ConnectionError):
            return None

    database = fresh_database(data_dir)
    with (
        server_thread(data_dir, database=database) as (one, _),
        server_thread(data_dir, database=database) as (two, _),
        ThreadPoolExecutor(8) as threads,
    ):
        urls = (one, two)
        (made,) = filter(None, threads.map(create, range(8)))
        with open_door("json", urls[int(made["name"][-1]) % 2], bearer(made["admin_token"])) as own:
            names = {each["name"] for each in own("GET /v1/tokens")["tokens"]}
    assert names == {"admin", made["name"]}


def test_a_first_token_that_is_refused_leaves_the_server_open(server):
    with pytest.raises(SystemExit, match="Scopes are some of"):
        command("token", "create", "ann", "--scope", "root", "--url", server.url)
    assert not is_closed(server.url)


def test_no_auth_lets_anybody_in_and_still_holds_a_token_to_its_scopes(data_dir, capsys):
    with server_thread(data_dir, no_auth=True) as (url, _), open_door("stream", url) as stream:
        ann = command("token", "create", "ann", "--url", url).strip()
        assert "also answers callers that have no token" in capsys.readouterr().err
        assert stream("GET /v1/tokens")["tokens"]
        for way in ("json", "stream"):
            call(way, url, PROXY_HEADERS)
            call(way, url, PROXY_HEADERS | bearer("the proxy's own"))
        with opyard.connect(url, ann) as yard, refused(403, "scope write"):
            yard.put(np.ones(1), name="team.x")


@as_root
@pytest.mark.slow
def test_another_user_may_call_but_reaches_no_route_that_could_bring_in_code(open_server):
    def path(route):
        return re.sub(r"\{\w+\}", "team.absent", f"{route.method} {route.path}")

    guarded = {path(route) for route in ROUTES if route.scopes <= {"kernel", "admin"}}
    assert {"POST /v1/tokens", "POST /v1/registry"} < guarded
    kernel = "/v1/ops/team.absent/kernels/team.absent"
    assert {f"PUT {kernel}", f"POST {kernel}/enable", f"POST {kernel}/rollback"} < guarded
    expected = dict.fromkeys(guarded, 403) | {"GET /v1/ops": 200, "DELETE /v1/ops/team.absent": 404}
    printed = subprocess.check_output(
        [sys.executable, "-c", AS_ANOTHER_USER, open_server.url, *expected],
        cwd=Path(__file__).parents[1],
        timeout=PATIENCE,
    )
    assert json.loads(printed) == {"json": expected, "stream": expected}


@pytest.mark.parametrize("transport", ["stream", "http"])
def test_the_servers_own_user_publishes_a_kernel_with_no_set_up(open_server, transport):
    with opyard.connect(open_server.url, transport=transport) as yard:
        publish(yard, op := new_op(yard), DOUBLE)
        assert ran(yard, op, np.ones(4, np.float32)) == "mine@1"


@pytest.mark.parametrize(
    ("listening", "dialled"),
    [("127.0.0.1", "127.0.0.1"), ("127.0.0.1", "::ffff:127.0.0.1"), ("::1", "::1")],
)
def test_a_connection_is_its_users_only_until_they_close_it(listening, dialled):
    """Linux lists a closed socket as root's, whoever made it."""
    family = socket.AF_INET6 if ":" in listening else socket.AF_INET
    with socket.create_server((listening, 0), family=family) as listener:
        theirs = socket.create_connection((dialled, listener.getsockname()[1]))
        with theirs, listener.accept()[0] as ours:
            inode = os.fstat(ours.fileno()).st_ino
            assert is_from_own_user(inode)
            theirs.close()
            assert not is_from_own_user(inode)
