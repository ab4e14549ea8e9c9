"""How much load a server takes. Each field is a flag of `opyard serve`, listed at /v1/server."""

from dataclasses import dataclass

from opyard._core.limits import limit


@dataclass(frozen=True, kw_only=True)
class Bounds:
    connections: int = limit(1024, "Open at once, HTTP's and streams.")
    stall_seconds: float = limit(30.0, "How long a peer may stall in the middle of a message.")
    idle_seconds: float = limit(600.0, "How long a connection may stay unused.")
    drain_seconds: float = limit(25.0, "How long running calls get to finish, after SIGTERM.")
    stale_seconds: float = limit(
        300.0, "How long stored tokens are honoured while the store cannot be read.", min=1
    )
    queued_calls: int = limit(256, "That wait for one device.")
    running_calls: int = limit(64, "That share the CPU at one time.", min=1, max=1024)
    compiles: int = limit(16, "That run at once for one device, and no more than --threads.")
    compiling_calls: int = limit(256, "That wait for a new plan, and for its kernels to compile.")
    cached_steps: int = limit(20_000, "Of the plans that are kept.")
    cached_nodes: int = limit(200_000, "Of the uploaded graphs that are kept.")
    loaded_kernels: int = limit(4096, "Generated kernels that stay loaded, on one device.")
    disk_cache_bytes: int = limit(2**30, "Of compiled kernels in the data folder.")
    resident_arrays: int = limit(1_000_000, "Of all tokens together.")
    token_resident_bytes: int = limit(2**40, "Of one token's arrays, on all devices together.")
    remembered_answers: int = limit(2048, "For requests with an effect, which may be sent again.")
