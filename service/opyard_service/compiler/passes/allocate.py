"""Give every value a place, and reuse each place after its last use."""

import bisect
import functools
from collections import defaultdict
from collections.abc import Callable

from opyard._core.lengths import depends_on_data, same, symbols_in
from opyard._core.spec import Spec, spec_of_bytes
from opyard_service.compiler.passes import arenas
from opyard_service.compiler.passes.arenas import Block
from opyard_service.compiler.passes.coalescing import coalesce
from opyard_service.compiler.passes.overwriting import Part
from opyard_service.compiler.passes.selection import Selected, Selection
from opyard_service.compiler.plan import Lowered, Overwritten, Place, Plan, Step
from opyard_service.ir.strides import contiguous_strides
from opyard_service.ir.value import Value
from opyard_service.registry.launch import Blank, Control, Launch


def allocate(selection: Selection, lowered: Lowered) -> Plan:
    written = [*map(list(selection.arguments).__getitem__, lowered.program.writes)]
    layout, (homes, idle, overwritten) = selection.layout, coalesce(selection, written)
    given = [*selection.arguments, *(owner for owner in homes if owner.constant is not None)]
    blocks = {value: Block(0, 0, 0, value.on_host, slot) for slot, value in enumerate(given)}
    for argument in filter(homes.__contains__, written):
        blocks |= dict.fromkeys(homes[argument].owners, blocks[argument])
    for owner, (owners, spans) in homes.items():
        if owner not in blocks:
            during = spans[0].begin // 2, spans[-1].end // 2
            blocks |= dict.fromkeys(owners, Block(owner.spec.nbytes, *during, owner.on_host))

    steps = {
        at: step
        for at, step in enumerate(selection.steps)
        if at not in idle and not isinstance(step.launch.run, Blank)
    }
    replaced_arguments = set(written)
    extras: list[tuple[Block | None, Block | None]] = []
    for at, step in steps.items():
        sizes = (step.launch.scratch, _transient_bytes(step, selection, replaced_arguments))
        times = [(at, at), selection.invariant_during.get(at, (at, at))]
        scratch, constant = (
            None if same(nbytes, 0) else Block(nbytes, *during, step.node.on_host)
            for nbytes, during in zip(sizes, times, strict=True)
        )
        extras.append((scratch, constant))
    renumbered = functools.partial(bisect.bisect_left, list(steps))

    buffers: list[Spec] = []
    for value in selection.outputs:
        if (block := blocks[layout(value).owner]).slot is None:
            block.slot = len(given) + len(buffers)
            # An empty one may be in use before the other lengths of its shape are measured.
            is_early = same(value.spec.size, 0) and depends_on_data(value.spec.shape)
            buffers.append(Spec((0,) if is_early else value.spec.shape, value.spec.dtype))
    everything = dict.fromkeys([*blocks.values(), *(each for pair in extras for each in pair)])
    result_bytes = sum(spec.nbytes for spec in buffers)
    wholes = [(x.spec.dtype, x.spec.shape, layout(x).strides) for x in given]
    wholes += [(spec.dtype, spec.shape, contiguous_strides(spec)) for spec in buffers]
    for temporaries in _arenas([block for block in everything if block and block.slot is None]):
        for block in temporaries:
            block.slot = len(given) + len(buffers)
        buffers.append(spec_of_bytes(arenas.pack(temporaries)))

    def place(value: Value) -> Place:
        (owner, offset, strides), spec = layout(value), value.spec
        block = blocks[owner]
        assert block.slot is not None
        is_whole = block.slot < len(wholes) and same(
            (spec.dtype, spec.shape, strides, offset), (*wholes[block.slot], 0)
        )
        offset = block.offset + offset * spec.dtype.itemsize
        return Place(block.slot, offset, spec, strides, is_whole)

    def raw(block: Block | None) -> Place | None:
        if block is None or block.slot is None:
            return None
        return Place(block.slot, block.offset, spec_of_bytes(block.nbytes), (1,))

    def replaced(step: Selected, part: Part) -> Overwritten:
        (shape, strides, offset), whole = part.elements, place(step.node.outputs[0])
        spec = Spec(shape, whole.spec.dtype)
        target = Place(whole.slot, offset * spec.dtype.itemsize, spec, strides)
        return Overwritten(target, place(part.indices) if part.indices else None)

    return Plan(
        arguments=list(selection.arguments.values()),
        constants=given[len(selection.arguments) :],
        buffers=buffers,
        host_slots=frozenset(b.slot for b in everything if b and b.on_host and b.slot is not None),
        steps=[
            Step(
                step.node,
                step.choice,
                _with_regions(step.launch, at, renumbered),
                inputs=[place(value) if value else None for value in step.node.inputs],
                outputs=[place(value) for value in step.node.outputs],
                scratch=raw(scratch),
                constant=raw(constant),
                built_before=renumbered(constant.first if constant else at),
            )
            for (at, step), (scratch, constant) in zip(steps.items(), extras, strict=True)
        ],
        outputs=[place(value) for value in selection.outputs],
        overwrites={renumbered(at): replaced(steps[at], x) for at, x in overwritten.items()},
        keep=selection.keep,
        result_bytes=result_bytes,
        notes=list(dict.fromkeys(selection.notes)),
        lowered=lowered,
    )


def _transient_bytes(step: Selected, selection: Selection, written: set[Value]) -> int:
    """A constant buffer stays with a resident source, unless this plan replaces that. A window
    that moves with the data would leave one for each of its places."""
    constant = step.launch.constant
    if constant is None or (source := step.node.inputs[constant.input]) is None:
        return 0
    owner, offset, _ = selection.layout(source)
    argument = (
        None if owner in written or depends_on_data(offset) else selection.arguments.get(owner)
    )
    stays = argument and argument.device and argument.keeps_constants and not step.node.on_host
    return 0 if stays else constant.nbytes


def _with_regions(launch: Launch, at: int, renumbered: Callable[[int], int]) -> Launch:
    """For the steps that are left."""
    if not isinstance(launch.run, Control):
        return launch
    first, second = (renumbered(x.stop) - renumbered(x.start) for x in launch.run.regions(at))
    return Launch(launch.run._replace(first=first, second=second))


def _arenas(temporaries: list[Block]) -> list[list[Block]]:
    """Those that share an allocation. The host has its own, and so have the sizes that become known
    with each measure."""
    groups: defaultdict[tuple[bool, int], list[Block]] = defaultdict(list)
    for block in temporaries:
        measured = (each.serial for each in symbols_in(block.nbytes) if each.from_data)
        groups[block.on_host, max(measured, default=-1)].append(block)
    return [groups[key] for key in sorted(groups)]
