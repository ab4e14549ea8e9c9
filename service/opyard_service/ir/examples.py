"""Programs made from an op's samples, for questions that come with no arguments."""

from collections.abc import Iterator
from typing import Any

from opyard._core.dtypes import DType
from opyard._core.spec import Spec
from opyard._core.wire.literals import as_literal
from opyard_service.ir.builder import Builder, Scope
from opyard_service.ir.program import Program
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

    args, kwargs = op.schema.convert(*sample, tensor, as_literal)
    made = builder.fragment(Scope(), builder.call, f"{op.key}{op.signature}", args, kwargs)
    return Program(inputs, *made)
