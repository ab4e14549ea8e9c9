"""Finding whether all the steps of an ONNX loop are alike, so that one region can run them."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from opyard._array.array import Array
from opyard._array.symbol import value_of, xp
from opyard._core.dtypes import BOOL, INT64
from opyard._core.errors import InvalidValue
from opyard._core.lengths import GUARDS, is_supposed, same, supposed_length, symbols_in
from opyard._core.spec import Shape, Spec
from opyard_service.ir.builder import recording_builder
from opyard_service.ir.inspection import constant_of
from opyard_service.ir.regions import Code, with_shape, with_whole_windows
from opyard_service.onnx.containers import TensorSequence, are_alike, is_tensor

_PREFIXES = itertools.count(1)


class Step(NamedTuple):
    """A loop's body on tensors alone. It gives the flag, the carried tensors, and then its rows:
    what it appends to each carried sequence, and its scan outputs."""

    code: Code
    """Takes the counter, the carried tensors and the shared ones."""
    growth: Sequence[Shape]
    """What a step adds to the shape of each carried tensor."""
    rows: Sequence[Spec]
    may_stop: bool

    @property
    def grows(self) -> bool:
        return not all(same(each, 0) for shape in self.growth for each in shape)

    def shapes(self, tensors: Sequence[Any], steps: int) -> list[Shape]:
        """Those that the carried tensors have so many steps later."""
        return [
            tuple(n + steps * more for n, more in zip(x.shape, growth, strict=True))
            for x, growth in zip(tensors, self.growth, strict=True)
        ]

    def nbytes(self, tensors: Sequence[Any]) -> int:
        """How much memory the next step adds to the loop's results."""
        grown = map(Spec, self.shapes(tensors, 1), (x.dtype for x in tensors))
        return sum(x.nbytes for x in (*grown, *self.rows)) - sum(x.nbytes for x in tensors)

    def checked(self, counter: Array, tensors: Sequence[Array], shared: Sequence[Array]) -> Any:
        """Its results. A shape that is only supposed now is checked while the loop runs."""
        flag, *results = self.code(counter, *tensors, *shared)
        wanted = [*self.shapes(tensors, 1), *(each.shape for each in self.rows)]
        _require([with_whole_windows(Spec.of(x)).shape for x in results], wanted)
        return [flag, *map(with_shape, results, wanted)]


@contextlib.contextmanager
def undone() -> Iterator[None]:
    """For tracing whose nodes are dropped: its random draws and its guesses do not count."""
    streams, guards = recording_builder().streams, GUARDS.get()
    before = streams.count, guards.doubts
    try:
        yield
    finally:
        streams.count, guards.doubts = before


class Probe:
    """Traces a loop's body on the specs of its state, and adds nothing to the program."""

    def __init__(self, body: Code, state: Sequence[Array], shared: Sequence[Array]) -> None:
        """`body` takes the counter, the state and `shared`."""
        self._body, self._shared = body, list(map(value_of, shared))
        self._are_tensors = list(map(is_tensor, state))
        self._specs = [Spec.of(x) for x in itertools.compress(state, self._are_tensors)]
        for each in itertools.filterfalse(is_tensor, state):
            TensorSequence.of(each)

    @undone()
    def step(self, first: int, count: Callable[[], int | None]) -> Step:
        """For the steps from `first` on. `count()` gives where they end at the latest, or None. An
        `InvalidCall` says how they differ."""
        earlier = set(GUARDS.get().supposed)
        flag, *results = self._traced([each.shape for each in self._specs])
        specs = [with_whole_windows(Spec.of(x)) for x in results]
        for spec in specs:
            if symbols_in(spec.shape) & (GUARDS.get().supposed.keys() - earlier):
                raise InvalidValue(f"A step gives {spec}, a shape that its data decides.")
        growth = list(map(_growth, self._specs, specs))
        step = Step(self._on_tensors, growth, specs[len(growth) :], constant_of(flag) is not True)
        if step.grows:
            self._require_alike(step, supposed_length(), counter=None)
        # Scan outputs may not change their shapes, but the state may, where a window is cut short.
        state = zip(results[: len(self._are_tensors)], specs, strict=False)
        if not all(same(x.shape, spec.shape) for x, spec in state):
            if (end := count()) is None:
                raise InvalidValue("A step takes a slice that may reach past its axis.")
            for at in (first, end - 1) if end > first else ():
                self._require_alike(step, at - first, counter=at)
        return step

    @undone()
    def first_results(self) -> list[Spec]:
        """Of a first step, but for its flag."""
        results = self._traced([each.shape for each in self._specs])[1:]
        return [with_whole_windows(Spec.of(x)) for x in results]

    def _require_alike(self, step: Step, steps: int, counter: int | None) -> None:
        """Of the step that follows so many others."""
        _, *results = self._traced(step.shapes(self._specs, steps), counter)
        whole = [with_whole_windows(Spec.of(x)).shape for x in results]
        exact = [x.shape for x in results[: len(self._are_tensors)] if counter is not None]
        wanted = [*step.shapes(self._specs, steps + 1), *(each.shape for each in step.rows)]
        _require([*exact, *whole[len(exact) :]], wanted)

    def _traced(self, shapes: Sequence[Shape], counter: int | None = None) -> list[Array]:
        results: list[Array] = []

        def code(unknown: Array, *given: Array) -> list[Array]:
            index = unknown if counter is None else xp.astype(counter, INT64)
            results.extend(self._on_tensors(index, *given))
            return []

        specs = (Spec(shape, x.dtype) for shape, x in zip(shapes, self._specs, strict=True))
        recording_builder().region(code, [Spec((), INT64), *specs], self._shared)
        return results

    def _on_tensors(self, counter: Array, *given: Array) -> list[Any]:
        """The body sees each carried sequence as a prefix, to which it can only append."""
        tensors = iter(given)
        prefixes = [0 if each else next(_PREFIXES) for each in self._are_tensors]
        state = [TensorSequence((), n).packed() if n else next(tensors) for n in prefixes]
        flag, *results = self._body(counter, *state, *tensors)
        new = list(zip(results, prefixes, strict=False))
        if not all(is_tensor(x) for x, prefix in new if not prefix):
            raise InvalidValue("A step empties an optional.")
        appended = [_appended(x, prefix) for x, prefix in new if prefix]
        return [flag, *(x for x, prefix in new if not prefix), *appended, *results[len(state) :]]


def _appended(x: Array, prefix: int) -> Any:
    sequence = TensorSequence.of(x).merged()
    if sequence.prefix != prefix:
        raise InvalidValue("A step replaces a sequence.")
    if len(sequence.stacks) > 1:
        raise InvalidValue("A step appends tensors of several shapes.")
    return sequence.stacks[0] if sequence.stacks else recording_builder().array(np.zeros(0, BOOL))


def _growth(old: Spec, new: Spec) -> Shape:
    growth = tuple(after - before for before, after in zip(old.shape, new.shape, strict=False))
    if old.ndim != new.ndim or is_supposed(growth) or any(each < 0 for each in growth):
        raise InvalidValue(f"A step turns {old} into {new}.")
    return tuple(0 if each == 0 else each for each in growth)


def _require(shapes: Sequence[Shape], wanted: Sequence[Shape]) -> None:
    for at, (found, expected) in enumerate(zip(shapes, wanted, strict=True)):
        if not are_alike(found, expected):
            raise InvalidValue(
                f"The loop's value {at} has the shape {found} in one step, where {expected} "
                "follows from the others."
            )
