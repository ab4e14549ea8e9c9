"""One run of the planner, which all the calls that need its plan wait for."""

import queue
from collections.abc import Callable
from typing import TypeAlias

from opyard._core.errors import Error
from opyard_service.devices.queue.call_context import LOOK_SECONDS, CallContext
from opyard_service.registry.recording import RecordingSnapshot
from opyard_service.registry.snapshot import Snapshot
from opyard_service.runtime.loaded import Variant

Outcome: TypeAlias = Variant | Exception
Make: TypeAlias = Callable[[Snapshot, CallContext], tuple[Variant, int]]
"""Gives a plan and its weight in the cache. It stops if its context's `check` raises."""


class Planning:
    """It runs on a thread of its own, so any caller may leave at once, and the others lose nothing.

    The `PlanCache`'s lock guards `callers`.
    """

    def __init__(self, snapshot: Snapshot, first: CallContext) -> None:
        self.owner = first.owner
        self.snapshot = RecordingSnapshot(snapshot)
        self.callers: dict[CallContext, queue.SimpleQueue[Outcome]] = {}
        self.is_abandoned = False


def wait(outcomes: queue.SimpleQueue[Outcome], context: CallContext) -> Outcome:
    while True:
        try:
            return outcomes.get(timeout=LOOK_SECONDS)
        except queue.Empty:
            context.check()


def own_copy(error: Exception) -> Exception:
    """Each caller adds to the error that it raises. `copy.copy` would call the constructor."""
    copy = type(error).__new__(type(error), *error.args)
    copy.args = error.args
    vars(copy).update(vars(error))
    if isinstance(copy, Error):
        copy.context = dict(copy.context)
    return copy
