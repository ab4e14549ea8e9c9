"""The environment of the processes that build and run kernels."""

import os

_SECRET = ("OPYARD_", "PGPASSWORD")


def without_secrets() -> dict[str, str]:
    """The server's own, less its settings, which hold its admin token and its store's password."""
    return {name: value for name, value in os.environ.items() if not name.startswith(_SECRET)}
