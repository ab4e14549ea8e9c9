"""The step that runs a recipe: a region whose shapes depend on its own data.

It has plans of its own, as a graph has, and runs whichever suits the lengths that it finds.
"""

import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from opyard._core.cache import Cache
from opyard._core.errors import Error, InvalidCall
from opyard._core.lengths import Binding
from opyard_service.compiler.pipeline import compile_recipe
from opyard_service.compiler.plan import Argument, Place, Plan
from opyard_service.compiler.variants import MAX_VARIANTS, HasPlan, attempts, best_of
from opyard_service.devices.cpu.health import CompilerFailed
from opyard_service.devices.memory.storage import Tensor
from opyard_service.devices.overwriting import overwriting
from opyard_service.devices.queue.call_context import CallContext
from opyard_service.devices.sections import GuardFailed, Machine, Section, Sections
from opyard_service.devices.steps import Seconds, Slots, Stage, reader
from opyard_service.ir.binding import Binder
from opyard_service.ir.measures import Measures, as_integers
from opyard_service.registry.launch import Replanned

V = TypeVar("V", bound=HasPlan)

_MOST_REPACKED_BYTES, _MOST_REPACKED_IN_ALL = 2**18, 2**20


class Replanning:
    """For a step that the executor runs, as it does that step's plans."""

    def __init__(self, plan: Plan, index: int, machine: Machine) -> None:
        self._step, self._index, self._machine = plan.steps[index], index, machine
        self._variants = Variants(plan, index, machine, lambda x, how: Sections(x, machine, how))

    def bind(self, binder: Binder, _: CallContext) -> Stage:
        step = self._step
        places: list[Any] = binder(list(step.inputs))
        read, write = reader(places), reader(binder(step.outputs))
        bound = Cache[Sections, Section](MAX_VARIANTS)

        def stage(slots: Slots, seconds: Seconds, context: CallContext) -> None:
            start = time.perf_counter()
            inputs = list(map(functools.partial(_tensor, slots), places, read(slots)))
            results = self._variants.run(
                binder.values, lambda x: run_in_python(x, inputs, binder, bound, context), context
            )
            self._machine.assign(write(slots), results)
            if seconds is not None:
                seconds[self._index] += time.perf_counter() - start

        return stage


def run_in_python(
    variant: Sections,
    inputs: Sequence[Tensor],
    binder: Binder,
    bound: Cache[Sections, Section],
    context: CallContext,
) -> list[Any]:
    """`bound` remembers the latest variants that were bound by this binder."""
    first = bound.get(variant) or bound.put(variant, Section(variant, binder.extended({}), context))
    slots = variant.slots(inputs)
    return first.run(slots, None, context).outputs(slots)


class Variants(Generic[V]):
    """The plans of a step's recipe, each as `prepare` has made it ready to run."""

    def __init__(
        self, plan: Plan, index: int, machine: Machine, prepare: Callable[[Plan, CallContext], V]
    ) -> None:
        self._plan, self._index, self._machine, self._prepare = plan, index, machine, prepare
        self._variants: list[V] = []
        """The most recently used first."""

    def run(
        self, values: Binding, attempt: Callable[[V], Sequence[Any]], context: CallContext
    ) -> Sequence[Any]:
        """`attempt` gives a variant's results, or raises `GuardFailed`."""
        measured: dict[str, int] = {}
        for _ in attempts():
            variant = self._variant(values, measured, context)
            try:
                outputs = attempt(variant)
            except GuardFailed as failed:
                measured |= failed.measured
                continue
            if not (names := variant.plan.measures):
                return outputs
            measured.update(zip(names, as_integers(self._machine.fetch(*outputs)), strict=True))
        raise AssertionError

    def _variant(self, values: Binding, measured: dict[str, int], context: CallContext) -> V:
        found = best_of(self._variants, lambda each: each.plan.admits(values, measured))
        if found is None:
            try:
                with self._machine.queue.paused(context):
                    found = self._planned(values, measured, context)
            except InvalidCall as error:
                error.context.setdefault("node", self._plan.steps[self._index].node.origin or "")
                raise
        others = (each for each in self._variants if each is not found)
        self._variants = [found, *others][:MAX_VARIANTS]
        return found

    def _planned(self, values: Binding, measured: dict[str, int], context: CallContext) -> V:
        step, outer = self._plan.steps[self._index], self._plan.lowered
        assert isinstance(step.launch.run, Replanned)
        device, recipe = outer.selector.device, step.node.call.attrs["recipe"]
        places = list(filter(None, step.inputs))
        given = zip(places, step.launch.run.alignments, _keeping(places, values), strict=True)
        arguments = [
            Argument(x.spec, x.strides, device, alignment, keeps_constants=keeps)
            for x, alignment, keeps in given
        ]

        def compiled(*, fixes: bool) -> Plan:
            guards, measures = self._plan.guards.with_hints(values), Measures(measured, fixes=fixes)
            return compile_recipe(recipe, arguments, outer, guards, measures, context.poll)

        def prepared() -> V:
            try:
                plan = compiled(fixes=False)
            except Error:
                plan = compiled(fixes=True)  # whose error has the call's lengths, and not symbols
            with plan.guards.recording():
                plan = overwriting(plan, step)
            return self._prepare(plan, context)

        try:
            return prepared()
        except CompilerFailed as error:
            selector = dataclasses.replace(outer.selector, compiler_failure=error.detail)
            outer = outer._replace(selector=selector)
            return prepared()


def _keeping(places: Sequence[Place], values: Binding) -> list[bool]:
    """Only Python can find the packed copy of a weight, and a few small ones are sooner packed
    again."""
    specs = Binder(values)([place.spec for place in places])
    small = [x.nbytes for x in specs if x.ndim > 1 and x.nbytes <= _MOST_REPACKED_BYTES]
    are_many = sum(small) > _MOST_REPACKED_IN_ALL
    return [are_many or x.nbytes > _MOST_REPACKED_BYTES for x in specs]


def _tensor(slots: Slots, place: Place, array: Any) -> Tensor:
    """With a resident owner's storage, so that a weight is packed only once."""
    owner = slots[place.slot]
    if place.is_whole:
        return owner
    return type(owner)(array, owner.storage, owner.offset + place.offset if owner.storage else 0)
