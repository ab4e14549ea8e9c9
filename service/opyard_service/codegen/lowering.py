"""From a group to its nest."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from opyard._core.dtypes import INT64, DType, kind_of, name_of, widened
from opyard._core.errors import InvalidIndex, LimitExceeded
from opyard._core.lengths import hint, same
from opyard_service.codegen.geometry import Loop, coalesced
from opyard_service.codegen.group import Group, Loops, Member, in_order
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
    Operand,
    Running,
    Statement,
    Store,
)
from opyard_service.ir.program import Program
from opyard_service.ir.rules import Gather, Map, Reduce, Scan, Update
from opyard_service.ir.strides import Strides, contiguous_strides
from opyard_service.ir.value import Value
from opyard_service.registry.launch import DataError, Site


class LoweredNest(NamedTuple):
    nest: Nest
    geometry: Geometry
    faults: list[DataError]
    """Fault number n, in the kernel's status word, is entry n - 1."""
    in_place: list[tuple[int, int]]
    cost: int
    """The work for each element, in additions."""


MAX_STEP_ELEMENTS = 2**38
_COSTLY = 12

Parts: TypeAlias = tuple[int, ...]
"""The statement or the operand of a real value, or the two of a complex one."""


def lower_to_loops(site: Site) -> LoweredNest:
    """Of a node's region, or of a node alone if it has none."""
    node = site.node
    (region,) = node.regions.values() or [Program(list(node.reads), [node], node.outputs)]
    group = Group.of(region)
    writer = _Writer(site, region, group)
    if node.call.epilogue:
        writer.receive(region.inputs[0])
    for member in reversed(group.members):
        writer.add(member)
    return writer.finish()


class _Walk(NamedTuple):
    """An operand's way through its tensor."""

    tensor: int
    strides: list[int]
    """For each loop."""
    start: int = 0
    is_imaginary: bool = False


class _Complex(NamedTuple):
    real: str
    imag: str


def _part_dtypes(dtype: DType) -> list[str]:
    return [name_of(np.finfo(dtype).dtype)] * 2 if kind_of(dtype) == "c" else [name_of(dtype)]


def _renumbered(code: str, inputs: Sequence[Parts]) -> str:
    """With an argument for each part."""
    numbers = itertools.count()
    names = [[f"{{{next(numbers)}}}" for _ in parts] for parts in inputs]
    return code.format(*(each[0] if len(each) == 1 else _Complex(*each) for each in names))


def _require_bounded(extents: Sequence[int], walks: Sequence[_Walk]) -> None:
    """If one operand has an element for every step, the limit on memory bounds the time too."""
    in_memory = (walk.strides for walk in walks if walk.tensor != INDEX)
    if any(not any(same(stride, 0) for stride in strides) for strides in in_memory):
        return
    if (elements := math.prod(extents)) > MAX_STEP_ELEMENTS:
        raise LimitExceeded(
            f"One step would compute {elements:,} elements, and it can have at most "
            f"{MAX_STEP_ELEMENTS:,}, since nothing can stop it. Work in pieces, or in a loop."
        )


class _Writer:
    def __init__(self, site: Site, region: Program, group: Group) -> None:
        node = site.node
        self._call, self._group = node.call, group
        # What the region calls each of the node's tensors. An epilogue cannot read the kernel's.
        inputs: Sequence[Value | None] = region.inputs if node.regions else node.inputs
        if node.call.epilogue:
            inputs = [*[None] * len(node.call.inputs), *region.inputs[1:]]
        self._tensors = [*inputs, *region.outputs]
        self._first_output = len(node.inputs)
        self._strides = [*site.strides, *(contiguous_strides(v.spec) for v in node.outputs)]
        self._operands: list[_Walk] = []
        self._statements: list[Statement] = []
        self._stores: list[Store] = []
        self._known: dict[tuple[Value, Loops], Parts] = {}
        self._tables: list[tuple[int, int]] = []
        self._looked_up: set[int] = set()
        self._loops_of_indices: dict[int, set[int]] = {}
        self._updated: int | None = None
        self._faults: list[DataError] = []
        self._cost = 0

    def receive(self, result: Value) -> None:
        spec, loops = result.spec, in_order(result)
        sums = self._loaded(SUMS, contiguous_strides(spec), loops)
        self._known[result, loops] = (self._append(Compute(name_of(spec.dtype), "{0}", sums)),)

    def add(self, member: Member) -> None:
        node, (out,) = member.node, member.node.outputs
        rule, dtype = node.call.loop, _part_dtypes(out.spec.dtype)[0]
        inputs = list(zip(node.reads, member.input_loops, strict=True))
        match rule:
            case None:
                result = self._read(*inputs[0])
            case Map():
                args = [self._read(*each) for each in inputs]
                args += [self._loaded(INDEX, (1,), member.loops)] if rule.counts else []
                result = tuple(map(self._append, self._computed(rule, member, args)))
            case Reduce(kind=kind) | Scan(kind=kind):
                total = Fold if isinstance(rule, Reduce) else Running
                result = tuple(
                    self._append(total(dtype, kind, (x,))) for x in self._read(*inputs[0])
                )
            case Gather():
                (table, loops), *indices = inputs
                tensor = self._tensors.index(table)
                self._looked_up.add(tensor)
                moving = (each for _, ways in indices for each in ways if each is not None)
                self._loops_of_indices.setdefault(tensor, set()).update(moving)
                offset = self._offset(member, rule, indices, self._strides[tensor])
                operands = self._walk(tensor, self._strides[tensor], loops)
                result = tuple(self._append(Lookup(dtype, each, (offset,))) for each in operands)
            case Update():
                self._update(rule, member, inputs)
                return
        self._cost += len(result) * (_COSTLY if isinstance(rule, Map) and rule.costly else 1)
        self._known[out, member.loops] = result
        if out in self._group.outputs:
            tensor = self._tensors.index(out)
            self._stores += map(
                Store, self._walk(tensor, self._strides[tensor], member.loops), result
            )

    def _update(self, rule: Update, member: Member, inputs: list[tuple[Value, Loops]]) -> None:
        (out,), offset = member.node.outputs, None
        values, self._updated = self._read(*inputs[-1]), self._tensors.index(out)
        if rule.axes:
            offset = self._offset(member, rule, inputs[1:-1], contiguous_strides(out.spec))
        operands = self._walk(self._updated, rule.part.strides, member.loops, rule.part.offset)
        self._stores += (Store(*each, offset) for each in zip(operands, values, strict=True))

    def _offset(
        self,
        member: Member,
        rule: Gather | Update,
        indices: list[tuple[Value, Loops]],
        strides: Strides,
    ) -> int:
        table, offsets = member.node.call[0], []
        for axis, index in zip(rule.axes, indices, strict=True):
            (given,), length = self._read(*index), table.shape[axis]
            self._tables.append((length, strides[axis] * len(_part_dtypes(table.dtype))))
            error = DataError(InvalidIndex, rule.out_of_bounds, member.node.origin, length)
            offsets.append(
                self._append(Offset((given,), len(self._tables) - 1, self._fault(error)))
            )
        return functools.reduce(
            lambda *pair: self._append(Compute("int64", "{0} + {1}", pair)), offsets
        )

    def finish(self) -> LoweredNest:
        group, walks = self._group, self._operands
        _require_bounded(group.extents, walks)
        row = group.row or ()
        operands = (
            Operand(
                walk.tensor,
                _part_dtypes(self._dtype(walk.tensor))[0],
                group.row is not None and all(same(walk.strides[at], 0) for at in row),
                walk.is_imaginary,
            )
            for walk in walks
        )
        nest = Nest(
            tuple(operands), tuple(map(self._ranked, self._statements)), tuple(self._stores)
        )

        def reach(at: int) -> tuple[int, bool]:
            """The loops that move it. A table also moves with its indices."""
            tensor, strides = walks[at].tensor, hint(walks[at].strides)
            moving = {loop for loop, stride in enumerate(strides) if stride}
            return len(moving | self._loops_of_indices.get(tensor, set())), tensor != INDEX

        leading = max(nest.reads(), key=reach)

        def ordered(numbers: Sequence[int], *, by_memory: bool) -> list[Loop]:
            loops = [Loop(group.extents[at], tuple(x.strides[at] for x in walks)) for at in numbers]
            if by_memory:
                loops.sort(key=lambda loop: -(abs(hint(loop.strides[leading])) or math.inf))
            return coalesced(loops)

        parallel = [at for at in range(len(group.extents)) if at not in row]
        geometry = Geometry(
            ordered(parallel, by_memory=nest.has_rows),
            ordered(row, by_memory=not nest.counts),
            tuple(walk.start for walk in walks),
            self._tables,
            leading,
        )
        return LoweredNest(nest, geometry, self._faults[::-1], self._in_place(nest), self._cost)

    def _ranked(self, statement: Statement) -> Statement:
        """The highest fault is reported. That must be the earliest, which may cause the others."""
        if isinstance(statement, Offset | Compute) and statement.fault:
            return statement._replace(fault=len(self._faults) + 1 - statement.fault)
        return statement

    def _in_place(self, nest: Nest) -> list[tuple[int, int]]:
        """Every store comes after the loads of its element, so it may overwrite one of them. But
        several threads may need a row's own value."""
        walks: dict[int, list[list[int]]] = {}
        unfit = {SUMS, INDEX, self._updated, *self._looked_up}
        for operand, walk in zip(nest.operands, self._operands, strict=True):
            walks.setdefault(walk.tensor, []).append(walk.strides)
            unfit |= {walk.tensor} if operand.per_row else set()
        first, fit = self._first_output, [each for each in walks if each not in unfit]
        return [
            (out - first, source)
            for out in fit
            for source in fit
            if source < first <= out
            and same(walks[source], walks[out])
            and self._dtype(source) == self._dtype(out)
        ]

    def _computed(self, rule: Map, member: Member, inputs: Sequence[Parts]) -> Iterator[Compute]:
        call = member.node.call
        own = call[call.op.typed_by].dtype
        suffix = "f" if _part_dtypes(widened(own))[0] == "float32" else ""
        helpers = rule.helpers.replace("{f}", suffix)
        helpers = helpers.replace("{real}", "float" if suffix else "double")
        args, when, fault = tuple(itertools.chain(*inputs)), None, 0
        if rule.fault is not None:
            when = _renumbered(rule.fault.when, inputs)
            fault = self._fault(DataError(rule.fault.error, rule.fault.message, member.node.origin))
        codes = [rule.code] if isinstance(rule.code, str) else rule.code
        for dtype, code in zip(_part_dtypes(call.out.dtype), codes, strict=True):
            spelled = code.replace("{f}", suffix).replace("{bits}", str(8 * own.itemsize))
            yield Compute(dtype, _renumbered(spelled, inputs), args, when, fault, helpers)

    def _read(self, value: Value, loops: Loops) -> Parts:
        if (value, loops) not in self._known:
            tensor = self._tensors.index(value)
            self._known[value, loops] = self._loaded(tensor, self._strides[tensor], loops)
        return self._known[value, loops]

    def _loaded(self, tensor: int, strides: Strides, loops: Loops) -> Parts:
        dtypes, operands = _part_dtypes(self._dtype(tensor)), self._walk(tensor, strides, loops)
        return tuple(map(self._append, map(Load, dtypes, operands)))

    def _walk(self, tensor: int, strides: Strides, loops: Loops, start: int = 0) -> Parts:
        """Adds an operand for each part."""
        first, count = len(self._operands), len(_part_dtypes(self._dtype(tensor)))
        along = [count * each for each in self._along_loops(strides, loops)]
        self._operands += (_Walk(tensor, along, count * start + x, x == 1) for x in range(count))
        return tuple(range(first, first + count))

    def _along_loops(self, strides: Strides, loops: Loops) -> list[int]:
        along = [0] * len(self._group.extents)
        for stride, loop in zip(strides, loops, strict=True):
            if loop is not None:
                along[loop] = stride
        return along

    def _dtype(self, tensor: int) -> DType:
        if tensor in (SUMS, INDEX):
            return widened(self._call.out.dtype) if tensor == SUMS else INT64
        value = self._tensors[tensor]
        assert value is not None
        return value.spec.dtype

    def _append(self, statement: Statement) -> int:
        self._statements.append(statement)
        return len(self._statements) - 1

    def _fault(self, fault: DataError) -> int:
        self._faults.append(fault)
        return len(self._faults)
