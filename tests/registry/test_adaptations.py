"""An adaptation replaces a node's op, at import or just before kernels are selected."""

import numpy as np
import pytest

from opyard import Rejected, Spec
from opyard._array.symbol import xp
from opyard_service.registry.declarations import OPTIMIZED, Library
from opyard_service.registry.op import sample
from opyard_service.registry.signatures import Host
from registry.declaring import X, mark_of, marker, ops_of, unary, with_builtins

library = Library()


def source(name, **adaptation):
    """An op whose own kernel gives 99."""
    unary(library, name)
    marker(library, name, "own", 99)
    library.adaptation(name, **{"target": "negative", **adaptation})


source("t.checked", when="ndim == 2")
source("t.on_cuda", device="cuda")
source("t.on_both")
library.adaptation("t.on_both", target="square", device="cpu")
source("t.staged", stage="import", when="ndim == 2")
library.adaptation("t.staged", target="square", device="cpu")
source("t.misshapen", target="permute_dims")
source("t.careful", target="t.floats", needs_kernel=True)
source("t.careless", target="t.floats")
source("t.to_composite", target="relu")
unary(library, "t.floats")
marker(library, "t.floats", "own", 1, when="dtype in floats")

for stage in ("import", "select"):
    source(f"t.claimed_{stage}", stage=stage)
    marker(library, f"t.claimed_{stage}", "tuned", 98, priority=OPTIMIZED)

    unary(library, f"t.alias_{stage}")
    library.adaptation(f"t.alias_{stage}", target="negative", stage=stage)

    source(f"t.shaped_{stage}", stage=stage)
    library.adaptation(f"t.shaped_{stage}", target="square", stage=stage, dynamic=True)
    source(f"t.static_{stage}", stage=stage, dynamic=False)

    @library.op(f"t.affine_{stage}")
    def by_inputs(x: Spec, scale: Host, shift: Host, power: int = 1) -> Spec:
        return x

    marker(library, f"t.affine_{stage}", "own", 99)
    marker(library, f"t.affine_{stage}", "own", 99, device="cuda")
    library.adaptation(
        f"t.affine_{stage}", target="t.affine", stage=stage, constants={"scale": "a", "shift": "b"}
    )


@library.op("t.affine")
def by_attributes(x: Spec, a: float, b: int, power: int = 1) -> Spec:
    return x


@by_attributes.reference
def affine_reference(xp, x, *, out, a, b, power):
    out[...] = (a * x + b) ** power


@library.op("t.total", sample_rule=lambda dtype: [sample(Spec((2, 3), dtype), [0])])
def total(x: Spec, axes: Host, keepdims: bool = True) -> Spec:
    return Spec((1,) * x.ndim, x.dtype)


library.adaptation("t.total", target="sum", stage="import", constants={"axes": "axis"})

unary(library, "t.calls_alias")
library.expander("t.calls_alias")(lambda x: xp["t.alias_select"](x))


def test_an_adaptation_applies_only_if_its_pre_check_passes(own):
    np.testing.assert_array_equal(own.ops["t.checked"](X), -X)
    assert mark_of(own.ops["t.checked"](X[0])) == 99


def test_an_adaptation_is_for_its_device_and_outranks_a_general_one(own):
    assert mark_of(own.ops["t.on_cuda"](X)) == 99
    np.testing.assert_array_equal(own.ops["t.on_both"](X), X * X)


def test_a_devices_adaptation_does_not_hide_a_general_one_of_the_other_stage(own):
    np.testing.assert_array_equal(own.ops["t.staged"](X), -X)
    np.testing.assert_array_equal(own.ops["t.staged"](X[0]), X[0] * X[0])


@pytest.mark.parametrize("stage", ["import", "select"])
def test_an_adaptation_may_be_for_shapes_that_depend_on_data_or_for_the_others(own, stage):
    shaped, static = own.ops[f"t.shaped_{stage}"], own.ops[f"t.static_{stage}"]

    def function(x):
        before = shaped(x), static(x)
        return *before, shaped(x[x > 2]), static(x[x > 2])

    expected = [-X, -X, X[X > 2] ** 2, [99] * 4]
    for found, wanted in zip(own.jit(function)(X), expected, strict=True):
        np.testing.assert_array_equal(found, wanted)


def test_an_optimized_kernel_comes_after_import_and_before_a_back_ends_adaptation(own):
    np.testing.assert_array_equal(own.ops["t.claimed_import"](X), -X)
    assert mark_of(own.ops["t.claimed_select"](X)) == 98


@pytest.mark.parametrize("op", ["t.alias_import", "t.alias_select"])
def test_the_target_keeps_the_nodes_name_and_lets_it_run(own, op):
    (step,) = own.explain(op, X).steps
    assert (step.op, step.outputs) == ("negative", [f"{op}/out: float32[2,3]"])
    assert own.has_kernel(op)


@pytest.mark.parametrize("op", ["t.affine_import", "t.affine_select"])
def test_constant_inputs_become_attributes_beside_the_nodes_own(own, op):
    np.testing.assert_array_equal(own.ops[op](X, 0.5, 3, power=2), (0.5 * X + 3) ** 2)
    (step,) = own.explain(op, X, 0.5, 3).steps
    assert (step.op, len(step.inputs)) == ("t.affine", 1)


@pytest.mark.parametrize("op", ["t.affine_import", "t.affine_select"])
def test_if_one_input_is_not_constant_the_node_keeps_them_all(own, op):
    plan = own.explain(op, X, 0.5, np.array(3))
    assert [(step.op, len(step.inputs)) for step in plan.steps] == [(op, 3)]
    assert plan.notes[0].endswith("shift is not constant.")
    assert mark_of(own.ops[op](X, 0.5, np.array(3))) == 99


def test_the_inputs_that_a_node_keeps_are_in_the_cpus_memory(own):
    function = own.using(device="cuda").jit(lambda x: own.ops["t.affine_select"](x, 2, x.argmax()))
    assert ops_of(function.explain(X)) == ["argmax", "to_host", "t.affine_select"]


def test_an_input_that_may_be_kept_must_be_declared_host_memory():
    careless, careful = Library(), Library()
    careless.adaptation("multiply", target="square", constants={"x2": None})
    careful.adaptation("multiply", target="copy", when="x2.value == 1", constants={"x2": None})
    with pytest.raises(Rejected, match=r"keeps x2 if that is not constant\. Declare it Host"):
        with_builtins(careless)
    assert ("multiply", None, None) in with_builtins(careful).snapshot.adaptations


def test_a_constant_must_have_its_attributes_type(own):
    assert mark_of(own.ops["t.affine_select"](X, 0.5, 3.5)) == 99
    assert "b must be Int, not 3.5" in own.explain("t.affine_select", X, 0.5, 3.5).notes[0]


def test_a_folded_value_counts_as_a_constant(own):
    function = own.jit(lambda x: own.ops["t.total"](x, own.ops.arange(2)))
    assert ops_of(function.explain(X)) == ["sum"]


def test_a_target_with_other_specs_is_not_used(own):
    assert mark_of(own.ops["t.misshapen"](X)) == 99
    assert "would give float32[3,2]" in own.explain("t.misshapen", X).notes[0]


def test_needs_kernel_keeps_a_node_whose_target_could_not_run(own):
    whole = X.astype(int)
    assert mark_of(own.ops["t.careful"](X)) == 1
    assert mark_of(own.ops["t.careful"](whole)) == 99
    assert "no kernel supports t.floats" in own.explain("t.careful", whole).notes[0]
    assert not own.has_kernel("t.careless", whole)


def test_adaptations_and_expansions_lead_to_one_another(own):
    assert ops_of(own.explain("t.to_composite", X)) == ["maximum"]
    assert ops_of(own.explain("t.calls_alias", X)) == ["negative"]


@pytest.mark.parametrize(
    ("x", "exponent", "op"),
    [(X, 2, "square"), (X, 2.0, "square"), (X, 2.5, "pow"), (X.astype(int), 2, "square")],
)
def test_a_second_power_is_a_square(own, x, exponent, op):
    assert ops_of(own.explain("pow", x, exponent)) == [op]
