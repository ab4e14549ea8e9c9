"""Calls that share a symbolic plan share the plans that merge them."""

from types import SimpleNamespace

from opyard import Spec
from opyard._core.graph import INPUT, OUTPUT, Graph, Node, Ref
from opyard._core.lengths import Binding, Guards, Interval, LengthSymbol, symbolic
from opyard_service.compiler.pipeline import Target, compile_graph
from opyard_service.compiler.plan import Argument
from opyard_service.ir.strides import contiguous_strides
from opyard_service.runtime.mergings import Mergings
from support.ops_ways import SNAPSHOT

STEP = Graph(
    (
        Node("x", INPUT),
        Node("rows", "reshape", [Ref("x"), [-1, 2, 2]]),
        Node("swapped", "matrix_transpose", [Ref("rows")]),
        Node("length", "length", [Ref("x"), 1]),
        Node("new", "reshape", [Ref("swapped"), [-1, Ref("length"), 4]]),
        Node("out", OUTPUT, [Ref("new")]),
    )
)
LOOP = Graph(
    (
        Node("x", INPUT),
        Node("loop", "scan", [[Ref("x")]], {"body": STEP, "carried": 1, "length": 3}),
        Node("out", OUTPUT, [Ref("loop", "out_0")]),
    )
)


def test_one_merged_plan_serves_other_lengths():
    rows, steps = LengthSymbol("rows", Interval(2)), LengthSymbol("steps", Interval(2))
    with Guards({rows: 2, steps: 5}).recording() as guards:
        spec = Spec((symbolic(rows), symbolic(steps), 4), "float32")
        arguments = [Argument(spec, contiguous_strides(spec))]
    plan = compile_graph(LOOP, arguments, SNAPSHOT, Target(), "cpu", guards=guards)
    mergings = Mergings(plan, SimpleNamespace(load=lambda *_: None))
    for lengths in ((2, 5), (3, 3), (7, 2), (4, 19)):
        values = Binding(dict(zip((rows, steps), lengths, strict=True)))
        merged = mergings.merged(values, mergings.batching(values), 4)
        assert str(merged.plan.outputs[0].spec) == "float32[4*rows,steps,4]"
    assert len(mergings.plans) == 1
