"""The C renderer: an arranged nest becomes tasks of vector loops, and its sizes parameters."""

import functools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from opyard_service.codegen import scalars
from opyard_service.codegen.accumulators import Accumulator, accumulator
from opyard_service.codegen.arrangement import LANES, TILE, Arrangement, Form, itemsize, may_jam
from opyard_service.codegen.geometry import LINE_BYTES, flattened, round_up
from opyard_service.codegen.nest import (
    INDEX,
    SUMS,
    Compute,
    Fold,
    Geometry,
    Load,
    Lookup,
    Nest,
    Offset,
    Running,
    Store,
)
from opyard_service.codegen.scalars import braced
from opyard_service.codegen.schedule import Sweep, schedule

PRELUDE = scalars.headers("cpu.h", "scheduler.h", "branchless.h", "quick_paths.h", "scalar.h")
KEPT = (Compute, Lookup, Running)
"""The statements that are worth keeping for a later sweep."""

_TASKS = scalars.headers("nest.h", "tasks.h")
_EPILOGUE = scalars.headers("nest.h", "epilogue.h")
_TILES = scalars.headers("tiles.h")
_PIECES = scalars.headers("pieces.h")
_FETCH = scalars.headers("fetch.h")
_PIECE_BYTES, _JAMMED_PIECE_BYTES = 512, 256
_AHEAD_BYTES = 2**14  # of a lone operand; several have half as many each
_JAMMED_LINES = 4
_WIDE_TYPES = ("double", "int64_t", "uint64_t")
_SLOT_BYTES = 8


class Rendered(NamedTuple):
    source: str
    kept_bytes: int
    """The scratch that a thread needs for each element of its row."""
    partial_bytes: int
    """The scratch that each task needs if rows are cut into parts."""

    def params(self, arrangement: Arrangement, geometry: Geometry) -> tuple[int, ...]:
        """The `Geometry` of nest.h."""
        _, outer, lines, lanes, shares = arrangement
        return (
            *shares,
            math.prod(loop.extent for loop in lines),
            lanes.extent,
            self.thread_bytes(geometry),
            len(outer),
            len(lines),
            *geometry.starts,
            *lanes.strides,
            *flattened(outer),
            *flattened(lines),
            *(number for table in geometry.tables for number in table),
        )

    def thread_bytes(self, geometry: Geometry) -> int:
        return self.kept_bytes and self.kept_bytes * round_up(geometry.row_length, LINE_BYTES)


@functools.lru_cache(maxsize=1024)
def render(nest: Nest, form: Form, tensors: int) -> Rendered:
    """`tensors` counts the node's inputs and outputs, which the scratch follows in `data`."""
    renderer = (_Across if form.is_across else _Along)(nest, form)
    constants = {"OPERANDS": len(nest.operands), "SCRATCH": tensors}
    slots = form.slots if form.is_across else 1
    if sums := next((each for each in nest.operands if each.tensor == SUMS), None):
        assert isinstance(renderer, _Across)
        driver = [f"typedef {scalars.stored_type(sums.dtype)} Sum;", _EPILOGUE]
        head = "run_span({}, int64_t row, int64_t start, int64_t count, const Sum *sums)"
        body = renderer.span()
    else:
        constants |= {"LANES": LANES, "SLOTS": slots}
        constants |= {"FIELDS": len(renderer.fields), "PHASES": renderer.phases}
        head = "run_task({}, int64_t unit, int64_t part, int64_t phase, char *kept)"
        constants |= {"TILE": TILE} if form.turned else {}
        driver, body = [_TASKS, *[_TILES] * bool(form.turned)], renderer.task()
        if sizes := [itemsize(nest.operands[at]) for at in (*form.fetched, *form.streamed)]:
            nbytes = {
                "PIECE": _PIECE_BYTES,
                "JAMMED_PIECE": _JAMMED_PIECE_BYTES,
                "AHEAD": _AHEAD_BYTES // min(len(sizes), 2),
            }
            constants |= {name: each // max(sizes) for name, each in nbytes.items()}
            driver += [_FETCH, *[_PIECES] * (form.is_across and not form.width)]
    source = [
        PRELUDE,
        *nest.helpers,
        f"enum {{ {', '.join(f'{name} = {value}' for name, value in constants.items())} }};\n",
        *driver,
        *braced("INLINE int " + head.format("char *const *data, const Geometry *g"), body),
        "",
    ]
    partial_bytes = _SLOT_BYTES * slots * len(renderer.fields)
    return Rendered("\n".join(source), sum(renderer.kept.values()), partial_bytes)


class _Renderer:
    """What both ways of laying the lanes share. `i` counts lanes from the start of a line."""

    def __init__(self, nest: Nest, form: Form) -> None:
        self._nest, self._form, statements = nest, form, nest.statements
        self._schedule = schedule(nest, keeps=KEPT if form.keeps else ())
        self.kept = {i: 8 if self._type(i) in _WIDE_TYPES else 4 for i in self._schedule.kept}
        is_in_cache = len(self._schedule.sweeps) > 1 and not form.is_across
        self._folds = {
            index: accumulator(index, each, statements[each.args[0]].dtype, is_in_cache=is_in_cache)
            for index, each in enumerate(statements)
            if isinstance(each, Fold)
        }
        self._is_cut = bool(self._folds) and not (form.keeps or nest.scans)
        self.fields = [name for x in self._folds.values() for name in x.fields] * self._is_cut
        """Those that a part leaves in the scratch."""
        sweeps = self._schedule.sweeps
        self.phases = self._is_cut * sum(2 if each.folds else 1 for each in sweeps)
        self._is_uniform: list[bool] = []
        """Whether a statement is the same in every lane."""
        for each in statements:
            moves = isinstance(each, Load | Lookup) and form.steps[each.operand] != 0
            moves |= isinstance(each, Running) or (form.is_across and isinstance(each, Fold))
            follows = all(self._is_uniform[arg] for arg in each.args) or isinstance(each, Fold)
            self._is_uniform.append(follows and not moves)

    def _pointers(self, row: str, start: str | None) -> Iterator[str]:
        yield "int fault = 0;"
        yield "int64_t at[OPERANDS];"
        yield f"locate({row}, g->loops, g->outer_depth, OPERANDS, at);"
        for index, operand in enumerate(self._nest.operands):
            ctype, step = scalars.stored_type(operand.dtype), self._form.steps[index]
            if step is None:
                yield f"const int64_t step{index} = g->step[{index}];"
            if operand.tensor == SUMS:
                yield f"const {ctype} *p{index} = sums;"
                continue
            terms = [f"g->start[{index}]", f"at[{index}]"]
            moved = " + ".join([*terms, *(self._moved(index, start) if start else ())])
            if operand.tensor == INDEX:
                yield f"const int64_t p{index} = {moved};"
            elif not operand.is_imaginary:
                yield f"{ctype} *p{index} = ({ctype} *)data[{operand.tensor}] + {moved};"
        for each in self._nest.statements:
            if isinstance(each, Offset):
                length, stride = (f"tables(g)[{2 * each.table + field}]" for field in (0, 1))
                yield f"const int64_t length{each.table} = {length}, stride{each.table} = {stride};"

    def _in_phases(
        self, number: int, sweep: Iterable[str], folds: Sequence[Accumulator], met: list[str]
    ) -> Iterator[str]:
        """The sweep, if it is this phase's, and otherwise the results that parts have left. `met`
        gathers the lanes."""
        if not (folds and self._is_cut):
            yield from (*sweep, *met)
            return
        lane, phase = "i" if self._form.is_across else "0", 2 * number
        types = {name: ctype for fold in folds for name, (ctype, _) in fold.fields.items()}

        def slot(name: str, part: str) -> str:
            return f"PARTIAL({types[name]}, {self.fields.index(name)}, {part})[{lane}]"

        def each(lines: list[str]) -> list[str]:
            return braced("EACH(i, count)", lines) if self._form.is_across else lines

        meet = [_spelled(x, lane, lambda name: slot(name, "other")) for f in folds for x in f.meet]
        others = f"for (int64_t other = 0; other < (phase == {phase + 1} ? g->parts : 1); other++)"
        leave = each([f"{slot(name, 'part')} = {name}[{lane}];" for name in types])
        yield from braced(f"if (phase == WHOLE || phase == {phase})", [*sweep, *met])
        yield from braced(f"else {others}", each(meet))
        ends = [f"phase == {phase}", *[f"phase == {phase + 1}"] * (phase + 2 < self.phases)]
        yield from braced(f"if ({' || '.join(ends)})", [*leave, "return fault;"])

    def _started(self, sweep: Sweep, slots: str, loop: str, lane: str) -> Iterator[str]:
        fields = {name: x for i in sweep.folds for name, x in self._folds[i].fields.items()}
        yield from (f"{ctype} {name}[{slots}] ALIGNED;" for name, (ctype, _) in fields.items())
        if fields:
            yield from braced(loop, [f"{name}[{lane}] = {x};" for name, (_, x) in fields.items()])

    def _summed(
        self, sweep: Sweep, lines: Iterable[str], is_short: bool | None, slots: str, loop: str
    ) -> list[str]:
        """With sums that start from zero: the short ones, the others, or all."""
        parts = {
            index: part
            for index in sweep.folds
            if (part := self._folds[index].part) and is_short in (None, part[1] == "float")
        }
        return [
            *(f"{ctype} {name}[{slots}]; {loop} {name}[j] = 0;" for name, ctype in parts.values()),
            *lines,
            *(f"{loop} fold{index}[j] += {name}[j];" for index, (name, _) in parts.items()),
        ]

    def _scans(self, sweep: Sweep) -> Iterator[tuple[str, str, str]]:
        """The type, the name and the start of each running total."""
        for index in sweep.body:
            if isinstance(each := self._nest.statements[index], Running):
                start = "-0.0" if each.kind == "sum" else "1"
                yield scalars.total_type(each.dtype), f"running{index}", start

    def _pragma(self, indices: Iterable[int]) -> str:
        can_fail = any(getattr(self._nest.statements[index], "fault", 0) for index in indices)
        return "#pragma omp simd" + " reduction(max : fault)" * can_fail

    def _statements(self, indices: Iterable[int], *, in_line: bool = True) -> Iterator[str]:
        for index in indices:
            match statement := self._nest.statements[index]:
                case Load(dtype, operand, args) | Lookup(dtype, operand, args):
                    memory = self._at(operand, args, in_line=in_line)
                    yield scalars.declare(index, dtype, scalars.loaded(dtype, memory))
                case Offset(table=table):
                    sizes = f"length{table}", f"stride{table}"
                    yield from scalars.offset(index, statement, self._nest, *sizes)
                case Compute():
                    yield from scalars.compute(index, _cheapened(statement, self._nest))
                case Running(dtype, kind, (arg,)):
                    total = f"running{index}" + "[i]" * self._form.is_across
                    yield f"{total} {scalars.OPERATORS[kind]}= v{arg};"
                    yield scalars.declare(index, dtype, scalars.rounded(dtype, total))

    def _store(self, store: Store, *, in_line: bool = True) -> str:
        dtype = self._nest.operands[store.operand].dtype
        memory = self._at(store.operand, store.args[1:], in_line=in_line)
        if store.operand in self._form.streamed:
            memory = f"piece{store.operand}[i - from]"
        return f"{memory} = {scalars.stored(dtype, f'v{store.statement}')};"

    def _at(self, operand: int, offsets: Iterable[int], *, in_line: bool) -> str:
        """Both parts of a complex number go by one pointer, so that vectors move them together."""
        if operand in self._form.turned:
            return f"tile{operand}[position - first][i]"
        own = self._nest.operands[operand]
        operand -= own.is_imaginary
        terms = [*(f"v{x}" for x in offsets), *[f"at[{operand}]"] * (in_line and not own.per_row)]
        moved = " + ".join([*terms, *self._moved(operand, "i"), *["1"] * own.is_imaginary]) or 0
        return f"p{operand} + {moved}" if own.tensor == INDEX else f"p{operand}[{moved}]"

    def _moved(self, operand: int, lanes: str) -> list[str]:
        step = self._form.steps[operand]
        factor = "" if step == 1 else f" * step{operand}" if step is None else f" * {step}"
        return [f"{lanes}{factor}"] * (step != 0)

    def _fetches(self, sweep: Sweep, first: str, lanes: int | str) -> Iterator[str]:
        """For operands that lie in long runs, what is `AHEAD` of these lanes of a line."""
        for each in map(self._nest.statements.__getitem__, sweep.body):
            if isinstance(each, Load) and (at := each.operand) in self._form.fetched:
                later = " + ".join([f"p{at} + at[{at}]", *self._moved(at, first), "AHEAD"])
                yield f"fetch({later}, {lanes} * {self._lane_bytes(at)});"

    def _lane_bytes(self, operand: int) -> str:
        return f"{self._form.steps[operand]} * sizeof *p{operand}"

    def _type(self, index: int) -> str:
        return scalars.value_type(self._nest.statements[index].dtype)


class _Across(_Renderer):
    """A value that differs from row to row, but not along one, is an array with a lane for each."""

    def task(self) -> Iterator[str]:
        yield "const int64_t row = g->blocks > 1 ? unit / g->blocks : unit;"
        yield "const int64_t start = (unit - row * g->blocks) * g->block;"
        yield f"const int64_t count = {self._form.width or 'least(g->block, g->length - start)'};"
        yield "const int64_t top = part * g->per_part, bottom = least(top + g->per_part, g->lines);"
        yield from self._pointers("row", "start")
        for index in self._form.turned:
            ctype = scalars.stored_type(self._nest.operands[index].dtype)
            yield f"{ctype} tile{index}[TILE][TILE] ALIGNED;"
        for index in self._form.streamed:
            ctype = scalars.stored_type(self._nest.operands[index].dtype)
            yield f"{ctype} piece{index}[PIECE] ALIGNED;"
        for number, sweep in enumerate(self._schedule.sweeps):
            yield from self._for_rows(sweep.before, ())
            yield from self._started(sweep, "SLOTS", "EACH(i, count)", "i")
            folds = [self._folds[index] for index in sweep.folds]
            yield from self._in_phases(number, braced("", self._sweep(sweep)), folds, [])
        if stores := self._schedule.stores:
            yield from braced("if (!part)", self._for_rows(self._schedule.after, stores))
        if self._form.streamed:
            yield "__atomic_thread_fence(__ATOMIC_SEQ_CST);"
        yield "return fault;"

    def span(self) -> Iterator[str]:
        """For an epilogue."""
        (sweep,) = self._schedule.sweeps
        yield from self._pointers("row", "start")
        yield from self._in_blocks(sweep) if self._has_blocks else self._line(sweep, in_line=False)
        yield "return fault;"

    @property
    def _has_blocks(self) -> bool:
        """Whether it works on bytes, and could compute on zeros past the end with no effect."""
        nest, steps = self._nest, self._form.steps
        varying = [x for at, x in enumerate(nest.statements) if not self._is_uniform[at]]
        return (
            any(each.dtype in ("int8", "uint8") for each in varying)
            and all(type(x) is Load or (type(x) is Compute and not x.fault) for x in varying)
            and all(step in (0, 1) for step in steps)
            and not any(each.tensor == INDEX for each in nest.operands)
        )

    def _in_blocks(self, sweep: Sweep) -> Iterator[str]:
        """A span as epilogue.h describes."""
        uniform, body = self._lane(sweep, in_line=False)
        written = [store.operand for store in sweep.stores]
        operands = enumerate(zip(self._nest.operands, self._form.steps, strict=True))
        types = {at: scalars.stored_type(x.dtype) for at, (x, step) in operands if step}
        block = ["const int64_t some = least(count - done, BLOCK);"]
        for at, ctype in types.items():
            given = f"p{at} + done, copy{at}, some, sizeof *p{at}, {int(at not in written)}"
            block += [f"{ctype} copy{at}[BLOCK], *block{at} = whole_block({given});"]
        loop = [self._pragma(()), *braced("for (int64_t i = 0; i < BLOCK; i++)", body)]
        block += braced(
            "", [*(f"{ctype} *p{at} = block{at};" for at, ctype in types.items()), *loop]
        )
        for at in types.keys() & written:
            copied = f"p{at} + done, copy{at}, some * sizeof *p{at}"
            block += [f"if (some < BLOCK) __builtin_memcpy({copied});"]
        yield from self._statements(uniform, in_line=False)
        yield from braced("for (int64_t done = 0; done < count; done += BLOCK)", block)

    def _sweep(self, sweep: Sweep) -> Iterator[str]:
        for ctype, name, start in self._scans(sweep):
            yield f"{ctype} {name}[SLOTS]; EACH(i, count) {name}[i] = {start};"
        is_jammed, width = self._is_jammed(sweep), self._form.width
        lines = [
            "locate(position, line_loops(g), g->line_depth, OPERANDS, at);",
            *(self._fetches(sweep, "0", width) if width else ()),
            *self._line(sweep, in_pieces=not (is_jammed or width)),
        ]
        lines = [
            "int64_t position = first;",
            *(self._jammed(sweep) if is_jammed else ()),
            *braced("for (; position < end; position++)", lines),
        ]
        lines = self._summed(sweep, lines, None, "SLOTS", "EACH(j, count)")
        steps = "TILE" if self._form.turned else "LONG"
        bound = f"const int64_t end = least(first + {steps}, bottom);"
        head = f"for (int64_t first = top; first < bottom; first += {steps})"
        yield from braced(head, [bound, *self._in_tiles(sweep, lines)])

    def _is_jammed(self, sweep: Sweep) -> bool:
        """Whether it takes several lines at once, which memory gives faster than it gives one. Each
        lane still has its elements in order."""
        is_of_one_table = len(self._starts(sweep)) == 1 and not self._form.width
        return is_of_one_table and may_jam(self._nest, sweep)

    def _jammed(self, sweep: Sweep) -> list[str]:
        each = f"for (int line = 0; line < {_JAMMED_LINES}; line++)"
        uniform, body = self._lane(sweep, in_line=True)
        own = "const int64_t *const at = lines[line], position = jammed + line;"
        lane = ["#pragma GCC unroll 4", *braced(each, [own, *self._statements(uniform), *body])]
        ((at, start),) = self._starts(sweep).items()
        found = [*self._statements(uniform), f"starts[line] = {start};"]
        ends = f"starts[line], starts[line + {_JAMMED_LINES}]"
        piece = [
            "const int64_t to = least(from + JAMMED_PIECE, count);",
            f"{each} fetch_piece(g, {ends}, from, count, {self._lane_bytes(at)}, {_JAMMED_LINES});",
            self._pragma(sweep.body),
            *braced("for (int64_t i = from; i < to; i++)", lane),
        ]
        lines = [
            "const int64_t jammed = position;",
            f"int64_t lines[{_JAMMED_LINES}][OPERANDS];",
            f"{each} locate(jammed + line, line_loops(g), g->line_depth, OPERANDS, lines[line]);",
            f"const void *starts[{2 * _JAMMED_LINES}];",
            "#pragma GCC unroll 1",
            f"for (int line = 0; line < {2 * _JAMMED_LINES}; line++)",
            *_in_line("jammed + line", found),
            *braced("for (int64_t from = 0; from < count; from += JAMMED_PIECE)", piece),
        ]
        return braced(
            f"for (; position + {_JAMMED_LINES} <= end; position += {_JAMMED_LINES})", lines
        )

    def _in_tiles(self, sweep: Sweep, lines: Iterable[str]) -> Iterator[str]:
        def sides(operands: Iterable[int]) -> Iterator[tuple[str, str, str]]:
            for at in (each for each in operands if each in self._form.turned):
                yield f"tile{at}, TILE", f"p{at} + first, g->step[{at}]", f"sizeof *p{at}"

        statements = map(self._nest.statements.__getitem__, sweep.body)
        for tile, memory, size in sides(x.operand for x in statements if isinstance(x, Load)):
            yield f"turn({tile}, {memory}, count, end - first, {size});"
        yield from lines
        for tile, memory, size in sides(store.operand for store in sweep.stores):
            yield f"turn({memory}, {tile}, end - first, count, {size});"

    def _lane(self, sweep: Sweep, *, in_line: bool) -> tuple[list[int], list[str]]:
        """The statements that all lanes of a line share, and the code for one lane."""
        statements = self._nest.statements
        varying = [index for index in sweep.body if not self._is_uniform[index]]
        uniform = [index for index in sweep.body if self._is_uniform[index]]
        readers = [*map(statements.__getitem__, [*varying, *sweep.folds]), *sweep.stores]
        body = [
            *self._recalled({arg for each in readers for arg in each.args} - set(varying)),
            *self._statements(varying, in_line=in_line),
            *(_spelled(line, "i") for index in sweep.folds for line in self._folds[index].step),
            *(self._store(store, in_line=in_line) for store in sweep.stores),
        ]
        return uniform, body

    def _line(self, sweep: Sweep, *, in_line: bool = True, in_pieces: bool = True) -> Iterator[str]:
        uniform, body = self._lane(sweep, in_line=in_line)
        in_pieces &= bool(self._form.fetched or self._form.streamed)
        lanes = "int64_t i = from; i < to" if in_pieces else "int64_t i = 0; i < count"
        varying = (index for index in sweep.body if index not in uniform)
        loop = [self._pragma(varying), *braced(f"for ({lanes}; i++)", body)]
        once = list(self._statements(uniform, in_line=in_line))
        yield from self._in_pieces(sweep, once, loop) if in_pieces else (*once, *loop)

    def _starts(self, sweep: Sweep) -> dict[int, str]:
        """Where the line begins, in each operand that is fetched."""
        return {
            x.operand: " + ".join([f"p{x.operand}", f"at[{x.operand}]", *map("v{}".format, x.args)])
            for x in map(self._nest.statements.__getitem__, sweep.body)
            if isinstance(x, Load | Lookup) and x.operand in self._form.fetched
            if all(self._is_uniform[arg] for arg in x.args)
        }

    def _in_pieces(self, sweep: Sweep, once: list[str], loop: list[str]) -> Iterator[str]:
        """A line as pieces.h describes. `once` are the statements that all its lanes share."""
        starts = self._starts(sweep)
        streamed = [each.operand for each in sweep.stores if each.operand in self._form.streamed]
        following = [
            *once,
            *(f"next{at} = {start};" for at, start in starts.items()),
            *(f"fetch_ends(p{x} + at[{x}], p{x} + at[{x}] + count);" for x in streamed),
        ]
        past = [f"past_line(p{at} + at[{at}] + from, sizeof *p{at})" for at in streamed[:1]]
        piece = [
            f"to = least({' - '.join(['from + PIECE', *past])}, count);",
            *(
                f"fetch_piece(g, {x}, next{at}, from, count, {self._lane_bytes(at)}, 1);"
                for at, x in starts.items()
            ),
            *loop,
            *(
                f"stream(p{x} + at[{x}] + from, piece{x}, to - from, sizeof *p{x});"
                for x in streamed
            ),
        ]
        yield from (f"const void *next{at};" for at in starts)
        yield from (*_in_line("position + 1", following), *once)
        yield from braced("for (int64_t from = 0, to; from < count; from = to)", piece)

    def _for_rows(self, indices: Sequence[int], stores: Sequence[Store]) -> Iterator[str]:
        varying = [index for index in indices if not self._is_uniform[index]]
        yield from self._statements(index for index in indices if self._is_uniform[index])
        if not (varying or stores):
            return
        readers = [*map(self._nest.statements.__getitem__, varying), *stores]
        held = [] if stores else varying
        body = [
            *self._recalled({arg for each in readers for arg in each.args} - set(varying)),
            *self._statements(varying),
            *(f"row{index}[i] = v{index};" for index in held),
            *map(self._store, stores),
        ]
        yield from (f"{self._type(index)} row{index}[SLOTS];" for index in held)
        yield from (self._pragma(varying), *braced("for (int64_t i = 0; i < count; i++)", body))

    def _recalled(self, indices: Iterable[int]) -> Iterator[str]:
        for index in sorted(index for index in indices if not self._is_uniform[index]):
            fold = self._folds.get(index)
            value = _spelled(fold.result, "i") if fold else f"row{index}[i]"
            yield scalars.declare(index, self._nest.statements[index].dtype, value)


class _Along(_Renderer):
    """A row goes by `LANES` elements at a time, of which `j` counts the lane."""

    def task(self) -> Iterator[str]:
        yield from self._pointers("unit", None)
        if len(self._schedule.sweeps) > 1:
            yield from (f"const int64_t ahead{i} = to_next_row(g, {i});" for i in self._streams())
        offset, all_kept = 0, sum(self.kept.values())
        for index, size in self.kept.items():
            ctype, share = self._type(index), f"g->kept_bytes / {all_kept} * {offset}"
            yield f"{ctype} *kept{index} = ({ctype} *)(kept + {share});"
            offset += size
        for number, sweep in enumerate(self._schedule.sweeps):
            yield from self._statements(sweep.before)
            yield from self._started(sweep, "LANES", "EACH(j, LANES)", "j")
            folds = [self._folds[index] for index in sweep.folds]
            halves = [_spelled(x, "j", "{}[j + half]".format) for each in folds for x in each.meet]
            met = braced("BY_HALVES", halves) if folds else []
            yield from self._in_phases(number, self._sweep(sweep, number), folds, met)
            for index, fold in zip(sweep.folds, folds, strict=True):
                dtype = self._nest.statements[index].dtype
                yield scalars.declare(index, dtype, _spelled(fold.result, "0"))
        if stores := self._schedule.stores:
            last = [*self._statements(self._schedule.after), *map(self._store, stores)]
            yield from braced("if (!part)", last)
        yield "return fault;"

    def _sweep(self, sweep: Sweep, number: int) -> Iterator[str]:
        statements, scans = self._nest.statements, list(self._scans(sweep))
        varying = [i for i in sweep.body if not self._is_uniform[i] or self._form.keeps]
        body = [
            "const int64_t i = first + j, position = done + i;",
            *(
                scalars.declare(i, statements[i].dtype, f"kept{i}[position]")
                for i in sweep.recalled
            ),
            *self._statements(varying),
            *(f"kept{i}[position] = v{i};" for i in sweep.body if i in self.kept),
            *(_spelled(line, "j") for index in sweep.folds for line in self._folds[index].step),
            *map(self._store, sweep.stores),
        ]

        def lanes(count: str) -> list[str]:
            loop = braced(f"for (int64_t j = 0; j < {count}; j++)", body)
            return loop if scans else [self._pragma(varying), *loop]

        is_from_memory = not (number and self._form.keeps)
        fetches = self._fetches(sweep, "first", "LANES") if is_from_memory else ()
        whole = [*fetches, *self._prefetches(number), *lanes("LANES")]
        lines = braced("for (; first < end_SHORT; first += LANES)", whole)
        for steps, end in (("SHORT", "end_LONG"), ("LONG", "whole")):
            summed = self._summed(sweep, lines, steps == "SHORT", "LANES", "EACH(j, LANES)")
            bound = f"const int64_t end_{steps} = least(first + {steps} * LANES, whole);"
            lines = braced(f"while (first < {end})", [bound, *summed])
        rest = self._summed(sweep, lanes("(stop & (LANES - 1))"), None, "LANES", "EACH(j, LANES)")
        if self._is_cut:
            head = "int64_t block = part * g->per_part"
            head += "; block < least((part + 1) * g->per_part, g->lines * g->blocks); block++"
            located = [
                "const int64_t line = g->blocks > 1 ? block / g->blocks : block;",
                "int64_t first = (block - line * g->blocks) * g->block;",
                "const int64_t stop = least(first + g->block, g->length);",
            ]
        else:
            head = "int64_t line = 0; line < g->lines; line++"
            located = ["int64_t first = 0;", "const int64_t stop = g->length;"]
        line = [
            *located,
            "const int64_t done = line * g->length, whole = stop & -LANES;",
            "locate(line, line_loops(g), g->line_depth, OPERANDS, at);",
            *self._statements(index for index in sweep.body if index not in varying),
            *lines,
            *braced("if (whole < stop)", rest),
        ]
        totals = [f"{ctype} {name} = {start};" for ctype, name, start in scans]
        yield from braced("", [*totals, *braced(f"for ({head})", line)])

    def _streams(self) -> list[int]:
        operands = enumerate(zip(self._nest.operands, self._form.steps, strict=True))
        return [at for at, (operand, step) in operands if step == 1 and operand.tensor != INDEX]

    def _prefetches(self, number: int) -> list[str]:
        """Memory would be idle after a row's first sweep, so the others fetch the next row."""
        ours = self._streams()[number - 1 :: len(self._schedule.sweeps) - 1] if number else []
        return [f"__builtin_prefetch(p{i} + first + ahead{i});" for i in ours]


def _in_line(position: str, body: Iterable[str]) -> list[str]:
    """A block in which `at` is that of another line, or of the last if there is no such line."""
    line = f"least({position}, g->lines - 1)"
    located = f"locate({line}, line_loops(g), g->line_depth, OPERANDS, at);"
    return braced("", ["int64_t at[OPERANDS];", located, *body])


def _cheapened(statement: Compute, nest: Nest) -> Compute:
    """`exp(x - max(x))` cannot overflow, and has the same bits from shorter code."""
    if statement.code != "inline_expf({0})":
        return statement
    match nest.statements[statement.args[0]]:
        case Compute(code="{0} - {1}", args=(x, shift)):
            match nest.statements[shift]:
                case Fold(kind="max", args=(folded,)) if folded == x:
                    return statement._replace(code="exp_of_negativef({0})")
    return statement


def _spelled(line: str, lane: str, other: Callable[[str], str] = str) -> str:
    """A line of an accumulator's. `other` spells a field of the one that it meets."""
    return re.sub(r"#(\w+)", lambda found: other(found[1]), line.replace("@", lane))
