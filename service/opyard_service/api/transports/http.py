"""HTTP: a FastAPI app over the tables of routes, our own and KServe's."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Mapping

from fastapi_offline import FastAPIOffline
from prometheus_client import generate_latest
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from opyard._core.errors import Error, InvalidCall, Malformed, NotFound
from opyard._core.wire.frames import UPGRADE
from opyard_service.api import metrics, openapi
from opyard_service.api.access import OPEN_PATHS, Access
from opyard_service.api.kserve import app as kserve
from opyard_service.api.kserve.bodies import KSERVE
from opyard_service.api.routing import Context, Route, Routes
from opyard_service.api.transports import bodies
from opyard_service.api.transports.access_log import AccessLog, Entry
from opyard_service.api.transports.connections import Connections
from opyard_service.api.transports.exchange import watched
from opyard_service.api.transports.http_connection import advice_for
from opyard_service.api.transports.metrics import TransportCounts
from opyard_service.api.transports.threads import Threads
from opyard_service.api.web import files as page
from opyard_service.devices.memory.pool import Reservation
from opyard_service.publishing.catalog import Catalog
from opyard_service.runtime.engine import Engine

_QUERY_THREADS = 64  # so that queries are answered while the queues are full
_METRICS = "/metrics"
_LEASES = "/v1/leases/"  # a client that could not renew its lease would lose its arrays
_READINESS = ("/readyz", "/v2/health/ready")


def create_app(
    catalog: Catalog,
    routes: Routes,
    access: Access,
    connections: Connections,
    access_log: AccessLog,
) -> ASGIApp:
    app = FastAPIOffline(
        title="opyard",
        redoc_url=None,
        redirect_slashes=False,
        # Swagger UI's default validator is an outside site.
        swagger_ui_parameters={"validatorUrl": None},
    )
    routes = Routes([*routes, *kserve.ROUTES])
    describe = functools.cache(functools.partial(openapi.document, routes))
    app.openapi = lambda: describe(needs_token=access.needs_token)  # type: ignore[method-assign]
    app.add_middleware(_Guard, access=access, connections=connections)
    app.add_exception_handler(HTTPException, _no_such_route)
    engine = catalog.engine
    # Each device has a queue and so may a cluster. Plans and verifications have one each.
    contexts = engine.bounds.queued_calls * (len(list(engine.hardware)) + 1)
    contexts += engine.bounds.compiling_calls * 2
    threads = Threads(contexts + _QUERY_THREADS)
    for path, reason in kserve.NOT_OFFERED.items():
        app.add_route(path, functools.partial(_not_offered, reason), ["GET", "POST"])
    for route in routes:
        app.add_route(route.path, _endpoint(route, catalog, access, threads), [route.method])
    for path in OPEN_PATHS:
        app.add_route(path, _health)
    for path in page.PATHS:
        app.add_route(path, page.serve)
    transports = TransportCounts(connections, access_log)
    app.add_route(_METRICS, functools.partial(_metrics, engine, transports, threads))
    app.add_route("/v1/stream", _not_upgraded)
    return watched(app, access_log)


def _endpoint(
    route: Route, catalog: Catalog, access: Access, threads: Threads
) -> Callable[[Request], Awaitable[Response]]:
    engine, dialect = catalog.engine, _dialect(route.path)

    async def answer(request: Request, room: bodies.Room) -> Response:
        entry = request.scope["entry"]
        entry.route, entry.parameters, caller = route, request.path_params, entry.caller
        caller.require(route.scopes)  # before any memory is spent on the body
        headers = {}
        if route.follows_registry:
            media_type = bodies.reply_format(request.headers)
            generation = engine.registry.snapshot.generation
            version = f"{engine.residents.boot_id}-{generation}-{bodies.FORMATS.index(media_type)}"
            headers = {"Vary": "Accept", "ETag": f'"{version}"'}
            if headers["ETag"] in request.headers.get("if-none-match", ""):
                return Response(status_code=304, headers=headers)
        if route.has_body:
            reader = dialect.reader(request.headers, room)
            async for chunk in request.stream():
                if reader.may_block(chunk):
                    await threads.run(functools.partial(reader.feed, chunk))
                else:
                    reader.feed(chunk)
            parse = reader.finish
        else:
            # A form sends a field that was left blank.
            parse = {key: text for key, text in request.query_params.items() if text}.copy
        # uvicorn does not cancel a handler whose client leaves, but it does send this message.
        disconnected = asyncio.ensure_future(_disconnect(request))

        def work() -> Response:
            context = Context(engine, catalog, caller, disconnected.done, access)
            reply = route.answer(context, parse(), request.path_params)
            return dialect.respond(reply, request.headers, headers)

        try:
            response = await threads.run(work)
        finally:
            disconnected.cancel()
        if isinstance(response, bodies.Chunked):
            response.body_iterator = threads.each(response.chunks)
        return response

    async def endpoint(request: Request) -> Response:
        try:
            with Reservation(engine.host_pool) as room:
                return await answer(request, room)
        except ClientDisconnect:
            return _refusal(request.scope, Malformed("The body is truncated."))
        except Exception as error:
            return _refusal(request.scope, error)

    return endpoint


def _dialect(path: str) -> bodies.Dialect:
    return KSERVE if kserve.serves(path) else bodies.NATIVE


def _refusal(scope: Scope, cause: Exception, headers: Mapping[str, str] | None = None) -> Response:
    entry: Entry = scope["entry"]
    problem = entry.fail(cause)
    return _dialect(scope["path"]).refuse(problem, {**advice_for(entry.status), **(headers or {})})


async def _disconnect(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


async def _health(request: Request) -> Response:
    return JSONResponse(OPEN_PATHS[request.scope["path"]])


async def _metrics(
    engine: Engine, transports: TransportCounts, threads: Threads, request: Request
) -> Response:
    """Every token has the scope `read`, so the guard's check is all that this needs."""
    text = await threads.run(lambda: metrics.exposition(engine) + generate_latest(transports))
    return Response(text, media_type=metrics.MEDIA_TYPE)


async def _not_offered(reason: str, request: Request) -> Response:
    return _refusal(request.scope, NotFound(reason))


async def _not_upgraded(request: Request) -> Response:
    detail = (
        f"The stream needs `Connection: Upgrade` and `Upgrade: {UPGRADE}`, "
        "as the first request of a fresh connection."
    )
    if request.scope["scheme"] == "https":
        detail = "The stream does not run over TLS. Every route takes frames over HTTP."
    return _refusal(request.scope, InvalidCall(detail, status=400))


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    detail = f"There is no route {request.method} {request.scope['path'][:200]}. /docs lists them."
    if error.status_code == NotFound.status:
        return _refusal(request.scope, NotFound(detail))
    # Starlette's own Allow header has the methods of only the first route with this path.
    routes = [each for each in request.app.routes if each.matches(request.scope)[0] != Match.NONE]
    methods = sorted({method for each in routes for method in getattr(each, "methods", ())})
    return _refusal(
        request.scope, InvalidCall(detail, status=error.status_code), {"Allow": ", ".join(methods)}
    )


class _Guard:
    """Lets a request in, if there is room for its connection and its caller may call."""

    def __init__(self, app: ASGIApp, access: Access, connections: Connections) -> None:
        self._app = app
        self._access = access
        self._connections = connections

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, connection, connections = (
            scope["path"],
            scope["state"]["connection"],
            self._connections,
        )
        has_room = connections.has_room_for(connection)
        if not has_room:
            send = functools.partial(_send_and_close, send)
        try:
            is_exempt = path in OPEN_PATHS or path == _METRICS or path.startswith(_LEASES)
            if not (has_room or is_exempt) or (connections.is_draining and path in _READINESS):
                connections.require_room_for(connection)
            if path in _READINESS:
                self._access.require_fresh()
            if path not in OPEN_PATHS and path not in page.PATHS:
                scope["entry"].caller = self._access.check(
                    Headers(scope=scope), connection.socket_inode
                )
        except Error as error:
            answer: ASGIApp = _refusal(scope, error)
        else:
            answer = self._call
        await answer(scope, receive, send)

    async def _call(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection = scope["state"]["connection"]
        connection.open_calls += 1
        try:
            await self._app(scope, receive, send)
        finally:
            connection.open_calls -= 1


async def _send_and_close(send: Send, message: Message) -> None:
    if message["type"] == "http.response.start":
        message = {**message, "headers": [*message["headers"], (b"connection", b"close")]}
    await send(message)
