"""The edges that join a plan's steps."""

import collections
import itertools

import numpy as np
import pytest

import opyard
from support.native import new_op

pytestmark = pytest.mark.heavy

X = {"dtype": "float32", "shape": [4, 4]}


def edges(client, op, **options):
    """Each as "maker -> reader", or with ~> if it carries a view. A boxing goes by its kind."""
    call = {"args": [X], "options": {"fuse": False, **options}}
    plan = client.post(f"/ops/{op}/dataflow", json=call).json()
    explained = client.post(f"/ops/{op}/explain", json=call).json()
    assert {key: plan[key] for key in explained} == explained
    steps = [step["kernel" if step["op"] == "boxing" else "op"] for step in plan["steps"]]
    readers = [*zip(steps, plan["reads"], strict=True), *plan["outputs"].items()]
    return sorted(
        f"{'x' if each['kind'] == 'input' else steps[each['at']]} "
        f"{'~>' if each['is_view'] else '->'} {reader}"
        for reader, sources in readers
        for each in sources
    )


def chain(*names):
    return [f"{maker} -> {reader}" for maker, reader in itertools.pairwise(names)]


@pytest.fixture(scope="module")
def writer(site):
    with opyard.connect(site.url) as yard:
        yield yard


def test_a_view_leads_to_what_it_is_of_although_memory_is_reused(api, writer):
    def body(x):
        second = np.sort(np.exp(x)[1:].T, axis=0)
        return np.tanh(second)[1:] + x.T[1:, 1:], second

    assert edges(api, new_op(writer, body)) == [
        "add -> out1",
        "copy -> sort",
        "exp ~> copy",
        "sort -> out2",
        "sort -> tanh",
        "tanh ~> add",
        "x -> exp",
        "x ~> add",
    ]


@pytest.mark.parametrize("device", ["cpu", "cluster"])
def test_a_loop_and_a_branch_read_their_flags_and_what_their_regions_give(api, writer, device):
    def body(x):
        def step(y):
            return opyard.cond(y.max() > 0, np.sin, np.cos, y)

        return np.tanh(opyard.while_loop(lambda y: y.min() < 0, step, np.exp(x)))

    assert edges(api, new_op(writer, body), device=device) == sorted(
        [
            *chain("x", "exp", "min", "less", "while_loop", "tanh", "out"),
            *(each for op in ("sin", "cos") for each in chain("exp", op, "cond")),
            *chain("exp", "max", "greater", "cond"),
            *chain("cond", "copy", "while_loop"),
        ]
    )


def test_a_read_of_a_loops_state_is_told_from_one_of_what_it_captures(api, writer):
    def body(x):
        step = np.exp(x)
        return opyard.while_loop(lambda y: y.min() < 0, lambda y: np.hypot(y, step), np.sin(x))

    call = {"args": [X], "options": {"fuse": False}}
    plan = api.post(f"/ops/{new_op(writer, body)}/dataflow", json=call).json()
    ops = [step["op"] for step in plan["steps"]]
    reads = plan["reads"][ops.index("hypot")]
    assert {ops[each["at"]]: each["is_state"] for each in reads} == {"sin": True, "exp": False}


def test_a_plan_for_symbolic_lengths_has_the_same_edges(api, writer):
    op = new_op(writer, lambda x: np.tanh(np.exp(x)[1:]) + np.sin(x)[:-1])
    expected = edges(api, op)
    for rows in (2, 3):
        writer.using(fuse=False).ops[op](np.ones((rows, 4), np.float32))
    call = {"args": [X], "options": {"fuse": False}}
    assert "in0 is float32[n0,4]" in api.post(f"/ops/{op}/dataflow", json=call).json()["guards"]
    assert edges(api, op) == expected


@pytest.mark.parametrize(
    ("start", "goal", "between"),
    [
        (["S(0)"], ["B"], ["all-gather", "concat"]),
        (["B"], ["S(0)"], ["slice"]),
        (["B", [0]], ["B", [1]], ["send", "repeat"]),
        (["S(0)"], ["S(1)"], ["slice", "copy", "all-to-all", "concat"]),
    ],
)
def test_on_a_cluster_a_value_goes_by_way_of_its_boxing(api, writer, start, goal, between):
    def body(x):
        first = np.exp(writer.ops.to_sbp(x, *start, fixed=True))
        return np.sin(writer.ops.to_sbp(first, *goal, fixed=True))

    expected = chain("x", "exp", *between, "sin", "out")
    assert edges(api, new_op(writer, body), device="cluster") == sorted(expected)


def test_a_step_that_reads_a_value_both_ways_has_both_edges(api, writer):
    def body(x):
        rows = np.exp(writer.ops.to_sbp(x, "S(0)", fixed=True))
        return writer.ops.to_sbp(rows, "S(0)", fixed=True) @ writer.ops.to_sbp(rows, "B")

    expected = [*chain("x", "exp", "all-gather", "concat", "matmul", "out"), "exp -> matmul"]
    assert edges(api, new_op(writer, body), device="cluster") == sorted(expected)


def test_in_every_ops_plan_each_step_follows_its_makers_and_leads_to_an_output(api, writer):
    planned = collections.Counter()
    for op in (name for name in writer.ops if "." not in name):
        call = api.get(f"/ops/{op}/example").json()["example"]["large"]
        for device in ("cpu", "cuda", "cluster"):
            options = {"fuse": False, "device": device, "suppose": True}
            reply = api.post(f"/ops/{op}/dataflow", json={**call, "options": options})
            if device != "cpu" and reply.is_client_error:
                continue
            assert reply.is_success, f"{op}: {reply.text}"
            planned[device] += 1
            plan, read = reply.json(), set()
            ops = [step["op"] for step in plan["steps"]]
            ends = [(len(plan["steps"]), sources) for sources in plan["outputs"].values()]
            for at, sources in (*enumerate(plan["reads"]), *ends):
                makers = {each["at"] for each in sources if each["kind"] == "step"}
                is_control = at < len(ops) and ops[at] in ("while_loop", "cond")
                assert is_control or all(maker < at for maker in makers), (op, device)
                read |= makers
            if ends and op != "assign":  # else it ends in a length, or in a write
                assert read == set(range(len(plan["steps"]))), (op, device)
    assert min(planned["cuda"], planned["cluster"]) > planned["cpu"] / 2
