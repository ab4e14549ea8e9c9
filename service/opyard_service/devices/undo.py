"""Saving what an update is about to overwrite in a resident array, so that it can be put back."""

import functools
import itertools
from collections.abc import Hashable, Iterable
from typing import Any

from opyard._core.dtypes import INT64
from opyard._core.lengths import structure
from opyard._core.spec import Spec
from opyard_service.compiler.plan import Overwritten, Place
from opyard_service.devices.queue.call_context import CallContext
from opyard_service.devices.sections import Machine
from opyard_service.devices.steps import Seconds, Slots, Stage, reader
from opyard_service.ir.binding import Binder


def slices_among(overwrites: Iterable[Overwritten]) -> list[Overwritten]:
    """Those that need no indices, and so can be saved before any step runs. Slices that are alike
    and evenly spaced become one, as do the rows that a decoder adds to each layer's cache."""
    alike: dict[Hashable, list[Place]] = {}
    for x in (each.target for each in overwrites if not each.indices):
        alike.setdefault(structure((x.slot, x.spec.shape, x.strides)), []).append(x)
    return [Overwritten(x, None) for places in alike.values() for x in _stacked(places)]


def _stacked(places: list[Place]) -> list[Place]:
    gaps = [b.offset - a.offset for a, b in itertools.pairwise(places)]
    if not gaps or any(type(gap) is not int or gap != gaps[0] for gap in gaps):
        return places
    slot, offset, spec, strides, _ = places[0]
    stack = Spec((len(places), *spec.shape), spec.dtype)
    return [Place(slot, offset, stack, (gaps[0] // spec.dtype.itemsize, *strides))]


def saving(overwritten: Overwritten, machine: Machine, binder: Binder, _: CallContext) -> Stage:
    """The stage that goes before the update, and adds to its call's undo log."""
    target, indices = binder(overwritten)
    read, shape = reader([target, indices]), (indices or target).spec.shape
    allocate = functools.partial(machine.allocate, shape, on_host=False, varies=True)

    def stage(slots: Slots, _: Seconds, context: CallContext) -> None:
        storage, (array, given) = slots[target.slot].storage, read(slots)
        assert storage is not None
        assert context.undo_log is not None, "only a call that has taken its arrays may update them"
        saved = allocate(target.spec.dtype).array
        places: Any = ... if given is None else allocate(INT64).array

        def save() -> None:
            if given is not None:
                # The update checks its indices, and saving the wrong element for a bad one is safe.
                places[...] = given
                places[...] %= array.size
            saved[...] = array[places]

        def restore() -> None:
            storage.note_write()
            machine.beside_turn(functools.partial(_put, array, places, saved))

        machine.beside_turn(save)
        context.undo_log.append(restore)
        storage.note_write()

    return stage


def _put(array: Any, places: Any, elements: Any) -> None:
    array[places] = elements
