"""Binding a foreign node to the adaptation that imports it."""

import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opyard._core.errors import InvalidType, InvalidValue
from opyard_service.ir.value import Value
from opyard_service.registry.conditions import Unknown
from opyard_service.registry.declarations import Import
from opyard_service.registry.signatures import REQUIRED, TENSOR_TYPES, Parameter

OPSET, OUTPUTS = "opset", "outputs"
"""Beside its attributes, a node has the version of its type, and its count of outputs if not 1."""

_LISTS = ("Ints", "Floats", "Scalars", "Axes", "Shape")


def constant_inputs(foreign: Import) -> list[str]:
    """Those that its array code gets as numbers."""
    return [each.name for each in foreign.inputs if each.type not in TENSOR_TYPES]


def deciding_inputs(foreign: Import) -> list[str]:
    """Those whose values may decide a shape."""
    sizing = [each.name for each in foreign.inputs if each.type == "Sizing"]
    return constant_inputs(foreign) + sizing


def parameters_for(foreign: Import, count: int) -> Sequence[Parameter]:
    """The parameter that takes each of a node's inputs."""
    inputs = foreign.inputs
    if inputs and inputs[-1].type == "Tensors":
        return [*inputs[:-1], *[inputs[-1]] * (count - len(inputs) + 1)]
    if count > len(inputs):
        raise InvalidType(f"it takes {len(inputs)} inputs, not {count}")
    return inputs[:count]


def check_attributes(foreign: Import, kwargs: Mapping[str, Any]) -> None:
    """All that can be checked with no inputs. An error completes "The op type is refused, as"."""
    parameters = {each.name: each for each in foreign.signature.parameters}
    if unknown := kwargs.keys() - parameters.keys() - {OPSET, OUTPUTS}:
        raise InvalidType(f"it has the attribute {reprlib.repr(min(unknown))}")

    def lookup(name: str) -> Any:
        value = kwargs.get(name, 1 if name == OUTPUTS else parameters[name].default)
        if value is REQUIRED:
            raise Unknown
        return parameters[name].coerce(value)

    if unmet := foreign.condition.first_unmet(lookup):
        raise InvalidValue(f"it needs {unmet}")


def bind(
    foreign: Import,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    evaluated: Callable[[Value], Value],
) -> tuple[dict[str, Any], int]:
    """The value of each parameter, and how many outputs the node has.

    `evaluated` makes a constant of a value.
    """
    check_attributes(foreign, kwargs)
    count = Parameter(OUTPUTS, "Int").coerce(kwargs.get(OUTPUTS, 1))
    given = {k: v for k, v in {**kwargs, OUTPUTS: count}.items() if k in foreign.signature.names}
    given |= {each.name: [] for each in foreign.inputs if each.type == "Tensors"}
    constants = constant_inputs(foreign)
    for parameter, value in zip(parameters_for(foreign, len(args)), args, strict=False):
        if parameter.type == "Tensors":
            given[parameter.name].append(value)
        elif isinstance(value, Value) and parameter.name in constants:
            given[parameter.name] = _as_constant(evaluated(value), parameter)
        elif value is not None or (parameter.optional and parameter.default is REQUIRED):
            given[parameter.name] = value
    return foreign.signature.bind((), given), count


def _as_constant(value: Value, parameter: Parameter) -> Any:
    assert value.constant is not None
    numbers = value.constant.ravel().tolist()
    return numbers if parameter.type in _LISTS or len(numbers) != 1 else numbers[0]
