"""How long to wait before a refused request is sent again."""

import random
import time
from http import HTTPStatus

from opyard._core.errors import Error

RETRY_SECONDS = 10.0
REFUSALS = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)

_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0
# A program that seeds `random`, or that forks, would make all its clients come back together.
_JITTER = random.SystemRandom()


class Backoff:
    """For one request, from its first refusal on. No pause ends after `seconds` or `deadline`."""

    def __init__(self, seconds: float, deadline: float | None) -> None:
        self._end = time.monotonic() + seconds
        if deadline is not None:
            self._end = min(self._end, deadline)
        self._pause = _FIRST_PAUSE

    def after(self, error: Error) -> float | None:
        """The seconds to wait. None, if the error is final."""
        if error.retry_after is None or "array" in error.context:  # lost with a cluster's worker
            return None
        least, room = max(error.retry_after, self._pause), self._end - time.monotonic()
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        # Half of what is left stays for the attempt itself.
        most = min(2 * least, (least + room) / 2)
        return _JITTER.uniform(least, most) if least < room else None
