"""The environment of the processes that build and run kernels."""

import os

SPIN_COUNT = "3000"
"""For GOMP_SPINCOUNT. By default idle workers spin for milliseconds, on cores a reply needs."""

_SECRET = ("OPYARD_", "PGPASSWORD")


def without_secrets() -> dict[str, str]:
    """The server's own, less its settings, which hold its admin token and its store's password."""
    return {name: value for name, value in os.environ.items() if not name.startswith(_SECRET)}
