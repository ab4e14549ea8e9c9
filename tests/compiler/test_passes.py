"""What the passes make of a graph, as `explain` shows it."""

import numpy as np
import pytest

from opyard import InvalidCall, Spec
from opyard_service.codegen.group import MAX_MEMBERS
from support.devices import REFERENCE

X = Spec((64, 256), "float32")
ROW = Spec((256,), "float32")


def ops_of(plan):
    return [step.op for step in plan.steps]


def swiglu(gate, up):
    return gate / (1 + np.exp(-gate)) * up


def gelu(x):
    return 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3)))


def softmax(x):
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def add_layer_norm(x, residual, weight, bias):
    total = x + residual
    centred = total - total.mean(axis=-1, keepdims=True)
    return total, centred / np.sqrt(total.var(axis=-1, keepdims=True) + 1e-5) * weight + bias


def embed(table, ids, position):
    return np.take(table, ids, axis=0) * 2 + position


def chain(x, length):
    """A loop over a list of unlike numbers is written out."""
    for at in [0.5, *range(1, length)]:
        x = x + at
    return x


@pytest.mark.parametrize(
    ("function", "specs"),
    [
        (swiglu, [X, X]),
        (gelu, [X]),
        (softmax, [X]),
        (add_layer_norm, [X, X, ROW, ROW]),
        (embed, [X, Spec((9,), "int64"), ROW]),
        (lambda x, y: (x + y).T * 2, [X, ROW]),
    ],
)
def test_a_chain_of_elementwise_ops_and_row_reductions_is_one_step(yard, function, specs):
    assert ops_of(yard.jit(function).explain(*specs)) == ["fused"]


@pytest.mark.parametrize("op", ["gelu", "silu", "softmax", "log_softmax", "layer_norm", "rms_norm"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_add_and_a_composite_op_are_one_step(yard, op, dtype):
    x = Spec(X.shape, dtype)
    assert ops_of(yard.jit(lambda a, b: yard.ops[op](a + b)).explain(x, x)) == ["fused"]


def test_without_fusion_each_op_is_a_step(yard):
    plan = yard.using(fuse=False).jit(swiglu).explain(X, X)
    assert ops_of(plan) == ["negative", "exp", "add", "divide", "multiply"]


def test_a_costly_op_is_not_repeated_for_each_element_that_it_is_broadcast_to(yard):
    assert ops_of(yard.jit(lambda x, row: x * np.exp(row)).explain(X, ROW)) == ["exp", "multiply"]
    assert ops_of(yard.jit(lambda x, row: x * -row).explain(X, ROW)) == ["fused"]


def test_a_group_is_capped(yard):
    plan = yard.jit(chain).explain(X, 2 * MAX_MEMBERS + 5)
    assert [len(step.ops) for step in plan.steps] == [5, MAX_MEMBERS, MAX_MEMBERS]


def test_duplicates_merge_through_several_levels(yard):
    function = yard.using(fuse=False).jit(lambda x: np.exp(x + 1) * np.exp(x + 1))
    assert ops_of(function.explain(X)) == ["add", "exp", "multiply"]


def test_what_lowering_adds_merges_with_what_the_caller_wrote(yard):
    function = yard.using(fuse=False).jit(lambda x: (yard.ops.sigmoid(x), 1 + np.exp(-x)))
    assert ops_of(function.explain(X)) == ["negative", "exp", "add", "divide"]


def test_nodes_that_only_look_alike_do_not_merge(yard):
    def function(x):
        return x * 0.0, x * -0.0, x + 1, x + 1.0, x + True, x.sum(axis=0), x.sum(axis=1)

    x = np.array([[True, False], [True, True]])
    for got, wanted in zip(yard.using(fuse=False).jit(function)(x), function(x), strict=True):
        assert (got.dtype, got.tobytes()) == (wanted.dtype, wanted.tobytes())


def test_dead_nodes_and_idle_casts_go(yard):
    def function(x):
        np.sort(np.exp(x))
        return -x.astype(np.float32)

    assert ops_of(yard.using(fuse=False).jit(function).explain(X)) == ["negative"]


def test_small_constants_are_folded(yard):
    function = yard.using(fuse=False).jit(lambda x: x * yard.ops.sqrt(yard.ops.add(1.0, 3.0)))
    assert ops_of(function.explain(np.ones(2))) == ["multiply"]
    assert function(np.ones(2)).tolist() == [2, 2]


def test_views_are_no_steps(yard):
    assert ops_of(yard.jit(lambda x: -x.reshape(8, 8, 256)[::2].T[3]).explain(X)) == ["negative"]


def test_a_long_chain_of_generated_kernels_works_in_its_results_memory(yard):
    assert yard.jit(chain).explain(X, 4 * MAX_MEMBERS).peak_bytes == X.nbytes


def test_a_long_chain_of_other_kernels_alternates_between_two_buffers(yard):
    assert yard.using(kernel=REFERENCE).jit(chain).explain(X, 50).peak_bytes == 3 * X.nbytes


def test_freed_neighbours_join_to_hold_a_larger_value(yard):
    def function(x):
        first, second = x + 1, x + 2
        small = first[0, 0] + second[0, 0]
        return np.sum(np.concatenate([x, x])) + small

    assert yard.using(fuse=False).jit(function).explain(X).peak_bytes < 2.1 * X.nbytes


@pytest.mark.slow
def test_thousands_of_nodes_deep_or_wide_are_planned(yard):
    def wide(x):
        return np.concatenate([x[at % 64 :] + at for at in [False, *range(1, 1200)]])

    assert sum(len(step.ops) for step in yard.jit(chain).explain(X, 3000).steps) == 3000
    assert ops_of(yard.jit(wide).explain(X)) == ["add"] * 1200 + ["concat"]


@pytest.mark.parametrize("fuse", [True, False])
def test_an_error_in_the_data_names_its_cause_and_the_plan_runs_again(yard, fuse):
    function = yard.using(fuse=fuse).jit(lambda x, at: -np.take(x, at))
    x = np.arange(4.0)
    with pytest.raises(InvalidCall, match="out of bounds for an axis of length 4") as error:
        function(x, np.array([4]))
    assert isinstance(error.value, IndexError)
    assert function(x, np.array([-1])).tolist() == [-3]


def test_nans_of_either_sign_are_different_constants(yard):
    def signed(x):
        return np.copysign(x, np.nan), np.copysign(x, -np.nan)

    x = np.array([1.0, -2.0])
    np.testing.assert_array_equal(yard.jit(signed)(x), signed(x))
    np.testing.assert_array_equal([each.numpy() for each in signed(yard.put(x))], signed(x))
