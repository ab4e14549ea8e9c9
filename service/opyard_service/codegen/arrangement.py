"""How a CPU walks a nest: which loop runs in vector lanes, and how tasks share the others.

With the lanes **along** a row, each folds a share of it, and they meet when it ends. **Across**
rows, each lane has a row to itself, as suits columns and very short rows. A nest with no rows is
always across. A **line** is one run of the lanes' loop.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from opyard._core.dtypes import as_dtype
from opyard._core.lengths import Interval, deferred, hint, is_symbolic, same
from opyard_service.codegen.geometry import Loop, ceil_div, round_up
from opyard_service.codegen.nest import INDEX, Geometry, Load, Lookup, Nest, Operand
from opyard_service.codegen.schedule import Sweep, schedule

LANES = 16
TILE = 64
"""The lines and the lanes of a task, if an operand is transposed."""

_FEWEST_ALONG, _FEWEST_ACROSS = 32, 8
_SLOTS, _JAMMED_SLOTS = 2048, 4096
_BLOCK = 4096  # elements of a line that make a task
_NARROW = 512  # lanes, if lines are few: what they share then stays in the L1 cache
_TASK_ELEMENTS = 16_384
_LONG_ROW = 2**16  # its values are computed again in each sweep, and threads may share it
_TASKS_PER_THREAD = 4
FETCHED_BYTES, _STREAMED_BYTES = 2**22, 2**25  # the least of an operand
_FETCHED_STEPS = (1, 2, 3, 4)
_MOST_SPREAD = 1.25  # of a run, over the elements that are read in it
_LONG_LINE_BYTES = 2**11
_MOST_IN_REGISTERS = 64  # lanes
_MOST_STREAMED_COST = 20  # of an element, in additions; longer work hides an ordinary store's wait
_MOST_JAMMED = 8  # statements of a sweep
_COMPILED_STEPS = (-1, 0, 1, 2, 3, 4)


class Form(NamedTuple):
    """All of an arrangement that the source depends on."""

    is_across: bool
    steps: tuple[int | None, ...]
    """Of each operand from lane to lane. None is a parameter."""
    keeps: bool
    """Values are kept from one sweep over a row to the next, and so one thread has all of it."""
    turned: tuple[int, ...] = ()
    """The operands that lie along the lines, and so are moved a tile at a time."""
    fetched: tuple[int, ...] = ()
    """Those that come from memory, and so are fetched ahead."""
    streamed: tuple[int, ...] = ()
    """Results that no cache would hold, and so are stored past the caches."""
    width: int | None = None
    """That of a long and narrow table, whose accumulators can then stay in registers."""
    slots: int = _SLOTS
    """The most rows that a task works across."""


class Shares(NamedTuple):
    units: int
    """The tasks that could run with no row cut, each of which becomes `parts` tasks."""
    parts: int
    grain: int
    """How many tasks a thread takes at once."""
    block: int
    blocks: int
    """A line is so many blocks of so many lanes."""
    per_part: int
    """Across rows it counts lines, and along them blocks."""


class Arrangement(NamedTuple):
    form: Form
    outer: list[Loop]
    lines: list[Loop]
    lanes: Loop
    shares: Shares


def arranged(
    nest: Nest, geometry: Geometry, threads: int, *, has_sweeps: bool, cost: int
) -> Arrangement:
    """`has_sweeps` says that a later sweep over a row needs what an earlier one computed."""
    if not nest.has_rows:
        return _elementwise(nest, geometry, cost)
    parallel, row = geometry.parallel, geometry.row
    crossing = _crossing(nest, geometry)
    lanes, turned = (
        crossing or _lanes_of(nest, geometry, LANES if has_sweeps else _FEWEST_ALONG),
        crossing and _turned(nest, crossing, *row),
    )
    is_across = any(each is lanes for each in parallel)
    outer, lines = ([each for each in loops if each is not lanes] for loops in (parallel, row))
    keeps = has_sweeps and not is_across and geometry.row_length < _LONG_ROW
    sizes = _count(outer), _count(lines), lanes.extent, 1 if keeps or nest.scans else threads
    form = Form(is_across, _steps(lanes), keeps, turned or ())
    form = _for_memory(nest, form, outer, lines, lanes, cost)
    shares = _across(*sizes, TILE if turned else form.slots) if is_across else _along(*sizes)
    return Arrangement(form, outer, lines, lanes, shares)


def in_order(nest: Nest, geometry: Geometry) -> Arrangement:
    """For an epilogue, which is given its elements in the order of the result."""
    *outer, lanes = geometry.parallel or [_once(nest)]
    return Arrangement(Form(True, _steps(lanes), False), outer, [], lanes, Shares(*[1] * 6))


def _elementwise(nest: Nest, geometry: Geometry, cost: int) -> Arrangement:
    """Short inner loops become lines. If there are none, the next loop does, or the one along which
    a transposed input lies."""
    loops = geometry.parallel or [_once(nest)]
    at = len(loops) - 1
    while at and loops[at].extent < _FEWEST_ACROSS:
        at -= 1
    outer, lanes, lines = loops[:at], loops[at], loops[at + 1 :]
    block, turned = _NARROW if lines else _BLOCK, tuple[int, ...]()
    if outer and not lines:
        at = max(reversed(range(len(outer))), key=lambda n: len(_turned(nest, lanes, outer[n])))
        lines = [outer.pop(at)]
        turned = _turned(nest, lanes, *lines)
    shares = _in_tiles(_count(outer), _count(lines), lanes.extent, TILE if turned else block)
    form = _for_memory(nest, Form(True, _steps(lanes), False, turned), outer, lines, lanes, cost)
    return Arrangement(form, outer, lines, lanes, shares)


def _for_memory(
    nest: Nest, form: Form, outer: list[Loop], lines: list[Loop], lanes: Loop, cost: int
) -> Form:
    """The form that a large nest takes. Either is right at any size, so a symbolic one is taken to
    be its hint."""
    if form.turned:
        return form
    loops: list[Loop] = hint([*outer, *lines, lanes])
    is_narrow = type(lanes.extent) is int and lanes.extent <= _MOST_IN_REGISTERS
    if form.is_across and is_narrow and nest.has_rows and hint(_count(lines)) >= _LONG_ROW:
        form = form._replace(width=lanes.extent)
    if form.width or not form.is_across:
        return form._replace(fetched=_in_long_runs(nest, form, loops))
    tables = {each.operand for each in nest.statements if isinstance(each, Lookup)}

    def large(operands: Iterable[int], nbytes: int, steps: Sequence[int]) -> tuple[int, ...]:
        return tuple(
            at
            for at in _stepping(nest, form, operands, steps)
            if loops[-1].extent * (size := itemsize(nest.operands[at])) >= _LONG_LINE_BYTES
            if _count([x for x in loops if x.strides[at] or at in tables]) * size >= nbytes
        )

    stored = (x.operand for x in nest.stores if x.offset is None)
    stored = (at for at in stored if not nest.operands[at].per_row)
    streamed = large(stored, _STREAMED_BYTES, [1]) if cost <= _MOST_STREAMED_COST else ()
    fetched = (
        large(nest.reads(), FETCHED_BYTES, _FETCHED_STEPS) if streamed or nest.has_rows else ()
    )
    # Jammed lines touch their accumulators seldom, so those need not stay in the L1 cache.
    is_of_one_table = len(fetched) == 1 and itemsize(nest.operands[fetched[0]]) <= 4
    if is_of_one_table and all(may_jam(nest, x) for x in schedule(nest, keeps=()).sweeps):
        form = form._replace(slots=_JAMMED_SLOTS)
    return form._replace(fetched=fetched, streamed=streamed)


def may_jam(nest: Nest, sweep: Sweep) -> bool:
    """Whether it could take several lines at once: it is short, and only folds."""
    return not (sweep.stores or nest.scans or nest.counts) and len(sweep.body) <= _MOST_JAMMED


def _in_long_runs(nest: Nest, form: Form, loops: Sequence[Loop]) -> tuple[int, ...]:
    """The operands that are read straight through much memory, with small gaps at most."""

    def run(at: int) -> int:
        elements = loops[-1].extent * loops[-1].strides[at]
        for extent, strides in reversed(loops[:-1]):
            if not elements <= strides[at] <= elements * _MOST_SPREAD:
                break
            elements = extent * strides[at]
        return elements

    loaded = (each.operand for each in nest.statements if isinstance(each, Load))
    found = _stepping(nest, form, loaded, _FETCHED_STEPS)
    return tuple(at for at in found if run(at) * itemsize(nest.operands[at]) >= FETCHED_BYTES)


def _stepping(nest: Nest, form: Form, operands: Iterable[int], steps: Sequence[int]) -> list[int]:
    """Those that have a pointer of their own, which moves by one of `steps` from lane to lane."""
    return [
        at
        for at in sorted(set(operands))
        if form.steps[at] in steps and nest.operands[at].tensor != INDEX
        if not nest.operands[at].is_imaginary
    ]


def itemsize(operand: Operand) -> int:
    return as_dtype(operand.dtype).itemsize


def _turned(nest: Nest, lanes: Loop, lines: Loop) -> tuple[int, ...]:
    loaded = (each.operand for each in nest.statements if isinstance(each, Load))
    stored = (each.operand for each in nest.stores if each.offset is None)
    return tuple(
        each
        for each in (*loaded, *stored)
        if same(lines.strides[each], 1) and not same(lanes.strides[each], 0)
        if nest.operands[each].tensor != INDEX
    )


def _crossing(nest: Nest, geometry: Geometry) -> Loop | None:
    """A parallel loop along which some operands lie, if others lie along the row."""
    match geometry.row:
        case [row]:
            crossing = (x for x in geometry.parallel if _turned(nest, row, x))
            return next((x for x in crossing if _turned(nest, x, row)), None)
    return None


def _lanes_of(nest: Nest, geometry: Geometry, fewest_along: int) -> Loop:
    """The loop that moves least in memory, of those that are long enough."""
    row = geometry.row[-1:] if nest.counts else geometry.row
    choices = [(x, fewest_along) for x in row] + [(x, _FEWEST_ACROSS) for x in geometry.parallel]
    choices.sort(key=lambda each: abs(hint(each[0].strides[geometry.leading])) or math.inf)
    # Asking a symbolic length would cost a plan, so it is asked only if there is a choice.
    if not any(is_symbolic(x.extent) or x.extent >= fewest for x, fewest in choices[1:]):
        return choices[0][0] if choices else _once(nest)
    return next((loop for loop, fewest in choices if loop.extent >= fewest), choices[0][0])


def _once(nest: Nest) -> Loop:
    return Loop(1, (0,) * len(nest.operands))


def _count(loops: list[Loop]) -> int:
    return math.prod(loop.extent for loop in loops)


def _steps(lanes: Loop) -> tuple[int | None, ...]:
    return tuple(n if type(n) is int and n in _COMPILED_STEPS else None for n in lanes.strides)


@deferred(Interval(1))
def _in_tiles(outer: int, lines: int, length: int, block: int) -> Shares:
    height = TILE if block == TILE else _TASK_ELEMENTS // min(block, length)
    block, height = min(block, length), min(height, lines)
    blocks, grain = ceil_div(length, block), max(_TASK_ELEMENTS // (block * height), 1)
    return Shares(outer * blocks, ceil_div(lines, height), grain, block, blocks, height)


@deferred(Interval(1))
def _across(outer: int, lines: int, length: int, threads: int, most: int) -> Shares:
    most = most if lines >= _FEWEST_ALONG else min(most, _NARROW)
    block = round_up(ceil_div(length, ceil_div(length, most)), LANES)
    blocks = ceil_div(length, block)
    elements = lines * min(block, length)
    height = ceil_div(lines, min(_parts(outer * blocks, elements, threads), lines))
    grain = max(_TASK_ELEMENTS // elements, 1)
    return Shares(outer * blocks, ceil_div(lines, height), grain, block, blocks, height)


@deferred(Interval(1))
def _along(outer: int, lines: int, length: int, threads: int) -> Shares:
    parts = _parts(outer, lines * length, threads)
    block = round_up(ceil_div(length, ceil_div(parts, lines)), LANES)
    blocks = ceil_div(length, block)
    per_part, grain = ceil_div(lines * blocks, parts), max(_TASK_ELEMENTS // (lines * length), 1)
    return Shares(outer, ceil_div(lines * blocks, per_part), grain, block, blocks, per_part)


def _parts(units: int, elements: int, threads: int) -> int:
    """Rows are cut only if there are too few for the threads, and never by who is free."""
    wanted = ceil_div(threads * _TASKS_PER_THREAD, units) if threads > 1 else 1
    return max(min(wanted, elements // (2 * _TASK_ELEMENTS)), 1)
