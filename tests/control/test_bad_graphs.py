"""Malformed regions and lengths get a typed error, and no loop or length gets past a limit."""

import numpy as np
import pytest

import opyard
from control.graphs import Nodes, Uploaded, graph, region, second, written
from server.doors import array_of, open_door, refused
from support.servers import ServerProcess, server_thread

X = np.arange(5, dtype=np.float32)
SAME = region(lambda g, x: x)
NEVER = region(lambda g, x: g.less(1, 0))
WITH_A_VARIABLE = {
    "graph": {
        "nodes": [
            {"name": "w", "op": "variable", "kwargs": {"id": "a"}},
            *graph(lambda g, x: x)["nodes"],
        ]
    }
}


def upto(g, x, k):
    return g.slice(x, [[None, k, None]])


def looping(step, length=2):
    """Twice, on the state `x` and a count from 0."""
    body = region(lambda g, i, x: [g.add(i, 1), step(g, x, i)])
    return lambda g, x: second(g.scan([0, x], body, 2, length=length))


MALFORMED = {
    "1 inputs, for 2 operands": lambda g, x: next(g.while_loop([x, x], NEVER, SAME)),
    "must give 1 values, not 2": lambda g, x: next(
        g.while_loop([x], NEVER, region(lambda g, x: [x, x]))
    ),
    "must give 1 values, not 0": lambda g, x: next(
        g.cond([True, x], region(lambda g, x: []), SAME)
    ),
    "gives one value, not 2": lambda g, x: next(
        g.while_loop([x], region(lambda g, x: [x, x]), SAME)
    ),
    r"condition is one value, not float32\[5\]": lambda g, x: next(g.while_loop([x], SAME, SAME)),
    "is the flag, and there is none": lambda g, x: next(g.cond([], SAME, SAME)),
    "must keep each shape": looping(lambda g, x, i: g.concat([x, x])),
    "must keep each dtype": looping(lambda g, x, i: g.astype(x, "int8")),
    "at odds with carried=2": lambda g, x: next(g.while_loop([x], NEVER, SAME, 2)),
    "at odds with carried=0 and scanned=-1": lambda g, x: next(g.scan([x], SAME, 0, -1)),
    "needs a length": lambda g, x: next(g.scan([x], SAME, 1)),
    r"not negative, unlike \[-1\]": looping(lambda g, x, i: x, length=-1),
    r"unlike \[5, 4\]": lambda g, x: next(g.scan([x], SAME, 0, 1, length=4)),
    "which a 0-d array lacks": lambda g, x: next(g.scan([g.sum(x)], SAME, 0, 1)),
    "No signature of cond": lambda g, x: next(g.cond([True, x], SAME, [SAME])),
    "No signature of add": lambda g, x: g.add(x, SAME),
    "has no variables": lambda g, x: next(g.cond([True, x], WITH_A_VARIABLE, SAME)),
    "cannot write to an array": looping(lambda g, x, i: g.assign(x, x)),
    "a shape that its data decides": lambda g, x: next(
        g.cond([True, x], *[region(lambda g, x: next(g.nonzero(x)))] * 2)
    ),
    "cannot pass through a while_loop": lambda g, x: next(
        g.gradient(g.sum(next(g.while_loop([x], NEVER, region(lambda g, x: g.sin(x))))), [x])
    ),
    "cannot decide an axis": looping(lambda g, x, i: g.cumulative_sum(x, axis=i)),
    "axis 1 is out of bounds": lambda g, x: g.length(x, 1),
    "No signature of zeros": lambda g, x: g.zeros([g.sum(x)]),
    r"\(-1,\) has a negative length": lambda g, x: g.zeros([g.subtract(g.argmax(x), 5)]),
    "step cannot be zero": lambda g, x: g.slice(x, [[None, None, g.argmin(x)]]),
    "Index 5 is out of bounds": lambda g, x: g.slice(x, [g.add(g.argmax(x), 1)]),
    "Index -6 is out of bounds": looping(lambda g, x, i: g.add(x, g.slice(x, [g.subtract(-5, i)]))),
    "out of bounds for an axis of length 5": looping(
        lambda g, x, i: g.add(x, g.take(x, g.add(i, 4)))
    ),
    r"float32\[5\] and then float32\[4\]": looping(lambda g, x, i: upto(g, x, g.subtract(5, i))),
    r"shapes \(5,\) and \(3,\)": looping(
        lambda g, x, i: g.add(x, upto(g, x, g.subtract(5, g.multiply(i, 2))))
    ),
}


@pytest.mark.parametrize("cause", MALFORMED)
def test_the_error_names_its_cause_and_its_node(door, cause):
    with pytest.raises(opyard.Error, match=cause) as caught:
        Uploaded(door, graph(MALFORMED[cause]))(X, fuse=False)
    assert 400 <= caught.value.status < 500 and caught.value.context["node"]


def test_a_stored_body_with_a_variable_in_a_region_opens_and_fails_only_when_called(door):
    """Earlier releases stored such a body."""
    door("PUT /v1/ops/looped.variable", body=graph(MALFORMED["has no variables"]))
    with refused(422, "has no variables"):
        door("POST /v1/ops/looped.variable/run", args=[X])
    door("DELETE /v1/ops/looped.variable")


@pytest.mark.parametrize("way", ["json", "msgpack"])
def test_the_route_of_a_single_op_takes_regions(server, way):
    body = region(lambda g, total, row: [new := g.add(total, row), new])
    with open_door(way, server.url) as door:

        def scan(**kwargs):
            args = [[0, written(X)]]
            return door("POST /v1/ops/scan/run", args=args, kwargs=kwargs, options={"fuse": False})

        outputs = scan(body=body, carried=1, scanned=1, reverse=True)["outputs"]
        assert [array_of(each).tolist() for each in outputs] == [10, [10, 10, 9, 7, 4]]
        with refused(422, "nodes"):
            scan(body={"graph": {}}, carried=1, scanned=1)


SIZED = {
    "zeros": lambda g, k: g.zeros([k]),
    "outputs of a scan": lambda g, k: next(g.scan([], region(lambda g: g.zeros([4])), length=k)),
    "in a loop": lambda g, k: next(
        g.scan([k], region(lambda g, k: g.sum(g.ones([k], "int64"))), 1, length=1)
    ),
}


@pytest.mark.parametrize("name", SIZED)
def test_a_length_from_data_cannot_ask_for_more_memory_than_there_is(door, name):
    run = Uploaded(door, graph(SIZED[name]))
    (first,) = run(np.asarray(3), fuse=False)
    for length in (2**44, 2**57, 2**63 - 1):
        with refused(413, "memory", opyard.LimitExceeded):
            run(np.asarray(length), fuse=False)
    np.testing.assert_array_equal(run(np.asarray(3), fuse=False)[0], first)


def nest(depth, innermost=lambda g, x: g.add(x, 0.5)):
    """Each loop's state is a Python number at first, so the first trace of each is not its last."""

    def function(g, x):
        if not depth:
            return innermost(g, x)
        return g.add(next(g.scan([0], {"graph": nest(depth - 1, innermost)}, 1, length=1)), x)

    return graph(function)


def test_graphs_nest_as_deep_as_the_limit_and_no_deeper(door):
    assert Uploaded(door, nest(16))(X, fuse=False)[0].tolist() == (X + 0.5).tolist()
    with refused(413, "at most 16 deep.*--max-graph-nesting"):
        Uploaded(door, nest(17))


def wrapped(depth, innermost):
    def function(g, x):
        if not depth:
            return innermost(g, x)
        return next(g.scan([x], {"graph": wrapped(depth - 1, innermost)}, 1, length=1))

    return graph(function)


def test_an_op_runs_the_version_of_a_callee_in_its_loop_that_it_was_registered_with(door):
    door("PUT /v1/ops/looped.inner", body=graph(lambda g, x: g.negative(x)))
    door("PUT /v1/ops/looped.outer", body=wrapped(2, lambda g, x: g.call("looped.inner", x)))
    door("PUT /v1/ops/looped.inner", body=graph(lambda g, x: g.square(x)), replace=True)
    run = Uploaded(door, graph(lambda g, x: g.call("looped.outer", x)))
    assert run(X, fuse=False)[0].tolist() == (-X).tolist()
    with refused(409, "used by looped.outer"):
        door("DELETE /v1/ops/looped.inner")
    for name in ("outer", "inner"):
        door(f"DELETE /v1/ops/looped.{name}")


@pytest.mark.heavy
def test_the_deepest_graph_around_the_deepest_ops_fits_the_stack(data_dir):
    def calling(depth, callee):
        return wrapped(depth, lambda g, x: g.call(callee, x))

    with (
        ServerProcess(data_dir, "--max-graph-nesting", 16) as server,
        open_door("stream", server.url) as door,
    ):
        door("PUT /v1/ops/deep.l0", body=calling(5, "negative"))
        for at in range(1, 12):
            door(f"PUT /v1/ops/deep.l{at}", body=calling(1, f"deep.l{at - 1}"))
        run = Uploaded(door, calling(16, "deep.l11"))
        for x in (X, X[1:]):
            assert run(x)[0].tolist() == (-x).tolist()
        assert max(step["depth"] for step in run.ask("explain", X)["steps"]) == 32
        with refused(413, "nest at most 16 deep, with its callees'"):
            door("PUT /v1/ops/deep.more", body=calling(12, "deep.l0"))


def test_tracing_loops_again_and_again_counts_against_the_limit_on_values(data_dir, monkeypatch):
    """Each value of the state gets its dtype from the one before, one trace later."""

    def passing_on(depth, count=12):
        nodes = Nodes()
        state = [nodes.input() for _ in range(count)]
        first = nodes.astype(state[0], "float32")
        if depth:
            first = next(nodes.scan([0] * count, {"graph": passing_on(depth - 1)}, count, length=1))
        return nodes.giving(first, *state[:-1])

    monkeypatch.setattr("opyard_service.ir.builder.MAX_VALUES", 3000)
    with (
        server_thread(data_dir) as (url, _),
        open_door("stream", url) as door,
        refused(413, "at most 3,000 values"),
    ):
        Uploaded(door, passing_on(8))(*[0] * 12)


def test_a_body_is_checked_inside_its_loops_when_it_is_registered(door):
    body = graph(looping(lambda g, x, i: g.multiply(x, {"attribute": "rate"})))
    with refused(422, "the attribute 'rate', which attrs lacks"):
        door("PUT /v1/ops/control.unchecked", body=body)
