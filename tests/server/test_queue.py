"""What happens around a kernel that takes long. The test decides when it ends."""

import contextlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

import opyard
from opyard_service.compiler.pipeline import Target
from opyard_service.devices.queue import device_queue as queue
from opyard_service.runtime.bounds import Bounds
from opyard_service.runtime.residents import Owner
from opyard_service.runtime.work import op_work
from server.doors import array_of, open_door, refused, run, tensor
from server.gate import Gated
from support.servers import server_thread
from support.waiting import PATIENCE

GATE = "POST /v1/ops/test.gate/run"


@pytest.fixture(scope="module")
def gated(data_dir):
    gated = Gated()
    with server_thread(data_dir, gated.library) as (gated.url, gated.engine):
        yield gated


def test_health_and_queries_answer_during_a_long_kernel(gated, way):
    with gated.busy(way), open_door("json", gated.url) as door:
        assert door("GET /healthz") == {"status": "ok"}
        assert door("POST /v1/ops/add/infer", args=[1, 2])["outputs"]
        assert door("GET /v1/ops/add")["name"] == "add"
        assert not gated.first.done()


def test_queued_calls_each_get_their_own_result(gated, way):
    with gated.busy(way) as later:
        calls = [later(number) for number in (1, 2, 3)]
        gated.wait_for(3)
        assert gated.ran == [0]
    assert [array_of(each.result()).item() for each in calls] == [1, 2, 3]


def test_a_caller_that_leaves_while_queued_is_dropped(gated, way):
    with gated.busy(way), open_door(way, gated.url) as door:
        with door.abandoning(GATE, args=[[1]]):
            gated.wait_for(1)
        gated.wait_for(0)
    gated.call(way, 2)
    assert gated.ran == [0, 2]


def test_a_call_whose_timeout_passes_in_the_queue_never_runs(gated, way):
    with gated.busy(way), refused(504, "timeout passed", opyard.Timeout):
        gated.call(way, 1, options={"timeout": 0.05})
    gated.call(way, 2, options={"timeout": PATIENCE})
    assert gated.ran == [0, 2]


def test_a_full_queue_says_to_come_back(gated, way, monkeypatch):
    monkeypatch.setattr(gated.engine.hardware.cpu.queue.admission, "capacity", 2)
    with gated.busy(way) as later, open_door("json", gated.url) as door:
        later(1), later(2)
        gated.wait_for(2)
        with refused(429, "already wait", opyard.LimitExceeded):
            gated.call(way, 3)
        response = door.client.post(GATE.split()[1], json={"args": [[3]]})
        assert (response.status_code, response.headers["Retry-After"]) == (429, "1")
    gated.call(way, 4)
    assert sorted(gated.ran) == [0, 1, 2, 4]


def test_calls_that_wait_to_merge_count_in_the_queue(gated, way, monkeypatch):
    def negated(number):
        with open_door(way, gated.url) as door:
            return array_of(run(door, "negative", [number])).item()

    monkeypatch.setattr(gated.engine.hardware.cpu.queue.admission, "capacity", 2)
    with ThreadPoolExecutor(2) as pool, gated.busy(way):
        results = pool.map(negated, [1, 2])
        gated.wait_for(2)
        with refused(429, "already wait", opyard.LimitExceeded):
            negated(3)
    assert list(results) == [-1, -2]
    gated.wait_for(0)


def test_a_repeat_of_a_running_call_waits_for_its_answer(gated, way):
    once = {"options": {"keep": True}, "lease": way, "request_id": 1}
    with gated.busy(way, **once) as later:
        repeat = later(0, **once)
    assert repeat.result() == gated.first.result()
    assert gated.ran == [0]


class Relay:
    """Passes connections on to a server. It can close one in place of its next request or reply."""

    def __init__(self, url):
        self._server = ("127.0.0.1", int(url.rpartition(":")[2]))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.cut_next = None
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError), self._listener:
            while True:
                near, far = self._listener.accept()[0], socket.create_connection(self._server)
                for ends in ((near, far, "request"), (far, near, "reply")):
                    threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source, target, carrying):
        with source, contextlib.suppress(OSError):
            while data := source.recv(2**16):
                if self.cut_next == carrying:
                    self.cut_next = None
                    source.shutdown(socket.SHUT_RDWR)
                    break
                target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("transport", ["stream", "http"])
@pytest.mark.parametrize("lost", ["request", "reply"])
def test_a_call_just_as_its_connection_closes_succeeds_once(gated, transport, lost):
    gated.open.set()
    with (
        contextlib.closing(Relay(gated.url)) as relay,
        opyard.connect(relay.url, transport=transport) as yard,
    ):
        x = yard.put([7])
        gated.ran.clear()
        relay.cut_next = lost
        y = yard.ops["test.gate"](x)
        assert (relay.cut_next, gated.ran, y.numpy().tolist()) == (None, [7], [7])


def test_a_caller_that_times_out_leaves_no_array_behind(gated):
    gated.ran.clear()
    gated.open.clear()
    with opyard.connect(gated.url) as yard:
        x = yard.put(0)
        before = len(gated.engine.residents.listing(None))
        with pytest.raises(opyard.Timeout):
            yard.using(timeout=0.5).ops["test.gate"](x)
        gated.open.set()
        yard.ops.add(1, 2)  # waits its turn behind the abandoned call
        assert len(gated.engine.residents.listing(None)) == before


def test_a_plan_that_takes_much_of_the_cache_keeps_its_merged_plans(gated, monkeypatch):
    def batch_sizes():
        with ThreadPoolExecutor(4) as threads, gated.busy("json"):
            replies = threads.map(negative, range(4))
            gated.wait_for(4)
        return [step["batch_size"] for reply in replies for step in reply["steps"]]

    def negative(number):
        with open_door("json", gated.url) as door:
            args = [tensor("int8", [number])]
            return door("POST /v1/ops/negative/run", args=args, options={"profile": True})

    plans = gated.engine.planner.plans.kept
    put, half, loads = plans.put, gated.engine.bounds.cached_steps // 2, []
    monkeypatch.setattr(plans, "put", lambda *entry, weight: put(*entry, weight=half))
    assert batch_sizes() == [4] * 4
    monkeypatch.setattr(gated.engine.hardware.cpu, "load", lambda plan, _: loads.append(plan))
    assert (batch_sizes(), loads) == ([4] * 4, [])


def test_a_call_does_not_end_while_the_head_of_its_line_looks_at_its_connection(gated):
    engine, is_looked_at, had_ended = gated.engine, threading.Event(), []

    def negative(has_left):
        schema, inputs = (
            engine.registry.snapshot.op("negative").schema,
            engine.inputs(Owner("", "")),
        )
        work = op_work(schema, [tensor("int16", [1])], {}, inputs)
        return engine.run(work, Target(), queue.CallContext(None, has_left))[0][0].tolist()

    def leaves_when_looked_at():
        if threading.current_thread().name.startswith("head"):
            is_looked_at.set()
            had_ended.extend(wait([leaver], timeout=2 * queue.LOOK_SECONDS).done)
        return is_looked_at.is_set()

    with ThreadPoolExecutor(1, "head") as first, ThreadPoolExecutor(1) as second:
        with gated.busy("json"):
            head = first.submit(negative, lambda: False)
            gated.wait_for(1)
            leaver = second.submit(negative, leaves_when_looked_at)
            gated.wait_for(2)
        assert head.result() == [-1]
    assert isinstance(leaver.exception(), opyard.Unavailable)
    assert not had_ended


def test_by_default_a_burst_that_fits_the_queue_may_also_wait_for_its_plan():
    assert Bounds.compiling_calls >= Bounds.queued_calls
