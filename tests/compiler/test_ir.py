"""The printer, the verifier and the rewrite driver, and the passes as the printer shows them."""

import textwrap
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import opyard
from opyard import Spec
from opyard._array.symbol import xp
from opyard._core.lengths import Guards, Interval, LengthSymbol, symbolic
from opyard_service.compiler.passes.fuse import fuse
from opyard_service.compiler.passes.lower import lower
from opyard_service.compiler.passes.place import place
from opyard_service.compiler.passes.simplify import simplify
from opyard_service.compiler.plan import Argument
from opyard_service.ir.builder import Builder, Scope
from opyard_service.ir.printer import printed
from opyard_service.ir.program import Fragment, Program
from opyard_service.ir.rewrite import rewrite
from opyard_service.ir.value import Value
from opyard_service.ir.verify import faults, verified
from opyard_service.registry.selection import Selector
from support.ops_ways import SNAPSHOT

X = Spec((64, 1024), "float32")
W = Spec((1024, 1024), "float32")


def traced(function, *specs, builder=None):
    builder, inputs = builder or Builder(SNAPSHOT), [Value("input", spec) for spec in specs]
    return Program(inputs, *builder.fragment(Scope("here"), builder.trace, function, inputs, {}))


def assert_prints(program, text):
    assert list(faults(program)) == []
    assert printed(program) == textwrap.dedent(text).strip()


def test_a_program_prints_its_casts_constants_and_the_attributes_that_were_given():
    program = traced(lambda x, n: (x * 0.1 + n).sum(axis=0), X, Spec((), "int8"))
    assert_prints(
        program,
        """
        program(x0: float32[64,1024], x1: int8[]):
          v0 = multiply(x0, 0.1): float32[64,1024]
          v1 = astype(x1, dtype=float32): float32[]
          v2 = add(v0, v1): float32[64,1024]
          v3 = sum(v2, axis=(0,)): float32[1024]
          return v3
        """,
    )


def test_simplify_merges_duplicates_and_drops_what_nothing_reads():
    def function(x):
        np.sin(x)
        return np.exp(-x) + np.exp(-x)

    assert_prints(
        simplify(traced(function, X)),
        """
        program(x0: float32[64,1024]):
          v0 = negative(x0): float32[64,1024]
          v1 = exp(v0): float32[64,1024]
          v2 = add(v1, v1): float32[64,1024]
          return v2
        """,
    )


def test_lower_expands_an_op_and_fuse_groups_what_it_gave():
    def settled(x, w):
        return xp.while_loop([x], lambda h: [h.max() > 1], lambda h: [xp.silu(h @ w)])

    builder, selector = Builder(SNAPSHOT), Selector(SNAPSHOT, "cpu")
    rows = LengthSymbol("n0", Interval(2))
    with Guards({rows: 64}).recording():
        program = traced(settled, Spec((symbolic(rows), 1024), "float32"), W, builder=builder)
        lowered = lower(program, selector, builder)
        assert {node.origin for node in lowered.all_nodes()} == {"here"}
        fused = fuse(simplify(lowered), selector)
        assert list(faults(fused)) == []
    assert printed(fused) in (Path(__file__).parents[2] / "docs/architecture.md").read_text()


def fused_on_the_cpu(function, *specs):
    return fuse(traced(function, *specs), Selector(SNAPSHOT, "cpu"))


def test_an_epilogue_is_a_region_that_takes_the_result_first():
    assert_prints(
        fused_on_the_cpu(lambda x, w: np.tanh(x @ w) + x, X, W),
        """
        program(x0: float32[64,1024], x1: float32[1024,1024]):
          v0 = matmul(x0, x1, x0): float32[64,1024]
            epilogue(x2: float32[64,1024], x3: float32[64,1024]):
              v1 = tanh(x2): float32[64,1024]
              v2 = add(v1, x3): float32[64,1024]
              return v2
          return v0
        """,
    )


def test_layers_that_are_alike_share_one_region():
    first, second, third = fused_on_the_cpu(
        lambda x, w: np.exp(np.tanh(np.tanh(x @ w) @ w) @ w), X, W
    ).nodes
    assert first.call is second.call is not third.call


def test_the_verifier_finds_a_region_that_reads_from_outside():
    program = fused_on_the_cpu(lambda x, w: np.tanh(x @ w) + x, X, W)
    call = program.nodes[0].call
    call.epilogue = replace(call.epilogue, inputs=[call.epilogue.inputs[0], Value("other", X)])
    (fault,) = faults(program)
    assert fault.startswith("In the epilogue of matmul")
    assert fault.endswith("input is read before it is defined.")


def test_place_copies_a_value_once_for_all_its_readers_in_the_other_memory():
    program = traced(lambda x: (y := -x) * np.exp(y), X)
    first, *others = program.nodes
    program = replace(program, nodes=[replace(first, on_host=True), *others])
    assert_prints(
        place(program, [Argument(X, (1024, 1), "cuda:0")], SNAPSHOT, keep=True),
        """
        program(x0: float32[64,1024]):
          v0 = to_host(x0): float32[64,1024]
          v1 = negative(v0): float32[64,1024] on the host
          v2 = to_device(v1): float32[64,1024]
          v3 = exp(v2): float32[64,1024]
          v4 = multiply(v2, v3): float32[64,1024]
          return v4
        """,
    )


@pytest.mark.parametrize(("again", "ops"), [(False, ["exp", "abs"]), (True, ["sin", "abs"])])
def test_a_rule_sees_its_own_nodes_only_if_it_asks_to(again, ops):
    builder, successors = Builder(SNAPSHOT), {"negative": "exp", "exp": "sin"}

    def rule(node):
        name = successors.get(node.call.op.name)
        return name and builder.fragment(Scope.of(node), builder.call, name, node.inputs, {})

    program = rewrite(traced(lambda x: abs(-x), X), rule, again=again)
    assert [node.call.op.name for node in program.nodes] == ops
    assert list(faults(program)) == []


def test_a_rule_that_never_settles_is_refused_with_its_node():
    with pytest.raises(opyard.Rejected, match="leads back to itself") as caught:
        rewrite(traced(np.exp, X), lambda node: Fragment([node], node.outputs), again=True)
    assert caught.value.context["node"] == "here"


def test_a_fragment_that_fails_leaves_no_node_in_the_one_around_it():
    builder = Builder(SNAPSHOT)

    def make(x):
        with pytest.raises(opyard.InvalidCall):
            builder.fragment(Scope("inner"), builder.trace, lambda x: np.exp(x) @ x, [x], {})
        return builder.call("negative", [x], {})

    (node,) = builder.fragment(Scope("outer"), make, Value("x", X)).nodes
    assert (node.origin, node.call.op.name) == ("outer", "negative")


WRONG = Value("wrong", Spec((3,), "int8"))
BREAKS = {
    "read before it is defined": lambda p: replace(p, nodes=p.nodes[::-1]),
    "defined twice": lambda p: replace(p, nodes=[p.nodes[0], *p.nodes]),
    "wrong is read before": lambda p: replace(p, outputs=[WRONG]),
    r"among its inputs, and its node int8\[3\]": lambda p: p.substituted({p.inputs[0]: WRONG}),
    "among its outputs": lambda p: replace(p, nodes=[replace(p.nodes[0], outputs=[WRONG])]),
    "has 1 inputs, and its node 0": lambda p: replace(p, nodes=[replace(p.nodes[0], inputs=[])]),
    "is written to wrong": lambda p: replace(p, inputs=[WRONG, *p.inputs], writes=[0]),
}


@pytest.mark.parametrize("says", BREAKS)
def test_the_verifier_names_the_pass_and_the_fault_and_shows_the_program(says):
    program = traced(lambda x: np.exp(-x), X)
    assert verified(program, "mine") is program
    with pytest.raises(AssertionError, match=rf"(?s)After the pass mine:.*{says}.*program\("):
        verified(BREAKS[says](program), "mine")
