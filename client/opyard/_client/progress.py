"""A bar on stderr for a long transfer, if someone is there to see it."""

import contextlib
import math
import os
import socket
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from rich.progress import Progress

B = TypeVar("B", bytes, memoryview)

LONG_BYTES = 2**20
"""Nothing shorter is measured."""
_QUIET_SECONDS = 0.5
_REDRAW_SECONDS = 0.1

_DRAWING = threading.Lock()
"""Of several transfers at once, one has the line. Nobody waits for it."""
_WHOLE: ContextVar["Meter | None"] = ContextVar("transfer", default=None)


def is_watched() -> bool:
    try:
        return sys.stderr.isatty() and not os.environ.get("OPYARD_NO_PROGRESS")
    except (AttributeError, ValueError):  # there is none, or it is closed
        return False


class Meter:
    """Draws nothing until the transfer has proved slow, and leaves nothing behind."""

    def __init__(self, label: str, total: int, *, is_shown: bool) -> None:
        self.done = 0
        self._label, self._total = label, total
        self._due = time.monotonic() + _QUIET_SECONDS if is_shown else math.inf
        self._bar: Progress | None = None
        self._drawn = contextlib.ExitStack()

    def reach(self, done: int) -> None:
        self.done = done
        if time.monotonic() < self._due:
            return
        if self._bar is None and _DRAWING.acquire(blocking=False):
            self._drawn.callback(_DRAWING.release)
            self._bar = self._drawn.enter_context(_bar())
            self._bar.add_task(self._label, total=self._total, completed=done)
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=done, refresh=True)
        self._due = time.monotonic() + _REDRAW_SECONDS

    def counting(self, pieces: Iterable[B]) -> Iterator[B]:
        for piece in pieces:
            yield piece
            self.reach(self.done + len(piece))
        if self.done >= self._total:
            self.close()  # what follows is the wait for a reply

    def close(self) -> None:
        self._due = math.inf
        self._drawn.close()


def measured(label: str, total: int) -> contextlib.AbstractContextManager[Meter]:
    """For one message. Its bytes count towards the `whole` that it is a part of, if any."""
    if outer := _WHOLE.get():
        return contextlib.nullcontext(outer)
    return contextlib.closing(Meter(label, total, is_shown=total >= LONG_BYTES and is_watched()))


@contextlib.contextmanager
def whole(label: str, total: int, *, is_shown: bool = True) -> Iterator[Meter]:
    """For a transfer that takes many messages."""
    meter = Meter(label, total, is_shown=is_shown and is_watched())
    token = _WHOLE.set(meter)
    try:
        yield meter
    finally:
        _WHOLE.reset(token)
        meter.close()


class MeteredSocket:
    """A channel calls `recv_into` only for what is left of a large tensor, so small calls pay
    nothing for this."""

    def __init__(self, under: socket.socket) -> None:
        self._under, self.recv, self.send = under, under.recv, under.send
        self.settimeout = under.settimeout
        self._meter: Meter | None = None
        self._measuring = contextlib.ExitStack()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._under, name)

    def recv_into(self, buffer: memoryview) -> int:
        if self._meter is None and len(buffer) >= LONG_BYTES and is_watched():
            self._meter = self._measuring.enter_context(measured("receiving", len(buffer)))
        count = self._under.recv_into(buffer)
        if self._meter is not None:
            self._meter.reach(self._meter.done + count)
            if count == len(buffer):
                self._meter = None
                self._measuring.close()
        return count

    def close(self) -> None:
        self._under.close()
        self._measuring.close()


def _bar() -> "Progress":
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    return progress.Progress(
        progress.TextColumn("opyard: {task.description}"),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
        disable=not console.is_interactive,
    )
