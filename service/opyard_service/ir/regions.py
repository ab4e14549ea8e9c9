"""Tracing the regions of a loop or a branch, until the specs of what they give have settled."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from opyard._array.array import Array
from opyard._array.symbol import spec_of, value_of, xp
from opyard._core.dtypes import BOOL, INT64, name_of, result_type
from opyard._core.errors import InvalidType, InvalidValue
from opyard._core.lengths import (
    GUARDS,
    Binding,
    Length,
    is_supposed,
    mapped,
    same,
    structure,
    symbolic,
)
from opyard._core.spec import Shape, Spec, promotable
from opyard_service.ir.builder import recording_builder
from opyard_service.ir.program import Program
from opyard_service.ir.replay import GraphCode
from opyard_service.ir.value import Value

Code: TypeAlias = Callable[..., Sequence[Any]]
"""Array code that gives a list of arrays."""

_COUNT = Spec((), INT64)


class _Unsettled(Exception):
    """A spec has changed, or a draw was found, so the regions must be traced again."""


class Regions:
    """Those of one node. A Python number among their results takes the spec of the array that
    comes in its place, in another step or in the other branch. If they draw random numbers, the
    count of the draws comes before the state, and before the results."""

    def __init__(
        self,
        what: str,
        state: Sequence[Array],
        rows: Sequence[Spec] = (),
        shared: Sequence[Array] = (),
    ) -> None:
        """`what` names them in errors. They take the state, values of the specs `rows`, and then
        the `shared` arrays."""
        self._what, self._state, self._rows = what, state, rows
        self._shared = list(map(value_of, shared))
        self._specs = list(map(spec_of, state))
        """Of their results, as far as those are known."""
        self._count: int | None = None
        self._draws = False

    @property
    def carried(self) -> int:
        return self._draws + len(self._state)

    def loop(
        self, body: Code, condition: Code | None = None, outputs: int | None = None
    ) -> tuple[list[Array], list[Program]] | None:
        """The node's first state and what it reads from outside, and its regions. `outputs` is how
        many the body gives beyond its state, if that is fixed. None if the condition draws."""
        streams = recording_builder().streams
        self._count = None if outputs is None else len(self._state) + outputs
        regions = self._settled([body])
        if condition:
            count, changes = streams.count, streams.changes
            regions.append(self._traced(lambda *given: condition(*given[self._draws :])))
            if streams.changes != changes:
                streams.count = count
                return None
        return self._closed(regions)

    def branches(self, *branches: Code) -> tuple[list[Array], list[Program]]:
        """What the node reads, and its regions."""
        return self._closed(self._settled(branches))

    def results(self, outputs: Sequence[Array]) -> Sequence[Array]:
        """Given the node's outputs."""
        if self._draws:
            recording_builder().streams.count = outputs[0]
        return outputs[self._draws :]

    def _settled(self, codes: Sequence[Code]) -> list[Program]:
        """A node in a region is traced once for each trace of that. It starts from the specs that
        it settled on before, or the work would double with each level."""
        known, key = recording_builder().settled, self._key(codes)
        if key in known:
            specs, self._draws, _ = known[key]
            self._specs = list(specs)
        while True:
            try:
                regions = [self._traced(self._conforming(code)) for code in codes]
            except _Unsettled:
                continue
            if key and not is_supposed([spec.shape for spec in self._specs]):
                known[key] = tuple(self._specs), self._draws, codes  # which keep their ids
            return regions

    def _key(self, codes: Sequence[Code]) -> Hashable:
        graphs = [(id(x.graph), id(x.attrs)) for x in codes if isinstance(x, GraphCode)]
        specs = [*self._specs, *self._rows, *(value.spec for value in self._shared)]
        given = [(structure(spec.shape), spec.dtype, spec.weak) for spec in specs]
        return (*graphs, *given) if len(graphs) == len(codes) else None

    def _traced(self, code: Code) -> Program:
        specs = [*[_COUNT] * self._draws, *self._specs[: len(self._state)], *self._rows]
        return recording_builder().region(code, specs, self._shared)

    def _conforming(self, code: Code) -> Code:
        def region(*given: Array) -> list[Any]:
            streams = recording_builder().streams
            outer, changes = streams.count, streams.changes
            try:
                streams.count = given[0] if self._draws else outer
                results = code(*given[self._draws :])
                has_begun = streams.changes != changes and not self._draws
                self._draws |= has_begun
                results = self._conformed(results)
                if has_begun:
                    raise _Unsettled
                return [streams.count] * self._draws + results
            finally:
                streams.count = outer

        return region

    def _conformed(self, results: Sequence[Any]) -> list[Array]:
        arrays = list(map(recording_builder().array, results))
        count = self._count = len(arrays) if self._count is None else self._count
        if len(arrays) != count or count < max(len(self._state), 1):
            expected = max(count, len(self._state), 1)
            raise InvalidValue(f"{self._what} must give {expected} values, not {len(arrays)}.")
        before = list(self._specs)
        found = [with_whole_windows(spec_of(each)) for each in arrays]
        self._specs = list(map(self._joined, range(count), before + found[len(before) :], found))
        if any(old is not new for old, new in zip(before, self._specs, strict=False)):
            raise _Unsettled
        return list(map(_as, arrays, self._specs))

    def _joined(self, at: int, old: Spec, new: Spec) -> Spec:
        """The spec of a value that has both in turn. It is `old` itself if that will do."""
        are_weak = old.weak and new.weak
        dtype = result_type(*(x.dtype if are_weak else promotable(x) for x in (old, new)))
        if any(x.dtype != dtype and not x.weak for x in (old, new)):
            raise InvalidType(
                f"{self._what} must keep each dtype, but value {at} is {name_of(old.dtype)} and "
                f"then {name_of(new.dtype)}. Cast one with astype."
            )
        shape = new.shape if _is_number(old) else old.shape
        if not _is_number(new) and (new.ndim != len(shape) or new.shape != shape):
            raise InvalidValue(
                f"{self._what} must keep each shape, but value {at} is {old} and then {new}."
            )
        is_settled = (dtype, are_weak) == (old.dtype, old.weak) and same(shape, old.shape)
        return old if is_settled else Spec(shape, dtype, weak=are_weak)

    def _closed(self, regions: Sequence[Program]) -> tuple[list[Array], list[Program]]:
        """Every region gets an input for each value that any of them reads from outside."""
        builder, own = recording_builder(), self.carried + len(self._rows)
        outside = list(dict.fromkeys(value for each in regions for value in each.inputs[own:]))
        closed = []
        for region in regions:
            inputs = {value: Value(value.name, value.spec) for value in outside}
            renamed = region.substituted(inputs)
            closed.append(replace(renamed, inputs=[*region.inputs[:own], *inputs.values()]))
        count = [_as(builder.array(builder.streams.count), _COUNT)] if self._draws else []
        state = map(_as, self._state, self._specs)
        return [*count, *state, *builder.as_arrays(outside)], closed


def _is_number(spec: Spec) -> bool:
    return spec.weak and not spec.shape


def with_whole_windows(spec: Spec) -> Spec:
    """A window such as `x[i : i + 3]` is taken to be whole, which each run of it then checks."""

    def usual(length: Length) -> Any:
        known = {each: GUARDS.get().supposed.get(each) for each in length.polynomial.symbols}
        if all(each is None for each in known.values()):
            return length
        values = Binding({x: symbolic(x) if n is None else n for x, n in known.items()})
        return values[length.polynomial]

    return Spec(mapped(spec.shape, usual), spec.dtype, weak=spec.weak)


def _as(x: Any, spec: Spec) -> Any:
    if not spec.weak:
        x = recording_builder().cast(x, spec.dtype)
    elif x.dtype != spec.dtype:
        x = xp.as_weak(xp.astype(x, spec.dtype))
    return with_shape(x, spec.shape)


def with_shape(x: Any, shape: Shape) -> Any:
    """For a number, or an array that is known or supposed to have this shape."""
    if same(x.shape, shape):
        return x
    # What has a supposed length never runs, and does not broadcast to a length of 1.
    return xp.broadcast_to(np.zeros((), x.dtype) if is_supposed(x.shape) else x, shape)


def as_flag(x: Array) -> Any:
    """As Python's `if` reads an array."""
    if x.size != 1:
        raise InvalidValue(f"A condition is one value, not {spec_of(x)}. Use any or all.")
    flag = x if x.dtype == BOOL else xp.astype(x, BOOL)
    return xp.reshape(flag, ()) if flag.ndim else flag


def copied(region: Program, inputs: Sequence[Array]) -> list[Array]:
    """A region as array code."""
    builder = recording_builder()
    return [Array(builder, each) for each in builder.copy(region, list(map(value_of, inputs)))]
