"""Give every value a place, and reuse each place after its last use."""

from collections import defaultdict

from opyard._core.lengths import depends_on_data, same, symbols_in
from opyard._core.spec import Spec, spec_of_bytes
from opyard_service.compiler.passes import arenas
from opyard_service.compiler.passes.arenas import Block
from opyard_service.compiler.passes.selection import Selected, Selection
from opyard_service.compiler.plan import Lowered, Place, Plan, Step
from opyard_service.ir.strides import contiguous_strides
from opyard_service.ir.value import Value


def allocate(selection: Selection, lowered: Lowered) -> Plan:
    steps, layout = selection.steps, selection.layout
    last_use = {layout(v).owner: at for at, step in enumerate(steps) for v in step.node.reads}
    for owner, at in selection.held_until.items():
        last_use[owner] = max(last_use.get(owner, at), at)
    last_use |= {layout(value).owner: len(steps) for value in selection.outputs}
    constants = [owner for owner in last_use if owner.constant is not None]
    given = [*selection.arguments, *constants]
    blocks = {value: Block(0, 0, 0, value.on_host, slot) for slot, value in enumerate(given)}

    written = {given[at] for at in lowered.program.writes}
    extras: list[tuple[Block | None, Block | None]] = []
    for at, step in enumerate(steps):
        reused = _in_place(step, at, selection, blocks, last_use)
        for index, value in enumerate(step.node.outputs):
            if layout(value).owner is value and value not in blocks:
                home = blocks[selection.homes[value]] if value in selection.homes else None
                fresh = Block(value.spec.nbytes, at, at, value.on_host)
                block = blocks[value] = home or reused.get(index, fresh)
                block.last = max(block.last, last_use.get(value, at))
        first, last = selection.invariant_during.get(at, (at, at))
        sizes = (step.launch.scratch, _transient_bytes(step, selection, written))
        scratch, constant = (
            None if same(nbytes, 0) else Block(nbytes, *during, step.node.on_host)
            for nbytes, during in zip(sizes, [(at, at), (first, last)], strict=True)
        )
        extras.append((scratch, constant))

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

    return Plan(
        arguments=list(selection.arguments.values()),
        constants=constants,
        buffers=buffers,
        host_slots=frozenset(b.slot for b in everything if b and b.on_host and b.slot is not None),
        steps=[
            Step(
                *step,
                inputs=[place(value) if value else None for value in step.node.inputs],
                outputs=[place(value) for value in step.node.outputs],
                scratch=raw(scratch),
                constant=raw(constant),
                built_before=constant.first if constant else at,
            )
            for at, (step, (scratch, constant)) in enumerate(zip(steps, extras, strict=True))
        ],
        outputs=[place(value) for value in selection.outputs],
        keep=selection.keep,
        result_bytes=result_bytes,
        notes=list(dict.fromkeys(selection.notes)),
        lowered=lowered,
    )


def _transient_bytes(step: Selected, selection: Selection, written: set[Value]) -> int:
    """A constant buffer stays with a resident source, unless this plan replaces that."""
    constant = step.launch.constant
    if constant is None or (source := step.node.inputs[constant.input]) is None:
        return 0
    owner = selection.layout(source).owner
    argument = None if owner in written else selection.arguments.get(owner)
    return 0 if argument and argument.device and not step.node.on_host else constant.nbytes


def _in_place(
    step: Selected,
    at: int,
    selection: Selection,
    blocks: dict[Value, Block],
    last_use: dict[Value, int],
) -> dict[int, Block]:
    """The kernel's proposals whose input dies here, and is ours."""
    taken: dict[int, Block] = {}
    for output, owner in selection.proposals(step):
        block = blocks[owner]
        is_free = block.slot is None and last_use[owner] == block.last == at
        if is_free and block not in taken.values():
            taken.setdefault(output, block)
    return taken


def _arenas(temporaries: list[Block]) -> list[list[Block]]:
    """Those that share an allocation. The host has its own, and so have the sizes that become known
    with each measure."""
    groups: defaultdict[tuple[bool, int], list[Block]] = defaultdict(list)
    for block in temporaries:
        measured = (each.serial for each in symbols_in(block.nbytes) if each.from_data)
        groups[block.on_host, max(measured, default=-1)].append(block)
    return [groups[key] for key in sorted(groups)]
