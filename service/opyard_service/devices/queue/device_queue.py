"""A device's queue: one turn, which waiting calls get in a fair order, and a thread of its own."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from opyard._core.errors import Error, KernelFailed, LimitExceeded
from opyard_service.devices.queue.call_context import LOOK_SECONDS, SLICE_SECONDS, CallContext
from opyard_service.devices.queue.fairness import Admission, Shares

T = TypeVar("T")


class NoRoom(LimitExceeded):
    """A call would have to wait for memory, which it must not do in its turn."""


class Completion:
    """The end of a run whose caller has had its reply. It has the device's turn until then."""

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
    def __init__(self, capacity: int) -> None:
        self.admission = Admission(capacity, "this device", "--max-queued-calls")
        self._unattended: Completion | None = None
        self._turn = threading.Lock()
        """While any call is in line, it stays locked, and passes from one to the next."""
        self._line: dict[CallContext, threading.Lock] = {}
        """Each waits for its lock to be released."""
        self._shares: Shares | None = None
        self._holder: CallContext | None = None
        self._since = 0.0
        """These two are of the turn."""
        self._lock = threading.Lock()
        self._launcher = ThreadPoolExecutor(1, thread_name_prefix="opyard-launch")

    @property
    def waiting(self) -> int:
        return len(self.admission.taken)

    @property
    def is_busy(self) -> bool:
        return self._turn.locked() or bool(self.admission.taken)

    def run(self, job: Callable[[], T], context: CallContext) -> T:
        """A job runs on the caller's thread, which saves two wake-ups."""
        if context.has_turn:
            return job()
        self._begin_turn(context)
        try:
            return job()
        finally:
            self._end_turn(context)

    def on_own_thread(self, job: Callable[[], T]) -> T:
        """For part of a job that has the turn."""
        return self._launcher.submit(job).result()

    def let_others_through(self, context: CallContext) -> None:
        """For a loop, between two steps. Once it has had a slice of time, it stops if it is not
        wanted, and goes to the back of the line if others wait. It keeps its memory meanwhile."""
        if time.monotonic() > self._since + SLICE_SECONDS:
            context.check()
            with self.paused(context):
                pass

    @contextlib.contextmanager
    def paused(self, context: CallContext) -> Iterator[None]:
        """A running call gives up its turn meanwhile, and takes the waiting place of the call that
        gets it. If this raises, it may not get its turn back."""
        holder = self._holder
        assert holder is not None

        def check() -> None:
            context.check()
            holder.require_place()

        with self.admission.of(holder, spare=1):
            self._end_turn(holder)
            yield
            if not self._turn.acquire(False):
                self._stand_in_line(holder, check)
        self._holder, self._since = holder, time.monotonic()

    def start(
        self,
        prepare: Callable[[], tuple[T, Callable[[], None]]],
        context: CallContext,
        *,
        is_brief: bool = False,
    ) -> tuple[T, Completion]:
        """In its turn, `prepare` takes all the memory that a job needs, and gives the results and
        the rest of the job. That keeps the turn after this returns, so at most one runs so."""
        self._begin_turn(context)
        try:
            results, rest = prepare()
        except BaseException:
            self._end_turn(context)
            raise
        # A brief run keeps its turn long after its work is done, which is not its caller's fault.
        until = time.monotonic() if is_brief else None
        end_turn = functools.partial(self._end_turn, context, until)
        self._unattended = completion = Completion(rest, end_turn, is_brief=is_brief)
        del rest
        # Those who already wait have looked for a brief run, and will not look again.
        if self.waiting or self._line or not is_brief:
            self._launcher.submit(completion.end)
        return results, completion

    def end_brief_run(self) -> None:
        if (run := self._unattended) and run.is_brief:
            run.end()

    def settle(self, context: CallContext | None = None) -> None:
        """Wait for the job that nobody waits for, which may hold memory that was freed."""
        if run := self._unattended:
            if run.is_brief:
                run.end()
            while not run.reached.wait(LOOK_SECONDS):
                if context:
                    context.check()

    @contextlib.contextmanager
    def turn(self, context: CallContext) -> Iterator[None]:
        """For one who chooses a job once the turn has come."""
        self._begin_turn(context)
        try:
            context.has_turn = True
            context.check()
            yield
        finally:
            context.has_turn = False
            self._end_turn(context)

    def _begin_turn(self, context: CallContext) -> None:
        if not self._turn.acquire(False):
            with self.admission.of(context):
                self._stand_in_line(context, context.check)
        self._holder, self._since = context, time.monotonic()
        context.next_look = self._since + SLICE_SECONDS

    def _end_turn(self, context: CallContext, until: float | None = None) -> None:
        if self._holder is not context:  # it was stopped while it was paused
            return
        self._holder = None
        seconds = context.meter.last_turn = (until or time.monotonic()) - self._since
        context.meter.total.compute_seconds += seconds
        with self._lock:
            self._pass_on(context, seconds)

    def _pass_on(self, context: CallContext, seconds: float) -> None:
        if self._line:
            self._shares = self._shares or Shares()
            self._line.pop(self._shares.after(context, seconds, self._line)).release()
        else:
            self._shares = None
            self._turn.release()

    def _stand_in_line(self, context: CallContext, check: Callable[[], None]) -> None:
        arrival, called = time.monotonic(), threading.Lock()
        with self._lock:
            if not self._turn.acquire(blocking=False):
                called.acquire()
                self._line[context] = called
        try:
            self.end_brief_run()
            while not called.acquire(timeout=LOOK_SECONDS):
                check()
            check()
        except BaseException:
            with self._lock:
                if self._line.pop(context, None) is None:
                    self._pass_on(context, 0)
            raise
        finally:
            context.meter.total.queue_seconds += time.monotonic() - arrival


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
