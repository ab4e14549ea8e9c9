"""Which kernel runs, and what a caller is told when none can."""

import numpy as np
import pytest

from opyard import NoKernel, NotFound, Spec
from opyard._core.dtypes import FLOATS
from opyard_service.registry.declarations import EXPERIMENTAL, FALLBACK, OPTIMIZED, Library, planner
from opyard_service.registry.launch import Launch
from registry.declaring import X, mark_of, marker, ops_of, unary

library = Library()

# These come before their op.
marker(library, "t.ranked", "fallback", 1, priority=FALLBACK)
marker(library, "t.ranked", "default", 2, when="dtype in floats")
marker(library, "t.ranked", "between", 3, priority=7, when="dtype in floats and ndim == 2")
marker(library, "t.ranked", "optimized", 4, priority=OPTIMIZED, when="size >= 100")
marker(library, "t.ranked", "experimental", 5, priority=EXPERIMENTAL)
marker(library, "t.ranked", "elsewhere", 6, priority=50, device="cuda")
marker(library, "t.ranked", "missing", 7, priority=50, unavailable="it needs a library")
unary(library, "t.ranked")

unary(library, "t.tied")
marker(library, "t.tied", "zeta", 1)
marker(library, "t.tied", "alpha", 2)

unary(library, "t.bare")

unary(library, "t.picky")
marker(library, "t.picky", "floats", 1, when="ndim > 0 and dtype in floats")
marker(library, "t.picky", "large", 2, when="dtype == 'int32' and size >= 4096")

unary(library, "t.unsampled", dtypes=FLOATS, sample_rule=None)
marker(library, "t.unsampled", "any", 1)

marker(library, "exp", "tuned", 8, priority=OPTIMIZED, when="size == 7")
marker(library, "exp", "modest", 9, priority=OPTIMIZED - 1, when="size == 8")
marker(library, "softmax", "tuned", 8, priority=OPTIMIZED, when="size == 7")
marker(library, "softmax", "modest", 9, priority=OPTIMIZED - 1, when="size == 8")


def proposing_in_place(name, dtype):
    """An op whose result says whether it was given its input's memory."""

    def infer(x: Spec) -> Spec:
        return Spec(x.shape, dtype)

    def build(site):
        return Launch(lambda x, out: out.fill(np.shares_memory(x, out)), in_place=[(0, 0)])

    library.op(name)(infer)
    planner(library, name, device="cpu")(build)


proposing_in_place("t.same_size", "float32")
proposing_in_place("t.wider", "float64")


@pytest.mark.parametrize(
    ("x", "mark"), [(X.astype(int), 1), (X[0], 2), (X, 3), (np.zeros((10, 10)), 4)]
)
def test_the_highest_priority_that_matches_wins(own, x, mark):
    assert mark_of(own.ops["t.ranked"](x)) == mark


def test_explain_says_why_each_kernel_won_or_lost(own):
    (step,) = own.explain("t.ranked", X).steps
    assert [each.kernel for each in step.candidates if each.chosen] == [step.kernel] == ["between"]
    reasons = {each.kernel: each.reason for each in step.candidates}
    assert "priority 0 is below" in reasons["default"]
    assert "size >= 100 (size is 6)" in reasons["optimized"]
    assert "did not opt in" in reasons["experimental"]
    assert "for cuda" in reasons["elsewhere"]
    assert "it needs a library" in reasons["missing"]


def test_an_experimental_kernel_runs_only_for_a_call_that_opts_in(own):
    assert mark_of(own.using(experimental=True).ops["t.ranked"](X)) == 5
    assert mark_of(own.ops["t.ranked"](X)) == 3


def test_the_earliest_wins_a_tie_and_explain_warns_of_it(own):
    assert mark_of(own.ops["t.tied"](X)) == 1
    assert own.explain("t.tied", X).notes == ["A tie for t.tied(float32[2,3]): zeta beat alpha."]
    assert own.explain("t.ranked", X).notes == []


@pytest.mark.parametrize(("kernel", "mark"), [("fallback", 1), ("experimental", 5)])
def test_a_pinned_kernel_runs_whatever_its_priority(own, kernel, mark):
    assert mark_of(own.using(kernel=kernel).ops["t.ranked"](X)) == mark


@pytest.mark.parametrize("kernel", ["optimized", "elsewhere", "missing"])
def test_no_other_kernel_stands_in_for_a_pinned_one_that_cannot_run(own, kernel):
    with pytest.raises(NoKernel, match=f"the call pins {kernel}"):
        own.using(kernel=kernel).ops["t.ranked"](X)


def test_a_pin_does_not_stop_a_copy_that_the_plan_inserts(own):
    function = own.using(kernel="loops").jit(lambda x, empty: (x + 1, empty), out="resident")
    steps = {step.op: step.kernel for step in function.explain(X, X[:0]).steps}
    assert (steps["add"], steps["copy"]) == ("loops", "numpy")


def test_pinning_an_unknown_kernel_lists_the_known(own):
    with pytest.raises(NotFound, match=r"'beta'. They have: alpha, zeta"):
        own.using(kernel="beta").ops["t.tied"](X)


def around(yard, op):
    return yard.jit(lambda x: -yard.ops[op](x + 1))


@pytest.mark.parametrize("op", ["exp", "softmax"])
def test_only_an_optimized_kernel_keeps_its_node_from_expansion_and_fusion(own, op):
    assert ops_of(around(own, op).explain(np.zeros(7))) == ["add", op, "negative"]
    assert mark_of(own.ops[op](np.zeros(7))) == 8
    assert ops_of(around(own, op).explain(np.zeros(8))) == ["fused"]


@pytest.mark.parametrize("op", ["exp", "softmax"])
def test_a_pinned_node_is_neither_expanded_nor_fused(own, op):
    plan = around(own.using(kernel="modest"), op).explain(np.zeros(8))
    assert ops_of(plan) == ["add", op, "negative"]
    assert plan.steps[1].kernel == "modest"


def test_having_no_kernels_and_matching_none_are_different_errors(own):
    with pytest.raises(NoKernel, match=r"t\.bare has no kernels"):
        own.ops["t.bare"](X)
    with pytest.raises(NoKernel) as error:
        own.ops["t.picky"](X.astype(np.int32))
    assert str(error.value).splitlines() == [
        "No kernel matched t.picky(int32[2,3]) on cpu.",
        "  floats (cpu): it needs dtype in floats (dtype is 'int32')",
        "  large (cpu): it needs size >= 4096 (size is 6)",
    ]


def test_has_kernel_with_arguments_answers_as_a_call_would(own):
    assert own.has_kernel("t.picky", X)
    assert own.has_kernel("t.picky", Spec((4096,), "int32"))
    assert not own.has_kernel("t.picky", Spec((4095,), "int32"))
    assert not own.has_kernel("t.picky", X, X)
    assert not own.has_kernel("t.picky", X, device="cuda")
    assert not own.has_kernel("t.bare", X)


def test_has_kernel_without_arguments_says_whether_some_call_could_run(own):
    assert own.has_kernel("t.picky")
    assert own.has_kernel("t.picky", dtype="int32")
    assert not own.has_kernel("t.picky", dtype="int8")
    assert not own.has_kernel("t.bare")
    assert own.has_kernel("t.unsampled", dtype="float16")
    assert not own.has_kernel("t.unsampled", dtype="int8")
    assert [kernel.name for kernel in own.kernels("t.picky", dtype="int32")] == ["large"]
    with pytest.raises(NotFound):
        own.has_kernel("t.nothing")


def test_an_in_place_proposal_is_taken_only_if_the_input_is_dead_ours_and_as_large(own):
    same_size, wider, made = own.ops["t.same_size"], own.ops["t.wider"], own.ops["t.tied"]
    assert mark_of(own.jit(lambda x: same_size(made(x)))(X)) == 1
    assert mark_of(own.jit(lambda x: (same_size(made(x)), made(x)))(X)[0]) == 0
    assert mark_of(own.jit(lambda x: same_size(made(x)[1]))(X)) == 0
    assert mark_of(own.jit(lambda x: wider(made(x)))(X)) == 0
    assert mark_of(same_size(X)) == 0
    assert mark_of(same_size(own.put(X))) == 0
