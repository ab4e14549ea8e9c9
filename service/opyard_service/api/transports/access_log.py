"""What is logged and counted of each request.

A line holds only words of the server's own. An error's detail is left out, since it may quote the
caller's values, and so are paths, which may hold a lease's id.
"""

import collections
import logging
import re
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from opyard._core.errors import Error, LimitExceeded, to_problem
from opyard_service.api.routing import Route
from opyard_service.api.transports.connections import Connection, TransportName
from opyard_service.publishing.principals import Principal
from opyard_service.registry.registry import Registry

_ID = re.compile(r"[A-Za-z0-9_.:-]{1,64}")

_log = logging.getLogger("opyard")


def offered_id(headers: Mapping[str, str]) -> str | None:
    """The id that a caller or a proxy gave, if it is fit for a header and a log."""
    offered = headers.get("x-request-id", "")
    return offered if _ID.fullmatch(offered) else None


@dataclass(slots=True)
class Entry:
    """What is known of a request so far."""

    id: str
    connection: Connection
    started: float | None = None
    caller: Principal | None = None
    route: Route | None = None
    parameters: Mapping[str, str] = field(default_factory=dict)
    status: int = 200
    code: str | None = None
    fault: Exception | None = None

    def fail(self, error: Exception) -> dict[str, Any]:
        """The problem to tell the caller. Anything but an `Error` is our own fault."""
        if isinstance(error, Error):
            # These hold the call's tensors, often in a cycle, and an idle server collects none.
            error.__cause__ = error.__context__ = error.__traceback__ = None
        elif isinstance(error, MemoryError):
            error = LimitExceeded(f"The server ran out of memory. {error}")
        else:
            self.fault = error
            error = Error(f"The server failed with {type(error).__name__}. Its log says where.")
        self.status, self.code = error.status, error.code
        return {**to_problem(error), "request_id": self.id}


class AccessLog:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self.logs_every_request = _log.isEnabledFor(logging.DEBUG)
        self._counting = threading.Lock()
        self._errors = collections.Counter[tuple[TransportName, int]]()

    def errors(self) -> dict[tuple[TransportName, int], int]:
        """How many requests failed, by transport and status."""
        with self._counting:
            return dict(self._errors)

    def record(self, entry: Entry) -> None:
        fault, entry.fault = entry.fault, None
        if entry.code:
            with self._counting:
                self._errors[entry.connection.transport_name, entry.status] += 1
        level = logging.ERROR if fault else logging.INFO if entry.code else logging.DEBUG
        if _log.isEnabledFor(level):
            message = "A request failed." if entry.code else "A request was answered."
            _log.log(level, message, exc_info=fault, extra={"fields": self._fields(entry)})

    def _fields(self, entry: Entry) -> dict[str, object]:
        op = entry.parameters.get("op") or entry.parameters.get("model")
        fields = {
            "request_id": entry.id,
            "door": entry.connection.transport_name,
            "peer": entry.connection.address,
            "caller": (entry.caller and entry.caller.name) or None,
            "route": entry.route and f"{entry.route.method} {entry.route.path}",
            "op": op if op in self._registry.snapshot.ops else None,
            "status": entry.status,
            "code": entry.code,
            "seconds": entry.started and round(time.monotonic() - entry.started, 6),
        }
        return {name: value for name, value in fields.items() if value is not None}
