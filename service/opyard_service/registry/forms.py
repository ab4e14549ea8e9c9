"""What a native kernel assumes of a call beyond its condition: dtypes, and how shapes relate."""

from typing import NamedTuple

import numpy as np

from opyard._dtypes import name_of
from opyard._errors import Error
from opyard._spec import Spec
from opyard_service.registry.call import Call


class Form(NamedTuple):
    dtypes: tuple[str | None, ...]
    """Of the inputs, and then the outputs. None is an input that is absent."""
    broadcasts: bool
    has_loops: bool
    """The op has a gufunc signature, and the inputs have axes before its own."""

    def __str__(self) -> str:
        traits = [" with loop dimensions"] * self.has_loops + [" that broadcast"] * self.broadcasts
        return f"tensors of ({', '.join(map(str, self.dtypes))}){''.join(traits)}"


def form_of(call: Call) -> Form:
    dtypes = tuple(name_of(x.dtype) if x else None for x in (*call.inputs, *call.outputs))
    if (cores := call.op.core_ranks) is None:
        return Form(dtypes, _broadcasts(call), has_loops=False)
    loops = {x.shape[: x.ndim - core] for x, core in zip(call.given, cores, strict=True)}
    return Form(dtypes, len(loops) > 1, any(loops))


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
