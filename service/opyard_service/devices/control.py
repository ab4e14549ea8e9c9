"""Loops and branches that the executor walks, since some of their steps are not native code."""

import functools
from collections.abc import Callable, Sequence

from opyard_service.compiler.plan import Plan
from opyard_service.devices.queue.call_context import CallContext
from opyard_service.devices.replanning import Replanning
from opyard_service.devices.sections import Machine
from opyard_service.devices.steps import Seconds, Slots, Stage, StageMaker, in_turn, reader
from opyard_service.devices.undo import saving, slices_among
from opyard_service.ir.binding import Binder
from opyard_service.registry.launch import Control, Replanned, outermost

Straight = Callable[[Sequence[int]], Sequence[StageMaker]]
"""Prepares consecutive steps that the device runs by itself."""


def stage_makers(
    plan: Plan,
    indices: range,
    machine: Machine,
    straight: Straight,
    runs_itself: Callable[[range], bool] = lambda _: False,
    before: Callable[[int], Sequence[StageMaker]] = lambda _: (),
) -> list[StageMaker]:
    """`runs_itself` says which loops and branches go to `straight` whole, and `before` gives what
    must run before one that does not."""
    inner = functools.partial(
        stage_makers,
        plan,
        machine=machine,
        straight=straight,
        runs_itself=runs_itself,
        before=before,
    )
    overwrites = [each for at, each in plan.overwrites.items() if at in indices]
    makers: list[StageMaker] = [
        functools.partial(saving, x, machine) for x in slices_among(overwrites)
    ]
    pending: list[int] = []
    for span in outermost(plan.steps, indices):
        run = plan.steps[span.start].launch.run
        if (overwritten := plan.overwrites.get(span.start)) and overwritten.indices:
            makers += [*straight(pending), functools.partial(saving, overwritten, machine)]
            pending = []
        if not isinstance(run, Control | Replanned) or (len(span) > 1 and runs_itself(span)):
            pending += span
            continue
        makers += [*straight(pending), *before(span.start)]
        if isinstance(run, Replanned):
            makers.append(Replanning(plan, span.start, machine).bind)
        else:
            first, second = (in_turn(inner(each)) for each in plan.regions_of(span.start))
            makers.append(functools.partial(_control, plan, span.start, machine, first, second))
        pending = []
    return [*makers, *straight(pending)]


def _control(
    plan: Plan,
    index: int,
    machine: Machine,
    make_first: StageMaker,
    make_second: StageMaker,
    binder: Binder,
    binding: CallContext,
) -> Stage:
    step = plan.steps[index]
    read = reader(binder(step.inputs))
    first, second = make_first(binder, binding), make_second(binder, binding)

    def branch(slots: Slots, seconds: Seconds, context: CallContext) -> None:
        (first if machine.fetch(*read(slots)) else second)(slots, seconds, context)

    def loop(slots: Slots, seconds: Seconds, context: CallContext) -> None:
        while True:
            first(slots, seconds, context)
            if not machine.fetch(*read(slots)):
                return
            second(slots, seconds, context)
            machine.queue.let_others_through(context)

    assert isinstance(step.launch.run, Control)
    return loop if step.launch.run.is_loop else branch
