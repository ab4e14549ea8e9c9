"""Workers that die, memory that runs out, and schedulers that others started."""

import asyncio
import contextlib
import os
import signal
import socket
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import distributed
import numpy as np
import psutil
import pytest
import trustme
from numpy.testing import assert_allclose, assert_array_equal

import opyard
from opyard_service.cluster.sockets import SCHEME
from support.clusters import described, local_cluster, normal, own_cluster, plugin_environment
from support.processes import has_ended, peak_bytes
from support.servers import ServerProcess
from support.waiting import PATIENCE, eventually

pytestmark = pytest.mark.heavy

WORKER_LIMIT = 2**29
X = normal(9, 4)


@pytest.fixture(scope="module")
def server(data_dir, clean_environment, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugins")
    with local_cluster(data_dir, folder, 3, "--worker-memory-limit", WORKER_LIMIT) as process:
        yield process


@pytest.fixture(scope="module")
def yard(server):
    with opyard.connect(server.url, timeout=120) as client:
        yield client


def counted(yard, what, worker=0):
    return int(yard.ops["test.count"](yard.put(np.zeros(()), placement=[worker]), what))


def pids(server):
    return {worker["id"]: worker["pid"] for worker in described(server)["workers"]}


def test_a_gram_matrix_of_more_than_any_worker_may_hold(server, yard, tmp_path):
    block = normal(1024, 64).astype(np.float32)
    table = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (2100 * 1024, 64))
    table.reshape(2100, 1024, 64)[:] = block
    assert table.nbytes > WORKER_LIMIT
    a = yard.put(table, sbp="S(0)")
    with pytest.raises(opyard.LimitExceeded, match="Split the array among more workers"):
        a.to_sbp("B")
    gram = yard.jit(lambda x: x.T @ x, out="numpy")(a)
    wide = block.astype(np.float64)
    assert_allclose(gram, 2100 * wide.T @ wide, atol=1e-5 * len(table))
    assert max(map(peak_bytes, [server.process.pid, *pids(server).values()])) < table.nbytes
    a.free()


def test_boxing_does_not_pass_through_the_server(server, yard):
    def received():
        return *(counted(yard, "fetches", id) for id in range(3)), peak_bytes(server.process.pid)

    a = yard.using(sbp="S(0)").xp.ones((3000, 3000))
    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # resets the peak
    before = received()
    b = a.to_sbp("S(1)")
    *fetches, growth = np.subtract(received(), before)
    assert fetches == [2, 2, 2]  # by each worker, from each of the others
    assert growth < a.size * 8 / 9 / 2  # half of one part
    assert float(b.sum()) == a.size


def test_dask_forgets_what_is_freed_and_the_history_of_a_loop(yard):
    before, a = counted(yard, "tasks"), yard.put(X, sbp="S(0)")
    for _ in range(40):
        a += 1
    assert_allclose(a.numpy(), X + 40)
    eventually(lambda: counted(yard, "tasks") < before + 3 * 11)
    a.free()
    eventually(lambda: counted(yard, "tasks") <= before)


def sockets_of(server, kind):
    process = psutil.Process(server.process.pid)
    return [s for each in (process, *process.children(True)) for s in each.net_connections(kind)]


def test_the_only_port_is_the_servers_own(server):
    ports = [each.laddr for each in sockets_of(server, "inet") if not each.raddr]
    assert {*ports} == {("127.0.0.1", server.port)}


def test_no_other_process_is_answered_on_the_clusters_sockets(server, yard):
    names = {each.laddr.removeprefix("@") for each in sockets_of(server, "unix") if each.laddr}
    addresses = {f"{SCHEME}://{server.process.pid}:{int(name, 16)}" for name in names}
    assert len(names) == 7  # the scheduler, and each worker with its nanny
    assert described(server)["cluster"]["scheduler"] in addresses
    for address in addresses:
        with pytest.raises(OSError, match=r"closed|reset|Broken pipe"):
            asyncio.run(distributed.comm.connect(address, timeout=5))
    for name in names:
        with socket.socket(socket.AF_UNIX) as stranger, contextlib.suppress(ConnectionError):
            stranger.settimeout(PATIENCE)
            stranger.connect(f"\0{name}")
            stranger.sendall(b"GET /health HTTP/1.0\r\n\r\n")
            assert stranger.recv(1) == b""  # Dask would begin with a greeting
    assert_array_equal(yard.put(X, sbp="S(0)").to_sbp("S(1)").numpy(), X)


def test_nothing_is_sent_to_another_process_that_has_a_workers_name(server):
    with socket.socket(socket.AF_UNIX) as other:
        other.bind("")
        other.listen()
        location = f"{server.process.pid}:{int(other.getsockname()[1:], 16)}"
        connector = distributed.comm.registry.get_backend(SCHEME).get_connector()
        with pytest.raises(OSError, match="Another program listens"):
            asyncio.run(connector.connect(location))


def test_a_worker_that_dies_in_a_call_fails_it_by_name_and_is_replaced(server, yard, tmp_path):
    split, copies = yard.put(X, sbp="S(0)"), yard.put(X, sbp="B")
    elsewhere, made = yard.put(X, sbp="S(0)", placement=[0, 2]), split + 1
    victim = pids(server)[1]
    with ThreadPoolExecutor() as threads:
        call = threads.submit(yard.ops["test.gate"], split, str(tmp_path))
        eventually((tmp_path / str(victim)).exists)
        os.kill(victim, signal.SIGKILL)
        with pytest.raises(opyard.Unavailable, match=split.id):
            call.result()
    (tmp_path / "open").touch()

    for lost in (split, made):
        for use in (lost.numpy, lost.sum):
            with pytest.raises(opyard.Unavailable, match=f"{lost.id}.* is lost"):
                use()
    assert_array_equal(copies.numpy(), X)
    assert_array_equal((elsewhere * 2).numpy(), X * 2)

    eventually(lambda: pids(server).get(1, victim) != victim)
    assert_allclose((copies.T @ yard.put(X, sbp="S(0)")).numpy(), X.T @ X)
    assert_array_equal(copies.to_sbp("S(0)").numpy(), X)


def test_a_deadline_ends_the_wait_for_a_worker(server, yard, tmp_path):
    a = yard.put(X, sbp="S(0)")
    with pytest.raises(opyard.Timeout):
        yard.using(timeout=0.5).ops["test.gate"](a, str(tmp_path))
    (tmp_path / "open").touch()
    assert_array_equal((-a).numpy(), -X)


def test_workers_end_with_a_server_that_is_killed(server):
    children = psutil.Process(server.process.pid).children(recursive=True)
    server.stop()
    eventually(lambda: all(map(has_ended, children)))


def test_a_killed_server_leaves_only_json_in_its_log_and_its_spill_folder_goes(data_dir, tmp_path):
    def serving(**options):
        return ServerProcess(
            data_dir, "--cluster", "local:1", env={"TMPDIR": str(tmp_path)}, **options
        )

    with (log := tmp_path / "log").open("w") as stderr, serving(stderr=stderr) as server:
        children = psutil.Process(server.process.pid).children(recursive=True)
        (folder,) = tmp_path.glob("opyard-spill-*")
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
        with serving() as second:
            assert folder.exists()
            second.stop(signal.SIGTERM)
    eventually(lambda: all(map(has_ended, children)))
    assert [line for line in log.read_text().splitlines() if not line.startswith("{")] == []
    with serving():
        assert not folder.exists()


def test_a_local_worker_keeps_the_servers_quota_and_spills_the_rest(data_dir):
    with (
        ServerProcess(data_dir, "--cluster", "local:1", "--resident-quota", "1MiB") as server,
        opyard.connect(server.url, timeout=PATIENCE) as yard,
    ):
        full = yard.using(sbp="S(0)").xp.full
        with pytest.raises(opyard.LimitExceeded, match="1,048,576"):
            full(2**18, 1.0)
        arrays = [full(2**16, float(at)) for at in range(5)]
        assert [float(each.max()) for each in arrays] == [0, 1, 2, 3, 4]


def test_a_users_worker_never_pauses_for_memory(data_dir, tmp_path):
    """It may spill nothing, and Dask would pause it at 400 MiB."""
    settings = {"PAUSE": "0.2", "SPILL": "false", "TARGET": "false", "MONITOR_INTERVAL": "1ms"}
    own = {f"DASK_DISTRIBUTED__WORKER__MEMORY__{key}": value for key, value in settings.items()}
    with (
        own_cluster(tmp_path, os.environ | own, flags=("--memory-limit", "2000MiB")) as address,
        ServerProcess(data_dir, "--cluster", address) as server,
        opyard.connect(server.url, timeout=PATIENCE) as yard,
    ):
        eventually(lambda: described(server)["workers"])
        held = yard.using(sbp="S(0)").xp.ones(400 * 2**17)
        assert float(held.sum()) == held.size


def tls_settings(folder):
    authority, files = trustme.CA(), {name: folder / f"{name}.pem" for name in ("ca", "cert")}
    authority.cert_pem.write_to_path(files["ca"])
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(files["cert"])
    roles = ("SCHEDULER", "WORKER", "CLIENT")
    settings = {"CA_FILE": files["ca"], **{f"{role}__CERT": files["cert"] for role in roles}}
    return {f"DASK_DISTRIBUTED__COMM__TLS__{key}": str(path) for key, path in settings.items()}


@pytest.mark.parametrize("protocol", ["tcp", "tls"])
def test_a_server_joins_a_scheduler_and_refuses_a_worker_that_differs(data_dir, tmp_path, protocol):
    settings = tls_settings(tmp_path) if protocol == "tls" else {}
    environment = plugin_environment(tmp_path) | settings
    others = [os.environ] if protocol == "tcp" else []
    with contextlib.ExitStack() as running:
        address = running.enter_context(
            own_cluster(tmp_path, environment, *others, protocol=protocol)
        )
        assert address.startswith(f"{protocol}://127.0.0.1:")
        server = running.enter_context(
            ServerProcess(data_dir, "--cluster", address, env=environment)
        )
        eventually(lambda: len(described(server)["workers"]) == 1)
        if protocol == "tcp":
            eventually(lambda: described(server)["cluster"]["refused"])
            assert "its plugins" in str(described(server)["cluster"]["refused"])
        with opyard.connect(server.url) as yard:
            assert_allclose(yard.put(X, sbp="S(0)").sum(axis=0).numpy(), X.sum(axis=0))
