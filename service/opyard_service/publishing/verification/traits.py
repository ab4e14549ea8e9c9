"""What tells one call from another, to a kernel that might be right on only one of them."""

import itertools
from collections.abc import Hashable, Iterator

from opyard_service.registry.forms import form_of
from opyard_service.registry.op import Call


def is_filled(call: Call) -> bool:
    return all(spec.size for spec in (*call.given, call.out))


def has_results(call: Call) -> bool:
    return any(spec.size for spec in call.outputs)


def short_axes(call: Call) -> int:
    """How many axes of the inputs are too short to show whether a kernel walks them."""
    return sum(length < 2 for spec in call.given for length in spec.shape)


def broadcast_axes(call: Call) -> Iterator[Hashable]:
    """For each input, which axes it lacks or has only once, of those that another has in full."""
    form, cores = form_of(call), call.op.core_ranks or [0] * len(call.given)
    if (form.broadcasts or form.stretches) and is_filled(call):
        shapes = [x.shape[: x.ndim - core][::-1] for x, core in zip(call.given, cores, strict=True)]
        axes = [each for each in itertools.zip_longest(*shapes, fillvalue=0) if max(each) > 1]
        for at in range(len(shapes)):
            yield "broadcast", at, tuple(min(lengths[at], 2) for lengths in axes)


def traits_of(call: Call) -> Iterator[Hashable]:
    """An empty call shows little, so it never stands for one that is filled."""
    if has_results(call):
        yield from ((is_filled(call), trait) for trait in _traits_of_work(call))
    else:
        for at, spec in enumerate(call.given):
            yield "empty axes", at, tuple(length == 0 for length in spec.shape[-3:])


def _traits_of_work(call: Call) -> Iterator[Hashable]:
    largest = max(spec.size for spec in (*call.given, *call.outputs))
    # An attribute shows its effect only on more than a few elements.
    yield from ((name, repr(value)) for name, value in call.attrs.items() if largest > 8)
    yield "is long", form_of(call).is_long and is_filled(call)
    yield "short axes", min(short_axes(call), 2)
    yield "size", (largest.bit_length() + 1) // 2, largest % 2
    for at, spec in enumerate(call.given):
        yield "rank", at, spec.ndim, largest > 8
        for axis, length in enumerate(spec.shape[:-4:-1]):
            band = length if length < 2 else (length > 33) + (length > 1024) + 2
            yield "length", at, axis, band, length % 2
        yield "is square", at, spec.ndim > 1 and len(set(spec.shape)) == 1, largest > 8
