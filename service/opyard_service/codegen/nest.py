"""The loop representation: scalar statements over rows of operands.

A `Nest` holds no size, so one kernel serves every shape. The sizes are in its `Geometry`.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

from opyard._core.dtypes import name_of, widened
from opyard._core.errors import InvalidIndex
from opyard._core.lengths import same
from opyard_service.codegen.geometry import Loop, coalesced
from opyard_service.codegen.group import Group, Loops, Member, in_order
from opyard_service.ir.program import Program
from opyard_service.ir.rules import Gather, Map, Reduce
from opyard_service.ir.strides import Strides, contiguous_strides
from opyard_service.ir.value import Value
from opyard_service.registry.launch import DataError, Site

Access: TypeAlias = Literal["uniform", "contiguous", "strided"]
"""How an operand moves along a row."""

SUMS = -1
"""In an epilogue, the tensor that stands for the kernel's results, before they are rounded."""


class Operand(NamedTuple):
    tensor: int
    """Its place among the node's inputs and then outputs, or `SUMS`."""
    dtype: str
    access: Access


class Load(NamedTuple):
    dtype: str
    operand: int
    args: tuple[()] = ()


class Lookup(NamedTuple):
    """A load that also moves along a table's axis, by the checked index in `args`."""

    dtype: str
    operand: int
    args: tuple[int]
    table: int
    fault: int


class Compute(NamedTuple):
    """`code` is a C expression of the statements in `args`. Its result is rounded to `dtype`."""

    dtype: str
    code: str
    args: tuple[int, ...]
    fault_when: str | None = None
    fault: int = 0
    helpers: str = ""


class Fold(NamedTuple):
    """One value for a row."""

    dtype: str
    kind: str
    args: tuple[int]


Statement: TypeAlias = Load | Lookup | Compute | Fold


class Store(NamedTuple):
    operand: int
    statement: int


class Nest(NamedTuple):
    operands: tuple[Operand, ...]
    statements: tuple[Statement, ...]
    stores: tuple[Store, ...]

    @property
    def reduces(self) -> bool:
        return any(isinstance(each, Fold) for each in self.statements)

    @property
    def helpers(self) -> list[str]:
        """The functions that its ops bring along, each once."""
        computed = (each for each in self.statements if isinstance(each, Compute))
        return list(dict.fromkeys(each.helpers for each in computed if each.helpers))


class Geometry(NamedTuple):
    rows: list[Loop]
    lines: list[Loop]
    """The outer loops of a row that is not one run of memory. Only reductions have them."""
    inner: Loop
    tables: list[tuple[int, int]]
    """The length and the stride of each axis that is looked up."""

    @property
    def row_count(self) -> int:
        return math.prod(loop.extent for loop in self.rows)

    @property
    def row_length(self) -> int:
        return math.prod(loop.extent for loop in self.lines) * self.inner.extent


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
        self._operands: list[tuple[int, list[int]]] = []
        self._statements: list[Statement] = []
        self._stores: list[Store] = []
        self._known: dict[tuple[Value, Loops], int] = {}
        self._tables: list[tuple[int, int]] = []
        self._looked_up: set[int] = set()
        self._faults: list[DataError] = []
        self._cost = 0

    def receive(self, result: Value) -> None:
        spec, loops = result.spec, in_order(result)
        self._operands.append((SUMS, self._along_loops(contiguous_strides(spec), loops)))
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
            case Gather(axis=axis, out_of_bounds=message):
                index, operand = self._read(*inputs[1]), self._operand(*inputs[0])
                tensor = self._operands[operand][0]
                self._looked_up.add(tensor)
                length = node.call[0].shape[axis]
                self._tables.append((length, self._strides[tensor][axis]))
                fault = self._fault(DataError(InvalidIndex, message, node.origin, length))
                result = self._append(
                    Lookup(dtype, operand, (index,), len(self._tables) - 1, fault)
                )
        self._cost += _COSTLY if isinstance(rule, Map) and rule.costly else 1
        self._known[out, member.loops] = result
        if out in self._group.outputs:
            self._stores.append(Store(self._operand(out, member.loops), result))

    def finish(self) -> LoweredNest:
        group = self._group
        loops = [
            Loop(extent, tuple(strides[index] for _, strides in self._operands))
            for index, extent in enumerate(group.extents)
        ]
        if group.row_start is None:
            rows = coalesced(loops)
            rows, row = rows[:-1], rows[-1:]
        else:
            rows, row = coalesced(loops[: group.row_start]), coalesced(loops[group.row_start :])
        row = row or [Loop(1, (0,) * len(self._operands))]
        operands = tuple(
            Operand(tensor, self._dtype(tensor), _access([loop.strides[index] for loop in row]))
            for index, (tensor, _) in enumerate(self._operands)
        )
        return LoweredNest(
            Nest(operands, tuple(self._statements), tuple(self._stores)),
            Geometry(rows, row[:-1], row[-1], self._tables),
            self._faults,
            self._in_place(),
            self._cost,
        )

    def _in_place(self) -> list[tuple[int, int]]:
        """Every store comes after the loads of its element, so it may overwrite one of them."""
        walks: dict[int, list[list[int]]] = {}
        for tensor, strides in self._operands:
            walks.setdefault(tensor, []).append(strides)
        first = self._first_output
        return [
            (out - first, source)
            for out in walks
            for source in walks
            if SUMS < source < first <= out
            and source not in self._looked_up
            and same(walks[source], walks[out])
            and self._dtype(source) == self._dtype(out)
        ]

    def _compute(self, rule: Map, member: Member, args: tuple[int, ...]) -> Compute:
        call = member.node.call
        first = call[0].dtype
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
        self._operands.append((tensor, self._along_loops(self._strides[tensor], loops)))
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


def _access(row_strides: Sequence[int]) -> Access:
    if all(same(stride, 0) for stride in row_strides):
        return "uniform"
    return "contiguous" if same(row_strides[-1], 1) else "strided"
