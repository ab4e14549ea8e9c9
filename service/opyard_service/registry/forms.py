"""What a native kernel assumes of a call beyond its condition: dtypes, and how shapes relate."""

from typing import NamedTuple

import numpy as np

from opyard._dtypes import name_of
from opyard._errors import Error
from opyard._spec import Spec
from opyard_service.registry.call import Call

LONG = 100_000
"""Terms, beyond which a plain running sum in float32 drifts out of tolerance."""


class Form(NamedTuple):
    dtypes: tuple[str | None, ...]
    """Of the inputs, and then the outputs. None is an input that is absent."""
    broadcasts: bool
    has_loops: bool
    """The op has a gufunc signature, and the inputs have axes before its own."""
    is_long: bool = False
    """An axis, or the share of the input that goes to each result, has over `LONG` elements."""

    @property
    def short(self) -> "Form":
        return self._replace(is_long=False)

    def __str__(self) -> str:
        traits = [" with loop dimensions"] * self.has_loops + [" that broadcast"] * self.broadcasts
        traits += [f" that are over {LONG:,} long"] * self.is_long
        return f"tensors of ({', '.join(map(str, self.dtypes))}){''.join(traits)}"


def form_of(call: Call) -> Form:
    dtypes = tuple(name_of(x.dtype) if x else None for x in (*call.inputs, *call.outputs))
    results = max(min(spec.size for spec in call.outputs), 1)
    is_long = any(max((x.size // results, *x.shape)) > LONG for x in call.given)
    if (cores := call.op.core_ranks) is None:
        return Form(dtypes, _broadcasts(call), has_loops=False, is_long=is_long)
    loops = {x.shape[: x.ndim - core] for x, core in zip(call.given, cores, strict=True)}
    return Form(dtypes, len(loops) > 1, any(loops), is_long)


def _broadcasts(call: Call) -> bool:
    """Whether the op would as well take its inputs repeated to one shape. A norm's weight, which
    must be a vector, is not broadcast in this sense."""
    shapes = {spec.shape for spec in call.given}
    if len(shapes) < 2:
        return False
    try:
        common = np.broadcast_shapes(*shapes)
        repeated = [spec and Spec(common, spec.dtype) for spec in call.inputs]
        return Call(call.op, repeated, call.attrs).outputs == call.outputs
    except (Error, ValueError):
        return False
