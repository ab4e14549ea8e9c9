"""What `opyard doctor` reports. The server's package adds findings of its own."""

from typing import Literal, NamedTuple

MACHINE_CHECKS = ("install", "compiler", "store", "driver")
"""Those that need the server's package, in the order in which it makes them."""

REINSTALL = "Install opyard again with pip, in a fresh virtual environment."


class Finding(NamedTuple):
    check: str
    verdict: Literal["ok", "warning", "failed", "skipped"]
    """With a warning opyard works, but less well than it could."""
    detail: str
    fix: str | None = None
