"""One HTTP request: what its path leads to, and its answer."""

import functools
import urllib.parse
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any, NamedTuple

from starlette.routing import compile_path

from opyard._core.errors import InvalidCall, NotFound, Unauthorized
from opyard._core.wire.frames import UPGRADE
from opyard_service.api.access import NOBODY, OPEN_PATHS, Access
from opyard_service.api.dispatch import Dispatcher, Exchange
from opyard_service.api.formats.documents import JSON, encode_json
from opyard_service.api.kserve import app as kserve
from opyard_service.api.kserve.bodies import KServe
from opyard_service.api.routing import Context, Found, Routes
from opyard_service.api.transports import bodies
from opyard_service.api.transports.bodies import Body, Dialect, Native, Response
from opyard_service.api.transports.connections import Connection
from opyard_service.api.transports.http.app import (
    METRICS,
    answer_by,
    create_app,
    no_such_route,
)
from opyard_service.api.transports.http.heads import Head
from opyard_service.api.web import files as page
from opyard_service.publishing.principals import Principal

_STREAM = "/v1/stream"
_LEASES = "/v1/leases/"  # a client that could not renew its lease would lose its arrays
_READINESS = ("/readyz", "/v2/health/ready")
_ADVICE = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


class Endpoint(NamedTuple):
    """What follows from a request's method and path."""

    found: Found | None
    dialect: Dialect
    is_open: bool
    """It needs no token."""
    is_urgent: bool
    allowed: set[str]
    """The methods that the path has, unless it is the app's."""
    not_offered: str | None


class Endpoints:
    def __init__(self, dispatcher: Dispatcher, routes: Routes) -> None:
        routes = Routes([*routes, *kserve.ROUTES])
        self.dispatcher, self.app = dispatcher, create_app(dispatcher, routes)
        self._native, self._kserve = Native(), KServe()
        self._routes = [(compile_path(route.path)[0], route) for route in routes]
        self._not_offered = [(compile_path(k)[0], v) for k, v in kserve.NOT_OFFERED.items()]
        self.find = functools.lru_cache(maxsize=256)(self._find)

    def _find(self, method: str, path: str) -> Endpoint:
        reason = next((why for pattern, why in self._not_offered if pattern.match(path)), None)
        by_method: dict[str, Found] = {}
        for pattern, route in () if reason else self._routes:
            if match := pattern.match(path):
                by_method.setdefault(route.method, (route, match.groupdict()))
        return Endpoint(
            by_method.get("GET" if method == "HEAD" else method),
            self._kserve if kserve.serves(path) else self._native,
            is_open=path in OPEN_PATHS or path in page.PATHS,
            is_urgent=path in OPEN_PATHS or path == METRICS or path.startswith(_LEASES),
            allowed={"GET"} if path in OPEN_PATHS or path == _STREAM else set(by_method),
            not_offered=reason,
        )


class HttpExchange(Exchange[Response]):
    def __init__(
        self, endpoints: Endpoints, connection: Connection, inode: int, head: Head, body: Body
    ) -> None:
        self.connection, self._inode = connection, inode
        self._endpoints, self._head, self._body = endpoints, head, body
        self._endpoint = endpoints.find(head.method, head.path)
        self.is_urgent = self._endpoint.is_urgent
        self.caller = NOBODY

    @property
    def id(self) -> str:
        """A stream's messages are numbered under the id of its upgrade."""
        own = self.connection.id if self.status == 101 else self.connection.request_id
        return self._head.offered_id or own

    def authenticate(self, access: Access) -> Principal:
        if not self._endpoint.is_open:
            self.caller = access.check(self._head.headers, self._inode)
        return self.caller

    def find_route(self) -> Found | None:
        return self._endpoint.found

    def answer(self, context: Context) -> Response:
        found = self._endpoint.found
        response = self._routed(context, found) if found else self._unrouted()
        self.status = response.status
        return response

    def refuse(self, problem: Mapping[str, Any]) -> Response:
        response = self._endpoint.dialect.refuse(problem)
        self.status = response.status
        response.headers.update(_ADVICE.get(response.status, {}))
        if response.status == HTTPStatus.METHOD_NOT_ALLOWED:
            methods = ", ".join(sorted(self._endpoint.allowed)) or "GET"
            response.headers["Allow"] = methods.replace("GET", "GET, HEAD")
        return response

    def _routed(self, context: Context, found: Found) -> Response:
        (route, parameters), dialect, asked = found, self._endpoint.dialect, self._head.headers
        if route.has_body:
            return dialect.respond(dialect.run(context, found, asked, self._body), asked)
        headers = {"Vary": "Accept"}  # only these replies may be cached
        if route.follows_registry:
            engine, format = context.engine, bodies.FORMATS.index(bodies.reply_format(asked))
            version = f"{engine.residents.boot_id}-{engine.registry.snapshot.generation}-{format}"
            if limit := context.caller.owner.reads:  # a browser keeps one cache for all tokens
                version += f"-{limit.digest}"
            headers["ETag"] = f'"{version}"'
            if headers["ETag"] in asked.get("if-none-match", ""):
                return Response(304, headers, [])
        # This leaves out the fields that a form sends blank.
        query = dict(urllib.parse.parse_qsl(self._head.query))
        response = dialect.respond(route.answer(context, query, parameters), asked)
        response.headers.update(headers)
        return response

    def _unrouted(self) -> Response:
        head, endpoint = self._head, self._endpoint
        if endpoint.not_offered:
            raise NotFound(endpoint.not_offered)
        if head.path == METRICS and self.caller.owner.reads:
            raise Unauthorized(
                "The metrics name every namespace's ops, so this token may not read them.",
                status=403,
            )
        if not endpoint.allowed:
            return answer_by(self._endpoints.app, head)
        if ("GET" if head.method == "HEAD" else head.method) not in endpoint.allowed:
            raise no_such_route(head.method, head.path, has_others=True)
        if head.path == _STREAM:
            return self._upgrade()
        if head.path in _READINESS:
            self._endpoints.dispatcher.require_ready(self.connection)
        return bodies.response(encode_json(OPEN_PATHS[head.path]), JSON)

    def _upgrade(self) -> Response:
        if self._head.headers.get("upgrade", "").lower() != UPGRADE or self._head.length != 0:
            detail = f"The stream needs `Connection: Upgrade`, `Upgrade: {UPGRADE}`, and no body."
            raise InvalidCall(detail, status=400)
        return Response(101, {"Connection": "Upgrade", "Upgrade": UPGRADE}, [])
