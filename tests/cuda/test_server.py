"""Calls on a GPU: placement, graphs, copies and memory."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opyard
from support.devices import gpu_environment, simulated_environment, simulator_data
from support.gpu_servers import MIB, described, device_report, fresh_request, holding, serving
from support.waiting import eventually

pytestmark = pytest.mark.cuda

LIMIT, QUOTA, CARD = 64 * MIB, 48 * MIB, 128 * MIB
X = np.arange(32, dtype=np.float32).reshape(4, 8)


@pytest.fixture(scope="module")
def gpu(data_dir, tmp_path_factory):
    """A client of a server with a small limit, on the real card if the tests are for that."""
    folder, flags = tmp_path_factory.mktemp("gpu"), ["--gpu-memory-limit", LIMIT]
    with (
        serving(
            data_dir, folder, gpu_environment(data_dir), *flags, "--resident-quota", QUOTA
        ) as s,
        opyard.connect(s.url) as yard,
    ):
        yield yard


@pytest.fixture(scope="module")
def log_file(tmp_path_factory):
    return tmp_path_factory.mktemp("twins") / "calls.jsonl"


@pytest.fixture(scope="module")
def twins(data_dir, log_file):
    """A client of a server with two simulated cards, whose calls of CUDA are logged."""
    data_dir = simulator_data(data_dir)
    environment = simulated_environment(data_dir, gpus=2, memory=CARD)
    environment["SIMULATED_GPU_LOG"] = str(log_file)
    with (
        serving(data_dir, log_file.parent, environment, "--device", "auto") as server,
        opyard.connect(server.url) as yard,
    ):
        yield yard


@pytest.fixture
def logged(twins, log_file):
    """Gives the calls of one kind, with the given details, since the test began."""
    start = log_file.stat().st_size

    def find(call, **details):
        lines = map(json.loads, log_file.read_bytes()[start:].split(b"\n")[:-1])
        return [line for line in lines if {"call": call, **details}.items() <= line.items()]

    return find


def ran_on(yard, call):
    with yard.profile() as steps:
        call()
    return {step.device for step in steps}


def used(yard):
    return device_report(yard)["memory"]["used"]


def test_a_gpu_is_listed_with_its_memory_and_is_the_default(gpu):
    server, card = described(gpu), device_report(gpu)
    assert server["default_device"] == gpu.put(X).device == "cuda:0"
    assert card["model"]
    assert card["total_memory"] > card["memory"]["limit"] == LIMIT
    assert server["compilers"][1]["detail"].startswith("NVRTC")
    assert all(kernel.available for kernel in gpu.kernels("add", device="cuda"))
    assert ran_on(gpu, lambda: gpu.ops.add(X, X)) == {"cuda:0"}
    assert ran_on(gpu, lambda: gpu.using(device="cpu").ops.add(X, X)) == {"cpu"}


def test_the_default_limit_leaves_part_of_each_card_free(twins):
    _, *cards = described(twins)["devices"]
    assert [card["name"] for card in cards] == ["cuda:0", "cuda:1"]
    for card in cards:
        memory = card["memory"]
        assert CARD / 2 < memory["resident_quota"] < memory["limit"] < card["total_memory"] == CARD


@pytest.mark.parametrize(("name", "index"), [("cuda", 0), ("cuda:0", 0), ("cuda:1", 1)])
def test_a_call_runs_on_the_card_that_it_names(twins, logged, name, index):
    function = twins.using(device=name).jit(lambda x: np.sort(-x @ x.T))
    assert_array_equal(function(X), np.sort(-X @ X.T))
    for call in ("launch", "gemm", "copy"):
        assert {line["device"] for line in logged(call)} == {index}


def test_a_card_that_is_not_there_is_refused(twins):
    with pytest.raises(opyard.NoKernel, match="no device 'cuda:2', only cpu, cuda:0, cuda:1"):
        twins.using(device="cuda:2").ops.add(X, X)


def test_each_device_has_its_own_queue(twins, tmp_path):
    with holding(twins, tmp_path):
        for name in ("cuda:1", "cpu"):
            assert_array_equal(twins.using(device=name).ops.add(X, X), X + X)
        with pytest.raises(opyard.Timeout):
            twins.using(timeout=0.2).ops.add(X, X)


def test_resident_arrays_and_their_views_stay_on_the_gpu(twins, logged):
    x = twins.using(device="cuda:1").put(X)
    view = x[::-1, 1::2].T
    result = view + view
    assert view.device == result.device == "cuda:1"
    assert not logged("copy", source="device")
    assert len(logged("copy", bytes=X.nbytes)) == 1
    x.free()
    assert_array_equal(view.numpy(), X[::-1, 1::2].T)
    assert_array_equal(result.numpy(), 2 * X[::-1, 1::2].T)


@pytest.mark.parametrize("source", ["cpu", "cuda:0", "cuda:1"])
@pytest.mark.parametrize("target", ["cpu", "cuda:0", "cuda:1"])
def test_to_device_moves_in_every_direction(twins, source, target):
    x = twins.using(device=source).put(X)
    for view in (np.s_[:], np.s_[1:], np.s_[:, ::2], np.s_[:0]):
        moved = x[view].to_device(target)
        assert moved.device == target
        assert_array_equal(moved.numpy(), X[view], strict=True)
    assert ran_on(twins, lambda: x.to_device(target) + X) == {target}


@pytest.mark.parametrize("dtype", [bool, ml_dtypes.bfloat16, np.int64, np.complex128])
@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (300, 301)], ids=str)
def test_an_array_comes_back_from_the_gpu_as_it_went(gpu, dtype, shape):
    x = np.asarray(np.random.default_rng(0).integers(0, 2, shape)).astype(dtype)
    back = gpu.put(x).to_device("cpu").to_device("cuda").numpy()
    assert (back.shape, back.dtype, back.tobytes()) == (x.shape, x.dtype, x.tobytes())


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_inputs_on_two_devices_are_an_error_that_names_to_device(twins, other):
    here, elsewhere = twins.put(X), twins.using(device=other)
    there = elsewhere.put(X)
    for call in (
        lambda: here + there,
        lambda: twins.jit(lambda x: x + there)(here),
        lambda: elsewhere.ops.negative(here),
    ):
        with pytest.raises(opyard.InvalidCall, match=f"(?s)(?=.*{other})(?=.*cuda:0).*to_device"):
            call()


def test_a_captured_array_follows_the_call_to_each_device(twins):
    weights = X + 100
    function = twins.jit(lambda x: x + weights)
    for name in ("cuda:1", "cpu", "cuda:0", "cuda:1"):
        result = function(twins.using(device=name).put(X))
        assert result.device == name
        assert_array_equal(result.numpy(), X + weights)
        pinned = twins.using(device=name).jit(lambda x: x + weights)
        assert ran_on(twins, lambda pinned=pinned: pinned(X)) == {name}


def test_a_captured_resident_array_decides_the_device(twins):
    weights = twins.using(device="cuda:1").put(X)
    function = twins.jit(lambda x: x + weights + X)
    assert_array_equal(function(X), 3 * X)
    assert ran_on(twins, lambda: function(X)) == {"cuda:1"}


def test_a_cpu_only_op_runs_on_the_cpu_between_kernels(gpu):
    median, softmax = gpu.ops["t.median"], gpu.ops["t.host_softmax"]
    function = gpu.jit(lambda x: softmax(x - median(x + x)) + x)
    for x in (X, X[::-1] / 4, np.sin(X)):
        weights = np.exp(x - x.max())
        assert_allclose(function(x), weights / weights.sum() + x, 1e-5, 1e-6)
    kept = median(gpu.put(X)[:, ::2])
    assert (kept.device, float(kept)) == ("cuda:0", np.median(X[:, ::2]))


def test_a_host_memory_input_may_come_from_anywhere(gpu):
    roll, three = gpu.ops["t.roll"], np.array(3)
    for shift in (3, three, gpu.put(three), gpu.using(device="cpu").put(three)):
        rolled = roll(gpu.put(X), shift)
        assert rolled.device == "cuda:0"
        assert_array_equal(rolled.numpy(), np.roll(X, 3))
    assert_array_equal(gpu.jit(lambda x, n: roll(x, n + n))(X, three), np.roll(X, 6))


@pytest.mark.parametrize(
    ("op", "args", "devices", "data"),
    [
        ("add", [[1, 2], [3, 4]], ["cuda:0"], [4, 6]),
        ("add", [[1, 2], {"dtype": "int8", "data": [3, 4]}], ["cpu", "cuda:0"], [4, 6]),
        ("t.median", [[1.0, 2.0, 9.0]], ["cpu"], [2.0]),
    ],
)
def test_a_reply_says_where_its_bare_lists_were_computed(gpu, op, args, devices, data):
    reply = fresh_request(gpu.url, f"/v1/ops/{op}/run", {"args": args}).json()
    assert (reply["devices"], reply["outputs"][0]["data"]) == (devices, data)


def test_a_profile_times_every_kind_of_step(gpu):
    function = gpu.jit(lambda x: gpu.ops["t.median"](np.sort(-x @ x)))
    with gpu.profile() as steps:
        assert function(X[:, :4]) == np.median(-X[:, :4] @ X[:, :4])
    assert [step.kernel for step in steps] == ["cuda_loops", "cublas", "cupy", "memcpy", "numpy"]
    assert all(step.seconds > 0 for step in steps)


def lookup(table, ids, w):
    return -(table[ids] @ w)


def test_a_repeated_plan_is_replayed_as_a_graph_that_sees_each_call_s_data(gpu):
    function, table, rng = gpu.jit(lookup, out="numpy"), gpu.put(X), np.random.default_rng(0)
    for _ in range(3):
        weights = rng.integers(-9, 9, (8, 5)).astype(np.float32)
        resident, before = gpu.put(weights), device_report(gpu)["graph_launches"]
        for ids in rng.integers(-4, 4, (6, 7)):
            assert_array_equal(function(table, ids, resident), lookup(X, ids, weights))
        assert device_report(gpu)["graph_launches"] >= before + 3

    before = device_report(gpu)["graph_launches"]
    with pytest.raises(IndexError):
        function(table, ids + 100, resident)
    assert_array_equal(function(table, ids, resident), lookup(X, ids, weights))
    assert device_report(gpu)["graph_launches"] == before + 2


def test_a_replay_does_not_overwrite_a_result_that_is_kept(gpu):
    function, table, w = gpu.jit(lookup), gpu.put(X), gpu.put(X.T.copy())
    kept = {}
    for number in range(16):
        result = function(table, np.array([number % 4] * 7), w)
        if number % 5 == 4:
            kept[number % 4] = result
    for row, result in kept.items():
        assert_array_equal(result.numpy(), lookup(X, [row] * 7, X.T))


def test_a_replay_is_one_launch_however_many_tensors_the_call_has(twins, logged):
    function = twins.jit(lambda *xs: [a @ b for a, b in zip(xs[::2], xs[1::2], strict=True)])
    arguments = [X[:, :4] + number for number in range(14)]
    for _ in range(3):
        function(*arguments)
    products, replays = len(logged("gemm")), len(logged("graph_launch"))
    assert_array_equal(function(*arguments)[-1], arguments[-2] @ arguments[-1])
    assert (len(logged("gemm")), len(logged("graph_launch"))) == (products, replays + 1)


@pytest.mark.parametrize("transport", ["stream", "http"])
def test_large_tensors_travel_through_buffers_that_are_pinned_once(twins, logged, transport):
    x = np.arange(MIB // 4, dtype=np.float32)
    with opyard.connect(twins.url, transport=transport) as yard:
        for _ in range(8):
            assert_array_equal(yard.ops.negative(x), -x)
    ends = [(line["source"], line["target"]) for line in logged("copy", bytes=MIB)]
    assert ends == [("pinned", "device"), ("device", "pinned")] * 8
    assert len(logged("pin")) < 8


def test_copies_go_on_while_another_call_has_the_gpu(twins, logged, tmp_path):
    x = np.arange(MIB // 4, dtype=np.float32)
    with holding(twins, tmp_path) as threads:
        waiting = threads.submit(twins.ops.negative, x)
        eventually(lambda: logged("copy", bytes=MIB))
        (upload,) = logged("copy", bytes=MIB)
        assert_array_equal(twins.put(x).numpy(), x)
        assert not waiting.done()
    assert_array_equal(waiting.result(), -x)
    download = logged("copy", source="device", bytes=MIB)[-1]
    launch = (logged("launch") or logged("graph_launch"))[-1]  # an earlier call may have a graph
    assert len({upload["stream"], download["stream"], launch["stream"]}) == 3


def test_many_threads_each_get_their_own_results(gpu):
    function, table = gpu.jit(lookup, out="numpy"), gpu.put(X)

    def work(seed):
        rng = np.random.default_rng(seed)
        for _ in range(8):
            ids, w = rng.integers(0, 4, 7), rng.integers(-9, 9, (8, 5)).astype(np.float32)
            large = rng.random(rng.integers(2**12, 2**13) * 4, np.float32)
            assert_array_equal(function(table, ids, w), lookup(X, ids, w))
            assert_array_equal(gpu.ops.negative(large), -large)
            assert_array_equal(gpu.ops["t.hoard"](w[0], 4096, 3), w[0] + 3)
            with pytest.raises(IndexError):
                function(table, ids + 4, w)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8)))


def test_a_call_past_the_limit_is_refused_with_the_sizes(gpu):
    with pytest.raises(opyard.LimitExceeded, match=f"{80 * MIB:,}.*cuda:0.*{LIMIT:,}.*--gpu-mem"):
        gpu.ops.zeros((80 * MIB,), dtype="uint8")
    with pytest.raises(opyard.LimitExceeded, match=f"{56 * MIB:,}.*{QUOTA:,}.*cuda:0"):
        gpu.put(np.zeros(56 * MIB, np.uint8))


def test_memory_that_is_freed_can_be_used_again(gpu):
    held, x = gpu.put(np.zeros(44 * MIB, np.uint8)), np.ones((3 * MIB // 2, 2), np.float32)
    add = gpu.jit(lambda a, b: a[0] + b[0])
    with pytest.raises(opyard.LimitExceeded, match=f"{12 * MIB:,} more bytes.*{LIMIT:,}"):
        add(x, x)
    held.free()
    assert add(x, x).tolist() == [2, 2]


def test_cupy_s_temporaries_count_against_the_limit_only_while_they_live(gpu):
    hoard, x = gpu.ops["t.hoard"], X[0]
    with pytest.raises(opyard.LimitExceeded, match=f"{40 * MIB:,} more bytes.*{LIMIT:,}"):
        hoard(x, 40 * MIB, 2)
    for _ in range(3):
        assert_array_equal(hoard(x, 24 * MIB, 5), x + 5)


def test_memory_that_the_collector_finds_is_still_there_for_the_next_call(gpu):
    for _ in range(3):
        assert_array_equal(gpu.ops["t.litter"](X), X + 1)


@pytest.mark.parametrize("transport", ["stream", "http"])
def test_a_call_holds_no_memory_once_it_has_ended_in_any_way(gpu, tmp_path, transport):
    x, wrong = np.ones((MIB // 16, 8), np.float32), np.array([MIB])
    with opyard.connect(gpu.url, transport=transport) as yard:
        hoard = yard.ops["t.hoard"]
        calls = {
            opyard.InvalidCall: lambda: yard.ops.take(x, wrong, axis=0),
            IndexError: lambda: yard.using(kernel="cupy").ops.take(x, wrong, axis=0),
            opyard.LimitExceeded: lambda: hoard(x[0], 40 * MIB, 2),
            opyard.KernelFailed: lambda: hoard(x, MIB, 1),
        }
        before = used(yard)
        hoard(x[0], 8 * MIB, 3)
        for error, call in calls.items():
            with pytest.raises(error):
                call()
            eventually(lambda: used(yard) < before + MIB)
        with holding(yard, tmp_path):
            with pytest.raises(opyard.Timeout):
                yard.using(timeout=0.2).ops.negative(x)
            eventually(lambda: used(yard) < before + MIB)
        yard.put(x)[1:].to_device("cuda")
    eventually(lambda: used(gpu) < before + MIB)


def test_idle_memory_goes_back_to_the_driver(twins, logged):
    twins.put(np.zeros(5 * MIB, np.uint8)).free()
    assert logged("malloc", bytes=5 * MIB)
    eventually(lambda: logged("free", bytes=5 * MIB) and logged("unpin", bytes=5 * MIB))


def test_cupy_indexes_our_large_arrays_with_64_bits(data_dir):
    """CuPy 14.0 did not, for an array in memory that it was given."""
    script = """
import cupy
memory = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(512, 2**34, None, 0), 0)
for shape, strides in ((2**31, None), (2**31, (4,)), (1024, (2**23,)), (1024, (-2**23,))):
    assert not cupy.ndarray(shape, "float32", memory + 2**33, strides)._index_32_bits
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_scan_too_large_for_cupy_s_kernel_goes_by_rows(data_dir):
    script = """
import cupy, numpy as np
from opyard_service.devices.cuda import namespace
namespace.SCANNED_AT_ONCE = 12
for shape, axis in (((40,), 0), ((7, 5), 1), ((2, 20, 3), 1), ((4, 2, 3), 0)):
    x = np.arange(np.prod(shape)).reshape(shape)
    assert (namespace.cumsum(cupy.asarray(x), axis).get() == x.cumsum(axis)).all()
"""
    environment = os.environ | gpu_environment(data_dir)
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


def test_a_transform_keeps_its_plan_unless_the_plans_hold_much_memory(data_dir):
    script = """
import cupy, numpy as np
from opyard_service.devices.cuda import fft
x, plans = cupy.arange(101, dtype=complex), cupy.fft.config.get_plan_cache()
for fft._MOST_KEPT_BYTES, kept in ((2**22, 1), (2**22, 1), (-1, 0)):
    fft.fft(x, out=(out := cupy.zeros_like(x)))
    assert np.allclose(out.get(), np.fft.fft(x.get())) and plans.get_curr_size() == kept
"""
    environment = os.environ | gpu_environment(data_dir)
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


def test_calls_that_each_fit_wait_for_room_in_place_of_failing(gpu):
    x = np.ones((8, MIB), np.float32)
    first = gpu.jit(lambda x: x[:, :1] + 1)
    with ThreadPoolExecutor(6) as threads:
        assert [each.sum() for each in threads.map(first, [x] * 6)] == [16] * 6


def test_matrices_and_transforms_go_to_the_cards_libraries(twins, logged):
    x = np.array([[2.0, 1.0], [7.0, 4.0]])
    assert_allclose(twins.ops.solve(x, x[0]), np.linalg.solve(x, x[0]))
    assert_allclose(twins.ops.irfft(x + 1j, norm="forward"), np.fft.irfft(x + 1j, norm="forward"))
    assert [each["routine"] for each in logged("factor")] == ["getrf", "getrs"]
    assert len(logged("fft")) == 1
    with pytest.raises(np.linalg.LinAlgError, match="Singular"):
        twins.ops.solve(np.ones((2, 2)), x[0])
