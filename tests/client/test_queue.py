"""Eager calls that do not wait: which ones, in what order, and where their failures show."""

import contextlib
import linecache
import multiprocessing
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opyard
from client.proxies import answer
from opyard._client.call_queue import MOST_LOAD
from support.servers import server_thread
from support.waiting import eventually

X = np.arange(12.0).reshape(3, 4)
QUOTA = 2**20
HALF_AND_MORE = QUOTA * 5 // 64
"""The server has room for one array of so many doubles."""
BATCH = b"/v1/calls"


@contextlib.contextmanager
def waits(yard, most):
    before = yard.traffic.round_trips
    yield
    assert yard.traffic.round_trips - before <= most


def line_of(error):
    file, number = re.match(r"(.+?):(\d+): ", str(error.value)).groups()
    return linecache.getline(file, int(number)).strip()


@pytest.fixture(scope="module")
def small(data_dir):
    with server_thread(data_dir, compiler="false", resident_quota=QUOTA) as served:
        yield served


@pytest.fixture
def cramped(small):
    """A client that has learnt a call, for which there is no room while its result is held."""
    with opyard.connect(small[0], retry_seconds=0) as yard:
        one = yard.put(np.ones(1))
        wide = np.broadcast_to(one, HALF_AND_MORE)
        yard.held, yard.too_much = -wide, wide.__neg__
        yield yard


def conjugate_gradient(x, a, steps):
    r = 1 - a @ x
    p, size = r.copy(), r @ r
    for _ in steps:
        rate = size / (p @ (a @ p))
        x += rate * p
        r -= rate * (a @ p)
        size, old = r @ r, size
        p = r + size / (old + 1e-30) * p


def stencil(u, a, steps):
    for step in steps:
        a[1:-1, 1:-1] = 0.25 * (a[2:, 1:-1] + a[:-2, 1:-1] + a[1:-1, 2:] + a[1:-1, :-2])
        a[step % 16] += u / (step + 1)
        a[:, -1 - step % 5] = step
        u[step % 16] = a[step % 7, 3] - a.T[::-1].reshape(-1)[step % 200]


def adam(w, a, steps):
    m, v = np.zeros_like(w), np.zeros_like(w)
    for t in steps:
        rows = np.arange(t, t + 4) % 16
        g = a[rows].T @ (a[rows] @ w - 1)
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        w -= 0.1 / t * (m / (1 - 0.9**t)) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
        w[rows] = np.clip(w[rows], -t, t)


@pytest.mark.parametrize("loop", [conjugate_gradient, stencil, adam])
def test_a_loop_that_reads_no_value_seldom_waits(yard, loop):
    host = np.zeros(16), np.diag(np.arange(1.0, 17)) + 0.5
    resident = list(map(yard.put, host))
    for each in (host, resident):
        loop(*each, range(2, 5))
    loop(*host, range(5, 35))
    with waits(yard, 2):
        loop(*resident, range(5, 35))
    for ours, theirs in zip(resident, host, strict=True):
        assert_allclose(ours, theirs, rtol=1e-7, atol=1e-10)


def test_a_view_never_waits_and_a_small_download_goes_with_the_batch(any_yard):
    def views(x):
        first = x[1:, None, ::-2].T.squeeze(), x.reshape(2, -1).mT[..., 1]
        return *first, np.broadcast_to(x[2], (5, 4)), np.expand_dims(x, (0, 2)), x[5:], x.ravel()

    x = any_yard.put(X)
    with waits(any_yard, 0):
        taken = views(x)
    for ours, theirs in zip(taken, views(X), strict=True):
        with waits(any_yard, 1):
            assert_array_equal(ours.numpy(), theirs, strict=True)


@pytest.mark.heavy
def test_the_client_finds_the_shapes_and_the_errors_of_views_that_the_server_does(yard):
    rng, waiting = np.random.default_rng(0), yard.using(wait=True)
    odd = [None, True, 1.0, "...", ..., "x", [], [1], 2**62, -(2**63)]

    def number():
        return odd[rng.integers(len(odd))] if rng.random() < 0.08 else int(rng.integers(-3, 5))

    def item():
        bounds = [None if rng.random() < 0.4 else number() for _ in range(3)]
        return slice(*bounds) if rng.random() < 0.5 else number()

    def outcome(client, op, args):
        try:
            result = client.ops[op](*args)
        except opyard.Error as error:
            return type(error), str(error)
        return result.shape, result.wait().size < 999 and result.tolist()

    arrays = [yard.put(np.arange(np.prod(s)).reshape(s)) for s in ((), (4,), (2, 1, 3), (0, 2))]
    ops = ["slice"] * 3 + ["reshape", "broadcast_to", "permute_dims", "expand_dims", "squeeze"]
    for _ in range(300):
        op = ops[rng.integers(len(ops))]
        listed = [item() if op == "slice" else number() for _ in range(rng.integers(4))]
        args = arrays[rng.integers(4)], tuple(listed) if rng.random() < 0.8 else number()
        assert outcome(yard, op, args) == outcome(waiting, op, args), (op, args)


@pytest.mark.parametrize(
    ("good", "bad", "call", "error"),
    [
        (2, 3, lambda x, i: x[i], IndexError),
        (2, -5, lambda x, i: x[1, i], IndexError),
        (2, 3, lambda x, i: x.__setitem__(i, 1), IndexError),
        (2, 3, lambda x, n: x.__setitem__(np.s_[:, :n], x[:, :2] + 1), ValueError),
        (2, 3, lambda x, i: x[[0, i]], IndexError),
        (2, 12, lambda x, i: x.ravel().__setitem__([0, i], 1), IndexError),
        (2, 3, lambda x, i: x[x.astype(int)[0, :1] * 0 + i], IndexError),
        (127, 128, lambda x, n: x.astype(np.int8) + n, OverflowError),
        (0, -1, lambda x, n: x.astype(np.uint32) * n, OverflowError),
        (5, -2, lambda x, n: x.astype(int) ** (x.astype(int) * 0 + n), ValueError),
        (1.0, 0.0, lambda x, by: np.linalg.inv(x[:2, :2] * by), np.linalg.LinAlgError),
        (2, 5, lambda x, n: x.reshape(n, -1), ValueError),
    ],
)
def test_a_bad_argument_is_raised_by_its_own_line(unfused, good, bad, call, error):
    for each in (good - 1 or good, good, good) if good else (1, 0, 0):
        with contextlib.suppress(ValueError):
            call(unfused.put(X), each)
    call(unfused.put(X), good)
    x = unfused.put(X)
    with pytest.raises(error):
        call(x, bad)
    assert_array_equal(x, X)


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", ["int8", "uint64", "float16", "complex64"])
def test_a_number_that_changes_acts_as_a_constant_does(unfused, dtype):
    x, waiting = unfused.put(np.arange(7).astype(dtype)), unfused.using(wait=True)
    numbers = [3, 100, 5, 0.1, 1e300, float("nan"), -0.0, 300, 301, 302, -9, 2**63 + 1, 0.5, 2]
    for op in ("multiply", "equal", "pow", "clip"):
        for number in numbers:
            try:
                expected = waiting.ops[op](x, number).numpy()
            except opyard.InvalidCall as error:
                with pytest.raises(type(error)):
                    unfused.ops[op](x, number)
            else:
                assert_array_equal(unfused.ops[op](x, number).numpy(), expected, strict=True)


def test_a_numpy_argument_has_the_values_of_its_own_line(unfused):
    x, row, sums = unfused.put(X), np.zeros(4), []
    for step in range(4):
        row[:] = step
        sums.append(x + row)
    assert [float(each[0, 0]) for each in sums] == [0, 1, 2, 3]


@pytest.mark.heavy
def test_the_queue_is_bounded_frees_in_order_and_is_sent_with_no_wait(small):
    url, engine = small
    with opyard.connect(url, retry_seconds=0) as yard:
        x, queue = yard.put(np.zeros(QUOTA // 256)), yard._connection.queue
        with waits(yard, 5):
            for _ in range(2 * MOST_LOAD):  # whose results would fill the quota 64 times
                x = x + 1
                assert len(queue.calls) <= MOST_LOAD
        eventually(lambda: not queue.calls and len(engine.residents) == 1)
        assert_array_equal(x, 2 * MOST_LOAD)


def test_a_failure_cancels_what_follows_and_names_its_line(cramped):
    def fail():
        large = np.negative(np.broadcast_to(one, HALF_AND_MORE))
        return large, x.__iadd__(1), x * 2, row + 1

    x, one = cramped.put(X), cramped.put(np.ones(1))
    row, _ = x[1], (x.__iadd__(1), x * 2, x[1] + 1)
    with cramped._connection.queue._lock:  # so that all of them are queued before one is sent
        large, _, doubled, _ = fail()
    with pytest.raises(opyard.LimitExceeded, match=r"quota.*nor the 5 after it ran") as error:
        x.numpy()
    assert line_of(error).startswith("large = ")
    assert_array_equal(x, X + 1)
    assert_array_equal(row, X[1] + 1)
    for use in (large.numpy, doubled.__neg__, lambda: doubled * 2, lambda: doubled[0]):
        with pytest.raises(opyard.ArrayLost, match="its call never ran"):
            use()
    cramped.held.free()
    assert float(cramped.too_much().sum()) == -HALF_AND_MORE


@pytest.mark.parametrize(
    "wait",
    [
        lambda yard, x: x.id,
        lambda yard, x: x.wait(),
        lambda yard, x: x.free(),
        lambda yard, x: yard.close(),
        lambda yard, x: yard.jit(lambda x: x.shape)(x),
        lambda yard, x: yard.has_kernel("add", 1, 2),
        lambda yard, x: yard.put(X),
    ],
)
def test_each_way_of_waiting_raises_a_failure_once(cramped, wait):
    x = cramped.put(X)
    cramped.too_much()
    with pytest.raises(opyard.LimitExceeded, match="queued"):
        wait(cramped, x)
    wait(cramped, x)


def test_each_thread_that_lost_a_call_is_told(cramped):
    x = cramped.put(X)
    x += 1
    with ThreadPoolExecutor(1) as other:
        with cramped._connection.queue._lock:
            cramped.too_much()
            cramped._connection.queue._sender = threading.current_thread()  # as if in flight
        other.submit(x.__iadd__, 1).result()
        cramped._connection.queue._sender = None
        for wait in (x.wait, lambda: other.submit(x.__iadd__, 1).result()):
            with pytest.raises(opyard.LimitExceeded):
                wait()
        assert_array_equal(other.submit(x.numpy).result(), X + 1)


@pytest.mark.heavy
def test_threads_share_the_queue(any_yard):
    def count(at):
        for step in range(60):
            totals[at] += 1.0
            shared.__iadd__(totals[at] * 0 + 1)
            if step % 16 == at:
                assert totals[at].tolist() == [step + 1] * 2

    totals, shared = any_yard.put(np.zeros((4, 2))), any_yard.put(np.zeros(2))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(count, range(4)))
    assert (totals.tolist(), shared.tolist()) == ([[60] * 2] * 4, [240] * 2)


def test_whoever_else_knows_an_array_sees_each_line_at_once(server, rest):
    with opyard.connect(server.url) as yard, opyard.connect(server.url) as other:
        by_id, given, captured = (yard.put(np.zeros(1)) for _ in range(3))
        read = other.using(fuse=False).jit(lambda: captured + 0, out="numpy")
        for step in range(1, 4):
            by_id += 1
            path = f"/v1/tensors/{by_id.id}" if step == 1 else path  # noqa: F821
            assert rest.get(path).json()["data"] == [step]
            given += 1
            assert other.ops.negative(given).tolist() == [-step]
            captured += 1
            assert read().tolist() == [step]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_sees_the_calls_before_the_fork_and_its_writes_are_not_lost(server):
    def child():
        assert x.tolist() == [3]
        assert (yard.put(np.ones(1)) + 1 + 1).tolist() == [3]
        x.__iadd__(1)

    with opyard.connect(server.url) as yard:
        x = yard.put(np.zeros(1))
        for _ in range(3):
            x += 1
        (process := multiprocessing.get_context("fork").Process(target=child)).start()
        process.join(30)
        assert (process.exitcode, x.tolist()) == (0, [4])


def test_calls_outlast_a_lost_reply_an_outage_and_a_limit_on_requests(proxy, transport):
    def without_reply(data):
        proxy.edit_reply = lambda data: data
        raise ConnectionResetError

    def count():
        for _ in range(20):
            x.__iadd__(1)

    with opyard.connect(proxy.url, transport=transport, retry_seconds=0) as yard:
        x = yard.put(np.zeros(1))
        x += 1
        proxy.edit_reply = without_reply
        count()
        assert x.tolist() == [21]
        proxy.intercept = lambda _: b""
        count()
        with pytest.raises(opyard.Unavailable):
            x.wait()
        proxy.intercept = lambda _: None
        assert x.tolist() == [41]
        if transport == "http":
            proxy.intercept = lambda data: answer(413) if data.count(b"form") > 5 else None
            count()
            assert x.tolist() == [61]


def test_a_timeout_or_ctrl_c_in_a_wait_leaves_the_calls_queued(proxy):
    def hold(data):
        if BATCH in data:
            arrived.set()
            released.wait(30)
        return data

    def interrupt():
        arrived.wait(30)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    arrived, released = threading.Event(), threading.Event()
    with opyard.connect(proxy.url, timeout=30) as yard:
        x = yard.put(np.zeros(1))
        x += 1
        proxy.edit_request = hold
        x += 1
        with pytest.raises(opyard.Timeout):
            yard.using(timeout=0.05).ops.negative(x)
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.02, interrupt).start()
            x.wait()
        released.set()
        assert x.tolist() == [2]


def test_a_call_that_names_no_array_waits_for_no_other_threads_calls(proxy):
    def hold(data):
        if BATCH in data:
            assert released.wait(30)
        return data

    released, small = threading.Event(), np.ones(2)
    with opyard.connect(proxy.url) as yard, ThreadPoolExecutor(1) as other:
        x = yard.put(np.zeros(1))
        alone, reading = (yard.jit(f, out="numpy") for f in (lambda y: y, lambda y: x))
        x += 1
        alone(small), reading(small)
        proxy.edit_request = hold
        other.submit(x.__iadd__, 1).result()
        assert yard.ops.add(alone(small), 1).tolist() == [2, 2]
        threading.Timer(0.02, released.set).start()
        assert reading(small).tolist() == [2]


@pytest.mark.heavy
def test_a_long_call_is_not_queued(yard, rest):
    def may_queue(side):
        wide = np.broadcast_to(yard.put(np.ones(1, np.float32)), (side, side))
        body = {"args": [{"id": wide.id}] * 2, "options": {"keep": True, "wait": False}, "ttl": 0.1}
        return rest.post("/v1/ops/matmul/run", json=body).json().get("may_queue", False)

    assert any(may_queue(64) for _ in range(3))
    assert not may_queue(3000)


def test_what_asks_to_wait_does(yard):
    x = yard.put(X)
    for client in (yard.using(wait=True), yard.using(timeout=30), yard.using(kernel="numpy")):
        client.ops.negative(x), client.ops.negative(x)
        before = yard.traffic.round_trips
        client.ops.negative(x)
        assert yard.traffic.round_trips == before + 1
    x.__neg__(), x.__neg__()
    with yard.profile() as steps:
        np.negative(x), x[0]
    assert [step.op for step in steps] == ["negative", "slice"]
