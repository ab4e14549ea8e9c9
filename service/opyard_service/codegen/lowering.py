"""From a group to its nest."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from opyard._core.dtypes import name_of, widened
from opyard._core.errors import InvalidIndex
from opyard._core.lengths import hint, same
from opyard_service.codegen.geometry import Loop, coalesced
from opyard_service.codegen.group import Group, Loops, Member, in_order
from opyard_service.codegen.nest import (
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


_COSTLY = 12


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
        self._known: dict[tuple[Value, Loops], int] = {}
        self._tables: list[tuple[int, int]] = []
        self._looked_up: set[int] = set()
        self._updated: int | None = None
        self._faults: list[DataError] = []
        self._cost = 0

    def receive(self, result: Value) -> None:
        spec, loops = result.spec, in_order(result)
        self._operands.append(_Walk(SUMS, self._along_loops(contiguous_strides(spec), loops)))
        sums = self._append(Load(self._dtype(SUMS), len(self._operands) - 1))
        self._known[result, loops] = self._append(Compute(name_of(spec.dtype), "{0}", (sums,)))

    def add(self, member: Member) -> None:
        node, (out,) = member.node, member.node.outputs
        rule, dtype = node.call.loop, name_of(out.spec.dtype)
        inputs = list(zip(node.reads, member.input_loops, strict=True))
        match rule:
            case None:
                result = self._read(*inputs[0])
            case Map():
                args = tuple(self._read(*each) for each in inputs)
                result = self._append(self._compute(rule, member, args))
            case Reduce(kind=kind):
                result = self._append(Fold(dtype, kind, (self._read(*inputs[0]),)))
            case Scan(kind=kind):
                result = self._append(Running(dtype, kind, (self._read(*inputs[0]),)))
            case Gather(axis=axis, out_of_bounds=message):
                index, operand = self._read(*inputs[1]), self._operand(*inputs[0])
                tensor = self._operands[operand].tensor
                self._looked_up.add(tensor)
                offset = self._offset(member, index, axis, self._strides[tensor], message)
                result = self._append(Lookup(dtype, operand, (offset,)))
            case Update():
                self._update(rule, member, inputs)
                return
        self._cost += _COSTLY if isinstance(rule, Map) and rule.costly else 1
        self._known[out, member.loops] = result
        if out in self._group.outputs:
            self._stores.append(Store(self._operand(out, member.loops), result))

    def _update(self, rule: Update, member: Member, inputs: list[tuple[Value, Loops]]) -> None:
        (out,), offset = member.node.outputs, None
        if rule.axis is not None:
            index, strides = self._read(*inputs[1]), contiguous_strides(out.spec)
            offset = self._offset(member, index, rule.axis, strides, rule.out_of_bounds)
        values, along = self._read(*inputs[-1]), self._along_loops(rule.part.strides, member.loops)
        self._operands.append(_Walk(self._tensors.index(out), along, rule.part.offset))
        self._stores.append(Store(len(self._operands) - 1, values, offset))
        self._updated = self._tensors.index(out)

    def _offset(self, member: Member, index: int, axis: int, strides: Strides, message: str) -> int:
        length = member.node.call[0].shape[axis]
        self._tables.append((length, strides[axis]))
        fault = self._fault(DataError(InvalidIndex, message, member.node.origin, length))
        return self._append(Offset((index,), len(self._tables) - 1, fault))

    def finish(self) -> LoweredNest:
        group, walks = self._group, self._operands
        row = group.row or ()
        operands = (
            Operand(
                walk.tensor,
                self._dtype(walk.tensor),
                group.row is not None and all(same(walk.strides[at], 0) for at in row),
            )
            for walk in walks
        )
        nest = Nest(tuple(operands), tuple(self._statements), tuple(self._stores))
        leading = max(nest.reads(), key=lambda at: sum(map(bool, hint(walks[at].strides))))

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
        return LoweredNest(nest, geometry, self._faults, self._in_place(nest), self._cost)

    def _in_place(self, nest: Nest) -> list[tuple[int, int]]:
        """Every store comes after the loads of its element, so it may overwrite one of them. But
        several threads may need a row's own value."""
        walks: dict[int, list[list[int]]] = {}
        unfit = {SUMS, self._updated, *self._looked_up}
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

    def _compute(self, rule: Map, member: Member, args: tuple[int, ...]) -> Compute:
        call = member.node.call
        first = call[call.op.typed_by].dtype
        suffix = "f" if name_of(widened(first)) == "float32" else ""
        code = rule.code.replace("{f}", suffix).replace("{bits}", str(8 * first.itemsize))
        helpers = rule.helpers.replace("{f}", suffix)
        helpers = helpers.replace("{real}", "float" if suffix else "double")
        statement = Compute(name_of(call.out.dtype), code, args, helpers=helpers)
        if rule.fault is None:
            return statement
        when, error, message = rule.fault
        fault = self._fault(DataError(error, message, member.node.origin))
        return statement._replace(fault_when=when, fault=fault)

    def _read(self, value: Value, loops: Loops) -> int:
        if (value, loops) not in self._known:
            load = Load(name_of(value.spec.dtype), self._operand(value, loops))
            self._known[value, loops] = self._append(load)
        return self._known[value, loops]

    def _operand(self, value: Value, loops: Loops) -> int:
        tensor = self._tensors.index(value)
        self._operands.append(_Walk(tensor, self._along_loops(self._strides[tensor], loops)))
        return len(self._operands) - 1

    def _along_loops(self, strides: Strides, loops: Loops) -> list[int]:
        along = [0] * len(self._group.extents)
        for stride, loop in zip(strides, loops, strict=True):
            if loop is not None:
                along[loop] = stride
        return along

    def _dtype(self, tensor: int) -> str:
        if tensor == SUMS:
            return name_of(widened(self._call.out.dtype))
        value = self._tensors[tensor]
        assert value is not None
        return name_of(value.spec.dtype)

    def _append(self, statement: Statement) -> int:
        self._statements.append(statement)
        return len(self._statements) - 1

    def _fault(self, fault: DataError) -> int:
        self._faults.append(fault)
        return len(self._faults)
