"""The step that every request takes, by any transport: limits, auth, errors, logs and metrics."""

import abc
import time
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

from opyard._core.errors import Unavailable
from opyard_service.api.access import Access
from opyard_service.api.routing import Context, Found
from opyard_service.api.transports.access_log import AccessLog, Entry
from opyard_service.api.transports.connections import Connection, Connections
from opyard_service.publishing.catalog import Catalog
from opyard_service.publishing.principals import Principal

Sent = TypeVar("Sent")
"""A reply, in the form in which its transport sends it."""


class Exchange(abc.ABC, Generic[Sent]):
    """A request and its reply, as a transport presents them. Any method but `refuse` may raise."""

    connection: Connection
    is_urgent = False
    """It is answered even by a server that is full or stopping."""
    status = 200
    """For the log. A failure sets it, and `answer` and `refuse` may change it."""

    @property
    def id(self) -> str:
        """By which its caller finds it in the log."""
        return self.connection.request_id

    @abc.abstractmethod
    def authenticate(self, access: Access) -> Principal: ...

    @abc.abstractmethod
    def find_route(self) -> Found | None:
        """None is for what the transport answers by itself, which needs no scope."""

    @abc.abstractmethod
    def answer(self, context: Context) -> Sent:
        """Read the body, run the route, and encode what it gives."""

    @abc.abstractmethod
    def refuse(self, problem: Mapping[str, Any]) -> Sent: ...


class Dispatcher:
    """Any thread may call it, and the request then runs on that thread."""

    def __init__(self, catalog: Catalog, access: Access) -> None:
        self.catalog, self.engine, self.access = catalog, catalog.engine, access
        self.connections = Connections(self.engine.bounds)
        self.access_log = AccessLog(self.engine.registry)
        self.is_starting = True
        """It takes calls meanwhile, but is not ready."""

    def dispatch(self, exchange: Exchange[Sent]) -> Sent:
        """The reply, or the refusal. A request that succeeds is logged only at `debug`."""
        connection, started, caller, found = exchange.connection, time.monotonic(), None, None
        try:
            if not exchange.is_urgent:
                self.connections.require_room_for(connection)
            caller = exchange.authenticate(self.access)
            if found := exchange.find_route():
                caller.require(found[0].scopes)  # before any memory is spent on the body
            context = Context(self.engine, self.catalog, caller, connection.has_left, self.access)
            sent = exchange.answer(context)
        except Exception as error:
            entry = Entry(exchange.id, connection, started, caller, *(found or ()))
            return self._refuse(exchange, entry, error)
        if self.access_log.logs_every_request:
            entry = Entry(exchange.id, connection, started, caller, *(found or ()))
            entry.status = exchange.status
            self.access_log.record(entry)
        return sent

    def refuse(self, exchange: Exchange[Sent], error: Exception) -> Sent:
        """For a request that could not be read far enough to be dispatched."""
        return self._refuse(exchange, Entry(exchange.id, exchange.connection), error)

    def require_ready(self, connection: Connection) -> None:
        """For a readiness probe, which a full server passes."""
        if self.is_starting:
            raise Unavailable("The server is still loading and warming its models.")
        if self.connections.is_draining:
            self.connections.require_room_for(connection)
        self.access.require_fresh()

    def _refuse(self, exchange: Exchange[Sent], entry: Entry, error: Exception) -> Sent:
        problem = entry.fail(error)
        exchange.status = entry.status
        sent = exchange.refuse(problem)
        entry.status = exchange.status
        self.access_log.record(entry)
        return sent
