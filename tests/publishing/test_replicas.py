"""Two servers on one store: a PostgreSQL database, or an SQLite file."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import opyard
from server.doors import open_door, refused
from support.servers import ServerProcess
from support.stores import (
    ARRAYS,
    X,
    add_kernels,
    assert_has_kernels,
    assert_is_filled,
    command,
    connected,
    fill,
    rows,
    serving,
    sql,
)
from support.waiting import PATIENCE, eventually

ADMIN = "open-sesame"


@pytest.fixture
def replicas(data_dir, database):
    with (
        serving(data_dir, database, token=ADMIN) as one,
        serving(data_dir, database, token=ADMIN) as two,
    ):
        yield one, two


def caught_up(writer, *readers):
    """Writes arrive in order, so wait for one more."""
    marker = writer.register_op("sync.marker", signature="()->()").schema.pinned_name
    for reader in readers:
        eventually(lambda reader=reader: marker in reader.ops)
    writer.remove_op(marker)


def at_once(action, arguments):
    """The result of each, or the error that it raised."""
    barrier = threading.Barrier(len(arguments))

    def attempt(argument):
        barrier.wait(PATIENCE)
        try:
            return action(argument)
        except opyard.Error as error:
            return error

    with ThreadPoolExecutor(len(arguments)) as threads:
        return list(threads.map(attempt, arguments))


def test_each_sees_the_others_ops_weights_and_arrays(replicas):
    one, two = replicas
    fill(one)
    caught_up(one, two)
    assert_is_filled(two)
    assert_is_filled(one)

    two.rollback("team.scale", to=3)
    two.remove_op("team.layer")
    two.put(X + 1, name="team.float32", replace=True)
    two.delete("team.bool")
    caught_up(two, one)
    assert (one.ops["team.scale"](X) == 4 * X).all()
    assert (one.get("team.float32").numpy() == X + 1).all()
    with pytest.raises(opyard.NotFound):
        one.ops["team.layer"](X)
    with pytest.raises(opyard.NotFound):
        one.get("team.bool")


def test_a_token_works_on_both_until_it_is_revoked(replicas):
    one, two = replicas
    token = command("token", "create", "ann", "--url", one.url, "--token", ADMIN).strip()
    caught_up(one, two)
    with open_door("stream", two.url, {"Authorization": f"Bearer {token}"}) as stream:
        stream("GET /v1/server")
        command("token", "revoke", "ann", "--url", one.url, "--token", ADMIN)
        stream.socket.settimeout(PATIENCE)
        assert stream.socket.recv(1) == b""
    with refused(401, "revoked"):
        opyard.connect(two.url, token)


def test_of_racing_registrations_one_wins(replicas):
    def register(n, **options):
        return replicas[n % 2].register_op("team.race", lambda x: x + n, **options)

    results = at_once(register, range(6))
    (winner,) = (n for n, each in enumerate(results) if not isinstance(each, opyard.AlreadyExists))
    assert [yard.ops["team.race"](0) for yard in replicas] == [winner, winner]

    at_once(lambda n: register(n, replace=True), range(10, 16))
    caught_up(*replicas)
    for yard in replicas:
        assert {int(yard.ops[f"team.race@{v}"](0)) for v in range(2, 8)} == set(range(10, 16))
        assert yard.ops["team.race"](0) == yard.ops["team.race@7"](0)


def test_a_write_is_checked_against_what_the_other_has_just_written(replicas):
    one, two = replicas
    one.register_op("team.inner", lambda x: x + 1)
    caught_up(one, two)
    one.register_op("team.outer", lambda x: one.ops["team.inner"](x) * 2)
    with refused(409, "used by team.outer"):
        two.remove_op("team.inner")


@pytest.mark.heavy
@pytest.mark.heavy
def test_a_rollback_that_is_sent_to_both_is_made_once(replicas):
    def roll_back(replica, request_id):
        with open_door("json", replica.url, {"Authorization": f"Bearer {ADMIN}"}) as door:
            door("POST /v1/ops/team.scale/rollback", request_id=request_id)
        return replica.ops["team.scale"](1)

    one, two = replicas
    for factor in (1, 2, 3):
        one.register_op("team.scale", lambda x, *, by=factor: x * by, replace=True)
    assert [roll_back(one, "a"), roll_back(two, "a"), roll_back(two, "b")] == [2, 2, 1]


def test_a_postgres_store_that_is_restored_is_read_afresh(data_dir, postgres):
    """The restored store has gone on to the same revision, by other writes."""
    database = postgres.new_database()
    with serving(data_dir, database) as yard:
        yard.register_op("team.f", lambda x: x + 1)
        yard.register_op("team.old", lambda x: x)
        other = rows(database)
    for table in other:
        sql(database, f"DROP TABLE {table}")
    with serving(data_dir, database) as yard:
        yard.register_op("team.f", lambda x: x + 2)
        yard.register_op("team.new", lambda x: x)
        assert yard.ops["team.f"](0) == 2
        with connected(database) as connection:
            for table in ("opyard_records", "opyard_history"):
                connection.exec_driver_sql(f"DELETE FROM {table}")
                for row in other[table]:
                    marks = ", ".join(["%s"] * len(row))
                    connection.exec_driver_sql(f"INSERT INTO {table} VALUES ({marks})", row)
        eventually(lambda: "team.old" in yard.ops)
        assert yard.ops["team.f"](0) == 1
        with pytest.raises(opyard.NotFound):
            yard.ops["team.new"](X)


@pytest.mark.heavy
def test_processes_that_start_together_each_verify_a_kernel(data_dir, database, tmp_path):
    folders, environment = [tmp_path / "one", tmp_path / "two"], {"OPYARD_DATABASE": database}
    servers = [ServerProcess(each, "--allow-native-kernels", env=environment) for each in folders]
    with contextlib.ExitStack() as stack:
        at_once(stack.enter_context, servers)
        one, two = (stack.enter_context(opyard.connect(server.url)) for server in servers)
        plain = stack.enter_context(serving(data_dir, database))
        fill(one)
        add_kernels(one)
        caught_up(one, two, plain)
        assert_has_kernels(two)
        assert all(list(folder.rglob("*.verified")) for folder in folders)
        with pytest.raises(opyard.NoKernel, match="without --allow-native-kernels"):
            plain.ops["team.dot"](X[0], X[0])
        assert (plain.get("team.int8").numpy() == ARRAYS["team.int8"]).all()

        two.disable_kernel("team.dot", "plain")
        caught_up(two, one)
        with pytest.raises(opyard.NoKernel, match="disabled"):
            one.ops["team.dot"](X[0], X[0])
