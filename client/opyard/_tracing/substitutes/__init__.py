"""What a trace calls in place of the library functions that would need a traced value's data."""

import functools
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from opyard._tracing.substitutes import (
    conversions,
    creation,
    grids,
    integers,
    mathematics,
    numpy_calls,
)
from opyard._tracing.substitutes.table import SUBSTITUTES

__all__ = ["conversions", "creation", "grids", "integers", "mathematics", "substitute_for"]

_DISPATCHER = type(np.sum)


def substitute_for(function: Any) -> Callable[..., Any] | None:
    """It calls `function` itself if no argument is traced, resident or symbolic."""
    if found := SUBSTITUTES.get(id(function)):
        return found
    kind = type(function)
    if kind is types.MethodType and (found := SUBSTITUTES.get(id(function.__func__))):
        return functools.partial(found, function.__self__)
    if kind is _DISPATCHER:
        return functools.partial(numpy_calls.call_numpy, function)
    owner = function.__self__ if kind is types.BuiltinMethodType else None
    if kind is np.ufunc or type(owner) is np.ufunc:
        return functools.partial(numpy_calls.call_ufunc, function)
    return None
