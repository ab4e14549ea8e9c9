"""NumPy's functions that describe an array, or write it out. NumPy itself does most of the work."""

import functools
import math
from typing import Any

import numpy as np

from opyard._array.functions.table import FUNCTIONS, Function, implements
from opyard._array.lenses import LENSES, ONE_WAY, RAVEL
from opyard._array.namespace import dtypes
from opyard._array.operands import axes_of, sample_of
from opyard._array.symbol import Symbol, ghost_of, is_view, lineage
from opyard._core.dtypes import kind_of
from opyard._core.errors import InvalidType
from opyard._core.lengths import fixed

_PLAIN_VIEWS = {*LENSES.values(), RAVEL} - {ONE_WAY}


@implements(np.may_share_memory)
def _may_share_memory(a: Any, b: Any, /) -> bool:
    if not (isinstance(a, Symbol) and isinstance(b, Symbol)):
        return False
    first, second = (lineage(x)[0] if is_view(x, exactly=True) else x for x in (a, b))
    return first is second


@implements(np.shares_memory)
def _shares_memory(a: Any, b: Any, /) -> bool:
    """NumPy answers for the same views of one ghost."""
    if not _may_share_memory(a, b):
        return False
    fixed((root := lineage(a)[0]).shape)  # type: ignore[attr-defined]
    ghosts = [ghost_of(root)] * 2
    for at, each in enumerate((a, b)):
        for view in lineage(each)[1]:
            if view.is_open or view.lens not in _PLAIN_VIEWS:
                raise InvalidType("shares_memory cannot follow this view. Use may_share_memory.")
            ghosts[at] = view.of(view.lens.numpy_view, ghosts[at])
    return np.shares_memory(ghosts[0], ghosts[1])


@implements(np.min_scalar_type)
def _min_scalar_type(a: Any, /) -> Any:
    return a.dtype if a.ndim else np.min_scalar_type(a.numpy())


def _size(a: Any, axis: Any = None) -> Any:
    return math.prod(a.shape[at] for at in axes_of(a, axis))


def _replaced(replace: Function, function: Function, *args: Any, **kwargs: Any) -> Any:
    def given(value: Any) -> Any:
        return replace(value) if isinstance(value, Symbol) else value

    return function(*map(given, args), **{name: given(each) for name, each in kwargs.items()})


def _downloaded(x: Any) -> Any:
    return x.numpy()


for _replace, _names in (
    (sample_of, "can_cast common_type"),
    (_downloaded, "save savez savez_compressed savetxt array2string array_repr array_str"),
):
    for _function in (getattr(np, name) for name in _names.split()):
        FUNCTIONS[_function] = functools.partial(_replaced, _replace, _function)
FUNCTIONS.update(
    {
        np.shape: lambda a: a.shape,
        np.ndim: lambda a: a.ndim,
        np.size: _size,
        np.result_type: dtypes.result_type,
        np.iscomplexobj: lambda x: kind_of(x.dtype) == "c",
        np.isrealobj: lambda x: kind_of(x.dtype) != "c",
    }
)
