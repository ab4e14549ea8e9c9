"""Whether a compiler that worked at the start still does."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable

from opyard._core.errors import KernelFailed

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 30.0

_log = logging.getLogger("opyard")


class CompilerFailed(KernelFailed):
    """Generated code could not be built. A plan that needs no compiler can still serve."""


class CompilerHealth:
    """While the compiler fails, a thread repeats the last failed build until any build succeeds."""

    def __init__(self) -> None:
        self.failure: str | None = None
        self.hang: str | None = None
        """The failure, if the compiler does not even answer. No call should wait for it then."""
        self.on_recovery: Callable[[], None] = lambda: None
        self._rebuild: Callable[[], object] = lambda: None
        self._is_retrying = False
        self._lock = threading.Lock()

    def note_failure(self, reason: str, rebuild: Callable[[], object], *, is_hung: bool) -> None:
        with self._lock:
            if self.failure is None:
                _log.warning("NumPy will serve what is not compiled yet. %s", reason)
            self.failure, self.hang, self._rebuild = reason, reason if is_hung else None, rebuild
            if not self._is_retrying:
                self._is_retrying = True
                threading.Thread(target=self._retry, name="opyard-recompile", daemon=True).start()

    def note_success(self) -> None:
        with self._lock:
            had_failed, self.failure, self.hang = self.failure is not None, None, None
        if had_failed:
            self.on_recovery()
            _log.warning("The C compiler works again.")

    def _retry(self) -> None:
        pause = _FIRST_PAUSE_SECONDS
        while True:
            time.sleep(pause)
            with self._lock:
                if self.failure is None:
                    self._is_retrying = False
                    return
            with contextlib.suppress(CompilerFailed):
                self._rebuild()
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
