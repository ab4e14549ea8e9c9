"""Loops, branches, and symbolic and measured lengths, on a GPU."""

import numpy as np
import pytest

import opyard
from control.checks import LENGTHS, assert_agrees, assert_gradients_agree
from control.graphs import Uploaded, graph, region, second
from server.doors import open_door, refused
from support.devices import gpu_environment
from support.gpu_servers import device_report, serving
from support.metrics import growth
from support.waiting import eventually

pytestmark = pytest.mark.cuda

X = np.random.default_rng(0).standard_normal((6, 8)).astype(np.float32)


@pytest.fixture(scope="module")
def gpu(data_dir, tmp_path_factory):
    with (
        serving(data_dir, tmp_path_factory.mktemp("plugins"), gpu_environment(data_dir)) as server,
        opyard.connect(server.url) as client,
    ):
        yield client


@pytest.fixture
def door(gpu):
    with open_door("stream", gpu.url) as opened:
        yield opened


@pytest.mark.parametrize("seed", range(4))
def test_random_loops_and_branches_agree_with_numpy(door, seed):
    assert_agrees(door, seed, LENGTHS[:4], fuse=seed % 2 == 0)


def test_their_gradients_agree_with_central_differences(door):
    assert_gradients_agree(door, 0, fuse=True)


def test_the_body_of_a_loop_is_replayed_as_a_cuda_graph(gpu):
    def step(h, row):
        return (new := np.tanh(h @ X.T @ X / 9 + row)), new

    before, state, expected = device_report(gpu)["graph_launches"], X[0], []
    last, states = gpu.jit(lambda x: opyard.scan(step, x[0], x))(gpu.put(X))
    for row in X:
        expected.append(state := step(state, row)[0])
    np.testing.assert_allclose(states, expected, atol=1e-5)
    assert (last.device, states.device) == ("cuda:0", "cuda:0")
    assert device_report(gpu)["graph_launches"] >= before + len(X) - 1


def test_a_loop_has_steps_that_run_on_the_cpu_or_read_its_memory(gpu):
    def function(x):
        def step(x, shift):
            middle = gpu.ops["t.median"](x)
            return gpu.ops["t.roll"](x, shift) + middle, middle

        return opyard.scan(step, x, np.arange(3))

    expected, medians = X[0], []
    for shift in range(3):
        medians.append(np.median(expected))
        expected = np.roll(expected, shift) + medians[-1]
    for found, wanted in zip(gpu.jit(function)(X[0]), (expected, medians), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-6)


def test_new_lengths_and_lengths_from_data_are_not_planned_for(gpu, door):
    def function(g, x):
        positives = g.take(x, next(g.nonzero(g.greater(x, 0))), axis=0)
        return [g.exp(positives), g.multiply(x, g.length(positives))]

    def check(length):
        x = X.ravel()[:length]
        powers, multiples = run(x)
        np.testing.assert_allclose(powers, np.exp(x[x > 0]), rtol=1e-6)
        np.testing.assert_array_equal(multiples, x * int((x > 0).sum()))

    run = Uploaded(door, graph(function))
    for length in (0, 1, 20, 21):
        check(length)
    grown = growth(gpu.url)
    for length in range(22, 30):
        check(length)
    assert grown("plannings_total") == 0


def test_an_index_that_a_later_step_takes_out_of_bounds_is_reported(door):
    body = region(lambda g, i, x: [g.add(i, 1), g.take(x, i)])
    run = Uploaded(door, graph(lambda g, x: second(g.scan([0, x], body, 1, length=9))))
    assert run(X.ravel())[0].tolist() == X.ravel()[:9].tolist()
    with refused(422, "out of bounds for an axis of length 8", IndexError):
        run(X[0])


def test_an_endless_loop_lets_a_call_through_and_stops_once_nobody_wants_it(gpu, door):
    always, step = region(lambda g, x: g.equal(x, x)), region(lambda g, x: g.add(x, 1))
    endless = Uploaded(door, graph(lambda g, x: next(g.while_loop([x], always, step))))
    grown = growth(gpu.url)
    with door.abandoning(f"POST {endless.path}/run", args=[[0]]):
        eventually(lambda: grown("kernel_runs_total") > 10)
        assert gpu.ops.add(X, 1).tolist() == (X + 1).tolist()
    eventually(lambda: growth(gpu.url)("kernel_runs_total") == 0)
    with refused(504, "stopped", opyard.Timeout):
        endless([0], timeout=0.2)
