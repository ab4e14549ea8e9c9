"""The table from NumPy's functions to ours."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from opyard._array.layout_inference import with_layout
from opyard._core.dlpack import imported_all
from opyard._core.errors import NUMPY_ERRORS, InvalidType, InvalidValue, from_numpy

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
        result = FUNCTIONS[function](*args, **kwargs)
    except NUMPY_ERRORS as error:
        try:
            inspect.signature(FUNCTIONS[function]).bind(*args, **kwargs)
        except TypeError as unbound:
            raise InvalidType(f"{name} on an opyard.Array: {unbound}.") from None
        raise from_numpy(error) from None
    return with_layout(result, function, args, kwargs)


def implements(*functions: Callable[..., Any]) -> Callable[[F], F]:
    def register(implementation: F) -> F:
        FUNCTIONS.update(dict.fromkeys(functions, implementation))
        return implementation

    return register


def checked_order(order: Any, name: str, taken: str = "CFAK") -> str:
    if not isinstance(order, str) or order.upper() not in tuple("CFAK"):
        raise InvalidValue(f"order is 'C', 'F', 'A' or 'K', not {order!r}.")
    if order.upper() not in taken:
        raise InvalidType(f"{name}(order={order!r}) is not supported on an opyard.Array.")
    return order.upper()


def only_defaults(name: str, **given: tuple[Any, Any]) -> None:
    for parameter, (value, default) in given.items():
        if value is not default and not (isinstance(value, str) and value == default):
            raise InvalidType(f"{name}({parameter}=...) is not supported on an opyard.Array.")
