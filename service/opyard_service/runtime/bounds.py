"""How much load a server takes. Each field is a flag of `opyard serve`, listed at /v1/server."""

from dataclasses import dataclass

from opyard._limits import limit


@dataclass(frozen=True, kw_only=True)
class Bounds:
    connections: int = limit(1024, "Open at once, HTTP's and streams.")
    stall_seconds: float = limit(30.0, "How long a peer may stall in the middle of a message.")
    idle_seconds: float = limit(600.0, "How long a connection may stay unused.")
    drain_seconds: float = limit(25.0, "How long running calls get to finish, after SIGTERM.")
    queued_calls: int = limit(256, "That wait for one device.")
