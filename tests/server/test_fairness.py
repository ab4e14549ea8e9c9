"""Whose call is next on a busy device, and whose gives way in a full queue."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import opyard
from opyard_service.runtime.bounds import Bounds
from server.doors import array_of, graph_of, open_door, ref, refused, run
from server.slow import slow_server
from support.waiting import eventually

pytestmark = pytest.mark.heavy

PLACES = 5


@pytest.fixture(scope="module")
def slow(data_dir):
    bounds = Bounds(queued_calls=PLACES, running_calls=1)
    with slow_server(data_dir, no_auth=True, bounds=bounds) as slow:
        yield slow


def in_line(slow, calls):
    """Each is in the queue before the next is made."""
    futures = []
    for call in calls:
        waiting = slow.engine.hardware.cpu.queue.waiting
        futures.append(call())
        slow.wait_for(waiting + 1)
    return futures


def test_a_client_passes_the_backlog_of_another_which_keeps_its_order(slow, way):
    with slow.busy(way, lease="hog") as later:
        in_line(slow, [lambda n=n: later(n, lease="hog") for n in (1, 2, 3)])
        in_line(slow, [lambda: later(9, lease="other")])
    assert slow.ran == [0, 9, 1, 2, 3]


def test_many_clients_give_a_token_no_larger_share(slow, way):
    def as_ann():
        with open_door(way, slow.url, headers) as door:
            run(door, "test.gate", [9])

    headers = slow.token(f"ann-{way}")
    with ThreadPoolExecutor(1) as ann, slow.busy(way) as later:
        in_line(slow, [lambda n=n: later(n, lease=f"client{n}") for n in (1, 2, 3)])
        in_line(slow, [lambda: ann.submit(as_ann)])
    assert slow.ran[:2] == [0, 9]


def test_among_strangers_a_short_call_passes_the_long_ones(slow, way):
    """A plan that has never run, as that for a float here, is taken for a short one."""
    with slow.busy(way) as later:
        in_line(slow, [lambda n=n: later(n) for n in (1, 2, 3)])
        in_line(slow, [lambda: later(9.0, options={"fuse": way == "json"})])
    assert slow.ran == [0, 9, 1, 2, 3]


def test_a_flood_of_short_calls_does_not_shut_out_a_long_one(slow):
    long, done = slow.chain("python", 20), threading.Event()

    def flood():
        with slow.door("stream") as door:
            while not done.is_set():
                run(door, "test.python", [0])

    slow.pace(0.005)
    with ThreadPoolExecutor(3) as threads, slow.door("stream") as door:
        door(long, args=[[0]])  # so that it is known to be long
        floods = [threads.submit(flood) for _ in range(3)]
        try:
            eventually(lambda: slow.steps.value > 30)
            assert array_of(door(long, args=[[0]])["outputs"][0]).item() == 20
        finally:
            done.set()
    assert [each.result() for each in floods] == [None] * 3


def test_in_a_full_queue_the_greediest_client_gives_way(slow, way):
    numbers = range(1, PLACES + 1)
    with slow.busy(way, lease="hog") as later:
        *kept, newest = in_line(slow, [lambda n=n: later(n, lease="hog") for n in numbers])
        with refused(429, "--max-queued-calls", opyard.LimitExceeded):
            slow.call(way, 8, lease="hog")
        other = later(9, lease="other")
        with refused(429, "gave its place", opyard.LimitExceeded):
            newest.result()
    assert [array_of(each.result()).item() for each in (*kept, other)] == [*numbers[:-1], 9]
    assert sorted(slow.ran) == [0, *numbers[:-1], 9]


def test_writers_that_wait_for_one_another_count_in_the_queue(slow):
    def double():
        with slow.door() as door:
            door(route, args=[{"id": w.id}])

    nodes = graph_of("test.gate", ref("x"))
    nodes.append({"name": "twice", "op": "add", "args": [ref("x"), ref("call")]})
    nodes.append({"name": "write", "op": "assign", "args": [ref("x"), ref("twice")]})
    with slow.client() as yard, slow.door() as door, ThreadPoolExecutor(PLACES) as threads:
        w, route = (
            yard.put([1]),
            f"POST /v1/graphs/{door('POST /v1/graphs', nodes=nodes)['id']}/run",
        )
        with slow.busy("json"):
            writers = in_line(slow, [lambda: threads.submit(double)] * PLACES)
            with refused(429, "already wait", opyard.LimitExceeded):
                double()
        assert not any(each.exception() for each in writers)
        assert w.tolist() == [2**PLACES]
