"""Programs made from an op's samples, for questions that come with no arguments."""

from typing import Any

from opyard._dtypes import DType
from opyard._spec import Spec
from opyard._wire.literals import as_literal
from opyard_service.registry.builder import Builder
from opyard_service.registry.op import Op
from opyard_service.registry.program import Program, Value
from opyard_service.registry.snapshot import Snapshot


def example_program(snapshot: Snapshot, op: Op, dtype: DType) -> Program | None:
    """The op's first sample, if it has any. Raises `InvalidCall` if it does not take `dtype`."""
    first = next(iter(op.sample_rule(dtype)), None) if op.sample_rule else None
    if first is None:
        return None
    inputs: list[Value] = []

    def tensor(given: Any, _: object) -> Any:
        if not hasattr(given, "dtype"):
            return given
        inputs.append(Value(f"in{len(inputs)}/out", Spec.of(given)))
        return inputs[-1]

    builder = Builder(snapshot)
    args, kwargs = op.schema.convert(*first, tensor, as_literal)
    outputs = builder.call(f"{op.name}{op.signature}", args, kwargs)
    return Program(inputs, builder.nodes, outputs)
