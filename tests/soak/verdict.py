"""From what a soak recorded to what is wrong with it."""

import json
from typing import NamedTuple

MEMORY_NOISE = 1.05
"""For the allocator's fragments, and for what is registered and kept meanwhile."""


class Window(NamedTuple):
    """A fault, and the errors that it accounts for while it lasts."""

    start: float
    end: float
    errors: tuple[str, ...]
    roles: tuple[str, ...] | None = None

    def explains(self, step):
        overlaps = step.start <= self.end and self.start <= step.end
        return overlaps and step.outcome in self.errors and step.role in (self.roles or [step.role])


class Holdings(NamedTuple):
    """Of the server and its children, with no client."""

    memory: int
    threads: int
    descriptors: int
    processes: int
    arrays: int
    """Those that belong to a lease."""


def unexplained(steps, windows):
    failed = (step for step in steps if step.outcome != "right")
    return [step for step in failed if not any(window.explains(step) for window in windows)]


def idle_roles(roles, steps, since):
    """A role that never got an answer has proved nothing."""
    return sorted(set(roles) - {s.role for s in steps if s.outcome == "right" and s.start >= since})


def growth(before, after):
    allowed = before._replace(memory=int(before.memory * MEMORY_NOISE), arrays=0)
    return [
        f"{name} went from {was:,} to {now:,}"
        for name, was, now, most in zip(Holdings._fields, before, after, allowed, strict=True)
        if now > most
    ]


def faults_in_log(text):
    def is_fault(line):
        try:
            return json.loads(line)["level"] in ("error", "critical")
        except ValueError:
            return True

    return list(filter(is_fault, text.splitlines()))
