"""A client carries on when its server is killed and started again."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest

import opyard
from support.servers import ServerProcess
from support.traces import Traces

X = np.arange(6.0)
TABLE = np.linspace(0, 1, 6)


def holdings(url, transport):
    yard = opyard.connect(url, transport=transport).using(fuse=False)
    array, traces = yard.put(X), Traces()
    held = SimpleNamespace(
        yard=yard,
        array=array,
        traces=traces,
        plain=yard.jit(lambda x: traces.note() or x * 2),
        with_snapshot=yard.jit(lambda x: x + TABLE),
        with_same_snapshot=yard.jit(lambda x: x - TABLE),
        with_array=yard.jit(lambda x: x + array + TABLE),
    )
    for function in (held.plain, held.with_snapshot, held.with_same_snapshot, held.with_array):
        function(X)
    array += 0
    return held


@pytest.fixture(scope="module")
def survivors(data_dir):
    """On each transport, a client that slept through the restart and one that called during it."""
    with ServerProcess(data_dir) as server:
        clients = {
            (transport, called): holdings(server.url, transport)
            for transport in ("stream", "http")
            for called in (False, True)
        }
        server.stop()
        for transport in ("stream", "http"):
            clients[transport, True].array += 0  # which is queued, and lost with its array
            with pytest.raises(opyard.Unavailable, match=server.url):
                clients[transport, True].with_snapshot(X)
        server.start()
        yield clients
        for held in clients.values():
            held.yard.close()


@pytest.fixture(
    params=[("stream", False), ("stream", True), ("http", False), ("http", True)], ids=str
)
def held(survivors, request):
    yield survivors[request.param]
    assert survivors[request.param].yard.transport == request.param[0]


def test_the_client_reconnects_by_itself(held):
    assert held.yard.ops.add(X, 1).tolist() == (X + 1).tolist()
    assert held.yard.has_kernel("add")
    assert (held.yard.put(X) * 2).tolist() == (X * 2).tolist()


def test_a_graph_is_sent_again_without_a_new_trace(held):
    assert held.plain.explain(X).steps
    assert held.plain(X).tolist() == (X * 2).tolist()
    assert len(held.traces) == 1


def test_snapshots_are_sent_again(held):
    assert held.with_snapshot(X).tolist() == (X + TABLE).tolist()
    assert held.with_same_snapshot(X).tolist() == (X - TABLE).tolist()
    before = held.yard.traffic.round_trips
    held.with_snapshot(X)
    assert held.yard.traffic.round_trips == before + 1


def test_a_lost_array_says_so(held):
    for use in (held.array.numpy, lambda: held.plain(X) + held.array, lambda: held.with_array(X)):
        with pytest.raises(opyard.ArrayLost, match="restarted"):
            use()


@pytest.mark.slow
def test_a_repeat_takes_no_channel_that_another_thread_has_just_put_back(data_dir, monkeypatch):
    with ServerProcess(data_dir) as server, opyard.connect(server.url, transport="stream") as yard:
        stream, add = yard._connection._transport, yard.ops.add
        late = [stream._http.upgrade(None)]
        server.stop()
        server.start()

        def close_as_a_call_ends():
            type(stream).close(stream)
            stream._idle += late
            late.clear()

        monkeypatch.setattr(stream, "close", close_as_a_call_ends)
        assert add(1, 2) == 3
        assert not late


@pytest.mark.heavy
def test_a_function_follows_an_op_that_another_store_gives_the_same_version(tmp_path):
    with ServerProcess(tmp_path / "data") as server, opyard.connect(server.url) as yard:
        op = yard.register_op("team.head", lambda x: x[:2])
        mean = yard.using(fuse=False).jit(lambda x: op(x).sum() / op(x).shape[0])
        assert mean(X) == X[:2].mean()
        server.stop()
        shutil.rmtree(tmp_path / "data")
        server.start()
        assert yard.register_op("team.head", lambda x: x[:4]).schema.version == 1
        assert mean(X) == X[:4].mean()
