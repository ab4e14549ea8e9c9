"""The ids that a client gives to results itself, so that it can name them before they exist."""

import hashlib

CHOSEN_ID = r"^[0-9a-f]{16}-[0-9]{1,20}$"
"""No id that a server makes has this form."""


def id_prefix(lease: str) -> str:
    """Each such id is this and a number. One who has seen an id cannot take the next, since that
    needs the lease."""
    return f"{hashlib.sha256(lease.encode(errors='surrogatepass')).hexdigest()[:16]}-"
