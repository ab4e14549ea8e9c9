"""Replacing a server whose GPU is lost. Only a new process can use CUDA again after that."""

import ctypes
import logging
import mmap
import os
import signal
import sys
from collections.abc import Callable
from typing import NamedTuple

from opyard_service.native.deadlines import Deadlines

REPLACE_ME = os.EX_TEMPFAIL
STOPS = (signal.SIGINT, signal.SIGTERM)

_PR_SET_PDEATHSIG = 1
_LOOK_SECONDS = 0.5
_GRACE_SECONDS = 3  # past a kernel's deadline, for the server to fail its call and to end itself


class Supervision(NamedTuple):
    """What the serving process has of its supervisor."""

    tell_ready: Callable[[], None]
    """One that dies before it has called this is not replaced."""
    deadlines: Deadlines
    hung_kernels: list[str]
    """The labels of those that were overdue when the last process ended."""


def supervise() -> Supervision:
    """Fork, and return in the child alone. The parent keeps the listening socket open, so calls
    wait through a restart. Call this before there is any thread, and before CUDA starts."""
    hung: list[str] = []
    was_ready, supervisor = mmap.mmap(-1, 1), os.getpid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it was ignored, no exit would be reported
    while True:
        was_ready[0], deadlines = 0, Deadlines()
        sys.stdout.flush()
        # Held until they are waited for, so that none falls between two children.
        signal.pthread_sigmask(signal.SIG_BLOCK, {*STOPS, signal.SIGCHLD})
        if not (child := os.fork()):
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            if os.getppid() != supervisor:
                os._exit(1)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {*STOPS, signal.SIGCHLD})
            return Supervision(lambda: was_ready.write_byte(1), deadlines, hung)
        status, was_stopped = _wait(child, deadlines)
        if was_stopped:
            sys.exit(0)
        if status != REPLACE_ME and not (status < 0 and was_ready[0]):
            sys.exit(status if status >= 0 else 128 - status)
        why = f"died of {signal.Signals(-status).name}" if status < 0 else "lost its GPU"
        if hung := deadlines.overdue():
            why = f"was held by the kernel {hung[0]}"
        logging.getLogger("opyard").warning("The serving process %s. Starting another.", why)


def _wait(child: int, deadlines: Deadlines) -> tuple[int, bool]:
    """The child's exit code, and whether a stop was passed on to it."""
    was_stopped = False
    while True:
        received = signal.sigtimedwait({*STOPS, signal.SIGCHLD}, _LOOK_SECONDS)
        if received and received.si_signo in STOPS:
            was_stopped = True
            os.kill(child, signal.SIGTERM)
        if deadlines.overdue(_GRACE_SECONDS):
            os.kill(child, signal.SIGKILL)
        ended, status = os.waitpid(child, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status), was_stopped
