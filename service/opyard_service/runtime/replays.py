"""Remembered answers, so that a request that is sent twice has its effect once."""

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from opyard._cache import Cache

MAX_REMEMBERED = 2048


@dataclass
class _Attempt:
    lock: threading.Lock = field(default_factory=threading.Lock)
    answer: Any = None


class Replays:
    def __init__(self) -> None:
        self._attempts: Cache[Hashable, _Attempt] = Cache(MAX_REMEMBERED)

    def once(self, key: Hashable, effect: Callable[[], Any], weigh: Callable[[Any], int]) -> Any:
        """A repeat waits for the first attempt. If that failed, it had no effect to repeat."""
        attempt = self._attempts.setdefault(key, _Attempt())
        with attempt.lock:
            if attempt.answer is None:
                attempt.answer = effect()
                self._attempts.put(key, attempt, weight=weigh(attempt.answer) or 1)
            return attempt.answer
