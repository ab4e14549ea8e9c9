"""Numbers whose kind depends on data, where an array is about to give them all one dtype."""

from typing import Any

import numpy as np

from opyard._array.symbol import Symbol, is_number, is_scalar, value_of, xp
from opyard._core.dtypes import result_type
from opyard._core.spec import Spec
from opyard._tracing.frontend.context import Context
from opyard._tracing.frontend.control.forms import traced_value
from opyard._tracing.frontend.state.values import Either


def _specs(context: Context, value: Any) -> list[Spec | None]:
    """Of each alternative. None, for one that is no scalar."""
    if type(value := context.resolved(value)) is Either:
        return _specs(context, value.if_true) + _specs(context, value.if_false)
    is_one = is_scalar(value) if isinstance(value, Symbol) else isinstance(value, np.generic)
    return [context.trace.spec(value) if is_number(value) or is_one else None]


def as_one_scalar(context: Context, value: Any) -> Any:
    """For an `Either` of scalars, the one that is taken, in a dtype that holds them all."""
    if type(value := context.resolved(value)) is not Either or not context.trace.has_specs:
        return value
    if None in (specs := _specs(context, value)):
        return value
    dtype = result_type(*(each.dtype for each in specs if each))
    sides = (xp.astype(as_one_scalar(context, x), dtype) for x in (value.if_true, value.if_false))
    chosen = xp.where(value.flag, *sides)
    if all(each and each.weak for each in specs):
        return traced_value(context, Spec((), dtype, weak=True), value_of(xp.as_weak(chosen)))
    return chosen


def as_array_items(context: Context, items: Any) -> Any:
    """For a list that NumPy converts. If its dtype is the same on every path, so are its items."""
    if type(items) not in (list, tuple) or not context.trace.has_specs:
        return items
    if Either not in map(type, items):
        return items
    each_own = [_specs(context, item) for item in items]
    if any(None in own for own in each_own):
        return items
    dtypes = [{spec.dtype for spec in own if spec} for own in each_own]
    certain = [dtype for own in dtypes if len(own) == 1 for dtype in own]
    if certain and result_type(*certain) == result_type(*set().union(*dtypes)):
        return type(items)(as_one_scalar(context, item) for item in items)
    return items
