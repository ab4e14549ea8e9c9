"""Finding the overload of a function that takes a call's arguments."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opyard._core.dtypes import kind_of
from opyard._core.errors import InvalidCall, InvalidType
from opyard_service.ir.measures import DependsOnData
from opyard_service.ir.value import Value
from opyard_service.registry.declarations import Function


def bind_overload(
    name: str,
    overloads: Sequence[Function],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    resolved: Callable[[Value, str], Value],
) -> tuple[Function, dict[str, Any]]:
    """The first that fits, and the value of each of its parameters. If none takes them as tensors,
    integer tensors stand for attributes, and `resolved` gives their elements."""
    as_numbers = functools.partial(_as_numbers, lambda value: resolved(value, name))
    for as_attribute in (lambda given: given, as_numbers):
        refused = []
        for function in overloads:
            try:
                return function, function.signature.bind(args, kwargs, as_attribute)
            except DependsOnData:
                raise
            except InvalidCall as error:
                refused.append((function, error.detail))
    reasons = [f"\n  {each.name}{each.signature.declaration()}: {why}" for each, why in refused]
    raise InvalidType(f"No signature of {name} takes these arguments.{''.join(reasons)}")


def _as_numbers(resolved: Callable[[Value], Value], given: Any) -> Any:
    if type(given) in (list, tuple):
        return [_as_numbers(resolved, each) for each in given]
    if type(given) is slice:
        return slice(*_as_numbers(resolved, [given.start, given.stop, given.step]))
    if type(given) is not Value or given.spec.ndim > 1:
        return given
    if not (given.spec.weak or kind_of(given.spec.dtype) in "iu"):
        return given
    constant = resolved(given).constant
    assert constant is not None
    return constant.tolist()
