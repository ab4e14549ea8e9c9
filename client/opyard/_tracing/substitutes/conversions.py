"""Python's conversions of numbers, and its questions about types."""

import math
import operator
import typing
from typing import Any

import numpy as np

from opyard._array.array import Array
from opyard._array.keys import has_spec
from opyard._array.number import Number, complex_of, converted, type_of
from opyard._array.symbol import is_number, is_scalar, xp
from opyard._core.errors import InvalidType, InvalidValue, LimitExceeded
from opyard._core.lengths import Length, Real, is_supposed
from opyard._tracing.substitutes.table import Function, substitutes
from opyard._tracing.substitutes.values import (
    any_traced,
    as_integer,
    as_number,
    as_scalar,
    is_data,
    of_lengths,
    require,
    sample_of,
)

MOST_LISTED = 4096
"""The elements that `tolist` gives. Each is a value of the graph."""
_ROUNDINGS: dict[Any, str] = {
    int: "trunc",
    **{getattr(math, name): name for name in ("trunc", "floor", "ceil")},
}


def _real_part(x: Any) -> Any:
    """NumPy's complex scalars convert, with a warning that their sample has given."""
    return xp.real(as_scalar(x)) if type_of(x) is complex else as_scalar(x)


@substitutes(float, when=any_traced)
def as_float(original: Function, x: Any, /) -> Any:
    original(sample_of(x))
    if is_number(x) and type_of(x) is float:
        return x
    return converted("float", _real_part(x)) if is_data(x) else of_lengths(float, x)


@substitutes(*_ROUNDINGS, when=any_traced)
def _rounded(original: Function, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    original(sample_of(x), *args, **kwargs)
    if is_number(x) and type_of(x) is int:
        return x
    return converted(_ROUNDINGS[original], _real_part(x)) if is_data(x) else of_lengths(original, x)


@substitutes(complex, when=any_traced)
def _complex(original: Function, real: Any = 0, imag: Any = None) -> Any:
    if imag is None:
        original(sample_of(real))
        return converted("complex", as_scalar(real))
    original(sample_of(real), sample_of(imag))
    return complex_of(as_number(real), as_number(imag))


@substitutes(operator.truth, when=any_traced)
def _bool(_: Function, x: Any, /) -> Any:
    if not is_data(x):
        return bool(x) if type(x) is Length else of_lengths(bool, x)
    if isinstance(x, Array) and has_spec(x) and x.ndim:
        ambiguous = "The truth value of an array with no or several elements is ambiguous."
        require(x.size == 1, InvalidValue(f"{ambiguous} Use any() or all()."))
    return converted("bool", as_scalar(x))


@substitutes(operator.not_, when=any_traced)
def _not(_: Function, x: Any, /) -> Any:
    return _bool(bool, x) ^ True


@substitutes(operator.index, when=any_traced)
def _index(_: Function, x: Any, /) -> Any:
    return as_integer(x)


@substitutes(abs, operator.abs, when=any_traced)
def _abs(_: Function, x: Any, /) -> Any:
    if type(x) is Real:
        return of_lengths(abs, x)
    return abs(as_number(x) if type(x) is Length and is_supposed(x) else x)


@substitutes(round, when=any_traced)
def _round(_: Function, number: Any, ndigits: Any = None) -> Any:
    round(sample_of(number), sample_of(ndigits))
    given = [number] if ndigits is None else [number, as_integer(ndigits)]
    if not any(map(is_data, given)):
        return of_lengths(round, *given)
    if ndigits is None or is_number(number) or not has_spec(number):
        number = number if isinstance(number, Number) else converted("item", number)
        return round(number, *given[1:])
    return np.round(number, ndigits)


@substitutes(divmod, when=any_traced)
def _divmod(_: Function, a: Any, b: Any, /) -> Any:
    return a // b, a % b


def _item(_: Function, x: Array, *index: Any) -> Any:
    if len(index) == 1 and not isinstance(index[0], tuple):
        return as_number(xp.reshape(x, -1)[index[0]])
    if index:
        return as_number(x[index[0] if len(index) == 1 else index])
    if has_spec(x) and x.ndim:
        require(x.size == 1, InvalidValue("Only an array of one element converts to a number."))
    return as_number(x)


def _tolist(_: Function, x: Array) -> Any:
    if x.size > MOST_LISTED if not is_supposed(x.shape) else False:
        raise LimitExceeded(
            f"In a traced function, tolist() gives at most {MOST_LISTED:,} numbers. "
            "Keep the array, or return it and convert it outside."
        )
    return [_tolist(_, x[at]) for at in range(x.shape[0])] if x.ndim else as_number(x)


substitutes(Array.item)(_item)
substitutes(Array.tolist)(_tolist)


def _stand_in(x: Any) -> Any:
    """A plain value of the type that `x` has when the function runs on NumPy."""
    if not is_number(x):
        return np.ones((), x.dtype)[()] if is_scalar(x) else np.empty(0)
    if not (kind := getattr(x, "_type", None) or type_of(x)):
        raise InvalidType(
            "The type of this number is known only when the op is called. Convert it with "
            "float() or int(), or use yard.jit."
        )
    return kind()


def _is_first_traced(arguments: Any) -> bool:
    return any_traced(arguments[:1])


@substitutes(type, np.isscalar, np.iterable, when=_is_first_traced)
def _asked(original: Function, x: Any, /) -> Any:
    is_0d = original is np.iterable and has_spec(x)
    return original(sample_of(x) if is_0d else _stand_in(x))


@substitutes(isinstance, when=_is_first_traced)
def _isinstance(_: Function, x: Any, kinds: Any, /) -> bool:
    return (_names_array(kinds) and isinstance(x, Array)) or isinstance(_stand_in(x), kinds)


def _names_array(kinds: Any) -> bool:
    inner = kinds if isinstance(kinds, tuple) else typing.get_args(kinds)
    return kinds is Array or any(map(_names_array, inner))


def has_attribute(x: Any, name: str) -> bool:
    """A traced number has only those of Python's own."""
    if has_spec(x) or is_number(x):
        is_ours = not is_number(x) and not is_scalar(x) and hasattr(type(x), name)
        return is_ours or hasattr(_stand_in(x), name)
    return hasattr(type(x), name) or hasattr(np.ndarray, name)
