"""What the table of routes leaves to FastAPI: the page, the metrics and the OpenAPI document."""

import asyncio
import functools

from fastapi import FastAPI
from prometheus_client import generate_latest
from starlette import responses
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Scope

from opyard._core.errors import Error, InvalidCall, NotFound
from opyard_service.api import metrics, openapi
from opyard_service.api.dispatch import Dispatcher
from opyard_service.api.routing import Routes
from opyard_service.api.transports.bodies import Response
from opyard_service.api.transports.http.heads import Head
from opyard_service.api.transports.metrics import TransportCounts
from opyard_service.api.web import files as page

METRICS = "/metrics"


def create_app(dispatcher: Dispatcher, routes: Routes) -> FastAPI:
    access = dispatcher.access
    transports = TransportCounts(dispatcher.connections, dispatcher.access_log)
    describe = functools.cache(functools.partial(openapi.document, routes))

    async def exposition(request: Request) -> responses.Response:
        """Every token has the scope `read`, so it is enough that the caller was let in."""
        text = metrics.exposition(dispatcher.engine) + generate_latest(transports)
        return responses.Response(text, media_type=metrics.MEDIA_TYPE)

    app = FastAPI(docs_url=None, redoc_url=None, redirect_slashes=False)
    app.openapi = lambda: describe(needs_token=access.needs_token)  # type: ignore[method-assign]
    app.add_exception_handler(HTTPException, _no_such_route)
    app.add_route(METRICS, exposition)
    for path in page.PATHS:
        app.add_route(path, page.serve)
    return app


def answer_by(app: ASGIApp, head: Head) -> Response:
    """It runs on this thread, in an event loop of its own. None of its routes reads a body."""
    sent: list[Message] = []

    async def receive() -> Message:
        return await asyncio.Future[Message]()

    async def send(message: Message) -> None:
        sent.append(message)

    async def serve() -> None:
        headers = [(k.encode("latin-1"), v.encode("latin-1")) for k, v in head.headers.items()]
        scope: Scope = {
            "type": "http",
            "method": head.method,
            "path": head.path,
            "headers": headers,
        }
        scope.update({"root_path": "", "query_string": head.query.encode("latin-1")})
        await app(scope, receive, send)

    asyncio.run(serve())
    start, *parts = sent
    fields = {k.decode(): v.decode() for k, v in start["headers"] if k != b"content-length"}
    return Response(start["status"], fields, [each["body"] for each in parts])


def no_such_route(method: str, path: str, *, has_others: bool) -> Error:
    """`has_others` says that the path takes other methods."""
    detail = f"There is no route {method} {path[:200]}. /docs lists them."
    return InvalidCall(detail, status=405) if has_others else NotFound(detail)


async def _no_such_route(request: Request, error: Exception) -> responses.Response:
    assert isinstance(error, HTTPException)
    has_others = error.status_code != NotFound.status
    raise no_such_route(request.method, request.scope["path"], has_others=has_others)
