"""The methods that describe and manage models, each by the route that HTTP's callers use."""

from collections.abc import Callable
from http import HTTPStatus
from typing import Any, NamedTuple

from opyard._core.errors import Error
from opyard_service.api.kserve import app as kserve
from opyard_service.api.routing import Context, Found, Reply, Route
from opyard_service.api.transports.grpc.inference import values_of

_NOT_READY = (HTTPStatus.NOT_FOUND, HTTPStatus.UNPROCESSABLE_ENTITY, HTTPStatus.SERVICE_UNAVAILABLE)


def _as_it_is(context: Context, found: Found, body: Any) -> Reply:
    return found[0].answer(context, body, found[1])


class Method(NamedTuple):
    route: Route
    """Whose scopes it needs, and under which it is logged."""
    request: Callable[[Any], tuple[Found, dict[str, Any]]]
    """From its message, the route to take and the body for that."""
    answer: Callable[[Context, Found, Any], Reply] = _as_it_is


def _on_model(route: str, **traits: Any) -> Method:
    def request(message: Any) -> tuple[Found, dict[str, Any]]:
        if route == "GET /stats" and not message.name:
            return (kserve.BY_PATH["GET /v2/models/stats"], {}), {}
        return kserve.model_route_of(route, message.name, message.version), {}

    return Method(kserve.model_route_of(route, "", "")[0], request, **traits)


def _on_repository(action: str) -> Method:
    route = kserve.BY_PATH[f"POST /v2/repository/models/{{model}}/{action}"]
    return Method(
        route, lambda x: ((route, {"model": x.model_name}), {"parameters": values_of(x.parameters)})
    )


def _readiness(context: Context, found: Found, body: Any) -> Reply:
    """Over gRPC it is an answer, and no error, that a model is not ready."""
    try:
        return _as_it_is(context, found, body)
    except Error as error:
        if error.status not in _NOT_READY:
            raise
    return {"ready": False}


def _under(key: str) -> Callable[[Context, Found, Any], Reply]:
    return lambda *request: {key: _as_it_is(*request)}


_SERVER, _INDEX = kserve.BY_PATH["GET /v2"], kserve.BY_PATH["POST /v2/repository/index"]

METHODS = {
    "ServerMetadata": Method(_SERVER, lambda _: ((_SERVER, {}), {})),
    "ModelReady": _on_model("GET /ready", answer=_readiness),
    "ModelMetadata": _on_model("GET"),
    "ModelConfig": _on_model("GET /config", answer=_under("config")),
    "ModelStatistics": _on_model("GET /stats"),
    "RepositoryIndex": Method(
        _INDEX, lambda x: ((_INDEX, {}), {"ready": x.ready}), _under("models")
    ),
    "RepositoryModelLoad": _on_repository("load"),
    "RepositoryModelUnload": _on_repository("unload"),
}
