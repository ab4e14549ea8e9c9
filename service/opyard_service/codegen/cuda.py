"""The CUDA renderer: a tiled nest becomes one kernel, and its sizes that kernel's parameters."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from opyard._core.dtypes import FLOATS
from opyard_service.codegen import scalars
from opyard_service.codegen.geometry import Loop, ceil_div
from opyard_service.codegen.nest import (
    INDEX,
    Compute,
    Fold,
    Geometry,
    Load,
    Lookup,
    Offset,
    Running,
    Store,
)
from opyard_service.codegen.scalars import braced
from opyard_service.codegen.schedule import Sweep, schedule
from opyard_service.codegen.tiling import Tiling
from opyard_service.registry.launch import Grid

PRELUDE = scalars.headers("cuda.h", "bfloat16.h", "quick_paths.h", "scalar.h")
_THREAD_GROUP = scalars.headers("thread_group.h")

_ARGUMENT_WORDS = 512  # every GPU takes 4 KiB of arguments
_PARTIAL_BYTES = 16
_FOLDS = {
    "sum": "Sum",
    "prod": "Product",
    "max": "Max",
    "any": "Max",
    "min": "Min",
    "all": "Min",
    "argmax": "First<Max>",
    "argmin": "First<Min>",
}
_ON_BFLOAT16 = {
    "-{0}": "-{0}",
    "{0} + {1}": "fma_bfloat16({0}, 1.0f, {1})",
    "{0} - {1}": "fma_bfloat16({1}, -1.0f, {0})",
    "{0} * {1}": "multiply_bfloat16({0}, {1})",
    "{0} / {1}": "divide_bfloat16({0}, {1})",
    "inline_expf({0})": "exp_bfloat16({0})",
    "inline_erff({0})": "erf_bfloat16({0})",
}
"""For ops' code, shorter code whose result is rounded already."""


class Rendered(NamedTuple):
    grid: Grid
    scratch: int


def render(tiling: Tiling, geometry: Geometry, tensors: int) -> Rendered:
    """`tensors` counts the node's inputs and outputs."""
    renderer = _Renderer(tiling, geometry, tensors)
    body = list(renderer.kernel())
    source = [
        PRELUDE,
        *tiling.nest.helpers,
        f"enum {{ WIDTH = {tiling.width}, DEPTH = {tiling.depth}, GROUP = {tiling.group} }};\n",
        _THREAD_GROUP,
        f"struct Arguments {{ char *data[{tensors}], *scratch; int *status; int64_t phase, "
        f"n[{len(renderer.sizes)}]; }};\n",
        *braced(
            f'extern "C" __global__ void __launch_bounds__({tiling.threads}) '
            "kernel(const Arguments a)",
            body,
        ),
        "",
    ]
    groups = math.prod(loop.extent for loop in tiling.rows) * tiling.parts
    params = [(phase, *renderer.sizes) for phase in range(renderer.phases)]
    blocks = ceil_div(groups * tiling.group, tiling.threads)
    scratch = groups * len(renderer.folds) * _PARTIAL_BYTES * tiling.is_split
    return Rendered(Grid("\n".join(source), params, blocks, tiling.threads), scratch)


class _Renderer:
    """A split row takes a launch for each sweep. In each, the earlier sweeps fold their partial
    results from scratch, and the current one leaves its own there."""

    def __init__(self, tiling: Tiling, geometry: Geometry, tensors: int) -> None:
        self._tiling, self._nest, self._geometry = tiling, tiling.nest, geometry
        self._room = _ARGUMENT_WORDS - tensors - 3
        keeps = () if tiling.loops else (Load, Lookup, Compute)
        self._schedule = schedule(self._nest, keeps=keeps)
        self.folds = {i: f for i, f in enumerate(self._nest.statements) if isinstance(f, Fold)}
        self.phases = 1 + tiling.is_split * sum(bool(s.folds) for s in self._schedule.sweeps)
        self.sizes: list[int] = []
        self._names: dict[tuple[object, ...], str] = {}

    def kernel(self) -> Iterator[str]:
        tiling = self._tiling
        rows = self._size(math.prod(loop.extent for loop in tiling.rows), "rows")
        packs = math.prod(loop.extent for loop in tiling.span) // tiling.width
        shares = tiling.is_split or not self._nest.has_rows
        yield f"const int64_t packs = {self._size(packs, 'packs')};"
        yield f"const int64_t parts = {self._size(tiling.parts, 'parts') if shares else 1};"
        yield (
            f"const int64_t group = (int64_t)blockIdx.x * {tiling.threads // tiling.group}"
            " + threadIdx.x / GROUP, lane = threadIdx.x % GROUP;"
        )
        if tiling.is_across:
            yield f"const int64_t part = group / {rows}, row = group % {rows};"
            yield "if (part >= parts) return;"
            if tiling.is_split and self._schedule.sweeps[-1].folds:
                yield f"if (a.phase == {self.phases - 1} && part) return;"
        elif self._nest.has_rows:
            yield "const int64_t row = group / parts, part = group % parts;"
            yield f"if (row >= {rows}) return;"
        else:
            # An idle thread could read a lone input that the result has replaced, and find a fault.
            yield "const int64_t part = group;"
            yield "if (part * (GROUP * DEPTH) + lane >= packs) return;"
        yield "int fault = 0;"
        yield from self._counters("row", tiling.rows)
        for index, operand in enumerate(self._nest.operands):
            if operand.tensor == INDEX:
                yield f"const int64_t p{index} = {' + '.join(self._terms('row', index)) or 0};"
                continue
            ctype = scalars.stored_type(operand.dtype)
            start = [f"({ctype} *)a.data[{operand.tensor}]", *self._terms("row", index)]
            if operand.is_imaginary or any(x.operand == index for x in self._nest.stores):
                start.append(self._size(self._geometry.starts[index], "start", index))
            yield f"{ctype} *const p{index} = {' + '.join(start)};"
        for index in self._schedule.kept:
            yield f"{scalars.value_type(self._dtype(index))} kept{index}[DEPTH][WIDTH];"
        for phase, sweep in enumerate(self._schedule.sweeps):
            yield from self._statements(sweep.before)
            yield from self._sweep(sweep, phase)
        yield from self._statements(self._schedule.after)
        if stores := [self._lone_store(each) for each in self._schedule.stores]:
            yield from braced("if (part == 0 && lane == 0)", stores)
        yield from self._report()

    def _sweep(self, sweep: Sweep, phase: int) -> Iterator[str]:
        folds = {index: self.folds[index] for index in sweep.folds}
        for index, fold in folds.items():
            yield f"{self._total_type(fold)} fold{index} = {self._identity(fold)};"
        first = "int64_t first = part * (GROUP * DEPTH) + lane"
        if scans := self._scans(sweep):
            tiles = braced("", self._scanning(sweep, folds, scans))
        elif self._tiling.loops:
            head = f"for ({first}; first < packs; first += parts * (GROUP * DEPTH))"
            tiles = braced(head, self._tile(sweep, folds))
        else:
            tiles = braced(f"if ({first}; first < packs)", self._tile(sweep, folds))
        across = [f"fold{i} = across_group<{_FOLDS[f.kind]}>(fold{i});" for i, f in folds.items()]
        if self._tiling.is_split and folds:
            partials = [_folded(f, f"fold{i}", self._partial(i, "other")) for i, f in folds.items()]
            left = [f"if (lane == 0) {self._partial(i, 'part')} = fold{i};" for i in folds]
            yield from braced(f"if (a.phase == {phase})", tiles)
            yield from braced(
                "else for (int64_t other = lane; other < parts; other += GROUP)", partials
            )
            yield from across
            yield from braced(f"if (a.phase == {phase})", [*left, *self._report(), "return;"])
        else:
            yield from (*tiles, *across)
        for index, fold in folds.items():
            total = f"fold{index}" + ".place" * fold.kind.startswith("arg")
            yield scalars.declare(index, fold.dtype, scalars.rounded(fold.dtype, total))

    def _scans(self, sweep: Sweep) -> dict[int, Running]:
        return {i: x for i in sweep.body if isinstance(x := self._nest.statements[i], Running)}

    def _scanning(
        self, sweep: Sweep, folds: dict[int, Fold], scans: dict[int, Running]
    ) -> Iterator[str]:
        """For each scan in turn, a thread totals its own elements, and learns from its group what
        came before them. So all of a group's threads take every turn."""
        tile: list[str] = []
        for index, scan in scans.items():
            ctype, kind = self._total_type(scan), _FOLDS[scan.kind]
            start = f"({ctype}){'-0.0' if scan.kind == 'sum' else 1}"
            yield f"{ctype} carried{index} = {start}, before{index}, running{index};"
            if self._tiling.group == 1:
                yield f"running{index} = {start};"
                continue
            earlier = [each for each in sweep.body if each < index]
            element = [*self._statements(earlier), _folded(scan, "own", f"v{scan.args[0]}")]
            each = braced("UNROLLED (int e = 0; e < WIDTH; e++)", element)
            own = [f"{ctype} own = {start};", *self._loads(earlier), *self._each_pack(each)]
            own.append(f"before{index} = before_lane<{kind}>(own, {start}, &carried{index});")
            tile += braced("", own)
            tile += (f"running{i} = before{i};" for i in scans if i <= index)
        tile += self._tile(sweep, folds)
        yield from braced(
            "for (int64_t first = lane; first - lane < packs; first += GROUP * DEPTH)", tile
        )

    def _loads(self, indices: Iterable[int]) -> Iterator[str]:
        """All of a thread's loads come first, so that they are in flight together."""
        statements = self._nest.statements
        loaded = [each.operand for i in indices if isinstance(each := statements[i], Load)]
        loaded = [each for each in loaded if self._nest.operands[each].tensor != INDEX]
        yield from (f"{self._pack_type(operand)} in{operand}[DEPTH];" for operand in loaded)
        if loaded:
            yield from self._each_pack(f"in{o}[d] = load({self._pack_at(o)});" for o in loaded)

    def _tile(self, sweep: Sweep, folds: dict[int, Fold]) -> Iterator[str]:
        yield from self._loads(sweep.body)
        # A tile is short enough to sum in floats. Tiles add up in doubles.
        for index, fold in folds.items():
            yield f"{self._tile_type(fold)} tile{index} = {self._identity(fold)};"
        packed = [store for store in sweep.stores if store.offset is None]
        element = [
            *(scalars.declare(i, self._dtype(i), f"kept{i}[d][e]") for i in sweep.recalled),
            *self._statements(sweep.body),
            *(f"kept{i}[d][e] = v{i};" for i in sweep.body if i in self._schedule.kept),
            *(f"terms{i}[e] = {_term(fold)};" for i, fold in folds.items()),
            *(f"out{store.operand}.set(e, {self._stored(store)});" for store in packed),
            *(self._lone_store(store) for store in sweep.stores if store not in packed),
        ]
        yield from self._each_pack(
            [
                *(f"{self._pack_type(s.operand)} out{s.operand};" for s in packed),
                *(f"{self._tile_type(fold)} terms{i}[WIDTH];" for i, fold in folds.items()),
                *braced("UNROLLED (int e = 0; e < WIDTH; e++)", element),
                *(
                    _folded(fold, f"tile{i}", f"by_halves<{_FOLDS[fold.kind]}>(terms{i})")
                    for i, fold in folds.items()
                ),
                *(f"store(out{s.operand}, {self._pack_at(s.operand)});" for s in packed),
            ]
        )
        yield from (_folded(fold, f"fold{i}", f"tile{i}") for i, fold in folds.items())

    def _each_pack(self, lines: Iterable[str]) -> list[str]:
        *outer, inner = self._tiling.span
        span = [*outer, Loop(inner.extent // self._tiling.width, inner.strides)]
        located = ["const int64_t pack = first + d * GROUP;", *self._counters("pack", span)]
        guarded = braced("if (pack < packs)", lines)
        return braced("UNROLLED (int d = 0; d < DEPTH; d++)", [*located, *guarded])

    def _statements(self, indices: Iterable[int]) -> Iterator[str]:
        for index in indices:
            match statement := self._nest.statements[index]:
                case Load(dtype, operand) if self._nest.operands[operand].tensor == INDEX:
                    yield scalars.declare(index, dtype, f"p{operand} + {self._moved(operand, ())}")
                case Load(dtype, operand):
                    memory = f"in{operand}[d].get(e)" if self._moves(operand) else f"*p{operand}"
                    yield scalars.declare(index, dtype, scalars.loaded(dtype, memory))
                case Offset(table=table):
                    length, stride = (
                        self._size(number, "table", table, field)
                        for field, number in enumerate(self._geometry.tables[table])
                    )
                    yield from scalars.offset(index, statement, self._nest, length, stride)
                case Lookup(dtype, operand, offsets):
                    memory = self._element(operand, offsets)
                    yield scalars.declare(index, dtype, scalars.loaded(dtype, memory))
                case Running(dtype, _, (arg,)):
                    yield _folded(statement, f"running{index}", f"v{arg}")
                    yield scalars.declare(index, dtype, scalars.rounded(dtype, f"running{index}"))
                case Compute("bfloat16", code, args) if code in _ON_BFLOAT16 and all(
                    self._dtype(arg) == "bfloat16" for arg in args
                ):
                    shorter = _ON_BFLOAT16[code].format(*(f"v{arg}" for arg in args))
                    yield scalars.declare(index, "bfloat16", shorter)
                case Compute(dtype, code):
                    if dtype in ("int32", "int64"):
                        statement = statement._replace(code=f"wrapped_{dtype}({code})")
                    yield from scalars.compute(index, statement)

    def _element(self, operand: int, offsets: Iterable[int]) -> str:
        return f"p{operand}[{self._moved(operand, offsets)}]"

    def _moved(self, operand: int, offsets: Iterable[int]) -> str:
        terms = [f"v{each}" for each in offsets]
        if self._moves(operand):
            terms += [*self._terms("pack", operand), f"e * {self._step(operand)}"]
        return " + ".join(terms) or "0"

    def _lone_store(self, store: Store) -> str:
        return f"{self._element(store.operand, store.args[1:])} = {self._stored(store)};"

    def _counters(self, index: str, loops: Sequence[Loop]) -> Iterator[str]:
        """Declares `<index>0`, `<index>1` and so on: the step of each loop, at a flat index."""
        for at in reversed(range(len(loops))):
            rest = index if at == len(loops) - 1 else f"{index}_over{at + 1}"
            if at:
                extent = self._size(loops[at].extent, index, at)
                yield f"const int64_t {index}_over{at} = (uint64_t){rest} / {extent};"
                rest = f"{rest} - {index}_over{at} * {extent}"
            yield f"const int64_t {index}{at} = {rest};"

    def _terms(self, index: str, operand: int) -> Iterator[str]:
        """How far an operand has moved, by the counters of "row" or of "pack"."""
        loops = self._tiling.rows if index == "row" else self._tiling.span
        for at, loop in enumerate(loops):
            if not (stride := loop.strides[operand]):
                continue
            if index == "pack" and at == len(loops) - 1:
                yield f"pack{at} * WIDTH * {self._step(operand)}"
            else:
                yield f"{index}{at} * {self._size(stride, index, at, operand)}"

    def _step(self, operand: int) -> str:
        step = self._tiling.span[-1].strides[operand]
        return str(step) if step in (0, 1) else self._size(step, "step", operand)

    def _pack_at(self, operand: int) -> str:
        """The arguments of `load` and `store` that say where a pack is."""
        start = " + ".join([f"p{operand}", *self._terms("pack", operand)])
        return start if operand in self._tiling.vectors else f"{start}, {self._step(operand)}"

    def _size(self, value: int, *role: object) -> str:
        """A parameter, or once those are used up, a constant."""
        if role not in self._names and len(self.sizes) < self._room:
            self._names[role] = f"a.n[{len(self.sizes)}]"
            self.sizes.append(value)
        return self._names.get(role, f"({value}ll)")

    def _partial(self, index: int, part: str) -> str:
        slot = f"(row * {len(self.folds)} + {list(self.folds).index(index)}) * parts + {part}"
        return (
            f"*({self._total_type(self.folds[index])} *)(a.scratch + {_PARTIAL_BYTES} * ({slot}))"
        )

    def _report(self) -> list[str]:
        can_fail = any(getattr(each, "fault", 0) for each in self._nest.statements)
        return ["if (fault) a.status[fault - 1] = 1;"] * can_fail

    def _stored(self, store: Store) -> str:
        return scalars.stored(self._nest.operands[store.operand].dtype, f"v{store.statement}")

    def _pack_type(self, operand: int) -> str:
        return f"Pack<{scalars.stored_type(self._nest.operands[operand].dtype)}>"

    def _moves(self, operand: int) -> bool:
        return not self._nest.operands[operand].per_row

    def _dtype(self, index: int) -> str:
        return self._nest.statements[index].dtype

    def _tile_type(self, fold: Fold | Running) -> str:
        if fold.kind.startswith("arg"):
            return f"Placed<{scalars.value_type(self._dtype(fold.args[0]))}>"
        if fold.kind in scalars.OPERATORS and fold.dtype not in FLOATS:
            return "uint64_t"  # which wraps
        return "double" if fold.kind == "prod" else scalars.value_type(fold.dtype)

    def _total_type(self, fold: Fold | Running) -> str:
        return "double" if fold.kind == "sum" and fold.dtype in FLOATS else self._tile_type(fold)

    def _identity(self, fold: Fold) -> str:
        if not fold.kind.startswith("arg"):
            return scalars.identity(fold.kind, fold.dtype)
        dtype = self._dtype(fold.args[0])
        value = scalars.identity(fold.kind.removeprefix("arg"), dtype)
        return f"{{({scalars.value_type(dtype)})({value}), 0}}"


def _term(fold: Fold) -> str:
    value = f"v{fold.args[0]}"
    return f"{{{value}, pack * WIDTH + e}}" if fold.kind.startswith("arg") else value


def _folded(fold: Fold | Running, total: str, value: str) -> str:
    return f"{total} = {_FOLDS[fold.kind]}::of<decltype({total})>({total}, {value});"
