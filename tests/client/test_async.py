"""`AsyncClient`, on each transport."""

import asyncio
import contextvars
import inspect
import ssl
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import trustme
from greenlet import getcurrent

import opyard
from client.proxies import answer
from opyard._client.awaiting import awaitable, wait
from support.waiting import eventually

X = np.arange(6.0)


@pytest.fixture(scope="module")
def loop():
    with asyncio.Runner() as runner:
        yield runner


@pytest.fixture(scope="module", params=["stream", "http"])
def client(request, server, loop):
    client = opyard.AsyncClient(server.url, transport=request.param, max_in_flight=4)
    loop.run(client.__aenter__())
    assert client.transport == request.param
    yield client.using(fuse=False)
    loop.run(client.close())


@pytest.fixture
def awaited(loop):
    """A decorator that runs the body of a test."""
    return lambda body: loop.run(asyncio.wait_for(body(), 60))


def test_it_has_every_method_of_the_blocking_client():
    def public(kind):
        return {name for name in dir(kind) if not name.startswith("_")}

    assert public(opyard.AsyncClient) - public(opyard.Client) == {"ops", "refresh", "aclose"}
    assert public(opyard.Client) <= public(opyard.AsyncClient)
    assert inspect.signature(opyard.AsyncClient.put) == inspect.signature(opyard.Client.put)


def test_calls_and_queries(client, awaited):
    @awaited
    async def _():
        before = client.traffic.round_trips
        values, indices = await client.ops.topk(X, 2)
        assert (values.tolist(), indices.tolist()) == ([5, 4], [5, 4])
        assert client.traffic.round_trips == before + 1
        assert await client.infer("sum", opyard.Spec((2, 3), "int8"), axis=0) == opyard.Spec(
            (3,), "int64"
        )
        assert await client.has_kernel("add", dtype="float16")
        assert not await client.has_kernel("matmul", X, X[:2])
        assert "numpy" in [each.name for each in await client.kernels("add")]
        assert (await client.explain("add", X, X)).steps[0].op == "add"

    assert "softmax" in client.ops and "softmax" in list(client.ops) and "absent" not in client.ops
    assert list(inspect.signature(client.ops.softmax).parameters) == ["x", "axis"]


def test_errors_are_those_of_the_blocking_client(client, awaited):
    @awaited
    async def _():
        with pytest.raises(ValueError, match="broadcast") as raised:
            await client.ops.add(X, X[:2])
        assert isinstance(raised.value, opyard.InvalidCall)
        assert raised.value.request_id
        with pytest.raises(opyard.NotFound, match="softmax"):
            client.ops.sofmax  # noqa: B018
        with pytest.raises(opyard.NotFound, match=r"absent\.op"):
            await client.ops["absent.op"](X)


def test_resident_arrays(client, awaited):
    large = np.arange(2.0**20)

    @awaited
    async def _():
        doubled = await client.ops.multiply(await client.put(large), 2)
        assert isinstance(doubled, opyard.Array)
        assert (doubled.shape, doubled.device) == (large.shape, "cpu")
        np.testing.assert_array_equal(await (await doubled.wait()).numpy(), 2 * large)
        assert await (await client.ops.max(doubled)).item() == 2 * large[-1]
        await doubled.free()
        with pytest.raises(opyard.ArrayLost):
            await doubled.numpy()


@pytest.mark.parametrize("use", [lambda a: a + 1, lambda a: a[0], np.asarray, np.sum, bool])
def test_what_cannot_be_awaited_says_what_to_write(client, loop, use):
    with pytest.raises(TypeError, match=r"await yard\.ops\.add"):
        use(loop.run(client.put(X)))


def test_traces_that_ask_the_server_do_not_mix(client, awaited):
    @client.jit
    def scaled(x, by):
        doubled = client.ops.add(x, X)
        return doubled.reshape(doubled.shape[0] // 2, 2) * by

    @awaited
    async def _():
        results = await asyncio.gather(*(scaled(X, by) for by in range(4)), client.ops.add(X, 1))
        for by in range(4):
            np.testing.assert_array_equal(results[by], (2 * X).reshape(3, 2) * by)
        np.testing.assert_array_equal(results[-1], X + 1)
        before = client.traffic.round_trips
        await scaled(X, 1)
        assert client.traffic.round_trips == before + 1
        assert "multiply" in [step.op for step in (await scaled.explain(X, 3)).steps]
        slope = client.jit(opyard.grad(lambda x: (x * x).sum()))
        assert await (await slope(await client.put(X))).tolist() == (2 * X).tolist()

    with pytest.raises(TypeError, match="def"):
        client.jit(asyncio.sleep)


def test_tasks_that_write_to_one_array_lose_no_write(client, awaited):
    @client.jit
    def count(total):
        total += 1

    @awaited
    async def _():
        total = await client.put(np.zeros((2, 1)))
        view = await client.ops.permute_dims(total, (1, 0))
        await count(total)
        await asyncio.gather(*(count(total) for _ in range(9)))
        assert await view.tolist() == [[10, 10]]


def test_each_task_has_its_own_profile(client, awaited):
    async def profiled(op):
        with client.profile() as steps:
            await client.ops[op](X)
        return [step.op for step in steps]

    @awaited
    async def _():
        assert await asyncio.gather(profiled("exp"), profiled("sin")) == [["exp"], ["sin"]]


@pytest.mark.heavy
def test_the_registry(client, yard, awaited):
    ours, theirs = (f"awaited.{each}_{client.transport}" for each in ("ours", "theirs"))

    @awaited
    async def _():
        twice = await client.register_op(ours, lambda x: x + x)
        assert ours in client.ops
        assert (await twice(X)).tolist() == (2 * X).tolist()
        await client.remove_op(ours)
        assert ours not in client.ops

        yard.register_op(theirs, lambda x: -x)
        assert (await client.ops[theirs](X)).tolist() == (-X).tolist()
        await client.refresh()
        assert theirs in client.ops
        await client.remove_op(theirs)

        await client.put(X, name=ours)
        assert await (await client.get(ours)).tolist() == X.tolist()
        await client.delete(ours)


@pytest.mark.heavy
def test_cancelling_drops_a_queued_call_while_the_loop_goes_on(gated, transport, awaited):
    @awaited
    async def _():
        async with opyard.AsyncClient(gated.url, transport=transport, max_in_flight=2) as client:
            gate = client.ops["test.gate"]
            with gated.busy("stream"):
                with pytest.raises(opyard.Timeout):
                    await client.using(timeout=0.02).ops["test.gate"](np.array([9]))
                await asyncio.to_thread(gated.wait_for, 0)
                calls = [asyncio.create_task(gate(np.array([each]))) for each in (1, 2, 3)]
                await asyncio.to_thread(gated.wait_for, 2)
                with pytest.raises(opyard.Timeout):  # two calls hold the places
                    await client.using(timeout=0.02).infer("exp", X)
                calls[2].cancel()
                calls[0].cancel()
                await asyncio.to_thread(gated.wait_for, 1)
            assert (await calls[1]).tolist() == [2]
            assert (await gate(np.array([4]))).tolist() == [4]
            assert calls[0].cancelled() and calls[2].cancelled()

    assert gated.ran == [0, 2, 4]


def test_it_backs_off_renews_its_lease_and_frees_its_arrays(proxy, rest, awaited):
    refusals = [answer(503), answer(429)]

    @awaited
    async def _():
        async with opyard.AsyncClient(proxy.url, transport="http") as client:
            proxy.intercept = lambda _: refusals.pop() if refusals else None
            kept = f"/v1/tensors/{(array := await client.put(X)).id}"
            collected = f"/v1/tensors/{(await client.put(X)).id}"
            await asyncio.sleep(0)
            eventually(lambda: rest.get(collected).status_code == 404)  # with the loop held up
            assert (rest.get(kept).status_code, refusals) == (200, [])
        assert rest.get(kept).status_code == 404
        with pytest.raises(opyard.Unavailable, match="closed"):
            await array.numpy()


@pytest.mark.heavy
def test_a_put_whose_answer_is_lost_makes_one_array(proxy, rest, transport, awaited):
    def lose_one_answer(_):
        proxy.edit_reply = lambda data: data
        raise ConnectionResetError

    @awaited
    async def _():
        async with opyard.AsyncClient(proxy.url, transport=transport) as client:
            proxy.edit_reply = lose_one_answer
            array = await client.put(np.ones((1, 1, 1, 1, 1, 1, 9)))
            assert proxy.edit_reply is not lose_one_answer
            listed = rest.get("/v1/tensors").json()["tensors"]
            assert [each["id"] for each in listed if each["shape"] == [*array.shape]] == [array.id]


@pytest.mark.heavy
def test_tls_checks_the_certificate(proxy, awaited):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    proxy.secured = lambda client: context.wrap_socket(client, server_side=True)
    url = proxy.url.replace("http:", "https:")

    @awaited
    async def _():
        with pytest.raises(opyard.Unavailable, match="certificate"):
            await opyard.AsyncClient(url)
        with authority.cert_pem.tempfile() as trusted:
            async with opyard.AsyncClient(url, verify=trusted) as client:
                assert (await client.ops.add(1, 2), client.transport) == (3, "stream")


def test_misuse_is_named(server, client, awaited):
    with pytest.raises(opyard.Unavailable, match="async with"):
        opyard.AsyncClient(server.url).ops  # noqa: B018
    with pytest.raises(opyard.InvalidCall, match="event loop"):
        asyncio.run(client.ops.exp(X))
    with pytest.warns(RuntimeWarning, match="put.* was never awaited"):
        client.put(X)

    @awaited
    async def _():
        with pytest.raises(opyard.InvalidCall, match="max_in_flight"):
            await opyard.AsyncClient(server.url, max_in_flight=0)


def test_a_greenlet_that_is_used_again_keeps_nothing_of_its_last_call():
    variable = contextvars.ContextVar("variable", default=None)

    @awaitable
    def call(x, fails=False):
        wait(asyncio.sleep, 0)
        assert variable.get() is None
        variable.set(x)
        if fails:
            raise KeyError
        return getcurrent(), x

    async def main():
        first, x = await call(np.ones(1))
        held = weakref.ref(x)
        del x
        assert held() is None
        assert (await call(1))[0] is first
        with pytest.raises(KeyError):
            await call(2, fails=True)
        assert [x for _, x in await asyncio.gather(*map(call, range(50)))] == list(range(50))

    asyncio.run(main())
    with ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(asyncio.run, main()).result()
