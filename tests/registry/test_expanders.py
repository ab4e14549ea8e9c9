"""Composite ops run as their expansions, or stay whole and say why."""

import httpx
import numpy as np
import pytest

from opyard import NoKernel, Rejected
from opyard._array.symbol import xp
from opyard_service.registry.declarations import Library
from registry.declaring import X, mark_of, marker, ops_of, unary

library = Library()


def composite(name, *, when="True", kernel=False):
    unary(library, name)
    if kernel:
        marker(library, name, "whole", 99)
    return library.expander(name, when=when)


@composite("t.nested")
def negated_twice_over(x):
    return -xp["t.double"](x)


@composite("t.double", kernel=True)
def by_adding(x):
    return x + x


@composite("t.same")
def as_it_is(x):
    return x


@composite("t.validated", when="ndim == 2", kernel=True)
def of_matrices(x):
    return -x.mT.mT


@composite("t.matrices_only", when="ndim == 2 and dtype in floats")
def of_float_matrices(x):
    return -x.mT.mT


@composite("t.declining", kernel=True)
def unless_square(x):
    if x.ndim == 2 and x.shape[0] == x.shape[1]:
        raise ValueError("squares are hard.")
    return -x


@composite("t.misshapen", kernel=True)
def transposed(x):
    return -x.T


@composite("t.mistyped", kernel=True)
def halved(x):
    return x / 2


@composite("t.stranded")
def by_an_op_for_floats(x):
    return xp["t.floats"](x)


@composite("t.circular")
def by_itself_for_integers(x):
    return xp["t.circular"](x) if x.dtype.kind == "i" else -x


unary(library, "t.floats")
marker(library, "t.floats", "own", 1, when="dtype in floats")


def test_expansions_nest_and_outrank_a_default_kernel(own):
    np.testing.assert_array_equal(own.ops["t.nested"](X), -2 * X)
    plan = own.explain("t.nested", X)
    assert ops_of(plan) == ["add", "negative"]
    assert "t.double(float32[2,3]) was expanded by by_adding." in plan.notes


def test_an_expansion_fuses_with_its_neighbours(own):
    (step,) = own.jit(lambda x: abs(own.ops["t.nested"](x))).explain(X).steps
    assert step.ops == ["add", "negative", "abs"]


def test_an_expansion_may_be_its_input(own):
    np.testing.assert_array_equal(own.ops["t.same"](X), X)
    np.testing.assert_array_equal(np.asarray(own.ops["t.same"](own.put(X).T)), X.T)


@pytest.mark.parametrize(
    ("op", "expanded", "whole", "reason"),
    [
        ("t.validated", X, X[0], "it needs ndim == 2 (ndim is 1)."),
        ("t.declining", X, X[:, :2], "squares are hard."),
        ("t.misshapen", X[0], X, "it would give float32[3,2], and the op gives float32[2,3]."),
        ("t.mistyped", X, X.astype("i1"), "would give float64[2,3], and the op gives int8[2,3]."),
    ],
)
def test_an_op_that_is_not_expanded_stays_whole_and_explain_says_why(
    own, op, expanded, whole, reason
):
    assert op not in ops_of(own.explain(op, expanded))
    assert mark_of(own.ops[op](whole)) == 99
    plan = own.explain(op, whole)
    (note,) = plan.notes
    assert ops_of(plan) == [op]
    assert "stays whole" in note
    assert note.endswith(reason)


def test_an_op_with_no_kernel_says_why_it_was_not_expanded(own):
    with pytest.raises(NoKernel, match=r"no kernels(?s:.*)it needs ndim == 2 \(ndim is 1\)"):
        own.ops["t.matrices_only"](X[0])


def test_an_op_can_run_wherever_its_expansion_can(own):
    assert own.kernels("t.stranded") == []
    assert own.has_kernel("t.stranded")
    for dtype, runs in [("float64", True), ("int32", False)]:
        assert own.has_kernel("t.stranded", dtype=dtype) is runs
        assert own.has_kernel("t.stranded", X.astype(dtype)) is runs
        listing = httpx.get(f"{own.url}/v1/ops", params={"dtype": dtype}, trust_env=False).json()
        assert ("t.stranded" in [op["name"] for op in listing["ops"]]) is runs


def test_has_kernel_counts_an_expander_that_takes_only_some_shapes(own):
    assert own.has_kernel("t.matrices_only")
    assert not own.has_kernel("t.matrices_only", dtype="int32")
    assert not own.has_kernel("t.matrices_only", X[0])


def test_a_cycle_that_the_samples_hide_fails_only_the_calls_that_meet_it(own):
    with pytest.raises(Rejected, match="leads back to itself"):
        own.ops["t.circular"](X.astype(int))
    assert not own.has_kernel("t.circular", dtype="int64")
    assert own.has_kernel("t.circular", dtype="float32")


def test_the_values_of_an_expansion_have_names_of_their_own(own):
    plan = own.explain("mean", X.astype(int))
    names = [output.partition(":")[0] for step in plan.steps for output in step.outputs]
    assert len(set(names)) == len(names) == 3
