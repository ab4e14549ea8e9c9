"""Replacing a server whose GPU is lost. Only a new process can use CUDA again after that."""

import ctypes
import logging
import mmap
import os
import signal
import sys
from collections.abc import Callable

REPLACE_ME = os.EX_TEMPFAIL
STOPS = (signal.SIGINT, signal.SIGTERM)

_PR_SET_PDEATHSIG = 1


def supervise() -> Callable[[], None]:
    """Fork, and return in the child alone. The parent keeps the listening socket open, so calls
    wait through a restart. Call this before there is any thread, and before CUDA starts.

    The child calls the result once it is ready. One that dies before then is not replaced.
    """
    was_ready, supervisor = mmap.mmap(-1, 1), os.getpid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it was ignored, no exit would be reported
    while True:
        was_ready[0] = 0
        sys.stdout.flush()
        # Held until they are waited for, so that none falls between two children.
        signal.pthread_sigmask(signal.SIG_BLOCK, {*STOPS, signal.SIGCHLD})
        if not (child := os.fork()):
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            if os.getppid() != supervisor:
                os._exit(1)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {*STOPS, signal.SIGCHLD})
            return lambda: was_ready.write_byte(1)
        status, was_stopped = _wait(child)
        if was_stopped:
            sys.exit(0)
        if status != REPLACE_ME and not (status < 0 and was_ready[0]):
            sys.exit(status if status >= 0 else 128 - status)
        why = f"died of {signal.Signals(-status).name}" if status < 0 else "lost its GPU"
        logging.getLogger("opyard").warning("The serving process %s. Starting another.", why)


def _wait(child: int) -> tuple[int, bool]:
    """The child's exit code, and whether a stop was passed on to it."""
    was_stopped = False
    while True:
        if signal.sigwait({*STOPS, signal.SIGCHLD}) in STOPS:
            was_stopped = True
            os.kill(child, signal.SIGTERM)
        ended, status = os.waitpid(child, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status), was_stopped
