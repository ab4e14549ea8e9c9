"""An op's sample as a template: its lengths, and the same call with other shapes."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from opyard._core.spec import MAX_RANK, Shape, Spec
from opyard_service.registry.op import Sample

_PAST_A_VECTOR = 9


def specs_of(template: Sample) -> Iterator[Spec]:
    for each in (*template.args, *template.kwargs.values()):
        yield from (x for x in (each if isinstance(each, list) else [each]) if isinstance(x, Spec))


def axes_of(template: Sample) -> Iterator[tuple[int, int, int]]:
    """The index of a tensor, one of its axes, and the length of that."""
    for at, spec in enumerate(specs_of(template)):
        yield from ((at, axis, length) for axis, length in enumerate(spec.shape))


def lengths_in(template: Sample) -> list[int]:
    return sorted({n for spec in specs_of(template) for n in spec.shape if n > 1})


def least_distinct(template: Sample) -> dict[int, int]:
    return {length: least for least, length in enumerate(lengths_in(template), 2)}


def one_row(template: Sample) -> dict[int, int]:
    """Of one element more than a whole vector."""
    *others, longest = lengths_in(template) or [0]
    return dict.fromkeys(others, 1) | ({longest: _PAST_A_VECTOR} if longest else {})


def reshaped(template: Sample, change: Callable[[Shape], Sequence[int]]) -> Sample:
    def reshape(x: Any) -> Any:
        if isinstance(x, Spec):
            return Spec(change(x.shape), x.dtype)
        return list(map(reshape, x)) if isinstance(x, list) else x

    args = tuple(map(reshape, template.args))
    return Sample(args, {name: reshape(value) for name, value in template.kwargs.items()})


def with_length(template: Sample, at: int, axis: int, length: int) -> Sample:
    shapes = [list(spec.shape) for spec in specs_of(template)]
    shapes[at][axis] = length
    return reshaped(template, lambda _: shapes.pop(0))


def reranked(template: Sample, more: int) -> Sample:
    """The inputs that have the most axes gain that many leading ones, or lose them."""
    shapes = [spec.shape for spec in specs_of(template)]
    rank, used = max(map(len, shapes), default=0), {n for shape in shapes for n in shape}
    if rank + more > MAX_RANK:
        return template
    added = [n for n in range(2, len(used) + more + 2) if n not in used][: max(more, 0)]
    return reshaped(
        template, lambda shape: [*added, *shape[max(-more, 0) :]] if len(shape) == rank else shape
    )
