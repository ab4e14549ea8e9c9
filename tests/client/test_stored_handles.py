"""A handle from `get` outlives a restart, if its name still has the same values."""

import asyncio
import gc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opyard
from server.doors import open_door
from support.servers import ServerProcess
from support.traces import Traces
from support.waiting import eventually

W = np.arange(6.0).reshape(2, 3)
USES = {
    "download": lambda w: w,
    "operand": lambda w: w * 2,
    "by keyword": lambda w: np.clip(W, a_min=w, a_max=4),
    "in a list": lambda w: np.concatenate([w, W, w]),
    "copy": lambda w: w.copy(),
}
VIEWS = {
    "itself": lambda w: w,
    "a view": lambda w: w[::-1],
    "a view of a view": lambda w: w.T[::-1].T,
    "one of several": lambda w: np.split(w, 2)[1],
}


def holdings(url, transport):
    yard = opyard.connect(url, transport=transport).using(fuse=False)
    held = SimpleNamespace(yard=yard, traces=Traces())
    held.views = {(u, v): view(yard.get("team.w")) for u in USES for v, view in VIEWS.items()}
    for name in ("replaced", "deleted", "restored"):
        setattr(held, name, yard.get(f"team.{name}"))
    held.row, held.freed, held.shared = held.replaced[0], yard.get("team.w"), yard.get("team.w")
    held.freed.free()
    held.written = yard.get("team.w").T.reshape(-1)
    held.written[0] = 9
    held.arguments = [yard.get("team.w") for _ in range(4)]
    captured = [*(yard.get("team.w") for _ in range(4)), yard.get("team.w")[0]]
    held.function = yard.jit(lambda *given: held.traces.note() or sum([*given, *captured]) + W)
    held.function(*held.arguments)
    held.on_replaced = yard.jit(lambda x: x + held.replaced)
    held.on_replaced(W)
    return held


@pytest.fixture(scope="module")
def survivors(data_dir):
    with ServerProcess(data_dir) as server, opyard.connect(server.url) as other:
        for name in ("w", "replaced", "deleted", "restored"):
            other.put(W, name=f"team.{name}")
        clients = {transport: holdings(server.url, transport) for transport in ("stream", "http")}
        server.stop()
        server.start()
        other.put(-W, name="team.replaced", replace=True)
        other.delete("team.deleted")
        other.delete("team.restored")
        other.put(W, name="team.restored")
        yield clients
        for held in clients.values():
            held.yard.close()


@pytest.fixture(params=["stream", "http"])
def held(survivors, request):
    return survivors[request.param]


def test_handles_and_their_views_work(held):
    for (use, view), array in held.views.items():
        assert_array_equal(USES[use](array).numpy(), USES[use](VIEWS[view](W)), f"{use}, {view}")
    assert_array_equal(held.restored.numpy(), W)


def test_a_function_needs_no_new_trace_and_is_then_one_round_trip(held):
    assert_array_equal(held.function(*held.arguments).numpy(), 9 * W + W[0])
    before = held.yard.traffic.round_trips
    held.function(*held.arguments)
    assert (held.yard.traffic.round_trips, len(held.traces)) == (before + 1, 1)


def test_other_values_are_never_given(held):
    for use in (held.replaced.numpy, held.row.numpy, lambda: held.on_replaced(W)):
        with pytest.raises(opyard.ArrayLost, match=r"team\.replaced has been replaced"):
            use()
    with pytest.raises(opyard.ArrayLost, match=r"team\.deleted has been deleted"):
        held.deleted + 1
    for array in (held.freed, held.written):
        with pytest.raises(opyard.ArrayLost, match="Put it again"):
            array.numpy()


def test_threads_recover_a_handle_once_and_it_is_still_freed(held):
    def ids():
        with open_door("json", held.yard.url) as door:
            return {each["id"] for each in door("GET /v1/tensors")["tensors"]}

    before = ids()
    with ThreadPoolExecutor(4) as threads:
        for found in threads.map(lambda _: held.shared.numpy(), range(4)):
            assert_array_equal(found, W)
    new = held.shared.id
    assert ids() - before == {new}
    del held.shared
    gc.collect()
    eventually(lambda: new not in ids())


def test_an_async_client_recovers_handles_that_an_admin_has_freed(yard):
    """The server loses them as at a restart, but keeps the function's graph."""
    yard.put(W, name="handles.w")

    async def main():
        async with opyard.AsyncClient(yard.url) as client:
            w = await client.get("handles.w")
            view = await client.ops.permute_dims(w, (1, 0))
            function = client.using(fuse=False).jit(lambda x: x + w)
            for _ in range(2):
                results = await asyncio.gather(w.numpy(), w.numpy(), function(W))
                assert_array_equal(results, [W, W, 2 * W])
                assert_array_equal(await view.numpy(), W.T)
                with open_door("json", yard.url) as door:
                    door(f"DELETE /v1/tensors/{w.id}")
                    door(f"DELETE /v1/tensors/{view.id}")

    asyncio.run(main())
    yard.delete("handles.w")
