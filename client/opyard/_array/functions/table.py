"""The table from NumPy's functions to ours."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from opyard._dlpack import imported_all
from opyard._errors import NUMPY_ERRORS, InvalidType, from_numpy

F = TypeVar("F", bound=Callable[..., Any])

FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {}


def call_function(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    name = f"{function.__module__}.{function.__name__}"
    if function not in FUNCTIONS:
        raise InvalidType(f"{name} is not supported on an opyard.Array.")
    args, kwargs = imported_all(args, kwargs)
    try:
        return FUNCTIONS[function](*args, **kwargs)
    except NUMPY_ERRORS as error:
        try:
            inspect.signature(FUNCTIONS[function]).bind(*args, **kwargs)
        except TypeError as unbound:
            raise InvalidType(f"{name} on an opyard.Array: {unbound}.") from None
        raise from_numpy(error) from None


def implements(*functions: Callable[..., Any]) -> Callable[[F], F]:
    def register(implementation: F) -> F:
        FUNCTIONS.update(dict.fromkeys(functions, implementation))
        return implementation

    return register


def only_defaults(name: str, **given: tuple[Any, Any]) -> None:
    for parameter, (value, default) in given.items():
        if value is not default and not (isinstance(value, str) and value == default):
            raise InvalidType(f"{name}({parameter}=...) is not supported on an opyard.Array.")
