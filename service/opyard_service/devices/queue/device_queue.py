"""A device's queue: calls wait for their turns, and some run on after their replies."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from opyard._core.errors import Error, KernelFailed, LimitExceeded
from opyard_service.devices.queue.call_context import LOOK_SECONDS, SLICE_SECONDS, CallContext, Turn
from opyard_service.devices.queue.fairness import Admission
from opyard_service.devices.queue.turns import Turns

T = TypeVar("T")


class NoRoom(LimitExceeded):
    """The memory that a call needs is in use, perhaps only by other calls."""


class Completion:
    """The end of a run whose caller has had its reply. It keeps its turn until then."""

    def __init__(
        self, rest: Callable[[], None], end_turn: Callable[[], None], *, is_brief: bool
    ) -> None:
        """No thread attends a brief run. Whoever next needs it, or its device, ends it."""
        self._rest, self._end_turn, self.is_brief = [rest], end_turn, is_brief
        self.reached = threading.Event()
        self.failure: str | None = None

    def end(self) -> None:
        """Returns at once if another thread has done so, or is doing so."""
        try:
            rest = self._rest.pop()
        except IndexError:
            return
        try:
            rest()
        except Exception as error:
            self.failure = str(error) if isinstance(error, Error) else repr(error)
        finally:
            del rest  # and so its memory is let go before anyone is woken
            self.is_brief = False
            self._end_turn()
            self.reached.set()

    def wait(self, context: CallContext) -> None:
        if self.is_brief:
            self.end()
        while not (self.reached.is_set() or self.reached.wait(LOOK_SECONDS)):
            context.check()
        if self.failure is not None:
            raise KernelFailed(
                f"The call that made an array failed after its reply: {self.failure}"
            )


class DeviceQueue:
    def __init__(
        self,
        capacity: int,
        *,
        cores: int = 1,
        most_running: int = 1,
        on_change: Callable[[int], None] = lambda _: None,
    ) -> None:
        """`capacity` calls may wait. The other arguments are those of `Turns`."""
        self.admission = Admission(capacity, "this device", "--max-queued-calls")
        self.turns = Turns(cores, most_running, on_change)
        self._unattended: dict[Turn, tuple[Completion, Collection[object]]] = {}
        """The runs that have replied, with the storages that each reads."""
        self._launcher = ThreadPoolExecutor(most_running, thread_name_prefix="opyard-launch")

    @property
    def waiting(self) -> int:
        return len(self.admission.taken)

    @property
    def running(self) -> int:
        return len(self.turns.running)

    @property
    def is_busy(self) -> bool:
        return bool(self.turns.running or self.admission.taken)

    def would_wait(self, context: CallContext) -> bool:
        turns = self.turns
        return bool(turns.running) and not turns.may_start(Turn(context, context.meter))

    def run(self, job: Callable[[], T], context: CallContext) -> T:
        """A job runs on the caller's thread, which saves two wake-ups."""
        if context.has_turn:
            return job()
        turn = self._begin_turn(context)
        try:
            return job()
        finally:
            context.turn = None
            self.turns.end(turn)

    def on_own_thread(self, job: Callable[[], T]) -> T:
        """For part of a job that has its turn. With one call at a time, it is always the same."""
        return self._launcher.submit(job).result()

    def let_others_through(self, context: CallContext) -> None:
        """For a loop, between two steps. Once it has had a slice of time, it stops if it is not
        wanted, and goes to the back of the line if others wait. It keeps its memory meanwhile."""
        assert context.turn is not None
        if time.monotonic() > context.turn.since + SLICE_SECONDS:
            context.check()
            with self.paused(context):
                pass

    @contextlib.contextmanager
    def paused(self, context: CallContext) -> Iterator[None]:
        """A running call gives up its turn meanwhile, and takes the waiting place of the call that
        gets it. If this raises, it may not get its turn back."""
        turn = context.turn
        assert turn is not None

        def check() -> None:
            context.check()
            turn.context.require_place()

        with self.admission.of(turn.context, spare=1):
            self.turns.end(turn)
            yield
            if not self.turns.try_start(turn):
                self._stand_in_line(turn, check)

    def start(
        self,
        prepare: Callable[[], tuple[T, Callable[[], None]]],
        context: CallContext,
        reads: Collection[object],
        *,
        is_brief: bool = False,
    ) -> tuple[T, Completion]:
        """In its turn, `prepare` takes all the memory that a job needs, and gives the results and
        the rest of the job, which keeps the turn after this returns. It `reads` those storages."""
        turn = self._begin_turn(context)
        try:
            results, rest = prepare()
        except BaseException:
            self.turns.end(turn)
            raise
        finally:
            context.turn = None
        # A brief run keeps its turn long after its work is done, which is not its caller's fault.
        until = time.monotonic() if is_brief else None
        end_turn = functools.partial(self._end_unattended, turn, until)
        completion = Completion(rest, end_turn, is_brief=is_brief)
        self._unattended[turn] = completion, reads
        del rest
        # Those who already wait have looked for a brief run, and will not look again.
        if self.waiting or self.turns.line or not is_brief:
            self._launcher.submit(completion.end)
        return results, completion

    def _end_unattended(self, turn: Turn, until: float | None) -> None:
        del self._unattended[turn]
        self.turns.end(turn, until)

    def end_brief_run(self) -> None:
        if self._unattended:
            for run in self._runs_behind():
                if run.is_brief:
                    run.end()

    def settle(self, context: CallContext | None = None, reading: object = None) -> None:
        """Wait for the jobs that nobody waits for, which may hold memory that was freed, or only
        for those that are `reading` a storage."""
        for run in self._runs_behind(reading):
            if run.is_brief:
                run.end()
            while not run.reached.wait(LOOK_SECONDS):
                if context:
                    context.check()

    def _runs_behind(self, reading: object = None) -> list[Completion]:
        runs = self._unattended.copy().values()
        return [run for run, reads in runs if reading is None or reading in reads]

    @contextlib.contextmanager
    def turn(self, context: CallContext) -> Iterator[None]:
        """For one who chooses a job once the turn has come."""
        turn = self._begin_turn(context)
        try:
            context.has_turn = True
            context.check()
            yield
        finally:
            context.has_turn, context.turn = False, None
            self.turns.end(turn)

    def _begin_turn(self, context: CallContext) -> Turn:
        turn = Turn(context, context.meter)
        if not self.turns.try_start(turn):
            with self.admission.of(context):
                self._stand_in_line(turn, context.check)
        context.turn = turn
        return turn

    def _stand_in_line(self, turn: Turn, check: Callable[[], None]) -> None:
        arrival = time.monotonic()
        try:
            called = self.turns.join_line(turn)
            self.end_brief_run()
            while not called.acquire(timeout=LOOK_SECONDS):
                check()
            check()
        except BaseException:
            self.turns.withdraw(turn)
            raise
        finally:
            turn.context.count_wait(arrival)


class MemoryAdmission:
    """Calls that wait for a turn hold their uploads, so only those that fit go ahead."""

    def __init__(self, room: Callable[[], int], admission: Admission) -> None:
        self._room, self._admission = room, admission
        self._admitted = 0
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def of(self, nbytes: int, context: CallContext) -> Iterator[None]:
        """A call that is alone is always let in, to find out itself whether it fits."""
        with self._changed:
            if self._is_full(nbytes):
                if context.has_turn:  # which those who were admitted may be waiting for
                    raise NoRoom("The device's memory is taken by other calls.")
                with self._admission.of(context):
                    while self._is_full(nbytes):
                        self._changed.wait(LOOK_SECONDS)
                        context.check()
            self._admitted += nbytes
        try:
            yield
        finally:
            with self._changed:
                self._admitted -= nbytes
                self._changed.notify_all()

    def _is_full(self, nbytes: int) -> bool:
        return self._admitted > 0 and self._admitted + nbytes > self._room()
