"""A plan that nobody wants any more stops between its steps."""

import signal
import subprocess
import sys

import pytest

import opyard
from server.doors import refused
from server.slow import slow_server
from support.waiting import eventually

pytestmark = pytest.mark.heavy

LENGTH, PACE = 200, 0.1
"""A plan that ran to its end would take 20 s."""
INTERRUPTED = f"""
import functools, signal, sys, numpy, opyard
signal.signal(signal.SIGINT, signal.default_int_handler)
yard = opyard.connect(sys.argv[1], transport=sys.argv[2])
step = yard.ops["test.native"]
steps = yard.jit(lambda x: functools.reduce(lambda x, _: step(x), range({LENGTH}), x))
try:
    steps(numpy.zeros(1, "int64"))
except KeyboardInterrupt:
    print(yard.ops.add(1, 2), flush=True)
    sys.stdin.read()
"""


@pytest.fixture(scope="module")
def slow(data_dir):
    with slow_server(data_dir) as slow:
        yield slow


@pytest.fixture(scope="module", params=["python", "native"])
def route(slow, request):
    return slow.chain(request.param, LENGTH)


def repeated(yard, kind, length):
    def function(x):
        for _ in [None] * length:  # which is written out
            x = yard.ops[f"test.{kind}"](x)
        return x

    return function


def assert_stopped_midway(slow):
    slow.wait_until_idle()
    assert 0 < slow.steps.value < LENGTH


def test_a_deadline_stops_it(slow, route):
    slow.pace(PACE)
    with slow.door() as door, refused(504, "stopped", opyard.Timeout):
        door(route, args=[[0]], options={"timeout": 0.5})
    slow.wait_until_idle()
    assert slow.steps.value <= 0.5 / PACE + 1


def test_a_disconnect_stops_it(slow, route, way):
    slow.pace(PACE)
    with slow.door(way) as door, door.abandoning(route, args=[[0]]):
        eventually(lambda: slow.steps.value)
    assert_stopped_midway(slow)


@pytest.mark.parametrize("transport", ["stream", "http"])
def test_ctrl_c_stops_it_and_the_client_goes_on(slow, transport):
    slow.pace(PACE)
    command = [sys.executable, "-c", INTERRUPTED, slow.url, transport]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as client:
        eventually(lambda: slow.steps.value)
        client.send_signal(signal.SIGINT)
        assert client.stdout.readline() == b"3\n"
        assert_stopped_midway(slow)


def test_a_stopped_call_writes_nothing(slow):
    with slow.client() as yard:
        w, steps = yard.put([0]), repeated(yard, "native", LENGTH)
        slow.pace(0)
        update = yard.using(timeout=2).jit(lambda w: w.__iadd__(steps(w)))
        yard.jit(lambda w: w.__iadd__(steps(w)))(w)
        slow.pace(PACE)
        with pytest.raises(opyard.Timeout):
            update(w)
        slow.wait_until_idle()
        assert (w.tolist(), slow.steps.value < LENGTH) == ([LENGTH], True)


def test_a_run_behind_its_reply_stops_once_its_result_is_freed(slow):
    with slow.client() as yard:
        slow.pace(PACE)
        y = yard.jit(repeated(yard, "native", LENGTH))(yard.put([0]))
        eventually(lambda: slow.steps.value >= 3)
        y.free()
        assert_stopped_midway(slow)


def test_a_plan_that_pauses_to_look_runs_each_step_once(slow):
    with slow.client() as yard:
        function, x = yard.jit(repeated(yard, "native", 8)), yard.put([5])
        slow.pace(0.02)
        assert function(x).tolist() == [13]  # behind its reply
        with yard.profile() as steps:
            assert function(x).tolist() == [13]
    assert slow.steps.value == 16
    assert [step.seconds >= 0.02 for step in steps] == [True] * 8
