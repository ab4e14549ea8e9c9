"""A server that cannot read its store stops trusting what it last knew of the tokens."""

import contextlib

import pytest

import opyard
from opyard_service.runtime.bounds import Bounds
from server.doors import bearer, open_door, refused, run
from support.servers import server_thread
from support.stores import connected, sql
from support.waiting import eventually

ADMIN = "open-sesame"
IMPATIENT = Bounds(stale_seconds=2)


@contextlib.contextmanager
def hanging(database):
    """Readers wait for a lock, and get no error."""
    lock = "BEGIN EXCLUSIVE" if database.startswith("sqlite") else "LOCK TABLE opyard_history"
    with connected(database) as connection:
        connection.exec_driver_sql(lock)
        yield


@contextlib.contextmanager
def failing(database):
    sql(database, "ALTER TABLE opyard_history RENAME TO elsewhere")
    yield
    sql(database, "ALTER TABLE elsewhere RENAME TO opyard_history")


def status(door, path):
    return door.client.get(path).status_code


@pytest.mark.parametrize("cut_off", [hanging, pytest.param(failing, marks=pytest.mark.heavy)])
@pytest.mark.slow
def test_stored_tokens_are_refused_until_the_store_is_back(data_dir, database, cut_off):
    with (
        server_thread(data_dir, database=database, token=ADMIN, bounds=IMPATIENT) as (url, _),
        open_door("json", url, bearer(ADMIN)) as admin,
        open_door("stream", url, bearer(ADMIN)) as admins_stream,
    ):
        ann = admin("POST /v1/tokens", name="ann", scopes=["run"])["token"]
        with open_door("stream", url, bearer(ann)) as stream, cut_off(database):
            assert stream.socket.recv(1) == b""
            health = ("/readyz", "/v2/health/ready", "/healthz", "/v2/health/live")
            assert [status(admin, path) for path in health] == [503, 503, 200, 200]
            for way in ("json", "stream"):
                with (
                    refused(503, "--stale-seconds", opyard.Unavailable),
                    open_door(way, url, bearer(ann)) as door,
                ):
                    run(door, "add", 1, 2)
            run(admins_stream, "add", 1, 2)
            assert status(admin, "/metrics") == 200
        eventually(lambda: status(admin, "/readyz") == 200)
        with opyard.connect(url, ann) as yard:
            assert yard.ops.add(1, 2) == 3


@pytest.mark.heavy
def test_an_open_server_is_closed_too_since_a_first_token_may_have_been_made(data_dir, sqlite):
    with (
        server_thread(data_dir, database=sqlite, bounds=IMPATIENT) as (url, _),
        open_door("json", url) as door,
    ):
        eventually(lambda: status(door, "/readyz") == 200)
        with open_door("stream", url) as stream, hanging(sqlite):
            assert stream.socket.recv(1) == b""
            assert status(door, "/v1/server") == 503
        eventually(lambda: status(door, "/v1/server") == 200)
