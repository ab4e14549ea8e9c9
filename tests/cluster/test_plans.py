"""Functions that were written for one device, on sharded arrays."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import opyard
from server.doors import graph_of
from support import models
from support.clusters import boxings, normal
from support.native import DOUBLE, SMALL, c_kernel, each, new_op, publish, usage_of

pytestmark = pytest.mark.heavy

SUMS = ("all-reduce", "reduce-scatter")


def test_a_run_with_no_boxing_is_one_fused_task_for_each_worker(yard):
    def chain(x):
        return (np.tanh(x) * x + 1).sum(axis=1)

    x = normal(100, 33)
    a, jitted = yard.put(x, sbp="S(0)"), yard.jit(chain)
    plan = jitted.explain(a)
    assert (plan.tasks, plan.bytes_moved, set(plan.sbp.values())) == (3, 0, {"S(0)"})
    with yard.profile() as steps:
        assert_allclose(jitted(a).numpy(), chain(x))
    assert [(step.op, list(step.workers)) for step in steps] == [("fused", [0, 1, 2])]
    assert steps[0].seconds > 0


@pytest.mark.parametrize("placement", [(0, 1), (0, 1, 2)], ids=str)
def test_a_network_split_by_columns_and_then_rows_has_one_sum(yard, placement):
    def network(x, w1, b1, w2, b2):
        return yard.ops.gelu(x @ w1 + b1) @ w2 + b2

    given = [normal(*shape, seed=5) for shape in [(16, 32), (32, 128), [128], (128, 32), [32]]]
    sbps = ["B", "S(1)", "S(0)", "S(0)", "B"]
    sharded = [yard.put(x, sbp=s, placement=placement) for x, s in zip(given, sbps, strict=True)]
    jitted = yard.jit(network, out="numpy")
    assert_allclose(jitted(*sharded), jitted(*given), atol=1e-12)
    (moving,) = [name for name, nbytes in boxings(jitted.explain(*sharded)) if nbytes]
    assert moving in SUMS


def test_a_data_parallel_training_step_matches_one_device(yard):
    def loss(weights, x, y):
        logs = yard.ops.log_softmax(np.tanh(x @ weights[0]) @ weights[1])
        return -np.take_along_axis(logs, y[:, None], axis=1).mean()

    def train(weights, x, y):
        value, gradients = opyard.value_and_grad(loss)(weights, x, y)
        for weight, gradient in zip(weights, gradients, strict=True):
            weight -= 0.5 * gradient
        return value

    x, y, start = normal(1001, 12), np.arange(1001) % 5, [normal(12, 20), normal(20, 5)]
    alone = [list(map(yard.put, start)), x, y]
    batch = [yard.put(each, sbp="S(0)") for each in (x, y)]
    spread = [[yard.put(each, sbp="B") for each in start], *batch]
    step = yard.jit(train, out="numpy")
    for _ in range(12):  # more than Dask is left to remember
        assert_allclose(step(*spread), step(*alone), rtol=1e-12)
    for ours, theirs in zip(spread[0], alone[0], strict=True):
        assert ours.sbp == "B"
        assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-12)
    # Only the gradients and the loss travel, and never the batch.
    assert step.explain(*spread).bytes_moved <= 4 * (sum(w.nbytes for w in start) + 8)


def test_the_search_looks_past_the_next_node(yard):
    """Running the first op as the input lies is free, but leaves a far larger value to move."""

    def spread_and_sort(x):
        return np.sort(x[:, :, None] * np.arange(50.0), axis=0)

    x = normal(6, 9)
    a, jitted = yard.put(x, sbp="S(0)"), yard.jit(spread_and_sort)
    assert boxings(jitted.explain(a)) == [("all-to-all", x.nbytes * 2 // 3)]
    assert_array_equal(jitted(a).numpy(), spread_and_sort(x))


def test_an_op_with_no_rule_runs_broadcast_and_explain_says_so(yard):
    a = yard.put(x := normal(6, 4), sbp="S(0)")
    plan = yard.explain("test.no_rule", a)
    assert "has no axis rule, so it runs broadcast" in str(plan)
    assert f"by all-gather, moving {2 * x.nbytes} bytes" in str(plan)
    result = yard.ops["test.no_rule"](a)
    assert result.sbp == "B"
    assert_array_equal(result.numpy(), x)


@pytest.mark.parametrize(("second", "gathers"), [("test.no_rule", 1), ("test.unshared", 2)])
def test_readers_share_a_conversion_unless_their_op_opts_out(yard, second, gathers):
    def twice(x):
        whole = yard.ops["test.no_rule"](x)
        return yard.ops[second](x) + whole if gathers > 1 else np.linalg.det(x) + whole

    a = yard.put(x := normal(6, 6), sbp="S(0)")
    assert boxings(yard.jit(twice).explain(a)) == [("all-gather", 2 * x.nbytes)] * gathers


@pytest.mark.parametrize(
    ("op", "hint", "sbp"), [("exp", "", "S(0)"), ("exp", ":S1", "S(1)"), ("exp", ":B", "B")]
)
def test_a_hint_decides_how_an_input_is_taken(rest, op, hint, sbp):
    result = run_hinted(rest, op, hint).json()["outputs"][0]
    assert result["sbp"] == sbp
    assert_allclose(rest.get(f"/v1/tensors/{result['id']}").json()["data"], np.exp(np.ones(36)))


def test_a_hint_may_forbid_boxing(rest):
    assert run_hinted(rest, "exp", "|disable-boxing").status_code == 200
    for op, hint in [("det", "|disable-boxing"), ("det", ":S0")]:
        refusal = run_hinted(rest, op, hint)
        assert refusal.status_code == 422
        assert "A hint forbids boxing" in refusal.json()["detail"]


def run_hinted(rest, op, hint):
    a = rest.post("/v1/tensors", json={"data": np.ones((6, 6)).tolist(), "sbp": "S(0)"}).json()
    graph = rest.post("/v1/graphs", json={"nodes": graph_of(op, {"ref": f"x/out{hint}"})}).json()
    call = {"args": [{"id": a["id"]}], "options": {"keep": True}}
    return rest.post(f"/v1/graphs/{graph['id']}/run", json=call)


def test_an_imported_model_runs_on_a_split_batch(yard):
    proto = models.model(
        """(float[n, 3, 8, 8] x) => (float[n, 5] y) {
            c = Conv <pads = [1, 1, 1, 1]> (x, filters)
            r = Relu (c)
            f = Flatten (r)
            m = MatMul (f, w)
            y = Softmax (m)
        }""",
        filters=models.normal(4, 3, 3, 3),
        w=models.normal(256, 5) / 16,
    )
    model, x = models.load(yard, proto), models.normal(7, 3, 8, 8)
    a = yard.put(x, sbp="S(0)")
    models.assert_matches(lambda _: model(a).numpy(), proto, x)
    assert (model(a).sbp, yard.jit(model).explain(a).bytes_moved) == ("S(0)", 0)


def test_workers_have_what_is_published_once_they_run(yard):
    op, x = new_op(yard), models.normal(6, 4)
    a = yard.put(x, sbp="S(0)")
    assert_array_equal(yard.ops[op](a).numpy(), x + x)
    crashing = "if (n > 1 && x[0] == 1001 && x[1] == 1001) *(volatile int *)0 = 1;"
    wrong = "if (n > 1 && x[0] == 1002 && x[1] == 1002) y[0] = 0;"
    yard.register_kernel(
        op, "c", c_kernel(crashing + DOUBLE + wrong), when=SMALL, priority="optimized"
    )
    with yard.profile() as steps:
        doubled = yard.ops[op](a)
    assert ([step.kernel for step in steps], doubled.sbp) == (["c"], "S(0)")
    assert_array_equal(doubled.numpy(), x + x)
    marked = np.full((6, 5), 1002, np.float32)
    assert_array_equal(yard.ops[op](yard.put(marked, sbp="S(0)")).numpy(), 2 * marked)
    assert "wrong result" in yard.kernels(op)[0].notes[0]
    assert usage_of(yard, op, "c")["calls"] == len(a.placement)
    with pytest.raises(opyard.KernelFailed):
        yard.ops[op](yard.put(np.full_like(x, 1001), sbp="S(0)"))
    with pytest.warns(UserWarning, match="The kernel c gets no calls"):
        yard.register_op(op, lambda x: x * x, replace=True)
    assert_array_equal(yard.ops[op](a).numpy(), x * x)


def test_a_kernel_gets_no_shards_of_an_axis_whose_length_its_op_reads(yard):
    op, x = new_op(yard, lambda x: x * len(x)), models.normal(6, 4)
    publish(yard, op, each("y[i] = x[i] * in[0].shape[0]"), f"{SMALL} and ndim == 2")
    assert_array_equal(yard.ops[op](yard.put(x, sbp="S(0)")).numpy(), x * 6)


@pytest.mark.parametrize(("last", "in_flight"), [("copy", 2), ("test.one_buffer", 1)])
def test_micro_batches_flow_through_stages_with_few_in_flight(yard, tmp_path, last, in_flight):
    log, file = yard.ops["test.log"], tmp_path / "log"
    x, w1, w2 = normal(64, 8), normal(8, 16), normal(16, 4)
    first, second = yard.put(w1, placement=[0]), yard.put(w2, placement=[1])

    def stages(x):
        hidden = log(np.tanh(x @ first), str(file), "(")
        return yard.ops[last](log(hidden @ second, str(file), ")"))

    pipeline = yard.jit(stages, micro_batches=8, batch_args=[0])
    result = pipeline(yard.put(x, placement=[0]))
    assert result.placement == (1,)
    assert_allclose(result.numpy(), np.tanh(x @ w1) @ w2)
    depths = np.cumsum([1 if mark == "(" else -1 for mark in file.read_text()])
    assert len(depths) == 16 and depths.max() <= in_flight
    sent = boxings(pipeline.explain(yard.put(x, placement=[0])))
    assert sent == [("send", 8 * 16 * 8)] * 8


def test_micro_batches_of_a_split_batch_stay_split(yard):
    def gradient(w, x):
        return opyard.grad(lambda w: np.tanh(x @ w).mean())(w)

    x, w = normal(301, 2), normal(2, 3)
    given = yard.put(w, sbp="B"), yard.put(x, sbp="S(0)")
    in_pieces = yard.jit(gradient, micro_batches=4, batch_args=[1])
    assert_allclose(in_pieces(*given).numpy(), yard.jit(gradient)(w, x))
    assert in_pieces.explain(*given).bytes_moved < x.nbytes
