"""`while_loop`, `cond` and `scan` from Python, with plain Python loops as the oracle."""

import collections

import numpy as np
import pytest

import opyard
from opyard import cond, scan, while_loop
from support.servers import ServerProcess
from support.stores import command

RNG = np.random.default_rng(0)
X = RNG.standard_normal((5, 3))
W = RNG.standard_normal((3, 3)) / 2
Pair = collections.namedtuple("Pair", "low high")


def assert_close(found, expected):
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        found, expected = list(found.values()), list(expected.values())
    if expected is None:
        assert found is None
    elif isinstance(expected, tuple | list):
        assert type(found) is type(expected)
        for ours, theirs in zip(found, expected, strict=True):
            assert_close(ours, theirs)
    else:
        np.testing.assert_allclose(np.asarray(found), np.asarray(expected), 1e-6, strict=True)


@pytest.fixture(params=["jit", "resident", "numpy"])
def run(request, unfused):
    def call(function, *args):
        if request.param == "jit":
            return unfused.jit(function)(*args)
        return function(*(map(unfused.put, args) if request.param == "resident" else args))

    return call


def test_a_while_loop_carries_a_nested_state(run):
    def halved(x):
        def step(state):
            low, high = state["pair"]
            return {"pair": Pair(high / 2, low / 2), "none": None, "steps": state["steps"] + 1}

        first = {"steps": 0, "pair": Pair(x, x + 1), "none": None}
        return while_loop(lambda state: abs(state["pair"].low).max() > 0.1, step, first)

    steps, low, high = 0, X, X + 1
    while abs(low).max() > 0.1:
        steps, low, high = steps + 1, high / 2, low / 2
    assert_close(run(halved, X), {"steps": steps, "pair": Pair(low, high), "none": None})


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("rows", [0, 5])
def test_a_scan_stacks_its_outputs(run, rows, reverse):
    def recurrent(x):
        def step(h, row):
            h = np.tanh(h @ W + row["x"])
            return h, (h, h.sum())

        return scan(step, np.zeros(3), {"x": x}, reverse=reverse)

    h, hs = np.zeros(3), np.zeros((rows, 3))
    for at in range(rows)[:: -1 if reverse else 1]:
        hs[at] = h = np.tanh(h @ W + X[at])
    assert_close(run(recurrent, X[:rows]), (h, (hs, hs.sum(axis=1))))


def test_a_cond_runs_only_one_branch(run):
    def picked(x, at):
        return cond(at < 5, lambda x, at: (x[at], 1), lambda x, _: (x.sum(axis=0), 2), x, at)

    assert_close(run(picked, X, np.array(3)), (X[3], 1))
    assert_close(run(picked, X, np.array(7)), (X.sum(axis=0), 2))


def test_they_nest_and_close_over_what_is_outside(run):
    def collatz(starts):
        def count(total, start):
            def step(state):
                n, steps = state
                return cond(n % 2, lambda: 3 * n + 1, lambda: n // 2), steps + 1

            steps = while_loop(lambda state: state[0] != 1, step, (start, 0))[1]
            return total + steps * starts[0], steps

        return scan(count, 0, starts)

    assert_close(run(collatz, np.array([3, 1, 6, 27])), (3 * 126, np.array([7, 0, 8, 111])))


def test_a_python_number_takes_the_spec_of_what_replaces_it(run):
    def summed(x):
        def step(state, row):
            total, half = state
            return (total + row * half, half / 2), None

        (total, _), _ = scan(step, (0, 1), x)
        return total, np.shape(total)

    x = X.astype(np.float32)
    assert_close(run(summed, x), (sum(row / 2**at for at, row in enumerate(x)), (3,)))


def test_a_step_writes_to_its_own_state_and_not_to_the_first(run):
    def filled(x):
        def step(state):
            at, table = state
            table[at] = table[at - 1] + x[at]
            return at + 1, table

        return while_loop(lambda state: state[0] < 5, step, (1, x))[1], x

    assert_close(run(filled, X.copy()), (X.cumsum(axis=0), X))


def test_a_body_reads_a_resident_array_as_each_call_finds_it(yard):
    weights = yard.put(W)
    transposed = weights.T
    powered = yard.jit(lambda x: scan(lambda x, _: (x @ transposed, None), x, length=3)[0])
    assert_close(powered(X), X @ np.linalg.matrix_power(W.T, 3))
    weights *= 2
    assert_close(powered(X), X @ np.linalg.matrix_power(2 * W.T, 3))


def test_a_view_that_a_body_reads_after_a_write_is_still_good_afterwards(unfused):
    def function(x):
        y = x.copy()
        row = y[0]
        y *= 2
        return cond(x[0, 0] > 0, lambda: row + 1, lambda: row + 1) + row

    assert_close(unfused.jit(function)(X), 4 * X[0] + 1)


def test_a_loop_on_resident_arrays_is_one_call(unfused):
    def count_to(limit):
        x, before = unfused.put(np.array(0)), unfused.traffic.round_trips
        x = while_loop(lambda x: x < limit, lambda x: x + 1, x)
        return unfused.traffic.round_trips - before, x.item()

    count_to(1)
    assert count_to(300) == (count_to(2)[0], 300)


def test_gradients_pass_through_scan_and_cond(unfused):
    def unrolled(w, x):
        h = np.ones(3)
        for row in x:
            h = np.where(row[0] > 0, np.tanh(h @ w + row), h * row)
        return h.sum()

    def rolled(w, x):
        def step(h, row):
            return cond(row[0] > 0, lambda: np.tanh(h @ w + row), lambda: h * row), None

        return scan(step, np.ones(3), x)[0].sum()

    found, expected = (unfused.jit(opyard.grad(f, (0, 1)))(W, X) for f in (rolled, unrolled))
    assert_close(found, expected)
    halved = opyard.grad(lambda x: while_loop(lambda x: x > 1, lambda x: x / 2, x))
    with pytest.raises(opyard.Rejected, match="Use scan"):
        unfused.jit(halved)(np.array(5.0))


def test_each_step_draws_what_it_would_if_the_loop_were_written_out(unfused):
    def draw(seed):
        return unfused.ops.random_normal(seed, (4,))

    def rolled(seed):
        return scan(lambda _, __: (None, draw(seed)), None, length=3)[1], draw(seed)

    def unrolled(seed):
        return np.stack([draw(seed) for _ in range(3)]), draw(seed)

    found = unfused.jit(rolled)(np.array(7))
    assert_close(found, unfused.jit(unrolled)(np.array(7)))
    assert len(np.unique(found[0])) == 12


def newton(x, tolerance=1e-9, most=50):
    def step(state):
        root, steps = state
        return cond(x.min() > 0, lambda: (root + x / root) / 2, lambda: root * W[0, 0]), steps + 1

    def is_off(state):
        return (abs(state[0] ** 2 - x).max() > tolerance) & (state[1] < most)

    root, _ = while_loop(is_off, step, (x, 0))
    return scan(lambda total, row: (total + row @ W, total), 0.0, root)[0]


@pytest.mark.slow
def test_an_op_with_loops_survives_a_restart_and_an_export(data_dir, tmp_path):
    x, expected = abs(X), np.sqrt(abs(X)).sum(axis=0) @ W
    assert_close(newton(x), expected)
    with ServerProcess(data_dir) as server, opyard.connect(server.url) as yard:
        yard.register_op("control.kept", body=newton)
        server.stop()
        server.start()
        assert_close(yard.using(fuse=False).ops["control.kept"](x), expected)
        command("export", tmp_path / "ops.zip", "--url", server.url)
    with ServerProcess(data_dir) as server, opyard.connect(server.url) as yard:
        command("import", tmp_path / "ops.zip", "--url", server.url)
        assert_close(yard.using(fuse=False).ops["control.kept"](x), expected)


def test_the_body_of_an_op_has_loops(unfused):
    op = unfused.register_op("control.newton", body=newton)
    for x in (abs(X), abs(X[:2]), abs(X[:4])):
        assert_close(op(x), np.sqrt(x).sum(axis=0) @ W)
    assert_close(op(abs(X), most=0), abs(X).sum(axis=0) @ W)


def test_a_branch_that_the_lengths_rule_out_need_not_suit_them(unfused):
    def function(x):
        fourth = cond(x.shape[0] > 3, lambda: x[3], lambda: x.sum(axis=0))
        return fourth + cond(x.shape[0], lambda x: x.max(axis=0), lambda _: W[0], x)

    for run in (unfused.jit(function), unfused.register_op("control.fourth", function)):
        for n in (5, 4, 2, 0, 1):
            assert_close(run(X[:n]), function(X[:n]))


def test_a_mask_in_a_branch_of_an_op_may_stand_beside_a_captured_array(unfused):
    def function(x):
        return cond((x > 0).any(), lambda: x[x > 0].max(), lambda: np.float64(0))

    op = unfused.register_op("control.largest", function)
    for x in (X, -abs(X)):
        assert_close(op(x), function(x))


def test_a_step_may_give_a_length_that_its_data_decides(run):
    def step(total, row):
        return total + row[row > 0].shape[0], row[row < 0].shape[0]

    total, counts = run(lambda x: scan(step, 0, x), X)
    assert (int(total), counts.tolist()) == ((X > 0).sum(), (X < 0).sum(axis=1).tolist())


def test_the_count_of_steps_may_come_from_data(run):
    def doubled(x, steps):
        return scan(lambda x, _: (2 * x, x.sum()), x, length=steps)

    assert_close(run(doubled, X, np.array(3)), (8 * X, X.sum() * np.array([1.0, 2, 4])))


def test_a_step_takes_a_gradient_at_any_length(unfused):
    def descended(x):
        slope = opyard.grad(lambda w: ((x @ w - 1) ** 2).sum() / x.shape[0])
        return scan(lambda w, _: (w - 0.1 * slope(w), None), np.zeros(3), length=4)[0]

    jitted = unfused.jit(descended)
    for x in (X, X[:3], X[:4]):
        w = np.zeros(3)
        for _ in range(4):
            w -= 0.2 * x.T @ (x @ w - 1) / len(x)
        assert_close(jitted(x), w)


def test_an_ops_attributes_and_lengths_steer_its_loops(unfused):
    def body(x, steps=2, start=1.5):
        scale = scan(lambda s, _: (s * 2, None), start, length=steps + 1)[0]
        return cond(x.shape[0] > 3, lambda x, s: x * s, lambda x, s: x - s, x, scale)

    op = unfused.register_op("control.steered", body=body)
    for x in (X.astype(np.float32), X[:2].astype(np.float32)):
        assert_close([op(x), op(x, 4, 0.25)], [body(x), body(x, 4, 0.25)])


def first_step(step):
    return lambda x: while_loop(lambda state: state[0] < 1, step, (0, x))


@pytest.mark.parametrize(
    ("step", "error", "message"),
    [
        (lambda s: [1, s[1]], TypeError, "state must be a tuple of 2, and is a list of 2"),
        (lambda s: (1, {"x": s[1]}), TypeError, r"state\[1\] must be an array.*keys \['x'\]"),
        (lambda s: None, TypeError, "state must be a tuple of 2, and is None"),
        (lambda s: (1, "x"), TypeError, r"state\[1\] must be an array or a number, and is a str"),
        (lambda s: (1, s[1][1:]), ValueError, r"value 1 is float64\[5,3\] and then float64\[4,3\]"),
        (lambda s: (1, s[1] > 0), TypeError, "value 1 is float64.* and then bool"),
    ],
)
def test_a_step_must_keep_its_state_alike(run, step, error, message):
    with pytest.raises(error, match=rf"test_python.py:\d+: .*{message}"):
        run(first_step(step), X)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: cond(x > 0, lambda: 1, lambda: 2), "A condition is one value"),
        (lambda x: while_loop(lambda x: None, abs, x), "What keep_going gives must be an array"),
        (lambda x: scan(lambda s, row: s + row, x[0], x), "must be a pair"),
        (lambda x: scan(lambda s, _: (s, s), x[0], x, length=4), "needs one length"),
        (lambda x: scan(lambda s, _: (s, s), x), "needs (a|one) length"),
        (lambda x: scan(lambda s, _: (s, s), x, x.sum()), "axis 0"),
    ],
)
def test_other_mistakes_name_their_line(run, function, message):
    with pytest.raises(opyard.InvalidCall, match=rf"test_python.py:\d+: .*{message}"):
        run(function, X)


def test_an_error_inside_a_body_names_its_own_line(unfused):
    def step(x, _):
        return x @ np.ones((4, 4)), None

    line = step.__code__.co_firstlineno + 1
    for then in (lambda x: x, np.shape):
        with pytest.raises(ValueError, match=f"test_python.py:{line}: "):
            unfused.jit(lambda x, then=then: then(scan(step, x, length=2)[0]))(X)


def test_branches_must_agree(unfused):
    for other, message in ((lambda x: (x,), "result must be an array"), (np.sum, "each shape")):
        with pytest.raises(opyard.InvalidCall, match=rf"test_python.py:\d+: .*{message}"):
            unfused.jit(lambda x, other=other: cond(x[0, 0] > 0, abs, other, x))(X)


def test_a_body_cannot_write_outside_itself(unfused):
    resident = unfused.put(X)

    def function(x, is_resident):
        outer = resident if is_resident else x.copy()
        return scan(lambda s, row: (outer[0].fill(1) or s, None), 0, x)

    for is_resident in (False, True):
        with pytest.raises(ValueError, match=r"py:\d+: This writes to an array from outside the"):
            unfused.jit(function)(X, is_resident)
    assert_close(resident, X)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: cond(x[0, 0] > 0, lambda x: x.fill(0), lambda x: x.fill(0), x),
        lambda x: scan(lambda s, row: (s, row.fill(0)), 0, x),
        lambda x: while_loop(lambda x: x.fill(0) or False, abs, x),
    ],
)
def test_operands_and_rows_are_read_only(run, function):
    with pytest.raises(ValueError, match=r"cannot be written to|read-only"):
        run(function, X.copy())


def test_a_value_cannot_leak_out_of_a_body(unfused):
    def function(x):
        leaked = []
        scan(lambda s, row: (s, leaked.append(row * 2)), x, x)
        return leaked[0]

    with pytest.raises(
        ValueError, match=r"changes a list from outside the step of a scan \(.*test_python.py"
    ):
        unfused.jit(function)(X)
