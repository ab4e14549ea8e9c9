"""The calls that a client has made without waiting, which go to the server in order, in batches.

A thread of the queue's own sends them, unless a caller who must wait for them gets there first.
A batch has its first call's number as its request id, and the server answers a repeat with the
count of calls that it ran the first time. So a batch that was interrupted is simply sent again.
"""

import contextlib
import copy
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, Protocol, TypeAlias

from opyard._client.lease import Lease
from opyard._core.dtypes import NDArray
from opyard._core.errors import ArrayLost, Error, Timeout, Unavailable, within
from opyard._core.wire.ids import id_prefix
from opyard._tracing.lines import users_line

MOST_LOAD = 1024
"""The bound of the queue. A small call has a load of 1."""
_BATCH_LOAD = MOST_LOAD // 2
_FREES_PER_LOAD = 32
_LINGER_SECONDS = 0.002
"""Before the thread sends. More calls come meanwhile, or a caller who sends them itself."""
_IDLE_SECONDS = 1.0

Form: TypeAlias = dict[str, Any]
"""A call without its tensors, as the wire has it. Calls that are alike share one."""
Send: TypeAlias = Callable[[dict[str, Any], float | None], dict[str, Any]]


class Result(Protocol):
    id: str

    def cancel(self) -> None:
        """The call that was to make it will never run."""


@dataclass(slots=True)
class _Call:
    number: int
    form: Form
    args: list[Any]
    ids: list[str]
    free: list[str]
    results: list["weakref.ref[Result]"]
    load_before: int
    """Of all the calls that have been added."""
    line: str
    thread: threading.Thread


class CallQueue:
    def __init__(
        self, send: Send, lease: Lease, numbers: Iterator[int], timeout: float | None
    ) -> None:
        """`send` is a method, which posts a batch. `numbers` are the client's request ids."""
        self._send = weakref.WeakMethod(send)
        self._lease, self._numbers, self._timeout = lease, numbers, timeout
        self.ids = map(f"{id_prefix(lease.id)}{{}}".format, itertools.count())
        """For results."""
        self.epoch = object()
        """A queued call may name only the arrays that have this. A fork changes it, since the other
        process knows the older arrays, and would see calls on them in the wrong order."""
        self.calls: list[_Call] = []
        """Those that are not known to have run."""
        self.failures: dict[threading.Thread | None, Error] = {}
        """By the thread that has still to be told. None stands for whichever waits next."""
        self.waits = 0
        """The times that a caller waited for the queue alone, with no request to follow."""
        self._load_added = self._load_done = 0
        self._most_calls = _BATCH_LOAD
        self._last_in_doubt = -1
        """Of the calls that were queued when a caller was told that the server is out of reach."""
        self._lock = threading.RLock()
        self._progress = threading.Condition(self._lock)
        self._sender: threading.Thread | None = None
        """One batch is in flight at a time, and this thread has sent it."""
        self._has_calls, self._is_full = threading.Event(), threading.Event()
        self._thread: threading.Thread | None = None
        self._is_closed = False

    def add(self, form: Form, args: list[Any], results: Sequence[Result], load: int) -> None:
        """If this raises, the call is not made. The caller holds its arrays until it returns."""
        if self._load_added - self._load_done >= MOST_LOAD:
            self._make_room()
        ids, references = [each.id for each in results], list(map(weakref.ref, results))
        line, thread = users_line(), threading.current_thread()
        with self._lock:
            if self._is_closed:
                raise Unavailable("This client is closed.")
            if self.failures:
                self._raise_failure()
            if self._thread is None:
                self._start()
            free, before = self._lease.take_collected(), self._load_added
            self._load_added += load + len(free) // _FREES_PER_LOAD
            self.calls.append(
                _Call(next(self._numbers), form, args, ids, free, references, before, line, thread)
            )
        if not self._has_calls.is_set():
            self._has_calls.set()

    def flush(self, timeout: float | None, read: str | None = None) -> NDArray | None:
        """Return once the calls so far have run, or raise the failure of one. `timeout` is for each
        batch, and leaves the calls queued. It may give the data of the array `read`."""
        if not (self.calls or self.failures):
            return None
        data = self._wait_for(self._last_number(), timeout, read)
        with self._lock:
            self.waits += data is not None
            self._raise_failure()
        return data

    def flush_own(self, timeout: float | None) -> None:
        """As `flush`, for this thread's calls. That is enough for a request with no arrays."""
        me = threading.current_thread()
        last = max((each.number for each in self.calls.copy() if each.thread is me), default=-1)
        self._wait_for(last, timeout)
        with self._lock:
            if me in self.failures:
                self._raise_failure()

    def wait(self) -> None:
        """As `flush`, where no request follows."""
        if self.calls:
            with self._lock:
                self.waits += 1
        self.flush(self._timeout)

    def free_now(self, collected: list[str]) -> list[str]:
        """The collected arrays, unless a queued call may name them. Then they go back."""
        if not self.calls:
            return collected
        self._lease.collected.extend(collected)
        return []

    def before_fork(self) -> None:
        """Nothing can be raised here, so a failure is left for both processes' next waits."""
        self.epoch = object()
        self._send_all()

    def for_child(self, lease: Lease) -> "CallQueue":
        send = self._send()
        assert send is not None
        child = CallQueue(send, lease, self._numbers, self._timeout)
        child.waits, child._is_closed = self.waits, self._is_closed
        if None in self.failures:
            child.failures[None] = self.failures[None]
        return child

    def close(self) -> None:
        try:
            self._send_all()
        finally:
            self._is_closed = True
            self._has_calls.set()
        with self._lock:
            self._raise_failure()

    def _send_all(self) -> None:
        with contextlib.suppress(Timeout, Unavailable):
            self._send_through(self._last_number(), self._timeout)

    def _last_number(self) -> int:
        return next((each.number for each in self.calls[-1:]), -1)

    def _make_room(self) -> None:
        """Half stays queued, for the server to run while the caller goes on."""
        with self._lock:
            self.waits += 1
            edge = self._load_added - _BATCH_LOAD
            last = max((x.number for x in self.calls if x.load_before < edge), default=-1)
            if self._sender is None:
                self._has_calls.set()
                self._is_full.set()
                self._progress.wait(_LINGER_SECONDS)  # so that the thread takes the turn
        self._wait_for(last, self._timeout)

    def _wait_for(
        self, last: int, timeout: float | None, read: str | None = None
    ) -> NDArray | None:
        try:
            return self._send_through(last, timeout, read)
        except Unavailable:
            self._last_in_doubt = self._last_number()
            raise

    def _start(self) -> None:
        self._lease.use()
        self._thread = threading.Thread(target=self._keep_sending, name="opyard-queue", daemon=True)
        self._thread.start()

    def _keep_sending(self) -> None:
        while self._send() and not self._is_closed:
            if not self._has_calls.wait(_IDLE_SECONDS):
                continue
            self._is_full.wait(_LINGER_SECONDS)
            self._is_full.clear()
            self._has_calls.clear()
            # The next call tries again, and the next wait reports what is wrong.
            with contextlib.suppress(Timeout, Unavailable):
                while self._sender is None and (first := self.calls[:1]):
                    self._send_through(first[0].number, None)
                if self.calls:
                    self._has_calls.set()

    def _send_through(
        self, last: int, timeout: float | None, read: str | None = None
    ) -> NDArray | None:
        """Until the call numbered `last` has left the queue, whoever sends it."""
        me, data = threading.current_thread(), None
        if self._sender is me:  # a finaliser or a signal's handler has interrupted its own thread
            return None
        while True:
            try:
                with self._lock:
                    while (is_queued := self._holds(last)) and self._sender:
                        if not self._progress.wait(timeout):
                            raise Timeout(f"Earlier calls did not finish within {timeout:g} s.")
                    if not is_queued:
                        return data
                    self._sender = me
                data = self._send_batch(last, timeout, read)
            finally:
                with self._lock:
                    if self._sender is me:
                        self._sender = None
                        self._progress.notify_all()

    def _holds(self, number: int) -> bool:
        return bool(self.calls) and self.calls[0].number <= number

    def _send_batch(self, last: int, timeout: float | None, read: str | None) -> NDArray | None:
        edge = self.calls[0].load_before + _BATCH_LOAD
        batch = [each for each in self.calls[: self._most_calls] if each.load_before < edge]
        body = {"lease": self._lease.id, "request_id": batch[0].number, **_encoded(batch)}
        if read and batch[-1].number >= last:
            body["read"] = read
        try:
            if (send := self._send()) is None:
                raise Unavailable("This client is closed.")
            reply = send(body, timeout)
        except Error as error:
            if isinstance(error, Unavailable) or (type(error) is Timeout and not error.request_id):
                raise  # they may have run, or may yet
            if error.status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE and len(batch) > 1:
                self._most_calls = 1  # which tells a limit on requests from a lack of memory
            else:
                self._fail(error)
            return None
        self._remove(reply["done"])
        self._most_calls = min(2 * self._most_calls, _BATCH_LOAD)
        data: NDArray | None = reply["read"]["data"] if "read" in reply else None
        return data

    def _fail(self, error: Error) -> None:
        """The first call has failed. Each thread that loses a call must hear of it."""
        with self._lock:
            # After a restart that has been reported, only a use of these arrays should raise.
            cancelled = [each for each in self.calls if each.number <= self._last_in_doubt]
            if not (cancelled and isinstance(error, ArrayLost)):
                cancelled = self.calls
                failure = _reported_late(error, cancelled[0].line, len(cancelled) - 1)
                for thread in (None, *{each.thread for each in cancelled}):
                    self.failures.setdefault(thread, failure)
            for call in cancelled:
                self._lease.collected.extend(call.free)
                for result in filter(None, (each() for each in call.results)):
                    result.cancel()
            self._remove(len(cancelled))

    def _remove(self, count: int) -> None:
        with self._lock:
            del self.calls[:count]
            self._load_done = self.calls[0].load_before if self.calls else self._load_added

    def _raise_failure(self) -> None:
        own, anyones = (self.failures.pop(key, None) for key in (threading.current_thread(), None))
        for thread in [each for each in self.failures if each and not each.is_alive()]:
            del self.failures[thread]
        if own and anyones and own is not anyones:
            self.failures[None] = anyones
        if failure := own or anyones:
            raise copy.copy(failure)


def _encoded(batch: Sequence[_Call]) -> dict[str, Any]:
    forms = {id(each.form): each.form for each in batch}
    places = dict(zip(forms, itertools.count()))
    calls = [
        {"form": places[id(each.form)], "args": each.args, "ids": each.ids, "free": each.free}
        for each in batch
    ]
    return {"forms": list(forms.values()), "calls": calls}


def _reported_late(error: Error, line: str, cancelled: int) -> Error:
    """It has no context, by which the call that raises it would take it for its own."""
    later = f"Neither it nor the {cancelled:,} after it" if cancelled else "It never"
    detail = f"{error.detail} That line's call was queued. {later} ran."
    failure = within(line, type(error)(detail, status=error.status))
    failure.request_id = error.request_id
    return failure
