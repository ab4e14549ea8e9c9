"""Calls of NumPy whose traced values lie where its dispatch does not look, such as in a list."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opyard._array.functions import call_function
from opyard._array.number import type_of
from opyard._array.symbol import Symbol, holds, is_number, is_traced_list, stacked
from opyard._core.lengths import Length, Real
from opyard._tracing.substitutes.table import Function
from opyard._tracing.substitutes.values import as_number, sample_of

_OF_SEVERAL = frozenset(
    {np.concatenate, np.stack, np.vstack, np.hstack, np.dstack, np.column_stack}
    | {np.linalg.multi_dot, np.ravel_multi_index, np.histogramdd, np.select}
)
"""Their lists are sequences of arrays."""
_OF_NESTED = frozenset({np.block, np.choose, np.piecewise, np.pad, np.histogram2d})
"""After the first, their lists are not arrays."""
_ELEMENTWISE = frozenset({np.where, np.clip})


def _as_operand(x: Any) -> Any:
    return stacked(x) if is_traced_list(x) else x


def _may_be_a_shape(x: Any) -> bool:
    flat = not any(isinstance(each, list | tuple) for each in x)
    return flat and all(type_of(each) in (int, None) for each in x if isinstance(each, Symbol))


def call_numpy(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    if function in _ELEMENTWISE:
        args = tuple(beside_arrays(args))
    if not args or not holds([*args, *kwargs.values()], Symbol) or function is np.block:
        return function(*args, **kwargs)
    if function in _OF_SEVERAL:
        given = [type(x)(map(_as_operand, x)) if is_traced_list(x) else x for x in args]
        return function(*given, **kwargs)
    first, *others = args
    first = stacked(first) if isinstance(first, list | tuple) else first
    if function not in _OF_NESTED:
        others = [x if not is_traced_list(x) or _may_be_a_shape(x) else stacked(x) for x in others]
    if any(map(is_traced_list, [*others, *kwargs.values()])):
        return call_function(function, [first, *others], kwargs)
    return function(first, *others, **kwargs)


def beside_arrays(operands: Sequence[Any]) -> Sequence[Any]:
    """With traced numbers for symbolic ones, which NumPy would fix, as in `n + np.arange(3)`."""
    if not any(type(x) in (Length, Real) for x in operands):
        return operands
    arrays = [x for x in operands if isinstance(x, np.ndarray) and x.ndim]
    if not arrays or not all(type(x) is np.ndarray and x.dtype.kind in "biufc" for x in arrays):
        return operands
    return [as_number(x) if type(x) in (Length, Real) else x for x in operands]


def call_ufunc(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """An integer that it computes from lengths is likely to decide a shape, and so stays plain."""
    given = list(map(_as_operand, beside_arrays(args) if type(function) is np.ufunc else args))
    is_symbolic = any(type(x) in (Length, Real) for x in args) and not holds(args, Symbol)
    if is_symbolic and type(function) is np.ufunc and not kwargs and _gives_floats(function, args):
        given = [as_number(x) if is_number(x) else x for x in args]
    if type(function) is not np.ufunc and function.__name__ == "at":
        given[1:2] = args[1:2]
    return function(*given, **kwargs)


def _gives_floats(ufunc: Any, operands: Any) -> bool:
    kinds = [type(x) if is_number(x) else np.asarray(x).dtype for x in map(sample_of, operands)]
    kinds = [np.dtype(bool) if each is bool else each for each in kinds]
    return (
        len(kinds) == ufunc.nin
        and ufunc.resolve_dtypes((*kinds, *[None] * ufunc.nout))[-1].kind in "fc"
    )
