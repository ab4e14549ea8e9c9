"""A nest as a C function for part of its outermost loop, so that threads can share a nest whose
sizes only C code knows. Each row stays with one thread, so no result depends on the sharing."""

from typing import Any, NamedTuple

from opyard._core.lengths import LengthSymbol, symbolic
from opyard_service.codegen.inline import inline, is_across
from opyard_service.codegen.integers import Integers
from opyard_service.codegen.nest import Geometry, Nest
from opyard_service.codegen.scalars import braced

_FEWEST_COLUMNS = 16


class Outlined(NamedTuple):
    lines: list[str]
    words: list[Any]
    """The `Outlined` of routine.h, but for its function."""


def outline(name: str, nest: Nest, geometry: Geometry) -> Outlined:
    symbols = LengthSymbol("first"), LengthSymbol("count")
    (first, count), (outermost, *others) = map(symbolic, symbols), geometry.parallel
    moves = zip(geometry.starts, outermost.strides, strict=True)
    part = geometry._replace(
        parallel=[outermost._replace(extent=count), *others],
        starts=tuple(start + first * stride for start, stride in moves),
    )
    integer = Integers([symbols])
    unit = _FEWEST_COLUMNS if is_across(nest, geometry) and not others else 1
    integer.append([0, 0, unit, outermost.extent, geometry.row_count * geometry.row_length])
    loops = inline(nest, part, "data[{}]".format, integer)
    body = [
        "int fault = 0, overflow = 0;",
        "const Outlined *const nest = (const Outlined *)words;",
        "const int64_t s0 = task * nest->share, s1 = least(nest->share, nest->extent - s0);",
        *integer.declarations,
        *integer.definitions[0],
        *loops,
        "return fault;",
    ]
    head = f"static int {name}(char *const *data, const int64_t *words, int64_t task, int thread)"
    return Outlined(braced(head, body), integer.words[1:])
