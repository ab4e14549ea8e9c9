"""A loop that never ends stops when nobody wants it, and meanwhile lets other calls through."""

import contextlib
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

import opyard
from control.graphs import Uploaded, graph, region
from opyard_service.runtime.bounds import Bounds
from server.doors import array_of, bearer, open_door, refused, run, tensor
from server.slow import slow_server
from support.metrics import Scrape
from support.native import DOUBLE, c_kernel
from support.servers import ServerProcess
from support.waiting import PATIENCE, eventually

pytestmark = pytest.mark.cpu

PLACES = 3
ALWAYS = region(lambda g, x: g.equal(x, x))


def for_ever(g, x, step, condition=ALWAYS):
    return next(g.while_loop([x], condition, region(step)))


def native(g, x):
    return g.call("test.native", x)


def python(g, x):
    return g.call("test.python", x)


def nested(outer, inner):
    def step(g, x):
        return outer(g, next(g.scan([x], region(inner), 1, length=2**62)))

    return lambda g, x: for_ever(g, x, step)


def replanned(g, x):
    return native(g, g.add(x, g.sum(g.zeros([g.sum(g.remainder(x, 5))], "int64"))))


LOOPS = {
    "native": lambda g, x: for_ever(g, x, native),
    "python": lambda g, x: for_ever(g, x, python),
    "no steps": lambda g, x: for_ever(g, x, lambda g, x: x, region(lambda g, x: g.equal(1, 1))),
    "native in native": nested(native, native),
    "native in python": nested(python, native),
    "in a condition": lambda g, x: for_ever(
        g, x, native, region(lambda g, x: for_ever(g, x, native))
    ),
    "in a branch": lambda g, x: next(
        g.cond([True, x], region(lambda g, x: for_ever(g, x, native)), region(lambda g, x: x))
    ),
    "replanned": lambda g, x: for_ever(g, x, replanned),
    "inside a replanned one": lambda g, x: for_ever(
        g, x, lambda g, x: for_ever(g, replanned(g, x), native)
    ),
}
each_loop = pytest.mark.parametrize("kind", LOOPS)


@pytest.fixture(scope="module")
def served(data_dir):
    with slow_server(data_dir, allow_native_kernels=True) as slow:
        yield slow


@pytest.fixture
def slow(served):
    served.pace(0)
    yield served
    served.wait_until_idle()


def route_of(slow, loop):
    with slow.door() as door:
        return f"POST {Uploaded(door, graph(loop)).path}/run"


def turns(slow):
    return slow.engine.hardware.cpu.queue


@contextlib.contextmanager
def looping(slow, route, way="stream", **body):
    """Its caller leaves at the end of the block."""
    with slow.door(way) as door, door.abandoning(route, **{"args": [[0]], **body}):
        eventually(lambda: turns(slow).is_busy)
        yield


@each_loop
def test_it_lets_a_call_through_and_stops_once_its_caller_leaves(slow, kind):
    with slow.door() as door, looping(slow, route_of(slow, LOOPS[kind])):
        eventually(lambda: kind == "no steps" or slow.steps.value > 10)
        assert run(door, "add", 1, 2)["data"] == [3]
        steps = slow.steps.value
        eventually(lambda: turns(slow).is_busy if kind == "no steps" else slow.steps.value > steps)


@each_loop
def test_it_stops_at_its_deadline(slow, kind):
    route = route_of(slow, LOOPS[kind])
    with looping(slow, route, "json"):  # so that the deadline does not pass while it is planned
        eventually(lambda: kind == "no steps" or slow.steps.value > 10)
    with slow.door() as door, refused(504, "stopped", opyard.Timeout):
        door(route, args=[[0]], options={"timeout": 0.08})


@pytest.mark.parametrize("step", [native, python, replanned])
def test_loops_that_take_turns_keep_their_own_state(slow, step):
    def count(g, x):
        return next(g.scan([x], region(step), 1, length=30))

    def call(first):
        with slow.door() as door:
            return Uploaded(door, graph(count))([first], batch=False)[0].tolist()

    call(0)
    slow.pace(0.003)
    with ThreadPoolExecutor(PLACES) as threads:
        assert list(threads.map(call, [0, 101, 202])) == [[30], [131], [232]]


@pytest.mark.parametrize("batch", [False, True])
@pytest.mark.slow
def test_paused_loops_hold_waiting_places_and_give_them_up_to_another_token(data_dir, batch):
    bounds = Bounds(queued_calls=PLACES, running_calls=1)
    with (
        slow_server(data_dir, bounds=bounds, token="one") as slow,
        ThreadPoolExecutor(3 * PLACES) as threads,
        open_door("json", slow.url, bearer("one")) as first,
        contextlib.ExitStack() as leaving,
    ):
        slow.pace(0.05)
        route, calls = f"POST {Uploaded(first, graph(LOOPS['native'])).path}/run", []
        for _ in range(3 * PLACES):
            door = leaving.enter_context(open_door("stream", slow.url, bearer("one")))
            leaving.callback(door.socket.shutdown, socket.SHUT_RDWR)
            calls.append(threads.submit(door, route, args=[[0]], options={"batch": batch}))
            # One at a time, so that none is refused only for coming with others.
            goal = slow.steps.value + 2
            eventually(lambda goal=goal: slow.steps.value > goal or calls[-1].done())
        eventually(lambda: sum(not each.done() for each in calls) <= PLACES + 1)
        assert {each.exception().status for each in calls if each.done()} == {429}
        other = first("POST /v1/tokens", name="other", scopes=["run"])["token"]
        with open_door("json", slow.url, bearer(other)) as door:
            assert run(door, "add", 1, 2)["data"] == [3]


def test_a_loop_that_is_stopped_or_fails_writes_nothing(slow):
    def failing(g, x):
        return g.add(native(g, x), g.take(g.zeros([9], "int64"), x))

    def writing(step):
        return lambda g, w: g.assign(w, for_ever(g, g.assign(w, g.add(w, 1)), step))

    with slow.door() as door:
        w = {"id": door("POST /v1/tensors", **tensor("int64", [5]))["id"]}
        with looping(slow, route := route_of(slow, writing(native)), args=[w]):
            eventually(lambda: slow.steps.value > 10)
        with refused(504, "no effect"):
            door(route, args=[w], options={"timeout": 0.08})
        with refused(422, "out of bounds", IndexError):
            door(route_of(slow, writing(failing)), args=[w])
        assert array_of(door(f"GET /v1/tensors/{w['id']}")).tolist() == [5]


@pytest.mark.heavy
def test_verifying_a_kernel_ends_although_the_body_of_its_op_does_not(slow, monkeypatch):
    monkeypatch.setattr("opyard_service.publishing.verification.checks.TOTAL_SECONDS", 0.5)
    body = graph(lambda g, x: for_ever(g, x, lambda g, x: x, region(lambda g, x: g.equal(1, 1))))
    with slow.door() as door:
        door("PUT /v1/ops/team.endless", body=body)
        with pytest.raises(opyard.Rejected, match="own body was still running"):
            door("PUT /v1/ops/team.endless/kernels/mine", source=c_kernel(DOUBLE))


@pytest.mark.heavy
@pytest.mark.parametrize("way", ["json", "stream"])
@pytest.mark.parametrize("fuse", [True, False])
def test_a_server_that_is_stopping_cuts_it_off(data_dir, way, fuse):
    loop = graph(lambda g, x: for_ever(g, x, lambda g, x: g.add(x, 1)))
    with (
        ServerProcess(data_dir, "--drain-seconds", 0.2, "--max-running-calls", 2) as server,
        open_door(way, server.url) as door,
        contextlib.ExitStack() as loops,
    ):
        route = f"POST {Uploaded(door, loop).path}/run"
        for _ in range(3):
            loops.enter_context(door.abandoning(route, args=[[0]], options={"fuse": fuse}))
        eventually(lambda: Scrape(server.url)("queued_calls"))
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(PATIENCE) == 0
