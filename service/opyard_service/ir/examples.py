"""Programs made from an op's samples, for questions that come with no arguments."""

from collections.abc import Iterator, Sequence
from typing import Any

from opyard._core.dtypes import DType
from opyard._core.graph import Node
from opyard._core.spec import Spec
from opyard._core.wire.graphs import decode_region
from opyard._core.wire.literals import as_literal, is_graph
from opyard_service.ir.builder import Builder, Scope
from opyard_service.ir.program import Program
from opyard_service.ir.replay import GraphCode
from opyard_service.ir.value import Value
from opyard_service.registry.op import Op, Sample
from opyard_service.registry.snapshot import Snapshot


def example_programs(snapshot: Snapshot, op: Op, dtype: DType) -> Iterator[Program]:
    """Each ends in a call of the op. Raises `InvalidCall` if that does not take `dtype`."""
    for sample in op.sample_rule(dtype) if op.sample_rule else ():
        yield program_of(snapshot, op, sample)


def program_of(snapshot: Snapshot, op: Op, sample: Sample) -> Program:
    """The sample's Specs are its inputs, and its arrays are constants."""
    builder = Builder(snapshot)
    inputs: list[Value] = []

    def tensor(given: Any, _: object) -> Any:
        if not isinstance(given, Spec):
            return builder.constant(given) if hasattr(given, "dtype") else given
        inputs.append(Value(f"in{len(inputs)}/out", given))
        return inputs[-1]

    def attribute(given: Any) -> Any:
        return (
            GraphCode(decode_region(given), _called, {}) if is_graph(given) else as_literal(given)
        )

    args, kwargs = op.schema.convert(*sample, tensor, attribute)
    made = builder.fragment(Scope(), builder.call, f"{op.key}{op.signature}", args, kwargs)
    return Program(inputs, *made)


def _called(builder: Builder, node: Node, args: Any, kwargs: Any) -> Sequence[Value]:
    return builder.call(node.op, args, kwargs)
