"""What goes with a call while it waits and runs: its deadline, its owner and its meter."""

import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from opyard._core.errors import Error, LimitExceeded, Timeout, Unavailable
from opyard_service.devices.meters import PlanMeter

LOOK_SECONDS = 0.25
"""How often a call that waits looks whether it should give up."""
SLICE_SECONDS = 0.05
"""How long a plan runs before it looks, at the end of a step."""

_UNCOUNTED = PlanMeter()


@dataclass(eq=False, slots=True)
class CallContext:
    """Of one call: who waits for its result, and for how long."""

    deadline: float | None = None
    has_left: Callable[[], bool] = lambda: False
    owner: Hashable = None
    client: Hashable = None
    """One of the owner's: a lease, or a connection."""
    wants_early_reply: bool = False
    """It would rather have results that stay resident before their kernels have run."""
    has_turn: bool = False
    """Its job is chosen in a turn that it has already."""
    turn: "Turn | None" = None
    """While it runs."""
    runs_alone: bool = False
    """It waits for an idle device, and only far shorter calls then start beside it."""
    has_shared: bool = False
    """Another call has run at the same time as it."""
    meter: PlanMeter = _UNCOUNTED
    queue_seconds: float = 0.0
    """That it has waited for its device."""
    next_look: float = 0.0
    pushed_out: str | None = None
    """Why it has lost its place among those who wait."""
    undo_log: list[Callable[[], None]] | None = None
    """Of a call that writes. Each entry puts back what one step has overwritten."""

    def count_wait(self, since: float) -> None:
        self.queue_seconds += (seconds := time.monotonic() - since)
        self.meter.total.queue_seconds += seconds

    def check(self) -> None:
        if self.deadline is not None and time.monotonic() > self.deadline:
            raise Timeout("The call's timeout passed, so it was stopped, and had no effect.")
        if self.has_left():
            raise Unavailable("The caller left, so its call was stopped, and had no effect.")
        if not self.has_turn:
            self.require_place()

    def require_place(self) -> None:
        if self.pushed_out:
            raise LimitExceeded(self.pushed_out, status=429)

    def has_given_up(self) -> bool:
        try:
            self.check()
        except Error:
            return True
        return False

    def poll(self) -> None:
        """Cheap enough for each node of a graph. Once it has raised, it goes on raising."""
        if (now := time.monotonic()) > self.next_look:
            self.check()
            self.next_look = now + SLICE_SECONDS

    def look(self) -> None:
        """Between steps, once `next_look` has passed."""
        self.next_look = time.monotonic() + SLICE_SECONDS
        self.check()

    def undo_writes(self) -> None:
        while self.undo_log:
            self.undo_log[-1]()
            self.undo_log.pop()


@dataclass(eq=False, slots=True)
class Turn:
    """One run of a call on a device."""

    context: CallContext
    meter: PlanMeter
    since: float = 0.0
    patience: float = 0.0
    """The seconds after which it overtakes, once it has had to wait."""
