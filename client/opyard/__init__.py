"""A client for opyard, which runs array programs on another process or machine.

The names below are the public surface. Modules that start with an underscore may change.
"""

from typing import TYPE_CHECKING, Any

from opyard._array.array import Array
from opyard._client.client import Client, connect
from opyard._client.local import local
from opyard._core.errors import (
    AlreadyExists,
    ArrayLost,
    Error,
    InvalidCall,
    KernelFailed,
    LimitExceeded,
    NoKernel,
    NotFound,
    Rejected,
    Timeout,
    Unauthorized,
    Unavailable,
)
from opyard._core.spec import Spec
from opyard._core.version import __version__ as __version__
from opyard._tracing.control import cond, scan, while_loop
from opyard._tracing.gradients import grad, value_and_grad
from opyard._tracing.per_shard import per_shard

if TYPE_CHECKING:
    from opyard._client.async_client import AsyncClient

__all__ = [
    "AlreadyExists",
    "Array",
    "ArrayLost",
    "AsyncClient",
    "Client",
    "Error",
    "InvalidCall",
    "KernelFailed",
    "LimitExceeded",
    "NoKernel",
    "NotFound",
    "Rejected",
    "Spec",
    "Timeout",
    "Unauthorized",
    "Unavailable",
    "cond",
    "connect",
    "grad",
    "local",
    "per_shard",
    "scan",
    "value_and_grad",
    "while_loop",
]


def __getattr__(name: str) -> Any:
    """A program that awaits nothing does not pay for importing asyncio and greenlet."""
    if name != "AsyncClient":
        raise AttributeError(f"module 'opyard' has no attribute {name!r}")
    from opyard._client.async_client import AsyncClient

    return AsyncClient


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
