"""The names that a condition may use, and their values for a call."""

from collections.abc import Callable
from typing import Any

from opyard._core.dtypes import name_of
from opyard._core.lengths import most
from opyard._core.spec import Spec
from opyard_service.ir.binding import guarded
from opyard_service.registry.conditions import Lookup, Unknown
from opyard_service.registry.forms import form_of
from opyard_service.registry.op import Call, Op

FORM, CALL = "<form>", "<call>"
"""Looked up like facts, though no condition can spell them."""


def _tensors(call: Call) -> list[Spec]:
    return [*filter(None, call.inputs), *call.outputs]


def _leading(call: Call) -> Spec:
    index = call.op.typed_by
    return (call.inputs[index] if index < len(call.inputs) else None) or call.outputs[0]


_OF_A_CALL: dict[str, Callable[[Call], Any]] = {
    "dtype": lambda call: name_of(_leading(call).dtype),
    "ndim": lambda call: _leading(call).ndim,
    "size": lambda call: most(*(spec.size for spec in _tensors(call))),
    "inputs": lambda call: sum(spec is not None for spec in call.inputs),
    "outputs": lambda call: len(call.outputs),
    "fusible": lambda call: call.loop is not None,
}
_OF_A_TENSOR: dict[str, Callable[[Spec], Any]] = {
    "dtype": lambda spec: name_of(spec.dtype),
    "ndim": lambda spec: spec.ndim,
    "size": lambda spec: spec.size,
    "shape": lambda spec: spec.shape,
}


def names_for(op: Op) -> set[str]:
    inputs = [each.name for each in op.schema.inputs]
    tensors = [*inputs, *(each.name for each in op.schema.outputs)]
    return {
        *_OF_A_CALL,
        "lone",
        *op.dimensions,
        *(each.name for each in op.schema.attributes),
        *(f"{tensor}.{field}" for tensor in tensors for field in _OF_A_TENSOR),
        *(f"{tensor}.value" for tensor in inputs),
    }


def facts_of(call: Call, *, lone: bool = False) -> Lookup:
    """`lone` says that the call runs by itself, so its caller would notice a compile."""
    op = call.op

    def lookup(name: str) -> Any:
        if name == "lone":
            return lone
        if name == FORM:
            return guarded(form_of, call)
        if name == CALL:
            return call
        if name in _OF_A_CALL:
            return _OF_A_CALL[name](call)
        if name in op.dimensions:
            return op.dimensions[name](call)
        if name in call.attrs:
            return attribute_of(call, name)
        tensor, field = name.split(".")
        # Of a variadic input or output, this finds the first.
        inputs = [each.name for each in op.schema.inputs]
        if tensor not in inputs:
            outputs = [each.name for each in op.schema.outputs]
            return _OF_A_TENSOR[field](call.outputs[outputs.index(tensor)])
        if field == "value":
            return call.scalars[inputs.index(tensor)]
        spec = call.inputs[inputs.index(tensor)]
        return spec and _OF_A_TENSOR[field](spec)

    return lookup


def facts_of_dtype(dtype: str | None) -> Lookup:
    def lookup(name: str) -> Any:
        if name != "dtype" or dtype is None:
            raise Unknown
        return dtype

    return lookup


def attribute_of(call: Call, name: str) -> Any:
    value = call.attrs[name]
    kind = next(each.type for each in call.op.signature.attributes if each.name == name)
    if value is None or kind not in ("Axis", "Axes", "DType"):
        return value
    if kind == "DType":
        return name_of(value)
    # Axes count from the end, so `axis == -1` holds however the caller wrote the last axis.
    ndim = _leading(call).ndim
    axes = tuple(a - ndim if a >= 0 else a for a in ((value,) if kind == "Axis" else value))
    return axes[0] if len(axes) == 1 else axes
