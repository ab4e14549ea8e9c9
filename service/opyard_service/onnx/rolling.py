"""Running an ONNX loop's steps that are alike, as one `scan` or `while_loop`.

A region's shapes are fixed. So a tensor that grows is the corner of a padded one, and a loop that
may stop early has room for a given count of steps.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from opyard._array.array import Array
from opyard._array.symbol import xp
from opyard._core.dtypes import INT64, DType
from opyard._core.lengths import same
from opyard._core.spec import Shape, Spec
from opyard_service.ir.builder import internal_call
from opyard_service.ir.inspection import as_length
from opyard_service.onnx.steps import Step
from opyard_service.ops.control import update_row


class Rolled(NamedTuple):
    taken: int
    flag: Any
    tensors: list[Any]
    stacks: list[Any]
    """Each has a row for every step taken."""


class Rolling(NamedTuple):
    step: Step
    first: int
    """The counter's first value."""
    tensors: Sequence[Array]
    shared: Sequence[Array]

    def counted(self, count: int) -> Rolled:
        carried = len(self.tensors)

        def body(counter: Array, *given: Array) -> Any:
            _, *results = self._in_padding(counter, given)
            return [counter + 1, *results]

        operands = [xp.astype(self.first, INT64), *self._padded(count), *self.shared]
        _, *results = xp.scan(operands, body, 1 + carried, length=count)
        return Rolled(count, True, self._corners(results[:carried], count), results[carried:])

    def while_flagged(self, flag: Array, end: Array, room: int | None) -> Rolled:
        """Until the counter reaches `end`, and for at most `room` steps. That is None if there are
        no rows and nothing grows, and then the steps are not counted."""
        first, carried = self.first, len(self.tensors)
        stacks = [_zeros((room or 0, *x.shape), x.dtype) for x in self.step.rows]

        def condition(flag: Array, counter: Array, *given: Array) -> Any:
            goes_on = flag & (counter < given[-1])
            return [goes_on if room is None else goes_on & (counter < first + room)]

        def body(_: Array, counter: Array, *given: Array) -> Any:
            flag, *results = self._in_padding(counter, given[len(stacks) : -1])
            pairs = zip(given, results[carried:], strict=False)
            updated = [internal_call(update_row, x, counter - first, row)[0] for x, row in pairs]
            return [flag, counter + 1, *updated, *results[:carried]]

        state = [flag, xp.astype(first, INT64), *stacks, *self._padded(room or 0)]
        operands = [*state, *self.shared, end]
        flag, counter, *results = xp.while_loop(operands, condition, body, len(state))
        taken = 0 if room is None else as_length(counter, "a loop") - first
        tensors = self._corners(results[len(stacks) :], taken)
        return Rolled(taken, flag, tensors, [x[:taken] for x in results[: len(stacks)]])

    def _in_padding(self, counter: Array, given: Sequence[Array]) -> Any:
        """One step, on the padded tensors and then the shared ones."""
        padded, shared = given[: len(self.tensors)], given[len(self.tensors) :]
        steps = as_length(counter, "a loop") - self.first if self.step.grows else 0
        flag, *results = self.step.checked(counter, self._corners(padded, steps), shared)
        return [flag, *map(_with_corner, padded, results), *results[len(padded) :]]

    def _padded(self, steps: int) -> list[Any]:
        pairs = zip(self.tensors, self._shapes(steps), strict=True)
        return [x if same(x.shape, to) else _with_corner(_zeros(to, x.dtype), x) for x, to in pairs]

    def _corners(self, padded: Sequence[Any], steps: int) -> list[Any]:
        pairs = zip(padded, self._shapes(steps), strict=True)
        return [x if same(x.shape, shape) else x[_key(x, shape)] for x, shape in pairs]

    def _shapes(self, steps: int) -> list[Shape]:
        return self.step.shapes(list(map(Spec.of, self.tensors)), steps)


def _zeros(shape: Shape, dtype: DType) -> Any:
    return xp.broadcast_to(np.zeros((), dtype), shape)


def _key(padded: Array, shape: Shape) -> tuple[slice, ...]:
    pairs = zip(padded.shape, shape, strict=True)
    return tuple(slice(None if same(whole, part) else part) for whole, part in pairs)


def _with_corner(padded: Array, x: Array) -> Any:
    return x if same(x.shape, padded.shape) else xp.update_slice(padded, x, _key(padded, x.shape))
