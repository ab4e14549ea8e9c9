"""NumPy's functions that make an array like another."""

import functools
from typing import Any

import numpy as np

from opyard._array.functions.table import FUNCTIONS, checked_order, implements
from opyard._array.namespace import creation, dtypes
from opyard._array.symbol import Symbol, as_variable, xp


@implements(np.full_like)
def _full_like(
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    *,
    order: str = "K",
    shape: Any = None,
    device: str | None = None,
) -> Any:
    checked_order(order, "full_like")
    return creation.full_beside(a, shape, fill_value, dtype, device)


def _filled_like(
    fill: int,
    a: Any,
    dtype: Any = None,
    *,
    order: str = "K",
    shape: Any = None,
    device: str | None = None,
) -> Any:
    return _full_like(a, fill, dtype, order=order, shape=shape, device=device)


@implements(np.copy)
def _copy(a: Any, *, order: str = "K") -> Any:
    checked_order(order, "copy")
    return as_variable(xp.copy(a))


@implements(np.meshgrid)
def _meshgrid(*xi: Any, indexing: str = "xy") -> Any:
    beside: Any = next(x for x in xi if isinstance(x, Symbol))
    asarray = functools.partial(beside.__array_namespace__().asarray, device=beside.device)
    return creation.meshgrid(*map(asarray, xi), indexing=indexing)


FUNCTIONS.update(
    {
        np.zeros_like: functools.partial(_filled_like, 0),
        np.empty_like: functools.partial(_filled_like, 0),
        np.ones_like: functools.partial(_filled_like, 1),
        np.tril: lambda m, k=0: creation.tril(m, k=k),
        np.triu: lambda m, k=0: creation.triu(m, k=k),
        np.result_type: dtypes.result_type,
    }
)
