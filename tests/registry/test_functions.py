"""Overloads, and the two ways in which a call finds one."""

import httpx
import numpy as np
import pytest

from opyard import Array, InvalidCall, Rejected, Spec
from opyard._array.symbol import xp
from opyard_service.registry.declarations import Library
from registry.declaring import X, mark_of, marker, unary

library = Library()


# The overloads come before their op, and before the op that they call.
@library.function("t.pick")
def by_int(x: Array, n: int):
    return xp["t.one"](x)


@library.function("t.pick")
def by_float(x: Array, n: float):
    return xp["t.two"](x)


@library.op("t.pick")
def pick(x: Spec, n: str) -> Spec:
    return x


@library.function("t.endless")
def endless(x: Array, n: int):
    return xp["t.endless"](x, n + 1)


marker(library, "t.pick", "own", 3)
unary(library, "t.endless")
for name, value in [("t.one", 1), ("t.two", 2)]:
    unary(library, name)
    marker(library, name, "own", value)


def run_in_a_graph(yard, function, *args):
    nodes = [
        {"name": "x", "op": "input"},
        {"name": "y", "op": function, "args": [{"ref": "x/out"}, *args]},
        {"name": "result", "op": "output", "args": [{"ref": "y/out"}]},
    ]
    with httpx.Client(base_url=yard.url, trust_env=False) as rest:
        stored = rest.post("/v1/graphs", json={"version": 1, "nodes": nodes}).raise_for_status()
        return rest.post(f"/v1/graphs/{stored.json()['id']}/run", json={"args": [[0.0]]}).json()


@pytest.mark.parametrize(("n", "mark"), [(1, 1), (1.5, 2), ("word", 3)])
def test_the_first_overload_that_binds_wins(own, n, mark):
    assert mark_of(own.ops["t.pick"](X, n)) == mark
    assert mark_of(own.jit(lambda x: own.ops["t.pick"](x, n=n))(X)) == mark


def test_an_exact_signature_passes_over_an_earlier_overload_that_would_bind(own):
    assert run_in_a_graph(own, "t.pick", 1)["outputs"][0]["data"] == [1]
    assert run_in_a_graph(own, "t.pick(Tensor, Float)", 1)["outputs"][0]["data"] == [2]
    assert run_in_a_graph(own, "t.pick(Tensor,Str)", 1)["code"] == "invalid_call"


def test_a_binary_op_has_a_signature_that_insists_on_a_number(own):
    tensor = {"ref": "x/out"}
    assert run_in_a_graph(own, "add(Tensor, Scalar)", 2)["outputs"][0]["data"] == [2]
    assert run_in_a_graph(own, "add(Tensor, Tensor)", tensor)["outputs"][0]["data"] == [0]
    assert "x2 must be Scalar" in run_in_a_graph(own, "add(Tensor, Scalar)", tensor)["detail"]


def test_an_unknown_signature_lists_the_known(own):
    problem = run_in_a_graph(own, "t.pick(Tensor, Bool)", True)
    assert problem["code"] == "not_found"
    assert "t.pick(Tensor, Int), t.pick(Tensor, Float), t.pick(Tensor, Str)" in problem["detail"]


def test_if_none_binds_each_overload_is_listed_with_its_reason(own):
    with pytest.raises(InvalidCall) as error:
        own.ops["t.pick"](X, [1])
    lines = str(error.value).splitlines()[1:]
    for line, kind in zip(lines, ["Int", "Float", "Str"], strict=True):
        assert line.startswith(f"  t.pick(x: Tensor, n: {kind}): n must be {kind}, not [1].")


def test_split_takes_a_count_or_positions(own):
    x = np.arange(6)
    assert [each.tolist() for each in own.ops.split(x, 2)] == [[0, 1, 2], [3, 4, 5]]
    assert [each.tolist() for each in own.ops.split(x, [2])] == [[0, 1], [2, 3, 4, 5]]


def test_a_function_that_calls_itself_without_end_is_stopped(own):
    with pytest.raises(Rejected, match="endless calls itself"):
        own.ops["t.endless"](X, 0)
