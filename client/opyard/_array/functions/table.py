"""The table from NumPy's functions to ours, and the keywords that all of them share.

An implementation has NumPy's parameters, but for `out` and the hints, which are handled here.
Those that follow one of these, or `order`, reach it by name.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from opyard._array.layout_inference import with_layout
from opyard._array.operands import as_arrays, cast, first_array, is_ours
from opyard._array.outputs import store, writing_to
from opyard._core.dlpack import imported_all
from opyard._core.errors import NUMPY_ERRORS, InvalidType, InvalidValue, from_numpy

Function: TypeAlias = Callable[..., Any]
F = TypeVar("F", bound=Function)

FUNCTIONS: dict[Function, Function] = {}

_HINTS = frozenset({"subok", "overwrite_input", "max_work"})
"""No result of ours depends on them."""
_SHARED = _HINTS | {"out", "order"}
_NO_VALUE = inspect.signature(np.sum).parameters["keepdims"].default
_WRITTEN_IN_C: dict[Function, str] = {
    np.dot: "a b out",
    np.concatenate: "arrays axis out",
    np.empty_like: "prototype dtype order subok shape",
    **dict.fromkeys((np.shares_memory, np.may_share_memory), "a b max_work"),
}
"""The positional parameters of those that NumPy 2.3 gives no signature."""
_ELEMENTWISE: frozenset[Function] = frozenset(
    {np.clip, np.round, np.around, np.fix, np.isposinf, np.isneginf}
)
"""Their `out` is a ufunc's: the result broadcasts to it, and `where` masks it."""
_TOTALS = frozenset(
    {np.sum, np.prod, np.mean, np.var, np.std, np.trace, np.cumsum, np.cumprod}
    | {np.nansum, np.nanprod, np.nanmean, np.nanvar, np.nanstd, np.nancumsum, np.nancumprod}
)
"""They compute in the dtype of an `out` that is wider than their input."""
_CASTINGS: dict[Function, str] = {
    **dict.fromkeys((*_ELEMENTWISE, np.concatenate, np.stack, np.outer), "same_kind"),
    **dict.fromkeys((np.dot, np.linalg.multi_dot), "no"),
    np.einsum: "safe",
}
"""By which a result goes to `out`. That of any other function is cast whatever it loses."""


def call_function(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if function not in FUNCTIONS:
        raise InvalidType(f"{_name_of(function)} is not supported on an opyard.Array.")
    args, kwargs = imported_all(args, kwargs)
    if kwargs or len(args) > _positional(function)[0]:
        args, kwargs = _without_hints(function, args, kwargs)
    if (out := kwargs.pop("out", None)) is None:
        return with_layout(_call(function, args, kwargs), function, args, kwargs)
    is_elementwise = function in _ELEMENTWISE
    where = kwargs.pop("where", True) if is_elementwise else True
    casting = kwargs.get("casting", _CASTINGS.get(function, "unsafe"))
    with writing_to(out):
        if first_array([*args, *kwargs.values()]) is None:  # only `out` is ours
            result = as_arrays(function(*args, **kwargs), out)[0]
        else:
            result = _call(function, _widened(function, args, out), kwargs)
        fixed_axes = 0 if is_elementwise else None
        return store(result, out, _name_of(function), where, casting, fixed_axes=fixed_axes)


def _widened(function: Function, args: Sequence[Any], out: Any) -> Sequence[Any]:
    if function not in _TOTALS or not args or not is_ours(args[0]):
        return args
    is_wider = np.can_cast(args[0].dtype, out.dtype)
    return (cast(args[0], out.dtype), *args[1:]) if is_wider else args


def _call(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    try:
        return FUNCTIONS[function](*args, **kwargs)
    except NUMPY_ERRORS as error:
        try:
            inspect.signature(FUNCTIONS[function]).bind(*args, **kwargs)
        except TypeError as unbound:
            raise InvalidType(f"{_name_of(function)} on an opyard.Array: {unbound}.") from None
        raise from_numpy(error) from None


def _name_of(function: Function) -> str:
    return f"{function.__module__}.{function.__name__}"


@functools.cache
def _positional(function: Function) -> tuple[int, Sequence[str]]:
    """How many of NumPy's positional parameters come before a shared one, and the others' names."""
    written = inspect.unwrap(function)
    if inspect.isfunction(written):
        names = list(written.__code__.co_varnames[: written.__code__.co_argcount])
    else:
        names = _WRITTEN_IN_C.get(function, "").split()
    first = next((at for at, name in enumerate(names) if name in _SHARED), len(names))
    return first, names[first:]


def _without_hints(
    function: Function, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Sequence[Any], dict[str, Any]]:
    first, names = _positional(function)
    if names and len(args) <= first + len(names):
        args, kwargs = args[:first], dict(zip(names, args[first:], strict=False), **kwargs)
    return args, {k: x for k, x in kwargs.items() if k not in _HINTS and x is not _NO_VALUE}


def implements(*functions: Function) -> Callable[[F], F]:
    def register(implementation: F) -> F:
        FUNCTIONS.update(dict.fromkeys(functions, implementation))
        return implementation

    return register


def checked_order(order: Any, taken: str = "CFAK") -> str:
    return one_of("order", order.upper() if isinstance(order, str) else order, list(taken))


def one_of(name: str, given: Any, choices: Sequence[str]) -> str:
    if not isinstance(given, str) or given not in choices:
        raise InvalidValue(f"{name} is one of {', '.join(map(repr, choices))}, not {given!r}.")
    return given
