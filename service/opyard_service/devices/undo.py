"""Saving what an update is about to overwrite in a resident array, so that it can be put back."""

import functools
from typing import Any

from opyard._core.dtypes import INT64
from opyard_service.compiler.plan import Overwritten
from opyard_service.devices.queue.call_context import CallContext
from opyard_service.devices.sections import Machine
from opyard_service.devices.steps import Seconds, Slots, Stage, reader
from opyard_service.ir.binding import Binder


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
