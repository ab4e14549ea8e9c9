"""Giving each random draw of a function a stream of its own, by counting the draws."""

from typing import Any

from opyard._array.symbol import xp
from opyard._core.spec import Spec

SEED, SEED_SPEC = "seed", Spec((), "uint64")
"""The name and the spec of the argument from which a plan draws fresh numbers."""
COUNTED_STREAMS = 2**62
"""Where the streams of a function's draws lie after its first, far from those that callers give."""


class Streams:
    """In a loop or a branch, and after one that draws, the count is an int64 array. So a draw has
    the stream that it would have had if the loop had been written out."""

    def __init__(self) -> None:
        self.count: Any = 0
        self.changes = 0
        """How often the count has been used."""

    def take(self, given: int | None) -> Any:
        """The stream for a draw, which may name its own."""
        if given:
            return given
        self.changes += 1
        if given == 0:
            self.reach(1)
            return 0
        count, self.count = self.count, self.count + 1
        if type(count) is int:
            return COUNTED_STREAMS + count if count else 0
        return xp.astype(xp.where(count == 0, 0, count + COUNTED_STREAMS), "uint64")

    def reach(self, count: Any) -> None:
        """Count at least so many."""
        are_known = type(count) is int and type(self.count) is int
        self.count = max(self.count, count) if are_known else xp.maximum(self.count, count)
