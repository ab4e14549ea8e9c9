"""Running a plan on any device, from one measure of a length to the next.

Most plans are one section. Each is prepared once, and then bound to the lengths of a call.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from opyard._core.dtypes import DType, NDArray
from opyard._core.lengths import Formulas, formulas
from opyard._core.spec import Shape
from opyard_service.compiler.plan import Plan
from opyard_service.devices.memory.storage import Quota, Storage, Tensor
from opyard_service.devices.queue.call_context import CallContext
from opyard_service.devices.queue.device_queue import DeviceQueue
from opyard_service.devices.steps import Seconds, Slots, StageMaker, reader
from opyard_service.ir.binding import Binder, is_open
from opyard_service.ir.measures import as_integers
from opyard_service.registry.launch import Measure

_UNSET: Any = None


class Machine(Protocol):
    """What running a plan takes of a device. `on_host` is for a slot in the CPU's memory."""

    queue: DeviceQueue

    def stages(self, plan: Plan, indices: range, context: CallContext) -> StageMaker: ...
    def require(self, nbytes: int) -> None: ...
    def allocate(self, shape: Shape, dtype: DType, on_host: bool, varies: bool) -> Tensor: ...
    def constant(self, array: NDArray, *, on_host: bool) -> Tensor: ...
    def assign(self, targets: Sequence[Any], sources: Sequence[Any]) -> None: ...
    def beside_turn(self, job: Callable[[], None]) -> None:
        """Run array code to its end, on memory that no other call uses. It needs no turn."""

    def fetch(self, array: Any) -> NDArray:
        """A few elements of either memory, once the steps so far have run."""


class GuardFailed(Exception):
    """A length that the call has measured needs another plan. Nothing has had an effect."""

    def __init__(self, measured: dict[str, int]) -> None:
        self.measured = measured


class _Part(NamedTuple):
    stages: StageMaker
    buffers: list[int]
    constants: list[int]
    """The slots that it fills. Of the constants, only those that hold lengths."""
    dropped: list[int]
    """The slots that no later section uses."""
    measure: int | None
    """The step that ends it, unless it is the last."""


class _Layout:
    """All that a part's buffers and results have in common from one binding to the next."""

    def __init__(self, plan: Plan, part: _Part) -> None:
        specs = {slot: plan.buffers[slot - plan.first_buffer] for slot in part.buffers}
        kept = {place.slot for place in plan.outputs if plan.keep}
        self.buffers = [
            (slot, (spec.dtype, slot in plan.host_slots, is_open(spec) and slot not in kept))
            for slot, spec in specs.items()
        ]
        """Each slot, with the arguments of `Machine.allocate` that follow its shape."""
        with plan.guards.recording():
            nbytes = sum(x.nbytes for slot, x in specs.items() if slot not in plan.host_slots)
        sizes = [nbytes, *(spec.shape for spec in specs.values())]
        self.sizes: Formulas = formulas(sizes) if is_open(sizes) else lambda _: sizes
        """Gives the bytes of its buffers on the device, and then the shape of each buffer."""
        self.places = plan.outputs if part.measure is None else plan.steps[part.measure].inputs
        self.has_views = not all(place and place.is_whole for place in self.places)
        self.lent = [
            (at, place.slot)
            for at, place in enumerate(self.places)
            if place and place.slot < len(plan.arguments)
            if plan.arguments[place.slot].device == "cpu"
        ]


class Sections:
    def __init__(self, plan: Plan, machine: Machine, context: CallContext) -> None:
        self.plan, self.machine = plan, machine
        slots = enumerate(plan.constants, len(plan.arguments))
        self._constants = [
            _UNSET if is_open(each) else self.constant(slot, each.constant) for slot, each in slots
        ]
        self._unset = [_UNSET] * len(plan.buffers)
        measures = [at for at, x in enumerate(plan.steps) if isinstance(x.launch.run, Measure)]
        spans = itertools.pairwise([-1, *measures, len(plan.steps)])
        self.parts = [
            _Part(machine.stages(plan, range(before + 1, end), context), [], [], [], measure)
            for (before, end), measure in zip(spans, [*measures, None], strict=True)
        ]
        self._share_slots(measures)
        self.layouts = [_Layout(plan, part) for part in self.parts]

    def constant(self, slot: int, array: Any) -> Tensor:
        return self.machine.constant(array, on_host=slot in self.plan.host_slots)

    def _share_slots(self, measures: Sequence[int]) -> None:
        """A slot is filled when the first section that uses it begins."""
        plan, first, last = self.plan, dict[int, int](), dict[int, int]()
        number = 0
        for at, step in enumerate(plan.steps if measures else ()):
            for place in step.places:
                first.setdefault(place.slot, number)
                last[place.slot] = number
            number += at in measures
        for place in plan.outputs:
            first.setdefault(place.slot, number)
            last.pop(place.slot, None)
        for slot in range(plan.first_buffer, plan.slot_count):
            self.parts[first.get(slot, 0)].buffers.append(slot)
            self.parts[last.get(slot, -1)].dropped.append(slot)
        for slot, tensor in enumerate(self._constants, len(plan.arguments)):
            if tensor is _UNSET:
                self.parts[first.get(slot, 0)].constants.append(slot)

    def slots(self, inputs: Sequence[Tensor]) -> Slots:
        return [*inputs, *self._constants, *self._unset]


class Section:
    """One that is bound to its lengths."""

    def __init__(self, of: Sections, binder: Binder, context: CallContext, number: int = 0) -> None:
        self._of, self._binder, self._number = of, binder, number
        plan, machine = of.plan, of.machine
        self._part = part = of.parts[number]
        self._layout = layout = of.layouts[number]
        self.nbytes, *shapes = layout.sizes(binder.values)
        machine.require(self.nbytes)
        self._buffers = list(zip(shapes, layout.buffers, strict=True))
        self._constants = [
            (slot, of.constant(slot, binder(plan.constants[slot - len(plan.arguments)]).constant))
            for slot in part.constants
        ]
        self.stage = part.stages(binder, context)
        self.is_last = part.measure is None
        self._places = binder(layout.places) if layout.has_views else layout.places
        self.outputs = reader(self._places)
        self._next: tuple[list[int], Section] | None = None

    def fill(self, slots: Slots) -> None:
        allocate = self._of.machine.allocate
        for shape, (slot, (dtype, on_host, varies)) in self._buffers:
            slots[slot] = allocate(shape, dtype, on_host, varies)
        for slot, tensor in self._constants:
            slots[slot] = tensor

    def run(self, slots: Slots, seconds: Seconds, context: CallContext) -> "Section":
        """This one and all that follow. Gives the last."""
        section = self
        while True:
            section.fill(slots)
            section.stage(slots, seconds, context)
            if section.is_last:
                return section
            section = section._following(slots, context)

    def _following(self, slots: Slots, context: CallContext) -> "Section":
        plan, machine, part = self._of.plan, self._of.machine, self._part
        integers = as_integers(machine.fetch(*self.outputs(slots)))
        for slot in part.dropped:
            slots[slot] = _UNSET
        if (known := self._next) and known[0] == integers:
            return known[1]
        assert part.measure is not None
        measure = plan.steps[part.measure].launch.run
        assert isinstance(measure, Measure)
        binder = self._binder.extended(dict(zip(measure.symbols, integers, strict=True)))
        if not plan.guards.admit(binder.values):
            found = ((name, binder.values.get(each)) for name, each in plan.data_symbols.items())
            raise GuardFailed({name: value for name, value in found if value is not None})
        self._next = integers, (section := Section(self._of, binder, context, self._number + 1))
        return section

    def sent(self, slots: Slots) -> list[Any]:
        """The results as arrays. A view of a resident input goes on counting as its reader."""
        arrays = self.outputs(slots)
        for at, slot in self._layout.lent:
            arrays[at] = slots[slot].lent(arrays[at])
        return arrays

    def kept(self, slots: Slots, quota: Quota) -> list[Tensor]:
        """The results as resident tensors. A view of a resident input shares its storage."""
        tensors = []
        for place, array in zip(self._places, self.outputs(slots), strict=True):
            assert place is not None
            owner = slots[place.slot]
            storage = owner.storage or Storage(owner.array, quota)
            tensors.append(type(owner)(array, storage, owner.offset + place.offset))
        return tensors
