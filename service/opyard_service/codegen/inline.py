"""A nest as plain C loops on one thread, which stand inside a larger function."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from opyard._core.lengths import is_symbolic, same
from opyard_service.codegen import scalars
from opyard_service.codegen.accumulators import Accumulator, accumulator
from opyard_service.codegen.geometry import Loop
from opyard_service.codegen.nest import (
    INDEX,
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
from opyard_service.codegen.schedule import Schedule, Sweep, schedule

_LANES = 16
_WIDTH = 1024
"""The most rows that are folded side by side."""
_JAMMED_LINES = 8
_MOST_JAMMED = 8  # statements


class Variable(NamedTuple):
    """A tensor of one element that is held in a C variable, as memory would hold it."""

    name: str
    is_complex: bool
    """It is then an array of two floats."""


def inline(
    nest: Nest,
    geometry: Geometry,
    tensors: Callable[[int], str | Variable],
    integer: Callable[[int], str],
    report: scalars.Report = scalars.noted,
    last_lines: Mapping[int, str] = {},
) -> list[str]:
    """`tensors` gives the address of a tensor, and `integer` spells a size. By default the code
    raises the variable `fault` to the number of any fault. `last_lines` is for the operands that
    come from memory, and gives each a variable that lasts from one run of the code to the next."""
    return list(_Inline(nest, geometry, tensors, integer, report, last_lines).lines())


def is_across(nest: Nest, geometry: Geometry) -> bool:
    """Whether it folds many rows side by side, since they are the columns of its largest input."""
    if not (geometry.parallel and geometry.row) or nest.scans:
        return False
    across, along = (x[-1].strides[geometry.leading] for x in (geometry.parallel, geometry.row))
    return same(across, 1) and not same(along, 1) and len(schedule(nest, keeps=()).sweeps) == 1


class _Inline:
    """`i0`, `i1` and so on count the loops, the parallel ones first."""

    def __init__(
        self,
        nest: Nest,
        geometry: Geometry,
        tensors: Callable[[int], str | Variable],
        integer: Callable[[int], str],
        report: scalars.Report,
        last_lines: Mapping[int, str],
    ) -> None:
        self._report, self._last_lines = report, last_lines
        self._nest, self._geometry, self._integer = nest, geometry, integer
        self._memory = [None if x.tensor == INDEX else tensors(x.tensor) for x in nest.operands]
        self._loops = loops = [*geometry.parallel, *geometry.row]
        self._outer = len(geometry.parallel) if nest.has_rows else 0
        """How many loops are around the sweeps."""
        self._extents = [integer(each.extent) for each in loops]
        self._is_across = is_across(nest, geometry)
        self._moves: list[bool] = []
        """Whether a statement changes within the innermost loop."""
        inner = geometry.parallel if self._is_across else loops
        strides = inner[-1].strides if inner else [0] * len(nest.operands)
        for each in nest.statements:
            steps = isinstance(each, Load | Lookup) and not same(strides[each.operand], 0)
            follows = not isinstance(each, Fold) and any(self._moves[arg] for arg in each.args)
            self._moves.append(steps or follows or isinstance(each, Running))

    def lines(self) -> Iterator[str]:
        operands = zip(self._nest.operands, self._memory, self._geometry.starts, strict=True)
        for at, (operand, memory, start) in enumerate(operands):
            if isinstance(memory, str):
                # An arena holds tensors of several types in turn.
                yield f"typedef {scalars.stored_type(operand.dtype)} MAY_ALIAS Element{at};"
                first = f"(Element{at} *)({memory}) + {self._integer(start)}"
                yield f"Element{at} *const p{at} = {first};"
        ordered = schedule(self._nest, keeps=())
        if self._is_across:
            yield from self._within(range(self._outer - 1), self._across(ordered))
            return
        row = [line for each in ordered.sweeps for line in self._sweep(each)]
        row += [*self._statements(ordered.after), *map(self._store, ordered.stores)]
        yield from self._within(range(self._outer), row)

    def _within(self, loops: range, lines: list[str]) -> list[str]:
        for at in reversed(loops):
            lines = braced(f"for (int64_t i{at} = 0; i{at} < {self._extents[at]}; i{at}++)", lines)
        return lines

    def _across(self, ordered: Schedule) -> list[str]:
        """The last parallel loop, a block at a time, and innermost."""
        (sweep,), statements, at = ordered.sweeps, self._nest.statements, self._outer - 1
        folds, indices = self._folds(sweep), sorted([*sweep.before, *sweep.body])
        fields = {name: field for fold in folds.values() for name, field in fold.fields.items()}

        def lanes(indices: Sequence[int], first: Iterable[str], last: Iterable[str]) -> list[str]:
            body = [f"const int64_t i{at} = first + j;", *first, *self._statements(indices), *last]
            return [self._simd(indices), *braced("for (int64_t j = 0; j < count; j++)", body)]

        steps = [_in_lane(line, "j") for fold in folds.values() for line in fold.step]
        shared = [each for each in indices if not self._moves[each]]
        moving = [each for each in indices if self._moves[each]]
        line = [
            *self._statements(shared),
            *lanes(moving, self._position(), [*steps, *map(self._store, sweep.stores)]),
        ]
        down = self._within(range(self._outer, len(self._loops)), line)
        if self._is_jammed(sweep):
            i, count = f"i{self._outer}", self._extents[-1]
            types = {x: scalars.value_type(statements[x].dtype) for x in shared}
            each, own = (
                f"for (int line = 0; line < {_JAMMED_LINES}; line++)",
                f"const int64_t {i} = top + line;",
            )
            held = [own, *self._statements(shared), *(f"line{x}[line] = v{x};" for x in shared)]
            recalled = (f"const {ctype} v{x} = line{x}[line];" for x, ctype in types.items())
            several = braced(each, [own, *recalled, *self._statements(moving), *steps])
            jammed = [
                *(f"{ctype} line{x}[{_JAMMED_LINES}];" for x, ctype in types.items()),
                *braced(each, held),
                self._simd(moving),
                *lanes((), ["#pragma GCC unroll 8", *several], ())[1:],
            ]
            head = f"for (; top + {_JAMMED_LINES} <= {count}; top += {_JAMMED_LINES})"
            rest = braced(f"for (int64_t {i} = top; {i} < {count}; {i}++)", line)
            down = ["int64_t top = 0;", *braced(head, jammed), *rest]
        results = (
            scalars.declare(index, statements[index].dtype, _in_lane(fold.result, "j"))
            for index, fold in folds.items()
        )
        block = [
            f"const int64_t count = least({self._extents[at]} - first, {_WIDTH});",
            *(f"{ctype} {name}[{_WIDTH}];" for name, (ctype, _) in fields.items()),
            *lanes((), (), (f"{name}[j] = {start};" for name, (_, start) in fields.items())),
            *down,
            *lanes([*sweep.before, *ordered.after], results, map(self._store, ordered.stores)),
        ]
        head = f"for (int64_t first = 0; first < {self._extents[at]}; first += {_WIDTH})"
        return braced(head, block)

    def _is_jammed(self, sweep: Sweep) -> bool:
        """Whether a short fold takes several lines at once, and so stores its totals less often."""
        only_folds = not (sweep.stores or self._nest.counts) and len(sweep.body) <= _MOST_JAMMED
        row = self._geometry.row
        return (
            only_folds and len(row) == 1 and not _is_short(row[0]) and is_symbolic(self._geometry)
        )

    def _position(self) -> list[str]:
        """Declares an element's place in its row, if a fold needs it."""
        position = "0"
        for at in range(self._outer, len(self._loops)):
            position = f"({position}) * {self._extents[at]} + i{at}"
        return [f"const int64_t position = {position};"] * self._nest.counts

    def _simd(self, indices: Iterable[int]) -> str:
        can_fail = any(getattr(self._nest.statements[at], "fault", 0) for at in indices)
        return "#pragma omp simd" + " reduction(max : fault)" * can_fail

    def _sweep(self, sweep: Sweep) -> Iterator[str]:
        statements, folds = self._nest.statements, self._folds(sweep)
        yield from self._statements(sweep.before)
        for fold in folds.values():
            yield from (f"{ctype} {name}[1] = {{{x}}};" for name, (ctype, x) in fold.fields.items())
        totals = [
            f"{scalars.total_type(each.dtype)} running{at} = {'-0.0' if each.kind == 'sum' else 1};"
            for at in sweep.body
            if isinstance(each := statements[at], Running)
        ]
        line = [
            *self._statements(at for at in sweep.body if not self._moves[at]),
            *self._line(sweep, list(folds.values()), in_turn=bool(totals)),
        ]
        lines = self._within(range(self._outer, len(self._loops) - 1), line)
        yield from braced("", [*totals, *lines])
        for at, fold in folds.items():
            yield scalars.declare(at, statements[at].dtype, _in_lane(fold.result, "0"))

    def _folds(self, sweep: Sweep) -> dict[int, Accumulator]:
        """A sum goes straight into its total, with no shorter part."""
        statements, folds = self._nest.statements, {}
        for at in sweep.folds:
            statement = statements[at]
            assert isinstance(statement, Fold)
            folds[at] = fold = accumulator(at, statement, statements[statement.args[0]].dtype)
            if fold.part:
                (total,) = fold.fields
                folds[at] = fold._replace(step=[x.replace(fold.part[0], total) for x in fold.step])
        return folds

    def _line(self, sweep: Sweep, folds: Sequence[Accumulator], *, in_turn: bool) -> list[str]:
        """One run of the innermost loop. Folds take whole vectors first, and then the rest."""
        moving = [at for at in sweep.body if self._moves[at]]
        body = [*self._statements(moving), *map(self._store, sweep.stores), *self._position()]
        steps = [line for fold in folds for line in fold.step]
        singly = [*body, *(_in_lane(line, "0") for line in steps)]
        if len(self._loops) == self._outer:
            return singly
        i, count, simd = f"i{len(self._loops) - 1}", self._extents[-1], self._simd(moving)

        def from_(first: str) -> list[str]:
            return braced(f"for (int64_t {i} = {first}; {i} < {count}; {i}++)", singly)

        if in_turn or _is_short(self._loops[-1]):
            return from_("0")
        if not folds:
            return [simd, *from_("0")]
        fields = {name: field for fold in folds for name, field in fold.fields.items()}

        def of_lanes(lines: Iterable[str], other: str = "") -> list[str]:
            return [_in_lane(re.sub(r"\b(\w+)\[@\]", r"\1s[@]", x), "j", other) for x in lines]

        meet = [line for fold in folds for line in fold.meet]
        each_lane = f"for (int64_t j = 0; j < {_LANES}; j++)"
        vector = braced(each_lane, [f"const int64_t {i} = first + j;", *body, *of_lanes(steps)])
        guesses, fetches = self._fetches(moving)
        vectors = [
            *guesses,
            *(f"{ctype} {name}s[{_LANES}];" for name, (ctype, _) in fields.items()),
            *braced(each_lane, [f"{name}s[j] = {x};" for name, (_, x) in fields.items()]),
            *braced(
                f"for (int64_t first = 0; first < whole; first += {_LANES})",
                [*fetches, simd, *vector],
            ),
            *braced(f"IN_HALVES({_LANES})", of_lanes(meet, "{}s[j + half]")),
            *(_in_lane(line, "0", "{}s[0]") for line in meet),
        ]
        whole = f"const int64_t whole = {count} & -{_LANES};"
        return [whole, *braced("if (whole)", vectors), *from_("whole")]

    def _fetches(self, moving: Iterable[int]) -> tuple[list[str], list[str]]:
        """A fold fetches the line that it will read next, and two vectors more, for the rest and in
        case lines grow. Gives the code for before the vectors, and for each."""
        before, fetches, i = [], [], f"i{len(self._loops) - 1}"
        for each in map(self._nest.statements.__getitem__, moving):
            if not isinstance(each, Load | Lookup) or any(self._moves[x] for x in each.args):
                continue
            if (at := each.operand) in self._last_lines and same(self._loops[-1].strides[at], 1):
                start = f"({{ const int64_t {i} = 0; &{self._element(at, each.args)}; }})"
                size = f"sizeof *p{at}"
                before += [
                    f"const intptr_t next{at} = next_line({start}, &{self._last_lines[at]});",
                    f"fetch((char *)(next{at} + whole * {size}), {2 * _LANES} * {size});",
                ]
                fetches.append(f"fetch((char *)(next{at} + first * {size}), {_LANES} * {size});")
        return before, fetches

    def _statements(self, indices: Iterable[int]) -> Iterator[str]:
        for index in indices:
            match statement := self._nest.statements[index]:
                case Load(dtype, operand, args) | Lookup(dtype, operand, args):
                    loaded = scalars.loaded(dtype, self._element(operand, args))
                    yield scalars.declare(index, dtype, loaded)
                case Offset(table=table):
                    length, stride = map(self._integer, self._geometry.tables[table])
                    yield from scalars.offset(
                        index, statement, self._nest, length, stride, self._report
                    )
                case Compute():
                    yield from scalars.compute(index, statement, self._report)
                case Running(dtype, kind, (arg,)):
                    yield f"running{index} {scalars.OPERATORS[kind]}= v{arg};"
                    yield scalars.declare(index, dtype, scalars.rounded(dtype, f"running{index}"))

    def _store(self, store: Store) -> str:
        value = scalars.stored(self._nest.operands[store.operand].dtype, f"v{store.statement}")
        return f"{self._element(store.operand, store.args[1:])} = {value};"

    def _element(self, operand: int, offsets: Iterable[int]) -> str:
        if isinstance(memory := self._memory[operand], Variable):
            part = int(self._nest.operands[operand].is_imaginary)
            return f"{memory.name}[{part}]" if memory.is_complex else memory.name
        strides = enumerate(loop.strides[operand] for loop in self._loops)
        terms = [
            f"i{at} * {self._integer(stride)}" for at, stride in strides if not same(stride, 0)
        ]
        moved = " + ".join([*(f"v{each}" for each in offsets), *terms]) or 0
        start = self._geometry.starts[operand]
        return f"p{operand}[{moved}]" if memory else f"{self._integer(start)} + {moved}"


def _is_short(loop: Loop) -> bool:
    return type(loop.extent) is int and loop.extent <= _LANES // 2


def _in_lane(line: str, lane: str, other: str = "") -> str:
    """A line of an accumulator's. `other` spells a field of the one that it meets."""
    return re.sub(r"#(\w+)", lambda found: other.format(found[1]), line.replace("@", lane))
