"""A device's queue: a lock with a bounded number of waiters, and a thread of its own."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from opyard._errors import Error, KernelFailed, LimitExceeded, Timeout, Unavailable

T = TypeVar("T")

MAX_WAITERS = 256
LOOK_SECONDS = 0.25
"""How often a call that waits looks whether it should give up."""


class Waiter(NamedTuple):
    """Whoever waits for a call's result."""

    deadline: float | None = None
    has_left: Callable[[], bool] = lambda: False
    has_place: bool = False
    """It already counts among the device's waiters."""
    has_turn: bool = False
    wants_early_reply: bool = False
    """It would rather have results that stay resident before their kernels have run."""

    def refusal(self) -> Error | None:
        if self.deadline is not None and time.monotonic() > self.deadline:
            return Timeout("The call's timeout passed before its turn on the device came.")
        if self.has_left():
            return Unavailable("The caller left before its turn on the device came.")
        return None

    def check(self) -> None:
        if refusal := self.refusal():
            raise refusal


class NoRoom(LimitExceeded):
    """A call would have to wait for memory, which it must not do in its turn."""


class Completion:
    """The end of a run whose caller has had its reply. It has the device's turn until then."""

    def __init__(self, rest: Callable[[], None], turn: threading.Lock, *, is_brief: bool) -> None:
        """No thread attends a brief run. Whoever next needs it, or its device, ends it."""
        self._rest, self._turn, self.is_brief = [rest], turn, is_brief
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
            self._turn.release()
            self.reached.set()

    def wait(self, waiter: Waiter) -> None:
        if self.is_brief:
            self.end()
        while not (self.reached.is_set() or self.reached.wait(LOOK_SECONDS)):
            waiter.check()
        if self.failure is not None:
            raise KernelFailed(
                f"The call that made an array failed after its reply: {self.failure}"
            )


class DeviceQueue:
    def __init__(self) -> None:
        self._unattended: Completion | None = None
        self._turn = threading.Lock()
        self._counting = threading.Lock()
        self.waiting = 0
        self._launcher = ThreadPoolExecutor(1, thread_name_prefix="opyard-launch")

    @property
    def is_busy(self) -> bool:
        return self._turn.locked() or self.waiting > 0

    def run(self, job: Callable[[], T], waiter: Waiter, *, on_own_thread: bool = False) -> T:
        """By default a job runs on the caller's thread, which saves two wake-ups."""
        if not (waiter.has_turn or self._turn.acquire(blocking=False)):
            self._wait(waiter)
        try:
            return self._launcher.submit(job).result() if on_own_thread else job()
        finally:
            if not waiter.has_turn:
                self._turn.release()

    def start(
        self,
        prepare: Callable[[], tuple[T, Callable[[], None]]],
        waiter: Waiter,
        *,
        is_brief: bool = False,
    ) -> tuple[T, Completion]:
        """In its turn, `prepare` takes all the memory that a job needs, and gives the results and
        the rest of the job. That keeps the turn after this returns, so at most one runs so."""
        if not self._turn.acquire(blocking=False):
            self._wait(waiter)
        try:
            results, rest = prepare()
        except BaseException:
            self._turn.release()
            raise
        self._unattended = completion = Completion(rest, self._turn, is_brief=is_brief)
        del rest
        # Those who already wait have looked for a brief run, and will not look again.
        if self.waiting or not is_brief:
            self._launcher.submit(completion.end)
        return results, completion

    def end_brief_run(self) -> None:
        if (run := self._unattended) and run.is_brief:
            run.end()

    def settle(self) -> None:
        """Wait for the job that nobody waits for, which may hold memory that was freed."""
        if run := self._unattended:
            if run.is_brief:
                run.end()
            run.reached.wait()

    @contextlib.contextmanager
    def turn(self, waiter: Waiter) -> Iterator[Waiter]:
        """For one who chooses a job once the turn has come. Gives the waiter to run it with."""
        self._wait(waiter)
        try:
            yield waiter._replace(has_turn=True)
        finally:
            self._turn.release()

    def enter(self) -> None:
        """Count as a waiter until `leave`."""
        with self._counting:
            if self.waiting >= MAX_WAITERS:
                detail = f"{MAX_WAITERS} calls already wait for this device."
                raise LimitExceeded(detail, status=429)
            self.waiting += 1

    def leave(self) -> None:
        with self._counting:
            self.waiting -= 1

    def _wait(self, waiter: Waiter) -> None:
        if not waiter.has_place:
            self.enter()
        try:
            self.end_brief_run()
            while not self._turn.acquire(timeout=LOOK_SECONDS):
                waiter.check()
        finally:
            if not waiter.has_place:
                self.leave()
        try:
            waiter.check()
        except BaseException:
            self._turn.release()
            raise


class Admission:
    """Calls that wait for a turn hold their uploads, so only those that fit go ahead."""

    def __init__(self, room: Callable[[], int]) -> None:
        self._room = room
        self._admitted = 0
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def of(self, nbytes: int, waiter: Waiter) -> Iterator[None]:
        """A call that is alone is always let in, to find out itself whether it fits."""
        with self._changed:
            while self._admitted and self._admitted + nbytes > self._room():
                if waiter.has_turn:  # which those who were admitted may be waiting for
                    raise NoRoom("The device's memory is taken by other calls.")
                self._changed.wait(LOOK_SECONDS)
                waiter.check()
            self._admitted += nbytes
        try:
            yield
        finally:
            with self._changed:
                self._admitted -= nbytes
                self._changed.notify_all()
