"""A write to part of a resident array is made in its own memory, and nobody can tell."""

import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opyard
from server.doors import FRAMES, ref, unframe
from support.devices import KIND, gpu_environment
from support.metrics import growth
from support.servers import ServerProcess
from support.waiting import eventually

ROWS, COLUMNS = 512, 256
TABLE = np.arange(ROWS * COLUMNS, dtype=np.int64).reshape(ROWS, COLUMNS)
"""Of 1 MiB, so that a few small updates are cheaper than a copy."""
ROW = -np.arange(COLUMNS)
LARGE = (8192, 1024)
"""In float32, the server of `tight` has room for one and a half of these."""


@pytest.fixture(scope="module")
def tight(data_dir):
    limit = "--gpu-memory-limit" if KIND == "cuda" else "--memory-limit"
    environment = gpu_environment(data_dir) if KIND == "cuda" else {}
    flags = ("--threads", 2, limit, 48 * 2**20, "--resident-quota", 48 * 2**20)
    with (
        ServerProcess(data_dir, *flags, env=environment) as server,
        opyard.connect(server.url, retry_seconds=0) as client,
    ):
        yield client


@pytest.fixture
def large(tight):
    yield (x := tight.xp.zeros(LARGE, dtype=np.float32))
    x.free()


@pytest.fixture
def add_to_first_row(rest):
    nodes = [
        {"name": "x", "op": "input"},
        {"name": "row", "op": "slice", "args": [ref("x"), [0]]},
        {"name": "more", "op": "add", "args": [ref("row"), 1]},
        {"name": "new", "op": "update_slice", "args": [ref("x"), ref("more"), [0]]},
        {"name": "write", "op": "assign", "args": [ref("x"), ref("new")]},
    ]
    graph = rest.post("/v1/graphs", json={"nodes": nodes}).raise_for_status().json()["id"]
    return lambda id, **body: rest.post(
        f"/v1/graphs/{graph}/run", json={"args": [{"id": id}], **body}
    ).raise_for_status()


def set_row(x, i):
    x[i] = np.arange(x.shape[1], dtype=x.dtype)


def add_to_row(x, i):
    x[i] += 2


def clear_column(x, i):
    x[:, i] = 0


def set_rows(x, i):
    x[[5, -1, 5]] = i


def set_block(x, i):
    x[i : i + 3, 1::100] -= 1


def copy_row(x, i):
    x[i] = x[i + 1]


def set_in_row(x, i):
    x[i][2:5] = 7


def set_through_views(x, i):
    x.T[i] += 1
    x[1:][::-2].T[1:3, 2:6] = np.arange(4)
    x.reshape(-1)[i] = 8
    x.ravel()[[i, 9]] = 6


def swap_rows(x, i):
    kept = x[i].copy()
    x[i] = x[2]
    x[2] = kept


WRITES = [
    set_row,
    add_to_row,
    set_rows,
    clear_column,
    set_block,
    copy_row,
    set_in_row,
    set_through_views,
    swap_rows,
]


@pytest.mark.parametrize("is_traced", [False, pytest.param(True, marks=pytest.mark.heavy)])
@pytest.mark.slow
def test_a_write_needs_no_room_for_a_copy(tight, large, is_traced):
    expected = np.zeros(LARGE, np.float32)
    views = [large[3], large.T, large[1:][::2]]
    for write in WRITES:
        ours = tight.using(fuse=False).jit(write) if is_traced else write
        for i in (3, 4, -7):
            ours(large, i), write(expected, i)
            assert_array_equal(views[0], expected[3])
    assert_array_equal(views[1][4], expected[:, 4])
    assert_array_equal(views[2][1], expected[3])
    with pytest.raises(opyard.LimitExceeded):
        large.copy()
    if KIND == "cpu":  # where it is sent from its own memory
        assert_array_equal(large, expected)
        large[0] = 1


def test_a_cache_grows_in_place_with_one_plan(tight, large):
    @tight.jit
    def step(cache, k, n):
        cache[:, n] = k
        return cache[:4, : n + 1].sum(axis=1)

    k = np.ones(LARGE[0], np.float32)
    for n in range(6):
        assert_array_equal(step(large, k, n), np.full(4, n + 1))
    grown = growth(tight.url)
    for n in range(6, 20):
        assert_array_equal(step(large, k, n), np.full(4, n + 1))
    assert grown("plannings_total") == 0


@pytest.mark.heavy
def test_traced_rows_of_a_tall_array_need_no_list_of_all_its_rows(tight, large):
    @tight.jit
    def write(x, rows):
        x.reshape(-1, 2)[rows] = 1

    write(large, np.array([1, -1]))
    assert_array_equal(large[:: len(large) - 1, [1, 2, 3, -1]], [[0, 1, 1, 0], [0, 0, 0, 1]])


def test_bounds_and_indices_that_are_data_write_in_place(tight, large):
    @tight.using(fuse=False).jit
    def step(x, n):
        x[n] = 1
        x[n + 1 : n + 3, :2] += 2
        return x[: n + 2, 0].sum()

    assert [float(step(large, np.array(n))) for n in (3, 10)] == [3, 8]


@pytest.mark.parametrize("write", [set_row, add_to_row, clear_column, set_block])
def test_a_new_index_needs_no_new_plan(yard, write):
    x, expected = yard.put(TABLE), TABLE.copy()
    for i in range(2, 20):
        if i == 8:
            x.wait()
            grown = growth(yard.url)
        write(x, i), write(expected, i)
    assert_array_equal(x, expected)
    assert grown("plannings_total") == 0


def test_a_write_is_one_call_and_an_augmented_one_writes_once(yard):
    x = yard.put(TABLE)
    for i in (2, 3, 4):
        grown = growth(yard.url)
        x[i] = ROW
        x[i] += ROW
        x.wait()
    assert [grown("call_seconds_count", op=op) for op in ("graph", "slice", "add")] == [2, 1, 1]

    def function(x, i, n):
        x[i] += 1
        x[n : n + 2, 0] -= 1
        x[n, 1:] *= 2

    traced = yard.using(fuse=False).jit(function)
    for i in (2, 3):
        with yard.profile() as steps:
            traced(x, i, np.array(3))
    of_x = [each.op for each in steps if f"[{ROWS}," in each.outputs[0]]
    assert of_x == ["update_slice", "update_slice", "update_at"]


def random_view(rng):
    """A function that takes a view of at least 8 by 8."""
    start, step = int(rng.integers(8)), int(rng.choice([1, 2, -1]))
    return rng.choice(
        [
            lambda x: x,
            lambda x: x,
            lambda x: x.T,
            lambda x: x[start:][::step],
            lambda x: x[start : start + 9, ::step],
            lambda x: x.reshape(-1, 16),
            lambda x: x.reshape(16, -1, 8)[start],
        ]
    )


def random_statement(rng):
    """A function of an array, that writes to it or gives something that it has read."""
    target, source = random_view(rng), random_view(rng)
    i, j, k = map(int, rng.integers(5, size=3))

    def assign(x):
        target(x)[i : i + 3, j : j + 3] = source(x)[k : k + 3, :3]

    def add(x):
        target(x)[i, :6] += source(x)[j : j + 3, :6].sum(axis=0)

    def shift(x):
        target(x)[i, 1:8] -= target(x)[i, :7]

    def scatter(x):
        target(x)[[i, j, i], k] = source(x)[k, :3]

    def swap(x):
        kept = target(x)[i].copy()
        target(x)[i] = target(x)[j]
        target(x)[j] = kept

    def fill(x):
        target(x)[:, -1 - j] = k

    def scale(x):
        x *= 2

    def read(x):
        return source(x)[i : i + 2, :8] + 0

    def keep(x):
        return source(x)[i, :8].copy()

    return rng.choice([assign, add, shift, scatter, swap, fill, scale, read, keep])


@pytest.mark.parametrize(
    ("seed", "fuse"),
    [
        *((seed, False) for seed in range(4)),
        *(pytest.param(seed, seed % 2 == 1, marks=pytest.mark.heavy) for seed in range(4, 60)),
    ],
)
def test_random_writes_agree_with_numpy_in_place_and_on_a_copy(yard, seed, fuse):
    rng = np.random.default_rng(seed)
    statements = [random_statement(rng) for _ in range(rng.integers(1, 6))]
    watch = random_view(rng)

    def program(x):
        watched = watch(x)[:8, :8]
        results = [each(x) for each in statements]
        return [*(each for each in results if each is not None), watched.copy()]

    wanted = program(expected := TABLE.copy())
    same = yard.jit(lambda x: x)
    for ours in program, yard.using(fuse=fuse).jit(program):
        for is_shared in (False, True):
            x = yard.put(TABLE)
            sharer, view = same(x) if is_shared else None, watch(x)
            for result, value in zip(ours(x), wanted, strict=True):
                assert_array_equal(result, value)
            assert_array_equal(x, expected)
            assert_array_equal(view, watch(expected))
            if is_shared:
                assert_array_equal(sharer, TABLE)


def test_whatever_else_shares_the_memory_keeps_its_values(yard, rest):
    def over_rest(x):
        call = {"args": [{"id": x.id}, [[0, 2, None]]], "options": {"keep": True}}
        id = rest.post("/v1/ops/slice/run", json=call).json()["outputs"][0]["id"]
        return lambda: rest.get(f"/v1/tensors/{id}").json()["data"][5]

    def reshaped(x):
        flat = x.reshape(-1)  # a copy to NumPy, whose array is in Fortran's order
        return lambda: int(flat[5])

    def returned(x):
        result = yard.jit(lambda x: x[0])(x)
        return lambda: int(result[5])

    for share in over_rest, reshaped, returned:
        x = yard.put(np.asfortranarray(TABLE))
        read = share(x)
        x[0] = ROW
        assert (read(), int(x[0, 5])) == (5, -5)


def test_a_write_to_a_handle_leaves_the_named_array(yard, add_to_first_row):
    yard.put(TABLE, name="in_place.table")
    handle = yard.get("in_place.table")
    add_to_first_row(handle.id)
    assert_array_equal(handle.numpy()[0], TABLE[0] + 1)
    assert_array_equal(yard.get("in_place.table"), TABLE)
    yard.delete("in_place.table")


@pytest.mark.parametrize("fuse", [False, pytest.param(True, marks=pytest.mark.heavy)])
def test_a_call_that_fails_midway_leaves_every_array_as_it_was(yard, fuse):
    @yard.using(fuse=fuse).jit
    def function(x, y, rows):
        x[1] = -1
        y[:, 2] += x[1, 0]
        x[1:3, ::2] *= 3
        x[np.array([1, 7, 1]), 4] = y[0, 2]
        x.reshape(-1)[rows] = 5
        return np.take(y[0], x[1, :2] * 0 + rows[0] // 2)

    x, y = yard.put(TABLE), yard.put(TABLE)
    for rows in ([3, TABLE.size], [2 * COLUMNS, 3]):
        with pytest.raises(IndexError):
            function(x, y, np.array(rows))
        assert_array_equal(x, TABLE)
        assert_array_equal(y, TABLE)
    assert_array_equal(function(x, y, np.array([4, 3])), [1, 1])
    assert_array_equal(x[1, :5], [-3, -1, -3, -1, 1])


def test_a_failed_call_puts_back_rows_that_it_wrote_at_even_steps(unfused):
    @unfused.jit
    def function(x, n, at):
        for layer in x.reshape(4, -1, COLUMNS)[::-1]:
            layer[n] = -1
        return np.take(x[0], at)

    x, expected = unfused.put(TABLE), TABLE.copy()
    for n in (3, 5):
        with pytest.raises(IndexError):
            function(x, n, np.array(COLUMNS))
        assert_array_equal(x, expected)
        assert function(x, n, np.array(1)) == function.__wrapped__(expected, n, 1)


def test_a_call_that_starts_again_with_another_plan_writes_once(unfused):
    @unfused.jit
    def function(x, limit):
        x[0] += 1
        return x[0][x[0] < limit] * 2

    x, expected = unfused.put(TABLE), TABLE.copy()
    for limit in (9.0, 0.0, 4.0, 30.0):
        assert_array_equal(function(x, limit), function.__wrapped__(expected, limit))
    assert_array_equal(x, expected)


@pytest.mark.heavy
def test_a_loop_that_is_stopped_takes_back_the_writes_before_it(yard):
    def function(x):
        x[0] = -1
        return opyard.while_loop(lambda total: total < 0, lambda total: total + 0, x[0, 0])

    x = yard.put(TABLE)
    with pytest.raises(opyard.Timeout):
        yard.using(timeout=0.5).jit(function)(x)
    assert_array_equal(x, TABLE)


@pytest.mark.heavy
def test_packed_weights_follow_a_write(yard):
    rng = np.random.default_rng(0)
    a, expected = (rng.integers(4, size=(n, 256)).astype(np.float32) for n in (64, 256))
    w, product = yard.put(expected), yard.jit(lambda a, w: a @ w)

    @yard.jit
    def between(a, w, rows):
        before = a @ w
        w[2] += 1
        return before, np.take(a @ w, rows, axis=0)

    for i in (0, 1):
        assert_array_equal(product(a, w), a @ expected)
        w[i] = expected[i] = 9
    with pytest.raises(IndexError):
        between(a, w, np.array([64]))
    assert_array_equal(product(a, w), a @ expected)
    rows = np.array([3])
    for ours, theirs in zip(
        between(a, w, rows), between.__wrapped__(a, expected, rows), strict=True
    ):
        assert_array_equal(ours, theirs)
    assert_array_equal(product(a, w), a @ expected)


def test_a_download_in_progress_gets_the_values_that_it_began_with(yard, rest):
    x = yard.put(np.zeros(LARGE, np.float32))  # more than the sockets hold
    with rest.stream("GET", f"/v1/tensors/{x.id}", headers={"Accept": FRAMES}) as reply:
        x[:, 0] = 1
        assert not unframe(reply.read())["data"].any()
    assert_array_equal(x[:, 0], np.ones(len(x)))


@pytest.mark.parametrize("fails", [False, True])
def test_readers_wait_for_a_write_that_is_half_made(gated, fails):
    with opyard.connect(gated.url) as yard, ThreadPoolExecutor() as pool:

        @yard.using(fuse=False).jit
        def write(x, y, at):
            x[0] = -1
            x[1] = yard.ops["test.gate"](x[0, 0])
            y += 1
            return np.take(x[1], at)

        x, y = yard.put(TABLE), yard.put(np.zeros((), np.int64))
        both = yard.using(fuse=False).jit(lambda x, y: (x[:2, 0] + 0, y + 0), out="numpy")
        both(x, y)
        gated.ran.clear(), gated.open.clear()
        try:
            writing = pool.submit(write, x, y, np.array(COLUMNS * fails))
            eventually(lambda: gated.ran)
            download, call = pool.submit(x.numpy), pool.submit(both, x, y)
            with pytest.raises(opyard.Timeout):
                yard.using(timeout=0.1).ops.negative(x)
            assert not download.done()
        finally:
            gated.open.set()
        assert isinstance(writing.exception(), IndexError if fails else type(None))
        first, count = ([0, COLUMNS], 0) if fails else ([-1, -1], 1)
        assert download.result()[:2, 0].tolist() == first
        assert [each.tolist() for each in call.result()] == [first, count]


def test_a_paused_loop_goes_on_reading_the_old_values(gated):
    with (
        gated.one_call_at_a_time(),
        opyard.connect(gated.url) as yard,
        ThreadPoolExecutor() as pool,
    ):

        @yard.using(fuse=False).jit
        def total(x):
            def body(i, total):
                return yard.ops["test.gate"](i) + 1, total + x[i].sum()

            return opyard.while_loop(lambda s: s[0] < 2, lambda s: body(*s), (0, x[0, 0] * 0))[1]

        x = yard.put(TABLE)
        yard.put(TABLE)[1] = 0  # so that the write has its plan
        gated.ran.clear(), gated.open.clear()
        try:
            reading = pool.submit(total, x)
            eventually(lambda: gated.ran)
            writing = pool.submit(x.__setitem__, 1, 0)
            gated.wait_for(1)
            time.sleep(0.06)  # after which the loop gives way
        finally:
            gated.open.set()
        writing.result()
        assert int(reading.result()) == TABLE[:2].sum()
        assert not x[1].any()


@pytest.mark.parametrize("rounds", [40, pytest.param(600, marks=pytest.mark.heavy)])
def test_readers_of_an_array_and_its_views_never_see_half_a_write(yard, rounds):
    x = yard.put(np.zeros_like(TABLE))
    ends, is_over = x[:: ROWS - 1], threading.Event()

    @yard.using(fuse=False).jit
    def write(x):
        x[0] += 1
        x[-1] += 1

    def read(get):
        while not is_over.is_set():
            assert len(np.unique(get())) == 1

    gets = [lambda: x.numpy()[:: ROWS - 1], ends.numpy, lambda: (ends + 0).numpy()]
    with ThreadPoolExecutor() as pool:
        readers = [pool.submit(read, get) for get in gets]
        try:
            for _ in range(rounds):
                write(x)
                x[:: ROWS - 1] += 1
        finally:
            is_over.set()
        for each in readers:
            each.result()
    assert_array_equal(ends, np.full((2, COLUMNS), 2 * rounds))


def test_a_request_that_is_sent_again_writes_once(yard, add_to_first_row):
    x = yard.put(TABLE)
    for _ in range(2):
        add_to_first_row(x.id, lease="again", request_id=1)
    assert_array_equal(x[0], TABLE[0] + 1)


def test_indexing_goes_on_when_the_server_has_forgotten_its_graphs(gated):
    with opyard.connect(gated.url) as yard:
        x, expected = yard.put(TABLE), TABLE.copy()
        for i in (2, 3, 4):
            add_to_row(x, i), add_to_row(expected, i)
            gated.engine.planner.forget_plans()
            gated.engine.planner.graphs.discard_if(lambda _: True)
            gc.collect()
        trips = yard.traffic.round_trips
        x[5] = expected[5] = 0
        assert yard.traffic.round_trips - trips == 3  # a refusal, the upload and the call
        assert_array_equal(x, expected)


@pytest.mark.parametrize(
    ("key", "value", "kind", "message"),
    [
        (9, 1, IndexError, "Index 9 is out of bounds for axis 0 with size 4"),
        (np.s_[1, -5], 1, IndexError, "Index -5 is out of bounds for axis 1 with size 3"),
        (np.s_[1:3], np.ones(2), ValueError, r"shape \(2,\) do not broadcast to \(2, 3\)"),
        (2, 300, OverflowError, "300"),
    ],
)
def test_a_bad_write_names_its_own_numbers_and_no_node(yard, key, value, kind, message):
    x = yard.put(np.zeros((4, 3), np.uint8))
    with pytest.raises(kind, match=message) as raised:
        x[key] = value
    assert "Node" not in str(raised.value)
    assert not x.numpy().any()
