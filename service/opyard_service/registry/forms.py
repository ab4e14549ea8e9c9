"""What a native kernel assumes of a call beyond its condition: dtypes, and how shapes relate."""

import weakref
from collections.abc import Sequence
from typing import NamedTuple

from opyard._core.dtypes import name_of
from opyard._core.errors import Error
from opyard._core.spec import Shape, Spec, broadcast_shapes
from opyard_service.registry.op import Call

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
    stretches: bool = False
    """Somewhere inside the op, an input's length of 1 is broadcast to a length of the call."""

    @property
    def short(self) -> "Form":
        return self._replace(is_long=False)

    @property
    def long(self) -> "Form":
        return self._replace(is_long=True)

    def __str__(self) -> str:
        traits = [" with loop dimensions"] * self.has_loops + [" that broadcast"] * self.broadcasts
        traits += [" with a length of 1 that is broadcast"] * self.stretches
        traits += [f" that are over {LONG:,} long"] * self.is_long
        return f"tensors of ({', '.join(map(str, self.dtypes))}){''.join(traits)}"


_known: weakref.WeakKeyDictionary[Call, Form] = weakref.WeakKeyDictionary()


def form_of(call: Call) -> Form:
    if (form := _known.get(call)) is None:
        form = _known[call] = _form_of(call)
    return form


def _form_of(call: Call) -> Form:
    dtypes = tuple(name_of(x.dtype) if x else None for x in (*call.inputs, *call.outputs))
    results = max(min(spec.size for spec in call.outputs), 1)
    is_long = any(max((x.size // results, *x.shape)) > LONG for x in call.given)
    if (cores := call.op.core_ranks) is None:
        broadcasts = _broadcasts(call)
        # A body's vector of weights counts as broadcast, so a body needs the finer distinction.
        stretches = (call.op.uses is not None or not broadcasts) and _stretches(call)
        return Form(dtypes, broadcasts, has_loops=False, is_long=is_long, stretches=stretches)
    loops = {x.shape[: x.ndim - core] for x, core in zip(call.given, cores, strict=True)}
    return Form(dtypes, len(loops) > 1, any(loops), is_long)


def _broadcasts(call: Call) -> bool:
    """Whether the op would as well take its inputs repeated to one shape. A norm's weight, which
    must be a vector, is not broadcast in this sense."""
    shapes = {spec.shape for spec in call.given}
    if len(shapes) < 2:
        return False
    try:
        common = broadcast_shapes(*shapes)
        repeated = [spec and Spec(common, spec.dtype) for spec in call.inputs]
        return Call(call.op, repeated, call.attrs).outputs == call.outputs
    except (Error, ValueError):
        return False


def _stretches(call: Call) -> bool:
    """Whether a length of 1 stands in for another, as in `x @ w + b` with one number in `b`. The op
    then gives the same shapes with that other length in its place, and refuses an unrelated one."""
    lengths = {n for spec in (*call.given, *call.outputs) for n in spec.shape} - {1}
    if not lengths:
        return False
    unrelated, shapes = max(*lengths, 1) + 1, [spec.shape for spec in call.outputs]
    units = (
        (at, axis)
        for at, spec in enumerate(call.inputs)
        for axis, length in enumerate((spec.shape or (1,)) if spec else ())
        if length == 1
    )
    return any(
        _shapes_with(call, at, axis, unrelated) is None
        and any(_shapes_with(call, at, axis, length) == shapes for length in lengths)
        for at, axis in units
    )


def _shapes_with(call: Call, at: int, axis: int, length: int) -> Sequence[Shape] | None:
    """Of the outputs, if the op takes the call with one length changed."""
    inputs, old = list(call.inputs), call[at]
    try:
        inputs[at] = Spec((*old.shape[:axis], length, *old.shape[axis + 1 :]), old.dtype)
        return [spec.shape for spec in Call(call.op, inputs, call.attrs).outputs]
    except (Error, ValueError):
        return None
