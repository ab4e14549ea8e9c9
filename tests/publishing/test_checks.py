"""Checks on real calls: faults that verification cannot see reach no caller."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import opyard
from support.native import DOUBLE, SMALL, each, native_server, new_op, publish, ran, usage_of
from support.waiting import eventually

MARK = 4321.25
"""A value that verification never draws."""
WRONG_ON_MARK = each(f"y[i] = x[i] == {MARK}f ? 0 : 2 * x[i]")
RARE = "in[0].ndim && in[0].shape[in[0].ndim - 1] * 3 == 129"
"""The width 43, which no trial has."""


def marked(*shape):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    x[..., -1] = MARK
    return x


@pytest.fixture(scope="module")
def native(open_server):
    with opyard.connect(open_server.url) as client:
        yield client


@pytest.fixture(scope="module")
def op(native):
    """Each test gives it a width of its own."""
    publish(native, op := new_op(native), WRONG_ON_MARK)
    return op


def kernels_in(yard, call):
    with yard.profile() as steps:
        result = call()
    return result, [step.kernel for step in steps]


def test_a_class_with_a_wrong_result_goes_to_the_next_kernel_and_others_stay(native, op):
    x = marked(3, 5)
    assert_array_equal(native.ops[op](x), 2 * x)
    assert ran(native, op, x[:, ::-1] * 0) != "mine@1"
    assert ran(native, op, np.ones((4, 5), np.float32)) != "mine@1"
    assert ran(native, op, np.ones((5, 3), np.float32)) == "mine@1"
    (kernel,) = native.kernels(op)
    assert f"wrong result on {op}(float32[3,5])" in kernel.notes[-1]
    assert "mine lost" in str(native.explain(op, x))
    with pytest.raises(opyard.NoKernel, match="wrong result"):
        native.using(kernel="mine").ops[op](x)
    native.enable_kernel(op, "mine")
    assert ran(native, op, np.ones((3, 5), np.float32)) == "mine@1"


def test_it_holds_in_a_fused_plan_that_writes(native, op):
    @native.jit
    def step(total, x):
        total += native.ops[op](np.abs(x)) + 1

    total, x = native.put(np.zeros(6, np.float32)), marked(6)
    assert "mine" in kernels_in(native, lambda: step(total, x))[1]
    assert_array_equal(total.numpy(), 2 * abs(x) + 1)
    assert "mine" not in kernels_in(native, lambda: step(total, x))[1]


def test_it_holds_on_every_step_of_a_loop(native, op):
    def doubled(rows):
        return opyard.scan(lambda _, row: (0, native.ops[op](row)), 0, rows)[1]

    x = marked(9, 7)
    result, kernels = kernels_in(native, lambda: native.jit(doubled)(x))
    assert "mine" in kernels
    assert_array_equal(result, 2 * x)


def test_each_length_of_a_symbolic_plan_is_a_class(native, op):
    traced = native.jit(lambda x: native.ops[op](x) + 1)
    for width in (10, 11, 12):
        traced(np.arange(width, dtype=np.float32))
    x = marked(13)
    result, kernels = kernels_in(native, lambda: traced(x))
    assert "mine" in kernels
    assert_array_equal(result, 2 * x + 1)
    uses = ["mine" in kernels_in(native, lambda n=n: traced(x[:n] * 0))[1] for n in (12, 13, 11)]
    assert uses == [True, False, True]


@pytest.mark.parametrize("scale", [0, pytest.param(1e-7, marks=pytest.mark.slow)])
def test_data_that_hides_a_fault_does_not_pass_a_class(native, scale):
    op, (x, b) = new_op(native, lambda x, b: 2 * x + b), marked(2, 44)[:, :-1]
    body = "const float *b = in[1].data;" + each(f"y[i] = ({RARE} ? -2 : 2) * x[i] + b[i]")
    when = f"{SMALL} and b.dtype == 'float32' and x.shape == b.shape and ndim == 1"
    publish(native, op, body, when=when)
    for first, second in ((x * scale, b * (scale or 1)), (x, b)):
        assert_array_equal(native.ops[op](first, second), 2 * first + second)
    assert usage_of(native, op)["mismatches"] == 1


def test_a_right_kernel_passes_on_the_zeros_of_a_warm_up(native, op):
    before = usage_of(native, op)["checks"]
    for _ in range(3):
        assert ran(native, op, np.zeros(14, np.float32)) == "mine@1"
    assert usage_of(native, op)["checks"] == before + 1
    native.enable_kernel(op, "mine")
    assert_array_equal(native.ops[op](x := marked(14)), 2 * x)


@pytest.mark.heavy
@pytest.mark.parametrize(("error", "mismatches"), [(0, 0), (0.01, 1)])
def test_cancellation_hides_no_fault_and_makes_none(native, error, mismatches):
    op = new_op(native, lambda x: np.sin(x / 3))
    publish(native, op, each(f"y[i] = sin(x[i] / 3.0) + ({RARE} ? {error} : 0)"))
    x = np.random.default_rng(0).normal(954 * np.pi, 0.01, 43).astype(np.float32)
    np.testing.assert_allclose(native.ops[op](x), np.sin(x.astype(float) / 3), atol=1e-4)
    assert usage_of(native, op)["mismatches"] == mismatches


def test_a_class_that_has_passed_is_sampled_now_and_again(native, op):
    def repeated(x, count):
        def step(state):
            return state[0] + 1, native.ops[op](state[1]) / 2

        return opyard.while_loop(lambda state: state[0] < count, step, (0, x))[1]

    x, traced, before = np.arange(15, dtype=np.float32), native.jit(repeated), usage_of(native, op)

    def since(count):
        return usage_of(native, op)[count] - before[count]

    while since("checks") < 2:
        assert_array_equal(traced(x, 2000), x)
    assert since("checks") <= 2 + since("calls") / 100


@pytest.mark.parametrize(
    ("fault", "says"),
    [
        pytest.param(each(f"if (i || !({RARE})) y[i] = 2 * x[i]"), "wrote nothing", id="unwritten"),
        pytest.param(
            f"{DOUBLE} if ({RARE}) y[n] = 0;", "past the end", id="overrun", marks=pytest.mark.heavy
        ),
    ],
)
def test_a_fault_that_drawn_values_show_too_disables_the_kernel(native, fault, says):
    publish(native, op := new_op(native), fault)
    x = np.arange(43, dtype=np.float32)  # whose first result may well be in fresh memory already
    assert_array_equal(native.ops[op](x), 2 * x)
    assert usage_of(native, op)["mismatches"] == 1
    eventually(lambda: not native.kernels(op)[0].available)
    assert says in native.kernels(op)[0].reason


def test_a_new_kernel_is_tried_on_the_shapes_of_recent_calls(native):
    native.ops[op := new_op(native)](np.ones(43, np.float32))
    with pytest.raises(opyard.Rejected, match=r"float32\[43\]"):
        publish(native, op, each(f"y[i] = ({RARE} ? 3 : 2) * x[i]"))


@pytest.mark.heavy
def test_one_callers_data_disables_nothing_and_is_kept_nowhere(tmp_path):
    data, log = tmp_path / "data", tmp_path / "log"
    with (
        log.open("w") as stderr,
        native_server(data, stderr=stderr) as server,
        opyard.connect(server.url) as yard,
    ):
        is_odd = f"{RARE} && x[0] > 777 && x[0] < 778 && x[0] == x[1] && x[2] == 0"
        publish(yard, op := new_op(yard), f"{DOUBLE} if ({is_odd}) y[0] = 0;")
        publish(yard, witness := new_op(yard), each(f"y[i] = ({RARE} ? 3 : 2) * x[i]"))
        x = np.full(43, 777.53125, np.float32)
        x[2] = 0
        for name in (op, witness):  # drawn values are tried in this order
            assert_array_equal(yard.ops[name](x), 2 * x)
        eventually(lambda: not yard.kernels(witness)[0].available)
        assert (yard.kernels(op)[0].available, usage_of(yard, op)["mismatches"]) == (True, 1)
    assert f"mine@1 of {op}@1 gave a wrong result" in log.read_text()
    for file in (log, *(path for path in data.rglob("*") if path.is_file())):
        assert not any(secret in file.read_bytes() for secret in (b"777.53", x[:2].tobytes()))


@pytest.mark.heavy
def test_an_index_that_wraps_beyond_all_trials_reaches_no_caller(native):
    when = "dtype == 'float32' and ndim == 3 and x.shape[-1] == 768"
    publish(native, op := new_op(native), each("y[i] = 2 * x[i & 0x7fffff]"), when=when)
    rng = np.random.default_rng(0)
    for rows in (341, 342):  # which round to the same power of two
        x = rng.random((32, rows, 768), np.float32)
        assert_array_equal(native.ops[op](x), 2 * x)
    assert [usage_of(native, op)[count] for count in ("calls", "mismatches")] == [1, 1]


@pytest.mark.heavy
def test_a_body_with_captured_arrays_serves_as_the_reference(native):
    table = np.full(100, 0.02, np.float32)

    def doubled(x):
        return x * (np.isnan(x[..., None]) * table + table).sum(-1).round()

    publish(native, op := new_op(native, doubled), WRONG_ON_MARK, when=f"{SMALL} and ndim == 1")
    assert_array_equal(native.ops[op](x := marked(9)), 2 * x)
    assert usage_of(native, op)["mismatches"] == 1


@pytest.mark.slow
def test_calls_by_a_kernel_merge_if_its_ops_body_keeps_rows_apart(native, op):
    publish(
        native,
        scaled := new_op(native, lambda x: x * len(x)),
        each("y[i] = x[i] * in[0].shape[0]"),
        f"{SMALL} and ndim == 2",
    )
    for rows in (1, 3):
        x = np.ones((rows, 2), np.float32)
        assert [ran(native, name, x) for name in (op, scaled)] == ["mine@1"] * 2
        merges = [native.explain(name, x).batching.max_size > 1 for name in (op, scaled)]
        assert merges == [True, False]
