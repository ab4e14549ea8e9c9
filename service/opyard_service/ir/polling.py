"""How long walks over a graph learn that nobody wants their result any more."""

from collections.abc import Callable
from typing import TypeAlias

Poll: TypeAlias = Callable[[], None]
"""Raises to stop the work. It then raises each time, so a pass that catches the error only puts
off the end, and whoever began the work polls once more before using its result."""


def go_on() -> None:
    """The `Poll` of work that is never stopped."""
