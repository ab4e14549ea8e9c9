"""The loop representation: scalar statements over operands.

Its loops are parallel, or else they make up the **row**, along which folds and scans run. A `Nest`
holds no size, so one kernel serves every shape. The sizes are in its `Geometry`.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from opyard_service.codegen.geometry import Loop

SUMS = -1
"""In an epilogue, the tensor that stands for the kernel's results, before they are rounded."""
INDEX = -2
"""Stands for a tensor of int64 that has no memory: each element is its own offset."""


class Operand(NamedTuple):
    tensor: int
    """Its place among the node's inputs and then outputs, or `SUMS` or `INDEX`."""
    dtype: str
    per_row: bool
    """It has one element for a whole row. With no fold or scan, none has."""
    is_imaginary: bool = False
    """A complex tensor is two operands of floats. This one is always just after the one before."""


class Load(NamedTuple):
    dtype: str
    operand: int
    args: tuple[()] = ()


class Offset(NamedTuple):
    """How far the index in `args` moves along a table's axis. One that is out of bounds reports the
    fault, and moves nowhere."""

    args: tuple[int]
    table: int
    fault: int
    dtype: str = "int64"


class Lookup(NamedTuple):
    """A load that also moves by the offset in `args`."""

    dtype: str
    operand: int
    args: tuple[int]


class Compute(NamedTuple):
    """`code` is a C expression of the statements in `args`. Its result is rounded to `dtype`."""

    dtype: str
    code: str
    args: tuple[int, ...]
    fault_when: str | None = None
    fault: int = 0
    helpers: str = ""


class Fold(NamedTuple):
    """One value for a row. `kind` is as for `Reduce`."""

    dtype: str
    kind: str
    args: tuple[int]


class Running(NamedTuple):
    """The sum or the product of a row so far."""

    dtype: str
    kind: str
    args: tuple[int]


Statement: TypeAlias = Load | Offset | Lookup | Compute | Fold | Running


class Store(NamedTuple):
    operand: int
    statement: int
    offset: int | None = None
    """The statement by which it also moves."""

    @property
    def args(self) -> tuple[int, ...]:
        return (self.statement,) if self.offset is None else (self.statement, self.offset)


class Nest(NamedTuple):
    operands: tuple[Operand, ...]
    statements: tuple[Statement, ...]
    stores: tuple[Store, ...]

    @property
    def has_rows(self) -> bool:
        return any(isinstance(each, Fold | Running) for each in self.statements)

    @property
    def scans(self) -> bool:
        return any(isinstance(each, Running) for each in self.statements)

    @property
    def counts(self) -> bool:
        """Whether a fold gives a position, for which the row's loops must stay in their order."""
        return any(isinstance(x, Fold) and x.kind.startswith("arg") for x in self.statements)

    @property
    def helpers(self) -> list[str]:
        """The functions that its ops bring along, each once."""
        computed = (each for each in self.statements if isinstance(each, Compute))
        return list(dict.fromkeys(each.helpers for each in computed if each.helpers))

    def reads(self) -> Iterator[int]:
        """The operands that it loads."""
        return (each.operand for each in self.statements if isinstance(each, Load | Lookup))


class Geometry(NamedTuple):
    """With a row, loops are in the order of the largest input's memory, the outermost first.
    With none, they are in the order of the outputs'."""

    parallel: list[Loop]
    row: list[Loop]
    starts: tuple[int, ...]
    """Where each operand begins in its tensor."""
    tables: list[tuple[int, int]]
    """The length and the stride of each axis that an offset moves along."""
    leading: int
    """The operand whose memory gave the order."""

    @property
    def row_count(self) -> int:
        return math.prod(loop.extent for loop in self.parallel)

    @property
    def row_length(self) -> int:
        return math.prod(loop.extent for loop in self.row)
