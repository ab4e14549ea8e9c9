"""The log: JSON lines, with an id that the caller is told too, and no secret and no data."""

import json
import logging
import re

import numpy as np
import pytest

import opyard
from opyard._core.wire.channel import Channel
from opyard_service.cli.logs import JsonLines
from server.doors import (
    UPGRADE,
    connect,
    frame,
    head,
    open_door,
    read_response,
    refused,
    run,
    tensor,
)
from support.servers import ServerProcess, server_thread
from support.waiting import eventually

TOKEN = "open-sesame"
DATUM = 987654321


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


@pytest.fixture(scope="module")
def guarded(data_dir):
    with server_thread(data_dir, token=TOKEN) as (url, engine):
        yield url, engine


@pytest.fixture
def lines(caplog):
    """What the server in this process has logged at its default level."""
    caplog.set_level(logging.INFO, "opyard")
    caplog.handler.setFormatter(JsonLines())
    return lambda: [json.loads(line) for line in caplog.text.splitlines()]


def line_for(lines, request_id):
    eventually(lambda: any(line.get("request_id") == request_id for line in lines()))
    (line,) = (line for line in lines() if line.get("request_id") == request_id)
    return line


def test_an_http_error_is_logged_under_the_id_that_its_caller_gets(guarded, lines):
    with open_door("json", guarded[0], bearer(TOKEN)) as door:
        paths = ("/v1/ops/add/run", "/v2/models/add/infer", "/nothing")
        responses = [door.client.post(path, json={"request_id": 7}) for path in paths]
        responses.append(door.client.get("/v1/server", headers={"Authorization": "Bearer no"}))
        served = door.client.get("/healthz").headers["X-Request-Id"]
    logged = [line_for(lines, each.headers["X-Request-Id"]) for each in responses]
    assert [line["status"] for line in logged] == [each.status_code for each in responses]
    assert responses[0].json()["request_id"] == logged[0]["request_id"]
    expected = {"level": "info", "door": "http", "caller": "admin", "code": "invalid_call"}
    expected |= {"route": "POST /v1/ops/{op}/run", "op": "add"}
    assert expected.items() <= logged[0].items()
    assert len(lines()) == len(responses)
    assert served not in [line["request_id"] for line in logged]


@pytest.mark.parametrize("transport", ["stream", "http"])
def test_the_clients_error_carries_the_id(guarded, lines, transport):
    yard = opyard.connect(guarded[0], TOKEN, transport=transport)
    with yard, pytest.raises(IndexError) as caught:
        yard.ops.take(np.ones(2), np.array([5]))
    assert line_for(lines, caught.value.request_id)["op"] == "take"


def test_a_streams_messages_are_numbered_under_the_id_of_its_upgrade(guarded, lines):
    headers = {**UPGRADE, **bearer(TOKEN), "X-Request-Id": "mine"}
    with connect(guarded[0]) as connection:
        connection.sendall(head("GET /v1/stream", headers))
        assert read_response(connection).headers["X-Request-Id"] == "mine"
        channel = Channel(connection)
        add = {"route": "POST /v1/ops/add/run", "request_id": 7}
        connection.sendall(frame({**add, "args": [1, 2]}) + frame(add) + bytes(16))
        _, *failures = (channel.receive(np.empty)[0] for _ in range(3))
    assert [each["error"]["request_id"] for each in failures] == ["mine-2", "mine-3"]
    assert [(line["request_id"], line["door"], line["status"]) for line in lines()] == [
        ("mine-2", "stream", 422),
        ("mine-3", "stream", 400),
    ]


@pytest.mark.parametrize(
    ("offered", "is_kept"), [("trace:1.a_b-c", True), ('a", "b', False), ("a" * 65, False)]
)
def test_a_callers_own_id_is_kept_if_it_is_plain(guarded, offered, is_kept):
    with open_door("json", guarded[0], {"X-Request-Id": offered}) as door:
        given = door.client.get("/healthz").headers["X-Request-Id"]
    assert given == offered if is_kept else re.fullmatch(r"[0-9a-f]{8}-\d+-1", given)


def test_metrics_need_a_token(guarded):
    with open_door("json", guarded[0]) as door:
        assert door.client.get("/metrics").status_code == 401
        response = door.client.get("/metrics", headers=bearer(TOKEN))
    assert response.headers["Content-Type"].startswith("text/plain; version=0.0.4")


def test_our_own_fault_is_logged_with_its_stack_and_not_its_message(
    guarded, lines, way, monkeypatch
):
    def broken(*_, **__):
        try:
            raise KeyError(DATUM)
        except KeyError as error:
            raise RuntimeError(f"{DATUM}") from error

    monkeypatch.setattr(guarded[1], "run", broken)
    with (
        open_door(way, guarded[0], bearer(TOKEN)) as door,
        refused(500, "RuntimeError"),
    ):
        run(door, "add", 1, 2)
    eventually(lines)
    (line,) = lines()
    assert line["level"] == "error"
    assert [each["type"] for each in line["exceptions"]] == ["RuntimeError", "KeyError"]
    assert line["exceptions"][0]["stack"][-1].endswith(" in broken")
    assert str(DATUM) not in json.dumps(line)


def test_a_message_stays_one_line_and_loses_passwords_and_tokens(lines):
    text = f'a\n"b" postgresql://ann:p/w@rd@db/name opy_{"x" * 43} tcp://host:1'
    logging.getLogger("opyard").warning("%s", text)
    logging.getLogger("asyncio").error("A callback failed\nhandle: <Handle f(%d)>", DATUM)
    assert [line["message"] for line in lines()] == [
        'a\n"b" postgresql://***@db/name *** tcp://host:1',
        "A callback failed",
    ]


@pytest.mark.heavy
def test_at_debug_every_request_has_a_line_and_none_has_a_secret_or_data(data_dir, tmp_path):
    path, requests = tmp_path / "log", 0
    env = {"OPYARD_ADMIN_TOKEN": TOKEN}
    with (
        path.open("w") as log,
        ServerProcess(data_dir, "--log-level", "debug", env=env, stderr=log) as server,
    ):
        for way in ("json", "stream"):
            with open_door(way, server.url, bearer(TOKEN)) as door:
                made = door("POST /v1/tokens", name=way, scopes=["run"])["token"]
                run(door, "add", [DATUM], 1)
                door(f"POST /v1/leases/{DATUM}")
                with refused(422, str(DATUM)):
                    run(door, "add", tensor("int8", [DATUM]), 1)
                with refused(404, TOKEN):
                    door(f"GET /v1/ops/{TOKEN}")
            with refused(401, "wrong"), open_door(way, server.url, bearer(DATUM)) as door:
                door("GET /v1/server")
            requests += 6 + (way == "stream")  # its upgrade
        eventually(lambda: path.read_text().count("\n") >= requests)
    text = path.read_text()
    logged = [json.loads(line) for line in text.splitlines()]
    assert len({line["request_id"] for line in logged}) == len(logged) == requests
    assert all(line["time"].endswith("+00:00") and line["seconds"] >= 0 for line in logged)
    assert [each for each in (TOKEN, made, str(DATUM)) if each in text] == []


@pytest.mark.heavy
def test_a_local_server_logs_nothing_of_its_callers_mistakes(capfd):
    with opyard.local() as yard, pytest.raises(IndexError):
        yard.ops.take(np.ones(2), np.array([5]))
    assert capfd.readouterr() == ("", "")
