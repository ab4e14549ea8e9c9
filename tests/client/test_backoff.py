"""What a client does when its server is busy, or when its user gives up."""

import contextlib
import email.utils
import json
import signal
import threading
import time

import numpy as np
import pytest

import opyard
from client.proxies import answer
from opyard._client.connection import Connection
from opyard._core.errors import to_problem
from opyard._core.wire import frames
from support.waiting import eventually

X = np.arange(6.0)
BUSY = {429: opyard.LimitExceeded("Busy.", status=429), 503: opyard.Unavailable("Busy.")}


@pytest.fixture
def pauses(monkeypatch):
    """Each pause that a client would make, in place of making it."""
    asked = []
    monkeypatch.setattr(Connection, "_sleep", lambda _, seconds: asked.append(seconds))
    return asked


def refusal(status, transport="http", headers=""):
    problem = {**to_problem(BUSY[status]), "request_id": "r-1"}
    if transport == "stream":
        return b"".join(frames.encode({"error": problem})[0])
    return answer(status, json.dumps(problem).encode(), "application/problem+json", headers)


def refuse(proxy, marker, *replies):
    """Answer the next requests that hold `marker`. Gives the replies that are yet to be used."""
    left = list(replies)
    proxy.intercept = lambda data: left.pop(0) if left and marker in data else None
    return left


@pytest.mark.parametrize("status", BUSY)
def test_a_refused_call_is_sent_again_after_ever_longer_pauses(proxy, pauses, transport, status):
    with opyard.connect(proxy.url, transport=transport) as yard:
        refuse(proxy, b"/negative/run", *[refusal(status, transport)] * 9)
        assert yard.ops.negative(X).tolist() == (-X).tolist()
    assert len(set(pauses)) == 9
    assert pauses[:6] == sorted(pauses[:6])
    assert pauses[0] < 0.1 < 1 <= pauses[-1] <= 2


def test_retry_after_is_honoured_as_seconds_and_as_a_date(proxy, pauses):
    waits = ["3", email.utils.formatdate(time.time() + 500, usegmt=True), "soon", "-1"]
    refuse(proxy, b"/v1/server", *(answer(503, headers=f"Retry-After: {x}\r\n") for x in waits))
    opyard.connect(proxy.url, retry_seconds=1000).close()
    assert 3 <= pauses[0] <= 6
    assert 400 < pauses[1] < 1000
    assert [pause < 1 for pause in pauses[2:]] == [True, True]


@pytest.mark.parametrize("options", [{"timeout": 5}, {"retry_seconds": 5}])
def test_a_wait_that_there_is_no_time_for_is_not_begun(proxy, pauses, options):
    with opyard.connect(proxy.url, transport="http", **options) as yard:
        refuse(proxy, b"/run", refusal(429, headers="Retry-After: 6\r\n"))
        with pytest.raises(opyard.LimitExceeded, match="Busy") as raised:
            yard.ops.negative(X)
    assert (raised.value.retry_after, raised.value.request_id, pauses) == (6, "r-1", [])


def test_a_server_that_stays_busy_is_given_up_on(proxy, transport):
    with opyard.connect(proxy.url, transport=transport, retry_seconds=0.05) as yard:
        left = refuse(proxy, b"/run", *[refusal(503, transport)] * 5)
        with pytest.raises(opyard.Unavailable, match="Busy") as raised:
            yard.ops.negative(X)
    assert 2 <= len(left) < 4
    assert (raised.value.status, raised.value.request_id) == (503, "r-1")


def test_other_errors_are_final(proxy, pauses):
    with opyard.connect(proxy.url, transport="http") as yard:
        refuse(proxy, b"/run", answer(502, headers="Retry-After: 1\r\n"))
        with pytest.raises(opyard.Unavailable, match="502"):
            yard.ops.negative(X)
    assert not pauses


@pytest.mark.parametrize("asked", ["auto", "stream"])
def test_a_refused_upgrade_is_tried_again(proxy, pauses, asked):
    refuse(proxy, b"/v1/stream", refusal(503), refusal(429))
    with opyard.connect(proxy.url, transport=asked) as yard:
        assert (yard.transport, len(pauses)) == ("stream", 2)
        yard._connection._transport.close()
        refuse(proxy, b"/v1/stream", refusal(503))
        assert (yard.ops.add(1, 2), len(pauses)) == (3, 3)


def test_a_write_that_ran_before_a_proxy_refused_it_is_made_once(proxy, pauses, transport):
    def refuse_once(_):
        proxy.edit_reply = lambda data: data
        return refusal(503, transport)

    def count(total):
        total += 1

    with opyard.connect(proxy.url, transport=transport) as yard:
        total, step = yard.put(np.zeros(2)), yard.using(fuse=False).jit(count)
        step(total)
        proxy.edit_reply = refuse_once
        step(total)
        assert (total.tolist(), len(pauses)) == ([2, 2], 1)


def test_frees_outlast_a_refused_renewal(proxy, rest):
    with opyard.connect(proxy.url) as yard:
        left = refuse(proxy, b"/v1/leases/", refusal(503, "stream"))
        path = f"/v1/tensors/{yard.put(X).id}"
        eventually(lambda: rest.get(path).status_code == 404)
        assert not left


@contextlib.contextmanager
def interrupted(once):
    """The block must end in the Ctrl-C that comes when `once` has returned."""

    def interrupt():
        once()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        threading.Thread(target=interrupt).start()
        yield


def test_ctrl_c_drops_a_queued_call_and_leaves_the_client_usable(gated, transport):
    with opyard.connect(gated.url, transport=transport) as yard:
        with gated.busy("stream"):
            with interrupted(lambda: gated.wait_for(1)):
                yard.ops["test.gate"](np.array([1]))
            gated.wait_for(0)
        assert yard.ops["test.gate"](np.array([2])).tolist() == [2]
    assert gated.ran == [0, 2]


@pytest.mark.heavy
def test_ctrl_c_stops_a_running_plan_before_its_write(gated, transport, monkeypatch):
    steps = 300

    def slow_count(total):
        for _ in range(steps):
            total[...] = yard.ops["test.gate"](total)
        total += 1

    monkeypatch.setattr(gated.open, "wait", lambda _: time.sleep(0.1) or True)
    gated.ran.clear()
    with opyard.connect(gated.url, transport=transport) as yard:
        total = yard.put(np.array([5]))
        with interrupted(lambda: eventually(lambda: gated.ran)):
            yard.using(fuse=False).jit(slow_count)(total)
        total += 2  # which waits for the first writer to end
        assert total.tolist() == [7]
    assert len(gated.ran) < steps


@pytest.mark.heavy
@pytest.mark.parametrize("direction", ["edit_request", "edit_reply"])
def test_ctrl_c_in_the_middle_of_a_message_leaves_the_client_usable(proxy, transport, direction):
    def hold(data):
        if large[:8].tobytes() in data:
            arrived.set()
            released.wait(30)
        return data

    large, arrived, released = np.full(2**22, 7.0), threading.Event(), threading.Event()
    with opyard.connect(proxy.url, transport=transport) as yard:
        setattr(proxy, direction, hold)
        with interrupted(lambda: arrived.wait(30)):
            yard.ops.positive(large)
        released.set()
        assert yard.ops.negative(X).tolist() == (-X).tolist()


def test_a_call_that_outlasts_its_client_keeps_no_connection(proxy):
    with opyard.connect(proxy.url, transport="stream") as yard:
        negative = yard.ops.negative
        proxy.intercept = lambda data: yard.close() if b"/negative/run" in data else None
        assert negative(1) == -1
        assert not yard._connection._transport._idle
