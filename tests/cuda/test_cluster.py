"""Dask workers on GPUs. Those that need several cards, or a card's log, get simulated ones."""

import json
import os
import signal

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opyard
from support.clusters import described, normal, own_cluster
from support.devices import gpu_environment, simulated_environment, simulator_data
from support.gpu_servers import MIB
from support.servers import ServerProcess
from support.waiting import eventually

pytestmark = pytest.mark.cuda

LIMIT = 100 * MIB
CARD = 2**30


def workers(server, key):
    return [worker[key] for worker in described(server)["workers"]]


def rows(megabytes, value):
    return np.full((megabytes, MIB // 4), value, np.float32)


def spilled_bytes(folder):
    return sum(each.stat().st_size for each in folder.glob("**/storage/*"))


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("scratch")


@pytest.fixture(scope="module")
def server(data_dir, scratch):
    """Dask spills what it counts beyond a fiftieth of 3 GiB, which is less than a card's limit."""
    environment = gpu_environment(data_dir) | {"TMPDIR": str(scratch)}
    environment["DASK_DISTRIBUTED__WORKER__MEMORY__TARGET"] = "0.02"
    flags = ("--cluster", "local:2", "--threads", 2, "--worker-memory-limit", "3GiB")
    with ServerProcess(data_dir, *flags, "--gpu-memory-limit", LIMIT, env=environment) as process:
        yield process


@pytest.fixture
def yard(server):
    with opyard.connect(server.url, timeout=120) as client:
        yield client


def test_shards_on_a_card_do_not_count_as_the_hosts_memory(yard, scratch):
    put = [yard.put(rows(40, at), sbp="S(0)") for at in range(2)]
    made = [each + 1 for each in put]
    assert [each.numpy().max() for each in (*put, *made)] == [0, 1, 1, 2]
    assert spilled_bytes(scratch) == 0
    for each in (*put, *made):
        each.free()


def test_each_worker_has_the_servers_limit(server, yard):
    assert workers(server, "memory_limit") == [LIMIT, LIMIT]
    assert all(name.startswith("cuda:") for name in workers(server, "device"))
    with pytest.raises(opyard.LimitExceeded, match=f"{LIMIT:,}"):
        yard.put(rows(101, 0), sbp="B")
    with pytest.raises(opyard.LimitExceeded, match=f"{LIMIT:,}"):
        yard.using(sbp="S(0)").xp.ones((202, MIB // 4), dtype=np.float32)
    x = normal(9, 4)
    a = yard.put(x, sbp="S(0)")
    assert_allclose((a.T @ a).numpy(), x.T @ x)


def test_shards_that_fill_a_card_give_way_and_come_back(yard, scratch):
    arrays = [yard.put(rows(60, at), sbp="S(0)") for at in range(4)]
    assert spilled_bytes(scratch) >= 2 * (120 * MIB - LIMIT)
    negated = -arrays[0]
    assert_array_equal(negated.numpy(), rows(60, 0))
    for at, each in enumerate(arrays):
        assert_array_equal(each[:, :3].copy().numpy(), rows(60, at)[:, :3])
        each.free()


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float32])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_shards_sum_stays_in_float64_on_a_card(yard, dtype, axis):
    x = np.repeat(np.array([[2.0**127], [2.0**127], [-(2.0**127)], [-(2.0**126)]], dtype), 5, 1)
    total = yard.put(np.moveaxis(x, 0, axis), sbp=f"S({axis})").sum(axis=axis)
    assert_array_equal(total.numpy(), np.full(5, 2.0**126, dtype), strict=True)


def cards_used(log, pid):
    calls = map(json.loads, log.read_text().splitlines())
    return {call["device"] for call in calls if call["pid"] == pid}


def test_workers_take_one_visible_card_each_and_share_its_memory(data_dir, tmp_path):
    data_dir, log = simulator_data(data_dir), tmp_path / "log"
    environment = simulated_environment(data_dir, gpus=3, memory=CARD)
    environment |= {"CUDA_VISIBLE_DEVICES": "2,0", "SIMULATED_GPU_LOG": str(log)}
    with (
        ServerProcess(data_dir, "--cluster", "local:3", "--threads", 3, env=environment) as server,
        opyard.connect(server.url, timeout=120) as yard,
    ):
        limits = workers(server, "memory_limit")
        assert limits[0] == limits[2] == limits[1] // 2
        assert 0.8 * CARD < limits[1] <= 0.9 * CARD

        os.kill(victim := workers(server, "pid")[1], signal.SIGKILL)
        eventually(lambda: len({*workers(server, "pid")} - {victim}) == 3)
        assert workers(server, "memory_limit") == limits
        assert workers(server, "device") == ["cuda:0", "cuda:1", "cuda:0"]
        x = normal(9, 4)
        assert_array_equal((yard.put(x, sbp="S(0)") * 2).numpy(), x * 2)
        assert [cards_used(log, pid) for pid in workers(server, "pid")] == [{0}, {1}, {0}]


def test_a_users_worker_reads_its_own_limit_and_passes_over_a_taken_card(data_dir, tmp_path):
    data_dir = simulator_data(data_dir)
    own = os.environ | simulated_environment(data_dir, gpus=3) | {"SIMULATED_GPU_TAKEN": "0"}
    own |= {"OPYARD_DATA_DIR": str(data_dir), "OPYARD_GPU_MEMORY_LIMIT": "100MiB"}
    with (
        own_cluster(tmp_path, own) as address,
        ServerProcess(data_dir, "--device", "cpu", "--cluster", address) as server,
    ):
        eventually(lambda: workers(server, "device"))
        assert workers(server, "device") == ["cuda:1"]
        assert workers(server, "memory_limit") == [LIMIT]
