"""Arguments that are not tensors, between Python and the wire."""

import math
import reprlib
from collections.abc import Callable
from typing import Any

import numpy as np

from opyard._core.dtypes import as_dtype, name_of
from opyard._core.errors import InvalidType, InvalidValue, OutOfRange
from opyard._core.lengths import plain
from opyard._core.limits import LIMITS, Limits, exceeded

NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_NUMPYS, _SCALARS = (np.generic, np.ndarray), (int, float, complex, str)
_SEQUENCES = (list, tuple, range)


def as_literal(value: Any) -> Any:
    """An attribute as Python code writes it, reduced to numbers, strings, None and lists."""
    if isinstance(value, _NUMPYS):
        return as_literal(value.tolist())
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        raise OutOfRange("An integer does not fit in 64 bits. Write it as a float.")
    if value is None or isinstance(value, _SCALARS):
        return plain(value)
    if isinstance(value, _SEQUENCES):
        return list(map(as_literal, value))
    if isinstance(value, slice):
        return as_literal((value.start, value.stop, value.step))
    if value is Ellipsis:
        return "..."
    if isinstance(value, np.dtype | type):
        return name_of(as_dtype(value))
    if is_graph(value):
        return value
    if hasattr(value, "__index__"):
        return value.__index__()
    raise InvalidType(f"A {type(value).__name__} cannot be an attribute of an op.")


def is_graph(value: Any) -> bool:
    """As the wire has one among the attributes."""
    return type(value) is dict and "graph" in value


def exact_repr(value: Any) -> str:
    """A key for literals. It tells 1 from 1.0 and True, 0.0 from -0.0, and NaN from -NaN."""
    text = repr(value)
    return text + _signs(value) if "nan" in text else text


def _signs(value: Any) -> str:
    match value:
        case float():
            return "-" if math.copysign(1, value) < 0 else "+"
        case complex():
            return _signs([value.real, value.imag])
        case dict():
            return _signs(list(value.values()))
        case list() | tuple():
            return "".join(map(_signs, value))
    return ""


def encode_complex(value: complex) -> dict[str, list[float]]:
    return {"complex": [value.real, value.imag]}


def decode_literal(
    value: Any,
    other: Callable[[dict[Any, Any]], Any] | None = None,
    limits: Limits = LIMITS,
    depth: int = 0,
) -> Any:
    """Check a literal from the wire. `other` decodes the objects that are not complex numbers."""
    if isinstance(value, dict) and other is not None and "complex" not in value:
        return other(value)
    if isinstance(value, str):
        return checked_text(value)
    if value is None or isinstance(value, int | float):
        return as_literal(value)
    if isinstance(value, list):
        if depth == limits.list_nesting:
            raise exceeded("list_nesting", f"Lists nest at most {depth} deep.")
        items = []
        for each in value:  # a comprehension would take twice the stack
            items.append(decode_literal(each, other, limits, depth + 1))
        return items
    if isinstance(value, dict) and value.keys() == {"complex"}:
        match value["complex"]:
            case [real, imag]:
                return complex(decode_float(real), decode_float(imag))
        raise InvalidValue('A complex number is {"complex": [real, imaginary]}.')
    found = "a tensor" if isinstance(value, np.ndarray) else reprlib.repr(value)
    raise InvalidType(f"Expected a number, a string or a list here, not {found}.")


def decode_float(value: Any) -> float:
    if isinstance(value, str) and value in NON_FINITE:
        return NON_FINITE[value]
    if isinstance(value, int | float) and not isinstance(value, bool):
        return float(as_literal(value))
    raise InvalidType(f"{reprlib.repr(value)} is not a number.")


def checked_text(text: str) -> str:
    """JSON can spell half of a surrogate pair, which no encoder will write back."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InvalidValue(f"{reprlib.repr(text)} is not valid Unicode.") from None
    return text


def require_keys(what: str, found: Any, required: set[Any], optional: set[Any]) -> None:
    if not isinstance(found, dict):
        raise InvalidType(f"{what} must be an object, not {reprlib.repr(found)}.")
    if unknown := found.keys() - required - optional:
        known = ", ".join(sorted(map(repr, required | optional)))
        raise InvalidValue(
            f"{what} has the unknown key {reprlib.repr(min(unknown, key=str))}. It takes {known}."
        )
    if missing := required - found.keys():
        raise InvalidValue(f"{what} lacks the key {min(missing)!r}.")
