"""Having a recipe's plan compute an output in the memory of an input."""

from dataclasses import replace

from opyard._core.lengths import same
from opyard._core.spec import spec_of_bytes
from opyard_service.compiler.plan import Place, Plan, Step
from opyard_service.devices.steps import pointer
from opyard_service.ir.strides import is_contiguous
from opyard_service.registry.launch import Control, Launch, Measure, View, outermost


class _Overwritten(Exception):
    """The input would be needed after it has changed."""


def shared_memory(step: Step) -> dict[int, int]:
    """For each output of a step that has the memory of an input, that input."""
    pairs = step.launch.in_place
    return {x: y for x, y in pairs if same(pointer(step.outputs[x]), pointer(step.inputs[y]))}


def overwriting(plan: Plan, step: Step) -> Plan:
    """A plan of that step's recipe, which leaves what outputs it can in its arguments' slots."""
    if plan.measures or plan.host_slots:
        return plan
    for output, source in shared_memory(step).items():
        target = plan.outputs[output].slot
        if (copies := _copies_left_out(plan, source, target)) is not None:
            plan = _with_one_slot(plan, source, target, copies)
    return plan


def _with_one_slot(plan: Plan, source: int, target: int, copies: set[int]) -> Plan:
    def moved(place: Place) -> Place:
        return place._replace(slot=source) if place.slot == target else place

    steps = [
        step._replace(
            launch=Launch(View(0, step.outputs[0].strides)) if at in copies else step.launch,
            inputs=[each and moved(each) for each in step.inputs],
            outputs=list(map(moved, step.outputs)),
        )
        for at, step in enumerate(plan.steps)
    ]
    buffers = list(plan.buffers)
    buffers[target - plan.first_buffer] = spec_of_bytes(0)
    return replace(plan, steps=steps, buffers=buffers, outputs=list(map(moved, plan.outputs)))


def _copies_left_out(plan: Plan, source: int, target: int) -> set[int] | None:
    """If these two slots can be the same memory: the steps that would copy it onto itself.

    The input must be whole until its last reader, and until the last measure, after which another
    plan may have to start from it."""
    copies: set[int] = set()

    def has_changed(indices: range, changed: bool) -> bool:
        for at in (span.start for span in outermost(plan.steps, indices)):
            step, run = plan.steps[at], plan.steps[at].launch.run
            reads = [n for n, place in enumerate(step.inputs) if place and place.slot == source]
            writes = [n for n, place in enumerate(step.outputs) if place.slot == target]
            is_loop = isinstance(run, Control) and run.is_loop
            if changed and (reads or isinstance(run, Measure)):
                raise _Overwritten
            if is_loop:
                turn = range(at + 1, at + 1 + step.inner_steps)
                changed = has_changed(turn, changed) and has_changed(turn, True)
                if changed and reads:
                    raise _Overwritten
            elif isinstance(run, Control):
                changed = max(has_changed(each, changed) for each in run.regions(at))
            elif reads and writes and _is_plain_copy(step):
                copies.add(at)
            elif writes and not isinstance(run, View):
                if reads and not _works_in_place(step, writes, reads):
                    raise _Overwritten
                changed = True
        return changed

    try:
        has_changed(range(len(plan.steps)), False)
    except _Overwritten:
        return None
    return copies


def _is_plain_copy(step: Step) -> bool:
    return step.node.call.op.name == "copy" and _is_alike(step, 0, 0)


def _works_in_place(step: Step, writes: list[int], reads: list[int]) -> bool:
    pair = (*writes, *reads)
    return pair in step.launch.in_place and len(writes) == 1 and _is_alike(step, *pair)


def _is_alike(step: Step, output: int, source: int) -> bool:
    """Whether that input lies just where that output does."""
    old, new = step.inputs[source], step.outputs[output]
    assert old is not None
    is_there = same((old.offset, old.spec.nbytes), (new.offset, new.spec.nbytes))
    return is_there and is_contiguous(old.spec, old.strides)
