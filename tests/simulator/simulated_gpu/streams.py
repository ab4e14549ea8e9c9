"""Streams, events and capture. Work waits in a dependency graph until somebody needs it."""

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from .state import Code, Failure, Process, look_up, report, require, thread

LEGACY, PER_THREAD = 1, 2
GLOBAL_MODE, THREAD_LOCAL_MODE, RELAXED_MODE = range(3)

Action = Callable[[], None]


@dataclass(eq=False)
class Work:
    action: Action | None
    after: list["Work"]
    done: bool = False
    polled: bool = False
    hangs: bool = False


@dataclass(eq=False)
class Capture:
    origin: "Stream"
    mode: int
    owner: int = field(default_factory=threading.get_ident)
    recorded: list[Work] = field(default_factory=list)
    # The last recorded work of each stream that takes part.
    tails: dict["Stream", list[Work]] = field(default_factory=dict)
    invalid: bool = False

    def refuse(self, code: int, cause: str) -> None:
        self.invalid = True
        raise Failure(code, f"{cause} invalidates a capture")


@dataclass
class Graph:
    device: int
    actions: list[Action]


@dataclass
class Event:
    device: int
    timed: bool
    work: Work | None = None
    capture: Capture | None = None
    time: float = 0.0


@dataclass(eq=False)
class Stream:
    device: int
    blocking: bool = True
    handle: int = 0  # 0 for the legacy stream.
    tail: Work = field(default_factory=lambda: Work(None, [], done=True))
    capture: Capture | None = None

    def submit(self, action: Action | None, after: Iterable[Work] = ()) -> Work:
        """Queue an action, or record it if the stream is capturing."""
        if capture := self.capture:
            require(not capture.invalid, Code.CAPTURE_INVALIDATED)
            work = Work(action, [*capture.tails[self], *after])
            capture.tails[self] = [work]
            capture.recorded.append(work)
            return work
        earlier = [self.tail, *after, *self._implicit_waits()]
        self.tail = Work(action, [work for work in earlier if not work.done])
        _busy[self] = None
        return self.tail

    def _implicit_waits(self) -> list[Work]:
        if self.handle:
            return [_legacy(self.device).tail] if self.blocking else []
        for capture in _captures:
            mine = capture.owner == threading.get_ident()
            if capture.origin.device == self.device and (capture.origin.blocking or mine):
                capture.refuse(Code.CAPTURE_IMPLICIT, "using the legacy stream")
        return [other.tail for other in _busy if other.device == self.device and other.blocking]

    def last_work(self) -> Work:
        """Return what a host thread has to wait for to see this stream idle."""
        if self.capture:
            self.capture.refuse(Code.CAPTURE_UNSUPPORTED, "waiting for the stream")
        check_unsafe("waiting for a stream")
        return self.tail if self.handle else Work(None, [self.tail, *self._implicit_waits()])

    def wait_for(self, event: Event) -> None:
        if capture := event.capture:
            require(capture in _captures, Code.INVALID_VALUE, "the event's capture has ended")
            if not self.handle:
                capture.refuse(Code.CAPTURE_IMPLICIT, "joining the legacy stream")
            if self.capture not in (None, capture):
                capture.refuse(Code.CAPTURE_MERGE, "joining another capture")
            self.capture = capture
            capture.tails.setdefault(self, [])
        elif self.capture and event.work:
            self.capture.refuse(Code.CAPTURE_ISOLATION, "waiting for an event from outside")
        if event.work:
            self.submit(None, [event.work])

    def begin_capture(self, mode: int) -> None:
        require(self.handle, Code.CAPTURE_UNSUPPORTED, "the legacy stream cannot be captured")
        require(not self.capture, Code.ILLEGAL_STATE, "the stream is capturing already")
        self.capture = Capture(self, mode, tails={self: []})
        _captures.append(self.capture)

    def end_capture(self) -> Graph:
        capture = self.capture
        require(capture, Code.ILLEGAL_STATE, "the stream is not capturing")
        require(capture.origin is self, Code.CAPTURE_UNMATCHED)
        mine = capture.owner == threading.get_ident()
        require(mine or capture.mode == RELAXED_MODE, Code.CAPTURE_WRONG_THREAD)
        _captures.remove(capture)
        for stream in capture.tails:
            stream.capture = None
        require(not capture.invalid, Code.CAPTURE_INVALIDATED)
        joined = _in_order(capture.tails[self])
        unjoined = set(capture.recorded).difference(joined)
        require(not any(work.action for work in unjoined), Code.CAPTURE_UNJOINED)
        return Graph(self.device, [work.action for work in joined if work.action])


_defaults: dict[tuple[int, int], Stream] = {}
_busy: dict[Stream, None] = {}  # An ordered set, which outlives a stream's handle.
_captures: list[Capture] = []


def _legacy(device: int) -> Stream:
    return _defaults.setdefault((device, 0), Stream(device))


def stream_of(handle: int) -> Stream:
    if handle == PER_THREAD:
        key = thread.device, threading.get_ident()
        return _defaults.setdefault(key, Stream(thread.device, handle=PER_THREAD))
    return _legacy(thread.device) if handle <= LEGACY else look_up(handle, Stream)


def local_stream(handle: int) -> Stream:
    """Find a stream to run kernels on, which has to belong to the current device."""
    stream = stream_of(handle)
    cause = f"a stream of device {stream.device} is used on device {thread.device}"
    require(stream.device == thread.device, Code.INVALID_HANDLE, cause)
    return stream


def check_unsafe(what: str) -> None:
    """Refuse a call that a capture forbids, by the rules of `cudaStreamCaptureMode`."""
    for capture in _captures:
        mine = capture.owner == threading.get_ident()
        if capture.mode == GLOBAL_MODE or (mine and capture.mode == THREAD_LOCAL_MODE):
            capture.refuse(Code.CAPTURE_UNSUPPORTED, what)


def check_not_capturing(device: int) -> None:
    for capture in _captures:
        if capture.origin.device == device:
            capture.refuse(Code.CAPTURE_UNSUPPORTED, "waiting for the device")


def _in_order(goals: list[Work]) -> list[Work]:
    """List the unfinished work that `goals` need, each after what it waits for."""
    ordered, seen, stack = [], set(), [(goal, False) for goal in goals]
    while stack:
        work, expanded = stack.pop()
        if expanded:
            ordered.append(work)
        elif not work.done and work not in seen:
            seen.add(work)
            stack += [(work, True), *((earlier, False) for earlier in work.after)]
    return ordered


def finish(*goals: Work) -> None:
    """Run what `goals` need and nothing else. A failure on the way ruins the process."""
    try:
        for work in _in_order(list(goals)):
            if work.hangs:
                threading.Event().wait()
            if work.action:
                work.action()
            work.action, work.after, work.done = None, [], True
    except Failure as failure:
        Process.sticky_error = failure.code
        report(failure)
        raise Failure(failure.code) from failure
    for stream in [stream for stream in _busy if stream.tail.done]:
        del _busy[stream]


def finish_device(device: int | None) -> None:
    """Run all the work of one device, or of every device."""
    finish(*(stream.tail for stream in _busy if device in (stream.device, None)))


def poll(goal: Work) -> None:
    """Say "not ready" once, so that both answers are seen and a polling loop still ends."""
    pending = [work for work in _in_order([goal]) if work.action]
    if pending and (not pending[-1].polled or any(work.hangs for work in pending)):
        pending[-1].polled = True
        raise Failure(Code.NOT_READY)
    finish(goal)
