"""The C renderer: a nest becomes tasks of vector loops, and its geometry their parameters."""

import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from opyard._core.dtypes import FLOATS
from opyard._core.lengths import most
from opyard_service.codegen import scalars
from opyard_service.codegen.geometry import LINE_BYTES, ceil_div, flattened, round_up
from opyard_service.codegen.nest import SUMS, Compute, Fold, Geometry, Load, Lookup, Nest, Store
from opyard_service.codegen.scalars import braced
from opyard_service.codegen.schedule import Sweep, schedule

PRELUDE = scalars.headers("cpu.h", "scheduler.h", "branchless.h", "scalar.h")
_TASKS = scalars.headers("nest.h", "tasks.h")
_EPILOGUE = scalars.headers("nest.h", "epilogue.h")

_BLOCK = 4096  # elements of a row that make a task, or a part of a sum
_ELEMENTS_PER_CLAIM = 16_384  # how much a thread takes from the queue at once
_WIDE_TYPES = ("double", "int64_t", "uint64_t")


class Rendered(NamedTuple):
    source: str
    reduces: bool
    kept_bytes: int
    """The scratch that a thread needs for each element of its row."""

    def params(self, geometry: Geometry) -> tuple[int, ...]:
        """The `Geometry` of nest.h. A task is a row, or with no reduction a block of one."""
        length = geometry.inner.extent
        blocks = 1 if self.reduces else ceil_div(length, _BLOCK)
        return (
            geometry.row_count * blocks,
            most(_ELEMENTS_PER_CLAIM * blocks // geometry.row_length, 1),
            blocks,
            geometry.row_length // length,
            length,
            self.scratch_bytes(geometry),
            len(geometry.rows),
            len(geometry.lines),
            *geometry.inner.strides,
            *flattened(geometry.rows),
            *flattened(geometry.lines),
            *(number for table in geometry.tables for number in table),
        )

    def scratch_bytes(self, geometry: Geometry) -> int:
        return self.kept_bytes * round_up(geometry.row_length, LINE_BYTES)


@functools.lru_cache(maxsize=1024)
def render(nest: Nest, tensors: int) -> Rendered:
    """`tensors` counts the node's inputs and outputs, which the scratch follows in `data`."""
    renderer = _Renderer(nest)
    if renderer.sums:
        driver = [f"typedef {scalars.stored_type(renderer.sums.dtype)} Sum;", _EPILOGUE]
        head = "run_span({}, int64_t row, int64_t start, int64_t stop, const Sum *sums)"
    else:
        driver, head = [_TASKS], "run_task({}, int64_t task, char *scratch)"
    source = [
        PRELUDE,
        *nest.helpers,
        f"enum {{ OPERANDS = {len(nest.operands)}, SCRATCH = {tensors}, BLOCK = {_BLOCK} }};\n",
        *driver,
        *braced(
            "INLINE int " + head.format("char *const *data, const Geometry *g"), renderer.task()
        ),
        "",
    ]
    return Rendered("\n".join(source), renderer.reduces, sum(renderer.kept.values()))


class _Accumulator(NamedTuple):
    """How a fold is spelled. It has a value for each lane, and these meet when the row ends."""

    start: list[str]
    step: list[str]
    meet: list[str]
    result: str
    block: str | None = None
    """A sum starts from zero after so many elements, so that a long one does not drift."""
    block_start: str = ""
    block_end: str = ""


def _accumulator(index: int, fold: Fold) -> _Accumulator:
    total, value, ctype = f"fold{index}", f"v{fold.args[0]}", scalars.value_type(fold.dtype)
    is_float = fold.dtype in FLOATS
    if fold.kind == "sum":
        part = f"part{index}"
        return _Accumulator(
            [f"{'double' if is_float else ctype} {total}[LANES] = {{0}};"],
            [f"{part}[j] += {value};"],
            [f"{total}[j] += {total}[j + half];"],
            scalars.rounded(fold.dtype, f"{total}[0]"),
            "SHORT" if ctype == "float" else "BLOCK",
            f"{ctype} {part}[LANES] = {{0}};",
            f"EACH_LANE {total}[j] += {part}[j];",
        )
    beats = ">" if fold.kind in ("max", "any") else "<"
    start = [f"{ctype} {total}[LANES];", f"EACH_LANE {total}[j] = {scalars.identity(fold)};"]
    step, meet = (
        f"{total}[j] = {other} {beats} {total}[j] ? {other} : {total}[j];"
        for other in (value, f"{total}[j + half]")
    )
    if not is_float:
        return _Accumulator(start, [step], [meet], f"{total}[0]")
    # A vector max drops NaN, so it is carried beside it.
    nan = f"nan{index}"
    return _Accumulator(
        [*start, f"int {nan}[LANES] = {{0}};"],
        [step, f"{nan}[j] |= -({value} != {value});"],
        [meet, f"{nan}[j] |= {nan}[j + half];"],
        f"{nan}[0] ? NAN : {total}[0]",
    )


class _Renderer:
    def __init__(self, nest: Nest) -> None:
        self._nest = nest
        self._schedule = schedule(nest, keeps=(Compute, Lookup))
        self.reduces = nest.reduces
        self.sums = next((each for each in nest.operands if each.tensor == SUMS), None)
        self.kept = {i: 8 if self._type(i) in _WIDE_TYPES else 4 for i in self._schedule.kept}

    def task(self) -> Iterator[str]:
        yield "int fault = 0;"
        yield "int64_t at[OPERANDS];"
        if self.reduces:
            yield "const int64_t row = task;"
        elif not self.sums:
            yield "const int64_t row = g->blocks > 1 ? task / g->blocks : task;"
            yield "const int64_t start = g->blocks > 1 ? task % g->blocks * BLOCK : 0;"
            yield "const int64_t stop = least(start + BLOCK, g->length);"
        yield "locate(row, g->loops, g->row_depth, OPERANDS, at);"
        for index, operand in enumerate(self._nest.operands):
            ctype = scalars.stored_type(operand.dtype)
            if operand is self.sums:
                yield f"const {ctype} *p{index} = sums;"
            else:
                yield f"{ctype} *p{index} = ({ctype} *)data[{operand.tensor}] + at[{index}];"
            if operand.access == "contiguous" and len(self._schedule.sweeps) > 1:
                yield f"const int64_t ahead{index} = to_next_row(g, {index});"
            if operand.access == "strided":
                yield f"const int64_t step{index} = g->step[{index}];"
        for each in self._nest.statements:
            if isinstance(each, Lookup):
                length, stride = (f"tables(g)[{2 * each.table + field}]" for field in (0, 1))
                yield f"const int64_t length{each.table} = {length}, stride{each.table} = {stride};"
        offset, all_kept = 0, sum(self.kept.values())
        for index, size in self.kept.items():
            ctype, share = self._type(index), f"g->scratch_bytes / {all_kept} * {offset}"
            yield f"{ctype} *kept{index} = ({ctype} *)(scratch + {share});"
            offset += size
        for number, sweep in enumerate(self._schedule.sweeps):
            yield from self._statements(sweep.before)
            yield from self._sweep(sweep, self._prefetches(number))
        yield from self._statements(self._schedule.after)
        yield from map(self._store, self._schedule.stores)
        yield "return fault;"

    def _sweep(self, sweep: Sweep, prefetches: list[str]) -> Iterator[str]:
        statements = self._nest.statements
        folds = {i: _accumulator(i, f) for i in sweep.folds if isinstance(f := statements[i], Fold)}
        can_fail = any(getattr(statements[index], "fault", 0) for index in sweep.body)
        simd = "#pragma omp simd" + " reduction(max : fault)" * can_fail
        body = [
            *(
                scalars.declare(i, statements[i].dtype, f"kept{i}[done + i]")
                for i in sweep.recalled
            ),
            *self._statements(sweep.body),
            *(f"kept{i}[done + i] = v{i};" for i in sweep.body if i in self.kept),
            *(line for fold in folds.values() for line in fold.step),
            *map(self._store, sweep.stores),
        ]
        if not self.reduces:
            yield from (simd, *braced("for (int64_t i = start; i < stop; i++)", body))
            return

        def lanes(count: str) -> list[str]:
            head = f"for (int64_t j = 0; j < {count}; j++)"
            return [simd, *braced(head, ["const int64_t i = first + j;", *body])]

        def summed(lines: Iterable[str], *blocks: str) -> list[str]:
            ours = [fold for fold in folds.values() if fold.block in blocks]
            return [*(f.block_start for f in ours), *lines, *(f.block_end for f in ours)]

        def cut(block: str, head: str, lines: Iterable[str]) -> Iterable[str]:
            end = f"const int64_t end_{block} = least(first + {block}, whole);"
            return braced(f"while (first < {head})", [end, *summed(lines, block)])

        steps = braced("for (; first < end_SHORT; first += LANES)", prefetches + lanes("LANES"))
        rest = summed(lanes("(g->length & (LANES - 1))"), "SHORT", "BLOCK")
        line = [
            "locate(line, line_loops(g), g->line_depth, OPERANDS, at);",
            "const int64_t done = line * g->length, whole = g->length & -LANES;",
            "int64_t first = 0;",
            *cut("BLOCK", "whole", cut("SHORT", "end_BLOCK", steps)),
            *braced("if (whole < g->length)", rest),
        ]
        yield from (line for fold in folds.values() for line in fold.start)
        yield from braced("for (int64_t line = 0; line < g->lines; line++)", line)
        for index, fold in folds.items():
            yield from braced("BY_HALVES", fold.meet)
            yield scalars.declare(index, statements[index].dtype, fold.result)

    def _prefetches(self, number: int) -> list[str]:
        """Memory would be idle after a row's first sweep, so the others fetch the next row."""
        later = len(self._schedule.sweeps) - 1
        moving = [i for i, each in enumerate(self._nest.operands) if each.access == "contiguous"]
        ours = moving[number - 1 :: later] if number else []
        return [f"__builtin_prefetch(p{i} + first + ahead{i});" for i in ours]

    def _statements(self, indices: Iterable[int]) -> Iterator[str]:
        for index in indices:
            match statement := self._nest.statements[index]:
                case Load(dtype, operand):
                    yield scalars.declare(index, dtype, scalars.loaded(dtype, self._at(operand)))
                case Lookup(dtype, operand, table=table):
                    yield from scalars.checked_index(index, statement, self._nest, f"length{table}")
                    memory = self._at(operand, f"k{index} * stride{table}")
                    yield scalars.declare(index, dtype, scalars.loaded(dtype, memory))
                case Compute():
                    yield from scalars.compute(index, statement)

    def _store(self, store: Store) -> str:
        dtype = self._nest.operands[store.operand].dtype
        return f"{self._at(store.operand)} = {scalars.stored(dtype, f'v{store.statement}')};"

    def _at(self, operand: int, *terms: str) -> str:
        access = self._nest.operands[operand].access
        if access != "uniform":
            line = [f"at[{operand}]"] if self.reduces else []
            terms = (*terms, *line, "i" if access == "contiguous" else f"i * step{operand}")
        return f"p{operand}[{' + '.join(terms) or 0}]"

    def _type(self, index: int) -> str:
        return scalars.value_type(self._nest.statements[index].dtype)
