"""ONNX's general loop, whose state may change its shapes, and may hold sequences.

Steps that are alike run as a `scan` or a `while_loop`. Any others are unrolled while planning.
"""

from collections.abc import Sequence
from typing import Any

from opyard._array.array import Array
from opyard._array.symbol import value_of, xp
from opyard._core.dtypes import INT64, name_of
from opyard._core.errors import InvalidCall, InvalidType, LimitExceeded
from opyard._core.lengths import is_supposed, least, most
from opyard._core.spec import MAX_ELEMENTS, Spec
from opyard_service.ir.builder import recording_builder
from opyard_service.ir.inspection import as_length, constant_of
from opyard_service.ir.measures import DependsOnData
from opyard_service.ir.regions import Code, as_flag
from opyard_service.onnx.containers import (
    TensorSequence,
    closed_over,
    is_empty_optional,
    is_tensor,
    joined,
)
from opyard_service.onnx.rolling import Rolled, Rolling
from opyard_service.onnx.steps import Probe, Step, undone

MAX_UNROLLED_STEPS = 1024
_SETTLING_STEPS = 1
"""That may be unlike the rest, as when the first broadcasts a zero, or fills an optional."""
_FIRST_ROOM, _FIRST_BYTES = 256, 2**24
"""A loop that may stop has memory at first for the results of so many steps, if they fit."""
_MORE_ROOM = 4


class Loop:
    def __init__(
        self, body: Code, count: Any, flag: Any, state: Sequence[Array], captured: Sequence[Array]
    ) -> None:
        """`body` takes the counter, the state and `captured`. It gives the flag that lets another
        step run, the new state, and the scan outputs. `count` bounds the steps."""
        self._code, self._shared = closed_over(body, list(map(_indexable, captured)))
        self._count, self._state = xp.astype(count, INT64), list(state)
        self._flag = as_flag(recording_builder().array(flag))
        self._done = 0
        self._stacks: list[Sequence[Any]] = []
        """For each run of steps, its scan outputs."""

    def results(self, outputs: int) -> list[Any]:
        """The last state, and then the scan outputs, stacked: `outputs` in all."""
        while True:
            if self._done <= _SETTLING_STEPS:
                try:
                    step = self._probe().step(self._done, self._end)
                except InvalidCall as error:
                    difference = error
                else:
                    self._roll(step)
                    break
            if not self._goes_on():
                break
            if self._done == MAX_UNROLLED_STEPS:
                raise LimitExceeded(
                    f"A loop whose steps are not alike is unrolled, up to {self._done:,} steps. "
                    f"{difference.detail}"
                )
            self._unroll()
        if not self._stacks and outputs > len(self._state):
            rows = self._results_of_no_step()[len(self._state) :]
            self._stacks.append([xp.zeros((0, *x.shape), x.dtype) for x in rows])
        return [*self._state, *map(joined, zip(*self._stacks, strict=True))]

    def _results_of_no_step(self) -> Sequence[Array | Spec]:
        """For their specs. A body that no region can hold is traced as if it were to run."""
        try:
            return self._probe().first_results()
        except InvalidCall:
            with undone():
                return self._body(xp.astype(0, INT64), *self._state, *self._shared)[1:]

    def _probe(self) -> Probe:
        return Probe(self._body, self._state, self._shared)

    def _body(self, counter: Array, *given: Array) -> list[Any]:
        flag, *results = self._code(counter, *given)
        for at, (old, new) in enumerate(zip(given[: len(self._state)], results, strict=False)):
            if not (is_empty_optional(old) or is_empty_optional(new) or _kind(old) == _kind(new)):
                raise InvalidType(f"Its carried value {at} is {_kind(old)} and then {_kind(new)}.")
        if not all(map(is_tensor, results[len(self._state) :])):
            raise InvalidType("A scan output must be a tensor.")
        return [as_flag(recording_builder().array(flag)), *results]

    def _end(self) -> int | None:
        """Exporters give a loop with no count the largest integer."""
        end = as_length(self._count, "a loop")
        return None if is_supposed(end) or end > MAX_ELEMENTS else end

    def _goes_on(self) -> bool:
        if is_supposed(count := as_length(self._count, "a loop")):
            raise DependsOnData("The shapes of a loop depend on its count, which is data.")
        resolved = recording_builder().resolved
        return bool(self._done < count and resolved(value_of(self._flag), "a loop").scalar)

    def _unroll(self) -> None:
        counter, carried = xp.astype(self._done, INT64), len(self._state)
        self._flag, *results = self._body(counter, *self._state, *self._shared)
        self._state, self._done = results[:carried], self._done + 1
        self._stacks.append([each[None] for each in results[carried:]])

    def _roll(self, step: Step) -> None:
        """All the steps that are left."""
        needs_room, is_known = bool(step.rows) or step.grows, constant_of(self._count) is not None
        is_counted = not step.may_stop and constant_of(self._flag) is True
        if is_counted and (needs_room or is_known):
            self._advance(self._rolling(step).counted(self._left()))
        elif not needs_room:
            self._advance(self._rolling(step).while_flagged(self._flag, self._count, None))
        else:
            nbytes = most(step.nbytes(self._tensors), 1)
            self._roll_in_rounds(step, least(most(_FIRST_BYTES // nbytes, 2), _FIRST_ROOM))

    def _roll_in_rounds(self, step: Step, room: int) -> None:
        """Each has more room than the last, until one does not fill it."""
        while True:
            is_last = constant_of(self._count) is not None and self._left() <= room
            room = self._left() if is_last else room
            self._advance(
                rolled := self._rolling(step).while_flagged(self._flag, self._count, room)
            )
            if is_last or is_supposed(rolled.taken) or rolled.taken < room:
                return
            self._done, room = self._done + room, room * _MORE_ROOM

    def _left(self) -> int:
        return most(as_length(self._count, "a loop") - self._done, 0)

    @property
    def _tensors(self) -> list[Array]:
        return list(filter(is_tensor, self._state))

    def _rolling(self, step: Step) -> Rolling:
        return Rolling(step, self._done, self._tensors, self._shared)

    def _advance(self, rolled: Rolled) -> None:
        tensors, stacks = iter(rolled.tensors), iter(rolled.stacks)
        self._flag = rolled.flag
        self._state = [
            next(tensors) if is_tensor(x) else _appended(x, next(stacks)) for x in self._state
        ]
        self._stacks.append(list(stacks))


def _appended(sequence: Array, stack: Any) -> Array:
    """`stack` has a row for each step, and that has the elements which the step appended."""
    steps, each, *shape = stack.shape
    return TensorSequence.of(sequence).extended(stack.reshape((steps * each, *shape))).packed()


def _indexable(x: Array) -> Array:
    """So that no step has to join a sequence's elements before it takes one."""
    return x if is_tensor(x) or is_empty_optional(x) else TensorSequence.of(x).merged().packed()


def _kind(x: Array) -> str:
    return name_of(x.dtype) if is_tensor(x) else "a sequence"
