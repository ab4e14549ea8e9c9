"""The HTTP doors: a FastAPI app over the tables of routes, our own and KServe's."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

from fastapi import FastAPI
from fastapi_offline import FastAPIOffline
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Match
from starlette.types import ASGIApp, Receive, Scope, Send

from opyard._errors import Error, InvalidCall, Malformed, NotFound
from opyard._wire.frames import UPGRADE
from opyard_service.api import bodies, openapi
from opyard_service.api.access import OPEN_PATHS, Access
from opyard_service.api.kserve import door as kserve
from opyard_service.api.kserve.bodies import KSERVE
from opyard_service.api.routing import Context, Route, Routes, as_error
from opyard_service.api.web import files as page
from opyard_service.devices.queue import MAX_WAITERS
from opyard_service.publishing.catalog import Catalog

_THREADS = MAX_WAITERS + 64  # so that queries are answered while the device's queue is full
_ADVICE = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


def create_app(catalog: Catalog, routes: Routes, access: Access) -> FastAPI:
    app = FastAPIOffline(
        title="opyard",
        redoc_url=None,
        redirect_slashes=False,
        # Swagger UI's default validator is an outside site.
        swagger_ui_parameters={"validatorUrl": None},
    )
    routes = Routes([*routes, *kserve.ROUTES])
    describe = functools.partial(openapi.document, routes, needs_token=bool(access.token_digest))
    app.openapi = functools.cache(describe)  # type: ignore[method-assign]
    app.add_middleware(_Guard, access=access)
    app.add_exception_handler(HTTPException, _no_such_route)
    threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="opyard-http")
    for path, reason in kserve.NOT_OFFERED.items():
        app.add_route(path, functools.partial(_not_offered, reason), ["GET", "POST"])
    for route in routes:
        app.add_route(route.path, _endpoint(route, catalog, access, threads), [route.method])
    for path in OPEN_PATHS:
        app.add_route(path, _health)
    for path in page.PATHS:
        app.add_route(path, page.serve)
    app.add_route("/v1/stream", _not_upgraded)
    return app


def _endpoint(
    route: Route, catalog: Catalog, access: Access, threads: ThreadPoolExecutor
) -> Callable[[Request], Awaitable[Response]]:
    engine, dialect = catalog.engine, _dialect(route.path)

    async def answer(request: Request) -> Response:
        caller = request.scope["caller"]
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
            reader = dialect.reader(request.headers, engine.host_pool)
            async for chunk in request.stream():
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
            return await asyncio.get_running_loop().run_in_executor(threads, work)
        finally:
            disconnected.cancel()

    async def endpoint(request: Request) -> Response:
        try:
            return await answer(request)
        except ClientDisconnect:
            return _refusal(request.scope, Malformed("The body is truncated."))
        except Exception as error:
            return _refusal(request.scope, as_error(error))

    return endpoint


def _dialect(path: str) -> bodies.Dialect:
    return KSERVE if kserve.serves(path) else bodies.NATIVE


def _refusal(scope: Scope, error: Error, headers: Mapping[str, str] | None = None) -> Response:
    advice = _ADVICE.get(error.status, {})
    return _dialect(scope["path"]).refuse(error, {**advice, **(headers or {})})


async def _disconnect(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


async def _health(request: Request) -> Response:
    return JSONResponse(OPEN_PATHS[request.scope["path"]])


async def _not_offered(reason: str, request: Request) -> Response:
    return _refusal(request.scope, NotFound(reason))


async def _not_upgraded(request: Request) -> Response:
    detail = (
        f"The stream needs `Connection: Upgrade` and `Upgrade: {UPGRADE}`, "
        "as the first request of a fresh connection."
    )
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
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._app
        try:
            if scope["path"] not in OPEN_PATHS and scope["path"] not in page.PATHS:
                scope["caller"] = self._access.check(Headers(scope=scope))
        except Error as error:
            answer = _refusal(scope, error)
        await answer(scope, receive, send)
