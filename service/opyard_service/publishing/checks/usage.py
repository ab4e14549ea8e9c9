"""What one version of a kernel has done since the server started."""

from collections.abc import Iterable
from dataclasses import dataclass, field

MOST_NAMED = 64
"""Of its users of each kind."""


@dataclass(slots=True)
class Usage:
    calls: int = 0
    saved_seconds: float = 0.0
    checks: int = 0
    mismatches: int = 0
    ops: set[str] = field(default_factory=set)
    """The registered ops and models that callers reached it through."""
    tokens: set[str] = field(default_factory=set)

    def note_users(self, ops: Iterable[str], token: str) -> None:
        if len(self.ops) < MOST_NAMED:
            self.ops.update(ops)
        if len(self.tokens) < MOST_NAMED:
            self.tokens.add(token)

    def add(self, other: "Usage") -> None:
        """A worker's."""
        self.calls += other.calls
        self.saved_seconds += other.saved_seconds
        self.checks += other.checks
        self.mismatches += other.mismatches
