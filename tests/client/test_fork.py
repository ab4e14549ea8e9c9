"""A client that a forked child inherits."""

import asyncio
import gc
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import opyard
from opyard._core.cache import Cache
from support.waiting import eventually

X = np.arange(6.0)
FORK = multiprocessing.get_context("fork")

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def in_a_child(function):
    child = FORK.Process(target=function, daemon=True)
    child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0


def test_a_child_has_its_own_sockets_and_lease_and_frees_nothing_of_its_parent(
    server, rest, transport
):
    def child():
        with yard:
            assert (parents[0] + yard.put(X)).tolist() == (2 * X).tolist()
            parents.pop().free()
            parents.clear()
            gc.collect()
            own = f"{server.url}/v1/tensors/{yard.put(X).id}"
            with type(rest)(trust_env=False) as fresh:
                eventually(lambda: fresh.get(own).status_code == 404)

    with opyard.connect(server.url, transport=transport) as yard:
        parents = [yard.put(X), yard.put(X + 1)]
        in_a_child(child)
        assert (parents[1] - parents[0]).tolist() == [1] * 6


def test_a_child_awaits_on_a_loop_of_its_own(server, transport):
    async def doubled():
        assert await (await yard.ops.add(array, array)).tolist() == (2 * X).tolist()

    async def child():
        async with yard:
            await doubled()

    yard = opyard.AsyncClient(server.url, transport=transport)
    with asyncio.Runner() as parent:
        parent.run(yard.__aenter__())
        array = parent.run(yard.put(X))
        in_a_child(lambda: asyncio.run(child()))
        parent.run(doubled())
        parent.run(yard.close())


def test_a_child_waits_for_no_lock_that_a_thread_of_its_parent_held(proxy):
    def hold(data):
        if b"/assign/run" in data or X.tobytes() in data:
            arrived.release()
            released.wait(30)
        return data

    def child():
        total[...] = 1.0
        assert shifted(1.0).tolist() == (X + 1).tolist()

    arrived, released = threading.Semaphore(0), threading.Event()
    with opyard.connect(proxy.url) as yard, ThreadPoolExecutor(2) as pool:
        total, shifted = yard.put(np.zeros(2)), yard.using(fuse=False).jit(lambda by: X + by)
        proxy.edit_request = hold
        calls = [pool.submit(total.fill, 2.0), pool.submit(shifted, 2.0)]
        assert all(arrived.acquire(timeout=30) for _ in calls)
        proxy.edit_request = lambda data: data
        try:
            in_a_child(child)
        finally:
            released.set()
        assert calls[1].result().tolist() == (X + 2).tolist()
        calls[0].result()
        assert total.tolist() == [2, 2]


def test_a_child_can_use_a_cache_that_a_thread_of_its_parent_was_in():
    cache, arrived, released = Cache(2), threading.Event(), threading.Event()
    cache.put("trace", 1)

    class SlowKey:
        def __hash__(self):
            return arrived.set() or released.wait(60)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(cache.get, SlowKey())
        assert arrived.wait(30)
        try:
            in_a_child(lambda: cache.put("another", 2))
        finally:
            released.set()


@pytest.mark.heavy
def test_a_local_server_is_neither_stopped_nor_kept_by_a_child(monkeypatch):
    def use_and_close():
        with yard:
            assert yard.ops.add(1, 2) == 3

    monkeypatch.setattr("subprocess.Popen.kill", lambda _: pytest.fail("it had to be killed"))
    before = set(psutil.Process().children())
    with opyard.local() as yard:
        (server,) = set(psutil.Process().children()) - before
        in_a_child(use_and_close)
        assert yard.ops.add(1, 2) == 3
        lingering = FORK.Process(target=threading.Event().wait, args=(60,), daemon=True)
        lingering.start()
    assert not server.is_running()
    lingering.kill()
