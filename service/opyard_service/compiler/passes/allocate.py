"""Give every value a place, and reuse each place after its last use."""

import bisect
from collections import defaultdict
from dataclasses import dataclass

from opyard._core.spec import Spec
from opyard_service.codegen.geometry import round_up
from opyard_service.compiler.passes.select import Selected, Selection
from opyard_service.compiler.plan import Lowered, Place, Plan, Step
from opyard_service.ir.value import Value
from opyard_service.registry.launch import Strides, View

ALIGNMENT = 64


@dataclass(eq=False)
class _Block:
    """Memory that is in use from one step through another."""

    nbytes: int
    first: int
    last: int
    on_host: bool
    slot: int | None = None
    """None until it is packed into an arena."""
    offset: int = 0

    def place(self, offset: int, spec: Spec, strides: Strides) -> Place:
        assert self.slot is not None
        return Place(self.slot, self.offset + offset, spec, strides)


def allocate(selection: Selection, lowered: Lowered) -> Plan:
    steps, layout = selection.steps, selection.layout
    owners = {layout(v).owner: at for at, step in enumerate(steps) for v in step.node.reads}
    last_use = owners | {layout(value).owner: len(steps) for value in selection.outputs}
    constants = [owner for owner in last_use if owner.constant is not None]
    given = [*selection.arguments, *constants]
    blocks = {value: _Block(0, 0, 0, value.on_host, slot) for slot, value in enumerate(given)}

    written = {given[at] for at in lowered.program.writes}
    extras: list[tuple[_Block | None, _Block | None]] = []
    for at, step in enumerate(steps):
        if not isinstance(step.launch.run, View):
            reused = _in_place(step, at, selection, blocks, last_use)
            for index, value in enumerate(step.node.outputs):
                fresh = _Block(value.spec.nbytes, at, at, value.on_host)
                block = blocks[value] = reused.get(index, fresh)
                block.last = last_use.get(value, at)
        sizes = (step.launch.scratch, _transient_bytes(step, selection, written))
        scratch, constant = (_Block(n, at, at, step.node.on_host) if n else None for n in sizes)
        extras.append((scratch, constant))

    buffers: list[Spec] = []
    for value in selection.outputs:
        if (block := blocks[layout(value).owner]).slot is None:
            block.slot = len(given) + len(buffers)
            buffers.append(Spec.of(value.spec))
    everything = dict.fromkeys([*blocks.values(), *(each for pair in extras for each in pair)])
    result_bytes = sum(spec.nbytes for spec in buffers)
    for temporaries in _arenas([block for block in everything if block and block.slot is None]):
        for block in temporaries:
            block.slot = len(given) + len(buffers)
        buffers.append(Spec((_pack(temporaries),), "uint8"))

    def place(value: Value) -> Place:
        owner, offset, strides = layout(value)
        return blocks[owner].place(offset * value.spec.dtype.itemsize, value.spec, strides)

    def raw(block: _Block | None) -> Place | None:
        return block.place(0, Spec((block.nbytes,), "uint8"), (1,)) if block else None

    return Plan(
        arguments=list(selection.arguments.values()),
        constants=[value.constant for value in constants if value.constant is not None],
        buffers=buffers,
        host_slots=frozenset(b.slot for b in everything if b and b.on_host and b.slot is not None),
        steps=[
            Step(
                *step,
                inputs=[place(value) if value else None for value in step.node.inputs],
                outputs=[place(value) for value in step.node.outputs],
                scratch=raw(scratch),
                constant=raw(constant),
            )
            for step, (scratch, constant) in zip(steps, extras, strict=True)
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
    blocks: dict[Value, _Block],
    last_use: dict[Value, int],
) -> dict[int, _Block]:
    """The kernel's proposals whose input dies here, is ours, fits, and is read in no other way."""
    owners = [value and selection.layout(value).owner for value in step.node.inputs]
    taken: dict[int, _Block] = {}
    for output, source in step.launch.in_place:
        value, owner = step.node.inputs[source], owners[source]
        if value is None or owner is None:
            continue
        block = blocks[owner]
        is_free = block.slot is None and last_use[owner] == at and block not in taken.values()
        fits = selection.is_whole(value) and block.nbytes == step.node.outputs[output].spec.nbytes
        if is_free and fits and owners.count(owner) == 1:
            taken.setdefault(output, block)
    return taken


def _arenas(temporaries: list[_Block]) -> list[list[_Block]]:
    """Those that share an allocation: the device's, and the host's."""
    groups = ([each for each in temporaries if each.on_host == side] for side in (False, True))
    return list(filter(None, groups))


def _pack(blocks: list[_Block]) -> int:
    """Set each block's offset, by best fit in the order of the steps. Gives the arena's size."""
    born: defaultdict[int, list[_Block]] = defaultdict(list)
    dying: defaultdict[int, list[_Block]] = defaultdict(list)
    for block in blocks:
        block.nbytes = round_up(block.nbytes, ALIGNMENT)
        if block.nbytes:
            born[block.first].append(block)
            dying[block.last].append(block)
    arena = _Arena()
    for at in sorted(born.keys() | dying.keys()):
        for block in sorted(born[at], key=lambda each: -each.nbytes):
            block.offset = arena.take(block.nbytes)
        for block in dying[at]:
            arena.release(block.offset, block.offset + block.nbytes)
    return arena.size


class _Arena:
    """Memory that grows on demand. Its gaps never touch, and are found by either end or by size."""

    def __init__(self) -> None:
        self.size = 0
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}
        self._by_size: list[tuple[int, int]] = []  # (bytes, start), in order

    def take(self, nbytes: int) -> int:
        at = bisect.bisect(self._by_size, (nbytes, -1))
        # With no gap large enough, the arena grows, from its last gap if that ends it.
        is_full = at == len(self._by_size)
        start = self._start_of.get(self.size, self.size) if is_full else self._by_size[at][1]
        self.release(start + nbytes, self._close(start))
        self.size = max(self.size, start + nbytes)
        return start

    def release(self, start: int, end: int) -> None:
        if start >= end:
            return
        if start in self._start_of:
            self._close(start := self._start_of[start])
        end = self._close(end)
        self._end_of[start], self._start_of[end] = end, start
        bisect.insort(self._by_size, (end - start, start))

    def _close(self, start: int) -> int:
        """Remove any gap that starts here, and give its end."""
        end = self._end_of.pop(start, start)
        if end > start:
            del self._start_of[end]
            del self._by_size[bisect.bisect_left(self._by_size, (end - start, start))]
        return end
