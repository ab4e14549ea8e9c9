"""ONNX's sequences and optionals, which exist only while a call is planned.

A model's nodes pass one on as the output of a `container` node. Its readers look at that node's
inputs, so no plan computes it. An optional that has a value is just that value.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import BOOL, name_of
from opyard._core.errors import InvalidIndex, InvalidType, InvalidValue
from opyard._core.lengths import are_equal, is_supposed
from opyard._core.spec import Spec
from opyard_service.ir.builder import internal_call
from opyard_service.ir.inspection import as_length, constant_of, maker_of
from opyard_service.ir.measures import DependsOnData
from opyard_service.ir.regions import Code
from opyard_service.onnx.table.common import IMPORTS
from opyard_service.ops.common import uncast


@IMPORTS.op(internal=True, takes_lengths=True, promote=uncast)
def container(stacks: list[Spec], is_sequence: bool, prefix: int) -> Spec:
    """A `TensorSequence`, or else an empty optional."""
    return Spec((0,), BOOL)


def is_tensor(x: Array) -> bool:
    return maker_of(x, container.key) is None


def empty_optional() -> Array:
    return internal_call(container, is_sequence=False, prefix=0)[0]


def is_empty_optional(x: Array) -> bool:
    maker = maker_of(x, container.key)
    return maker is not None and not maker.attrs["is_sequence"]


def closed_over(code: Code, captured: Sequence[Array]) -> tuple[Code, list[Array]]:
    """`code` takes `captured` last. This gives code that takes only tensors in their place, as a
    region must, and those tensors."""
    makers = [maker_of(each, container.key) for each in captured]
    groups = [maker.inputs if maker else [x] for x, maker in zip(captured, makers, strict=True)]
    tensors = [x for group in groups for x in group]

    def closed(*given: Array) -> Any:
        own = len(given) - len(tensors)
        rest, values = iter(given[own:]), list(given[:own])
        for maker, group in zip(makers, groups, strict=True):
            parts = list(itertools.islice(rest, len(group)))
            values += internal_call(container, *parts, **maker.attrs) if maker else parts
        return code(*values)

    return closed, tensors


class TensorSequence(NamedTuple):
    stacks: Sequence[Any] = ()
    """Its elements are the rows of these, in order. So their count may be symbolic."""
    prefix: int = 0
    """If not 0, it identifies elements that come first and cannot be read: those which a loop
    appended in its earlier steps."""

    @classmethod
    def of(cls, x: Array) -> "TensorSequence":
        maker = maker_of(x, container.key)
        if maker is None or not maker.attrs["is_sequence"]:
            found = "an empty optional" if maker else f"the tensor {Spec.of(x)}"
            raise InvalidType(f"It takes a sequence, not {found}.")
        return cls(maker.inputs, maker.attrs["prefix"])

    def packed(self) -> Array:
        """As a value of the model."""
        if len(dtypes := sorted({name_of(each.dtype) for each in self.stacks})) > 1:
            raise InvalidType(f"A sequence has one dtype, not {' and '.join(dtypes)}.")
        stacks = (each for each in self.stacks if each.shape[0] != 0)
        return internal_call(container, *stacks, is_sequence=True, prefix=self.prefix)[0]

    def extended(self, *stacks: Any) -> "TensorSequence":
        return self._replace(stacks=[*self.stacks, *stacks])

    def merged(self) -> "TensorSequence":
        """With one stack for each run of elements of one shape."""
        runs: list[list[Any]] = []
        for stack in self.stacks:
            if runs and are_alike(stack.shape[1:], runs[-1][0].shape[1:]):
                runs[-1].append(stack)
            else:
                runs.append([stack])
        return self._replace(stacks=[joined(run) for run in runs])

    @property
    def readable(self) -> Sequence[Any]:
        if self.prefix:
            raise InvalidValue("It reads a sequence that its loop carries.")
        return self.stacks

    @property
    def length(self) -> int:
        return sum(stack.shape[0] for stack in self.readable)

    def at(self, position: Array) -> Any:
        if constant_of(position) is None and len(self.readable) and self._is_uniform:
            return xp.take(joined(self.stacks), position, axis=0)
        return self.cut(self.place(position))[1][0][0]

    def place(self, position: Array, *, may_end: bool = False) -> int:
        """Its index from 0. With `may_end`, the place after the last element is one too."""
        index, length = as_length(position, "a sequence"), self.length
        if is_supposed((index, length)):
            raise DependsOnData("Which element of a sequence it uses depends on data.")
        if not -length <= index < length + may_end:
            raise InvalidIndex(f"A sequence of {length} elements has no position {index}.")
        return index + length if index < 0 else index

    def cut(self, index: int) -> tuple[list[Any], list[Any]]:
        """The stacks before an index, and those from there on."""
        for at, stack in enumerate(stacks := self.readable):
            if index < stack.shape[0]:
                return [*stacks[:at], stack[:index]], [stack[index:], *stacks[at + 1 :]]
            index -= stack.shape[0]
        return list(stacks), []

    @property
    def _is_uniform(self) -> bool:
        return all(are_alike(x.shape[1:], self.stacks[0].shape[1:]) for x in self.stacks)


def are_alike(a: Sequence[int], b: Sequence[int]) -> bool:
    """Whether two shapes are equal, where a length that has no value yet equals only itself."""

    def agree(m: int, n: int) -> bool:
        return are_equal(m, n) if is_supposed(m - n) else m == n

    return len(a) == len(b) and all(map(agree, a, b))


def joined(parts: Sequence[Any], axis: int = 0) -> Any:
    """One part needs no copy."""
    return parts[0] if len(parts) == 1 else xp.concat(list(parts), axis=axis)
