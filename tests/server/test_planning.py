"""Calls that need the same new plan share one planning, which lasts while any of them waits."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

import opyard
from opyard_service.api.routes import calls as calls_route
from opyard_service.devices.queue import call_context
from opyard_service.devices.queue.call_context import CallContext
from opyard_service.registry.declarations import Library, planner
from opyard_service.registry.launch import Launch
from opyard_service.runtime.bounds import Bounds
from server.doors import array_of, open_door, ref, refused
from support.metrics import Scrape, growth
from support.servers import server_thread
from support.waiting import PATIENCE, eventually

_numbers = itertools.count(1)


class Held:
    """A server with two ops that copy their input, and wait for `open` while they are planned:
    `test.held` in its shape rule, which refuses a negative `number`, and `test.held_kernel` once
    its kernel has been chosen."""

    def __init__(self):
        self.open, self.seen, self.library = threading.Event(), [], Library()
        self.open.set()

        @self.library.op("test.held")
        def held(x: opyard.Spec, *, number: int = 0) -> opyard.Spec:
            self._wait(number)
            if number < 0:
                raise ValueError("The number is negative.")
            return opyard.Spec.of(x)

        @held.reference
        def copy(xp, x, *, out, number):
            out[...] = x

        @self.library.op("test.held_kernel")
        def held_kernel(x: opyard.Spec, *, number: int = 0) -> opyard.Spec:
            return opyard.Spec.of(x)

        @planner(self.library, "test.held_kernel", device="cpu")
        def build(site):
            self._wait(site.node.call.attrs["number"])
            return Launch(lambda x, out: np.copyto(out, x))

    def _wait(self, number):
        self.thread = threading.current_thread()
        self.seen.append(number)
        assert self.open.wait(PATIENCE)

    @contextlib.contextmanager
    def planning(self):
        """Plannings stop at the op until the block ends. Gives threads to call from."""
        self.seen.clear()
        self.open.clear()
        with ThreadPoolExecutor(16) as threads:
            try:
                yield threads
            finally:
                self.open.set()

    def wait_for(self, callers):
        eventually(lambda: self.seen and Scrape(self.url)("compiling_calls") == callers)

    def upload(self, *ops, prefix="n", sign=1):
        """The route of a chain of ops, which no other test has planned."""
        nodes = [{"name": f"{prefix}0", "op": "input"}]
        for at, op in enumerate(ops):
            node = {"name": f"{prefix}{at + 1}", "op": op, "args": [ref(f"{prefix}{at}")]}
            kwargs = {"number": sign * next(_numbers)} if op.startswith("test.held") else {}
            nodes.append({**node, "kwargs": kwargs})
        nodes.append({"name": "result", "op": "output", "args": [ref(nodes[-1]["name"])]})
        return self.post(nodes), nodes

    def post(self, nodes):
        with open_door("json", self.url) as door:
            return f"POST /v1/graphs/{door('POST /v1/graphs', nodes=nodes)['id']}/run"

    def call(self, way, route, number, **options):
        with open_door(way, self.url) as door:
            return array_of(door(route, args=[[number]], options=options)["outputs"][0]).item()


@pytest.fixture(scope="module")
def held(data_dir):
    held, bounds = Held(), Bounds(running_calls=1)
    with server_thread(data_dir, held.library, bounds=bounds) as (held.url, held.engine):
        yield held


@pytest.fixture(scope="module")
def client(held):
    with opyard.connect(held.url) as client:
        yield client


def test_callers_that_miss_together_share_one_planning(held, way):
    (route, _), grown = held.upload("test.held", "negative"), growth(held.url)
    with held.planning() as threads:
        calls = [threads.submit(held.call, way, route, number) for number in range(16)]
        held.wait_for(16)
    assert [each.result() for each in calls] == [-number for number in range(16)]
    assert (grown("plannings_total"), grown("plannings_total", outcome="made")) == (1, 1)


def test_an_error_reaches_each_caller_as_its_own(held):
    (route, _), grown = held.upload("negative", "test.held", sign=-1), growth(held.url)

    def fail(_):
        return httpx.post(held.url + route.split()[1], json={"args": [[1]]}, trust_env=False).json()

    with held.planning() as threads:
        calls = threads.map(fail, range(4))
        held.wait_for(4)
    problems = list(calls)
    assert grown("plannings_total", outcome="failed") == 1
    assert len({each.pop("request_id") for each in problems}) == 4
    assert problems == [problems[0]] * 4
    assert (problems[0]["node"], problems[0]["detail"].count("Node 'n2'")) == ("n2", 1)
    assert (problems[0]["kind"], "is negative" in problems[0]["detail"]) == ("value", True)


def test_an_error_names_the_nodes_of_each_callers_graph(held, way):
    route, nodes = held.upload("test.held", prefix="ours", sign=-1)
    renamed = [
        {"name": "x", "op": "input"},
        {**nodes[1], "name": "theirs", "args": [ref("x")]},
        {**nodes[2], "args": [ref("theirs")]},
    ]
    with held.planning() as threads:
        ours = threads.submit(held.call, way, route, 1)
        held.wait_for(1)
        assert held.post(renamed) == route
        theirs = threads.submit(held.call, way, route, 1)
        held.wait_for(2)
    assert [each.exception().context["node"] for each in (ours, theirs)] == ["ours1", "theirs"]


@pytest.mark.parametrize("how", ["leaves", "times out"])
def test_the_caller_that_began_a_planning_may_go_while_another_waits(held, way, how):
    (route, _), grown = held.upload("test.held", "negative"), growth(held.url)
    with held.planning() as threads, open_door(way, held.url) as door:
        if how == "leaves":
            with door.abandoning(route, args=[[1]]):
                held.wait_for(1)
                patient = threads.submit(held.call, way, route, 2)
                held.wait_for(2)
        else:
            with refused(504, "timeout passed", opyard.Timeout):
                held.call(way, route, 1, timeout=0.3)
            patient = threads.submit(held.call, way, route, 2)
        held.wait_for(1)
    assert patient.result() == -2
    assert (grown("plannings_total"), grown("plannings_total", outcome="made")) == (1, 1)


@pytest.mark.parametrize("op", ["test.held", "test.held_kernel"])
@pytest.mark.slow
def test_a_planning_stops_once_all_its_callers_have_gone(held, way, op):
    (route, _), grown = held.upload(*[op] * 20), growth(held.url)
    with held.planning() as threads, open_door(way, held.url) as door:
        with door.abandoning(route, args=[[1]]):
            held.wait_for(1)
            late = threads.submit(held.call, way, route, 1, timeout=0.1)
            assert isinstance(late.exception(), opyard.Timeout)
        held.wait_for(0)
    eventually(lambda: grown("plannings_total"))
    assert (grown("plannings_total", outcome="abandoned"), len(set(held.seen))) == (1, 1)
    assert held.call(way, route, 7) == 7


@pytest.mark.parametrize("action", ["infer", "explain"])
def test_a_question_stops_once_its_caller_has_gone(held, action, monkeypatch):
    monkeypatch.setattr(calls_route, "SLICE_SECONDS", -1)
    monkeypatch.setattr(call_context, "SLICE_SECONDS", -1)
    route = held.upload(*["test.held"] * 20)[0].removesuffix("run") + action
    with open_door("stream", held.url) as door, held.planning(), door.abandoning(route, args=[[1]]):
        eventually(lambda: held.seen)
    eventually(lambda: not held.thread.is_alive())  # which is the connection's own
    assert len(set(held.seen)) == 1


@pytest.mark.parametrize("is_read_first", [True, False])
def test_a_write_during_a_planning_is_seen_by_the_next_call(held, client, is_read_first):
    op = f"test.racing{next(_numbers)}"
    client.register_op(op, lambda x: x + 1)
    route, _ = held.upload(*([op, "test.held"] if is_read_first else ["test.held", op]))
    grown = growth(held.url)
    with held.planning() as threads:
        before = threads.submit(held.call, "stream", route, 0)
        held.wait_for(1)
        client.register_op(op, lambda x: x + 2, replace=True)
        after = threads.submit(held.call, "stream", route, 0)
        held.wait_for(2)
    assert (before.result(), after.result()) == (1 if is_read_first else 2, 2)
    assert held.call("stream", route, 0) == 2
    assert grown("plannings_total") == (2 if is_read_first else 1)


def test_an_unrelated_write_during_a_planning_loses_nothing(held, client):
    (route, _), grown = held.upload("test.held", "negative"), growth(held.url)
    with held.planning() as threads:
        call = threads.submit(held.call, "stream", route, 3)
        held.wait_for(1)
        client.register_op("test.unrelated", lambda x: x + 1)
    assert (call.result(), held.call("stream", route, 4)) == (-3, -4)
    assert grown("plannings_total") == 1


def test_a_call_after_a_write_does_not_merge_with_those_from_before_it(held, client):
    client.register_op("test.queued", lambda x: x + 1)
    route, _ = held.upload("test.queued")
    queue = held.engine.hardware.cpu.queue
    with ThreadPoolExecutor(4) as threads, queue.turn(CallContext()):
        calls = [threads.submit(held.call, "stream", route, 0) for _ in range(2)]
        eventually(lambda: queue.waiting == 2)
        client.register_op("test.queued", lambda x: x + 2, replace=True)
        calls += [threads.submit(held.call, "stream", route, 0) for _ in range(2)]
        eventually(lambda: queue.waiting == 4)
    assert [each.result() for each in calls] == [1, 1, 2, 2]
